"""When a change in each metric counts. docs/verdicts.md gives the reasons."""

from dataclasses import dataclass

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
_ON_CPU: dict[MetricName, Metric] = {**_ON_GPU, "wall_us": _wall_time(200)}


def metrics_for(environment: Environment) -> dict[MetricName, Metric]:
    return _ON_GPU if environment.device == "cuda" else _ON_CPU
