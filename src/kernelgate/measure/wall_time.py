"""The whole call on the host's clock: what launch overhead and host syncs cost."""

import time
from collections.abc import Callable

import torch

from ..harness.interpreter.fidelity import ledger
from .workload import Call


def wall_us(prepare: Callable[[], Call], device: torch.device) -> float:
    """One sample. Time spent inside Triton's interpreter says nothing about a GPU, and is left out."""
    call = prepare()
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronize()
    interpreted, started = ledger.seconds, time.perf_counter()
    returned = call()
    synchronize()
    elapsed = time.perf_counter() - started
    del returned  # held until now, so that freeing it is not timed
    return max(elapsed - (ledger.seconds - interpreted), 0.0) * 1e6
