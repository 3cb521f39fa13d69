"""Finds a project's root and manifest, and loads it."""

import codecs
import os
import shlex
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..records.case import OWN_TESTS, Acceptance, Case, Device, Unguarded
from . import test_files
from .allowances import acceptances, unguarded
from .cases import Overrides, contracts, expand
from .contracts import Contracts
from .schema import TestFiles
from .validation import Mistake, validate

DEFAULT_MANIFEST = Path("suites/manifest.toml")
_LARGEST_FILE = 8 << 20
_MARKS_OF_A_ROOT = ("pyproject.toml", "setup.py", ".git")


@dataclass(frozen=True)
class Project:
    root: Path
    manifest: Path
    pythonpath: tuple[str, ...]
    cases: list[Case]
    acceptances: list[Acceptance]
    # Patterns of ignored files that a cluster's nodes need too.
    ship: list[str]
    # A shell command that builds a checkout of another revision.
    build: str | None
    own_checks: list[str]
    unguarded: list[Unguarded]
    contracts: Contracts
    # The command lines of the scripts whose calls give sizes to time. One word may also name a folder of scripts.
    benchmarks: list[str]

    @property
    def adopted_files(self) -> list[Case]:
        return [case for case in self.cases if case.is_adopted_file]

    @property
    def adopts(self) -> bool:
        return bool(self.adopted_files or self.benchmarks)

    @property
    def manifest_name(self) -> str:
        """Tell this manifest from the project's others. The one that needs no --manifest has the empty name."""
        return "" if self.manifest == manifest_of(self.root) else os.path.relpath(self.manifest, self.root)

    def files_matching(self, entries: Iterable[Unguarded | Acceptance], paths: Iterable[str]) -> set[str]:
        """Pick those of some paths that an entry's pattern matches, or that lie in a folder which one matches."""
        matches = {match for entry in entries for pattern in entry.paths for match in self.root.glob(pattern)}
        return {path for path in paths if not matches.isdisjoint([self.root / path, *(self.root / path).parents])}


def locate(start: Path, manifest: Path | None = None) -> tuple[Path, Path]:
    """The project's root and its manifest, looking upward from `start` unless the manifest is named."""
    if manifest is not None:
        manifest = (start / manifest).resolve()
        if not manifest.is_file():
            raise UsageError(f"{manifest}: no such manifest file")
        return _root_of(manifest, start.resolve()), manifest
    for folder in (start.resolve(), *start.resolve().parents):
        if found := manifest_of(folder):
            return folder, found
    advice = "`kernelgate adopt` writes one, or name a manifest with --manifest"
    raise UsageError(f"no {DEFAULT_MANIFEST} in {start} or any folder above it; {advice}")


def locate_or_choose(start: Path, manifest: Path | None = None) -> tuple[Path, Path]:
    """As `locate`, but the manifest need not exist yet. It then belongs at the top of the package or repository."""
    start = start.resolve()
    if manifest is not None:
        return _root_of(manifest := (start / manifest).resolve(), start), manifest
    for folder in (start, *start.parents):
        if (found := manifest_of(folder)) or any((folder / name).exists() for name in _MARKS_OF_A_ROOT):
            return folder, found or folder / DEFAULT_MANIFEST
    return start, start / DEFAULT_MANIFEST


def manifest_of(root: Path) -> Path | None:
    pyproject = root / "pyproject.toml"
    settings = read_toml(pyproject).get("tool", {}).get("kernelgate", {}) if pyproject.is_file() else {}
    if not settings:
        return root / DEFAULT_MANIFEST if (root / DEFAULT_MANIFEST).is_file() else None
    named = settings.get("manifest") if isinstance(settings, dict) and len(settings) == 1 else None
    if not isinstance(named, str):
        raise UsageError(f"{pyproject}: tool.kernelgate: expected the one key `manifest`, a path; got {settings!r}")
    if not (root / named).is_file():
        raise UsageError(f"{pyproject}: tool.kernelgate.manifest: {root / named} does not exist")
    return root / named


def load(
    root: Path,
    manifest: Path,
    devices: Iterable[Device],
    overrides: Overrides | None = None,
    seed: int = 0,
    is_built: bool = True,
    may_be_empty: bool = False,
) -> Project:
    """Read a manifest. `devices` are the kinds that exist. Until a tree `is_built`, it may lack folders and tests."""
    kinds = list(devices)
    try:
        document = validate({} if may_be_empty and not manifest.exists() else read_toml(manifest), kinds)
        tests = [TestFiles(path=each) if isinstance(each, str) else each for each in document.tests]
        for index, folder in enumerate(document.pythonpath):
            if is_built and not (root / folder).is_dir():
                raise Mistake(f"pythonpath[{index}]", f"expected a folder, but {root / folder} is not one")
        for index, command in enumerate(document.benchmarks):
            _require_script(root if is_built else None, command, f"benchmarks[{index}]")
        lists = {"ship": document.ship, "tests": [each.path for each in tests]}
        lists |= {f"unguarded[{index}].paths": entry.paths for index, entry in enumerate(document.unguarded)}
        lists |= {f"accept[{index}].paths": entry.paths for index, entry in enumerate(document.accept)}
        for key, patterns in lists.items():
            for index, pattern in enumerate(patterns):
                if (key, pattern) != ("tests", "."):
                    _require_pattern(pattern, f"{key}[{index}]")
        if document.build is not None and (not document.build.strip() or "\0" in document.build):
            raise Mistake("build", f"expected a shell command, such as 'make'; got {document.build!r}")
        if not (document.ops or document.tests or document.benchmarks or may_be_empty):
            raise Mistake("ops", "this key is required, and missing")
        if document.tests and OWN_TESTS in document.ops:
            raise Mistake(f"ops.{OWN_TESTS}", "the files of `tests` go by this name; choose another")
        cases, accepted = expand(document, overrides or {}, seed, kinds), acceptances(document)
        cases += test_files.as_cases(root, tests, kinds, must_match=is_built)
        excused, found_operators = unguarded(document), contracts(document, kinds)
    except Mistake as mistake:
        raise UsageError(f"{manifest}: {mistake}") from None
    pythonpath = tuple(dict.fromkeys([*document.pythonpath, "."]))
    return Project(
        root=root,
        manifest=manifest,
        pythonpath=pythonpath,
        cases=cases,
        acceptances=accepted,
        ship=document.ship,
        build=document.build,
        own_checks=list(document.checks),
        unguarded=excused,
        contracts=found_operators,
        benchmarks=document.benchmarks,
    )


def _require_script(root: Path | None, command: str, key: str) -> None:
    """Refuse an entry of `benchmarks` that names nothing. Without a root, only its spelling is checked."""
    try:
        path = shlex.split(command)[0].partition("::")[0]
    except (ValueError, IndexError):
        raise Mistake(key, f"expected a folder, or a Python file with its arguments; got {command!r}") from None
    _require_pattern(path, key)
    if root and not ((root / path).is_dir() or (path.endswith(".py") and (root / path).is_file())):
        raise Mistake(key, f"{root / path} is neither a folder nor a Python file; quote a name that has spaces")


def _require_pattern(pattern: str, key: str) -> None:
    parts = Path(pattern).parts
    if not parts or {"/", ".."} & set(parts) or "\\" in pattern or any("**" in it and it != "**" for it in parts):
        raise Mistake(key, f"expected a path or pattern within the project, such as 'build/**/*.so', got {pattern!r}")


def _root_of(manifest: Path, start: Path) -> Path:
    for folder in manifest.parents:
        if folder == start or (folder / "pyproject.toml").is_file() or (folder / DEFAULT_MANIFEST).is_file():
            return folder
    return manifest.parent


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise UsageError(f"{path}: larger than the limit of {_LARGEST_FILE >> 20} MiB")
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return tomllib.loads(data.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}: line {line} is not UTF-8 text; save the file as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: not valid TOML: {error}") from None
