"""The one shape that every foreign format is read into, and the runs that such points make."""

import datetime
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast, get_args

from ...manifest.values import case_id
from ...records.case import Mode, Params
from ...records.measurement import Measurement, Summary
from ...records.metrics import MetricName
from ...records.result import Result
from ...records.run import RUN_FORMAT, Environment, Run


@dataclass(frozen=True)
class Occasion:
    started: datetime.datetime
    hardware: str
    # Never one of kernelgate's own, so that imported figures are compared with nothing that it measured.
    method: str
    versions: tuple[tuple[str, str], ...]
    commit: str | None = None
    dirty: bool = False

    @property
    def stamp(self) -> str:
        return f"{self.started.isoformat(timespec='seconds')}Z"


@dataclass(frozen=True)
class Point:
    occasion: Occasion
    op: str
    params: Params
    mode: str | None
    axis: str | None
    metric: MetricName
    value: Summary

    @property
    def id(self) -> str:
        return case_id(self.op, self.params, self.mode if self.mode in get_args(Mode) else None)

    @property
    def key(self) -> tuple[str, ...]:
        return self.occasion.stamp, self.occasion.hardware, self.occasion.method, self.id, self.metric


def keys_of(run: Run) -> set[tuple[str, ...]]:
    place = run.started, run.environment.hardware, run.environment.method
    return {(*place, it.id, metric) for it in run.results if it.measurement for metric in it.measurement.metrics}


def as_runs(points: Iterable[Point]) -> list[Run]:
    grouped: defaultdict[Occasion, defaultdict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    for point in points:
        grouped[point.occasion][point.id].append(point)
    return [
        Run(
            format=RUN_FORMAT,
            command="import",
            verdict="pass",
            reasons=[],
            notes=[],
            commit=occasion.commit,
            dirty=occasion.dirty,
            base=None,
            started=occasion.stamp,
            seconds=0,
            seed=0,
            environment=Environment("cuda", occasion.hardware, occasion.method, versions=dict(occasion.versions)),
            results=[_result(cases[case]) for case in sorted(cases)],
        )
        for occasion, cases in grouped.items()
    ]


def _result(points: list[Point]) -> Result:
    it = points[0]
    mode = cast(Mode, it.mode) if it.mode in get_args(Mode) else None
    measurement = Measurement({point.metric: point.value for point in points})
    return Result(
        it.id, "perf", it.op, it.params, it.occasion.hardware, "new", "", mode, it.axis, measurement=measurement
    )
