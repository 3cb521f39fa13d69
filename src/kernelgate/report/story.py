"""What happened to a case over its history, for the site and the console alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..records.history import CaseHistory, Moment, Quantity
from ..records.metrics import METRICS
from .trends import broken_since, is_flaky, trend
from .wording import change

LABELS: dict[str, str] = {**{name: row.label for name, row in METRICS.items()}, "error": "numerical error"}


@dataclass(frozen=True)
class Event:
    kind: Literal["broken", "step", "drift", "flaky"]
    what: str
    # It happened after the first of these moments, and by the second.
    between: tuple[int, int]
    quantity: Quantity | None = None
    ratio: float = 1.0
    software: list[str] = field(default_factory=list)


def events_of(case: CaseHistory, moments: Sequence[Moment]) -> list[Event]:
    def software(before: int, after: int) -> list[str]:
        was, now = moments[before].versions, moments[after].versions
        return [f"{name} {was[name]} → {now[name]}" for name in was if now.get(name, was[name]) != was[name]]

    events, runs = [], case.outcomes.moments
    if (since := broken_since(case)) is not None:
        between = runs[max(since - 1, 0)], runs[since]
        events.append(Event("broken", case.message or case.verdict, between, software=software(*between)))
    if is_flaky(case, moments):
        events.append(Event("flaky", "it passes and fails by turns", (runs[0], runs[-1])))
    for quantity, series in case.series.items():
        found = trend(series.values, quantity)
        for step in found.steps:
            between = series.moments[step.index - 1], series.moments[step.index]
            what = f"{LABELS[quantity]} {change(step.ratio)}"
            events.append(Event("step", what, between, quantity, step.ratio, software(*between)))
        if found.drift:
            between = series.moments[0], series.moments[-1]
            what = f"{LABELS[quantity]} {change(found.drift)}, little by little"
            events.append(Event("drift", what, between, quantity, found.drift, software(*between)))
    return events


def name_of(moment: Moment) -> str:
    return moment.commit[:10] + "+" * moment.dirty if moment.commit else moment.started[:16].replace("T", " ")
