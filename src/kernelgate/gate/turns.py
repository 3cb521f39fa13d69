"""Times one case in two processes on one device, in shuffled turns, until the comparison is clear."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass

from ..compare.disturbance import Disturbance, find_disturbance, mark_disturbed_times
from ..compare.paired import FEWEST_TURNS, MOST_TURNS, Turn, compare_turns
from ..records.case import Case
from ..records.requests import Reply, TimingDetails
from ..records.result import Comparison

# A turn with a disturbed base can neither clear nor blame a case, so more of those are repeated.
_MAX_DISCARDED = 5
_MAX_DISCARDED_FOR_BASE = 20
_REST_SECONDS = 0.05

# Times one side once.
TimeSide = Callable[[], Reply[TimingDetails]]


@dataclass(frozen=True)
class Turns:
    """The turns of one round of a case, and the comparisons that they led to."""

    # The last replies. One without a measurement ended the turns.
    base: Reply[TimingDetails]
    head: Reply[TimingDetails]
    kept: list[Turn]
    comparisons: list[Comparison]
    # Why each discarded turn was discarded.
    discarded: list[str]


def take_turns(time_base: TimeSide, time_head: TimeSide, base_case: Case, case_count: int) -> Turns:
    """Time the base and the head alternately, and return the pairs of timings with each metric's comparison.

    `time_base` and `time_head` each take one measurement. It stops when every comparison is decided, at a maximum
    number of pairs, or when a side fails. A pair taken on a disturbed GPU is repeated, up to a limit. The thresholds
    are those of `base_case`, and `case_count` is how many cases the whole run compares.
    """
    base, head = _take_one_turn(time_base, time_head)
    kept: list[Turn] = []
    discarded: list[str] = []
    # The worst disturbance of a turn that had to be kept.
    unavoidable = Disturbance()
    while base.answer and head.answer and base.result.measurement and head.result.measurement:
        disturbed = find_disturbance(head.answer.conditions, base.answer.conditions, processes=2)
        max_discarded = _MAX_DISCARDED_FOR_BASE if disturbed.slows_the_base else _MAX_DISCARDED
        if disturbed.why and len(discarded) < max_discarded:
            discarded.append(disturbed.why)
            time.sleep(_REST_SECONDS)
        else:
            if disturbed.why and not unavoidable.slows_the_base:
                unavoidable = disturbed
            kept.append((base.result.measurement, head.result.measurement))
            if len(kept) >= FEWEST_TURNS:
                comparisons = compare_turns(kept, head.environment, case_count, base_case.thresholds)
                if len(kept) == MOST_TURNS or all(comparison.verdict != "undecided" for comparison in comparisons):
                    return Turns(base, head, kept, mark_disturbed_times(comparisons, unavoidable), discarded)
        base, head = _take_one_turn(time_base, time_head)
    return Turns(base, head, kept, [], discarded)


def _take_one_turn(time_base: TimeSide, time_head: TimeSide) -> tuple[Reply[TimingDetails], Reply[TimingDetails]]:
    """Time each side once and return the base's reply and the head's. The order is random, since it moves a time."""
    timers = time_base, time_head
    replies = {side: timers[side]() for side in random.sample((0, 1), 2)}
    return replies[0], replies[1]
