"""Finds a project's packages and what a change does to each, so that workers can tell a stale or foreign copy."""

import hashlib
import os
from pathlib import Path

from msgspec.structs import replace

from .. import git
from ..manifest.project import Project
from ..records.tree import Edit, Sources
from .files import Role


def describe_base_sources(head: Project, repository: Path, base_root: Path, files: dict[str, Role]) -> Sources:
    """Return the `Sources` by which a worker verifies that it imported the base's code, and not another copy.

    It lists the project's packages, those that the change touches, and both sides' digests of their edited files.
    `head` is the work tree's project, and `files` gives the kind of each changed file.
    """
    kernel_names = kernel_package_names(head)
    changed = [path for path, role in files.items() if role not in (Role.PROSE, Role.BASELINE, Role.PINS)]
    # One Python file of each folder is enough to find its package.
    by_folder = {file.parent: file for file in git.files_not_ignored(repository) or () if file.suffix == ".py"}
    samples = [os.path.relpath(file, head.root) for file in by_folder.values()]
    packages = {_package_of(path, head.root, kernel_names) for path in samples} - {""}
    touched = {_package_of(path, head.root, kernel_names) for path in changed} - {""}
    if {Role.NATIVE_SOURCE, Role.BUILD_INPUT} & {*files.values()}:  # a kernel's package may hold the compiled part
        touched |= {package for package in packages if Path(package).stem in kernel_names}
    inside = [path for path in changed if any(Path(path).is_relative_to(package) for package in touched)]
    edits = tuple(Edit(path, digest_file(base_root / path), digest_file(head.root / path)) for path in inside)
    return Sources(os.path.relpath(repository, head.root), tuple(sorted(packages)), tuple(sorted(touched)), edits)


def kernel_package_names(project: Project) -> set[str]:
    """Return the names of the top-level packages and modules from which a manifest imports its kernels."""
    return {case.operator.kernel.path.replace(":", ".").partition(".")[0] for case in project.cases}


def swap_sides(sources: Sources) -> Sources:
    """Turn the base's description of the project's source files into the head's, or the reverse.

    Each edited file has a digest of this side's version and one of the other's, and the copy exchanges them.
    """
    return replace(sources, edits=tuple(Edit(edit.path, edit.other, edit.own) for edit in sources.edits))


def digest_file(file: Path) -> str:
    """Return the SHA-256 of a file in hexadecimal, or "" if the file does not exist."""
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else ""


def _package_of(path: str, root: Path, kernel_names: set[str]) -> str:
    """Return the path of the top-level package or module that a file would be installed with, or "" if none."""
    folders = [folder for folder in reversed(Path(path).parents) if folder.name not in ("", "..")]
    regular = [folder for folder in folders if (root / folder / "__init__.py").is_file()]
    for folder in folders:
        may_be_a_namespace = folder.name in kernel_names or folder.parent.name == "src"
        # A folder named like the package inside it only holds that package.
        if folder in regular or (may_be_a_namespace and all(package.name != folder.name for package in regular)):
            return str(folder)
    is_installable = Path(path).stem in kernel_names or Path(path).parent.name == "src"
    return path if path.endswith(".py") and is_installable else ""
