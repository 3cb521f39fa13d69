"""Explain a change in speed by describing what differs between two measurements of a case."""

from collections.abc import Iterator, Mapping, Sequence

from ..compare.metrics import default_threshold
from ..records.differences import Difference, DifferenceKind
from ..records.measurement import MAX_CONSTANT_LENGTH, MAX_KERNEL_NAME_LENGTH, GpuKernel, Measurement
from ..records.result import Comparison
from ..shortening import join_some, shorten
from .formatting import describe_version_changes, format_bytes, format_value

_LOST_ON_THE_HOST = "the device takes no longer, so the time is lost on the host, in the code around the kernels"
_SAME_LAUNCHES = "it launches the same kernels in the same way, so look at the code around them"
_MAX_KERNELS_SHOWN = 4
_MAX_CONSTANTS_SHOWN = 3
# A change in one kernel's time is mentioned if it is more than this fraction of the whole call's time.
_NOTICEABLE_FRACTION = 0.01
_KERNEL_FIELD_LABELS = {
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
# These describe a kernel's loops, and are recorded together or not at all.
_LOOP_FIELDS = ("narrow_loads", "pipelined", "slow_math")


def describe_differences(
    before: Measurement,
    after: Measurement,
    versions: tuple[Mapping[str, str], Mapping[str, str]],
    comparisons: Sequence[Comparison] = (),
) -> list[Difference]:
    """Return each difference between two measurements, such as in kernels, autotuning, memory or versions.

    The kernel whose time moved most comes first, unless the call's time hardly moved. `versions` has the packages'
    versions before and after.
    """
    regressed = {comparison.metric for comparison in comparisons if comparison.verdict == "regressed"}
    in_kernels = []
    if _has_kernel_records(before):
        in_kernels += _describe_changed_kernels(before, after, skip_faster=bool(regressed))
    if before.target != after.target:
        text = f"it is compiled for {before.target or 'no target'} → {after.target or 'no target'}"
        in_kernels.append(Difference(DifferenceKind.TARGET, text))
    others = [*_describe_autotuning_changes(before, after), *_describe_syncs_and_memory(before, after)]

    differences = []
    if regressed and regressed <= {"wall_us", "host_us"} and "device_us" in after.metrics:
        differences.append(Difference(DifferenceKind.HOST_TIME, _LOST_ON_THE_HOST))
    shorter, longer = sorted((before.time.typical, after.time.typical))
    if longer > shorter * (1 + default_threshold("device_us")):
        differences += in_kernels + others
    else:
        differences += others + in_kernels
    differences += [Difference(DifferenceKind.VERSION, text) for text in describe_version_changes(*versions)]
    if not differences and before.kernels:
        return [Difference(DifferenceKind.OTHER, _SAME_LAUNCHES)]
    return differences


def summarise_differences(differences: Sequence[Difference]) -> str:
    """Reduce a case's differences to a phrase without figures, such as "another num_warps", or to "".

    Cases of different sizes that slowed down for one reason get the same phrase.
    """
    first_by_kind = {difference.kind: difference for difference in reversed(differences)}
    if DifferenceKind.RECOMPILES in first_by_kind:
        return f"{first_by_kind[DifferenceKind.RECOMPILES].kernel} is compiled again for each size"
    if DifferenceKind.HOST_TIME in first_by_kind:
        return "more time on the host"
    constants = sorted({name for difference in differences for name in difference.constants})
    if constants:
        return f"another {join_some(constants, _MAX_CONSTANTS_SHOWN)}"
    if DifferenceKind.KERNEL_ADDED in first_by_kind:
        return f"a launch of {_format_kernel_name(first_by_kind[DifferenceKind.KERNEL_ADDED].kernel)}"
    if any("code" in difference.fields for difference in differences):
        return "other code"
    return ""


def _has_kernel_records(measurement: Measurement) -> bool:
    """Return whether a measurement lists the kernels that it launched, if any. An imported measurement does not."""
    launched_nothing = not measurement.metrics.get("launches", measurement.time).typical
    return bool(measurement.kernels) or launched_nothing


def _describe_autotuning_changes(before: Measurement, after: Measurement) -> Iterator[Difference]:
    """Yield a difference for each kernel whose autotuner chose a different config."""
    old_configs, new_configs = _tuned_configs_by_kernel(before), _tuned_configs_by_kernel(after)
    for name, old in old_configs.items():
        if name in new_configs and new_configs[name] != old:
            yield Difference(DifferenceKind.AUTOTUNING, f"{name}: autotuning chose {old} → {new_configs[name]}", name)


def _tuned_configs_by_kernel(measurement: Measurement) -> dict[str, str]:
    """Return each autotuner's chosen config by its kernel's name, without the digest that `tuned` appends to that."""
    return {key.partition(":")[0]: config for key, config in measurement.tuned.items()}


def _describe_syncs_and_memory(before: Measurement, after: Measurement) -> Iterator[Difference]:
    """Yield a difference if the number of host syncs has changed, and one if peak memory has grown."""
    old, new = before.metrics, after.metrics
    if "syncs" in old and "syncs" in new and old["syncs"] != new["syncs"]:
        yield Difference(DifferenceKind.SYNCS, f"host syncs {old['syncs'].typical:g} → {new['syncs'].typical:g}")
    if "peak_bytes" in old and "peak_bytes" in new:
        growth = new["peak_bytes"].typical - old["peak_bytes"].typical
        if growth > 0:
            yield Difference(DifferenceKind.PEAK_MEMORY, f"it holds {format_bytes(growth)} more at its peak")


def _describe_changed_kernels(before: Measurement, after: Measurement, skip_faster: bool) -> list[Difference]:
    """Return a difference for each of the first few kernels that are new, gone or changed, by how far their time moved.

    With `skip_faster`, a kernel that got faster is left out, since it cannot explain a regression.
    """
    old = {kernel.name: kernel for kernel in before.kernels}
    new = {kernel.name: kernel for kernel in after.kernels}
    time_changes = {}
    for name in new | old:
        growth = _device_time(new.get(name)) - _device_time(old.get(name))
        time_changes[name] = growth if skip_faster else abs(growth)
    noticeable = _NOTICEABLE_FRACTION * before.time.typical

    differences = []
    for name in sorted(time_changes, key=time_changes.__getitem__, reverse=True):
        if name not in old:
            text = f"{_format_kernel_name(name)}: new ({_describe_launch_count_and_time(new[name])})"
            differences.append(Difference(DifferenceKind.KERNEL_ADDED, text, name))
        elif name not in new:
            text = f"{_format_kernel_name(name)}: gone ({_describe_launch_count_and_time(old[name])})"
            differences.append(Difference(DifferenceKind.KERNEL_REMOVED, text, name))
        elif time_changes[name] >= -noticeable:
            differences += _describe_changed_kernel(old[name], new[name], time_changes[name] > noticeable)

    if len(differences) > _MAX_KERNELS_SHOWN:
        rest = Difference(DifferenceKind.OTHER, f"and {len(differences) - _MAX_KERNELS_SHOWN} more kernels")
        return [*differences[:_MAX_KERNELS_SHOWN], rest]
    return differences


def _format_kernel_name(name: str) -> str:
    """Return a kernel's stored name for a reader, with a mark if it is so long that storing it may have cut it."""
    return shorten(name, MAX_KERNEL_NAME_LENGTH - 1)


def _format_constant(kernel: GpuKernel, name: str) -> str:
    """Return the stored value of a kernel's constant, or "unset", with a mark if storing it may have cut it."""
    return shorten(kernel.constants.get(name, "unset"), MAX_CONSTANT_LENGTH - 1)


def _describe_changed_kernel(old: GpuKernel, new: GpuKernel, has_time_moved: bool) -> Iterator[Difference]:
    """Yield one difference with a kernel's time, constants, launch settings and compiled costs, if any has changed."""
    constants, fields = _find_changed_properties(old, new)
    parts = []
    if has_time_moved:
        parts.append(" → ".join(format_value("device_us", _device_time(kernel)) for kernel in (old, new)))
    for name in constants:
        parts.append(f"{name} {_format_constant(old, name)} → {_format_constant(new, name)}")
    for field in fields:
        parts.append(f"{_KERNEL_FIELD_LABELS[field]} {getattr(old, field)} → {getattr(new, field)}")
    if parts:
        text = f"{_format_kernel_name(new.name)}: {', '.join(parts)}{_describe_unchanged_launch(old, new)}"
        yield Difference(DifferenceKind.KERNEL_CHANGED, text, new.name, constants, fields)


def _device_time(kernel: GpuKernel | None) -> float:
    """Return a kernel's device time in microseconds, or 0 if the kernel is absent or was not timed."""
    if kernel is None:
        return 0
    return kernel.device_us or 0


def _describe_launch_count_and_time(kernel: GpuKernel) -> str:
    """Return text such as "launched 2×, 15 µs". The time is left out if the kernel was not timed."""
    text = f"launched {kernel.launches}×"
    if kernel.device_us:
        text += f", {format_value('device_us', kernel.device_us)}"
    return text


def _describe_unchanged_launch(old: GpuKernel, new: GpuKernel) -> str:
    """Return a suffix such as " (with registers 32)" with the launch properties that a changed kernel has kept.

    These are its grid, registers and shared memory, in the `old` and `new` records of it. They help to identify a
    non-Triton kernel, which has no code hash or constants to go by. For a Triton kernel, the suffix is empty.
    """
    if new.code or not new.grid:
        return ""
    parts = [
        f"{_KERNEL_FIELD_LABELS[field]} {getattr(new, field)}"
        for field in ("grid", "registers", "shared_bytes")
        if not old.grid or getattr(old, field) == getattr(new, field)
    ]
    return f" (with {', '.join(parts)})" if parts else ""


def _find_changed_properties(old: GpuKernel, new: GpuKernel) -> tuple[list[str], list[str]]:
    """Compare two records of a GPU kernel, and return two lists of names: changed constants, and other changed fields.

    The other fields are such as the grid, registers and spills. What the old measurement did not record is not a
    change.
    """
    if not old.grid and not old.code:  # only its launches were recorded
        new = GpuKernel(new.name, new.launches)
    constants = [name for name in old.constants | new.constants if old.constants.get(name) != new.constants.get(name)]
    recorded = [field for field in _KERNEL_FIELD_LABELS if field not in _LOOP_FIELDS or old.narrow_loads is not None]
    return constants, [field for field in recorded if getattr(old, field) != getattr(new, field)]
