"""Whether a GPU was in a state to be timed."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..records.measurement import Conditions
from ..records.result import Comparison

_CLOCKS_AGREE_WITHIN = 0.015


def disturbance(readings: Sequence[Conditions | None]) -> str:
    """Why times taken together, by one process for each reading, cannot be trusted. Empty if they can."""
    known = [each for each in readings if each]
    ours = {each.pid for each in known}
    for each in known:
        if each.throttled_by:
            return f"the GPU was throttled by {each.throttled_by}"
        # In a container NVML numbers processes as the host does, and then they can only be counted.
        strangers = set(each.busy_pids) - ours if each.pid in each.pids else len(each.pids) > len(readings)
        if strangers:
            return "another process was using the GPU"
    clocks = [each.clock_mhz for each in known]
    if clocks and max(clocks) > min(clocks) * (1 + _CLOCKS_AGREE_WITHIN):
        return "the GPU's clock changed"
    return ""


def discounted(comparisons: Sequence[Comparison], why: str) -> list[Comparison]:
    """A disturbed time can clear a case, but never blame one. Memory and counts are not affected."""
    return [
        replace(each, verdict="undecided", note=why)
        if why and each.metric.endswith("_us") and each.verdict in ("regressed", "undecided")
        else each
        for each in comparisons
    ]
