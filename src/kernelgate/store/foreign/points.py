"""Defines the points that every other tool's format is read into, and groups them into runs."""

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
class RunInfo:
    """When, where and by which tool some figures were measured. Points that share this make one run."""

    started: datetime.datetime
    hardware: str
    # Never one of kernelgate's own methods, so that imported figures are compared with nothing that it measured.
    method: str
    # Pairs of a package's name and its version.
    versions: tuple[tuple[str, str], ...]
    commit: str | None = None
    dirty: bool = False

    @property
    def stamp(self) -> str:
        """Return the start time as a run stores it, such as `2024-09-14T08:02:07Z`."""
        return f"{self.started.isoformat(timespec='seconds')}Z"


@dataclass(frozen=True)
class Point:
    """One imported figure: the value of one metric for one case."""

    run_info: RunInfo
    op: str
    params: Params
    # As the other tool names it, which need not be one of kernelgate's modes.
    mode: str | None
    # The parameter that the benchmark sweeps.
    axis: str | None
    metric: MetricName
    value: Summary

    @property
    def known_mode(self) -> Mode | None:
        """Return the mode if it is forward, backward or full, and otherwise None."""
        return cast(Mode, self.mode) if self.mode in get_args(Mode) else None

    @property
    def id(self) -> str:
        """Return the id of the case that this figure belongs to."""
        return case_id(self.op, self.params, self.known_mode)

    @property
    def key(self) -> tuple[str, ...]:
        """Return the time, hardware, method, case and metric, which identify a figure that is imported twice."""
        return self.run_info.stamp, self.run_info.hardware, self.run_info.method, self.id, self.metric


def int_if_whole(number: float) -> int | float:
    """Return a number as an int if it is whole and fits in 64 bits, since other tools write sizes as floats."""
    return int(number) if number.is_integer() and number < 2**63 else number


def point_keys(run: Run) -> set[tuple[str, ...]]:
    """Return the `Point.key` of every figure in a stored run, so that an import can skip those that it has."""
    keys: set[tuple[str, ...]] = set()
    for result in run.results:
        if result.measurement:
            for metric in result.measurement.metrics:
                keys.add((run.started, run.environment.hardware, run.environment.method, result.id, metric))
    return keys


def group_into_runs(points: Iterable[Point]) -> list[Run]:
    """Group imported figures into runs, one for each time, hardware and tool, with a result for each case."""
    grouped: defaultdict[RunInfo, defaultdict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    for point in points:
        grouped[point.run_info][point.id].append(point)
    return [_make_run(info, [_make_result(cases[id_]) for id_ in sorted(cases)]) for info, cases in grouped.items()]


def _make_run(info: RunInfo, results: list[Result]) -> Run:
    """Return a passing run of the `import` command with these results."""
    return Run(
        format=RUN_FORMAT,
        command="import",
        verdict="pass",
        reasons=[],
        notes=[],
        commit=info.commit,
        dirty=info.dirty,
        base=None,
        started=info.stamp,
        seconds=0,
        seed=0,
        environment=Environment("cuda", info.hardware, info.method, versions=dict(info.versions)),
        results=results,
    )


def _make_result(points: list[Point]) -> Result:
    """Combine the imported figures of one case, which has one for each metric, into a perf result."""
    first = points[0]
    return Result(
        id=first.id,
        kind="perf",
        op=first.op,
        params=first.params,
        hardware=first.run_info.hardware,
        verdict="new",
        message="",
        mode=first.known_mode,
        axis=first.axis,
        measurement=Measurement({point.metric: point.value for point in points}),
    )
