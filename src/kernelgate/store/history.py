"""Reads a store's runs into a history for each case, keeping only the figures of each run."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from ..errors import UsageError
from ..manifest.values import case_id
from ..records.case import OWN_TESTS, Params
from ..records.history import CaseHistory, History, Invocation, Quantity, RunPoint, Series
from ..records.metrics import METRICS
from ..records.result import BLOCKING, INCONCLUSIVE
from . import files, lineage
from .brief_results import BriefMeasurement, BriefResult, BriefRun
from .lineage import Branch, RunHeader
from .removals import RemovalTracker
from .runs import read_run_as
from .standing import StandingTracker, shorten_message

T = TypeVar("T")

# A case's id, hardware and timing method.
_CaseKey = tuple[str, str, str]

_MOST_COMMITS_PASSED_OVER = 200
_VERDICTS_THAT_JUDGE_NOTHING = frozenset({"skipped", *INCONCLUSIVE})
_MAX_REMARKS_IN_ERROR = 10


def list_run_files(store: Path) -> list[Path]:
    """Return the paths of all the run files in a store. Raise UsageError if there are none."""
    found = [
        path
        for path in files.find_stored_files(store, "*.json")
        if path.name not in ("benchmark.json", "durations.json")
    ]
    if not found:
        advice = "run `kernelgate perf` or `kernelgate import` first, or check --store"
        raise UsageError(f"{store} does not exist, or holds no runs; {advice}")
    return found


def read_run_files(paths: list[Path], record_type: type[T], remarks: list[str]) -> Iterator[tuple[Path, T]]:
    """Yield each run file's path and contents. A file that cannot be read is skipped, and named in `remarks`."""
    for path in paths:
        try:
            yield path, read_run_as(path, record_type)
        except UsageError as error:
            remarks.append(f"Passed over {error}")


def load(store: Path, repository: Path, branch_name: str | None = None) -> History:
    """Read the history of one branch from a store. `repository` is any folder in which git may know the commits."""
    remarks: list[str] = []
    paths = {header: path for path, header in read_run_files(list_run_files(store), RunHeader, remarks)}
    branch = lineage.find_branch(repository, branch_name, list(paths))
    headers = {paths[header]: header for header in lineage.select_and_sort(list(paths), branch, remarks)}
    builder = _HistoryBuilder(branch)
    for path, run in read_run_files(list(headers), BriefRun, remarks):
        builder.add_run(headers[path], run.results)
    history = builder.finish(remarks)
    if not history.cases:
        if len(remarks) > _MAX_REMARKS_IN_ERROR:
            remarks = [*remarks[:_MAX_REMARKS_IN_ERROR], f"… and {len(remarks) - _MAX_REMARKS_IN_ERROR:,} more"]
        raise UsageError("\n".join([f"{store} holds no results that can be read", *remarks]))
    return history


class _HistoryBuilder:
    """Collects a branch's runs, in order, into a history for each case."""

    def __init__(self, branch: Branch) -> None:
        self._branch = branch
        self._moments: list[RunPoint] = []
        self._cases: dict[_CaseKey, CaseHistory] = {}
        self._trackers: dict[_CaseKey, StandingTracker] = {}
        self._removals = RemovalTracker()
        # By command, the latest runs in a row that judged nothing.
        self._unjudged: defaultdict[str, list[RunHeader]] = defaultdict(list)

    def add_run(self, run: RunHeader, results: Sequence[BriefResult]) -> None:
        """Append a run to the time axis, and each of its results to the history of its case."""
        previous_commit = self._moments[-1].commit if self._moments else None
        passed_over = _list_commits_between(self._branch, previous_commit, run.commit)
        index = len(self._moments)
        versions = run.environment.versions
        self._moments.append(
            RunPoint(run.started, run.commit, run.subject, run.dirty, versions, passed_over, run.is_imported)
        )
        invocation = Invocation(run.environment.device, run.seed, run.scope.manifest)
        present = []
        for result in results:
            case = self._find_or_add_case(run, result)
            if case is None:
                continue
            if result.verdict == "missing":
                case.is_removed = True
            else:
                case.is_removed = False
                present.append(case)
                tracker = self._trackers[case.id, case.hardware, case.method]
                if not tracker.overlooks_fault(result):
                    _set_invocation(case, run, result, invocation)
                    _add_result(case, tracker, index, run, result)
        if run.is_imported:
            return
        self._removals.add_run(run, present)
        if run.verdict != "pass" and all(result.verdict in _VERDICTS_THAT_JUDGE_NOTHING for result in results):
            self._unjudged[run.command].append(run)
        else:
            self._unjudged[run.command].clear()

    def finish(self, remarks: list[str]) -> History:
        """Return the history of all the runs that were added, with its cases sorted by id."""
        cases = [self._cases[key] for key in sorted(self._cases)]
        for case in cases:
            _drop_zero_counts(case)
        trouble = " ".join(_describe_unjudged_runs(runs) for runs in self._unjudged.values() if runs)
        return History(self._branch.name, self._moments, cases, remarks, trouble)

    def _find_or_add_case(self, run: RunHeader, result: BriefResult) -> CaseHistory | None:
        """Return the record of past results for this result's case, hardware and timing method, creating it if needed.

        Return None if there is none yet and this result is skipped or missing.
        """
        # How a run would have timed things has no bearing on its correctness cases.
        method = run.environment.method if result.kind == "perf" else ""
        hardware = result.hardware or run.environment.hardware
        key = (result.id, hardware, method)
        if key not in self._cases and result.verdict not in ("skipped", "missing"):
            name = _display_name(run, result)
            self._cases[key] = CaseHistory(result.id, result.op, hardware, method, result.kind, name, run.is_imported)
            self._trackers[key] = StandingTracker(self._cases[key])
        return self._cases.get(key)


def _list_commits_between(branch: Branch, earlier: str | None, later: str | None) -> tuple[str, ...]:
    """Return the hash and subject of the branch's commits strictly between two, or none if either is not on it."""
    if earlier not in branch.positions or later not in branch.positions:
        return ()
    between = branch.commits[branch.positions[earlier] + 1 : branch.positions[later]]
    return tuple(f"{commit.hash} {commit.subject}" for commit in between[:_MOST_COMMITS_PASSED_OVER])


def _describe_unjudged_runs(runs: Sequence[RunHeader]) -> str:
    """Return a warning that the latest `runs` of one command passed or failed no case, with since when and why."""
    which = f"The last {len(runs)} runs" if len(runs) > 1 else "The last run"
    why = f": {runs[-1].reasons[0]}" if runs[-1].reasons else ""
    return f"{which} of {runs[0].command} judged nothing, since {runs[0].started[:10]}{why}."


def _display_name(run: RunHeader, result: BriefResult) -> str:
    """Return the name to show for a case: the test's name if it was imported from pytest-benchmark, or else its id."""
    if run.is_imported:
        params = msgspec.json.decode(result.params)
        if isinstance(params, dict) and params.keys() == {"test"}:
            return str(params["test"])
    return result.id


def _drop_zero_counts(case: CaseHistory) -> None:
    """Remove from a case's history each count that was always zero, which is not worth a chart."""
    for name, metric in METRICS.items():
        if metric.source != "measured" and name in case.series and not any(case.series[name].values):
            del case.series[name]


def _set_invocation(case: CaseHistory, run: RunHeader, result: BriefResult, invocation: Invocation) -> None:
    """Store on a case's history how to run it again: with the device, seed and manifest in `invocation`.

    If the case has only ever come from `explore` or --set, so that the manifest may lack it, the parameter values in
    `result` are stored too. Otherwise its `is_only_tried` flag is cleared.
    """
    case.invocation = invocation
    if not case.is_only_tried:
        return
    settings = _find_settings(result) if run.may_invent_cases else {}
    if settings:
        case.invocation = dataclasses.replace(invocation, settings=settings)
    else:
        case.is_only_tried = False


def _find_settings(result: BriefResult) -> Params:
    """Return the parameter values to pass with --set in order to recreate a result's case on the command line.

    The dict is empty if --set cannot make the case, as when it is a call recorded from a test or a script.
    """
    params = msgspec.json.decode(result.params)
    if not isinstance(params, dict) or result.op == OWN_TESTS or params.keys() & {"test", "program"}:
        return {}
    return params if result.id == case_id(result.op, params, result.mode) else {}


def _add_result(
    case: CaseHistory, tracker: StandingTracker, run_index: int, run: RunHeader, result: BriefResult
) -> None:
    """Update a case's history with the verdict and the values of its result in one run.

    The values are its metrics, or else its numerical error. `tracker` follows which failures and regressions the case
    still has, and is given the result too.
    """
    case.last_run = run_index
    case.verdict = result.verdict
    case.reason = result.reason
    case.message = shorten_message(result.message)
    if result.verdict not in _VERDICTS_THAT_JUDGE_NOTHING:
        case.outcomes.moments.append(run_index)
        case.outcomes.values.append(result.verdict in BLOCKING)
        tracker.add_result(run_index, result, has_all_checks=not run.has_flag("--check"))
    if result.measurement:
        _add_metrics(case, run_index, result.measurement)
        if result.comparisons:
            case.limits = {
                comparison.metric: comparison.before.typical * (1 + comparison.threshold)
                for comparison in result.comparisons
            }
        return
    error = _worst_relative_error(result)
    if error is not None:
        _add_value(case, "error", run_index, error)
        case.limits = {"error": 1.0}


def _add_metrics(case: CaseHistory, run_index: int, measurement: BriefMeasurement) -> None:
    """Append one run's measured metrics to a case's history, for those metrics that the history charts.

    Wall time is added only if there is no device time.
    """
    measured = measurement.metrics
    for name, metric in METRICS.items():
        if not metric.least_step or name not in measured or (name == "wall_us" and "device_us" in measured):
            continue
        if 0 <= measured[name].typical < math.inf:
            _add_value(case, name, run_index, measured[name].typical)


def _add_value(case: CaseHistory, quantity: Quantity, run_index: int, value: float) -> None:
    """Append one run's value to a case's series for a quantity, starting the series if needed."""
    if quantity not in case.series:
        case.series[quantity] = Series()
    series = case.series[quantity]
    series.moments.append(run_index)
    series.values.append(value)


def _worst_relative_error(result: BriefResult) -> float | None:
    """Return the largest error of any tensor in a result, as a fraction of that tensor's limit.

    Return None if there is no such figure, or if a tensor is wrong in a way that no error shows, as by being NaN.
    """
    findings = [finding for finding in result.findings if finding.check == "accuracy"]
    errors = [finding.error / finding.limit for finding in findings if finding.error is not None and finding.limit]
    worst = max(errors, default=math.nan)
    if worst <= 1 and any(finding.verdict == "failed" for finding in findings):
        return None
    return worst if 0 <= worst < math.inf else None
