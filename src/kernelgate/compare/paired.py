"""Two revisions measured in turns on one device. The unit is the turn: samples within one are not independent."""

import functools
import math
import statistics
from collections.abc import Mapping, Sequence

from msgspec.structs import astuple, replace

from ..records.measurement import Measurement, Summary
from ..records.metrics import MetricName, Shift, Threshold
from ..records.result import Comparison
from ..records.run import Environment
from .counts import allowing_for
from .metrics import rules_for

FEWEST_TURNS, MOST_TURNS = 3, 20
# The chance of calling any case of a run regressed when each sits exactly on its threshold.
_FALSE_ALARM_RATE = 0.05
# The chance, at one look, of clearing a case that sits exactly on its threshold.
_MISS_RATE = 0.01
# A few turns can agree by luck, or to the clock's last digit. No turn is taken to be steadier than this.
_LEAST_SPREAD = 0.001
# After the last turn, an interval this small a share of the threshold is decided by its estimate.
_NARROW = 1 / 3

Turn = tuple[Measurement, Measurement]


def in_turns(
    turns: Sequence[Turn],
    environment: Environment,
    cases: int,
    thresholds: Mapping[MetricName, float],
) -> list[Comparison]:
    """Compare each metric. `turns` holds (base, head) pairs, and `cases` is how many the run compares."""
    comparisons = []
    for name, rule in rules_for(environment, thresholds).items():
        threshold = allowing_for(name, rule.paired, *turns[0])
        if not threshold or not all(name in side.metrics for turn in turns for side in turn):
            continue
        base, head = ([turn[side].metrics[name] for turn in turns] for side in (0, 1))
        before, after = (_pooled(it) for it in (_at_one_pace(turns) if name == "host_us" else (base, head)))
        verdict, interval = threshold.shift(before.typical, after.typical), None
        # Wall time differs more between processes than between turns, so fresh processes confirm it instead.
        if name == "device_us" and all(side.typical > 0 for side in base + head):
            ratios = [new.typical / old.typical for old, new in zip(base, head, strict=True)]
            verdict, interval = judge_ratios(ratios, threshold, cases)
        # Device time and host time are steadier, and show any real gain without four more rounds to confirm it.
        if name == "wall_us" and verdict == "improved" and "host_us" in turns[0][1].metrics:
            verdict = "unchanged"
        note = f"still in doubt after {len(turns)} turns" if verdict == "undecided" else ""
        comparisons.append(Comparison(name, before, after, verdict, threshold.relative, interval, note))
    return comparisons


def _at_one_pace(turns: Sequence[Turn]) -> list[list[Summary]]:
    """Give each side's host times as if its core had kept the best pace seen, which a fixed call between them shows."""
    paces = [side.control.get("host_us", 0.0) for turn in turns for side in turn]

    def scaled(side: Measurement) -> Summary:
        factor = min(paces) / side.control["host_us"] if all(paces) else 1.0
        return Summary(*(value * factor for value in astuple(side.metrics["host_us"])))

    return [[scaled(turn[side]) for turn in turns] for side in (0, 1)]


def judge_ratios(ratios: Sequence[float], threshold: Threshold, cases: int) -> tuple[Shift, tuple[float, float]]:
    """Give a verdict from Student's t on the log ratios, and the interval that it rests on."""
    logs = [math.log(ratio) for ratio in ratios]
    centre = statistics.fmean(logs)
    error = max(math.dist(logs, [centre] * len(logs)) / math.sqrt(len(logs) - 1), _LEAST_SPREAD) / math.sqrt(len(logs))

    def interval(rate: float) -> tuple[float, float]:
        reach = min(_students_t(len(logs) - 1, rate) * error, 10.0)
        return round(math.exp(centre - reach), 5), round(math.exp(centre + reach), 5)

    # An alarm must hold up across every case and every look; a miss concerns its own case alone.
    strict = interval(_FALSE_ALARM_RATE / (cases * (MOST_TURNS - FEWEST_TURNS + 1)))
    plain = interval(_MISS_RATE)
    limit = 1 + threshold.relative
    if strict[0] > limit:
        return "regressed", strict
    if plain[1] < 1 / limit:
        return "improved", plain
    if plain[1] <= limit:
        return "unchanged", plain
    if len(ratios) >= MOST_TURNS and plain[1] - plain[0] <= threshold.relative * _NARROW:
        return "regressed" if math.exp(centre) > limit else "unchanged", plain
    return "undecided", plain


@functools.cache
def _students_t(freedom: int, rate: float) -> float:
    from scipy.special import stdtrit  # slow to import, and only a gate needs it

    return -float(stdtrit(freedom, rate))


def merged(turns: Sequence[Measurement]) -> Measurement:
    """Merge one side's turns into one measurement."""
    metrics = {name: _pooled([turn.metrics[name] for turn in turns]) for name in turns[0].metrics}
    typical = min(turns, key=lambda turn: abs(turn.time.typical - metrics[turn.main_metric].typical))  # for its kernels
    return replace(typical, metrics=metrics, samples_us=[sample for turn in turns for sample in turn.samples_us])


def _pooled(summaries: Sequence[Summary]) -> Summary:
    fields = Summary.__struct_fields__
    return Summary(*(round(statistics.median(getattr(each, field) for each in summaries), 3) for field in fields))
