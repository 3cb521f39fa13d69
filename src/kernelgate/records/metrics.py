"""The table of metrics. Each row says how one is named, shown, gated and accepted. docs/speed.md gives the reasons."""

from dataclasses import dataclass
from typing import Literal

# A stored file may name a metric that this table lacks, so any string is one.
MetricName = str
Shift = Literal["unchanged", "regressed", "improved", "undecided"]


@dataclass(frozen=True)
class Threshold:
    """A change counts when it is over both."""

    relative: float
    absolute: float = 0.0

    def shift(self, before: float, after: float) -> Shift:
        low, high = sorted((before, after))
        if high <= low * (1 + self.relative) or high - low <= self.absolute:
            return "unchanged"
        return "regressed" if after > before else "improved"


@dataclass(frozen=True)
class Rule:
    """When a change counts: in a gate, and against a baseline from the same card or from another of its model."""

    paired: Threshold
    same_card: Threshold
    other_card: Threshold
    # In how many more fresh processes a shift must be seen again.
    confirmations: int = 1


@dataclass(frozen=True)
class Metric:
    name: MetricName
    label: str
    unit: Literal["µs", "bytes", "count"]
    # None: it is shown, and never gates.
    rule: Rule | None = None
    # Takes the place of `rule` where kernels are timed by the host's clock.
    rule_on_host: Rule | None = None
    # Work is counted by the interpreter, and compiled costs come from the compiler. Both are exact.
    source: Literal["measured", "work", "compiled"] = "measured"
    # Its key in the manifest's `up_to`, and in `thresholds` if it has one there.
    key: str = ""
    has_threshold: bool = False
    # Whether `up_to` gives a number of events, and not a fraction.
    is_accepted_by_count: bool = False
    # The smallest step that the history site shows. None leaves it off the site.
    least_step: float | None = None


def _everywhere(relative: float, absolute: float = 0.0, confirmations: int = 1) -> Rule:
    threshold = Threshold(relative, absolute)
    return Rule(threshold, threshold, threshold, confirmations)


def _wall_time(floor_us: float) -> Rule:
    stored = Threshold(2.0, floor_us)
    return Rule(Threshold(0.25, floor_us), stored, stored, confirmations=4)


def _work(name: str, label: str, unit: Literal["bytes", "count"], relative: float, absolute: float = 0.0) -> Metric:
    return Metric(name, label, unit, _everywhere(relative, absolute, 0), source="work", key="work", least_step=0.05)


def _compiled(name: str, label: str, relative: float, absolute: float = 0.0) -> Metric:
    rule = _everywhere(relative, absolute, 0)
    return Metric(name, label, "count", rule, source="compiled", key=name, is_accepted_by_count=True, least_step=0.05)


_DEVICE_TIME = Rule(Threshold(0.03), Threshold(0.03), Threshold(0.10))
_HOST_TIME = Rule(Threshold(0.12, 3), Threshold(2.0, 20), Threshold(2.0, 20), confirmations=4)
_MEMORY = _everywhere(0.01, 64 << 10)
_ROWS = (
    Metric("device_us", "device time", "µs", _DEVICE_TIME, key="device_time", has_threshold=True, least_step=0.02),
    Metric(
        "wall_us",
        "wall time",
        "µs",
        _wall_time(20),
        _wall_time(200),
        key="wall_time",
        has_threshold=True,
        least_step=0.02,
    ),
    # Wall time's threshold and acceptances cover it too.
    Metric("host_us", "host time", "µs", _HOST_TIME, key="wall_time"),
    Metric("peak_bytes", "peak memory", "bytes", _MEMORY, key="peak_memory", has_threshold=True, least_step=0.01),
    Metric("launches", "launches", "count"),
    Metric("syncs", "host syncs", "count", _everywhere(0.0, 0.5), key="host_syncs", is_accepted_by_count=True),
    _work("bytes_loaded", "bytes loaded", "bytes", 0.25, 256),
    _work("bytes_stored", "bytes stored", "bytes", 0.25, 256),
    _work("dot_flops", "dot FLOPs", "count", 0.25),
    _work("element_ops", "element operations", "count", 0.5, 256),
    _work("atomics", "atomics", "count", 0.5, 16),
    _work("bytes_copied", "bytes copied by torch", "bytes", 0.25, 256),
    _compiled("spills", "spills", 0.25, 4),
    _compiled("slow_dots", "kernels whose dots miss the tensor cores", 0),
    _compiled("narrow_loads", "narrow loads in loops", 1.0, 8),
    _compiled("unpipelined", "kernels that feed tensor cores without a pipeline", 0),
    _compiled("slow_math", "kernels with exact division, exact roots or float64 in a loop", 0),
    # A gate works it out from several calls, so no measurement holds it.
    Metric(
        "recompiles",
        "constants that compile a kernel for each size",
        "count",
        _everywhere(0, 0.5, 0),
        key="recompiles",
        is_accepted_by_count=True,
    ),
)

METRICS = {row.name: row for row in _ROWS}
WORK_COUNTS = tuple(row.name for row in _ROWS if row.source == "work")
# The metrics whose threshold a manifest can set, by their keys there.
THRESHOLD_NAMES = {row.key: row.name for row in _ROWS if row.has_threshold}


def metric(name: MetricName) -> Metric:
    """The row of that name. One from a later kernelgate is shown as a plain number."""
    return METRICS.get(name) or Metric(name, name, "count")
