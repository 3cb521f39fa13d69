"""Works out the thresholds that apply to one case."""

from collections.abc import Mapping
from dataclasses import replace

from ..records.metrics import METRICS, MetricName, Rule
from ..records.run import Environment


def default_threshold(name: MetricName) -> float:
    """Return the relative threshold that a gate applies to a metric unless the manifest sets another."""
    rule = METRICS[name].rule
    assert rule is not None
    return rule.paired.relative


def rules_for(environment: Environment, custom: Mapping[MetricName, float] | None = None) -> dict[MetricName, Rule]:
    """Return the regression thresholds by metric name, for each metric that can fail a performance check.

    The defaults depend on whether `environment` can measure GPU time. `custom` maps metrics to the relative thresholds
    that the user's configuration sets instead.
    """
    rules = {}
    for name, metric in METRICS.items():
        if metric.rule is None:
            continue
        if metric.rule_on_host and not environment.has_device_time:
            rules[name] = metric.rule_on_host
        else:
            rules[name] = metric.rule
    custom = dict(custom or {})
    if "wall_us" in custom:
        custom["host_us"] = custom["wall_us"]
    for name, relative in custom.items():
        rules[name] = _customise_rule(rules[name], relative)
    return rules


def _customise_rule(rule: Rule, relative: float) -> Rule:
    """Return a copy of a metric's regression thresholds with the user's `relative` threshold, such as 0.05, applied.

    It replaces the threshold for timing two revisions side by side. A threshold for comparing with stored baselines
    follows if it was equal to that one. Otherwise it can only rise.
    """
    thresholds = []
    for threshold in (rule.paired, rule.same_card, rule.other_card):
        if threshold == rule.paired:
            thresholds.append(replace(threshold, relative=relative))
        else:
            thresholds.append(replace(threshold, relative=max(relative, threshold.relative)))
    paired, same_card, other_card = thresholds
    return Rule(paired, same_card, other_card, rule.confirmations)
