"""The functional form, and its place in autograd."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from .._launch import device_of, needs_grad, require_floats
from .convolution import convolve, convolve_transposed
from .geometry import Geometry, IntOrPair, checked_geometry
from .normalization import normalization_backward_, row_statistics
from .parameter_gradients import parameter_gradients


def _forward(
    scores: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, geometry: Geometry, sparse: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    with device_of(scores):
        statistics = row_statistics(scores, sparse)
        return convolve(scores, statistics, weight, bias, geometry, sparse), statistics


class _MultiTokenAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        scores: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        geometry: Geometry,
        sparse: bool,
    ) -> torch.Tensor:
        out, statistics = _forward(scores, weight, bias, geometry, sparse)
        ctx.save_for_backward(scores, weight, statistics)
        ctx.geometry, ctx.sparse = geometry, sparse
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        scores, weight, statistics = ctx.saved_tensors
        for_scores, for_weight, for_bias = ctx.needs_input_grad[:3]
        grad_out = grad_out.contiguous()
        grad_scores = grad_weight = grad_bias = None
        with device_of(scores):
            if for_weight or for_bias:
                weight_sums, bias_sums = parameter_gradients(scores, statistics, grad_out, ctx.geometry, ctx.sparse)
                grad_weight = weight_sums.to(weight.dtype, copy=True) if for_weight else None
                grad_bias = bias_sums.to(weight.dtype, copy=True) if for_bias else None
            if for_scores:
                grad_scores = convolve_transposed(grad_out, weight, ctx.geometry)
                normalization_backward_(grad_scores, scores, statistics, ctx.sparse)
        return grad_scores, grad_weight, grad_bias, None, None


def multi_token_attention(
    scores: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    sparse: bool = False,
) -> torch.Tensor:
    """Normalizes the lower triangle of `scores` row by row, convolves it, and zeroes the result above the diagonal.

    `scores` is [batch, channels, L, L], queries by keys, with any strides. `sparse` picks sparsemax over softmax. The
    other arguments and the result's shape are those of `torch.nn.functional.conv2d`. With centred padding, an output
    row depends on later rows of scores.
    """
    require_floats(scores=scores, weight=weight, bias=bias)
    geometry = checked_geometry(scores, weight, bias, stride, padding, dilation, groups)
    operands = (scores.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous())
    if needs_grad(*operands):
        return _MultiTokenAttentionFunction.apply(*operands, geometry, bool(sparse))
    return _forward(*operands, geometry, bool(sparse))[0]
