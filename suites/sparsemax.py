"""Sparsemax's input maker, its count of work, and the peers that it is timed against."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import kernels
import refs

from .compiling import compile_for_each_shape


def inputs(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    dim: int = -1,
    scale: float = 1.0,
    offset: float = 0.0,
    masked: int = 0,
) -> dict[str, Any]:
    """Make an input of normal values times `scale`, plus `offset`, of which the first `masked` along `dim` are -inf.

    A smaller scale gives a larger support, and takes more rounds to find it.
    """
    x = torch.randn(*shape, dtype=dtype, device=device).mul_(scale).add_(offset)
    x.narrow(dim, 0, masked).fill_(-torch.inf)
    return {"input": x.requires_grad_(), "dim": dim}


def work(inputs: dict[str, Any], mode: str) -> tuple[int, int]:
    """Return the least FLOPs and bytes moved that sparsemax needs in this mode."""
    x = inputs["input"]
    flops_per_element, passes = {"forward": (5, 2), "backward": (3, 3), "full": (8, 5)}[mode]
    return flops_per_element * x.numel(), passes * x.nbytes


def module(input: torch.Tensor, dim: int) -> Callable[..., torch.Tensor]:
    """Return a function that takes `sparsemax`'s arguments, and runs the `Sparsemax` module in its place."""
    layer = kernels.Sparsemax(dim)
    return lambda input, dim: layer(input)


def compiled(**arguments: Any) -> Callable[..., torch.Tensor]:
    """Return the reference under torch.compile, as a peer to time."""
    return compile_for_each_shape(refs.sparsemax)


def liger(**arguments: Any) -> Callable[..., torch.Tensor]:
    """Return Liger-Kernel's sparsemax, as a peer to time."""
    from liger_kernel.transformers.functional import liger_sparsemax

    return liger_sparsemax
