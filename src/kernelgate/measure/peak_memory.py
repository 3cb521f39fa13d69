"""The most bytes that a call asks for at one time, above what was held before it."""

import itertools
from collections.abc import Callable

import torch
from torch.autograd.profiler import profile

from .workload import Call


def peak_bytes(prepare: Callable[[], Call], device: torch.device) -> int:
    call = prepare()
    return _on_gpu(call) if device.type == "cuda" else _on_cpu(call)


def _on_gpu(call: Call) -> int:
    # Requested bytes, since what the allocator rounds them up to depends on its history.
    def requested() -> dict[str, int]:
        return dict(torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"])

    torch.cuda.reset_peak_memory_stats()
    held = requested()["current"]
    call()
    return requested()["peak"] - held


def _on_cpu(call: Call) -> int:
    with profile(profile_memory=True, use_kineto=True) as profiler:
        call()
    events = profiler.kineto_results.events() if profiler.kineto_results else []
    changes = sorted((event for event in events if event.name() == "[memory]"), key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))
