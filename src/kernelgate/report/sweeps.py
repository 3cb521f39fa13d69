"""Turn perf results into the data of the HTML report's charts: one for each sweep, and the roofline."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ..records.measurement import Summary
from ..records.metrics import MetricName
from ..records.result import Result
from ..records.run import Run
from .formatting import describe_params


@dataclass
class Sweep:
    """The chart of the perf cases that differ in one parameter. dashboards/sweeps.js reads these fields by name."""

    op: str
    mode: str
    # The parameters that the cases share, as text.
    fixed: str
    # The parameter that varies.
    axis: str
    points: list[dict[str, Any]] = field(default_factory=list)


def collect_sweeps(run: Run) -> list[Sweep]:
    """Group a run's measured cases into sweeps, with a chart point for each case, series and metric."""
    earlier_series = "base" if run.base else "baseline"
    sweeps: dict[str, Sweep] = {}
    for result in run.results:
        if result.measurement is None:
            continue
        axis = result.axis or ""
        fixed = {name: value for name, value in result.params.items() if name != result.axis}
        key = json.dumps([result.op, result.mode, result.axis, fixed], sort_keys=True)
        sweep = sweeps.setdefault(key, Sweep(result.op, str(result.mode), describe_params(fixed), axis))
        x = result.params.get(axis, "this case")
        for series, metric, summary in _summaries_by_series(result, earlier_series):
            point = {
                "x": x if type(x) in (int, float) else str(x),
                "series": series,
                "metric": metric,
                "flops": result.measurement.flops,
                "bytes": result.measurement.bytes_moved,
                "p20": summary.p20,
                "p50": summary.p50,
                "p80": summary.p80,
            }
            sweep.points.append(point)
    return list(sweeps.values())


def _summaries_by_series(result: Result, earlier_series: str) -> Iterator[tuple[str, MetricName, Summary]]:
    """Yield (series name, metric, summary) for what a case was compared with, for each peer, and for the kernel.

    `earlier_series` is the name of the first of these: "base" or "baseline".
    """
    for comparison in result.comparisons:
        yield earlier_series, comparison.metric, comparison.before
    measurements = {f"{name} (peer)": peer.measurement for name, peer in result.peers.items()}
    measurements["kernel"] = result.measurement
    for series, measurement in measurements.items():
        if measurement:
            for metric, summary in measurement.metrics.items():
                yield series, metric, summary


def roofline_data(run: Run) -> dict[str, Any] | None:
    """Return the roofline chart's data: the GPU's ceilings, and each case's FLOP/s and FLOPs per byte.

    Return None if the run measured no ceilings, or has no case with both device time and known work on that GPU.
    """
    points = []
    for result in run.results:
        measurement = result.measurement
        if result.hardware != run.environment.hardware or measurement is None:
            continue
        if not measurement.flops or not measurement.bytes_moved:
            continue
        if measurement.main_metric != "device_us" or not measurement.time.typical:
            continue
        point = {
            "id": result.id,
            "op": result.op,
            "intensity": measurement.flops / measurement.bytes_moved,
            "rate": measurement.flops / measurement.time.typical * 1e6,
        }
        points.append(point)
    if not run.ceilings or not points:
        return None
    return {"points": points, **msgspec.to_builtins(run.ceilings)}
