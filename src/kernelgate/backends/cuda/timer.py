"""Time on the GPU, launches and host syncs: from CUPTI through torch.profiler, or else from CUDA events."""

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

from ...harness.blame import Unmeasurable
from ...records.measurement import GpuKernel
from ..base import DeviceSample, Prepare
from ..pacing import paced

_FLUSH_BYTES = 128 << 20
_SYNCS = ("DeviceSynchronize", "StreamSynchronize", "EventSynchronize", "CtxSynchronize")
_MARK = "FillFunctor<c10::complex<double>"
_TORCHS = ("void at::native::", "at::native::", "void at_cuda_detail::", "Memcpy", "Memset")
_SPIN_CYCLES = 2_000_000
_ATTEMPTS = 3


class CuptiTimer:
    method = "cupti"

    def sample(self, prepare: Prepare, count: int, seconds_a_call: float) -> list[DeviceSample]:
        for _ in range(_ATTEMPTS):
            results = _trace(prepare, count, seconds_a_call).kineto_results
            calls = whole_calls(results.events() if results else [])
            if len(calls) == count:
                return [_summarise(events) for events in calls]
        raise Unmeasurable(f"CUPTI lost records {_ATTEMPTS} times: its trace holds {len(calls)} of {count} calls whole")

    def describe_launches(self, prepare: Prepare) -> dict[str, GpuKernel]:
        with tempfile.TemporaryDirectory() as folder:  # only the exported trace has these details in every torch
            _trace(prepare, 1, 0.0).export_chrome_trace(path := f"{folder}/trace.json")
            return kernels_in(Path(path).read_text(errors="replace"))


class EventTimer:
    method = "cuda-events"

    def sample(self, prepare: Prepare, count: int, seconds_a_call: float) -> list[DeviceSample]:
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

    def describe_launches(self, prepare: Prepare) -> dict[str, GpuKernel]:
        return {}


def open_timer() -> CuptiTimer | EventTimer:
    """Try CUPTI, which is missing from some builds and taken under other profilers."""
    # Tearing CUPTI down after each trace is slow, and can hang with CUDA graphs.
    os.environ.setdefault("TEARDOWN_CUPTI", "0")
    try:
        CuptiTimer().sample(lambda: lambda: None, 1, 0.0)
    except (RuntimeError, Unmeasurable):
        return EventTimer()
    return CuptiTimer()


def whole_calls(events: Iterable[Any]) -> list[list[Any]]:
    """The events of each call that lost no record. Correlation ids count up in launch order, on any stream."""
    ordered = sorted(events, key=lambda event: (event.correlation_id(), _on_gpu(event)))
    marks = [n for n, event in enumerate(ordered) if _MARK in event.name()]
    if len(marks) % 2:
        return []
    ran = {event.correlation_id() for event in ordered if _on_gpu(event)}

    def is_whole(call: list[Any]) -> bool:
        launches = {event.correlation_id() for event in call if "LaunchKernel" in event.name()}
        return launches <= ran or any("BeginCapture" in event.name() for event in call)  # captured ones never run

    return list(
        filter(is_whole, (ordered[start + 1 : end] for start, end in zip(marks[::2], marks[1::2], strict=True)))
    )


def kernels_in(chrome_trace: str) -> dict[str, GpuKernel]:
    """The first launch of each kernel between the marks."""
    events = [each for each in json.loads(chrome_trace)["traceEvents"] if each.get("cat") == "kernel"]
    events.sort(key=lambda each: each["args"]["correlation"])
    marks = [n for n, each in enumerate(events) if _MARK in each["name"]]
    return {
        short_name(each["name"]): GpuKernel(
            short_name(each["name"]),
            launches=0,
            grid=each["args"].get("grid", []),
            constants={"block": str(each["args"].get("block"))},
            registers=each["args"].get("registers per thread"),
            shared_bytes=each["args"].get("shared memory"),
        )
        for each in reversed(events[marks[0] + 1 : marks[-1]] if marks else [])
    }


def busy_time(intervals: Iterable[tuple[int, int]]) -> int:
    """The length of the union: work on two streams at once counts once, and gaps not at all."""
    total, reached = 0, 0
    for start, end in sorted(intervals):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


@functools.cache
def short_name(name: str) -> str:
    """A C++ kernel's name without its namespaces and arguments."""
    return re.sub(r"^void |(\w+|\(anonymous namespace\))::|(?<=[\w>])\(.*", "", name)[:120]


@functools.cache
def _flush_buffer() -> torch.Tensor:
    # Filling it evicts L2, and marks a place in the trace: no operator fills complex128.
    size = max(_FLUSH_BYTES, 2 * torch.cuda.get_device_properties().L2_cache_size)
    return torch.empty(size // 16, dtype=torch.complex128, device="cuda")


def _trace(prepare: Prepare, count: int, seconds_a_call: float) -> Any:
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


def _summarise(events: list[Any]) -> DeviceSample:
    work = [event for event in events if _on_gpu(event)]
    syncs = sum(not _on_gpu(event) and any(name in event.name() for name in _SYNCS) for event in events)
    parts = tuple((short_name(event.name()), (event.end_ns() - event.start_ns()) / 1000) for event in work)
    others = frozenset(short_name(it.name()) for it in work if not it.name().startswith(_TORCHS))
    busy = busy_time((event.start_ns(), event.end_ns()) for event in work) / 1000
    return DeviceSample(busy, len(work), syncs, parts, others)


def _on_gpu(event: Any) -> bool:
    return bool(event.device_type() == DeviceType.CUDA and not event.is_user_annotation())
