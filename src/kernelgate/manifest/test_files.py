"""Finds a project's own pytest files, and makes each one a correctness case."""

import configparser
import os
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ..records.case import OWN_TESTS, Callee, Case, Device, Operator, TestFile
from ..records.targets import Target
from .schema import TestFiles
from .validation import ManifestError

# The operator of every test file. Its paths are placeholders, since tests bring their own references and inputs.
_OPERATOR = Operator(OWN_TESTS, Callee("pytest:main"), "pytest:main", "pytest:main")
# The files in which pytest looks for its settings.
SETTINGS_FILES = (
    *("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"),
    *("pyproject.toml", "tox.ini", "setup.cfg"),
)


def as_cases(
    root: Path, entries: Sequence[TestFiles], devices: list[Device], targets: Sequence[Target], must_match: bool
) -> list[Case]:
    """Return a case for each pytest file that the manifest's `tests` entries match, sorted by path.

    A file that several entries match takes the settings of the last. With `must_match`, an entry that matches nothing
    is an error.
    """
    cases: dict[str, Case] = {}
    for index, entry in enumerate(entries):
        files = _match_entry(root, entry)
        if must_match and not files:
            raise ManifestError(f"tests[{index}]", f"no test file in {root} matches {entry.path!r}")
        cases |= {file.path: as_case(file, entry.devices or devices, targets) for file in files}
    return [cases[path] for path in sorted(cases)]


def as_case(file: TestFile, devices: list[Device], targets: Sequence[Target] = ()) -> Case:
    """Return the correctness case that stands for one pytest file, whose launches are compiled for `targets`."""
    operator = replace(_OPERATOR, targets=list(dict.fromkeys(targets)))
    return Case(f"{OWN_TESTS}/{file.path}", "correctness", operator, {}, devices=devices, test_file=file)


def _match_entry(root: Path, entry: TestFiles) -> list[TestFile]:
    """Return the Python files that one `tests` entry names, matches, or has in a folder that it matches."""
    files = []
    matches = root.glob(entry.path) if Path(entry.path).parts else [root]  # "." is no pattern
    for match in matches:
        paths, folder = [match], ""
        if match.is_dir() and entry.adopt:
            paths, folder = _find_collectable_files(root, match), match.relative_to(root).as_posix()
        elif match.is_dir():
            paths = list(match.rglob("test_*.py"))
        for path in paths:
            if path.suffix == ".py":
                name = path.relative_to(root).as_posix()
                files.append(TestFile(name, folder, tuple(entry.args), entry.adopt, entry.gpus))
    return files


def _find_collectable_files(root: Path, folder: Path) -> list[Path]:
    """Return the files in a folder that pytest may collect, by its default patterns and any `python_files` setting.

    pytest's hooks and flags may yet leave some out, which then give no result.
    """
    patterns = ["test_*.py", "*_test.py"]
    for place in (folder, *folder.parents):
        if place.is_relative_to(root):
            patterns += [pattern for name in SETTINGS_FILES for pattern in _read_python_files_setting(place / name)]
    found = []
    for here, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "." and not Path(here, name, "pyvenv.cfg").exists()]
        paths = [Path(here, name) for name in names]
        found += [path for path in paths if any(path.match(pattern) for pattern in patterns)]
    return [path for path in found if path.name not in ("conftest.py", "__init__.py")]


def _read_python_files_setting(settings: Path) -> list[str]:
    """Return the `python_files` patterns in one of pytest's settings files.

    A file that is absent or broken has none, since pytest itself reports a broken one.
    """
    value: str | list[str] = ""
    with suppress(OSError, ValueError, AttributeError, configparser.Error):
        text = settings.read_text(encoding="utf-8-sig")
        if settings.suffix == ".toml":
            document = tomllib.loads(text)
            table = document.get("tool", document).get("pytest", {})
            value = table.get("ini_options", table).get("python_files", "")
        else:
            parser = configparser.RawConfigParser(strict=False)
            parser.read_string(text)
            value = " ".join(parser.get(name, "python_files", fallback="") for name in ("pytest", "tool:pytest"))
    return value.split() if isinstance(value, str) else value
