"""Copies of the project that have one side's code and the other side's tests."""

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
from .checkout import Base, copy_file, copy_work_tree
from .files import Role


@dataclass(frozen=True)
class Hybrids:
    # The files of tests, of their helpers and settings, and of benchmarks, that the change adds, edits or removes.
    edited: frozenset[str]
    # The base's code with the change's tests. It shows whether a fault that a new test finds is an old one.
    base_with_new_tests: Base
    # The change's code with the base's tests. It shows whether the edit of a test hides a fault.
    change_with_old_tests: Tree

    @property
    def trees(self) -> list[Tree]:
        return [self.base_with_new_tests.tree, self.change_with_old_tests] if self.edited else []


@contextmanager
def hybrids_of(base: Base) -> Iterator[Hybrids]:
    """Write the two copies out. Where the change edits no test, the two sides themselves serve."""
    adopts = base.head.adopts or (base.project and base.project.adopts)
    edited = frozenset(path for path in base.files if adopts and _is_of_the_tests(base, path))
    if not edited or base.trouble:
        yield Hybrids(edited, base, base.head_tree)
        return
    with closing(Janitor()) as janitor:
        folder = Path(tempfile.mkdtemp(prefix="kernelgate-hybrids-")).resolve()
        janitor.remove_later(str(folder))
        old_code = _with_new_tests(base, folder / "base", edited)
        new_code = _with_old_tests(base, folder / "change", edited)
        yield Hybrids(
            edited,
            dataclasses.replace(base, root=old_code, sources=_without(base.sources, edited)),
            Tree(
                str(new_code), base.head.pythonpath, str(base.work_tree), None, _without(base.head_tree.sources, edited)
            ),
        )


def _is_of_the_tests(base: Base, path: str) -> bool:
    is_cosmetic = path in base.edits and base.edits[path].is_cosmetic and path not in base.added
    if is_cosmetic or (base.files[path] in (Role.PROSE, Role.PINS) and not is_test_code(path)):
        return False
    if Path(path).name == "pyproject.toml":
        return _pytest_settings(base.root / path) != _pytest_settings(base.work_tree / path)
    if Path(path).name in SETTINGS_FILES or is_test_code(path) or "testing" in Path(path).with_suffix("").parts:
        return True
    projects = [project for project in (base.head, base.project) if project]
    files = {case.test_file.path for project in projects for case in project.adopted_files if case.test_file}
    scripts = {shlex.split(entry)[0].partition("::")[0] for project in projects for entry in project.benchmarks}
    return path in files | scripts or Path(path).parent.as_posix() in scripts


def _pytest_settings(pyproject: Path) -> object:
    try:
        return tomllib.loads(pyproject.read_text(encoding="utf-8-sig")).get("tool", {}).get("pytest")
    except (OSError, ValueError):
        return None


def _with_new_tests(base: Base, folder: Path, edited: Collection[str]) -> Path:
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


def _with_old_tests(base: Base, folder: Path, edited: Collection[str]) -> Path:
    root = copy_work_tree(base, folder, without=edited)
    listed = sources.source_files(base.head_tree)
    built = {*sources.unlisted_inputs(base.work_tree, listed), *sources.source_files(base.head_tree, base.head.ship)}
    for file in built.difference(listed):
        if file.is_relative_to(base.work_tree):
            copy_file(file, root / file.relative_to(base.work_tree))
    return root


def _without(side: Sources, edited: Collection[str]) -> Sources:
    """Keep a worker from taking the other side's tests for a sign that it has loaded the wrong code."""
    return replace(side, edits=tuple(edit for edit in side.edits if edit.path not in edited))
