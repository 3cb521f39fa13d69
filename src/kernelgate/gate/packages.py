"""Finds a project's packages and what a change does to each, so that workers can tell a stale or foreign copy."""

import hashlib
import os
from pathlib import Path

from msgspec.structs import replace

from .. import git
from ..manifest.project import Project
from ..records.tree import Edit, Sources
from .files import Role


def sources_at_base(head: Project, repository: Path, base_root: Path, files: dict[str, Role]) -> Sources:
    named = {case.operator.kernel.path.replace(":", ".").partition(".")[0] for case in head.cases}
    changed = [path for path, role in files.items() if role not in (Role.PROSE, Role.BASELINE, Role.PINS)]
    # One Python file of each folder is enough to find its package.
    samples = {it.parent: it for it in git.files_not_ignored(repository) or () if it.suffix == ".py"}.values()
    packages = {_package_of(os.path.relpath(file, head.root), head.root, named) for file in samples} - {""}
    touched = {_package_of(path, head.root, named) for path in changed} - {""}
    if {Role.NATIVE_SOURCE, Role.BUILD_INPUT} & {*files.values()}:  # a kernel's package may hold the compiled part
        touched |= {package for package in packages if Path(package).stem in named}
    inside = [path for path in changed if any(Path(path).is_relative_to(package) for package in touched)]
    edits = tuple(Edit(path, digest(base_root / path), digest(head.root / path)) for path in inside)
    return Sources(os.path.relpath(repository, head.root), tuple(sorted(packages)), tuple(sorted(touched)), edits)


def mirrored(sources: Sources) -> Sources:
    """Turn one side's view into the other's."""
    return replace(sources, edits=tuple(Edit(edit.path, edit.other, edit.own) for edit in sources.edits))


def digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else ""


def _package_of(path: str, root: Path, named: set[str]) -> str:
    """Find the top-level package or module that a file would be installed with. Empty if there is none."""
    folders = [folder for folder in reversed(Path(path).parents) if folder.name not in ("", "..")]
    regular = [folder for folder in folders if (root / folder / "__init__.py").is_file()]
    for folder in folders:
        may_be_a_namespace = folder.name in named or folder.parent.name == "src"
        # A folder named like the package inside it only holds that package.
        if folder in regular or (may_be_a_namespace and all(each.name != folder.name for each in regular)):
            return str(folder)
    is_installable = Path(path).stem in named or Path(path).parent.name == "src"
    return path if path.endswith(".py") and is_installable else ""
