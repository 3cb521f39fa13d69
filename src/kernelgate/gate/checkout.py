"""Writes out the merge base beside the work tree, builds it, and works out what the change touches."""

import dataclasses
import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .. import backends, git
from ..errors import InfrastructureError, UsageError
from ..execution.process.janitor import Janitor
from ..manifest import project as projects
from ..manifest.overrides import parse_overrides
from ..manifest.project import Project
from ..records.case import Acceptance
from ..records.tree import Sources, Tree, lent_beside
from ..run import edits
from ..run.options import Options
from ..run.running import OpenRun
from ..store import baselines
from . import building, packages
from .files import Role, sort_files

# Packaging tools write these, and no kernel's speed depends on them. A base that lacks one borrows the work tree's.
VERSION_FILES = ("_version.py", "version.py", "__version__.py", "_git_version.py")


@dataclass(frozen=True)
class Base:
    """The merge base, and how the work tree differs from it. Files go by their paths from the project's root."""

    commit: str
    root: Path
    head: Project
    # None if its manifest is broken. If it has none, the change's stands in, and `borrows_manifest` is set.
    project: Project | None
    borrows_manifest: bool
    files: dict[str, Role]
    # Of the Python files that the work tree has.
    edits: dict[str, edits.Edit]
    added: set[str]
    is_identical: bool
    python: str | None
    sources: Sources
    # Why nothing can run in it.
    trouble: str = ""
    is_built: bool = False

    @property
    def work_tree(self) -> Path:
        return self.head.root

    @cached_property
    def tree(self) -> Tree:
        pythonpath = (self.project or self.head).pythonpath
        return Tree(str(self.root), pythonpath, str(self.work_tree), self.python, self.sources, self.commit[:12])

    @cached_property
    def head_tree(self) -> Tree:
        return Tree(str(self.work_tree), self.head.pythonpath, sources=packages.mirrored(self.sources))

    @cached_property
    def new_acceptances(self) -> list[Acceptance]:
        spent = self.project.acceptances if self.project and not self.borrows_manifest else []
        return [entry for entry in self.head.acceptances if entry not in spent]

    @property
    def has_only_prose(self) -> bool:
        return all(role in (Role.PROSE, Role.BASELINE) for role in self.files.values())

    def having(self, *roles: Role) -> list[str]:
        return [path for path, role in self.files.items() if role in roles]

    def is_generated(self, path: str) -> bool:
        """Whether a file of the work tree is one that git ignores."""
        file = Path(os.path.normpath(self.work_tree / path))
        return file.exists() and file not in self._in_git

    @cached_property
    def _in_git(self) -> set[Path]:
        return git.files_not_ignored((self.work_tree / self.sources.top).resolve()) or set()


def find_base(options: Options) -> str:
    """Find the merge base, or refuse the options."""
    if options.base_python and not shutil.which(options.base_python):
        raise UsageError(f"--base-python: {options.base_python} is not an executable file")
    root, _ = projects.locate(Path.cwd(), options.manifest)
    git.top_level(root)
    return git.merge_base(root, options.base)


@contextmanager
def checked_out(run: OpenRun, commit: str, with_todays_suite: bool = False) -> Iterator[Base]:
    """Write a commit out and build it. `with_todays_suite` gives it the work tree's manifest, makers and references."""
    with ExitStack() as resources:
        janitor = resources.enter_context(closing(Janitor()))
        folder = Path(tempfile.mkdtemp(prefix="kernelgate-base-")).resolve()
        janitor.remove_later(str(folder))
        checkout = _Checkout(run, commit)
        base = checkout.describe(folder, with_todays_suite)
        if base.project and (command := base.project.build or base.head.build) and _may_run(base, run.options):
            base = checkout.built(base, command, janitor, resources)
        yield base


def _may_run(base: Base, options: Options) -> bool:
    """Whether the gate may need the base. A build can take long, and a change to the docs needs none."""
    is_same_suite = base.project and base.project.cases == base.head.cases and not base.borrows_manifest
    has_tests = base.head.adopts or any(case.test_file for case in base.head.cases)
    return not base.trouble and (
        runs_everything(base, options) or has_tests or not (base.has_only_prose and is_same_suite)
    )


def runs_everything(base: Base, options: Options) -> bool:
    """Whether to skip selection. Whoever names cases, pairs environments or has changed nothing wants a run."""
    return bool(options.run_all or options.case_ids or options.base_python or base.is_identical)


def copy_work_tree(base: Base, folder: Path, without: Collection[str]) -> Path:
    """Write out the work tree without its ignored files and the edits of some files. Give the project's root there."""
    repository = (base.work_tree / base.sources.top).resolve()
    root = folder / base.work_tree.relative_to(repository)
    git.export(repository, base.commit, folder)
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
    _lend_version_files(repository, folder)
    return root


class _Checkout:
    def __init__(self, run: OpenRun, commit: str) -> None:
        self._run, self._commit, self._head = run, commit, run.project
        self._repository = git.top_level(self._head.root)
        self._inner = self._head.root.relative_to(self._repository)
        # Files of the work tree that the base is given, by their paths in the repository.
        self._lent: list[str] = []

    def describe(self, folder: Path, with_todays_suite: bool) -> Base:
        """Write the base into a folder, and compare it with the work tree."""
        missing, root, head = self._export(folder), folder / self._inner, self._head
        own = [*self._run.outputs.own_paths, head.root / ".kernelgate"]
        changed = {
            name
            for name in git.changed_files(self._repository, self._commit)
            if not any(
                (self._repository / name).is_relative_to(path) for path in own if not head.root.is_relative_to(path)
            )
        }
        names = [name for name in changed if self._repository / name != head.manifest]
        files = sort_files(names, self._repository, folder, head.root, head.root / baselines.FOLDER)
        python = [path for path, role in files.items() if role is Role.PYTHON and (head.root / path).is_file()]
        added = {path for path in files if not (root / path).exists()}
        compared = {path: edits.compare(_bytes_of(root / path), _bytes_of(head.root / path)) for path in python}
        project, borrows_manifest, trouble = (head, True, "") if with_todays_suite else self._manifest_at(root)
        if borrows_manifest:
            # A kernel of today's must not run under an old commit's name.
            new = {path for path in added if not (with_todays_suite and self._lies_with_a_kernel(path))}
            self._lent = [os.path.normpath(self._inner / it) for it in python if it in new or self._is_suite(it)]
        self._lend(folder)
        # Not resolved: a virtual environment's Python is a link out of it.
        other_python = self._run.options.base_python and shutil.which(self._run.options.base_python)
        return Base(
            commit=self._commit,
            root=root,
            head=head,
            project=project,
            borrows_manifest=borrows_manifest,
            files=files,
            edits=compared,
            added=added,
            is_identical=not changed,
            python=str(Path(other_python).absolute()) if other_python else None,
            sources=packages.sources_at_base(head, self._repository, root, files),
            trouble=trouble or (f"git could not give {', '.join(missing)}" if missing else ""),
        )

    def built(self, base: Base, command: str, janitor: Janitor, resources: ExitStack) -> Base:
        python = base.python or sys.executable

        def build_in(folder: Path) -> None:
            self._run.progress.say(f"building the base: {command}")
            self._export(folder)
            self._lend(folder)
            building.build(command, folder / self._inner, python, janitor)

        lent = [f"{name} {packages.digest(self._repository / name)}" for name in self._lent]
        try:
            identity = [self._commit, command, python, str(self._head.root), *lent]
            folder = resources.enter_context(building.cached_build(identity, build_in, python))
        except building.BuildFailed as failure:
            self._run.notes.remarks.append(f"The base could not be built. {failure}")
            return dataclasses.replace(base, trouble=f"it could not be built: {failure}")
        return dataclasses.replace(base, root=folder.resolve() / self._inner, is_built=True)

    def _export(self, folder: Path) -> list[str]:
        try:
            missing = git.export(self._repository, self._commit, folder)
        except git.GitFailed as error:
            raise InfrastructureError(f"the base could not be written out: {error}") from None
        (folder / self._inner).mkdir(parents=True, exist_ok=True)
        return missing

    def _lend(self, folder: Path) -> None:
        """Give the base the change's files that it needs. It keeps every file of its own, for its kernels' sake."""
        for name in self._lent:
            own = folder / name
            copy_file(self._repository / name, lent_beside(own) if own.is_file() else own)
        _lend_version_files(self._repository, folder)

    def _manifest_at(self, root: Path) -> tuple[Project | None, bool, str]:
        """Load the base's manifest. Also say whether the change's stands in for it, and why there is none."""
        head, options, remarks = self._head, self._run.options, self._run.notes.remarks
        try:
            if not options.manifest:
                manifest = projects.manifest_of(root)
            else:
                manifest = (
                    root / head.manifest.relative_to(head.root)
                    if head.manifest.is_relative_to(head.root)
                    else head.manifest
                )
            if not manifest or not manifest.is_file():
                remarks.append("The base has no manifest, so it is measured with the change's.")
                return head, True, ""
            overrides = parse_overrides(options.settings)
            return projects.load(root, manifest, backends.kinds(), overrides, options.seed, is_built=False), False, ""
        except UsageError as error:
            trouble = f"its manifest is broken: {str(error).replace(f'{root}/', '')}"
            remarks.append(f"The base cannot be run, as {trouble}")
            return None, False, trouble

    def _lies_with_a_kernel(self, path: str) -> bool:
        """Whether a file is in a kernel's package. One in the manifest's own folder only wraps the project's code."""
        tops = {case.operator.kernel.path.replace(":", ".").partition(".")[0] for case in self._head.cases}
        is_beside_the_manifest = (
            self._head.manifest.parent in (self._head.root / path).parents[: len(Path(path).parts) - 1]
        )
        return not is_beside_the_manifest and not tops.isdisjoint(Path(path).with_suffix("").parts)

    def _is_suite(self, path: str) -> bool:
        """Whether a file holds an input maker or a judge, and no kernel."""
        operators = [case.operator for case in self._head.cases]
        suite = {path for it in operators for path in (it.inputs, it.reference, it.truth, it.comparer, it.work) if path}

        def holds(import_paths: set[str]) -> bool:
            module = f"/{path.removesuffix('.py').removesuffix('/__init__')}"
            return any(module.endswith("/" + each.partition(":")[0].replace(".", "/")) for each in import_paths)

        return holds(suite) and not holds({it.kernel.path for it in operators})


def _lend_version_files(repository: Path, folder: Path) -> None:
    for name in git.ignored_files(repository):
        if Path(name).name in VERSION_FILES and (folder / name).parent.is_dir():
            copy_file(repository / name, folder / name)


def copy_file(source: Path, copy: Path, follow_symlinks: bool = True) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.unlink(missing_ok=True)  # a link would be written through
    shutil.copy(source, copy, follow_symlinks=follow_symlinks)


def _bytes_of(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""
