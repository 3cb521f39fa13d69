"""Reads a folder of runs, without holding more of each than its figures."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ..errors import UsageError
from ..records.history import CaseHistory, History, Moment, Quantity, Series
from ..records.metrics import METRICS
from ..records.result import BLOCKING, INCONCLUSIVE, Reason, Verdict
from . import files, lineage
from .attendance import Attendance
from .lineage import Branch, Heading
from .runs import read_run_as

T = TypeVar("T")

_LONGEST_MESSAGE = 600
_MOST_COMMITS_PASSED_OVER = 200


class _Typical(msgspec.Struct, gc=False):
    typical: float


class _Measurement(msgspec.Struct, gc=False):
    metrics: dict[str, _Typical]


class _Finding(msgspec.Struct, gc=False):
    check: str = ""
    verdict: str = ""
    error: float | None = None
    limit: float | None = None


class _Comparison(msgspec.Struct, gc=False):
    metric: str
    before: _Typical
    threshold: float


class _Result(msgspec.Struct, gc=False):
    id: str
    op: str
    verdict: Verdict
    kind: str = ""
    params: msgspec.Raw = msgspec.Raw(b"{}")
    hardware: str = ""
    message: str = ""
    reason: str | None = None
    measurement: _Measurement | None = None
    findings: list[_Finding] = []
    comparisons: list[_Comparison] = []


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
            yield path, read_run_as(path, kind)
        except UsageError as error:
            remarks.append(f"Passed over {error}")


def load(store: Path, repository: Path, branch_name: str | None = None) -> History:
    """Read one branch's runs. `repository` is any folder in which git may know their commits."""
    history = History()
    paths = {run: path for path, run in readable(run_files(store), Heading, history.remarks)}
    branch = lineage.find_branch(repository, branch_name, list(paths))
    runs = {paths[run]: run for run in lineage.in_order(list(paths), branch, history.remarks)}
    history.branch = branch.name
    cases: dict[tuple[str, str, str], CaseHistory] = {}
    attendance = Attendance()
    # By command, the latest runs in a row that judged nothing.
    unjudged: defaultdict[str, list[Heading]] = defaultdict(list)
    for path, body in readable(list(runs), _Results, history.remarks):
        run, moment, present = runs[path], len(history.moments), []
        history.moments.append(_moment(run, history.moments, branch))
        for result in body.results:
            # How a run would have timed things has no bearing on its correctness cases.
            method = run.environment.method if result.kind == "perf" else ""
            key = (result.id, result.hardware or run.environment.hardware, method)
            if key not in cases and result.verdict not in ("skipped", "missing"):
                cases[key] = CaseHistory(
                    result.id, result.op, *key[1:], result.kind, _name(run, result), run.is_imported
                )
            if key in cases and result.verdict == "missing":
                cases[key].is_gone = True
            elif key in cases:
                _extend(cases[key], moment, run, result)
                present.append(cases[key])
        if not run.is_imported:
            attendance.note(run, present)
            is_idle = all(it.verdict in ("skipped", *INCONCLUSIVE) for it in body.results) and run.verdict != "pass"
            unjudged[run.command] = [*unjudged[run.command], run] if is_idle else []
    if not cases:
        raise UsageError("\n".join([f"{store} holds no results that can be read", *history.remarks[:10]]))
    for case in cases.values():  # a count that was always zero is not worth a chart
        for name, row in METRICS.items():
            if row.source != "measured" and name in case.series and not any(case.series[name].values):
                del case.series[name]
    history.cases = [cases[key] for key in sorted(cases)]
    history.trouble = " ".join(_trouble(idle) for idle in unjudged.values() if idle)
    return history


def _trouble(idle: Sequence[Heading]) -> str:
    which = f"The last {len(idle)} runs" if len(idle) > 1 else "The last run"
    why = f": {idle[-1].reasons[0]}" if idle[-1].reasons else ""
    return f"{which} of {idle[0].command} judged nothing, since {idle[0].started[:10]}{why}."


def _moment(run: Heading, earlier: Sequence[Moment], branch: Branch) -> Moment:
    start, end = (branch.places.get(it or "") for it in (earlier[-1].commit if earlier else None, run.commit))
    between = branch.commits[start + 1 : end][:_MOST_COMMITS_PASSED_OVER] if start is not None and end else []
    passed_over = tuple(f"{it.hash} {it.subject}" for it in between)
    return Moment(run.started, run.commit, run.subject, run.dirty, run.environment.versions, passed_over)


def _name(run: Heading, result: _Result) -> str:
    params: Any = msgspec.json.decode(result.params) if run.is_imported else None
    return str(params["test"]) if isinstance(params, dict) and params.keys() == {"test"} else result.id


def _extend(case: CaseHistory, moment: int, run: Heading, result: _Result) -> None:
    def add(quantity: Quantity, value: float) -> None:
        series = case.series.get(quantity) or case.series.setdefault(quantity, Series())
        series.moments.append(moment)
        series.values.append(value)

    case.is_gone = False
    # A run with --quick or --check says nothing of a fault that another check found.
    if result.verdict == "passed" and not case.failed_checks <= {it.check for it in result.findings}:
        return
    case.last_run, case.verdict, case.message = moment, result.verdict, result.message[:_LONGEST_MESSAGE]
    case.seed, case.is_known_to_fail = run.seed, result.reason == Reason.KNOWN_FAILURE
    if result.verdict not in ("skipped", *INCONCLUSIVE):
        case.outcomes.moments.append(moment)
        case.outcomes.values.append(is_bad := result.verdict in BLOCKING)
        case.fault = (case.message or result.verdict) if is_bad else ""
        failed = {it.check for it in result.findings if it.verdict == "failed"} if is_bad else set()
        case.failed_checks = frozenset(failed - {"accuracy", "sanitizer"})  # any run has the one, and few the other
    if result.measurement:
        metrics = result.measurement.metrics
        for name, row in METRICS.items():
            is_second_time = name == "wall_us" and "device_us" in metrics
            if row.least_step and not is_second_time and name in metrics and 0 <= metrics[name].typical < math.inf:
                add(name, metrics[name].typical)
        case.limits = {it.metric: it.before.typical * (1 + it.threshold) for it in result.comparisons} or case.limits
    elif (share := _share_of_the_limit(result)) is not None:
        add("error", share)
        case.limits = {"error": 1.0}


def _share_of_the_limit(result: _Result) -> float | None:
    """Give the worst error, unless a tensor is wrong in a way that no error shows, as by being NaN."""
    judged = [it for it in result.findings if it.check == "accuracy"]
    shares = [it.error / it.limit for it in judged if it.error is not None and it.limit]
    worst = max(shares, default=math.nan)
    is_misleading = worst <= 1 and any(it.verdict == "failed" for it in judged)
    return worst if 0 <= worst < math.inf and not is_misleading else None
