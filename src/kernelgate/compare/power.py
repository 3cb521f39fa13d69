"""Estimates the smallest slowdown that a gate finds, from how identical code varied between turns."""

import bisect
import random
from collections.abc import Sequence

from ..records.metrics import Shift, Threshold
from .paired import FEWEST_TURNS, MOST_TURNS, judge_ratios

_FOUND_RATE = 0.95
_TRIALS = 60
# The slowdowns to try, as amounts above the threshold.
_MARGINS = (0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.07, 0.1, 0.15, 0.25, 0.5, 1.0)


def smallest_detectable_slowdown(ratios: Sequence[float], threshold: Threshold, cases: int) -> float | None:
    """Estimate the smallest slowdown, as a fraction, that the regression test finds 19 times in 20 at this noise level.

    `ratios` come from timing identical code against itself. The test is simulated on slowed samples of them, for a run
    with `cases` benchmark cases. Return None if even 2× is missed.
    """

    def is_found(margin: float) -> bool:
        """Return whether simulated gates nearly always report a slowdown that exceeds the threshold by `margin`."""
        rng = random.Random(0)
        slowdown = 1 + threshold.relative + margin
        found = 0
        for _ in range(_TRIALS):
            slowed = [ratio * slowdown for ratio in rng.choices(ratios, k=MOST_TURNS)]
            if _simulate_gate(slowed, threshold, cases) == "regressed":
                found += 1
        return found >= _FOUND_RATE * _TRIALS

    index = bisect.bisect_left(_MARGINS, True, key=is_found)
    return threshold.relative + _MARGINS[index] if index < len(_MARGINS) else None


def _simulate_gate(ratios: Sequence[float], threshold: Threshold, cases: int) -> Shift:
    """Return the verdict of a regression test that sees new-to-old time ratios one by one, and stops once it is sure.

    `threshold` is the slowdown that is allowed, and `cases` is the number of benchmark cases that the run compares.
    """
    for turn_count in range(FEWEST_TURNS, MOST_TURNS + 1):
        verdict, _ = judge_ratios(ratios[:turn_count], threshold, cases)
        if verdict != "undecided":
            return verdict
    return "undecided"
