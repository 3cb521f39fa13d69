"""Writes out the hybrids: copies of the project that have one side's code and the other side's tests."""

import dataclasses
import os
import shlex
import shutil
import tempfile
import tomllib
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from ..execution.process.janitor import Janitor
from ..manifest.test_files import SETTINGS_FILES
from ..records.adoption import is_test_code
from ..records.tree import Sources, Tree
from ..run import sources
from ..run.testbed import Testbed
from .checkout import Base, copy_file, copy_work_tree
from .files import Role


@dataclass(frozen=True)
class Hybrids:
    """The two mixed copies of the project with which a gate judges a change that edits tests."""

    # The files of tests, of their helpers and settings, and of benchmarks, that the change adds, edits or removes.
    edited: frozenset[str]
    # The base's code with the head's tests. It shows whether a fault that a new test finds is an old one.
    base_with_head_tests: Base
    # The head's code with the base's tests. It shows whether the edit of a test hides a fault.
    head_with_base_tests: Tree

    @property
    def trees(self) -> list[Tree]:
        """The two mixed copies of the project: the base's code with the head's tests, and the reverse.

        Worker processes import from them. The list is empty if the change edits no test.
        """
        return [self.base_with_head_tests.tree, self.head_with_base_tests] if self.edited else []

    def switch_to_base_tests(self, testbed: Testbed) -> Testbed:
        """Return a copy of a testbed whose workers run the head's code with the base's tests."""
        return dataclasses.replace(testbed, pool=dataclasses.replace(testbed.pool, tree=self.head_with_base_tests))


@contextmanager
def write_hybrids(base: Base) -> Iterator[Hybrids]:
    """Write out the base with the head's tests, and the head with the base's tests, for the length of the block.

    If the change edits no test, the two sides themselves serve.
    """
    adopts = base.head.adopts or (base.project and base.project.adopts)
    edited = frozenset(path for path in base.files if adopts and _changes_tests(base, path))
    if not edited or base.trouble:
        yield Hybrids(edited, base, base.head_tree)
        return
    with closing(Janitor()) as janitor:
        folder = Path(tempfile.mkdtemp(prefix="kernelgate-hybrids-")).resolve()
        janitor.remove_later(str(folder))
        base_root = _write_base_with_head_tests(base, folder / "base", edited)
        head_root = _write_head_with_base_tests(base, folder / "change", edited)
        head_sources = _drop_edits(base.head_tree.sources, edited)
        yield Hybrids(
            edited,
            dataclasses.replace(base, root=base_root, sources=_drop_edits(base.sources, edited)),
            replace(base.head_tree, root=str(head_root), work_tree_root=str(base.work_tree), sources=head_sources),
        )


def _changes_tests(base: Base, path: str) -> bool:
    """Return whether the change to a file alters tests, their helpers, pytest's settings or a benchmark."""
    if path in base.edits and base.edits[path].is_cosmetic and path not in base.added:
        return False
    if base.files[path] in (Role.PROSE, Role.PINS) and not is_test_code(path):
        return False
    if Path(path).name == "pyproject.toml":
        return _read_pytest_settings(base.root / path) != _read_pytest_settings(base.work_tree / path)
    if Path(path).name in SETTINGS_FILES or is_test_code(path) or "testing" in Path(path).with_suffix("").parts:
        return True
    projects = [project for project in (base.head, base.project) if project]
    files = {case.test_file.path for project in projects for case in project.adopted_files if case.test_file}
    scripts = {shlex.split(entry)[0].partition("::")[0] for project in projects for entry in project.benchmarks}
    return path in files | scripts or Path(path).parent.as_posix() in scripts


def _read_pytest_settings(pyproject: Path) -> object:
    """Return the `[tool.pytest]` table of a pyproject.toml, or None if it has none or cannot be read."""
    try:
        return tomllib.loads(pyproject.read_text(encoding="utf-8-sig")).get("tool", {}).get("pytest")
    except (OSError, ValueError):
        return None


def _write_base_with_head_tests(base: Base, folder: Path, edited: Collection[str]) -> Path:
    """Copy the base into a folder, put the head's version of the edited test files there, and return its root."""
    top = (base.root / base.sources.top).resolve()
    shutil.copytree(top, folder, symlinks=True)
    root = folder / base.root.resolve().relative_to(top)
    for path in edited:
        source, copy = base.work_tree / path, Path(os.path.normpath(root / path))
        if source.is_file():
            copy_file(source, copy)
        elif copy.is_file():
            copy.unlink()
    return root


def _write_head_with_base_tests(base: Base, folder: Path, edited: Collection[str]) -> Path:
    """Copy the work tree and its built files into a folder, with the base's version of the edited test files."""
    root = copy_work_tree(base, folder, without=edited)
    listed = sources.source_files(base.head_tree)
    built = {
        *sources.find_ignored_inputs(base.work_tree, listed),
        *sources.source_files(base.head_tree, base.head.ship),
    }
    for file in built.difference(listed):
        if file.is_relative_to(base.work_tree):
            copy_file(file, root / file.relative_to(base.work_tree))
    return root


def _drop_edits(side: Sources, edited: Collection[str]) -> Sources:
    """Return a copy of `side`, a description of one checkout's sources, without the digests of the `edited` files.

    A worker uses those digests to verify that it loaded the right checkout's code, which would fail for test files that
    were swapped in from the other one.
    """
    return replace(side, edits=tuple(edit for edit in side.edits if edit.path not in edited))
