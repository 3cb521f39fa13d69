"""Sorts the files that a change touches by what they can affect."""

import ast
import configparser
import os
import re
import tomllib
from collections.abc import Collection, Iterator
from enum import Enum, auto
from pathlib import Path
from typing import Any

_PROSE = re.compile(r".*\.(md|rst)|(LICEN[CS]E|NOTICE|COPYING)([-_]\w+)*(\.txt)?|CODEOWNERS|\.gitignore", re.IGNORECASE)
_IMAGE = re.compile(r".*\.(png|jpe?g|gif|svg|pdf)", re.IGNORECASE)
_DOC_FOLDERS = {"doc", "docs", "documentation"}
_NATIVE_SOURCE = re.compile(r".*\.(c|cc|cpp|cxx|cu|cuh|h|hh|hpp|hxx|inl|inc|ptx|hip|pyx|pxd|rs)")
_BUILD_SCRIPT = re.compile(r"setup\.py|CMakeLists\.txt|.*\.cmake|(GNU)?[Mm]akefile|meson\.build")
_PIN_LISTS = re.compile(r".*(requirements|constraints).*\.(txt|in)|(environment|conda).*\.ya?ml")
_OTHER_PINS = re.compile(r".*\.lock|pylock.*\.toml|Pipfile|pixi\.toml|(.*\.)?Dockerfile.*|\.python-version")
# Packages that no kernel runs with.
_TOOLS = re.compile(
    r"[-\s]*(sphinx|mkdocs|myst|furo|docutils|ruff|black|isort|flake8|pylint|mypy|pyright|types-|pre[-_]commit|codespell"
    r"|yapf|clang-format|pytest|coverage|tox|nox|twine|kernelgate)",
    re.IGNORECASE,
)


class Role(Enum):
    PYTHON = auto()
    # It affects only a case that is seen to read it.
    PROSE = auto()
    BASELINE = auto()
    # It pins dependencies, so the base should have run in another environment.
    PINS = auto()
    NATIVE_SOURCE = auto()
    # A build script or a submodule: compiled code may be made from it too.
    BUILD_INPUT = auto()
    # Anything might read it.
    OTHER = auto()


def sort_files(changed: Collection[str], head: Path, base: Path, root: Path, baselines: Path) -> dict[str, Role]:
    """Give each file's role, by its path from the project's `root`. `changed` is relative to `head` and to `base`."""
    return {
        os.path.relpath(head / name, root): Role.BASELINE
        if (head / name).parent == baselines
        else _role(name, head, base)
        for name in sorted(changed)
        if "__pycache__" not in Path(name).parts
    }


def _role(name: str, head: Path, base: Path) -> Role:
    path, sides = Path(name), (base / name, head / name)
    is_in_docs = not _DOC_FOLDERS.isdisjoint(path.parts[:-1])
    if any(side.is_symlink() for side in sides):
        return Role.OTHER
    if any(side.is_dir() for side in sides):
        return Role.BUILD_INPUT
    if _changes_pins(path, *sides) and not is_in_docs:
        return Role.PINS
    if _BUILD_SCRIPT.fullmatch(path.name) and not is_in_docs:
        return Role.BUILD_INPUT
    if path.suffix == ".py":
        return Role.PYTHON
    if is_in_docs or _PROSE.fullmatch(path.name) or _is_pin_list(path) or (_IMAGE.fullmatch(name) and "/" not in name):
        return Role.PROSE
    return Role.NATIVE_SOURCE if _NATIVE_SOURCE.fullmatch(path.name) else Role.OTHER


def _is_pin_list(path: Path) -> bool:
    return bool(_PIN_LISTS.fullmatch(path.name)) or (path.parent.name == "requirements" and path.suffix == ".txt")


def _changes_pins(path: Path, before: Path, after: Path) -> bool:
    if _OTHER_PINS.fullmatch(path.name):
        return True
    readers = {"pyproject.toml": _in_pyproject, "setup.py": _in_setup_script, "setup.cfg": _in_setup_config}
    if not (read := _lines if _is_pin_list(path) else readers.get(path.name)):
        return False
    try:
        old, new = (
            set(read(side.read_text(encoding="utf-8-sig") if side.exists() else "")) for side in (before, after)
        )
    except (OSError, ValueError, SyntaxError, configparser.Error):
        return True
    return not all(map(_TOOLS.match, old ^ new))


def _lines(text: str) -> Iterator[str]:
    lines = (line.partition("#")[0].strip(" \t\\") for line in text.splitlines())
    return (line for line in lines if line and not line.startswith("--hash"))


def _in_pyproject(text: str) -> Iterator[str]:
    def within(value: Any, key: str, counts: bool) -> Iterator[str]:
        if isinstance(value, dict):
            for name, item in value.items():
                yield from within(item, name, counts or "dependenc" in name or name in ("requires-python", "sources"))
        elif counts:
            yield from map(str, value) if isinstance(value, list) else [f"{key} {value}"]

    return within(tomllib.loads(text), "", False)


def _in_setup_script(text: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(text)):
        name = (
            node.arg
            if isinstance(node, ast.keyword)
            else ast.unparse(node.targets[0])
            if isinstance(node, ast.Assign)
            else ""
        )
        if re.search("require|dep", name or "", re.IGNORECASE):
            yield from (str(each.value) for each in ast.walk(node) if isinstance(each, ast.Constant))


def _in_setup_config(text: str) -> Iterator[str]:
    config = configparser.RawConfigParser(strict=False)
    config.read_string(text)
    for section in config.values():
        yield from (line for key in section if "require" in section.name + key for line in _lines(section[key]))
