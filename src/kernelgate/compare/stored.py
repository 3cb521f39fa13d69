"""Compares one measurement with its stored baseline."""

from collections.abc import Mapping

from ..records.baseline import Entry
from ..records.measurement import Measurement
from ..records.metrics import MetricName
from ..records.result import Comparison
from ..records.run import Environment
from .counts import adjust_threshold
from .metrics import rules_for


def compare_to_stored(
    entry: Entry, measured: Measurement, environment: Environment, thresholds: Mapping[MetricName, float]
) -> list[Comparison]:
    """Compare a measurement with its stored baseline `entry`, and return a comparison with a verdict for each metric.

    Only metrics with a regression threshold are compared, and `thresholds` holds the user's own. A regression becomes
    undecided if a fixed control kernel has slowed down enough to explain it, since the machine is then the likely
    cause.
    """
    stored = entry.measurement
    comparisons = []
    for name, rule in rules_for(environment, thresholds).items():
        usual = rule.same_card if entry.source.card == environment.card else rule.other_card
        threshold = adjust_threshold(name, usual, stored, measured)
        if threshold is None:
            continue
        before, after = stored.metrics[name], measured.metrics[name]
        verdict, note = threshold.classify_change(before.typical, after.typical), ""
        if verdict == "regressed" and stored.control.get(name) and name in measured.control:
            control_ratio = measured.control[name] / stored.control[name]
            is_explained = threshold.classify_change(before.typical * control_ratio, after.typical) != "regressed"
            if is_explained and control_ratio > 1 + threshold.relative / 2:
                verdict, note = "undecided", f"a fixed control kernel is {control_ratio - 1:.0%} slower too"
        comparisons.append(Comparison(name, before, after, verdict, threshold.relative, note=note))
    return comparisons
