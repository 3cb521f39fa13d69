"""Measures a call's device time, wall time, host time, peak memory, launches and syncs."""

import functools
import gc
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import median_low
from typing import Self

import torch
from msgspec.structs import replace

from ..backends.base import Backend, DeviceCall, DeviceSample, Prepare
from ..backends.pacing import SampleBudget, needs_rests, paced
from ..backends.triton import interpreter
from ..backends.triton.launches import describe_triton_launches
from ..records.measurement import GpuKernel, Measurement, Summary
from ..records.metrics import MetricName

Samples = dict[MetricName, list[float]]

_WALL_BUDGET, _BRIEF_WALL_BUDGET = SampleBudget(0.02, 5, 24), SampleBudget(0.002, 3, 12)
_DEVICE_BUDGET, _BRIEF_DEVICE_BUDGET = SampleBudget(0.04, 5, 32), SampleBudget(0.005, 2, 16)
# For the wall time on a device that has no timer of its own.
_CPU_BUDGET, _BRIEF_CPU_BUDGET = SampleBudget(0.2, 5, 50), SampleBudget(0.05, 3, 20)
# Host time is taken in bursts of calls. It is judged only of calls that are short enough for it to matter.
_BURST_BUDGET = SampleBudget(0.012, 3, 12)
_CALLS_PER_BURST, _HEAVY_CALLS_PER_BURST = 8, 3
_CALLS_ON_SHARED_DEVICE = 3
_CONTROL_LIFETIME_SECONDS = 5


class Meter:
    """Measures a call that is warmed up. What does not vary is taken once, so a further turn costs only its timing."""

    def __init__(self, prepare: Prepare, backend: Backend) -> None:
        """Take what does not vary: the call's peak memory, its Triton kernels and its rough duration."""
        self._prepare = prepare
        self._backend = backend
        self._peak_bytes = _sample_peak_bytes(prepare, backend)
        self._triton_kernels = describe_triton_launches(prepare)
        self._other_kernels: dict[str, GpuKernel] | None = None
        self._timer = _CallTimer.calibrate(prepare, backend)

    def measure(self, brief: bool = False) -> Measurement:
        """Benchmark the kernel's call, and return its device, wall and host times, peak memory, launches and syncs.

        With `brief`, fewer samples are taken.
        """
        with _no_garbage_collection():
            samples, timed_kernels = self._timer.sample_times(brief)
            samples["host_us"], control = ([], []) if self._timer.is_heavy else self._timer.sample_host_times()
        main_time = samples.get("device_us") or samples["wall_us"]
        samples["peak_bytes"] = self._peak_bytes
        if not self._backend.timer:
            samples["launches"] = [sum(kernel.launches for kernel in self._triton_kernels.values())]
        return Measurement(
            _summarize(samples),
            [round(value, 3) for value in main_time],
            {"host_us": Summary.of(control).typical} if control else {},
            kernels=self._add_kernel_details(timed_kernels),
        )

    def measure_host_costs(self) -> Measurement:
        """Return a measurement of those costs of the kernel's call that other processes on the GPU do not disturb.

        They are its time on the host, its peak memory, and its numbers of launches and synchronisations. A rough device
        time is included too, as the least of a few calls.
        """
        assert self._backend.timer
        with _no_garbage_collection():
            device_samples = self._backend.timer.sample(self._prepare, _CALLS_ON_SHARED_DEVICE, 0.0)
            host_times, control = self._timer.sample_host_times()
        samples: Samples = {
            "device_us": [min(sample.microseconds for sample in device_samples)],
            "host_us": host_times,
            "peak_bytes": self._peak_bytes,
        }
        return Measurement(
            _summarize(samples | _launch_and_sync_counts(device_samples)),
            [round(value, 3) for value in host_times],
            {"host_us": Summary.of(control).typical},
            kernels=list(self._triton_kernels.values()),
        )

    def _add_kernel_details(self, timed_kernels: list[GpuKernel]) -> list[GpuKernel]:
        """Return the GPU kernels that were timed, each with details such as its grid and register count added.

        The details come from Triton, or for other kernels from the device's timer. Triton kernels that were launched
        but have no timing are appended.
        """
        timer = self._backend.timer
        has_other_kernels = any(kernel.name not in self._triton_kernels for kernel in timed_kernels)
        if timer and has_other_kernels and self._other_kernels is None:
            self._other_kernels = timer.describe_launches(self._prepare)
        other_kernels = self._other_kernels or {}
        untimed = dict(self._triton_kernels)
        kernels = []
        for timed in timed_kernels:
            details = untimed.pop(timed.name, other_kernels.get(timed.name, timed))
            kernels.append(replace(details, launches=timed.launches, device_us=timed.device_us))
        return [*kernels, *untimed.values()]


class _CallTimer:
    """Takes samples of a call's time, as many as its rough duration allows."""

    def __init__(self, prepare: Prepare, backend: Backend, wall_seconds: float, busy_seconds: float) -> None:
        self._prepare = prepare
        self._backend = backend
        # Roughly how long one call takes with its preparation, and for how long it keeps the device busy.
        self._wall_seconds = wall_seconds
        self._busy_seconds = busy_seconds

    @classmethod
    def calibrate(cls, prepare: Prepare, backend: Backend) -> Self:
        """Make a few calls to learn roughly how long one takes, and return a timer for that call."""
        # On a GPU, the first call also waits for what was queued before it.
        calls = 2 if backend.timer else 1
        wall_seconds = busy_seconds = min(_time_with_preparation(prepare, backend) for _ in range(calls))
        # Rests follow the time on the GPU. By the wall, a slow host would earn a quick kernel those of a heavy one.
        if backend.timer and needs_rests(wall_seconds):
            busy_seconds = backend.timer.sample(prepare, 1, 0.0)[0].microseconds / 1e6
        return cls(prepare, backend, wall_seconds, busy_seconds)

    @property
    def is_heavy(self) -> bool:
        """Return whether a call keeps the device busy for so long that the device must rest between calls."""
        return needs_rests(self._busy_seconds)

    def sample_times(self, brief: bool) -> tuple[Samples, list[GpuKernel]]:
        """Return samples of the call's wall time, device time, launches and syncs, and each kernel's median time.

        A device without a timer gives only wall times.
        """
        timer = self._backend.timer
        if not timer:
            count = (_BRIEF_CPU_BUDGET if brief else _CPU_BUDGET).samples(self._wall_seconds)
            return {"wall_us": [_time_wall_us(self._prepare, self._backend) for _ in range(count)]}, []
        count = (_BRIEF_DEVICE_BUDGET if brief else _DEVICE_BUDGET).samples(self._wall_seconds)
        device_samples = timer.sample(self._prepare, count, self._busy_seconds)
        samples: Samples = {
            "device_us": [sample.microseconds for sample in device_samples],
            "wall_us": self._sample_wall_times(brief),
        }
        return samples | _launch_and_sync_counts(device_samples), summarize_by_kernel(device_samples)

    def sample_host_times(self) -> tuple[list[float], list[float]]:
        """Return two lists of microseconds: the host's time to issue the kernel's call, and a fixed small call.

        The fixed call alternates with the kernel's, and shows how fast the CPU core is at that moment. The calls are
        made in bursts, without waiting for the device. Each sample is the quickest call of a burst, as noise only ever
        delays. A device without a timer gives two empty lists.
        """
        if not self._backend.timer:
            return [], []
        control_call = _host_control_call(self._backend)
        calls = _HEAVY_CALLS_PER_BURST if self.is_heavy else _CALLS_PER_BURST
        call_times, control = [], []
        for _ in range(_BURST_BUDGET.samples(self._wall_seconds * _CALLS_PER_BURST)):
            self._backend.synchronize()
            burst = [(_time_host_us(self._prepare()), _time_host_us(control_call)) for _ in range(calls)]
            call_times.append(min(call_us for call_us, _ in burst))
            control.append(min(control_us for _, control_us in burst))
        self._backend.synchronize()
        return call_times, control

    def _sample_wall_times(self, brief: bool) -> list[float]:
        """Return samples of the call's wall time on a GPU in microseconds, with rests between heavy calls."""
        if brief and self.is_heavy:  # a heavy call's wall time is its device time, and not worth more rests
            return [_time_wall_us(self._prepare, self._backend)]
        count = (_BRIEF_WALL_BUDGET if brief else _WALL_BUDGET).samples(self._wall_seconds)
        return [_time_wall_us(self._prepare, self._backend) for _ in paced(count, self._busy_seconds)]


def list_ways_of_timing(backend: Backend) -> list[Callable[[Prepare], None]]:
    """Return functions that each make a call as `Meter` does: twice by the host's clock, and by the device's timer."""

    def time_by_clock(prepare: Prepare) -> None:
        """Make a call as for its wall time."""
        with _no_garbage_collection():
            _time_wall_us(prepare, backend)

    def time_on_device(prepare: Prepare) -> None:
        """Make a call as for its device time."""
        assert backend.timer
        with _no_garbage_collection():
            backend.timer.sample(prepare, 1, 0.0)

    return [time_by_clock, time_by_clock, *([time_on_device] if backend.timer else [])]


def recent_control_times(backend: Backend) -> dict[MetricName, float]:
    """Return the device and wall times of a fixed tensor addition, which show how fast the machine is at present.

    They are in microseconds, by the name of the metric, and were measured at most a few seconds ago.
    """
    return _measure_control_times(backend, int(time.monotonic() / _CONTROL_LIFETIME_SECONDS))


def summarize_by_kernel(samples: Sequence[DeviceSample]) -> list[GpuKernel]:
    """Return each kernel's median number of launches and median total time for one call, over these sampled calls."""
    # For each kernel and each call, the time of each launch.
    times: defaultdict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in samples])
    for index, sample in enumerate(samples):
        for name, microseconds in sample.parts:
            times[name][index].append(microseconds)
    return [
        GpuKernel(name, median_low(map(len, calls)), round(median_low(map(sum, calls)), 3))
        for name, calls in times.items()
    ]


def _summarize(samples: Samples) -> dict[MetricName, Summary]:
    """Return a statistical summary of each metric that has samples."""
    return {name: Summary.of(values) for name, values in samples.items() if values}


def _launch_and_sync_counts(samples: Sequence[DeviceSample]) -> Samples:
    """Return the number of launches and of synchronisations in each sampled call, where the timer counted them."""
    return {
        "launches": [sample.launches for sample in samples if sample.launches is not None],
        "syncs": [sample.syncs for sample in samples if sample.syncs is not None],
    }


def _sample_peak_bytes(prepare: Prepare, backend: Backend) -> list[float]:
    """Return samples of the peak memory that a call takes. A backend that cannot tell gives none."""
    with _no_garbage_collection():
        gc.collect()  # garbage that died during a call would pass for memory that the call gave back
        peaks = [backend.peak_bytes(prepare()) for _ in range(backend.memory_samples)]
    return [float(peak) for peak in peaks if peak is not None]


@functools.lru_cache(maxsize=1)
def _measure_control_times(backend: Backend, _period: int) -> dict[MetricName, float]:
    """Measure the typical device and wall times of a fixed addition. The answer is cached until `_period` changes."""
    source = torch.rand(backend.control_elements, dtype=torch.float32, device=backend.device)
    target = source + 1

    def prepare() -> DeviceCall:
        """Return a function that runs one fixed tensor addition, whose time shows the machine's present speed."""
        return lambda: torch.add(source, 1, out=target)

    samples, _ = _CallTimer.calibrate(prepare, backend).sample_times(brief=False)
    return {name: Summary.of(samples[name]).typical for name in ("device_us", "wall_us") if name in samples}


@functools.cache
def _host_control_call(backend: Backend) -> DeviceCall:
    """Return a fixed call that costs the host what a small operator does: some Python, an allocation and a launch."""
    source = torch.zeros(8, 8, device=backend.device)
    return lambda: torch.neg(source, out=source.new_empty(sorted(source.shape)))


def _time_with_preparation(prepare: Prepare, backend: Backend) -> float:
    """Return the seconds that it takes to prepare one call, make it and wait for the device."""
    started = time.perf_counter()
    _time_wall_us(prepare, backend)
    return time.perf_counter() - started


def _time_wall_us(prepare: Prepare, backend: Backend) -> float:
    """Return the microseconds, by the host's clock, from the start of one call until the device has finished it.

    Time in Triton's interpreter says nothing of a GPU, and is left out.
    """
    call, synchronize = prepare(), backend.synchronize
    synchronize()
    interpreted_before = interpreter.log.seconds
    started = time.perf_counter()
    returned = call()
    synchronize()
    elapsed = time.perf_counter() - started
    del returned  # held until now, so that freeing it is not timed
    return max(elapsed - (interpreter.log.seconds - interpreted_before), 0.0) * 1e6


def _time_host_us(call: DeviceCall) -> float:
    """Return the microseconds until a call returns, without waiting for the device."""
    started = time.perf_counter()
    returned = call()
    elapsed = time.perf_counter() - started
    del returned  # held until now, so that freeing it is not timed
    return elapsed * 1e6


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Switch Python's garbage collector off inside the block."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
