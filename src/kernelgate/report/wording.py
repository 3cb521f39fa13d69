"""Numbers and verdicts as every report words them."""

import math
import re
from collections.abc import Mapping, Sequence

from ..records.case import Params
from ..records.measurement import SHARED_BYTES, GpuKernel, Measurement, Target
from ..records.metrics import MetricName, metric
from ..records.result import Comparison, Result

# Control characters and text-direction overrides, with which a name could redraw a terminal or disguise a line.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def label(name: MetricName) -> str:
    return metric(name).label


def amount(name: MetricName, value: float) -> str:
    if (unit := metric(name).unit) == "µs":
        return _scaled(value, 1000, ("µs", "ms", "s"))
    return _scaled(value, 1024, ("B", "KiB", "MiB", "GiB")) if unit == "bytes" else f"{value:,.10g}"


def change(ratio: float) -> str:
    if ratio == math.inf:
        return "from 0"
    return f"{ratio:.1f}×" if ratio >= 2 else f"{ratio - 1:+.1%}"


def describe(comparison: Comparison) -> str:
    before, after = (amount(comparison.metric, side.typical) for side in (comparison.before, comparison.after))
    details = [change(comparison.ratio)] if comparison.ratio < math.inf else []
    if comparison.interval:
        details.append("interval {} to {}".format(*map(change, comparison.interval)))
    details += [f"limit {change(1 + comparison.threshold)}"] if comparison.threshold else []
    note = f"; {comparison.note}" if comparison.note else ""
    brackets = f" ({', '.join(details)})" if details else ""
    return f"{label(comparison.metric)} {before} → {after}{brackets}{note}"


def describe_shifts(comparisons: Sequence[Comparison]) -> str:
    return "; ".join(describe(comparison) for comparison in comparisons if comparison.verdict != "unchanged")


def describe_versions(was: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Word each version that has changed."""
    return [f"{name} {was[name]} → {now[name]}" for name in was if now.get(name, was[name]) != was[name]]


def describe_params(params: Params) -> str:
    return ", ".join(f"{name}={value}" for name, value in params.items())


def describe_peers(result: Result) -> str:
    """Each peer's time as a multiple of the kernel's."""
    own = result.measurement.time.typical if result.measurement else 0
    return ", ".join(
        f"{name} {peer.measurement.time.typical / own:.2f}×" if peer.measurement and own else f"{name} skipped"
        for name, peer in result.peers.items()
    )


def throughput(measurement: Measurement) -> list[str]:
    """Word the rates that device time gives. No other time says anything about the kernel's rate."""
    microseconds = measurement.time.typical
    if measurement.main_metric != "device_us" or not microseconds:
        return []
    rates = [f"{measurement.flops / microseconds / 1e6:.3g} TFLOP/s"] if measurement.flops else []
    return rates + ([f"{measurement.bytes_moved / microseconds / 1e3:,.0f} GB/s"] if measurement.bytes_moved else [])


def excess_work(measurement: Measurement) -> list[str]:
    """The counts, as multiples of the least that the operator's `work` function gives."""
    counts = {name: summary.typical for name, summary in measurement.metrics.items()}
    if "bytes_loaded" not in counts:
        return []
    pairs = {
        "bytes": (counts["bytes_loaded"] + counts["bytes_stored"], measurement.bytes_moved),
        "FLOPs": (counts["dot_flops"] + counts["element_ops"], measurement.flops),
    }
    return [f"{counted / least:.2f}× {name}" for name, (counted, least) in pairs.items() if least]


def compiled_cost(kernel: GpuKernel, target: Target) -> str:
    shared = f"{amount('peak_bytes', kernel.shared_bytes or 0)} of {amount('peak_bytes', SHARED_BYTES[target])} shared"
    parts = [f"{kernel.registers} registers", f"{kernel.spills} spills", shared]
    parts += [] if kernel.tensor_cores is None else [f"{'' if kernel.tensor_cores else 'no '}tensor cores"]
    return ", ".join([*parts, f"{'' if kernel.wide_loads else 'no '}wide loads"])


def _scaled(value: float, step: int, units: tuple[str, ...]) -> str:
    power = 0
    while value >= 999.5 and power < len(units) - 1:
        value, power = value / step, power + 1
    return f"{value:.3g} {units[power]}" if value < 999.5 else f"{value:.0f} {units[power]}"
