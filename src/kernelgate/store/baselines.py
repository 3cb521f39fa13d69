"""Reads and writes baseline files, which are sorted and have a line for each case.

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
from ..records.measurement import GpuKernel, Measurement, Summary
from ..records.metrics import MetricName
from ..records.run import Environment
from ..records.targets import Target
from . import files

FOLDER = Path("ci/baselines")
_FORMAT = 1


class _StoredCase(msgspec.Struct, omit_defaults=True):
    """One case's line in a baseline file."""

    op: str
    # A key of the file's `sources`.
    source: str
    # A plain number where every sample was the same.
    metrics: dict[MetricName, Summary | float]
    control: dict[MetricName, float] = {}
    kernels: list[GpuKernel] = []
    tuned: dict[str, str] = {}
    seed: int | None = None
    target: Target | None = None


class _BaselineFile(msgspec.Struct):
    """The contents of one baseline file."""

    format: int
    hardware: str
    method: str
    sources: dict[str, Source]
    cases: dict[str, _StoredCase]
    # The name of the manifest that the file belongs to. It is empty for the project's usual manifest.
    manifest: str = ""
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
        """Return the path of the main baseline file, which is named after the hardware and the timing method."""
        hardware = re.sub(r"[^a-z0-9]+", "-", self.environment.hardware.lower()).strip("-")
        return self.root / FOLDER / f"{hardware}.{self.environment.method}.json"

    def load(self) -> Baseline:
        """Read the stored baseline measurements for this hardware and manifest, and return them by case id.

        They come from the main file, and from the files of single operators, which take precedence.
        """
        entries: Baseline = {}
        if self.path.exists():
            main = self._read(self.path)
            if self._is_own(main):
                entries = _to_entries(main, self.path)
        for path, stored in self._read_operator_files().items():
            entries = {case_id: entry for case_id, entry in entries.items() if entry.op != stored.op}
            entries |= _to_entries(stored, path)
        return entries

    def merge(self, entries: Baseline, dropped: Collection[str], is_whole: bool) -> list[Path]:
        """Add entries to the stored baseline, delete those with the `dropped` ids, and return the files written.

        `is_whole` says that the run covered every case of the manifest. Everything then goes into the main file, unless
        that belongs to another manifest. Otherwise each operator that changed gets a file of its own.
        """
        with _lock_folder(self.root / FOLDER):  # another run may be accepting other cases
            before = self.load()
            merged = {case_id: entry for case_id, entry in (before | entries).items() if case_id not in dropped}
            if is_whole and (not self.path.exists() or self._is_own(self._read(self.path))):
                self._write(self.path, merged, op=None)
                for path in self._read_operator_files():
                    path.unlink()
                return [self.path]
            changed_ops = {entry.op for entry in entries.values()}
            changed_ops |= {before[case_id].op for case_id in dropped if case_id in before}
            written = []
            for op in sorted(changed_ops):
                path = self.path.with_suffix(f".{_operator_file_label(self.manifest, op)}.json")
                self._write(path, {case_id: entry for case_id, entry in merged.items() if entry.op == op}, op)
                written.append(path)
            return written

    def _is_own(self, stored: _BaselineFile) -> bool:
        """Return whether a baseline file belongs to this manifest, and not to another of the project's."""
        return stored.manifest == self.manifest

    def _read_operator_files(self) -> dict[Path, _BaselineFile]:
        """Read this manifest's baseline files for single operators, and return their contents by path."""
        found = {path: self._read(path) for path in sorted(self.path.parent.glob(f"{self.path.stem}.*.json"))}
        return {path: stored for path, stored in found.items() if stored.op is not None and self._is_own(stored)}

    def _read(self, path: Path) -> _BaselineFile:
        """Read one baseline file. Raise UsageError if it was measured on other hardware or by another method."""
        stored = files.read(path, _BaselineFile, _FORMAT)
        if (stored.hardware, stored.method) != (self.environment.hardware, self.environment.method):
            raise UsageError(f"{path}: was measured on {stored.hardware} by {stored.method}, not as its name says")
        return stored

    def _write(self, path: Path, baseline: Baseline, op: str | None) -> None:
        """Write entries to a baseline file, one on each line. `op` names the operator, or is None for the main file."""
        fields = {
            "format": _to_json(_FORMAT),
            "hardware": _to_json(self.environment.hardware),
            "method": _to_json(self.environment.method),
            "manifest": _to_json(self.manifest),
        }
        if op is not None:
            fields["op"] = _to_json(op)
        fields["sources"] = _to_json_lines({_source_key(entry.source): entry.source for entry in baseline.values()})
        fields["cases"] = _to_json_lines({case_id: _to_stored_case(entry) for case_id, entry in baseline.items()})
        body = ",\n".join(f'  "{key}": {text}' for key, text in fields.items())
        files.write(path, f"{{\n{body}\n}}\n".encode())


@contextmanager
def _lock_folder(folder: Path) -> Iterator[None]:
    """Create a folder if needed, and hold an exclusive lock on it for the block."""
    with files.reporting_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _operator_file_label(manifest: str, op: str) -> str:
    """Return an operator's part of its baseline file's name, with a digest where the name alone could be ambiguous."""
    label = re.sub(r"[^a-z0-9_-]+", "-", op.lower())[:60]
    if label == op and not manifest:
        return label
    digest = hashlib.sha256(_to_json([manifest, op]).encode()).hexdigest()[:8]
    return f"{label}.{digest}"


def _to_entries(stored: _BaselineFile, path: Path) -> Baseline:
    """Convert a baseline file's contents to entries by case id. Raise UsageError, naming `path`, if one is invalid."""
    try:
        return {case_id: _to_entry(case, stored.sources) for case_id, case in stored.cases.items()}
    except ValueError as error:
        raise UsageError(f"{path}: is damaged ({error}); restore it from version control, or delete it") from None


def _to_entry(case: _StoredCase, sources: dict[str, Source]) -> Entry:
    """Convert one case's line of a baseline file to a record with its operator, its measurement and its source run.

    `sources` holds the file's runs by key. Raise ValueError if the line's run is not among them, or it has no wall
    time.
    """
    if case.source not in sources:
        raise ValueError(f"no source is named {case.source!r}")
    if "wall_us" not in case.metrics:
        raise ValueError(f"a case of {case.op} has no wall_us")
    metrics = {
        name: value if isinstance(value, Summary) else Summary.exactly(value) for name, value in case.metrics.items()
    }
    measurement = Measurement(
        metrics, control=case.control, kernels=case.kernels, tuned=case.tuned, seed=case.seed, target=case.target
    )
    return Entry(case.op, sources[case.source], measurement)


def _to_stored_case(entry: Entry) -> _StoredCase:
    """Convert an entry to its line in a baseline file, in which a metric without spread is a plain number."""
    measurement = entry.measurement
    metrics: dict[MetricName, Summary | float] = {}
    for name, summary in measurement.metrics.items():
        has_no_spread = summary == Summary.exactly(summary.typical)
        metrics[name] = summary.typical if has_no_spread else summary
    return _StoredCase(
        op=entry.op,
        source=_source_key(entry.source),
        metrics=metrics,
        control=measurement.control,
        kernels=measurement.kernels,
        tuned=measurement.tuned,
        seed=measurement.seed,
        target=measurement.target,
    )


def _source_key(source: Source) -> str:
    """Return the short digest by which a baseline file's lines refer to the run that they came from."""
    return hashlib.sha256(_to_json(source).encode()).hexdigest()[:8]


def _to_json(value: object) -> str:
    """Encode a value as one line of JSON with sorted keys and no secrets."""
    return files.encode(value, order="deterministic").decode()


def _to_json_lines(entries: dict[str, object]) -> str:
    """Encode a mapping as an indented JSON object with one sorted entry on each line, so that diffs are readable."""
    lines = [f"    {_to_json(key)}: {_to_json(value)}" for key, value in sorted(entries.items())]
    return "{\n" + ",\n".join(lines) + "\n  }"
