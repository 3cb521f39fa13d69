"""When a change in each metric counts. docs/speed.md gives the reasons."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..records.measurement import MetricName
from ..records.result import Shift
from ..records.run import Environment


@dataclass(frozen=True)
class Threshold:
    """A change counts when it is over both."""

    relative: float
    absolute: float = 0.0

    def shift(self, before: float, after: float) -> Shift:
        low, high = sorted((before, after))
        if high <= low * (1 + self.relative) or high - low <= self.absolute:
            return "unchanged"
        return "regressed" if after > before else "improved"


@dataclass(frozen=True)
class Metric:
    paired: Threshold
    same_card: Threshold
    other_card: Threshold
    # In how many more fresh processes a shift must be seen again.
    confirmations: int = 1


def _everywhere(threshold: Threshold) -> Metric:
    return Metric(threshold, threshold, threshold)


def _exact(relative: float, absolute: float = 0.0) -> Metric:
    return replace(_everywhere(Threshold(relative, absolute)), confirmations=0)


def _wall_time(floor_us: float) -> Metric:
    stored = Threshold(2.0, floor_us)
    return Metric(Threshold(0.25, floor_us), stored, stored, confirmations=4)


# Launches are counted and shown but not listed: the times say whether they matter.
_ON_GPU: dict[MetricName, Metric] = {
    "device_us": Metric(Threshold(0.03), Threshold(0.03), Threshold(0.10)),
    "wall_us": _wall_time(20),
    "peak_bytes": _everywhere(Threshold(0.01, 64 << 10)),
    "syncs": _everywhere(Threshold(0.0, 0.5)),
}
_ON_CPU: dict[MetricName, Metric] = {
    **_ON_GPU,
    "wall_us": _wall_time(200),
    "bytes_loaded": _exact(0.25, 256),
    "bytes_stored": _exact(0.25, 256),
    "dot_flops": _exact(0.25),
    "element_ops": _exact(0.5, 256),
    "atomics": _exact(0.5, 16),
    "spills": _exact(0.25, 4),
    "slow_dots": _exact(0),
}


def default_threshold(name: MetricName) -> float:
    return _ON_GPU[name].paired.relative


def metrics_for(environment: Environment, custom: Mapping[MetricName, float] | None = None) -> dict[MetricName, Metric]:
    """A `custom` threshold replaces the paired one. Noisier comparisons keep theirs if it is higher."""
    metrics = dict(_ON_GPU if environment.device == "cuda" else _ON_CPU)
    for name, relative in (custom or {}).items():
        usual = metrics[name]
        thresholds = (
            replace(each, relative=relative if each == usual.paired else max(relative, each.relative))
            for each in (usual.paired, usual.same_card, usual.other_card)
        )
        paired, same_card, other_card = thresholds
        metrics[name] = Metric(paired, same_card, other_card, usual.confirmations)
    return metrics
