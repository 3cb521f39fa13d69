"""Describes how the work tree differs from an earlier state of the project, so that cases can be selected."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .. import git
from ..manifest.project import Project
from ..records.tree import Usage
from ..run.edits import PythonFileEdit
from .files import Role

# Packaging tools write these, and no kernel's speed depends on them. A base that lacks one borrows the work tree's.
VERSION_FILES = ("_version.py", "version.py", "__version__.py", "_git_version.py")


@dataclass(frozen=True, kw_only=True)
class Change:
    """How the work tree differs from its base. Files go by their paths from the project's root.

    A gate's base is a commit. A watch's is the state of the files at its last results.
    """

    # The work tree's project.
    head: Project
    # The base's project, or None if its manifest is broken.
    # With no manifest it is `head`, and `borrows_manifest` is set.
    project: Project | None
    borrows_manifest: bool = False
    # The folder in which git is asked which files it ignores.
    repository: Path
    # Every file that the change adds, edits or deletes, other than the manifest.
    files: dict[str, Role]
    # What the change does to each of those that is a Python file and still exists.
    edits: dict[str, PythonFileEdit]
    added: set[str]
    # The distributions that the change pins differently, by the file that pins them.
    pin_changes: dict[str, set[str]]
    # Whether every case must run, whatever the change affects.
    runs_everything: bool

    @property
    def work_tree(self) -> Path:
        """The project's root in the work tree."""
        return self.head.root

    @property
    def has_only_prose(self) -> bool:
        """Whether the change edits nothing but prose and stored baselines, and perhaps the manifest."""
        return all(role in (Role.PROSE, Role.BASELINE) for role in self.files.values())

    @cached_property
    def changes_code(self) -> bool:
        """Whether the change edits more than prose, baselines, dependency pins, comments and layout."""
        for path, role in self.files.items():
            if role not in (Role.PROSE, Role.BASELINE, Role.PINS) and not self.is_cosmetic(path):
                return True
        return False

    def is_cosmetic(self, path: str) -> bool:
        """Return whether the change edits only the comments and layout of a file, which is then a Python file."""
        return path in self.edits and self.edits[path].is_cosmetic and path not in self.added

    @cached_property
    def native_edits(self) -> list[str]:
        """The changed files from which compiled code may be built."""
        return self.paths_with_role(Role.NATIVE_SOURCE, Role.BUILD_INPUT)

    def paths_with_role(self, *roles: Role) -> list[str]:
        """List the changed files that are of one of these kinds, such as Python code, prose or dependency pins."""
        return [path for path, role in self.files.items() if role in roles]

    def is_generated(self, path: str) -> bool:
        """Return whether a file exists in the work tree and git ignores it."""
        file = Path(os.path.normpath(self.work_tree / path))
        return file.exists() and file not in self._files_not_ignored

    def generated_modules(self, usage: Usage) -> list[str]:
        """List the git-ignored, and so presumably generated, Python modules that some traced code imports.

        `usage` records the files that the code imported and read. Modules that only hold a version number are left out.
        """
        paths = sorted(set(usage.imported.values()) - usage.binaries)
        return [path for path in paths if Path(path).name not in VERSION_FILES and self.is_generated(path)]

    def generated_data(self, usage: Usage) -> list[str]:
        """List the git-ignored, and so presumably generated, files that some traced code reads, other than bytecode.

        `usage` records the files that the code imported and read.
        """
        return [path for path in sorted(usage.read) if "__pycache__" not in path and self.is_generated(path)]

    @cached_property
    def _files_not_ignored(self) -> set[Path]:
        """The absolute paths of the repository's files that git does not ignore."""
        return git.files_not_ignored(self.repository) or set()
