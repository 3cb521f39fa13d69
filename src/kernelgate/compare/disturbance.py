"""Whether a GPU was in a state to be timed."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ..records.measurement import Conditions
from ..records.metrics import metric
from ..records.result import Comparison

_CLOCKS_AGREE_WITHIN = 0.015


class Disturbance(NamedTuple):
    why: str = ""
    # Whether it may have slowed the side that is compared with, and so could hide a slowdown.
    slows_the_base: bool = False


def disturbance(head: Conditions | None, base: Conditions | None = None, processes: int = 1) -> Disturbance:
    """Say why times that so many of kernelgate's processes took together cannot be trusted, if they cannot."""
    ours = {each.pid for each in (base, head) if each}
    for each in filter(None, (base, head)):
        if each.throttled_by:
            return Disturbance(f"the GPU was throttled by {each.throttled_by}", each is base)
        # In a container NVML numbers processes as the host does, and then they can only be counted.
        if set(each.busy_pids) - ours if each.pid in each.pids else len(each.pids) > processes:
            return Disturbance("another process was using the GPU", each is base)
    if base and head and max(clocks := (base.clock_mhz, head.clock_mhz)) > min(clocks) * (1 + _CLOCKS_AGREE_WITHIN):
        return Disturbance("the GPU's clock changed", base.clock_mhz < head.clock_mhz)
    return Disturbance()


def discounted(comparisons: Sequence[Comparison], disturbed: Disturbance) -> list[Comparison]:
    """Leave the times undecided that a disturbance could explain. Memory and counts are not affected."""

    def is_in_doubt(each: Comparison) -> bool:
        return metric(each.metric).unit == "µs" and (
            disturbed.slows_the_base or each.verdict in ("regressed", "undecided")
        )

    return [
        replace(each, verdict="undecided", interval=None, note=disturbed.why)
        if disturbed.why and is_in_doubt(each)
        else each
        for each in comparisons
    ]
