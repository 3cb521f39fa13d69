"""Takes every metric of a workload."""

import functools
import gc
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import median_low

import torch
from msgspec.structs import replace

from ..backends.base import Backend, Call, DeviceSample, Prepare
from ..backends.pacing import Budget, needs_rests, paced
from ..backends.triton import interpreter
from ..backends.triton.launches import triton_launches
from ..records.measurement import GpuKernel, Measurement, Summary
from ..records.metrics import MetricName

_WALL, _BRIEF_WALL = Budget(0.02, 5, 24), Budget(0.002, 3, 12)
_DEVICE, _BRIEF_DEVICE = Budget(0.04, 5, 32), Budget(0.005, 2, 16)
_HOST, _BRIEF_HOST = Budget(0.2, 5, 50), Budget(0.05, 3, 20)
_CONTROL_KEEPS_SECONDS = 5
# Host time is taken in bursts of calls. It is judged only of calls that are short enough for it to matter.
_BURSTS, _CALLS_A_BURST, _HEAVY_CALLS_A_BURST = Budget(0.012, 3, 12), 8, 3
_GLANCED_CALLS = 3


class Meter:
    """Measures a call that is warmed up. What does not vary is taken once, so a further turn costs only its timing."""

    def __init__(self, prepare: Prepare, backend: Backend) -> None:
        self._prepare, self._backend = prepare, backend
        with _no_garbage_collection():
            gc.collect()  # garbage that died during a call would pass for memory that the call gave back
            peaks = [backend.peak_bytes(prepare()) for _ in range(backend.memory_samples)]
        self._peaks = [float(peak) for peak in peaks if peak is not None]
        self._triton_kernels = triton_launches(prepare)
        self._other_kernels: dict[str, GpuKernel] | None = None
        self._timer = _Timer(prepare, backend)

    def measure(self, brief: bool = False) -> Measurement:
        """Take every metric. `brief` takes fewer samples."""
        with _no_garbage_collection():
            samples, traced = self._timer.times(brief)
            samples["host_us"], control = ([], []) if self._timer.is_heavy else self._timer.host_times()
        main_time = samples.get("device_us") or samples["wall_us"]
        samples["peak_bytes"] = self._peaks
        if not self._backend.timer:
            samples["launches"] = [sum(kernel.launches for kernel in self._triton_kernels.values())]
        return Measurement(
            {name: Summary.of(values) for name, values in samples.items() if values},
            [round(value, 3) for value in main_time],
            {"host_us": Summary.of(control).typical} if control else {},
            kernels=self._described(traced),
        )

    def glance(self) -> Measurement:
        """Take what other processes on the device do not spoil, and the least device time of a few calls."""
        assert self._backend.timer
        with _no_garbage_collection():
            traced = self._backend.timer.sample(self._prepare, _GLANCED_CALLS, 0.0)
            own, control = self._timer.host_times()
        samples = {"device_us": [min(it.microseconds for it in traced)], "host_us": own, "peak_bytes": self._peaks}
        return Measurement(
            {name: Summary.of(values) for name, values in (samples | _events(traced)).items() if values},
            [round(value, 3) for value in own],
            {"host_us": Summary.of(control).typical},
            kernels=list(self._triton_kernels.values()),
        )

    def _described(self, traced: list[GpuKernel]) -> list[GpuKernel]:
        """Join each kernel's time with what Triton, or else the device, knows of it."""
        timer, unseen = self._backend.timer, dict(self._triton_kernels)
        if timer and self._other_kernels is None and any(it.name not in unseen for it in traced):
            self._other_kernels = timer.describe_launches(self._prepare)
        others = self._other_kernels or {}
        details = [unseen.pop(it.name, others.get(it.name, it)) for it in traced]
        timed = zip(details, traced, strict=True)
        return [*(replace(each, launches=it.launches, device_us=it.device_us) for each, it in timed), *unseen.values()]


def control_times(backend: Backend) -> dict[MetricName, float]:
    """The times of a kernel that never changes, measured at most a few seconds ago."""
    return _control_times(backend, int(time.monotonic() / _CONTROL_KEEPS_SECONDS))


def by_kernel(samples: Sequence[DeviceSample]) -> list[GpuKernel]:
    """Each kernel's launches and time in the median call."""
    times: defaultdict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in samples])
    for index, each in enumerate(samples):
        for name, microseconds in each.parts:
            times[name][index].append(microseconds)
    return [
        GpuKernel(name, median_low(map(len, calls)), round(median_low(map(sum, calls)), 3))
        for name, calls in times.items()
    ]


def _events(samples: Sequence[DeviceSample]) -> dict[MetricName, list[float]]:
    return {
        "launches": [each.launches for each in samples if each.launches is not None],
        "syncs": [each.syncs for each in samples if each.syncs is not None],
    }


@functools.lru_cache(maxsize=1)
def _control_times(backend: Backend, _period: int) -> dict[MetricName, float]:
    source = torch.rand(backend.control_elements, dtype=torch.float32, device=backend.device)
    target = source + 1
    samples, _ = _Timer(lambda: lambda: torch.add(source, 1, out=target), backend).times(brief=False)
    return {name: Summary.of(samples[name]).typical for name in ("device_us", "wall_us") if name in samples}


class _Timer:
    def __init__(self, prepare: Prepare, backend: Backend) -> None:
        self._prepare, self._backend = prepare, backend
        # On a GPU, the first call also waits for what was queued before it.
        self._seconds = self._busy = min(self._probe() for _ in range(2 if backend.timer else 1))
        # Rests follow the time on the GPU. By the wall, a slow host would earn a quick kernel those of a heavy one.
        if backend.timer and needs_rests(self._seconds):
            self._busy = backend.timer.sample(prepare, 1, 0.0)[0].microseconds / 1e6

    @property
    def is_heavy(self) -> bool:
        return needs_rests(self._busy)

    def times(self, brief: bool) -> tuple[dict[MetricName, list[float]], list[GpuKernel]]:
        timer, seconds = self._backend.timer, self._seconds
        if not timer:
            return {"wall_us": [self._wall_us() for _ in range((_BRIEF_HOST if brief else _HOST).samples(seconds))]}, []

        traced = timer.sample(self._prepare, (_BRIEF_DEVICE if brief else _DEVICE).samples(seconds), self._busy)
        times = {"device_us": [each.microseconds for each in traced], "wall_us": self._wall_times(brief)}
        return times | _events(traced), by_kernel(traced)

    def _wall_times(self, brief: bool) -> list[float]:
        if brief and self.is_heavy:  # a heavy call's wall time is its device time, and not worth more rests
            return [self._wall_us()]
        return [self._wall_us() for _ in paced((_BRIEF_WALL if brief else _WALL).samples(self._seconds), self._busy)]

    def host_times(self) -> tuple[list[float], list[float]]:
        """Time how long the call takes to return, and between its calls a fixed one, which shows the core's own pace.

        Nothing waits for the device within a burst. The quickest call of each counts, as noise only ever delays.
        """
        if not self._backend.timer:
            return [], []
        fixed, own, control = _fixed_call(self._backend), [], []
        calls = _HEAVY_CALLS_A_BURST if self.is_heavy else _CALLS_A_BURST
        for _ in range(_BURSTS.samples(self._seconds * _CALLS_A_BURST)):
            self._backend.synchronize()
            burst = [(_until_it_returns(self._prepare()), _until_it_returns(fixed)) for _ in range(calls)]
            own.append(min(first for first, _ in burst))
            control.append(min(second for _, second in burst))
        self._backend.synchronize()
        return own, control

    def _probe(self) -> float:
        started = time.perf_counter()
        self._wall_us()
        return time.perf_counter() - started

    def _wall_us(self) -> float:
        """Time one call by the host's clock. Time in Triton's interpreter says nothing of a GPU, and is left out."""
        call, synchronize = self._prepare(), self._backend.synchronize
        synchronize()
        interpreted, started = interpreter.log.seconds, time.perf_counter()
        returned = call()
        synchronize()
        elapsed = time.perf_counter() - started
        del returned  # held until now, so that freeing it is not timed
        return max(elapsed - (interpreter.log.seconds - interpreted), 0.0) * 1e6


@functools.cache
def _fixed_call(backend: Backend) -> Call:
    """Make a call like a small operator's: some Python, an allocation and a launch."""
    source = torch.zeros(8, 8, device=backend.device)
    return lambda: torch.neg(source, out=source.new_empty(sorted(source.shape)))


def _until_it_returns(call: Call) -> float:
    started = time.perf_counter()
    returned = call()
    elapsed = time.perf_counter() - started
    del returned
    return elapsed * 1e6


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
