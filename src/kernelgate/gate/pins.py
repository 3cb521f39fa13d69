"""Reads which distributions a file pins, in the usual formats of requirements and lock files."""

import ast
import configparser
import json
import re
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from packaging.utils import canonicalize_name

# The name of what may pin anything: an index, an image, or a file or line that cannot be read.
ANYTHING = "*"

_LISTS = re.compile(r".*(requirements|constraints).*\.(txt|in|lock)|(environment|conda(?!-lock)).*\.ya?ml")
_LOCKS_OF_URLS = re.compile(r"pixi\.lock|(.*\.)?conda-lock\.ya?ml")
_TOML_LOCKS = re.compile(r".*\.lock|pylock.*\.toml")
_DOCKERFILE = re.compile(r"(.*\.)?Dockerfile.*")
_TOML_PROJECTS = ("pyproject.toml", "pixi.toml", "Pipfile")
_NAME = re.compile(r"([\w.-]+::)?(?P<name>[A-Za-z0-9][\w.-]*)\s*($|[\[(<>=!~;@ ]|:(\s|$))")
_INCLUDE = re.compile(r"(-r|-c|--requirement|--constraint)[\s=]*(?P<file>\S+)")
# Keys of a TOML project: those that list requirements, and those that say where distributions come from.
_REQUIREMENTS_KEY = re.compile(r".*dependenc.*|requires|dev-packages")
_INDEX_KEY = re.compile(r"(extra-)?index(-urls?)?|source|channels|find-links")
# What says, in a lock file's entry, which build of a distribution is installed.
_IDENTITY = ("version", "source", "index", "vcs", "git", "revision", "ref", "archive", "url", "directory", "path")


class Pin(NamedTuple):
    distribution: str
    text: str


def holds_only_pins(path: Path) -> bool:
    """Whether a file has no other purpose, as a build script or a project's settings have."""
    return _reader(path) is not None and path.name not in (*_TOML_PROJECTS, "setup.py", "setup.cfg")


def changed(before: Path, after: Path) -> set[str]:
    """Name the distributions that two versions of a file pin differently. Either version may be absent."""
    read = _reader(after)
    if not read or _text(before) == _text(after):
        return set()
    try:
        old = set(read(before)) if before.exists() else set()
        new = set(read(after)) if after.exists() else set()
        if read is _in_list and before.exists() and after.exists():
            old |= set(_included_by(before))
            new |= set(_included_by(after))
    except (OSError, ValueError, SyntaxError, LookupError, TypeError, RecursionError, configparser.Error):
        return {ANYTHING}
    return {pin.distribution for pin in old ^ new}


def changes_other_settings(before: Path, after: Path) -> bool:
    """Whether two versions of a TOML project differ in more than its requirements and its own version."""

    def others(table: dict[str, Any]) -> dict[str, Any]:
        kept = {}
        for key, value in table.items():
            rest = others(value) if isinstance(value, dict) else value
            if rest != {} and key != "version" and not _lists_requirements(key, value):
                kept[key] = rest
        return kept

    try:
        return others(tomllib.loads(_text(before))) != others(tomllib.loads(_text(after)))
    except ValueError:
        return True


def _reader(path: Path) -> Callable[[Path], Iterator[Pin]] | None:
    name = path.name
    if name in _TOML_PROJECTS:
        return _in_toml_project
    if _LOCKS_OF_URLS.fullmatch(name):
        return _in_lock_of_urls
    if _LISTS.fullmatch(name) or (path.parent.name == "requirements" and path.suffix in (".txt", ".in")):
        return _in_list
    if _DOCKERFILE.fullmatch(name):
        return _in_dockerfile
    by_name = {
        "setup.py": _in_setup_script,
        "setup.cfg": _in_setup_config,
        "Pipfile.lock": _in_pipfile_lock,
        ".python-version": _in_python_version,
    }
    if name in by_name:
        return by_name[name]
    # Crates are compiled into each side's own build.
    return _in_toml_lock if _TOML_LOCKS.fullmatch(name) and name != "Cargo.lock" else None


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8-sig", errors="replace") if file.is_file() else ""


def _pin(name: str, text: object) -> Pin:
    return Pin(canonicalize_name(name), str(text))


def _requirement(line: str) -> Pin:
    found = re.search(r"#egg=(?P<name>[\w.-]+)", line) or _NAME.match(line)
    return _pin(found["name"], line.replace(" ", "")) if found else Pin(ANYTHING, line)


def _lines(text: str) -> Iterator[str]:
    """Give the lines without comments and hashes, and without the dash of an item in YAML."""
    for raw in text.splitlines():
        line = re.sub(r"(^|\s)#.*|--hash[= ]\S+|^\s*- ", "", raw).strip(" \t\\'\"")
        if line:
            yield line


def _is_in_the_repository(location: object) -> bool:
    """Whether a distribution's location is a folder below the file that names it, as the project's own is."""
    return isinstance(location, str) and not location.startswith(("..", "/")) and not re.search(r":|\.whl$", location)


def _in_list(file: Path) -> Iterator[Pin]:
    for line in _lines(_text(file)):
        is_the_project = re.fullmatch(r"(-e\s+)?(file:)?\./?(\[.*\])?", line)
        if not is_the_project and not _INCLUDE.fullmatch(line):
            yield _requirement(line)


def _included_by(file: Path) -> Iterator[Pin]:
    for line in _lines(_text(file)):
        include = _INCLUDE.fullmatch(line)
        if not include:
            continue
        included = file.parent / include["file"]
        if included.is_file():
            yield from _in_list(included)
            yield from _included_by(included)
        else:
            yield Pin(ANYTHING, line)


def _in_toml_project(file: Path) -> Iterator[Pin]:
    project = tomllib.loads(_text(file))
    if file.name == "Pipfile":
        yield from _in_requirements(project.get("packages", {}))
    yield from _in_settings(project)


def _lists_requirements(key: str, value: object) -> bool:
    # uv's `sources` is a table by distribution. A list of that name holds files to compile.
    return bool(_REQUIREMENTS_KEY.fullmatch(key)) or (key == "sources" and isinstance(value, dict))


def _in_settings(table: dict[str, Any]) -> Iterator[Pin]:
    for key, value in table.items():
        if key == "requires-python":
            yield Pin("python", value)
        elif _lists_requirements(key, value):
            yield from _in_requirements(value)
        elif _INDEX_KEY.fullmatch(key) and re.search(r"://|conda|nvidia|pytorch", str(value)):
            yield Pin(ANYTHING, str(value))
        elif isinstance(value, dict):
            yield from _in_settings(value)


def _in_requirements(value: object) -> Iterator[Pin]:
    """Read a list of requirements, a table of such lists, or a table of versions by name."""
    if isinstance(value, list):
        yield from (_requirement(item) for item in value if isinstance(item, str) and not item.startswith("-e file:"))
    elif isinstance(value, dict):
        for key, item in value.items():
            if isinstance(item, list) and (not item or any(isinstance(part, str) for part in item)):
                yield from _in_requirements(item)
            else:
                yield _pin(key.removesuffix("_version"), item)


def _in_setup_script(file: Path) -> Iterator[Pin]:
    """Take every string for a requirement, since a script may put its list together in any way."""
    nodes = list(ast.walk(ast.parse(_text(file))))
    assigned = [node for node in nodes if isinstance(node, ast.Assign)]
    for node in nodes:
        if isinstance(node, ast.keyword) and node.arg == "python_requires":
            yield Pin("python", ast.unparse(node.value))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and _NAME.match(node.value):
            yield _requirement(node.value)
        elif isinstance(node, ast.JoinedStr | ast.BinOp):
            # As in f"torch=={VERSION}", where the variable's value is part of the pin.
            found = _NAME.match(ast.unparse(node).removeprefix("f").lstrip("'\""))
            names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
            values = [ast.unparse(statement) for statement in assigned if ast.unparse(statement.targets[0]) in names]
            if found:
                yield _pin(found["name"], [ast.unparse(node), *values])


def _in_setup_config(file: Path) -> Iterator[Pin]:
    config = configparser.RawConfigParser(strict=False)
    config.read_string(_text(file))
    for section in config.values():
        for key, value in section.items():
            if key == "python_requires":
                yield Pin("python", value)
            elif "require" in section.name + key:
                yield from map(_requirement, _lines(value))


def _in_toml_lock(file: Path) -> Iterator[Pin]:
    """Read the lock files of uv, Poetry and PDM, and `pylock.toml`."""
    lock = tomllib.loads(_text(file))
    yield Pin("python", str(lock.get("requires-python")))
    for entry in lock["package"] if "package" in lock else lock["packages"]:
        source = {**entry, **entry.get("source", {}), **entry.get("directory", {})}
        if not any(
            _is_in_the_repository(source.get(key)) for key in ("editable", "virtual", "directory", "path", "url")
        ):
            yield _pin(entry["name"], [entry.get(key) for key in _IDENTITY])


def _in_pipfile_lock(file: Path) -> Iterator[Pin]:
    for group, entries in json.loads(_text(file)).items():
        if group == "_meta":
            yield Pin("python", str(entries.get("requires")))
            continue
        for name, entry in entries.items():
            if not _is_in_the_repository(entry.get("path")):
                yield _pin(name, [entry.get(key) for key in _IDENTITY])


def _in_lock_of_urls(file: Path) -> Iterator[Pin]:
    """Read the lock files of pixi and conda-lock, in which each distribution's address holds its name and version."""
    urls = re.findall(r"^[\s-]*(?:conda|pypi|url): +(\S*://\S+)", _text(file), re.MULTILINE)
    if not urls:
        raise ValueError("the file names no distribution")
    for url in urls:
        name = re.search(r"/([^/]+)-[^-/]+-[^-/]+\.(conda|tar\.bz2)$", url) or re.search(r"/([\w.-]+?)-\d[^/]*$", url)
        yield _pin(name[1], url) if name else Pin(ANYTHING, url)


def _in_dockerfile(file: Path) -> Iterator[Pin]:
    return (Pin(ANYTHING, line) for line in _lines(_text(file)))


def _in_python_version(file: Path) -> Iterator[Pin]:
    return (Pin("python", line) for line in _lines(_text(file)))
