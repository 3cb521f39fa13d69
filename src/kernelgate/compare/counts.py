"""Decides whether the exact counts of two measurements are comparable, and how far other tiles may move them."""

import itertools
import math

from ..records.measurement import Measurement
from ..records.metrics import MetricName, Threshold, metric

# The smallest copy that counts, as a fraction of the bytes that the kernels move. A copy moves each byte twice.
_NOTICEABLE_COPY = 0.125


def adjust_threshold(
    name: MetricName, threshold: Threshold, before: Measurement, after: Measurement
) -> Threshold | None:
    """Return how far the metric `name` may rise between two measurements before that counts as a regression.

    This is `threshold`, widened for counts of work if the kernels' tile sizes changed, and for bytes copied so that a
    copy that is small beside the kernels' own traffic passes. Return None if the metric cannot be compared: one side
    lacks it, or it depends on the GPU compiled for or on the random seed, and that differs.
    """
    if name not in before.metrics or name not in after.metrics:
        return None
    source = metric(name).source
    if source == "compiled" and before.target != after.target:
        return None
    if source == "work" and before.seed != after.seed:  # the work may depend on the data
        return None
    if name == "bytes_copied":  # a copy matters by what it adds to the kernels' own traffic
        moved = sum(before.metrics[traffic].typical for traffic in ("bytes_loaded", "bytes_stored"))
        return Threshold(threshold.relative, max(threshold.absolute, _NOTICEABLE_COPY * moved))
    if source != "work" and name != "narrow_loads":
        return threshold
    return Threshold((1 + threshold.relative) * _retiling_factor(before, after) - 1, threshold.absolute)


def _retiling_factor(before: Measurement, after: Measurement) -> float:
    """Return the factor by which changed tile sizes alone may change a kernel's counted work between two measurements.

    It is the product of the ratios of a kernel's old and new tile sizes, each taken as larger over smaller, for the
    kernel where that is largest. It is 1 if none changed. Larger tiles pad more, and smaller tiles read more often.
    """
    factors = [1.0]
    for old, new in itertools.product(before.kernels, after.kernels):
        if old.name != new.name:
            continue
        pairs = [sorted((size, new.tiles[name])) for name, size in old.tiles.items() if name in new.tiles]
        factors.append(math.prod(larger / smaller for smaller, larger in pairs))
    return max(factors)
