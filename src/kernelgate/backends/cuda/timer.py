"""Measures a call's GPU time, launches and host syncs with CUPTI, or only its time with CUDA events."""

import functools
import json
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.autograd.profiler import profile

from ...harness import torch_internals
from ...harness.blame import Unmeasurable
from ...records.measurement import MAX_KERNEL_NAME_LENGTH, GpuKernel
from ..base import DeviceSample, Prepare
from ..pacing import paced

_FLUSH_BYTES = 128 << 20
_SYNC_CALLS = ("DeviceSynchronize", "StreamSynchronize", "EventSynchronize", "CtxSynchronize")
# Part of the name of the kernel that is launched before and after each call, to delimit the call in a trace.
_MARKER_KERNEL = "FillFunctor<c10::complex<double>"
_TORCH_KERNEL_PREFIXES = ("void at::native::", "at::native::", "void at_cuda_detail::", "Memcpy", "Memset")
_SPIN_CYCLES = 2_000_000
_ATTEMPTS = 3


class CuptiTimer:
    """Times calls from a CUPTI trace, which torch's profiler takes."""

    method = "cupti"

    def sample(self, prepare: Prepare, count: int, seconds_a_call: float) -> list[DeviceSample]:
        """Profile `count` calls with CUPTI, and return the GPU time, launches and host syncs of each.

        `prepare` does a call's untimed setup and returns the function to time. `seconds_a_call` estimates its GPU time,
        which sets the rests between calls. Raise Unmeasurable if CUPTI keeps losing records.
        """
        for _ in range(_ATTEMPTS):
            results = _trace(prepare, count, seconds_a_call).kineto_results
            calls = split_into_complete_calls(results.events() if results else [])
            if len(calls) == count:
                return [_summarise(events, end_marker) for *events, end_marker in calls]
        raise Unmeasurable(f"CUPTI lost records {_ATTEMPTS} times: its trace holds {len(calls)} of {count} calls whole")

    def describe_launches(self, prepare: Prepare) -> dict[str, GpuKernel]:
        """Profile one call, and return each kernel's grid, block, registers and shared memory by the kernel's name.

        `prepare` sets the call up and returns the function to profile.
        """
        with tempfile.TemporaryDirectory() as folder:  # only the exported trace has these details in every torch
            path = f"{folder}/trace.json"
            _trace(prepare, 1, 0.0).export_chrome_trace(path)
            return _parse_kernels(Path(path).read_text(errors="replace"))


class EventTimer:
    """Times calls between two CUDA events, where CUPTI is not available."""

    method = "cuda-events"

    def sample(self, prepare: Prepare, count: int, seconds_a_call: float) -> list[DeviceSample]:
        """Time `count` calls with CUDA events, flushing the L2 cache before each, and return a sample for each.

        `prepare` does a call's untimed setup and returns the function to time. `seconds_a_call` estimates its GPU time,
        which sets the rests between calls.
        """
        samples = []
        for _ in paced(count, seconds_a_call):
            call = prepare()
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            _flush_buffer().fill_(1)
            torch_internals.spin_gpu(_SPIN_CYCLES)  # lets the host queue the whole call before the clock starts
            start.record()
            call()
            end.record()
            torch.cuda.synchronize()
            samples.append(DeviceSample(start.elapsed_time(end) * 1000))
        return samples

    def describe_launches(self, prepare: Prepare) -> dict[str, GpuKernel]:
        """Return no kernels, since CUDA events do not show launches."""
        return {}


def open_timer() -> CuptiTimer | EventTimer:
    """Return a CUPTI timer if CUPTI works here, or else an event timer. It may be missing, or held by a profiler."""
    # Tearing CUPTI down after each trace is slow, and can hang with CUDA graphs.
    os.environ.setdefault("TEARDOWN_CUPTI", "0")
    try:
        CuptiTimer().sample(lambda: lambda: None, 1, 0.0)
    except (RuntimeError, Unmeasurable):
        return EventTimer()
    return CuptiTimer()


def split_into_complete_calls(events: Iterable[Any]) -> list[list[Any]]:
    """Split a profiler's events into one list for each timed call, leaving out calls for which it lost an event.

    A marker kernel, launched before and after each call, shows where the call begins and ends. Each list ends with the
    second marker.
    """
    # Correlation ids count up in launch order, on any stream.
    ordered = sorted(events, key=lambda event: (event.correlation_id(), _is_on_gpu(event)))
    markers = [index for index, event in enumerate(ordered) if _MARKER_KERNEL in event.name()]
    if len(markers) % 2:
        return []
    executed = {event.correlation_id() for event in ordered if _is_on_gpu(event)}

    def is_complete(call: list[Any]) -> bool:
        """Return whether the profiler recorded a GPU execution for every kernel launch among one call's events.

        A call that captures a CUDA graph counts as complete, since captured launches do not execute.
        """
        launches = {event.correlation_id() for event in call if "LaunchKernel" in event.name()}
        return launches <= executed or any("BeginCapture" in event.name() for event in call)

    calls = [ordered[start + 1 : end + 1] for start, end in zip(markers[::2], markers[1::2], strict=True)]
    return [call for call in calls if is_complete(call)]


def _parse_kernels(chrome_trace: str) -> dict[str, GpuKernel]:
    """Return the grid, block, registers and shared memory of each kernel in a Chrome trace's JSON, by name.

    Only the kernel's first launch between the marker kernels that delimit the profiled call is read.
    """
    events = [event for event in json.loads(chrome_trace)["traceEvents"] if event.get("cat") == "kernel"]
    events.sort(key=lambda event: event["args"]["correlation"])
    markers = [index for index, event in enumerate(events) if _MARKER_KERNEL in event["name"]]
    if not markers:
        return {}
    kernels = {}
    for event in reversed(events[markers[0] + 1 : markers[-1]]):  # so that the first launch is written last
        name, details = short_name(event["name"]), event["args"]
        kernels[name] = GpuKernel(
            name,
            launches=0,
            grid=details.get("grid", []),
            constants={"block": str(details.get("block"))},
            registers=details.get("registers per thread"),
            shared_bytes=details.get("shared memory"),
        )
    return kernels


def busy_time(intervals: Iterable[tuple[int, int]]) -> int:
    """Return the length of the union of intervals, so that concurrent work counts once and idle time not at all."""
    total, reached = 0, 0
    for start, end in sorted(intervals):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


@functools.cache
def short_name(name: str) -> str:
    """Return a C++ kernel's name without its namespaces and arguments."""
    return re.sub(r"^void |(\w+|\(anonymous namespace\))::|(?<=[\w>])\(.*", "", name)[:MAX_KERNEL_NAME_LENGTH]


@functools.cache
def _flush_buffer() -> torch.Tensor:
    """Return the GPU buffer that is filled to evict the L2 cache.

    The fill also marks a place in the trace, since no operator fills a complex128 tensor.
    """
    size = max(_FLUSH_BYTES, 2 * torch.cuda.get_device_properties().L2_cache_size)
    return torch.empty(size // 16, dtype=torch.complex128, device="cuda")


def _trace(prepare: Prepare, count: int, seconds_a_call: float) -> Any:
    """Profile `count` calls with CUPTI, each with a cold L2 cache, and return torch's finished profiler.

    `prepare` sets a call up and returns the function to run. A marker kernel before and after each call delimits it in
    the trace. `seconds_a_call` estimates a call's GPU time, which sets the rests between calls.
    """
    flush = _flush_buffer()
    end_mark = flush[:1]
    with profile(use_cpu=False, use_device="cuda", use_kineto=True) as profiler:
        for _ in paced(count, seconds_a_call):
            call = prepare()
            flush.fill_(1)
            call()
            end_mark.fill_(1)
            torch.cuda.synchronize()
    return profiler


def _summarise(events: list[Any], end_marker: Any) -> DeviceSample:
    """Reduce one call's trace events to its GPU time, its launches and its number of host syncs."""
    work = [event for event in events if _is_on_gpu(event)]
    syncs = sum(not _is_on_gpu(event) and any(name in event.name() for name in _SYNC_CALLS) for event in events)
    parts = tuple((short_name(event.name()), (event.end_ns() - event.start_ns()) / 1000) for event in work)
    names = [event.name() for event in work]
    non_torch_kernels = frozenset(short_name(name) for name in names if not name.startswith(_TORCH_KERNEL_PREFIXES))
    microseconds = busy_time((event.start_ns(), event.end_ns()) for event in work) / 1000
    # The marker waits for all that the caller's stream waits for.
    unjoined = tuple(
        short_name(event.name())
        for event in work
        if event.device_resource_id() != end_marker.device_resource_id() and event.end_ns() > end_marker.end_ns()
    )
    return DeviceSample(microseconds, len(work), syncs, parts, non_torch_kernels, unjoined)


def _is_on_gpu(event: Any) -> bool:
    """Return whether a trace event is work that the GPU did, as opposed to a host call or an annotation."""
    return bool(event.device_type() == DeviceType.CUDA and not event.is_user_annotation())
