"""Finds a project's root and manifest, and loads it."""

import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..errors import UsageError
from ..records.case import OWN_TESTS, Acceptance, Case, Device, Unguarded
from ..records.tree import Tree
from . import test_files
from .allowances import read_acceptances, read_unguarded
from .cases import Overrides, expand_cases, read_contracts
from .contracts import Contracts
from .schema import Document, TestFiles
from .toml_files import read_toml
from .validation import ManifestError, validate

DEFAULT_MANIFEST = Path("suites/manifest.toml")
_ROOT_MARKERS = ("pyproject.toml", "setup.py", ".git")


@dataclass(frozen=True)
class Project:
    """A project's loaded manifest: its cases and settings, and where it is."""

    root: Path
    manifest: Path
    pythonpath: tuple[str, ...]
    cases: list[Case]
    acceptances: list[Acceptance]
    # Patterns of ignored files that a cluster's nodes need too.
    ship: list[str]
    # A shell command that builds a checkout of another revision.
    build: str | None
    # The names of the checks that the project defines.
    own_checks: list[str]
    unguarded: list[Unguarded]
    contracts: Contracts
    # The command lines of the scripts whose calls give sizes to time. One word may also name a folder of scripts.
    benchmarks: list[str]
    # All the files that its cases need, if it has no manifest and so does not own the folder `root`.
    files: list[Path] | None = None

    @property
    def adopted_files(self) -> list[Case]:
        """Return the cases that stand for pytest files whose calls of operators become further cases."""
        return [case for case in self.cases if case.is_adopted_file]

    @property
    def adopts(self) -> bool:
        """Return whether the project takes cases from the calls of its tests or benchmark scripts."""
        return bool(self.adopted_files or self.benchmarks)

    @property
    def tree(self) -> Tree:
        """Return what a worker needs in order to import the project from its root."""
        paths = [case.operator.kernel.path for case in self.cases if not case.test_file]
        packages = {path.replace(":", ".").partition(".")[0] for path in paths}
        return Tree(str(self.root), self.pythonpath, kernel_packages=tuple(sorted(packages)))

    @property
    def manifest_name(self) -> str:
        """Return the manifest's path from the root, or "" if it is the usual one, which needs no --manifest."""
        if self.files is not None or self.manifest == find_manifest(self.root):
            return ""
        return os.path.relpath(self.manifest, self.root)

    def files_matching(self, entries: Iterable[Unguarded | Acceptance], paths: Iterable[str]) -> set[str]:
        """Return the paths that match a pattern of any of the entries, or that lie in a folder which matches one."""
        matches: set[Path] = set()
        for entry in entries:
            for pattern in entry.paths:
                matches.update(self.root.glob(pattern))
        return {path for path in paths if not matches.isdisjoint([self.root / path, *(self.root / path).parents])}


def locate(start: Path, manifest: Path | None = None) -> tuple[Path, Path]:
    """Return the project's root and its manifest's path, searching upward from `start` unless the manifest is named."""
    if manifest is not None:
        manifest = (start / manifest).resolve()
        if not manifest.is_file():
            raise UsageError(f"{manifest}: no such manifest file")
        return _find_root(manifest, start.resolve()), manifest
    for folder in (start.resolve(), *start.resolve().parents):
        if found := find_manifest(folder):
            return folder, found
    advice = "`kernelgate adopt` writes one, or name a manifest with --manifest"
    raise UsageError(f"no {DEFAULT_MANIFEST} in {start} or any folder above it; {advice}")


def locate_or_choose(start: Path, manifest: Path | None = None) -> tuple[Path, Path]:
    """Return the project's root and its manifest's path, which need not exist yet.

    A new manifest belongs at the top of the package or the repository.
    """
    start = start.resolve()
    if manifest is not None:
        manifest = (start / manifest).resolve()
        return _find_root(manifest, start), manifest
    for folder in (start, *start.parents):
        if found := find_manifest(folder):
            return folder, found
        if any((folder / name).exists() for name in _ROOT_MARKERS):
            return folder, folder / DEFAULT_MANIFEST
    return start, start / DEFAULT_MANIFEST


def find_manifest(root: Path) -> Path | None:
    """Return the manifest that a folder's pyproject.toml names, or else its suites/manifest.toml, or else None."""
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
    """Read and check a manifest, and expand it into cases. Raise UsageError for any mistake in it.

    `devices` are the kinds that exist. Until a tree `is_built`, it may lack the folders and tests that the manifest
    names. With `may_be_empty`, the manifest may be absent or declare nothing.
    """
    kinds = list(devices)
    try:
        raw = {} if may_be_empty and not manifest.exists() else read_toml(manifest)
        document = validate(raw, kinds)
        tests = [TestFiles(path=entry) if isinstance(entry, str) else entry for entry in document.tests]
        _check_paths(document, tests, root if is_built else None)
        _check_top_level_keys(document, may_be_empty)
        cases = expand_cases(document, overrides or {}, seed, kinds)
        acceptances = read_acceptances(document)
        cases += test_files.as_cases(root, tests, kinds, document.targets, must_match=is_built)
        return Project(
            root=root,
            manifest=manifest,
            pythonpath=tuple(dict.fromkeys([*document.pythonpath, "."])),
            cases=cases,
            acceptances=acceptances,
            ship=document.ship,
            build=document.build,
            own_checks=list(document.checks),
            unguarded=read_unguarded(document),
            contracts=read_contracts(document, kinds),
            benchmarks=document.benchmarks,
        )
    except ManifestError as mistake:
        raise UsageError(f"{manifest}: {mistake}") from None


def make_project_of_files(root: Path, origin: Path, cases: list[Case], files: list[Path]) -> Project:
    """Return a project that has no manifest, but whose `cases` need these files. Its errors name the file `origin`."""
    return Project(
        root=root,
        manifest=origin,
        pythonpath=(),
        cases=cases,
        acceptances=[],
        ship=[],
        build=None,
        own_checks=[],
        unguarded=[],
        contracts=read_contracts(Document(), []),
        benchmarks=[],
        files=files,
    )


def _check_paths(document: Document, tests: list[TestFiles], root: Path | None) -> None:
    """Raise a manifest error for a bad folder, script or path pattern. Without a root, only spelling is checked."""
    for index, folder in enumerate(document.pythonpath):
        if root and not (root / folder).is_dir():
            raise ManifestError(f"pythonpath[{index}]", f"expected a folder, but {root / folder} is not one")
    for index, command in enumerate(document.benchmarks):
        _require_script(root, command, f"benchmarks[{index}]")
    patterns_by_key = {"ship": document.ship, "tests": [entry.path for entry in tests]}
    patterns_by_key |= {f"unguarded[{index}].paths": entry.paths for index, entry in enumerate(document.unguarded)}
    patterns_by_key |= {f"accept[{index}].paths": entry.paths for index, entry in enumerate(document.accept)}
    for key, patterns in patterns_by_key.items():
        for index, pattern in enumerate(patterns):
            if (key, pattern) != ("tests", "."):
                _require_pattern(pattern, f"{key}[{index}]")


def _check_top_level_keys(document: Document, may_be_empty: bool) -> None:
    """Raise a manifest error if `build` is blank, nothing is declared to run, or an operator has a reserved name.

    The reserved name is the one under which test files are reported. `may_be_empty` allows a manifest with nothing to
    run.
    """
    if document.build is not None and (not document.build.strip() or "\0" in document.build):
        raise ManifestError("build", f"expected a shell command, such as 'make'; got {document.build!r}")
    if not (document.ops or document.tests or document.benchmarks or may_be_empty):
        raise ManifestError("ops", "this key is required, and missing")
    if document.tests and OWN_TESTS in document.ops:
        raise ManifestError(f"ops.{OWN_TESTS}", "the files of `tests` go by this name; choose another")


def _require_script(root: Path | None, command: str, key: str) -> None:
    """Raise a manifest error unless a `benchmarks` entry names a script or a folder.

    Without a root, only the entry's spelling is checked.
    """
    try:
        path = shlex.split(command)[0].partition("::")[0]
    except (ValueError, IndexError):
        raise ManifestError(key, f"expected a folder, or a Python file with its arguments; got {command!r}") from None
    _require_pattern(path, key)
    if root and not ((root / path).is_dir() or (path.endswith(".py") and (root / path).is_file())):
        raise ManifestError(key, f"{root / path} is neither a folder nor a Python file; quote a name that has spaces")


def _require_pattern(pattern: str, key: str) -> None:
    """Raise a manifest error unless a string is a valid glob pattern that stays within the project."""
    parts = Path(pattern).parts
    leaves_the_project = "/" in parts or ".." in parts
    misuses_wildcard = any("**" in part and part != "**" for part in parts)
    if not parts or leaves_the_project or misuses_wildcard or "\\" in pattern:
        raise ManifestError(
            key, f"expected a path or pattern within the project, such as 'build/**/*.so', got {pattern!r}"
        )


def _find_root(manifest: Path, start: Path) -> Path:
    """Return the project's root for a manifest that was named on the command line.

    It is the nearest folder above the manifest that is `start`, or that has a pyproject.toml or the usual manifest.
    Failing that, it is the manifest's own folder.
    """
    for folder in manifest.parents:
        if folder == start or (folder / "pyproject.toml").is_file() or (folder / DEFAULT_MANIFEST).is_file():
            return folder
    return manifest.parent
