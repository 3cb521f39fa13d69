"""Find the events in each case's history, such as a failure or a step in its time, for the site and the console.

A run is known here by its index in `History.moments`.
"""

import bisect
import datetime
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Literal, NamedTuple

from ..records.case import OWN_TESTS
from ..records.faults import CHECKS_OF_UNUSUAL_USE, FaultKind
from ..records.history import CaseHistory, FaultType, History, Quantity, RunPoint, Series, StandingRegression
from ..records.metrics import METRICS, metric
from ..records.result import Reason
from .formatting import describe_version_changes, format_change
from .trends import LevelStep, Trend, find_trend, stands_out

QUANTITY_LABELS: dict[str, str] = {**{name: row.label for name, row in METRICS.items()}, "error": "numerical error"}

# A case is flaky if its verdict flipped this often within this many of its latest runs.
_MIN_FLAKY_FLIPS = 4
_RECENT_RUNS = 30
# A case is unchecked if its latest run is this much older than the newest run.
_MAX_AGE = datetime.timedelta(days=8)
# A step is moved from the run that fits best only to one at which over this many times as many cases stepped.
_BEST_FIT_WEIGHT = 3
# A step is undone by later ones that take back this fraction of it.
_UNDONE_FRACTION = 0.75
# A jump too recent to be a step is measured against this many runs before it.
_RUNS_BEFORE_A_JUMP = 3
# A failure with one of these reasons gave no result at all.
_ABRUPT_REASONS = (Reason.CANNOT_LOAD, Reason.TIMED_OUT, Reason.OUT_OF_MEMORY, Reason.RAISED_OUTSIDE)


class Urgency(IntEnum):
    """How much attention an event needs. The most urgent is the least."""

    CRASH = auto()
    WRONG_IN_ORDINARY_USE = auto()
    WRONG_IN_UNUSUAL_USE = auto()
    SLOWER = auto()
    MORE_MEMORY_OR_WORK = auto()
    UNCHECKED = auto()
    FLAKY = auto()
    LARGER_ERROR = auto()
    IMPROVED = auto()
    CANCELLED_OUT = auto()


@dataclass
class HistoryEvent:
    """Something that happened to a case."""

    kind: Literal["broken", "unchecked", "step", "drift", "flaky"]
    # It happened after the first of these runs, and by the second.
    between: tuple[int, int]
    # What the case's run said, for a reader.
    message: str = ""
    # Of a broken case: the fault, and its error as a multiple of its limit, or 0.
    fault: FaultType | None = None
    error: float = 0.0
    # Of an unchecked case: why its latest run gave no verdict. Both are None if no recent run has had the case.
    verdict: str | None = None
    reason: Reason | None = None
    # The remaining fields, but for `software`, are of a step or a drift.
    quantity: Quantity | None = None
    ratio: float = 1.0
    # Whether it is part of what keeps the case over the limit that its baseline sets.
    is_over_limit: bool = False
    # The run by which a step was taken back, or whether it takes an earlier step back.
    undone: int | None = None
    undoes: bool = False
    # The packages whose versions changed between those runs, each as a line such as "triton 3.6 → 3.7".
    software: list[str] = field(default_factory=list)

    @property
    def is_lasting_increase(self) -> bool:
        """Return whether the event raised a quantity, other than to undo a fall, and has not been taken back."""
        return self.ratio > 1 and self.undone is None and not self.undoes

    @property
    def urgency(self) -> Urgency:
        """Return the event's rank in reports: crashes first, then wrong results, slowdowns and lesser things."""
        if self.fault:
            return _rank_fault(self.fault)
        if not self.quantity:
            return Urgency.FLAKY if self.kind == "flaky" else Urgency.UNCHECKED
        if self.undone is not None or self.undoes:
            return Urgency.CANCELLED_OUT
        if self.ratio <= 1:
            return Urgency.IMPROVED
        if self.quantity == "error":
            return Urgency.LARGER_ERROR
        return Urgency.SLOWER if metric(self.quantity).unit == "µs" else Urgency.MORE_MEMORY_OR_WORK

    @property
    def size(self) -> float:
        """Return how large the event is, to order equally urgent ones. More is worse.

        For a failure it is the error as a multiple of its limit, and otherwise the absolute log of the change's ratio.
        """
        return self.error if self.fault else abs(math.log(self.ratio))

    @property
    def title(self) -> str:
        """Return a heading for the event, such as "wrong values" or "device time +5.0%"."""
        if self.fault:
            return _name_fault(self.fault)
        if self.quantity:
            return f"{QUANTITY_LABELS.get(self.quantity, self.quantity)} {format_change(self.ratio)}"
        if self.kind == "flaky":
            return "passes and fails by turns"
        if self.reason not in (None, Reason.UNSTATED, Reason.UNKNOWN):
            return f"no verdict: {_name_reason(self.reason)}"
        return f"no verdict: {self.verdict}" if self.verdict else "in no recent run"


class _StepKey(NamedTuple):
    """What the steps of different cases share if they are likely to have one cause."""

    # The commit that the step came with, on any hardware. Where the commit did not change, the index of the run.
    place: str | int
    is_increase: bool

    @classmethod
    def at(cls, index: int, step: LevelStep, runs: Sequence[int], moments: Sequence[RunPoint]) -> "_StepKey":
        """Return a key that sudden changes in different cases share if they came at one commit and in one direction.

        `step` is the change, taken to lie just before point `index` of its series. `runs` gives each point's index in
        `moments`, the list of all runs. Where the commit did not change, the run takes the commit's place.
        """
        before, after = moments[runs[index - 1]].commit, moments[runs[index]].commit
        return cls(after if after and after != before else runs[index], step.ratio > 1)


def find_events(history: History) -> list[list[HistoryEvent]]:
    """Find each case's failures, flakiness, lapses in checking, and sudden or gradual changes in a metric over time.

    Return a list of events for each case, in the order of the history's cases, each with the worst first. All cases are
    taken together, since a sudden change in one helps to date those in the others.
    """
    moments = history.moments
    trends_by_case = [
        {quantity: find_trend(series.values, quantity) for quantity, series in case.series.items()}
        for case in history.cases
    ]
    step_counts = _count_steps(history, trends_by_case)
    newest_start = max((moments[case.last_run].started for case in history.cases if not case.is_imported), default="")

    events_by_case = []
    for case, trends in zip(history.cases, trends_by_case, strict=True):
        events: list[HistoryEvent] = []
        for quantity, quantity_trend in trends.items():
            events += _list_steps_and_drifts(case, quantity, quantity_trend, moments, step_counts)
        if not case.is_removed and not case.is_imported:
            for quantity, regression in case.regressions.items():
                events += _explain_regression(quantity, regression, case.series.get(quantity, Series()), events)
            events += _find_current_problems(case, moments, newest_start)
        for event in events:
            if event.kind in ("broken", "step", "drift"):
                event.software = _software_changes(moments, event.between)
        events_by_case.append(sorted(events, key=lambda event: (event.urgency, -event.size)))
    return events_by_case


def run_label(moment: RunPoint) -> str:
    """Return a short name for a run: its commit, with "+" for uncommitted changes, or else its start time."""
    if not moment.commit:
        return moment.started[:16].replace("T", " ")
    short_commit = moment.commit[:10]
    return f"{short_commit}+" if moment.dirty else short_commit


def _rank_fault(fault: FaultType) -> Urgency:
    """Return the urgency of a type of failure: a crash, a wrong result in ordinary use, or a fault in unusual use."""
    if fault.check in CHECKS_OF_UNUSUAL_USE:
        return Urgency.WRONG_IN_UNUSUAL_USE
    if fault.kind.is_abrupt or fault.reason in _ABRUPT_REASONS:
        return Urgency.CRASH
    return Urgency.WRONG_IN_ORDINARY_USE


def _name_fault(fault: FaultType) -> str:
    """Return a short title for a type of failure, such as "wrong values" or "raises ValueError".

    The check is named where that kind of failure could come from any check.
    """
    if not fault.check:
        return f"failed: {_name_reason(fault.reason)}" if fault.reason else "failed"
    words = f"raises {fault.exception}" if fault.exception else fault.kind.value
    if fault.check == OWN_TESTS:
        return f"{words or 'a failure'} in the project's tests"
    if fault.kind in (FaultKind.NONE, FaultKind.UNKNOWN, FaultKind.PROJECT_CHECK):
        return f"fails the {fault.check} check"
    if fault.kind.is_abrupt and fault.check != "accuracy":
        return f"{words} in the {fault.check} check"
    return words


def _name_reason(reason: Reason) -> str:
    """Return a reason's name as words, such as "out of memory"."""
    return reason.replace("_", " ")


def _count_steps(history: History, trends_by_case: Sequence[dict[Quantity, Trend]]) -> Counter[_StepKey]:
    """Count the sudden changes in all cases' metrics, by the commit or run at which each came and by its direction."""
    counts: Counter[_StepKey] = Counter()
    for case, trends in zip(history.cases, trends_by_case, strict=True):
        for quantity, quantity_trend in trends.items():
            runs = case.series[quantity].moments
            counts.update(_StepKey.at(step.index, step, runs, history.moments) for step in quantity_trend.steps)
    return counts


def _explain_regression(
    quantity: Quantity, regression: StandingRegression, series: Series, events: Sequence[HistoryEvent]
) -> list[HistoryEvent]:
    """Work out which changes in a metric's history caused a regression against the baseline that still stands.

    Set `is_over_limit` on those of the known `events` that contributed, and return new events for rises in `series`,
    the metric's values by run, that they do not explain. The run that crossed the limit is not the cause as such: a
    gradual drift crosses it too, and later jumps add to the excess.
    """
    runs, values = series.moments, series.values
    onset = bisect.bisect_left(runs, regression.between[1])
    if not 0 < onset < len(runs) or not regression.baseline:
        return [
            HistoryEvent(
                "step", regression.between, quantity=quantity, ratio=regression.first_ratio, is_over_limit=True
            )
        ]

    halfway_to_limit = regression.baseline * math.sqrt(1 + regression.threshold)
    last_near_baseline = next((index for index in reversed(range(onset)) if values[index] <= halfway_to_limit), 0)
    increases = [event for event in events if event.quantity == quantity and event.is_lasting_increase]
    causes = [event for event in increases if event.between[1] > runs[last_near_baseline]]
    for event in causes:
        event.is_over_limit = True

    added: list[HistoryEvent] = []
    # A trend shows no step in the latest run, and none at all in a short series.
    latest = len(runs) - 1
    candidates = [latest] if causes else sorted({onset, latest})
    for index in candidates:
        earlier = values[max(index - _RUNS_BEFORE_A_JUMP, 0) : index]
        is_known = any(event.kind == "step" and event.between[1] in runs[index - 1 : index + 2] for event in causes)
        is_jump = min(earlier) > 0 and values[index] > max(earlier) * (1 + regression.threshold)
        if is_jump and not is_known and stands_out(values, index):
            ratio = values[index] / (earlier[-1] if added else statistics.median(earlier))
            between = runs[index - 1], runs[index]
            added.append(HistoryEvent("step", between, quantity=quantity, ratio=ratio, is_over_limit=True))
    if causes or added:
        return added

    is_sudden = last_near_baseline == onset - 1 and stands_out(values, onset)
    between = runs[last_near_baseline], runs[onset]
    kind: Literal["step", "drift"] = "step" if is_sudden else "drift"
    return [HistoryEvent(kind, between, quantity=quantity, ratio=regression.first_ratio, is_over_limit=True)]


def _find_current_problems(case: CaseHistory, moments: Sequence[RunPoint], newest_start: str) -> Iterator[HistoryEvent]:
    """Yield an event for each of a case's faults, and one if it has gone unchecked or is flaky.

    `newest_start` is the ISO start time of the history's newest run.
    """
    if case.reason != Reason.KNOWN_FAILURE:
        for fault, standing in case.faults.items():
            yield HistoryEvent("broken", standing.between, standing.message, fault, standing.error)

    judged_runs = case.outcomes.moments
    last_judged = judged_runs[-1] if judged_runs else case.last_run
    age = datetime.datetime.fromisoformat(newest_start) - datetime.datetime.fromisoformat(moments[last_judged].started)
    if not judged_runs or last_judged != case.last_run:
        between = last_judged, case.last_run
        yield HistoryEvent("unchecked", between, case.message, verdict=case.verdict, reason=case.reason)
    elif age > _MAX_AGE and not case.is_only_tried:
        yield HistoryEvent("unchecked", (last_judged, last_judged))
    if _is_flaky(case, moments):
        yield HistoryEvent("flaky", (judged_runs[-_RECENT_RUNS:][0], last_judged))


def _is_flaky(case: CaseHistory, moments: Sequence[RunPoint]) -> bool:
    """Return whether a case has lately kept changing its verdict, or both passed and failed on one commit."""
    runs = case.outcomes.moments[-_RECENT_RUNS:]
    failures = case.outcomes.values[-_RECENT_RUNS:]
    flips = sum(earlier != later for earlier, later in itertools.pairwise(failures))
    if flips >= _MIN_FLAKY_FLIPS:
        return True

    first_outcomes: dict[object, float] = {}
    for run, failed in zip(runs, failures, strict=True):
        moment = moments[run]
        if moment.commit and not moment.dirty:
            code_and_software = moment.commit, tuple(moment.versions.items())
            if first_outcomes.setdefault(code_and_software, failed) != failed:
                return True
    return False


def _list_steps_and_drifts(
    case: CaseHistory,
    quantity: Quantity,
    quantity_trend: Trend,
    moments: Sequence[RunPoint],
    step_counts: Counter[_StepKey],
) -> list[HistoryEvent]:
    """Return a history event for each sudden change, and then each gradual drift, found in one metric of a case.

    `quantity_trend` holds those changes, and `moments` lists the runs. `step_counts` says how many sudden changes all
    cases had at each commit, which helps to date one that noise blurs.
    """
    runs = case.series[quantity].moments
    events = []
    for step in quantity_trend.steps:
        between = _locate_step(step, runs, moments, step_counts)
        events.append(HistoryEvent("step", between, quantity=quantity, ratio=step.ratio))
    _mark_undone_steps(events)
    for drift in quantity_trend.drifts:
        between = runs[drift.first], runs[drift.last]
        events.append(HistoryEvent("drift", between, quantity=quantity, ratio=drift.ratio))
    return events


def _locate_step(
    step: LevelStep, runs: Sequence[int], moments: Sequence[RunPoint], step_counts: Counter[_StepKey]
) -> tuple[int, int]:
    """Return the indices of the two runs between which a sudden change in a metric most likely happened.

    Of the places that noise leaves possible, prefer one where package versions changed, and then one where
    `step_counts` shows that many cases changed. `runs` gives each value's index in `moments`, the list of all runs.
    """

    def likelihood(index: int) -> tuple[bool, int]:
        """Return a sort key for how likely it is that a metric's sudden change came just before the value at `index`.

        It is whether package versions changed there, and then how many cases changed there, weighted for the best fit.
        """
        has_new_software = bool(_software_changes(moments, (runs[index - 1], runs[index])))
        votes = step_counts[_StepKey.at(index, step, runs, moments)]
        if index == step.index:
            votes *= _BEST_FIT_WEIGHT
        return has_new_software, votes

    index = max((step.index, *step.plausible_indices), key=likelihood)
    return runs[index - 1], runs[index]


def _mark_undone_steps(steps: list[HistoryEvent]) -> None:
    """Mark, in place, the sudden changes in a metric that cancel out, such as a slowdown and its later fix.

    `undone` is set to the run that took a change back, and `undoes` on a change that does little besides taking back.
    """
    in_effect: list[HistoryEvent] = []
    for step in steps:
        size = remaining = math.log(step.ratio)
        while in_effect:
            earlier_size = math.log(in_effect[-1].ratio)
            if -remaining / earlier_size < _UNDONE_FRACTION:
                break
            in_effect.pop().undone = step.between[1]
            remaining += earlier_size
        step.undoes = abs(remaining) <= (1 - _UNDONE_FRACTION) * abs(size)
        if not step.undoes:
            in_effect.append(step)


def _software_changes(moments: Sequence[RunPoint], between: tuple[int, int]) -> list[str]:
    """Return a phrase for each package whose version differs between two runs, with its old and new version.

    `moments` lists the history's runs in order, and `between` holds the indices of the two.
    """
    before, after = between
    return describe_version_changes(moments[before].versions, moments[after].versions)
