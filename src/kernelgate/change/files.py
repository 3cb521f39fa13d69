"""The files that a change touches, sorted by what they can affect."""

import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .imports import Reach

_PROSE = re.compile(r".*\.(md|rst|png|jpe?g|gif|svg|pdf)|(LICEN[CS]E|NOTICE|CODEOWNERS).*|\.gitignore", re.IGNORECASE)
_PINS = re.compile(
    r".*(requirements|constraints).*\.(txt|in)|.*\.lock|pylock.*\.toml|setup\.(py|cfg)|Pipfile|pixi\.toml"
    r"|(environment|conda).*\.ya?ml|(.*\.)?Dockerfile.*|\.python-version"
)


@dataclass(frozen=True)
class ChangedFiles:
    repository: Path
    # All absolute, in the work tree.
    python: set[Path]
    # They pin dependencies, so the base should have run in another environment.
    pins: set[Path]
    baselines: set[Path]
    # Anything might read them.
    others: set[Path]

    def touching(self, reach: Reach) -> set[Path]:
        """Those that the code within this reach may depend on."""
        if not reach.is_certain:
            return self.python | self.others
        # A package that is installed from another folder of the repository counts as outside.
        installed = {
            path for path in self.python if reach.outside & {*path.relative_to(self.repository).parts, path.stem}
        }
        return (self.python & reach.files) | installed | self.others


def sort_files(changed: Collection[str], repository: Path, base: Path, manifest: Path, baselines: Path) -> ChangedFiles:
    """`changed` is relative to `repository`, of which `base` is the earlier revision."""
    files = ChangedFiles(repository, set(), set(), set(), set())
    for name in changed:
        path = repository / name
        if path == manifest or _PROSE.fullmatch(path.name) or "__pycache__" in path.parts:
            continue
        if path.parent == baselines:
            files.baselines.add(path)
        elif path.name == "pyproject.toml":
            (files.others if _dependencies(path) == _dependencies(base / name) else files.pins).add(path)
        elif _PINS.fullmatch(path.name) or (path.parent.name == "requirements" and path.suffix == ".txt"):
            files.pins.add(path)
        else:
            (files.python if path.suffix == ".py" else files.others).add(path)
    return files


def _dependencies(pyproject: Path) -> list[Any]:
    def within(table: dict[str, Any], at: str) -> list[Any]:
        found = []
        for key, value in sorted(table.items()):
            if "dependenc" in key or key in ("requires-python", "sources"):
                found.append((at, key, value))
            elif isinstance(value, dict):
                found += within(value, f"{at}.{key}")
        return found

    try:
        return within(tomllib.loads(pyproject.read_text(encoding="utf-8-sig")), "")
    except (OSError, ValueError):
        return []
