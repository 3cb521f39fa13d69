"""The thresholds that apply to one case."""

from collections.abc import Mapping
from dataclasses import replace

from ..records.metrics import METRICS, MetricName, Rule
from ..records.run import Environment


def default_threshold(name: MetricName) -> float:
    rule = METRICS[name].rule
    assert rule is not None
    return rule.paired.relative


def rules_for(environment: Environment, custom: Mapping[MetricName, float] | None = None) -> dict[MetricName, Rule]:
    """The rule of each metric that gates. A `custom` threshold replaces the paired one, and any lower one."""
    rules = {
        name: row.rule if environment.has_device_time else row.rule_on_host or row.rule
        for name, row in METRICS.items()
        if row.rule
    }
    custom = dict(custom or {})
    custom |= {"host_us": custom["wall_us"]} if "wall_us" in custom else {}
    for name, relative in custom.items():
        usual = rules[name]
        paired, same_card, other_card = (
            replace(each, relative=relative if each == usual.paired else max(relative, each.relative))
            for each in (usual.paired, usual.same_card, usual.other_card)
        )
        rules[name] = Rule(paired, same_card, other_card, usual.confirmations)
    return rules
