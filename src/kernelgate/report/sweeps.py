"""Perf results → the points of a chart for each sweep."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ..records.measurement import Summary
from ..records.metrics import MetricName
from ..records.result import Result
from ..records.run import Run
from .wording import describe_params


@dataclass
class Sweep:
    """The cases that differ only along their axis."""

    op: str
    mode: str
    fixed: str
    axis: str
    points: list[dict[str, Any]] = field(default_factory=list)


def sweeps(run: Run) -> list[Sweep]:
    found: dict[str, Sweep] = {}
    for result in run.results:
        if result.measurement is None:
            continue
        fixed = {name: value for name, value in result.params.items() if name != result.axis}
        key = json.dumps([result.op, result.mode, result.axis, fixed], sort_keys=True)
        sweep = found.setdefault(key, Sweep(result.op, str(result.mode), describe_params(fixed), result.axis or ""))
        x = result.params.get(result.axis or "", "this case")
        sweep.points += [
            {
                "x": x if type(x) in (int, float) else str(x),
                "series": series,
                "metric": metric,
                "flops": result.measurement.flops,
                "bytes": result.measurement.bytes_moved,
                **{name: getattr(summary, name) for name in ("p20", "p50", "p80")},
            }
            for series, metric, summary in _series(result, "base" if run.base else "baseline")
        ]
    return list(found.values())


def roofline(run: Run) -> dict[str, Any] | None:
    points = [
        {
            "id": result.id,
            "op": result.op,
            "intensity": it.flops / it.bytes_moved,
            "rate": it.flops / it.time.typical * 1e6,
        }
        for result in run.results
        if result.hardware == run.environment.hardware
        and (it := result.measurement)
        and it.flops
        and it.bytes_moved
        and it.main_metric == "device_us"
        and it.time.typical
    ]
    return {"points": points, **msgspec.to_builtins(run.ceilings)} if run.ceilings and points else None


def _series(result: Result, before: str) -> Iterator[tuple[str, MetricName, Summary]]:
    yield from ((before, comparison.metric, comparison.before) for comparison in result.comparisons)
    measured = {f"{name} (peer)": peer.measurement for name, peer in result.peers.items()} | {
        "kernel": result.measurement
    }
    for series, measurement in measured.items():
        if measurement:
            yield from ((series, metric, summary) for metric, summary in measurement.metrics.items())
