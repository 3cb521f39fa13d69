"""Multi-token attention's input makers, its count of work, and the peers that it is timed against."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import kernels
import refs

from .compiling import compile_for_each_shape

IntOrPair = int | Sequence[int]


def _pair(value: IntOrPair) -> tuple[int, int]:
    """Return a pair of integers as a tuple, and one integer as a pair of itself."""
    return (value, value) if isinstance(value, int) else (value[0], value[1])


def inputs(
    length: int,
    dtype: torch.dtype,
    device: torch.device,
    batch: int = 2,
    channels: IntOrPair = 4,
    kernel_size: IntOrPair = 3,
    bias: bool = True,
    stride: IntOrPair = 1,
    padding: IntOrPair | None = None,
    dilation: IntOrPair = 1,
    groups: int = 1,
    scale: float = 1.0,
    offset: float = 0.0,
    sparse: bool = False,
) -> dict[str, Any]:
    """Make random arguments for `multi_token_attention`. The scores are normal values times `scale`, plus `offset`.

    A pair of `channels` is (in, out). Padding is centred by default.
    """
    in_channels, out_channels = _pair(channels)
    kernel_h, kernel_w = _pair(kernel_size)
    normal = partial(torch.randn, dtype=dtype, device=device)
    return {
        "scores": normal(batch, in_channels, length, length).mul_(scale).add_(offset).requires_grad_(),
        "weight": normal(out_channels, in_channels // groups, kernel_h, kernel_w).requires_grad_(),
        # Probabilities are about 1/length. Rounding a larger bias would hide their errors.
        "bias": normal(out_channels).mul_(4 / length).requires_grad_() if bias else None,
        "stride": _pair(stride),
        "padding": (kernel_h // 2, kernel_w // 2) if padding is None else _pair(padding),
        "dilation": _pair(dilation),
        "groups": groups,
        "sparse": sparse,
    }


sparse_inputs = partial(inputs, sparse=True)


def work(inputs: dict[str, Any], mode: str) -> tuple[int, int]:
    """Return the convolution's FLOPs and the least bytes moved in this mode.

    Only lower triangles are read, but whole results are written.
    """
    scores, weight = inputs["scores"], inputs["weight"]
    batch, in_channels, length, _ = scores.shape
    axes = zip(weight.shape[2:], inputs["stride"], inputs["padding"], inputs["dilation"], strict=True)
    out_h, out_w = ((length + 2 * p - d * (k - 1) - 1) // s + 1 for k, s, p, d in axes)
    visible_pixels = batch * sum(min(i + 1, out_w) for i in range(out_h))
    visible_scores = batch * in_channels * length * (length + 1) // 2

    forward = visible_scores + batch * len(weight) * out_h * out_w
    backward = visible_scores + visible_pixels * len(weight) + scores.numel()
    convolutions, elements = {"forward": (1, forward), "backward": (2, backward), "full": (3, forward + backward)}[mode]
    return convolutions * 2 * visible_pixels * weight.numel(), elements * scores.element_size()


def module(
    scores: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, **options: Any
) -> Callable[..., torch.Tensor]:
    """Return a function that takes `multi_token_attention`'s arguments, and runs the module in its place."""
    layer = kernels.MultiTokenAttention(
        scores.shape[1], len(weight), weight.shape[2:], bias=bias is not None, **options
    )

    def call(scores: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, **options: Any) -> torch.Tensor:
        """Run the module on the scores, with this weight and bias in place of its own parameters."""
        parameters = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
        return torch.func.functional_call(layer, parameters, (scores,), strict=True)

    return call


def compiled(**arguments: Any) -> Callable[..., torch.Tensor]:
    """Return the reference under torch.compile, as a peer to time."""
    return compile_for_each_shape(refs.multi_token_attention)


def liger(**arguments: Any) -> Callable[..., torch.Tensor]:
    """Return Liger-Kernel's multi-token attention, as a peer to time."""
    from liger_kernel.transformers.functional import liger_multi_token_attention

    return liger_multi_token_attention
