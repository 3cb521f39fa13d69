"""Times one case in two processes on one device, in shuffled turns, until the comparison is clear."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ..compare.disturbance import Disturbance, discounted, disturbance
from ..compare.paired import FEWEST_TURNS, MOST_TURNS, Turn, in_turns
from ..records.case import Case
from ..records.requests import Reply, Timing
from ..records.result import Comparison

# A turn with a disturbed base can neither clear nor blame a case, so it is worth more patience.
_MOST_DISCARDED, _MOST_DISCARDED_FOR_THE_BASE = 5, 20
_REST_SECONDS = 0.05

# Times one side once.
Side = Callable[[], Reply[Timing]]


@dataclass
class Turns:
    # The last replies. One without a measurement ended the turns.
    base: Reply[Timing]
    head: Reply[Timing]
    kept: list[Turn] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    # Why each discarded turn was.
    discarded: list[str] = field(default_factory=list)


def take_turns(time_base: Side, time_head: Side, at_base: Case, cases: int) -> Turns:
    """Judge by the thresholds of the base's case. `cases` is how many the whole run compares."""
    turns: Turns | None = None
    unavoidable = Disturbance()
    while True:
        # Going first or second moves a time, so the order is drawn.
        replies = {side: (time_base, time_head)[side]() for side in random.sample((0, 1), 2)}
        turns = turns or Turns(replies[0], replies[1])
        base, head = turns.base, turns.head = replies[0], replies[1]
        if not (base.answer and head.answer and base.result.measurement and head.result.measurement):
            return turns
        turn = base.result.measurement, head.result.measurement
        disturbed = disturbance(head.answer.conditions, base.answer.conditions, processes=2)
        patience = _MOST_DISCARDED_FOR_THE_BASE if disturbed.slows_the_base else _MOST_DISCARDED
        if disturbed.why and len(turns.discarded) < patience:
            turns.discarded.append(disturbed.why)
            time.sleep(_REST_SECONDS)
            continue
        unavoidable = unavoidable if unavoidable.slows_the_base or not disturbed.why else disturbed
        turns.kept.append(turn)
        if len(turns.kept) >= FEWEST_TURNS:
            comparisons = in_turns(turns.kept, head.environment, cases, at_base.thresholds)
            if len(turns.kept) == MOST_TURNS or all(each.verdict != "undecided" for each in comparisons):
                turns.comparisons = discounted(comparisons, unavoidable)
                return turns
