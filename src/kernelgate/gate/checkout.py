"""Writes out the merge base beside the work tree, builds it, and works out what the change touches."""

import dataclasses
import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from .. import backends, git
from ..errors import InfrastructureError, UsageError
from ..execution.process.janitor import Janitor
from ..manifest import project as projects
from ..manifest.overrides import parse_overrides
from ..manifest.project import Project
from ..records.case import Acceptance
from ..records.tree import Sources, Tree, head_copy_path
from ..run import edits
from ..run.running import OpenRun
from ..store import baselines
from . import building, packages, pins
from .change import VERSION_FILES, Change
from .files import Role, classify_files


@dataclass(frozen=True, kw_only=True)
class Base(Change):
    """A commit that is written out so that it can be run, and how the work tree differs from it."""

    commit: str
    # The project's root in the folder that holds the commit.
    root: Path
    # Whether the work tree is the same as the commit, including the manifest.
    is_identical: bool
    # The interpreter from --base-python.
    python: str | None
    sources: Sources
    # Why nothing can run in the base. Empty if it can.
    trouble: str = ""
    is_built: bool = False

    @cached_property
    def tree(self) -> Tree:
        """The root folder, import path and interpreter with which worker processes load the merge base's code."""
        return replace(
            (self.project or self.head).tree,
            root=str(self.root),
            work_tree_root=str(self.work_tree),
            python=self.python,
            sources=self.sources,
            revision=self.commit[:12],
        )

    @cached_property
    def head_tree(self) -> Tree:
        """The root folder and import path with which worker processes load the work tree's code."""
        return replace(self.head.tree, root=str(self.work_tree), sources=packages.swap_sides(self.sources))

    @cached_property
    def new_acceptances(self) -> list[Acceptance]:
        """The manifest's `[[accept]]` entries, which permit a slowdown or a laxer check, that the change adds.

        Entries that the base has already permit nothing.
        """
        old_entries = self.project.acceptances if self.project and not self.borrows_manifest else []
        return [entry for entry in self.head.acceptances if entry not in old_entries]


def find_merge_base(manifest: Path | None, ref: str) -> str:
    """Return the hash of the merge base of HEAD and `ref`, in the repository of the project that has this manifest.

    With no manifest given, the project is the one at or above the working directory.
    """
    root, _ = projects.locate(Path.cwd(), manifest)
    git.top_level(root)  # raises outside a repository
    return git.merge_base(root, ref)


@contextmanager
def check_out_commit(
    run: OpenRun, commit: str, *, with_todays_suite: bool = False, python: str | None = None, run_all: bool = False
) -> Iterator[Base]:
    """Write a commit into a temporary folder, build it if the manifest says how, and yield it as a `Base`.

    `with_todays_suite` gives it the work tree's manifest, input makers and references. `python` is the absolute path
    of another interpreter that is to build and run it. `run_all` selects even the cases that the change cannot affect.
    """
    with ExitStack() as resources:
        janitor = resources.enter_context(closing(Janitor()))
        folder = Path(tempfile.mkdtemp(prefix="kernelgate-base-")).resolve()
        janitor.remove_later(str(folder))
        checkout = _CommitCheckout(run, commit, git.top_level(run.project.root), with_todays_suite, python, run_all)
        base = checkout.write_out(folder)
        command = (base.project.build or base.head.build) if base.project else None
        if command and _may_need_base(base):
            base = checkout.build(base, command, janitor, resources)
        yield base


def _may_need_base(base: Base) -> bool:
    """Return whether the gate may have to run the base. A build can take long, and a change to the docs needs none."""
    is_same_suite = base.project and base.project.cases == base.head.cases and not base.borrows_manifest
    has_tests = base.head.adopts or any(case.test_file for case in base.head.cases)
    if base.trouble:
        return False
    return base.runs_everything or has_tests or not (base.has_only_prose and is_same_suite)


def copy_work_tree(base: Base, folder: Path, without: Collection[str]) -> Path:
    """Copy the work tree into `folder` without its ignored files, and return the project's root there.

    The files named in `without` are left as the base has them.
    """
    repository = base.repository
    root = folder / base.work_tree.relative_to(repository)
    git.export_commit(repository, base.commit, folder)
    for path in {*base.files, os.path.relpath(base.head.manifest, base.work_tree)} - set(without):
        source, copy = base.work_tree / path, Path(os.path.normpath(root / path))
        if not copy.is_relative_to(folder):  # a manifest may lie outside the repository
            continue
        if copy.is_dir() and not copy.is_symlink():
            shutil.rmtree(copy)
        if source.is_dir() and not source.is_symlink():
            shutil.copytree(source, copy, symlinks=True, ignore=shutil.ignore_patterns(".git"))
        elif os.path.lexists(source):
            copy_file(source, copy, follow_symlinks=False)
        else:
            copy.unlink(missing_ok=True)
    _copy_version_files(repository, folder)
    return root


@dataclass(frozen=True)
class _BaseManifest:
    """The outcome of loading the base's manifest. The fields are as in `Base`."""

    project: Project | None
    is_borrowed: bool = False
    trouble: str = ""


@dataclass(frozen=True)
class _CommitCheckout:
    """Writes out one commit of the project, compares it with the work tree, and builds it."""

    run: OpenRun
    commit: str
    repository: Path
    # Whether the commit is given the work tree's manifest, input makers and references.
    with_todays_suite: bool
    # The values of --base-python, as an absolute path, and of --all.
    python: str | None
    run_all: bool

    @property
    def _head(self) -> Project:
        """The project as loaded from the work tree's manifest, as opposed to the commit's."""
        return self.run.project

    @property
    def _project_folder(self) -> Path:
        """The project's root, relative to the repository's."""
        return self._head.root.relative_to(self.repository)

    def write_out(self, folder: Path) -> Base:
        """Write the commit into a folder, and return a `Base` that says how the work tree differs from it."""
        head, root = self._head, folder / self._project_folder
        missing = self._export(folder)
        changed = self._list_changed_files()
        names = [name for name in changed if self.repository / name != head.manifest]
        files = classify_files(names, self.repository, folder, head.root, head.root / baselines.FOLDER)
        python_edits = {}
        for path, role in files.items():
            if role is Role.PYTHON and (head.root / path).is_file():
                python_edits[path] = edits.compare_versions(
                    _read_or_empty(root / path), _read_or_empty(head.root / path)
                )
        added = {path for path in files if not (root / path).exists()}
        manifest = self._load_manifest(root)
        if manifest.is_borrowed:
            self._lend_files(folder, self._list_files_to_lend(python_edits, added))
        _copy_version_files(self.repository, folder)

        trouble = manifest.trouble
        if missing and not trouble:
            trouble = f"git could not give {', '.join(missing)}"
        # Besides --all, whoever names cases, compares two environments or has changed nothing wants a run.
        runs_everything = bool(self.run_all or self.run.options.case_ids or self.python or not changed)
        return Base(
            commit=self.commit,
            root=root,
            head=head,
            project=manifest.project,
            borrows_manifest=manifest.is_borrowed,
            repository=self.repository,
            files=files,
            edits=python_edits,
            added=added,
            pin_changes=_find_pin_changes(files, root, head.root),
            runs_everything=runs_everything,
            is_identical=not changed,
            python=self.python,
            sources=packages.describe_base_sources(head, self.repository, root, files),
            trouble=trouble,
        )

    def build(self, base: Base, command: str, janitor: Janitor, resources: ExitStack) -> Base:
        """Build the commit or reuse a cached build, and return `base` with that as its root, or with the failure."""
        python = base.python or sys.executable
        lent = self._list_files_to_lend(base.edits, base.added) if base.borrows_manifest else []

        def build_in(folder: Path) -> None:
            """Write the commit and the files that it borrows from the work tree into `folder`, and build it there."""
            self.run.progress.print_line(f"building the base: {command}")
            self._export(folder)
            self._lend_files(folder, lent)
            _copy_version_files(self.repository, folder)
            building.build(command, folder / self._project_folder, python, janitor)

        lent_digests = [f"{name} {packages.digest_file(self.repository / name)}" for name in lent]
        identity = [self.commit, command, python, str(self._head.root), *lent_digests]
        try:
            folder = resources.enter_context(building.cached_build(identity, build_in, python))
        except building.BuildFailed as failure:
            self.run.notes.remarks.append(f"The base could not be built. {failure}")
            return dataclasses.replace(base, trouble=f"it could not be built: {failure}")
        root = folder.resolve() / self._project_folder
        pin_changes = _find_pin_changes(base.files, root, base.work_tree)  # a build may write a lock file
        return dataclasses.replace(base, root=root, pin_changes=pin_changes, is_built=True)

    def _export(self, folder: Path) -> list[str]:
        """Write the commit's files into a folder, and describe the submodules and LFS files that are missing."""
        try:
            missing = git.export_commit(self.repository, self.commit, folder)
        except git.GitFailed as error:
            raise InfrastructureError(f"the base could not be written out: {error}") from None
        (folder / self._project_folder).mkdir(parents=True, exist_ok=True)
        return missing

    def _list_changed_files(self) -> list[str]:
        """List the repository's files that differ from the commit, other than kernelgate's own output."""
        root = self._head.root
        own = [path for path in (*self.run.outputs.own_paths, root / ".kernelgate") if not root.is_relative_to(path)]
        changed = git.changed_files(self.repository, self.commit)
        return [name for name in changed if not any((self.repository / name).is_relative_to(path) for path in own)]

    def _load_manifest(self, root: Path) -> _BaseManifest:
        """Load the manifest of the commit that is written out at `root`, or borrow the head's if it has none."""
        options, remarks = self.run.options, self.run.notes.remarks
        if self.with_todays_suite:
            return _BaseManifest(self._head, is_borrowed=True)
        try:
            manifest = self._locate_manifest(root)
            if not manifest or not manifest.is_file():
                remarks.append("The base has no manifest, so it is measured with the change's.")
                return _BaseManifest(self._head, is_borrowed=True)
            overrides = parse_overrides(options.settings)
            return _BaseManifest(
                projects.load(root, manifest, backends.device_kinds(), overrides, options.seed, is_built=False)
            )
        except UsageError as error:
            trouble = f"its manifest is broken: {str(error).replace(f'{root}/', '')}"
            remarks.append(f"The base cannot be run, as {trouble}")
            return _BaseManifest(None, trouble=trouble)

    def _locate_manifest(self, root: Path) -> Path | None:
        """Return where the commit at `root` has its manifest. One given from outside the project serves both sides."""
        head = self._head
        if not self.run.options.manifest:
            return projects.find_manifest(root)
        if head.manifest.is_relative_to(head.root):
            return root / head.manifest.relative_to(head.root)
        return head.manifest

    def _list_files_to_lend(self, python_files: Collection[str], added: Collection[str]) -> list[str]:
        """List the work tree's Python files to copy into an old commit, so that it can run with the head's manifest.

        Of the changed `python_files`, these are new helpers (`added` holds the new files), and files that define input
        makers or references and no kernel. The returned paths are relative to the repository.
        """
        lent = []
        for path in python_files:
            # A kernel of today's must not run under an old commit's name.
            is_new_helper = path in added and not (self.with_todays_suite and self._is_in_kernel_package(path))
            if is_new_helper or self._holds_only_suite_code(path):
                lent.append(os.path.normpath(self._project_folder / path))
        return lent

    def _lend_files(self, folder: Path, names: Sequence[str]) -> None:
        """Copy the named files from the work tree into the checkout of an old commit at `folder`.

        If the checkout has its own version of a file, which its kernels may need, the copy goes beside it under another
        name.
        """
        for name in names:
            own = folder / name
            copy_file(self.repository / name, head_copy_path(own) if own.is_file() else own)

    def _is_in_kernel_package(self, path: str) -> bool:
        """Return whether a file is in the top-level package of a kernel that the manifest names.

        A file in the manifest's own subfolder does not count, since it only wraps the project's code.
        """
        head = self._head
        folders_below_root = (head.root / path).parents[: len(Path(path).parts) - 1]
        if head.manifest.parent in folders_below_root:
            return False
        return not packages.kernel_package_names(head).isdisjoint(Path(path).with_suffix("").parts)

    def _holds_only_suite_code(self, path: str) -> bool:
        """Return whether a Python file defines test support that the manifest names, and none of its kernels.

        Test support is a function that makes inputs, gives expected values, compares outputs or counts a kernel's work.
        """
        module_path = f"/{path.removesuffix('.py').removesuffix('/__init__')}"

        def is_defined_here(import_path: str | None) -> bool:
            """Return whether a `module:name` import path points into the file being examined. None does not."""
            return bool(import_path and module_path.endswith("/" + import_path.partition(":")[0].replace(".", "/")))

        has_suite_code = False
        for operator in (case.operator for case in self._head.cases):
            if is_defined_here(operator.kernel.path):
                return False
            suite = operator.inputs, operator.reference, operator.truth, operator.comparer, operator.work
            has_suite_code |= any(map(is_defined_here, suite))
        return has_suite_code


def _find_pin_changes(files: Mapping[str, Role], base_root: Path, head_root: Path) -> dict[str, set[str]]:
    """Return, for each changed file that is not prose, the distributions that its two versions pin differently."""
    paths = [path for path, role in files.items() if role is not Role.PROSE]
    return {path: pins.changed_distributions(base_root / path, head_root / path) for path in paths}


def _copy_version_files(repository: Path, folder: Path) -> None:
    """Copy the work tree's git-ignored version files, such as `_version.py`, into a checkout."""
    for name in git.ignored_files(repository):
        if Path(name).name in VERSION_FILES and (folder / name).parent.is_dir():
            copy_file(repository / name, folder / name)


def copy_file(source: Path, copy: Path, follow_symlinks: bool = True) -> None:
    """Copy a file, creating the folders above the copy and replacing any file or link that is in its place."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.unlink(missing_ok=True)  # a link would be written through
    shutil.copy(source, copy, follow_symlinks=follow_symlinks)


def _read_or_empty(file: Path) -> bytes:
    """Return a file's bytes, or no bytes if it does not exist."""
    return file.read_bytes() if file.is_file() else b""
