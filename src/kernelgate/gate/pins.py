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

_REQUIREMENTS_FILE = re.compile(r".*(requirements|constraints).*\.(txt|in|lock)|(environment|conda(?!-lock)).*\.ya?ml")
_URL_LOCK = re.compile(r"pixi\.lock|(.*\.)?conda-lock\.ya?ml")
_TOML_LOCK = re.compile(r".*\.lock|pylock.*\.toml")
_DOCKERFILE = re.compile(r"(.*\.)?Dockerfile.*")
_TOML_PROJECTS = ("pyproject.toml", "pixi.toml", "Pipfile")
_REQUIREMENT_NAME = re.compile(r"([\w.-]+::)?(?P<name>[A-Za-z0-9][\w.-]*)\s*($|[\[(<>=!~;@ ]|:(\s|$))")
_INCLUDE = re.compile(r"(-r|-c|--requirement|--constraint)[\s=]*(?P<file>\S+)")
# Keys of a TOML project: those that list requirements, and those that say where distributions come from.
_REQUIREMENTS_KEY = re.compile(r".*dependenc.*|requires|dev-packages")
_INDEX_KEY = re.compile(r"(extra-)?index(-urls?)?|source|channels|find-links")
# What says, in a lock file's entry, which build of a distribution is installed.
_BUILD_IDENTITY_KEYS = (
    "version",
    "source",
    "index",
    "vcs",
    "git",
    "revision",
    "ref",
    "archive",
    "url",
    "directory",
    "path",
)


class Pin(NamedTuple):
    """A distribution's canonical name, and the text that says which version or build of it is wanted."""

    distribution: str
    text: str


def holds_only_pins(path: Path) -> bool:
    """Return whether a path names a requirements file, a lock file or the like, which does nothing but pin.

    A build script and a project's settings have other purposes too.
    """
    return _choose_reader(path) is not None and path.name not in (*_TOML_PROJECTS, "setup.py", "setup.cfg")


def changed_distributions(before: Path, after: Path) -> set[str]:
    """Return the distributions that two versions of a file pin differently. Either version may be absent."""
    read = _choose_reader(after)
    if not read or _read_text(before) == _read_text(after):
        return set()
    try:
        old = set(read(before)) if before.exists() else set()
        new = set(read(after)) if after.exists() else set()
        if read is _read_requirements_file and before.exists() and after.exists():
            old |= set(_read_included_files(before))
            new |= set(_read_included_files(after))
    except (OSError, ValueError, SyntaxError, LookupError, TypeError, RecursionError, configparser.Error):
        return {ANYTHING}
    return {pin.distribution for pin in old ^ new}


def changes_other_settings(before: Path, after: Path) -> bool:
    """Return whether two versions of a TOML project file differ in more than requirements and version numbers."""

    def other_settings(table: dict[str, Any]) -> dict[str, Any]:
        """Return a copy of a TOML table without its requirements, version numbers and empty subtables."""
        kept = {}
        for key, value in table.items():
            rest = other_settings(value) if isinstance(value, dict) else value
            if rest != {} and key != "version" and not _is_requirements_setting(key, value):
                kept[key] = rest
        return kept

    try:
        return other_settings(tomllib.loads(_read_text(before))) != other_settings(tomllib.loads(_read_text(after)))
    except ValueError:
        return True


def _choose_reader(path: Path) -> Callable[[Path], Iterator[Pin]] | None:
    """Return the function that reads the pins of a file with this name, or None if such a file has none."""
    name = path.name
    if name in _TOML_PROJECTS:
        return _read_toml_project
    if _URL_LOCK.fullmatch(name):
        return _read_url_lock
    if _REQUIREMENTS_FILE.fullmatch(name) or (path.parent.name == "requirements" and path.suffix in (".txt", ".in")):
        return _read_requirements_file
    if _DOCKERFILE.fullmatch(name):
        return _read_dockerfile
    by_name = {
        "setup.py": _read_setup_py,
        "setup.cfg": _read_setup_cfg,
        "Pipfile.lock": _read_pipfile_lock,
        ".python-version": _read_python_version,
    }
    if name in by_name:
        return by_name[name]
    # Crates are compiled into each side's own build.
    return _read_toml_lock if _TOML_LOCK.fullmatch(name) and name != "Cargo.lock" else None


def _read_text(file: Path) -> str:
    """Return a file's text, with undecodable bytes replaced, or "" if the file does not exist."""
    return file.read_text(encoding="utf-8-sig", errors="replace") if file.is_file() else ""


def _make_pin(name: str, text: object) -> Pin:
    """Build a `Pin` from a distribution's name, normalised, and the text that says which version is wanted."""
    return Pin(canonicalize_name(name), str(text))


def _parse_requirement(line: str) -> Pin:
    """Turn a line such as `torch>=2.4` into a pin. A line that names no distribution may pin anything."""
    found = re.search(r"#egg=(?P<name>[\w.-]+)", line) or _REQUIREMENT_NAME.match(line)
    return _make_pin(found["name"], line.replace(" ", "")) if found else Pin(ANYTHING, line)


def _requirement_lines(text: str) -> Iterator[str]:
    """Yield a text's non-empty lines without comments, `--hash` options, quotes and the dash of a YAML item."""
    for raw in text.splitlines():
        line = re.sub(r"(^|\s)#.*|--hash[= ]\S+|^\s*- ", "", raw).strip(" \t\\'\"")
        if line:
            yield line


def _is_local_folder(location: object) -> bool:
    """Return whether a distribution's location is a folder below the lock file, as the project's own is."""
    return isinstance(location, str) and not location.startswith(("..", "/")) and not re.search(r":|\.whl$", location)


def _read_requirements_file(file: Path) -> Iterator[Pin]:
    """Yield the pins of a pip requirements file or a conda environment, without following includes."""
    for line in _requirement_lines(_read_text(file)):
        is_the_project = re.fullmatch(r"(-e\s+)?(file:)?\./?(\[.*\])?", line)
        if not is_the_project and not _INCLUDE.fullmatch(line):
            yield _parse_requirement(line)


def _read_included_files(file: Path) -> Iterator[Pin]:
    """Yield the pins of the files that a requirements file includes with `-r` or `-c`, recursively."""
    for line in _requirement_lines(_read_text(file)):
        include = _INCLUDE.fullmatch(line)
        if not include:
            continue
        included = file.parent / include["file"]
        if included.is_file():
            yield from _read_requirements_file(included)
            yield from _read_included_files(included)
        else:
            yield Pin(ANYTHING, line)


def _read_toml_project(file: Path) -> Iterator[Pin]:
    """Yield the pins of a `pyproject.toml`, `pixi.toml` or `Pipfile`."""
    project = tomllib.loads(_read_text(file))
    if file.name == "Pipfile":
        yield from _parse_toml_requirements(project.get("packages", {}))
    yield from _find_pins_in_table(project)


def _is_requirements_setting(key: str, value: object) -> bool:
    """Return whether a key and its value in a TOML project file list dependencies."""
    # uv's `sources` is a table by distribution. A list of that name holds files to compile.
    return bool(_REQUIREMENTS_KEY.fullmatch(key)) or (key == "sources" and isinstance(value, dict))


def _find_pins_in_table(table: dict[str, Any]) -> Iterator[Pin]:
    """Yield the pins in a TOML table and its subtables: requirements, the Python version and package indexes."""
    for key, value in table.items():
        if key == "requires-python":
            yield Pin("python", value)
        elif _is_requirements_setting(key, value):
            yield from _parse_toml_requirements(value)
        elif _INDEX_KEY.fullmatch(key) and re.search(r"://|conda|nvidia|pytorch", str(value)):
            yield Pin(ANYTHING, str(value))
        elif isinstance(value, dict):
            yield from _find_pins_in_table(value)


def _parse_toml_requirements(value: object) -> Iterator[Pin]:
    """Yield the pins in a TOML list of requirements, a table of such lists, or a table of versions by name."""
    if isinstance(value, list):
        yield from (
            _parse_requirement(item) for item in value if isinstance(item, str) and not item.startswith("-e file:")
        )
    elif isinstance(value, dict):
        for key, item in value.items():
            if isinstance(item, list) and (not item or any(isinstance(part, str) for part in item)):
                yield from _parse_toml_requirements(item)
            else:
                yield _make_pin(key.removesuffix("_version"), item)


def _read_setup_py(file: Path) -> Iterator[Pin]:
    """Yield the pins of a `setup.py` without running it.

    Every string is taken for a requirement, since a script may put its list together in any way.
    """
    nodes = list(ast.walk(ast.parse(_read_text(file))))
    assigned = [node for node in nodes if isinstance(node, ast.Assign)]
    for node in nodes:
        if isinstance(node, ast.keyword) and node.arg == "python_requires":
            yield Pin("python", ast.unparse(node.value))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and _REQUIREMENT_NAME.match(node.value):
            yield _parse_requirement(node.value)
        elif isinstance(node, ast.JoinedStr | ast.BinOp):
            # As in f"torch=={VERSION}", where the variable's value is part of the pin.
            found = _REQUIREMENT_NAME.match(ast.unparse(node).removeprefix("f").lstrip("'\""))
            names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
            values = [ast.unparse(statement) for statement in assigned if ast.unparse(statement.targets[0]) in names]
            if found:
                yield _make_pin(found["name"], [ast.unparse(node), *values])


def _read_setup_cfg(file: Path) -> Iterator[Pin]:
    """Yield the pins of a `setup.cfg`."""
    config = configparser.RawConfigParser(strict=False)
    config.read_string(_read_text(file))
    for section in config.values():
        for key, value in section.items():
            if key == "python_requires":
                yield Pin("python", value)
            elif "require" in section.name + key:
                yield from map(_parse_requirement, _requirement_lines(value))


def _read_toml_lock(file: Path) -> Iterator[Pin]:
    """Yield the pins of a lock file of uv, Poetry or PDM, or of a `pylock.toml`."""
    lock = tomllib.loads(_read_text(file))
    yield Pin("python", str(lock.get("requires-python")))
    entries = lock["package"] if "package" in lock else lock["packages"]
    for entry in entries:
        source = {**entry, **entry.get("source", {}), **entry.get("directory", {})}
        locations = [source.get(key) for key in ("editable", "virtual", "directory", "path", "url")]
        if not any(map(_is_local_folder, locations)):
            yield _make_pin(entry["name"], [entry.get(key) for key in _BUILD_IDENTITY_KEYS])


def _read_pipfile_lock(file: Path) -> Iterator[Pin]:
    """Yield the pins of a `Pipfile.lock`."""
    for group, entries in json.loads(_read_text(file)).items():
        if group == "_meta":
            yield Pin("python", str(entries.get("requires")))
            continue
        for name, entry in entries.items():
            if not _is_local_folder(entry.get("path")):
                yield _make_pin(name, [entry.get(key) for key in _BUILD_IDENTITY_KEYS])


def _read_url_lock(file: Path) -> Iterator[Pin]:
    """Yield the pins of a lock file of pixi or conda-lock, where each URL holds a name and a version."""
    urls = re.findall(r"^[\s-]*(?:conda|pypi|url): +(\S*://\S+)", _read_text(file), re.MULTILINE)
    if not urls:
        raise ValueError("the file names no distribution")
    for url in urls:
        name = re.search(r"/([^/]+)-[^-/]+-[^-/]+\.(conda|tar\.bz2)$", url) or re.search(r"/([\w.-]+?)-\d[^/]*$", url)
        yield _make_pin(name[1], url) if name else Pin(ANYTHING, url)


def _read_dockerfile(file: Path) -> Iterator[Pin]:
    """Yield a pin for each line of a Dockerfile, since any line may install anything."""
    return (Pin(ANYTHING, line) for line in _requirement_lines(_read_text(file)))


def _read_python_version(file: Path) -> Iterator[Pin]:
    """Yield a pin of Python for each line of a `.python-version` file."""
    return (Pin("python", line) for line in _requirement_lines(_read_text(file)))
