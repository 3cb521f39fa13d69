"""Classifies the files that a change touches by what they can affect."""

import os
import re
from collections.abc import Collection
from enum import Enum, auto
from pathlib import Path

from . import pins

_PROSE = re.compile(r".*\.(md|rst)|(LICEN[CS]E|NOTICE|COPYING)([-_]\w+)*(\.txt)?|CODEOWNERS|\.gitignore", re.IGNORECASE)
_IMAGE = re.compile(r".*\.(png|jpe?g|gif|svg|pdf)", re.IGNORECASE)
_DOC_FOLDERS = {"doc", "docs", "documentation"}
_NATIVE_SOURCE = re.compile(r".*\.(c|cc|cpp|cxx|cu|cuh|h|hh|hpp|hxx|inl|inc|ptx|hip|pyx|pxd|rs)")
_BUILD_SCRIPT = re.compile(r"setup\.py|CMakeLists\.txt|.*\.cmake|(GNU)?[Mm]akefile|meson\.build|Cargo\.lock")


class Role(Enum):
    """What kind of file a changed file is, which decides what it can affect."""

    PYTHON = auto()
    # It affects only a case that is seen to read it.
    PROSE = auto()
    BASELINE = auto()
    # It pins dependencies, and does nothing else that the change edits. `dependencies.py` says whether they count.
    PINS = auto()
    NATIVE_SOURCE = auto()
    # A build script or a submodule: compiled code may be made from it too.
    BUILD_INPUT = auto()
    # Anything might read it.
    OTHER = auto()


def classify_files(changed: Collection[str], head: Path, base: Path, root: Path, baselines: Path) -> dict[str, Role]:
    """Return the kind of each changed file, such as Python code or prose, by its path from the project's `root`.

    The names in `changed` are relative to the checkouts `head` and `base`. `baselines` is the stored baselines' folder.
    """
    roles = {}
    for name in sorted(changed):
        if "__pycache__" in Path(name).parts:
            continue
        is_baseline = (head / name).parent == baselines
        roles[os.path.relpath(head / name, root)] = Role.BASELINE if is_baseline else _classify_file(name, head, base)
    return roles


def _classify_file(name: str, head: Path, base: Path) -> Role:
    """Work out what kind of file changed, such as Python code, prose or dependency pins, from its path and contents."""
    path, sides = Path(name), (base / name, head / name)
    is_in_docs = not _DOC_FOLDERS.isdisjoint(path.parts[:-1])
    if any(side.is_symlink() for side in sides):
        return Role.OTHER
    if any(side.is_dir() for side in sides):
        return Role.BUILD_INPUT
    if pins.holds_only_pins(path) or (path.name == "pyproject.toml" and not pins.changes_other_settings(*sides)):
        changed = pins.changed_distributions(*sides)
        # The docs have tools of their own, whose files cannot be read here.
        if not changed or (is_in_docs and changed == {pins.ANYTHING}):
            return Role.PROSE
        return Role.PINS
    if _BUILD_SCRIPT.fullmatch(path.name) and not is_in_docs:
        return Role.BUILD_INPUT
    if path.suffix == ".py":
        return Role.PYTHON
    if is_in_docs or _PROSE.fullmatch(path.name) or (_IMAGE.fullmatch(name) and "/" not in name):
        return Role.PROSE
    return Role.NATIVE_SOURCE if _NATIVE_SOURCE.fullmatch(path.name) else Role.OTHER
