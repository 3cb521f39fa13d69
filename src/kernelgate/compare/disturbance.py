"""Detects other processes, throttling and clock changes on a GPU, which make its times unreliable."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ..records.measurement import Conditions
from ..records.metrics import metric
from ..records.result import Comparison

_CLOCKS_AGREE_WITHIN = 0.015


class Disturbance(NamedTuple):
    """What made a GPU's times unreliable. The default value stands for no disturbance."""

    # The disturbance in words. Empty if there was none.
    why: str = ""
    # Whether it may have slowed the base, and so could hide a slowdown of the head.
    slows_the_base: bool = False
    # Whether it was only the power cap, which a heavy kernel reaches by itself.
    is_power_cap: bool = False


def find_disturbance(head: Conditions | None, base: Conditions | None = None, processes: int = 1) -> Disturbance:
    """Return what disturbed the GPU during a timing, if anything: another process, throttling or a clock change.

    `head` and `base` are the GPU's state while the changed code and the old code were timed. `processes` is the number
    of kernelgate's own processes on the GPU. A disturbance that may have slowed the old code is preferred to others.
    """
    sides = [side for side in (base, head) if side]
    own_pids = {side.pid for side in sides}
    # Where both sides reach the power cap, only their clocks can say that the base had the worse of it.
    are_both_capped = bool(base and head and base.is_only_capped and head.is_only_capped)
    found = []
    for side in sides:
        is_base = side is base
        if _has_other_process(side, own_pids, processes):
            found.append(Disturbance("another process was using the GPU", slows_the_base=is_base))
        if side.throttled_by:
            why = f"the GPU was throttled by {side.throttled_by}"
            found.append(Disturbance(why, is_base and not are_both_capped, is_power_cap=side.is_only_capped))
    if base and head:
        slower, faster = sorted((base.clock_mhz, head.clock_mhz))
        if faster > slower * (1 + _CLOCKS_AGREE_WITHIN):
            found.append(Disturbance("the GPU's clock changed", slows_the_base=base.clock_mhz < head.clock_mhz))
    return max(found, key=lambda candidate: candidate.slows_the_base, default=Disturbance())


def is_gpu_shared(conditions: Conditions | None) -> bool:
    """Return whether the GPU had any process besides the one that was timing."""
    return conditions is not None and _has_other_process(conditions, {conditions.pid}, 1)


def _has_other_process(conditions: Conditions, own_pids: set[int], own_count: int) -> bool:
    """Return whether a process other than kernelgate's timing processes was using the GPU."""
    if conditions.pid in conditions.pids:
        return not own_pids.issuperset(conditions.busy_pids)
    # In a container NVML numbers processes as the host does, and then they can only be counted.
    return len(conditions.pids) > own_count


def mark_disturbed_times(comparisons: Sequence[Comparison], disturbed: Disturbance) -> list[Comparison]:
    """Return the comparisons, with each time that a disturbance could have distorted marked as undecided.

    Memory and counts are not affected.
    """
    if not disturbed.why:
        return list(comparisons)
    marked = []
    for comparison in comparisons:
        is_time = metric(comparison.metric).unit == "µs"
        if is_time and (disturbed.slows_the_base or comparison.verdict in ("regressed", "undecided")):
            comparison = replace(comparison, verdict="undecided", interval=None, note=disturbed.why)
        marked.append(comparison)
    return marked
