"""What happened to each case over a history, for the site and the console alike."""

import datetime
import itertools
import math
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..records.history import CaseHistory, History, Moment, Quantity
from ..records.metrics import METRICS
from .trends import Step, trend
from .wording import change, describe_versions

LABELS: dict[str, str] = {**{name: row.label for name, row in METRICS.items()}, "error": "numerical error"}

_RECENT_RUNS, _FEWEST_FLIPS = 30, 4
_OVERDUE = datetime.timedelta(days=8)
# A step is moved to a place where so many times as many other cases stepped.
_OUTVOTED = 3
# A step is undone by later ones that take back this share of it.
_TAKEN_BACK = 0.75


@dataclass
class Event:
    kind: Literal["broken", "unchecked", "step", "drift", "flaky"]
    what: str
    # It happened after the first of these moments, and by the second.
    between: tuple[int, int]
    quantity: Quantity | None = None
    ratio: float = 1.0
    software: list[str] = field(default_factory=list)
    # Of a step: the moment by which it was taken back, or whether it takes an earlier one back.
    undone: int | None = None
    undoes: bool = False
    command: str = ""


def events_of(history: History) -> list[list[Event]]:
    """Give each case's events. Cases are told together, since their steps help to place one another."""
    moments = history.moments
    trends = [{name: trend(it.values, name) for name, it in case.series.items()} for case in history.cases]
    votes = Counter(
        (case.hardware, case.series[name].moments[step.index], step.ratio > 1)
        for case, own in zip(history.cases, trends, strict=True)
        for name, found in own.items()
        for step in found.steps
    )
    newest = max((moments[it.last_run].started for it in history.cases if not it.is_imported), default="")
    told = []
    for case, own in zip(history.cases, trends, strict=True):
        events = [] if case.is_gone or case.is_imported else list(_standing(case, moments, newest))
        for name, found in own.items():
            runs = case.series[name].moments
            steps = [_step(name, _placed(step, case, runs, moments, votes), step) for step in found.steps]
            events += _with_undoing(steps)
            events += [
                Event("drift", f"{LABELS[name]} {change(it.ratio)}", (runs[it.first], runs[it.last]), name, it.ratio)
                for it in found.drifts
            ]
        for event in events:
            event.software = _software(moments, event.between) if event.kind in ("broken", "step", "drift") else []
            event.command = _command(case, event, moments)
        told.append(events)
    return told


def name_of(moment: Moment) -> str:
    return moment.commit[:10] + "+" * moment.dirty if moment.commit else moment.started[:16].replace("T", " ")


def _standing(case: CaseHistory, moments: Sequence[Moment], newest: str) -> Iterator[Event]:
    """Tell what is wrong with a case now."""
    runs, failures = case.outcomes.moments, case.outcomes.values
    streak = sum(1 for _ in itertools.takewhile(bool, reversed(failures)))
    if streak and not case.is_known_to_fail:
        yield Event("broken", case.fault, (runs[max(len(runs) - streak - 1, 0)], runs[-streak]))
    last = moments[case.last_run]
    if not runs or runs[-1] != case.last_run:
        since = f"not checked since {moments[runs[-1]].started[:10]}" if runs else "never checked"
        yield Event(
            "unchecked", f"{since}: {case.message or case.verdict}", ((runs or [case.last_run])[-1], case.last_run)
        )
    elif datetime.datetime.fromisoformat(newest) - datetime.datetime.fromisoformat(last.started) > _OVERDUE:
        yield Event("unchecked", f"not checked since {last.started[:10]}: no run has had it", (runs[-1], runs[-1]))
    if _is_flaky(case, moments):
        yield Event("flaky", "it passes and fails by turns", (runs[-_RECENT_RUNS:][0], runs[-1]))


def _is_flaky(case: CaseHistory, moments: Sequence[Moment]) -> bool:
    """Whether a case has lately both passed and failed on one commit, or has kept changing its verdict."""
    recent = list(zip(case.outcomes.moments[-_RECENT_RUNS:], case.outcomes.values[-_RECENT_RUNS:], strict=True))
    if sum(one != other for (_, one), (_, other) in itertools.pairwise(recent)) >= _FEWEST_FLIPS:
        return True
    clean = [(moments[at], failed) for at, failed in recent if moments[at].commit and not moments[at].dirty]
    seen = {(moment.commit, tuple(moment.versions.items()), failed) for moment, failed in clean}
    return len(seen) > len({each[:2] for each in seen})


def _placed(
    step: Step, case: CaseHistory, runs: Sequence[int], moments: Sequence[Moment], votes: Counter[tuple[str, int, bool]]
) -> tuple[int, int]:
    """Of the places that noise leaves possible, take a change of software, or else one where many cases stepped."""

    def likelihood(index: int) -> tuple[bool, int]:
        others = votes[case.hardware, runs[index], step.ratio > 1]
        return bool(_software(moments, (runs[index - 1], runs[index]))), others * (
            _OUTVOTED if index == step.index else 1
        )

    index = max((step.index, *step.possible), key=likelihood)
    return runs[index - 1], runs[index]


def _step(name: Quantity, between: tuple[int, int], step: Step) -> Event:
    return Event("step", f"{LABELS[name]} {change(step.ratio)}", between, name, step.ratio)


def _with_undoing(steps: list[Event]) -> list[Event]:
    standing: list[Event] = []
    for step in steps:
        left = math.log(step.ratio)
        while standing and -left / (size := math.log(standing[-1].ratio)) >= _TAKEN_BACK:
            standing.pop().undone = step.between[1]
            left += size
        step.undoes = abs(left) <= (1 - _TAKEN_BACK) * abs(math.log(step.ratio))
        standing += [] if step.undoes else [step]
    return steps


def _software(moments: Sequence[Moment], between: tuple[int, int]) -> list[str]:
    return describe_versions(*(moments[at].versions for at in between))


def _command(case: CaseHistory, event: Event, moments: Sequence[Moment]) -> str:
    """Give the command that takes a reader further."""
    good, bad = (moments[at].commit for at in event.between)
    is_news = event.kind == "broken" or (event.ratio > 1 and event.undone is None and not event.undoes)
    if case.is_imported or case.is_gone or not (is_news or event.kind in ("unchecked", "flaky")):
        return ""
    words = [case.kind]
    if event.kind == "drift" and good:  # no one commit is to blame, but a gate shows what has changed in all
        words = ["gate", "--base", good[:10]]
    elif is_news and event.software:
        words = ["gate", "--base", "HEAD", "--base-python", "OLD_ENVIRONMENT/bin/python"]
    elif is_news and good and bad and good != bad and (event.kind == "broken" or event.quantity != "error"):
        words = ["bisect", "--good", good[:10], "--bad", bad[:10]]
    return shlex.join(["kernelgate", *words, "--case", case.id, *(["--seed", str(case.seed)] if case.seed else [])])
