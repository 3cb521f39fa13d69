"""Find the events in each case's history, such as a failure or a step in its time, for the site and the console.

A run is known here by its index in `History.moments`.
"""

import datetime
import itertools
import math
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..records.history import CaseHistory, History, Quantity, RunPoint
from ..records.metrics import METRICS
from .formatting import describe_version_changes, format_change
from .trends import LevelStep, Trend, find_trend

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


@dataclass
class HistoryEvent:
    """Something that happened to a case. The site's scripts read these fields by name."""

    kind: Literal["broken", "unchecked", "step", "drift", "flaky"]
    what: str
    # It happened after the first of these runs, and by the second.
    between: tuple[int, int]
    quantity: Quantity | None = None
    ratio: float = 1.0
    # The packages whose versions changed between those runs.
    software: list[str] = field(default_factory=list)
    # Of a step: the run by which it was taken back, or whether it takes an earlier step back.
    undone: int | None = None
    undoes: bool = False
    # A command with which to investigate it.
    command: str = ""


class _StepKey(NamedTuple):
    """What the steps of different cases share if they are likely to have one cause."""

    hardware: str
    run: int
    is_increase: bool


def find_events(history: History) -> list[list[HistoryEvent]]:
    """Return a list of events for each case of a history, in the order of its cases.

    All cases are taken together, since the steps of one help to place those of the others.
    """
    moments = history.moments
    trends_by_case = [
        {quantity: find_trend(series.values, quantity) for quantity, series in case.series.items()}
        for case in history.cases
    ]
    step_counts = _count_steps(history.cases, trends_by_case)
    newest_start = max((moments[case.last_run].started for case in history.cases if not case.is_imported), default="")

    events_by_case = []
    for case, trends in zip(history.cases, trends_by_case, strict=True):
        events: list[HistoryEvent] = []
        if not case.is_removed and not case.is_imported:
            events += _find_current_problems(case, moments, newest_start)
        for quantity, quantity_trend in trends.items():
            events += _list_steps_and_drifts(case, quantity, quantity_trend, moments, step_counts)
        for event in events:
            if event.kind in ("broken", "step", "drift"):
                event.software = _software_changes(moments, event.between)
            event.command = _suggest_command(case, event, moments)
        events_by_case.append(events)
    return events_by_case


def run_label(moment: RunPoint) -> str:
    """Return a short name for a run: its commit, with "+" for uncommitted changes, or else its start time."""
    if not moment.commit:
        return moment.started[:16].replace("T", " ")
    short_commit = moment.commit[:10]
    return f"{short_commit}+" if moment.dirty else short_commit


def _count_steps(cases: Sequence[CaseHistory], trends_by_case: Sequence[dict[Quantity, Trend]]) -> Counter[_StepKey]:
    """Count the steps of all cases and quantities by hardware, run and direction."""
    counts: Counter[_StepKey] = Counter()
    for case, trends in zip(cases, trends_by_case, strict=True):
        for quantity, quantity_trend in trends.items():
            runs = case.series[quantity].moments
            counts.update(_StepKey(case.hardware, runs[step.index], step.ratio > 1) for step in quantity_trend.steps)
    return counts


def _find_current_problems(case: CaseHistory, moments: Sequence[RunPoint], newest_start: str) -> Iterator[HistoryEvent]:
    """Yield an event for each way in which a case is in trouble now: it is broken, has gone unchecked, or is flaky.

    `newest_start` is the ISO start time of the history's newest run.
    """
    judged_runs = case.outcomes.moments
    failure_streak = sum(1 for _ in itertools.takewhile(bool, reversed(case.outcomes.values)))
    if failure_streak and not case.is_known_to_fail:
        first_failure = len(judged_runs) - failure_streak
        yield HistoryEvent("broken", case.fault, (judged_runs[max(first_failure - 1, 0)], judged_runs[first_failure]))

    reason = case.message or case.verdict
    if not judged_runs:
        yield HistoryEvent("unchecked", f"never checked: {reason}", (case.last_run, case.last_run))
        return

    last_judged = judged_runs[-1]
    started = moments[last_judged].started
    if last_judged != case.last_run:
        yield HistoryEvent("unchecked", f"not checked since {started[:10]}: {reason}", (last_judged, case.last_run))
    elif datetime.datetime.fromisoformat(newest_start) - datetime.datetime.fromisoformat(started) > _MAX_AGE:
        what = f"not checked since {started[:10]}: no run has had it"
        yield HistoryEvent("unchecked", what, (last_judged, last_judged))
    if _is_flaky(case, moments):
        yield HistoryEvent("flaky", "it passes and fails by turns", (judged_runs[-_RECENT_RUNS:][0], last_judged))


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
    """Turn the trend of one quantity of a case into events: first its steps, and then its drifts."""
    runs = case.series[quantity].moments
    name = QUANTITY_LABELS[quantity]
    events = []
    for step in quantity_trend.steps:
        between = _locate_step(step, case.hardware, runs, moments, step_counts)
        events.append(HistoryEvent("step", f"{name} {format_change(step.ratio)}", between, quantity, step.ratio))
    _mark_undone_steps(events)
    for drift in quantity_trend.drifts:
        between = runs[drift.first], runs[drift.last]
        events.append(HistoryEvent("drift", f"{name} {format_change(drift.ratio)}", between, quantity, drift.ratio))
    return events


def _locate_step(
    step: LevelStep, hardware: str, runs: Sequence[int], moments: Sequence[RunPoint], step_counts: Counter[_StepKey]
) -> tuple[int, int]:
    """Return the two runs between which a step most likely happened.

    Of the places that noise leaves possible, prefer a change of software, and then one where many cases stepped.
    """

    def likelihood(index: int) -> tuple[bool, int]:
        """Rank a place for the step: by whether software changed there, and then by how many cases stepped there."""
        has_new_software = bool(_software_changes(moments, (runs[index - 1], runs[index])))
        votes = step_counts[_StepKey(hardware, runs[index], step.ratio > 1)]
        if index == step.index:
            votes *= _BEST_FIT_WEIGHT
        return has_new_software, votes

    index = max((step.index, *step.plausible_indices), key=likelihood)
    return runs[index - 1], runs[index]


def _mark_undone_steps(steps: list[HistoryEvent]) -> None:
    """Set `undone` on each step that a later one takes back, and `undoes` on each that does little besides that."""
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
    """Describe each package whose version differs between two runs."""
    before, after = between
    return describe_version_changes(moments[before].versions, moments[after].versions)


def _suggest_command(case: CaseHistory, event: HistoryEvent, moments: Sequence[RunPoint]) -> str:
    """Return the kernelgate command that best investigates an event (a gate, a bisection or a rerun), or ""."""
    if case.is_imported or case.is_removed:
        return ""
    is_lasting_increase = event.ratio > 1 and event.undone is None and not event.undoes
    is_regression = event.kind == "broken" or is_lasting_increase
    if not is_regression and event.kind not in ("unchecked", "flaky"):
        return ""

    good, bad = (moments[run].commit for run in event.between)
    if event.kind == "drift" and good:  # no one commit is to blame, but a gate shows what has changed in all
        arguments = ["gate", "--base", good[:10]]
    elif is_regression and event.software:
        arguments = ["gate", "--base", "HEAD", "--base-python", "OLD_ENVIRONMENT/bin/python"]
    elif is_regression and good and bad and good != bad and event.quantity != "error":
        arguments = ["bisect", "--good", good[:10], "--bad", bad[:10]]
    else:
        arguments = [case.kind]
    arguments += ["--case", case.id]
    if case.seed:
        arguments += ["--seed", str(case.seed)]
    return shlex.join(["kernelgate", *arguments])
