"""Baseline files, which are sorted and have a line for each case.

Each kind of hardware and timing method has one main file. An operator that is accepted on its own gets a file beside
it, which takes the place of its lines there. So branches that accept different operators merge without a conflict.
"""

import fcntl
import hashlib
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..errors import UsageError
from ..records.baseline import Baseline, Entry, Source
from ..records.measurement import GpuKernel, Measurement, Summary, Target
from ..records.metrics import MetricName
from ..records.run import Environment
from . import files

FOLDER = Path("ci/baselines")
_FORMAT = 1


class _Line(msgspec.Struct, omit_defaults=True):
    op: str
    source: str
    # A plain number where every sample was the same.
    metrics: dict[MetricName, Summary | float]
    control: dict[MetricName, float] = {}
    kernels: list[GpuKernel] = []
    tuned: dict[str, str] = {}
    seed: int | None = None
    target: Target | None = None


class _File(msgspec.Struct):
    format: int
    hardware: str
    method: str
    sources: dict[str, Source]
    cases: dict[str, _Line]
    manifest: str | None = None
    # Set in the file of one operator.
    op: str | None = None


@dataclass(frozen=True)
class BaselineFiles:
    """One manifest's baseline files for one kind of hardware and timing method."""

    root: Path
    environment: Environment
    # As `Project.manifest_name` gives it.
    manifest: str = ""

    @property
    def path(self) -> Path:
        hardware = re.sub(r"[^a-z0-9]+", "-", self.environment.hardware.lower()).strip("-")
        return self.root / FOLDER / f"{hardware}.{self.environment.method}.json"

    def load(self, own_only: bool = False) -> Baseline:
        """Read every entry. `own_only` leaves out a main file that does not say whose it is, unless it is ours."""
        main = self._read(self.path) if self.path.exists() else None
        is_readable = main and (self._owns(main) or (main.manifest is None and not own_only))
        entries = _entries(main, self.path) if main and is_readable else {}
        for path, stored in self._operator_files().items():
            entries = {case: it for case, it in entries.items() if it.op != stored.op} | _entries(stored, path)
        return entries

    def merge(self, entries: Baseline, dropped: Collection[str], is_whole: bool) -> list[Path]:
        """Add and drop cases, and return the files written. `is_whole` says that the run took the whole manifest."""
        with _locked(self.root / FOLDER):  # another run may be accepting other cases
            before = self.load()
            merged = {case: entry for case, entry in (before | entries).items() if case not in dropped}
            if is_whole and (not self.path.exists() or self._owns(self._read(self.path))):
                self._write(self.path, merged, op=None)
                for path in self._operator_files():
                    path.unlink()
                return [self.path]
            ops = {entry.op for entry in entries.values()} | {before[case].op for case in dropped if case in before}
            paths = {op: self.path.with_suffix(f".{_file_word(self.manifest, op)}.json") for op in sorted(ops)}
            for op, path in paths.items():
                self._write(path, {case: entry for case, entry in merged.items() if entry.op == op}, op)
            return list(paths.values())

    def _owns(self, stored: _File) -> bool:
        return (stored.manifest or "") == self.manifest

    def _operator_files(self) -> dict[Path, _File]:
        found = {path: self._read(path) for path in sorted(self.path.parent.glob(f"{self.path.stem}.*.json"))}
        return {path: stored for path, stored in found.items() if stored.op is not None and self._owns(stored)}

    def _read(self, path: Path) -> _File:
        stored = files.read(path, _File, _FORMAT)
        if (stored.hardware, stored.method) != (self.environment.hardware, self.environment.method):
            raise UsageError(f"{path}: was measured on {stored.hardware} by {stored.method}, not as its name says")
        return stored

    def _write(self, path: Path, baseline: Baseline, op: str | None) -> None:
        def block(entries: dict[str, object]) -> str:
            lines = [f"    {_json(key)}: {_json(value)}" for key, value in sorted(entries.items())]
            return "{\n" + ",\n".join(lines) + "\n  }"

        parts = {
            "format": _json(_FORMAT),
            "hardware": _json(self.environment.hardware),
            "method": _json(self.environment.method),
            "manifest": _json(self.manifest),
            **({} if op is None else {"op": _json(op)}),
            "sources": block({_key(entry.source): entry.source for entry in baseline.values()}),
            "cases": block({case: _line(entry) for case, entry in baseline.items()}),
        }
        files.write(path, ("{\n" + ",\n".join(f'  "{key}": {text}' for key, text in parts.items()) + "\n}\n").encode())


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _file_word(manifest: str, op: str) -> str:
    """Spell an operator for a file's name, with a digest where the spelling alone could be another's."""
    word = re.sub(r"[^a-z0-9_-]+", "-", op.lower())[:60]
    return (
        word
        if word == op and not manifest
        else f"{word}.{hashlib.sha256(_json([manifest, op]).encode()).hexdigest()[:8]}"
    )


def _entries(stored: _File, path: Path) -> Baseline:
    try:
        return {case: _entry(line, stored.sources) for case, line in stored.cases.items()}
    except ValueError as error:
        raise UsageError(f"{path}: is damaged ({error}); restore it from version control, or delete it") from None


def _entry(line: _Line, sources: dict[str, Source]) -> Entry:
    if line.source not in sources:
        raise ValueError(f"no source is named {line.source!r}")
    if "wall_us" not in line.metrics:
        raise ValueError(f"a case of {line.op} has no wall_us")
    metrics = {
        name: each if isinstance(each, Summary) else Summary.exactly(each) for name, each in line.metrics.items()
    }
    return Entry(
        line.op,
        sources[line.source],
        Measurement(
            metrics, control=line.control, kernels=line.kernels, tuned=line.tuned, seed=line.seed, target=line.target
        ),
    )


def _line(entry: Entry) -> _Line:
    metrics: dict[MetricName, Summary | float] = {
        name: each.typical if each == Summary.exactly(each.typical) else each
        for name, each in entry.measurement.metrics.items()
    }
    return _Line(
        entry.op,
        _key(entry.source),
        metrics,
        entry.measurement.control,
        entry.measurement.kernels,
        entry.measurement.tuned,
        entry.measurement.seed,
        entry.measurement.target,
    )


def _key(source: Source) -> str:
    return hashlib.sha256(_json(source).encode()).hexdigest()[:8]


def _json(value: object) -> str:
    return files.encode(value, order="deterministic").decode()
