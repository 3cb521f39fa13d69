"""One measurement against its stored baseline."""

from collections.abc import Mapping

from ..records.baseline import Entry
from ..records.measurement import Measurement
from ..records.metrics import MetricName
from ..records.result import Comparison
from ..records.run import Environment
from .counts import allowing_for
from .metrics import rules_for


def against_baseline(
    entry: Entry, measured: Measurement, environment: Environment, thresholds: Mapping[MetricName, float]
) -> list[Comparison]:
    stored, comparisons = entry.measurement, []
    for name, rule in rules_for(environment, thresholds).items():
        usual = rule.same_card if entry.source.card == environment.card else rule.other_card
        if not (threshold := allowing_for(name, usual, stored, measured)):
            continue
        before, after = stored.metrics[name], measured.metrics[name]
        verdict, note = threshold.shift(before.typical, after.typical), ""
        if verdict == "regressed" and stored.control.get(name) and name in measured.control:
            machine = measured.control[name] / stored.control[name]
            explained = threshold.shift(before.typical * machine, after.typical) != "regressed"
            if explained and machine > 1 + threshold.relative / 2:
                verdict, note = "undecided", f"a fixed control kernel is {machine - 1:.0%} slower too"
        comparisons.append(Comparison(name, before, after, verdict, threshold.relative, note=note))
    return comparisons
