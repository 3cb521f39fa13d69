"""Turn perf results into the data of the HTML report's charts: one for each sweep, and the roofline."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ..records.measurement import Summary
from ..records.metrics import MetricName
from ..records.result import Result
from ..records.run import Run
from . import overview
from .formatting import describe_params, is_interpreted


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
    """Return the data of a run's line charts: one chart for each set of measured cases that differ in one parameter.

    A chart has a point for each case, implementation and metric. A metric that only one of its cases has is left out,
    and so is a chart that is then empty.
    """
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
        for series, is_peer, metric, summary in _summaries_by_series(result, earlier_series):
            point = {
                "x": x if type(x) in (int, float) else str(x),
                "series": series,
                "is_peer": is_peer,
                "metric": metric,
                "flops": result.measurement.flops,
                "bytes": result.measurement.bytes_moved,
                "p20": summary.p20,
                "typical": summary.typical,
                "p80": summary.p80,
            }
            sweep.points.append(point)
    for sweep in sweeps.values():
        positions = Counter(point["metric"] for point in sweep.points if point["series"] == "kernel")
        sweep.points = [point for point in sweep.points if positions[point["metric"]] > 1]
    return [sweep for sweep in sweeps.values() if sweep.points]


def _summaries_by_series(result: Result, earlier_series: str) -> Iterator[tuple[str, bool, MetricName, Summary]]:
    """Yield a result's time and memory figures for charts, as (line's name, whether it is a peer, metric, summary).

    The lines are the kernel, the earlier version that it was compared with, and each peer, which is another
    implementation timed beside it. `earlier_series` names the second: "base" or "baseline". The first two lines hold
    the very figures that the verdict rests on.
    """
    assert result.measurement
    compared = {comparison.metric: comparison for comparison in result.comparisons}
    for metric in overview.TIME_AND_MEMORY_METRICS:
        summary = overview.get_judged_summary(result, metric)
        if summary is None:
            continue
        yield "kernel", False, metric, summary
        if metric in compared:
            yield earlier_series, False, metric, compared[metric].before
        # A peer's host time is not scaled as the compared ones are.
        if is_interpreted(result.measurement) or (metric == "host_us" and metric in compared):
            continue
        for name, peer in result.peers.items():
            if peer.measurement and metric in peer.measurement.metrics and not is_interpreted(peer.measurement):
                yield f"{name} (peer)", True, metric, peer.measurement.metrics[metric]


def roofline_data(run: Run) -> dict[str, Any] | None:
    """Return the roofline chart's data: the GPU's ceilings, and each case's FLOP/s and FLOPs per byte.

    Return None if the run measured no ceilings, or has fewer than two cases with device time and known work there.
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
    if not run.ceilings or len(points) < 2:
        return None
    return {"points": points, **msgspec.to_builtins(run.ceilings)}
