"""Takes every metric of a workload."""

import functools
import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from msgspec.structs import replace

from ..records.measurement import GpuKernel, Measurement, MetricName, Summary
from . import device_time
from .launches import triton_launches
from .pacing import Budget, needs_rests, paced
from .peak_memory import peak_bytes
from .wall_time import wall_us
from .workload import Call

_WALL, _BRIEF_WALL = Budget(0.02, 5, 24), Budget(0.002, 3, 12)
_DEVICE, _BRIEF_DEVICE = Budget(0.04, 5, 32), Budget(0.005, 2, 16)
_HOST, _BRIEF_HOST = Budget(0.2, 5, 50), Budget(0.05, 3, 20)
_MEMORY_SAMPLES = {"cuda": 3, "cpu": 1}
_CONTROL_ELEMENTS = {"cuda": 1 << 23, "cpu": 1 << 16}
_CONTROL_KEEPS_SECONDS = 5


class Meter:
    """`prepare` must be warmed up. What does not vary is taken once, so a further turn costs only its timing."""

    def __init__(self, prepare: Callable[[], Call], device: torch.device) -> None:
        self._prepare, self._device = prepare, device
        with _no_garbage_collection():
            gc.collect()  # garbage that died during a call would pass for memory that the call gave back
            self._peak = [float(peak_bytes(prepare, device)) for _ in range(_MEMORY_SAMPLES[device.type])]
        self._described = triton_launches(prepare)
        self._timer = _Timer(prepare, device)

    def measure(self, brief: bool = False) -> Measurement:
        """`brief` takes fewer samples, for one turn among many."""
        with _no_garbage_collection():
            samples, traced = self._timer.times(brief)
        main_time = samples.get("device_us") or samples["wall_us"]
        samples["peak_bytes"] = self._peak
        if self._device.type == "cpu":
            samples["launches"] = [sum(kernel.launches for kernel in self._described.values())]
        metrics = {name: Summary.of(values) for name, values in samples.items()}
        described = dict(self._described)
        kernels = [replace(described.pop(it.name, it), launches=it.launches, device_us=it.device_us) for it in traced]
        return Measurement(metrics, [round(value, 3) for value in main_time], kernels=[*kernels, *described.values()])


def control_times(device: torch.device) -> dict[MetricName, float]:
    """The times of a kernel that never changes, measured at most a few seconds ago."""
    return _control_times(device, int(time.monotonic() / _CONTROL_KEEPS_SECONDS))


@functools.lru_cache(maxsize=1)
def _control_times(device: torch.device, _period: int) -> dict[MetricName, float]:
    source = torch.rand(_CONTROL_ELEMENTS[device.type], device=device)
    target = source + 1
    samples, _ = _Timer(lambda: lambda: torch.add(source, 1, out=target), device).times(brief=False)
    return {name: Summary.of(values).typical for name, values in samples.items() if name.endswith("_us")}


class _Timer:
    def __init__(self, prepare: Callable[[], Call], device: torch.device) -> None:
        self._prepare, self._device = prepare, device
        # On a GPU, the first call also waits for what was queued before it.
        self._seconds = self._busy = min(self._probe() for _ in range(2 if device.type == "cuda" else 1))
        # Rests follow the time on the GPU. By the wall, a slow host would earn a quick kernel those of a heavy one.
        if device.type == "cuda" and needs_rests(self._seconds):
            self._busy = device_time.sample(prepare, 1, 0.0)[0].microseconds / 1e6

    def _probe(self) -> float:
        started = time.perf_counter()
        wall_us(self._prepare, self._device)
        return time.perf_counter() - started

    def times(self, brief: bool) -> tuple[dict[MetricName, list[float]], list[GpuKernel]]:
        prepare, device, seconds = self._prepare, self._device, self._seconds
        if device.type == "cpu":
            wall = [wall_us(prepare, device) for _ in range((_BRIEF_HOST if brief else _HOST).samples(seconds))]
            return {"wall_us": wall}, []

        traced = device_time.sample(prepare, (_BRIEF_DEVICE if brief else _DEVICE).samples(seconds), self._busy)
        if brief and needs_rests(self._busy):  # a heavy call's wall time is its device time, and not worth more rests
            calls = iter([0])
        else:
            calls = paced((_BRIEF_WALL if brief else _WALL).samples(seconds), self._busy)
        samples: dict[MetricName, list[float]] = {
            "device_us": [each.microseconds for each in traced],
            "wall_us": [wall_us(prepare, device) for _ in calls],
            "launches": [each.launches for each in traced if each.launches is not None],
            "syncs": [each.syncs for each in traced if each.syncs is not None],
        }
        return {name: values for name, values in samples.items() if values}, device_time.by_kernel(traced)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
