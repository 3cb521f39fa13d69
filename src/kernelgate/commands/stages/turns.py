"""Times one case in two processes on one device, in shuffled turns, until the comparison is clear."""

import random
import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...compare.disturbance import discounted, disturbance
from ...compare.paired import FEWEST_TURNS, MOST_TURNS, Turn, in_turns
from ...records.case import Case
from ...records.result import Comparison
from ...records.task import Reply, Task, Tree
from ...runner.pool import Lane

_MOST_DISCARDED = 5
_REST_SECONDS = 0.05


@dataclass
class Turns:
    # The last replies. One without a measurement ended the turns.
    theirs: Reply
    ours: Reply
    kept: list[Turn] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    # Why each discarded turn was.
    discarded: list[str] = field(default_factory=list)


def take_turns(lane: Lane, task: Task, base_case: Case, base: Tree, cases: int) -> Turns:
    """The thresholds are the base's. `cases` is how many the whole run compares."""
    sides = [(replace(task, case=base_case), base), (task, None)]
    turns: Turns | None = None
    unavoidable = ""
    while True:
        # Going first or second moves a time, so the order is drawn.
        replies = {side: lane.run(*sides[side]) for side in random.sample((0, 1), 2)}
        turns = turns or Turns(replies[0], replies[1])
        turns.theirs, turns.ours = replies[0], replies[1]
        before, after = turns.theirs.result.measurement, turns.ours.result.measurement
        if before is None or after is None:
            return turns
        why = disturbance([turns.theirs.conditions, turns.ours.conditions])
        if why and len(turns.discarded) < _MOST_DISCARDED:
            turns.discarded.append(why)
            time.sleep(_REST_SECONDS)
            continue
        unavoidable = why or unavoidable
        turns.kept.append((before, after))
        if len(turns.kept) >= FEWEST_TURNS:
            comparisons = in_turns(turns.kept, turns.ours.environment, cases, base_case.thresholds)
            if len(turns.kept) == MOST_TURNS or all(each.verdict != "undecided" for each in comparisons):
                turns.comparisons = discounted(comparisons, unavoidable)
                return turns
