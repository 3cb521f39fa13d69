"""Compares two revisions that were timed in turns on one device.

The statistical unit is the turn, since the samples within one are not independent.
"""

import functools
import math
import statistics
from collections.abc import Mapping, Sequence

from msgspec.structs import astuple, replace

from ..records.measurement import Measurement, Summary
from ..records.metrics import MetricName, Shift, Threshold
from ..records.result import Comparison
from ..records.run import Environment
from .counts import adjust_threshold
from .metrics import rules_for

FEWEST_TURNS, MOST_TURNS = 3, 20
# The chance of calling any case of a run regressed when each sits exactly on its threshold.
_FALSE_ALARM_RATE = 0.05
# The chance, at one look, of clearing a case that sits exactly on its threshold.
_MISS_RATE = 0.01
# A few turns can agree by luck, or to the clock's last digit. No turn is taken to be steadier than this.
_LEAST_SPREAD = 0.001
# After the last turn, an interval that is at most this fraction of the threshold is decided by its estimate.
_NARROW_INTERVAL = 1 / 3

# One measurement of the base, and one of the head.
Turn = tuple[Measurement, Measurement]


def compare_turns(
    turns: Sequence[Turn],
    environment: Environment,
    cases: int,
    thresholds: Mapping[MetricName, float],
) -> list[Comparison]:
    """Compare timings of the old and the changed code, and return a comparison with a verdict for each judged metric.

    Each of `turns` is a pair of measurements, of the old code and of the new. `cases` is the number of benchmark cases
    in the run, which the test for a slowdown corrects for. `thresholds` holds the user's own for this case, by metric.
    """
    comparisons = []
    for name, rule in rules_for(environment, thresholds).items():
        threshold = adjust_threshold(name, rule.paired, *turns[0])
        if threshold and all(name in base.metrics and name in head.metrics for base, head in turns):
            comparisons.append(_compare_metric(name, turns, threshold, cases))
    return comparisons


def _compare_metric(name: MetricName, turns: Sequence[Turn], threshold: Threshold, cases: int) -> Comparison:
    """Return the comparison, with a verdict, of one metric over `turns`, which are pairs of old and new measurements.

    Device time is judged by a t-test on the pairs, corrected for the run's number of `cases`, and the others by
    medians.
    """
    if name == "host_us":
        base_values, head_values = _normalise_host_times(turns)
    else:
        base_values = [base.metrics[name] for base, _ in turns]
        head_values = [head.metrics[name] for _, head in turns]
    before, after = _median_summary(base_values), _median_summary(head_values)
    verdict = threshold.classify_change(before.typical, after.typical)
    interval = None
    # Wall time differs more between processes than between turns, so fresh processes confirm it instead.
    if name == "device_us" and all(value.typical > 0 for value in base_values + head_values):
        ratios = [new.typical / old.typical for old, new in zip(base_values, head_values, strict=True)]
        verdict, interval = judge_ratios(ratios, threshold, cases)
    # Device time and host time are steadier, and show any real gain without four more rounds to confirm it.
    _, first_head = turns[0]
    if name == "wall_us" and verdict == "improved" and "host_us" in first_head.metrics:
        verdict = "unchanged"
    note = f"still in doubt after {len(turns)} turns" if verdict == "undecided" else ""
    return Comparison(name, before, after, verdict, threshold.relative, interval, note)


def _normalise_host_times(turns: Sequence[Turn]) -> tuple[list[Summary], list[Summary]]:
    """Return the host times of the old code and of the new, scaled as if the CPU had always run at its best speed.

    Each of `turns` is a pair of measurements, old and new. The speed is known from a fixed control call in each
    measurement. If one lacks that, nothing is scaled.
    """
    control_times = [side.control.get("host_us", 0.0) for turn in turns for side in turn]

    def normalise(side: Measurement) -> Summary:
        """Return one measurement's host time, scaled by the fastest control time over its own control time."""
        factor = min(control_times) / side.control["host_us"] if all(control_times) else 1.0
        return Summary(*(value * factor for value in astuple(side.metrics["host_us"])))

    return [normalise(base) for base, _ in turns], [normalise(head) for _, head in turns]


def judge_ratios(ratios: Sequence[float], threshold: Threshold, cases: int) -> tuple[Shift, tuple[float, float]]:
    """Decide from repeated ratios of new time to old whether the code got slower by more than `threshold`.

    Return "regressed", "improved", "unchanged" or "undecided", and the confidence interval of the ratio. The test is
    Student's t on the log ratios, corrected for `cases`, the number of benchmark cases that the run compares.
    """
    logs = [math.log(ratio) for ratio in ratios]
    centre = statistics.fmean(logs)
    deviation = math.dist(logs, [centre] * len(logs)) / math.sqrt(len(logs) - 1)
    standard_error = max(deviation, _LEAST_SPREAD) / math.sqrt(len(logs))

    def interval(error_rate: float) -> tuple[float, float]:
        """Return the confidence interval of the ratio that leaves a chance of `error_rate` beyond each end."""
        half_width = min(_t_critical_value(len(logs) - 1, error_rate) * standard_error, 10.0)
        return round(math.exp(centre - half_width), 5), round(math.exp(centre + half_width), 5)

    # An alarm must hold up across every case and every look; a miss concerns its own case alone.
    strict = interval(_FALSE_ALARM_RATE / (cases * (MOST_TURNS - FEWEST_TURNS + 1)))
    plain = interval(_MISS_RATE)
    low, high = plain
    limit = 1 + threshold.relative
    if strict[0] > limit:
        return "regressed", strict
    if high < 1 / limit:
        return "improved", plain
    if high <= limit:
        return "unchanged", plain
    if len(ratios) >= MOST_TURNS and high - low <= threshold.relative * _NARROW_INTERVAL:
        if math.exp(centre) > limit:
            return "regressed", plain
        return "unchanged", plain
    return "undecided", plain


@functools.cache
def _t_critical_value(degrees_of_freedom: int, tail: float) -> float:
    """Return the value that Student's t distribution exceeds with the probability `tail`."""
    from scipy.special import stdtrit  # slow to import, and only a gate needs it

    return -float(stdtrit(degrees_of_freedom, tail))


def merge_turns(turns: Sequence[Measurement]) -> Measurement:
    """Merge many brief measurements of one revision into one, with the median of each metric and all the samples."""
    metrics = {name: _median_summary([turn.metrics[name] for turn in turns]) for name in turns[0].metrics}
    typical = min(turns, key=lambda turn: abs(turn.time.typical - metrics[turn.main_metric].typical))  # for its kernels
    return replace(typical, metrics=metrics, samples_us=[sample for turn in turns for sample in turn.samples_us])


def _median_summary(summaries: Sequence[Summary]) -> Summary:
    """Return a summary in which each figure is the median of that figure over the given summaries."""
    by_field = zip(*map(astuple, summaries), strict=True)
    return Summary(*(round(statistics.median(values), 3) for values in by_field))
