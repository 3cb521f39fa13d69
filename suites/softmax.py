"""Softmax's input maker, its count of work, and the peer that it is timed against."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import kernels


def inputs(
    rows: int | Sequence[int], cols: int, dtype: torch.dtype, device: torch.device, masked_cols: int = 0
) -> dict[str, Any]:
    """Make a normal random input of shape [*rows, cols], of which the first `masked_cols` columns are -inf."""
    leading = [rows] if isinstance(rows, int) else rows
    x = torch.randn(*leading, cols, dtype=dtype, device=device)
    x[..., :masked_cols] = -torch.inf
    return {"x": x.requires_grad_()}


def work(inputs: dict[str, Any], mode: str) -> tuple[int, int]:
    """Return the least FLOPs and bytes moved that softmax needs in this mode."""
    x = inputs["x"]
    flops_per_element, passes = {"forward": (5, 2), "backward": (4, 3), "full": (9, 5)}[mode]
    return flops_per_element * x.numel(), passes * x.nbytes


def module(x: torch.Tensor) -> Callable[..., torch.Tensor]:
    """Return the `Softmax` module, to be checked in place of the function."""
    return kernels.Softmax()


def liger(x: torch.Tensor) -> Callable[..., torch.Tensor]:
    """Return Liger-Kernel's softmax, as a peer to time."""
    from liger_kernel.transformers.softmax import LigerSoftmax

    return LigerSoftmax()
