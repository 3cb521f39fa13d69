"""Time on the GPU, launches and host syncs, from CUPTI through torch.profiler."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.autograd.profiler import profile

from ..records.measurement import GpuKernel
from .pacing import paced
from .workload import Call

_FLUSH_BYTES = 128 << 20
_SYNCS = ("DeviceSynchronize", "StreamSynchronize", "EventSynchronize", "CtxSynchronize")
_SPIN_CYCLES = 2_000_000
_ATTEMPTS = 3


@dataclass(frozen=True)
class DeviceSample:
    microseconds: float
    launches: int | None = None
    syncs: int | None = None
    # The name and microseconds of each launch.
    parts: tuple[tuple[str, float], ...] = ()


@functools.cache
def method() -> str:
    """How this process can time the GPU. CUPTI is missing from some builds, and taken under other profilers."""
    # Tearing CUPTI down after each trace is slow, and can hang with CUDA graphs.
    os.environ.setdefault("TEARDOWN_CUPTI", "0")
    try:
        _traced(lambda: lambda: None, 1, 0.0)
    except RuntimeError:
        return "cuda-events"
    return "cupti"


def sample(prepare: Callable[[], Call], count: int, seconds_a_call: float) -> list[DeviceSample]:
    timer = _traced if method() == "cupti" else _between_events
    return timer(prepare, count, seconds_a_call)


def busy_time(intervals: Iterable[tuple[int, int]]) -> int:
    """The length of the union: work on two streams at once counts once, and gaps not at all."""
    total, reached = 0, 0
    for start, end in sorted(intervals):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def by_kernel(samples: Sequence[DeviceSample]) -> list[GpuKernel]:
    """Each kernel's launches and time in the median call."""
    times: defaultdict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in samples])
    for index, each in enumerate(samples):
        for name, microseconds in each.parts:
            times[_short_name(name)][index].append(microseconds)
    return [
        GpuKernel(name, median_low(map(len, calls)), round(median_low(map(sum, calls)), 3))
        for name, calls in times.items()
    ]


@functools.cache
def _short_name(name: str) -> str:
    """A C++ kernel's name without its namespaces and arguments."""
    return re.sub(r"^void |(\w+|\(anonymous namespace\))::|(?<=[\w>])\(.*", "", name)[:120]


@functools.cache
def _flush_buffer() -> torch.Tensor:
    # Filling it evicts L2, and marks a place in the trace: no operator fills complex128.
    size = max(_FLUSH_BYTES, 2 * torch.cuda.get_device_properties().L2_cache_size)
    return torch.empty(size // 16, dtype=torch.complex128, device="cuda")


def _traced(prepare: Callable[[], Call], count: int, seconds_a_call: float) -> list[DeviceSample]:
    flush = _flush_buffer()
    end_mark = flush[:1]
    for _ in range(_ATTEMPTS):
        with profile(use_cpu=False, use_device="cuda", use_kineto=True) as profiler:
            for _ in paced(count, seconds_a_call):
                call = prepare()
                flush.fill_(1)
                call()
                end_mark.fill_(1)
                torch.cuda.synchronize()
        spans = _between_marks(profiler.kineto_results.events() if profiler.kineto_results else [])
        if len(spans) == count:
            return [_summarise(span) for span in spans]
    raise RuntimeError(f"CUPTI's trace holds {len(spans)} of {count} calls")


def _between_marks(events: Iterable[Any]) -> list[list[Any]]:
    """The events of each call. Correlation ids count up in launch order, whichever stream the work ran on."""
    ordered = sorted(events, key=lambda event: (event.correlation_id(), _on_gpu(event)))
    marks = [n for n, event in enumerate(ordered) if "FillFunctor<c10::complex<double>" in event.name()]
    if len(marks) % 2:
        return []
    return [ordered[start + 1 : end] for start, end in zip(marks[::2], marks[1::2], strict=True)]


def _summarise(events: list[Any]) -> DeviceSample:
    work = [(event.start_ns(), event.end_ns()) for event in events if _on_gpu(event)]
    syncs = sum(not _on_gpu(event) and any(name in event.name() for name in _SYNCS) for event in events)
    parts = tuple((event.name(), (event.end_ns() - event.start_ns()) / 1000) for event in events if _on_gpu(event))
    return DeviceSample(busy_time(work) / 1000, len(work), syncs, parts)


def _on_gpu(event: Any) -> bool:
    return bool(event.device_type() == DeviceType.CUDA and not event.is_user_annotation())


def _between_events(prepare: Callable[[], Call], count: int, seconds_a_call: float) -> list[DeviceSample]:
    samples = []
    for _ in paced(count, seconds_a_call):
        call = prepare()
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        _flush_buffer().fill_(1)
        torch.cuda._sleep(_SPIN_CYCLES)  # lets the host queue the whole call before the clock starts
        start.record()
        call()
        end.record()
        torch.cuda.synchronize()
        samples.append(DeviceSample(start.elapsed_time(end) * 1000))
    return samples
