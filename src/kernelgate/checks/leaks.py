"""Memory that grows call after call: tensors on any device, and Python's own heap."""

import gc
import time
import tracemalloc
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from ..harness.watching import Watcher
from .trial import Fault, Trial

# A cache that stops growing within this many calls, or seconds, is not a leak.
_MOST_CALLS, _MOST_SECONDS = 160, 20
# Python's heap is never quite still.
_LEAST_HEAP_BYTES = 8192


class _Storages(Watcher):
    """Remembers the storage of every result, without keeping it alive."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._sizes: dict[StorageWeakRef, int] = {}

    def after(self, operation: str, result: Any, keywords: Mapping[str, Any]) -> Any:
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.layout == torch.strided:
                self._sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return result

    def live_bytes(self) -> int:
        self._sizes = {storage: size for storage, size in self._sizes.items() if not storage.expired()}
        return sum(self._sizes.values())


def check(trial: Trial) -> Iterator[Fault]:
    storages, was_tracing = _Storages(trial.subject.device), tracemalloc.is_tracing()

    def held_after(calls: int) -> tuple[int, int]:
        for _ in range(calls):
            with nullcontext() if trial.unguarded_because else storages:
                trial.run(fills=None)
        gc.collect()
        return storages.live_bytes(), tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, calls, window = (0, tracemalloc.get_traced_memory()[0]), 0, 1
        deadline = time.monotonic() + _MOST_SECONDS
        while True:
            after = held_after(window)
            tensors, heap = ((new - old) / window for old, new in zip(before, after, strict=True))
            if tensors <= 0 and heap < _LEAST_HEAP_BYTES:
                return
            calls += window
            if window > 1 and (calls >= _MOST_CALLS or time.monotonic() > deadline):
                break
            before, window = after, max(calls // 3, 1)
    finally:
        if not was_tracing:
            tracemalloc.stop()
    what = f"{tensors:,.0f} bytes of tensors" if tensors > 0 else f"{heap:,.0f} bytes of Python objects"
    yield Fault(
        "memory leak", f"after {calls} calls, each one still leaves {what} behind", severity={"bytes": max(tensors, 0)}
    )
