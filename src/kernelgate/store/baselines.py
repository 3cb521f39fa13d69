"""Baseline files: one for each kind of hardware and timing method, sorted, with a line for each case."""

import fcntl
import hashlib
import os
import re
from collections.abc import Collection
from pathlib import Path

import msgspec

from ..errors import UsageError
from ..records.baseline import Baseline, Entry, Source
from ..records.measurement import GpuKernel, Measurement, MetricName, Summary, Target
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


def path_for(root: Path, environment: Environment) -> Path:
    hardware = re.sub(r"[^a-z0-9]+", "-", environment.hardware.lower()).strip("-")
    return root / FOLDER / f"{hardware}.{environment.method}.json"


def load(root: Path, environment: Environment) -> Baseline:
    """Empty if there is none for this hardware and method."""
    path = path_for(root, environment)
    if not path.exists():
        return {}
    stored = files.read(path, _File, _FORMAT)
    if (stored.hardware, stored.method) != (environment.hardware, environment.method):
        raise UsageError(f"{path}: was measured on {stored.hardware} by {stored.method}, not as its name says")
    try:
        return {case: _entry(line, stored.sources) for case, line in stored.cases.items()}
    except ValueError as error:
        raise UsageError(f"{path}: is damaged ({error}); restore it from version control, or delete it") from None


def merge(root: Path, environment: Environment, entries: Baseline, dropped: Collection[str]) -> Path:
    """Under a lock, as another run may be accepting other cases."""
    with files.writing(root / FOLDER):
        (root / FOLDER).mkdir(parents=True, exist_ok=True)
        folder = os.open(root / FOLDER, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        merged = load(root, environment) | entries
        return save(root, environment, {case: entry for case, entry in merged.items() if case not in dropped})
    finally:
        os.close(folder)


def save(root: Path, environment: Environment, baseline: Baseline) -> Path:
    def block(entries: dict[str, object]) -> str:
        lines = [f"    {_json(key)}: {_json(value)}" for key, value in sorted(entries.items())]
        return "{\n" + ",\n".join(lines) + "\n  }"

    parts = {
        "format": _json(_FORMAT),
        "hardware": _json(environment.hardware),
        "method": _json(environment.method),
        "sources": block({_key(entry.source): entry.source for entry in baseline.values()}),
        "cases": block({case: _line(entry) for case, entry in baseline.items()}),
    }
    path = path_for(root, environment)
    files.write(path, ("{\n" + ",\n".join(f'  "{key}": {text}' for key, text in parts.items()) + "\n}\n").encode())
    return path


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
    return msgspec.json.encode(value, order="deterministic").decode()
