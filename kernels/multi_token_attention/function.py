"""The functional form, and its place in autograd."""

from typing import Any

import torch

from .._compiling import contiguous_like, opaque_to_compiler
from .._launch import needs_grad, no_second_derivative, require_floats
from .._prepared import once_for_each_form
from .convolution import convolve, convolve_transposed
from .geometry import IntOrPair, as_pair, checked_geometry
from .normalization import normalization_backward, row_statistics
from .parameter_gradients import ParameterGradients

_Pair = tuple[torch.Tensor, torch.Tensor]


class _Launches:
    """For arguments of one form. No kernel here depends on a tensor's alignment."""

    def __init__(
        self,
        scores: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        sparse: bool,
        options: tuple[int, ...],
    ) -> None:
        require_floats(scores=scores, weight=weight, bias=bias)
        geometry = checked_geometry(scores, weight, bias, *options)
        self.out_shape, self.statistics_shape = (len(scores), len(weight), *geometry.out_size), (*scores.shape[:3], 2)
        self.row_statistics, self.convolve = (
            row_statistics(geometry, sparse),
            convolve(geometry, bias is not None, sparse),
        )
        self.convolve_transposed = convolve_transposed(geometry)
        self.normalization_backward = normalization_backward(geometry, sparse)
        self.parameter_gradients = ParameterGradients(geometry, sparse)


_launches = once_for_each_form(_Launches)


def _empty_results(
    scores: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, _: bool, options: list[int]
) -> _Pair:
    out = scores.new_empty(
        (scores.shape[0], weight.shape[0], *checked_geometry(scores, weight, bias, *options).out_size)
    )
    return out, scores.new_empty((*scores.shape[:3], 2), dtype=torch.float32)


@opaque_to_compiler("multi_token_attention", fake=_empty_results)
def _forward(
    scores: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, sparse: bool, options: list[int]
) -> _Pair:
    launches = _launches(scores, weight, bias, sparse, tuple(options))
    launches.row_statistics(scores, statistics := scores.new_empty(*launches.statistics_shape, dtype=torch.float32))
    bias = weight if bias is None else bias  # never read, where None would compile another kernel
    launches.convolve(scores, statistics, weight, bias, out := scores.new_empty(*launches.out_shape))
    return out, statistics


def _empty_gradients(scores: torch.Tensor, weight: torch.Tensor, *others: Any) -> list[torch.Tensor]:
    *_, for_scores, for_parameters = others
    return [contiguous_like(scores)] * for_scores + [
        contiguous_like(weight),
        weight.new_empty(weight.shape[0]),
    ] * for_parameters


@opaque_to_compiler("multi_token_attention_backward", fake=_empty_gradients)
def _backward(
    scores: torch.Tensor,
    weight: torch.Tensor,
    statistics: torch.Tensor,
    grad_out: torch.Tensor,
    sparse: bool,
    options: list[int],
    for_scores: bool,
    for_parameters: bool,
) -> list[torch.Tensor]:
    """Give those that are wanted of the scores' gradient, and the weight's and the bias's."""
    launches = _launches(scores, weight, None, sparse, tuple(options))
    of_parameters = launches.parameter_gradients(scores, statistics, grad_out) if for_parameters else ()
    if not for_scores:
        return [*of_parameters]
    launches.convolve_transposed(grad_out, weight, grad_scores := contiguous_like(scores))
    launches.normalization_backward(scores, statistics, grad_scores)
    return [grad_scores, *of_parameters]


class _MultiTokenAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        scores: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        sparse: bool,
        options: list[int],
    ) -> torch.Tensor:
        out, statistics = _forward(scores, weight, bias, sparse, options)
        ctx.save_for_backward(scores, weight, statistics)
        ctx.options = sparse, options
        return out

    @staticmethod
    @no_second_derivative
    def backward(ctx: Any, grad_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        for_scores, for_weight, for_bias = ctx.needs_input_grad[:3]
        (scores, weight, statistics), (sparse, options) = ctx.saved_tensors, ctx.options
        wanted = for_scores, for_weight or for_bias
        found = _backward(scores, weight, statistics, grad_out.contiguous(), sparse, options, *wanted)
        return (
            found[0] if for_scores else None,
            found[-2] if for_weight else None,
            found[-1] if for_bias else None,
            None,
            None,
        )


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
    if not isinstance(groups, int):
        raise ValueError(f"groups must be an integer, got {groups!r}")
    options = [
        groups,
        *as_pair("stride", stride, 1),
        *as_pair("padding", padding, 0),
        *as_pair("dilation", dilation, 1),
    ]
    operands = (scores.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous())
    if needs_grad(*operands):
        return _MultiTokenAttentionFunction.apply(*operands, bool(sparse), options)
    return _forward(*operands, bool(sparse), options)[0]
