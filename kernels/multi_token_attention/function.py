"""The functional form, and its place in autograd."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from .._compiling import contiguous_like, opaque_to_compiler
from .._launch import device_of, needs_grad, require_floats
from .convolution import convolve, convolve_transposed
from .geometry import Geometry, IntOrPair, checked_geometry
from .normalization import normalization_backward_, row_statistics
from .parameter_gradients import parameter_gradients

_Pair = tuple[torch.Tensor, torch.Tensor]


def _empty_results(scores: torch.Tensor, weight: torch.Tensor, _: Any, sizes: list[int], *__: Any) -> _Pair:
    out = scores.new_empty((len(scores), len(weight), *Geometry.unflattened(sizes).out_size))
    return out, scores.new_empty((*scores.shape[:3], 2), dtype=torch.float32)


@opaque_to_compiler("multi_token_attention", fake=_empty_results)
def _forward(
    scores: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, sizes: list[int], sparse: bool
) -> _Pair:
    with device_of(scores):
        statistics = row_statistics(scores, sparse)
        return convolve(scores, statistics, weight, bias, Geometry.unflattened(sizes), sparse), statistics


@opaque_to_compiler("multi_token_attention_to_scores", fake=contiguous_like)
def _to_scores(
    scores: torch.Tensor,
    weight: torch.Tensor,
    statistics: torch.Tensor,
    grad_out: torch.Tensor,
    sizes: list[int],
    sparse: bool,
) -> torch.Tensor:
    with device_of(scores):
        grad_scores = convolve_transposed(grad_out, weight, Geometry.unflattened(sizes))
        normalization_backward_(grad_scores, scores, statistics, sparse)
    return grad_scores


def _empty_parameters(scores: torch.Tensor, weight: torch.Tensor, *_: Any) -> _Pair:
    return contiguous_like(weight), weight.new_empty(len(weight))


@opaque_to_compiler("multi_token_attention_to_parameters", fake=_empty_parameters)
def _to_parameters(
    scores: torch.Tensor,
    weight: torch.Tensor,
    statistics: torch.Tensor,
    grad_out: torch.Tensor,
    sizes: list[int],
    sparse: bool,
) -> _Pair:
    with device_of(scores):
        return parameter_gradients(scores, statistics, grad_out, Geometry.unflattened(sizes), sparse)


class _MultiTokenAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, sizes: list[int], sparse: bool
    ) -> torch.Tensor:
        out, statistics = _forward(scores, weight, bias, sizes, sparse)
        ctx.save_for_backward(scores, weight, statistics)
        ctx.sizes, ctx.sparse = sizes, sparse
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        for_scores, for_weight, for_bias = ctx.needs_input_grad[:3]
        scores, weight, statistics = ctx.saved_tensors
        arguments = (scores, weight, statistics, grad_out.contiguous(), ctx.sizes, ctx.sparse)
        grad_weight, grad_bias = _to_parameters(*arguments) if for_weight or for_bias else (None, None)
        grad_scores = _to_scores(*arguments) if for_scores else None
        return grad_scores, grad_weight if for_weight else None, grad_bias if for_bias else None, None, None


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
    sizes = checked_geometry(scores, weight, bias, stride, padding, dilation, groups).flattened()
    operands = (scores.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous())
    if needs_grad(*operands):
        return _MultiTokenAttentionFunction.apply(*operands, sizes, bool(sparse))
    return _forward(*operands, sizes, bool(sparse))[0]
