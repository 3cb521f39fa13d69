"""The `leaks` check: finds memory that grows call after call, in tensors on any device or in Python's own heap."""

import gc
import time
import tracemalloc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..harness.torch_internals import tree_leaves
from ..harness.watching import OperationWatcher
from ..records.faults import FaultKind
from .trial import Fault, Trial

# A cache that stops growing within this many calls, or seconds, is not a leak.
_MOST_CALLS = 160
_MOST_SECONDS = 20
# Python's heap is never quite still.
_LEAST_HEAP_BYTES = 8192


class _StorageTracker(OperationWatcher):
    """A dispatch mode that remembers the storage of every operation's result, without keeping it alive."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._sizes: dict[StorageWeakRef, int] = {}

    def on_result(self, operation: str, result: Any, keywords: Mapping[str, Any]) -> Any:
        """Note the storages in an operation's result, and return the result unchanged."""
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.layout == torch.strided:
                self._sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return result

    def count_live_bytes(self) -> int:
        """Return the total size of the noted storages that have not been freed."""
        self._sizes = {storage: size for storage, size in self._sizes.items() if not storage.expired()}
        return sum(self._sizes.values())


def check(trial: Trial) -> Iterator[Fault]:
    """Check for a memory leak: call the kernel repeatedly, and yield a fault if memory use never stops growing.

    Growth of tensors and of Python's heap is measured over ever longer series of calls, so a cache that fills passes.
    """
    storages = _StorageTracker(trial.subject.device)
    with _trace_python_heap():
        tensor_bytes, heap_bytes = 0, tracemalloc.get_traced_memory()[0]
        calls, window = 0, 1
        deadline = time.monotonic() + _MOST_SECONDS
        while True:
            new_tensor_bytes, new_heap_bytes = _call_and_measure_memory(trial, storages, window)
            tensor_growth = (new_tensor_bytes - tensor_bytes) / window
            heap_growth = (new_heap_bytes - heap_bytes) / window
            if tensor_growth <= 0 and heap_growth < _LEAST_HEAP_BYTES:
                return
            calls += window
            if window > 1 and (calls >= _MOST_CALLS or time.monotonic() > deadline):
                break
            tensor_bytes, heap_bytes = new_tensor_bytes, new_heap_bytes
            window = max(calls // 3, 1)
    if tensor_growth > 0:
        leaked = f"{tensor_growth:,.0f} bytes of tensors"
    else:
        leaked = f"{heap_growth:,.0f} bytes of Python objects"
    detail = f"after {calls} calls, each one still leaves {leaked} behind"
    yield Fault(FaultKind.MEMORY_LEAK, detail, severity={"bytes": max(tensor_growth, 0)})


def _call_and_measure_memory(trial: Trial, storages: _StorageTracker, calls: int) -> tuple[int, int]:
    """Call the kernel so many times, and return the bytes then held by tracked tensors and by Python's heap."""
    for _ in range(calls):
        with nullcontext() if trial.unguarded_reason else storages:
            trial.run(fills=None)
    gc.collect()
    return storages.count_live_bytes(), tracemalloc.get_traced_memory()[0]


@contextmanager
def _trace_python_heap() -> Iterator[None]:
    """Have `tracemalloc` running inside the block, and stop it afterwards unless it was running before."""
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        yield
    finally:
        if not was_tracing:
            tracemalloc.stop()
