"""What differs between two measurements of a case, in words."""

import re
from collections.abc import Iterator, Mapping, Sequence

from ..compare.metrics import default_threshold
from ..records.measurement import GpuKernel, Measurement
from ..records.metrics import MetricName
from ..records.result import Comparison
from .wording import amount, describe_versions

_ON_THE_HOST = "the device takes no longer, so the time is lost on the host, in the code around the kernels"
_MOST_KERNELS = 4
# A kernel that only took another time is named if that is this share of the whole call.
_NOTICEABLE = 0.01
_FIELDS = {
    "launches": "launches",
    "grid": "grid",
    "registers": "registers",
    "spills": "spills",
    "shared_bytes": "shared memory",
    "tensor_cores": "tensor cores",
    "wide_loads": "wide loads",
    "narrow_loads": "narrow loads in loops",
    "pipelined": "pipelined",
    "slow_math": "slow math in loops",
    "code": "code",
}


def causes(
    before: Measurement,
    after: Measurement,
    versions: tuple[Mapping[str, str], Mapping[str, str]],
    comparisons: Sequence[Comparison] = (),
) -> list[str]:
    """List what differs. The kernel whose time moved most comes first, unless the call's time hardly moved."""
    worse = {it.metric for it in comparisons if it.verdict == "regressed"}
    # Imported figures come without kernels.
    has_kernels = before.kernels or not before.metrics.get("launches", before.time).typical
    kernels = _kernels(before, after, blames=bool(worse)) if has_kernels else []
    if before.target != after.target:
        kernels.append(f"it is compiled for {before.target or 'no target'} → {after.target or 'no target'}")
    old, new = ({name.partition(":")[0]: config for name, config in each.tuned.items()} for each in (before, after))
    lines = [
        f"{name}: autotuning chose {old[name]} → {new[name]}" for name in old if new.get(name, old[name]) != old[name]
    ]
    if "syncs" in before.metrics and "syncs" in after.metrics and before.metrics["syncs"] != after.metrics["syncs"]:
        lines.append(f"host syncs {before.metrics['syncs'].typical:g} → {after.metrics['syncs'].typical:g}")
    if grown := _growth(before, after, "peak_bytes"):
        lines.append(f"it holds {amount('peak_bytes', grown)} more at its peak")
    times = sorted((before.time.typical, after.time.typical))
    lines = kernels + lines if times[1] > times[0] * (1 + default_threshold("device_us")) else lines + kernels
    if worse and worse <= {"wall_us", "host_us"} and "device_us" in after.metrics:
        lines.insert(0, _ON_THE_HOST)
    lines += describe_versions(*versions)
    if not lines and before.kernels:
        return ["it launches the same kernels in the same way, so look at the code around them"]
    return lines


def gist(lines: Sequence[str]) -> str:
    """Name what these causes have in common with those of other sizes, such as the constants that changed."""
    if _ON_THE_HOST in lines:
        return "more time on the host"
    changed = {name for line in lines for name in re.findall(r"[:,] ([A-Za-z_]\w*) \S+ → ", line)} - {*_FIELDS.values()}
    if changed:
        return f"another {' and '.join(sorted(changed))}"
    new = [found[1] for line in lines if (found := re.match(r"(.*): new \(launched", line))]
    return f"a launch of {new[0]}" if new else "other code" if any(" code " in line for line in lines) else ""


def _growth(before: Measurement, after: Measurement, metric: MetricName) -> float:
    if metric not in before.metrics or metric not in after.metrics:
        return 0
    return max(after.metrics[metric].typical - before.metrics[metric].typical, 0)


def _kernels(before: Measurement, after: Measurement, blames: bool) -> list[str]:
    """Describe each kernel that differs. Where one is sought to blame, a kernel that got faster is none."""
    old, new = ({kernel.name: kernel for kernel in each.kernels} for each in (before, after))

    def moved(name: str) -> float:
        times = [side[name].device_us or 0 if name in side else 0 for side in (old, new)]
        return times[1] - times[0] if blames else abs(times[1] - times[0])

    lines = []
    for name in sorted(new | old, key=moved, reverse=True):
        if name not in old or name not in new:
            kernel = new.get(name) or old[name]
            took = f", {amount('device_us', kernel.device_us)}" if kernel.device_us else ""
            lines.append(f"{name}: {'new' if name in new else 'gone'} (launched {kernel.launches}×{took})")
            continue
        if moved(name) < -_NOTICEABLE * before.time.typical:
            continue
        differences = list(_differences(old[name], new[name]))
        if moved(name) > _NOTICEABLE * before.time.typical:
            differences.insert(0, " → ".join(amount("device_us", side[name].device_us or 0) for side in (old, new)))
        lines += [f"{name}: {', '.join(differences)}{_unchanged_shape(old[name], new[name])}"] if differences else []
    return lines[:_MOST_KERNELS] + [f"and {len(lines) - _MOST_KERNELS} more kernels"] * (len(lines) > _MOST_KERNELS)


def _unchanged_shape(old: GpuKernel, new: GpuKernel) -> str:
    """Describe the launch of a kernel that is not Triton's, since it has no code hash or constants to go by."""
    if new.code or not new.grid:
        return ""
    fields = [
        field
        for field in ("grid", "registers", "shared_bytes")
        if not old.grid or getattr(old, field) == getattr(new, field)
    ]
    shape = ", ".join(f"{_FIELDS[field]} {getattr(new, field)}" for field in fields)
    return f" (with {shape})" if shape else ""


def _differences(old: GpuKernel, new: GpuKernel) -> Iterator[str]:
    if not old.grid and not old.code:  # only its launches were recorded
        new = GpuKernel(new.name, new.launches)
    for key in old.constants | new.constants:
        if old.constants.get(key) != new.constants.get(key):
            yield f"{key} {old.constants.get(key, 'unset')} → {new.constants.get(key, 'unset')}"
    for field, label in _FIELDS.items():
        is_recorded = old.narrow_loads is not None or field not in ("narrow_loads", "pipelined", "slow_math")
        if is_recorded and getattr(old, field) != getattr(new, field):
            yield f"{label} {getattr(old, field)} → {getattr(new, field)}"
