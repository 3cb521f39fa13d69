"""The smallest slowdown that a gate finds, given how identical code varied from turn to turn."""

import bisect
import random
from collections.abc import Sequence

from ..records.metrics import Threshold
from .paired import FEWEST_TURNS, MOST_TURNS, judge_ratios

_FOUND_RATE = 0.95
_TRIALS = 60
# Above the threshold.
_MARGINS = (0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.07, 0.1, 0.15, 0.25, 0.5, 1.0)


def smallest_found(ratios: Sequence[float], threshold: Threshold, cases: int) -> float | None:
    """Find it by replaying gates on slowed turns drawn from `ratios`. None if not even a doubling is found."""

    def is_found(margin: float) -> bool:
        rng, slower = random.Random(0), 1 + threshold.relative + margin
        found = 0
        for _ in range(_TRIALS):
            turns = [ratio * slower for ratio in rng.choices(ratios, k=MOST_TURNS)]
            looks = (judge_ratios(turns[:n], threshold, cases)[0] for n in range(FEWEST_TURNS, MOST_TURNS + 1))
            found += next((verdict for verdict in looks if verdict != "undecided"), None) == "regressed"
        return found >= _FOUND_RATE * _TRIALS

    index = bisect.bisect_left(_MARGINS, True, key=is_found)
    return threshold.relative + _MARGINS[index] if index < len(_MARGINS) else None
