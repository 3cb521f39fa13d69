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
    is_power_cap: bool = False


def disturbance(head: Conditions | None, base: Conditions | None = None, processes: int = 1) -> Disturbance:
    """Say why times that so many of kernelgate's processes took together cannot be trusted, if they cannot."""
    ours, found = {each.pid for each in (base, head) if each}, []
    # Where both sides reach the power cap, only their clocks can say that the base had the worse of it.
    is_shared_cap = bool(base and head and base.is_only_capped and head.is_only_capped)
    for each in filter(None, (base, head)):
        # In a container NVML numbers processes as the host does, and then they can only be counted.
        if set(each.busy_pids) - ours if each.pid in each.pids else len(each.pids) > processes:
            found.append(Disturbance("another process was using the GPU", each is base))
        if each.throttled_by:
            why = f"the GPU was throttled by {each.throttled_by}"
            found.append(Disturbance(why, each is base and not is_shared_cap, each.is_only_capped))
    if base and head and max(clocks := (base.clock_mhz, head.clock_mhz)) > min(clocks) * (1 + _CLOCKS_AGREE_WITHIN):
        found.append(Disturbance("the GPU's clock changed", base.clock_mhz < head.clock_mhz))
    return max(found, key=lambda it: it.slows_the_base, default=Disturbance())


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
