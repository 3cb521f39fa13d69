"""Reads a folder of runs, without holding more of each than its figures."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from ..errors import UsageError
from ..records.history import CaseHistory, History, Moment, Quantity, Series
from ..records.metrics import METRICS
from ..records.result import BLOCKING, Verdict
from ..records.run import RUN_FORMAT, Environment
from . import files

T = TypeVar("T")

# Their runs are of proposed changes, or of nothing new, and would show as steps that never were.
_SIDE_COMMANDS = ("gate", "calibrate", "compare")
_LONGEST_MESSAGE = 600


class _Typical(msgspec.Struct, gc=False):
    typical: float


class _Measurement(msgspec.Struct, gc=False):
    metrics: dict[str, _Typical]


class _Finding(msgspec.Struct, gc=False):
    error: float | None = None
    limit: float | None = None


class _Result(msgspec.Struct, gc=False):
    id: str
    op: str
    verdict: Verdict
    hardware: str = ""
    message: str = ""
    measurement: _Measurement | None = None
    findings: list[_Finding] = []


class _Heading(msgspec.Struct):
    started: str
    environment: Environment
    command: str
    commit: str | None = None
    subject: str = ""
    dirty: bool = False


class _Results(msgspec.Struct):
    results: list[_Result]


def run_files(store: Path) -> list[Path]:
    found = [path for path in files.listing(store, "*.json") if path.name not in ("benchmark.json", "durations.json")]
    if not found:
        raise UsageError(f"{store} holds no runs; run `kernelgate perf` or `kernelgate import` first, or name --store")
    return found


def readable(paths: list[Path], kind: type[T], remarks: list[str]) -> Iterator[tuple[Path, T]]:
    """Yield each file's contents. A damaged one is named in `remarks` and passed over."""
    for path in paths:
        try:
            yield path, files.read(path, kind, RUN_FORMAT)
        except UsageError as error:
            remarks.append(f"Passed over {error}")


def load(store: Path) -> History:
    history = History()
    headings = dict(readable(run_files(store), _Heading, history.remarks))
    if main := {path: each for path, each in headings.items() if each.command not in _SIDE_COMMANDS}:
        if left_out := len(headings) - len(main):
            history.remarks.append(f"{left_out} runs of gate, calibrate or compare are not part of the history.")
        headings = main
    cases: dict[tuple[str, str, str], CaseHistory] = {}
    for path, body in readable(sorted(headings, key=lambda path: headings[path].started), _Results, history.remarks):
        run, moment = headings[path], len(history.moments)
        history.moments.append(Moment(run.started, run.commit, run.subject, run.dirty, run.environment.versions))
        for result in body.results:
            if result.verdict not in ("skipped", "missing"):
                # How a run would have timed things has no bearing on its correctness cases.
                method = run.environment.method if result.measurement or _has_a_mode(result.id) else ""
                key = (result.id, result.hardware or run.environment.hardware, method)
                case = cases.get(key) or cases.setdefault(key, CaseHistory(result.id, result.op, *key[1:]))
                _extend(case, moment, result)
    if not cases:
        raise UsageError("\n".join([f"{store} holds no results that can be read", *history.remarks[:10]]))
    for case in cases.values():  # a count that was always zero is not worth a chart
        for name, row in METRICS.items():
            if row.source != "measured" and name in case.series and not any(case.series[name].values):
                del case.series[name]
    history.cases = [cases[key] for key in sorted(cases)]
    return history


def _has_a_mode(case_id: str) -> bool:
    return case_id.endswith(("/forward", "/backward", "/full"))


def _extend(case: CaseHistory, moment: int, result: _Result) -> None:
    def add(quantity: Quantity, value: float) -> None:
        series = case.series.get(quantity) or case.series.setdefault(quantity, Series())
        series.moments.append(moment)
        series.values.append(value)

    case.verdict, case.message = result.verdict, result.message[:_LONGEST_MESSAGE]
    if result.verdict not in ("error", "undecided"):
        case.outcomes.moments.append(moment)
        case.outcomes.values.append(result.verdict in BLOCKING)
    if result.measurement:
        metrics = result.measurement.metrics
        for name, row in METRICS.items():
            is_second_time = name == "wall_us" and "device_us" in metrics
            if row.least_step and not is_second_time and name in metrics and 0 <= metrics[name].typical < math.inf:
                add(name, metrics[name].typical)
    shares = [each.error / each.limit for each in result.findings if each.error is not None and each.limit]
    if not result.measurement and shares and 0 <= max(shares) < math.inf:
        add("error", max(shares))
