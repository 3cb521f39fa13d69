"""Defines the metrics, and how each is named, shown, gated and accepted. docs/speed.md gives the reasons."""

from dataclasses import dataclass
from typing import Literal

# A stored file may name a metric that this table lacks, so any string is one.
MetricName = str
# The verdict on one metric's change.
Shift = Literal["unchanged", "regressed", "improved", "undecided"]


@dataclass(frozen=True)
class Threshold:
    """The size of change that counts. A change must exceed both the relative and the absolute amount."""

    # A fraction of the smaller value.
    relative: float
    # In the metric's unit.
    absolute: float = 0.0

    def classify_change(self, before: float, after: float) -> Shift:
        """Classify a change of value as regressed (higher), improved (lower), or unchanged (within the threshold)."""
        low, high = sorted((before, after))
        if high <= low * (1 + self.relative) or high - low <= self.absolute:
            return "unchanged"
        return "regressed" if after > before else "improved"


@dataclass(frozen=True)
class Rule:
    """The thresholds of one metric, for each kind of comparison."""

    # In a gate, which times both sides in turns on one device.
    paired: Threshold
    # Against a stored baseline from the same card, and from another card of the same model.
    same_card: Threshold
    other_card: Threshold
    # The number of further fresh processes in which a shift must be seen again.
    confirmations: int = 1


@dataclass(frozen=True)
class Metric:
    """One quantity that is measured or counted for a perf case."""

    name: MetricName
    # The name that reports show.
    label: str
    unit: Literal["µs", "bytes", "count"]
    # None if the metric is only shown, and never gates.
    rule: Rule | None = None
    # Takes the place of `rule` where kernels are timed by the host's clock.
    rule_on_host: Rule | None = None
    # Work is counted by the interpreter, and compiled costs come from the compiler. Both are exact.
    source: Literal["measured", "work", "compiled"] = "measured"
    # The metric's key in the manifest's `up_to`, and also in `thresholds` if `has_threshold` is set.
    key: str = ""
    has_threshold: bool = False
    # Whether `up_to` gives a number of events, and not a fraction.
    is_accepted_by_count: bool = False
    # The smallest relative step that the history site shows. None leaves the metric off the site.
    least_step: float | None = None


def _uniform_rule(relative: float, absolute: float = 0.0, confirmations: int = 1) -> Rule:
    """Return a metric's regression thresholds, the same against the merge base as against any stored baseline.

    `relative` and `absolute` give the change that is tolerated. `confirmations` is the number of further fresh
    processes in which a larger change must be seen again.
    """
    threshold = Threshold(relative, absolute)
    return Rule(threshold, threshold, threshold, confirmations)


def _wall_time_rule(floor_us: float) -> Rule:
    """Return the rule for wall time, which ignores changes of up to `floor_us` microseconds."""
    stored = Threshold(2.0, floor_us)
    return Rule(Threshold(0.25, floor_us), stored, stored, confirmations=4)


def _work_metric(
    name: str, label: str, unit: Literal["bytes", "count"], relative: float, absolute: float = 0.0
) -> Metric:
    """Return the definition of a metric of a kernel's work, such as bytes moved, that Triton's interpreter counts.

    `relative` and `absolute` give the change that is tolerated. The count is exact, so a change is not measured again.
    """
    rule = _uniform_rule(relative, absolute, confirmations=0)
    return Metric(name, label, unit, rule, source="work", key="work", least_step=0.05)


def _compiled_metric(name: str, label: str, relative: float, absolute: float = 0.0) -> Metric:
    """Return the definition of a metric that is read from a kernel's compiled code, such as its register spills.

    `relative` and `absolute` give the change that is tolerated. The count is exact, so a change is not measured again.
    """
    rule = _uniform_rule(relative, absolute, confirmations=0)
    return Metric(name, label, "count", rule, source="compiled", key=name, is_accepted_by_count=True, least_step=0.05)


_DEVICE_TIME = Rule(paired=Threshold(0.03), same_card=Threshold(0.03), other_card=Threshold(0.10))
_HOST_TIME = Rule(
    paired=Threshold(0.12, 3), same_card=Threshold(2.0, 20), other_card=Threshold(2.0, 20), confirmations=4
)
_MEMORY = _uniform_rule(0.01, 64 << 10)
_ALL_METRICS = (
    Metric("device_us", "device time", "µs", _DEVICE_TIME, key="device_time", has_threshold=True, least_step=0.02),
    Metric(
        "wall_us",
        "wall time",
        "µs",
        rule=_wall_time_rule(floor_us=20),
        rule_on_host=_wall_time_rule(floor_us=200),
        key="wall_time",
        has_threshold=True,
        least_step=0.02,
    ),
    # Wall time's threshold and acceptances cover host time too.
    Metric("host_us", "host time", "µs", _HOST_TIME, key="wall_time"),
    Metric("peak_bytes", "peak memory", "bytes", _MEMORY, key="peak_memory", has_threshold=True, least_step=0.01),
    Metric("launches", "launches", "count"),
    Metric("syncs", "host syncs", "count", _uniform_rule(0.0, 0.5), key="host_syncs", is_accepted_by_count=True),
    _work_metric("bytes_loaded", "bytes loaded", "bytes", 0.25, 256),
    _work_metric("bytes_stored", "bytes stored", "bytes", 0.25, 256),
    _work_metric("dot_flops", "dot FLOPs", "count", 0.25),
    _work_metric("element_ops", "element operations", "count", 0.5, 256),
    _work_metric("atomics", "atomics", "count", 0.5, 16),
    _work_metric("bytes_copied", "bytes copied by torch", "bytes", 0.25, 256),
    _compiled_metric("spills", "spills", 0.25, 4),
    _compiled_metric("slow_dots", "kernels whose dots miss the tensor cores", 0),
    _compiled_metric("narrow_loads", "narrow loads in loops", 1.0, 8),
    _compiled_metric("unpipelined", "kernels that feed tensor cores without a pipeline", 0),
    _compiled_metric("slow_math", "kernels with exact division, exact roots or float64 in a loop", 0),
    # A gate works this metric out from several calls, so no measurement holds it.
    Metric(
        "recompiles",
        "constants that compile a kernel for each size",
        "count",
        _uniform_rule(0, 0.5, confirmations=0),
        key="recompiles",
        is_accepted_by_count=True,
    ),
)

METRICS = {row.name: row for row in _ALL_METRICS}
# The names of the metrics that the interpreter counts.
WORK_COUNTS = tuple(row.name for row in _ALL_METRICS if row.source == "work")
# The names of the metrics whose threshold a manifest can set, by their keys there.
THRESHOLD_NAMES = {row.key: row.name for row in _ALL_METRICS if row.has_threshold}


def metric(name: MetricName) -> Metric:
    """Return the definition of the metric with this name. An unknown one, from a later kernelgate, is a plain count."""
    return METRICS.get(name) or Metric(name, name, "count")
