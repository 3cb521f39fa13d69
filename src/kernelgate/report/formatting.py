"""Format numbers, comparisons and measurements as text, in the same way for every report."""

import math
import re
from collections.abc import Mapping, Sequence

from ..records.case import OWN_TESTS, Params
from ..records.measurement import GpuKernel, Measurement
from ..records.metrics import MetricName, metric
from ..records.result import Comparison, Result
from ..records.targets import CARDS, Target

# Control characters and text-direction overrides, with which a name could redraw a terminal or disguise a line.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# The smallest value that rounds to four digits.
_ROUNDS_TO_A_THOUSAND = 999.5


def escape_unprintable(text: str) -> str:
    """Replace control characters and text-direction overrides by backslash escapes. Tabs and newlines stay."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def format_count(count: int, noun: str) -> str:
    """Return a count with its noun in the singular or plural, such as "1 case" or "1,200 cases"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def metric_label(name: MetricName) -> str:
    """Return the name under which reports show a metric, such as "device time"."""
    return metric(name).label


def format_value(name: MetricName, value: float) -> str:
    """Format a value of the named metric with a fitting unit, such as "1.25 ms". A count has no unit."""
    unit = metric(name).unit
    if unit == "µs":
        return _format_with_unit(value, 1000, ("µs", "ms", "s"))
    if unit == "bytes":
        return format_bytes(value)
    return f"{value:,.10g}"


def format_bytes(count: float) -> str:
    """Format a number of bytes with a binary unit, such as "3 MiB"."""
    return _format_with_unit(count, 1024, ("B", "KiB", "MiB", "GiB"))


def _format_with_unit(value: float, factor: int, units: tuple[str, ...]) -> str:
    """Format a value to three digits, in the first unit that keeps it below 1,000. The units are `factor` apart."""
    power = 0
    while value >= _ROUNDS_TO_A_THOUSAND and power < len(units) - 1:
        value /= factor
        power += 1
    digits = f"{value:.3g}" if value < _ROUNDS_TO_A_THOUSAND else f"{value:.0f}"
    return f"{digits} {units[power]}"


def format_change(ratio: float) -> str:
    """Format the ratio of a new value to an old one: as "+5.0%", or from a doubling on, as "2.5×"."""
    if ratio == math.inf:
        return "from 0"
    return f"{ratio:.1f}×" if ratio >= 2 else f"{ratio - 1:+.1%}"


def describe_comparison(comparison: Comparison) -> str:
    """Describe one metric's values before and after, with the change, its confidence interval and its limit."""
    before = format_value(comparison.metric, comparison.before.typical)
    after = format_value(comparison.metric, comparison.after.typical)
    details = []
    if comparison.ratio < math.inf:
        details.append(format_change(comparison.ratio))
    if comparison.interval:
        low, high = comparison.interval
        details.append(f"interval {format_change(low)} to {format_change(high)}")
    if comparison.threshold:
        details.append(f"limit {format_change(1 + comparison.threshold)}")

    text = f"{metric_label(comparison.metric)} {before} → {after}"
    if details:
        text += f" ({', '.join(details)})"
    if comparison.note:
        text += f"; {comparison.note}"
    return text


def describe_changed_metrics(comparisons: Sequence[Comparison]) -> str:
    """Describe, in one line, every comparison whose verdict is not "unchanged"."""
    return "; ".join(describe_comparison(comparison) for comparison in comparisons if comparison.verdict != "unchanged")


def describe_version_changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """Return a line such as "triton 3.6 → 3.7" for each package that has different versions before and after."""
    return [f"{name} {old} → {after[name]}" for name, old in before.items() if name in after and after[name] != old]


def describe_params(params: Params) -> str:
    """Format a case's parameters as "rows=2, x=[8×64], dtype=float32"."""
    return ", ".join(f"{name}={_format_parameter(value)}" for name, value in params.items())


def _format_parameter(value: object) -> str:
    """Format a list of integers as a shape, such as "[8×64]", and any other value as `str` does."""
    if isinstance(value, list) and all(type(size) is int for size in value):
        return f"[{'×'.join(map(str, value))}]"
    return str(value)


def name_case(result: Result) -> str:
    """Return a case's name for a reader, such as "softmax(rows=2, dtype=float32) forward", or a test file's path."""
    if result.op == OWN_TESTS:
        return result.id.removeprefix(f"{OWN_TESTS}/")
    name = result.op
    if list(result.params) == ["test"]:  # a case that is pinned to a test has no other parameter
        name += f" in {result.params['test']}"
    elif result.params:
        name += f"({describe_params(result.params)})"
    return f"{name} {result.mode}" if result.mode else name


def explain_unchanged(comparison: Comparison) -> str:
    """Return why a metric counts as unchanged although it moved by more than its threshold, or else ""."""
    low, high = sorted((comparison.before.typical, comparison.after.typical))
    if comparison.verdict != "unchanged" or high <= low * (1 + comparison.threshold):
        return ""
    if comparison.interval:
        return f"its interval is {format_change(comparison.interval[0])} to {format_change(comparison.interval[1])}"
    row = metric(comparison.metric)
    floors = [rule.paired.absolute for rule in (row.rule, row.rule_on_host) if rule]
    for floor in floors:
        if high - low <= floor:
            return f"changes of up to {format_value(row.name, floor)} do not count"
    if comparison.metric == "wall_us" and comparison.ratio < 1:
        return "a gain counts only in device time or host time"
    return "not every round showed it"


def describe_change(comparison: Comparison) -> str:
    """Format a comparison's change, such as "+53.0%", with the reason if so large a change counts as none."""
    why = explain_unchanged(comparison)
    return f"{format_change(comparison.ratio)} ({why})" if why else format_change(comparison.ratio)


def is_interpreted(measurement: Measurement) -> bool:
    """Return whether Triton's interpreter ran a measurement's kernels, so that its times say nothing about them."""
    return measurement.seed is not None and bool(measurement.kernels)


def describe_peers(result: Result) -> str:
    """Say how a kernel's time compares with other implementations', such as "1.20× faster than torch, liger skipped".

    There is no ratio where either ran in Triton's interpreter.
    """
    own = result.measurement
    if not own or is_interpreted(own):
        return ""
    parts = []
    for name, peer in result.peers.items():
        if not peer.measurement:
            parts.append(f"{name} skipped")
        elif name in result.speedups:  # `verify` goes by wall time
            parts.append(_describe_ratio(result.speedups[name], name))
        elif own.main_metric in peer.measurement.metrics and not is_interpreted(peer.measurement):
            ours, theirs = own.time.typical, peer.measurement.metrics[own.main_metric].typical
            if ours and theirs:
                parts.append(_describe_ratio(theirs / ours, name))
    return ", ".join(parts)


def _describe_ratio(speedup: float, peer: str) -> str:
    """Say how many times faster or slower than a peer a kernel is, given the peer's time over its own."""
    if speedup >= 1:
        return f"{speedup:.2f}× faster than {peer}"
    return f"{1 / speedup:.2f}× slower than {peer}"


def describe_throughput(measurement: Measurement) -> list[str]:
    """Format a measurement's TFLOP/s and GB/s, as far as its work is known.

    Without device time there are none, since no other time says anything about the kernel's rate.
    """
    microseconds = measurement.time.typical
    if measurement.main_metric != "device_us" or not microseconds:
        return []
    rates = []
    if measurement.flops:
        rates.append(f"{measurement.flops / microseconds / 1e6:.3g} TFLOP/s")
    if measurement.bytes_moved:
        rates.append(f"{measurement.bytes_moved / microseconds / 1e3:,.0f} GB/s")
    return rates


def describe_excess_work(measurement: Measurement) -> list[str]:
    """Return texts such as "1.50× bytes" that compare a kernel's counted traffic and FLOPs with the least it needs.

    The minimum comes from the `work` function that the user gave for the operator. Without one, the list is empty.
    """
    counts = {name: summary.typical for name, summary in measurement.metrics.items()}
    if "bytes_loaded" not in counts:
        return []
    actual_and_minimum = {
        "bytes": (counts["bytes_loaded"] + counts["bytes_stored"], measurement.bytes_moved),
        "FLOPs": (counts["dot_flops"] + counts["element_ops"], measurement.flops),
    }
    return [f"{actual / minimum:.2f}× {name}" for name, (actual, minimum) in actual_and_minimum.items() if minimum]


def describe_compiled_cost(kernel: GpuKernel, target: Target) -> str:
    """Describe a compiled kernel's registers, spills, shared memory, and use of tensor cores and wide loads."""
    parts = [
        f"{kernel.registers} registers",
        f"{kernel.spills} spills",
        f"{format_bytes(kernel.shared_bytes or 0)} of {format_bytes(CARDS[target].shared_bytes)} shared",
    ]
    if kernel.tensor_cores is not None:
        parts.append("tensor cores" if kernel.tensor_cores else "no tensor cores")
    parts.append("wide loads" if kernel.wide_loads else "no wide loads")
    return ", ".join(parts)
