"""When the exact counts of two measurements can be set side by side, and how far retiling may move them."""

import math

from ..records.measurement import Measurement
from ..records.metrics import MetricName, Threshold, metric

# Of the bytes that the kernels move. A copy moves each of its own twice.
_NOTICEABLE_COPY = 0.125


def allowing_for(name: MetricName, threshold: Threshold, before: Measurement, after: Measurement) -> Threshold | None:
    """The threshold, widened for any retiling. None if the metric cannot be compared."""
    if name not in before.metrics or name not in after.metrics:
        return None
    source = metric(name).source
    # The work may depend on the data.
    if (source == "compiled" and before.target != after.target) or (source == "work" and before.seed != after.seed):
        return None
    if name == "bytes_copied":  # a copy matters by what it adds to the kernels' own traffic
        moved = sum(before.metrics[each].typical for each in ("bytes_loaded", "bytes_stored"))
        return Threshold(threshold.relative, max(threshold.absolute, _NOTICEABLE_COPY * moved))
    if source != "work" and name != "narrow_loads":
        return threshold
    return Threshold((1 + threshold.relative) * _retiling(before, after) - 1, threshold.absolute)


def _retiling(before: Measurement, after: Measurement) -> float:
    """Give the factor by which other tiles may move work: larger ones pad, and smaller ones read more often."""
    factors = [1.0]
    for old, new in ((old, new) for old in before.kernels for new in after.kernels if old.name == new.name):
        pairs = [sorted((size, new.tiles[name])) for name, size in old.tiles.items() if name in new.tiles]
        factors.append(math.prod(larger / smaller for smaller, larger in pairs))
    return max(factors)
