"""Copied into a project: an operator that waits rather than computes, and that is wrong or crashes for some cases."""

import ctypes
import time

import torch


def inputs(n: int, seconds: float, faulty: bool, device: torch.device) -> dict[str, object]:
    time.sleep(seconds)
    return {"x": torch.randn(8, device=device), "fault": n % 10 if faulty else 0}


def reference(x: torch.Tensor, fault: int) -> torch.Tensor:
    return x * 2


def kernel(x: torch.Tensor, fault: int) -> torch.Tensor:
    if fault == 7:
        ctypes.string_at(0)
    return x * (3 if fault == 3 else 2)
