"""Multi-token attention as a function, with its autograd."""

from dataclasses import dataclass
from typing import Any

import torch

from .._compiling import custom_op_when_compiling, empty_contiguous_like
from .._launch import needs_grad, no_second_derivative, require_floats
from .._prepared import PreparedLaunch, cache_by_tensor_metadata
from .convolution import prepare_convolution, prepare_transposed_convolution
from .geometry import IntOrPair, as_pair, check_geometry
from .normalization import choose_vector_width, prepare_normalization_backward, prepare_row_statistics
from .parameter_gradients import ParameterGradients, prepare_parameter_gradients


@dataclass
class _PreparedCall:
    """The result shapes and all launches for one set of shapes, alignments and options."""

    out_shape: tuple[int, ...]
    statistics_shape: tuple[int, ...]
    row_statistics: PreparedLaunch
    convolve: PreparedLaunch
    convolve_transposed: PreparedLaunch
    normalization_backward: PreparedLaunch
    parameter_gradients: ParameterGradients


@cache_by_tensor_metadata
def _prepare(
    scores: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, sparse: bool, options: tuple[int, ...]
) -> _PreparedCall:
    """Validate the arguments, and prepare the launches of both the forward and the backward pass."""
    require_floats(scores=scores, weight=weight, bias=bias)
    geometry = check_geometry(scores, weight, bias, *options)
    vector = choose_vector_width(geometry, scores)
    return _PreparedCall(
        out_shape=(len(scores), len(weight), *geometry.out_size),
        statistics_shape=(*scores.shape[:3], 2),
        row_statistics=prepare_row_statistics(geometry, sparse, vector),
        convolve=prepare_convolution(geometry, bias is not None, sparse),
        convolve_transposed=prepare_transposed_convolution(geometry),
        normalization_backward=prepare_normalization_backward(geometry, sparse, vector),
        parameter_gradients=prepare_parameter_gradients(geometry, sparse),
    )


def _empty_results(
    scores: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, sparse: bool, options: list[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Allocate the output and the row statistics that `_forward` returns, for torch.compile to trace with."""
    out_size = check_geometry(scores, weight, bias, *options).out_size
    out = scores.new_empty((scores.shape[0], weight.shape[0], *out_size))
    return out, scores.new_empty((*scores.shape[:3], 2), dtype=torch.float32)


@custom_op_when_compiling("multi_token_attention", fake=_empty_results)
def _forward(
    scores: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, sparse: bool, options: list[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Compute multi-token attention without autograd. Return the output, and the row statistics for the backward pass.

    `options` is the number of groups, and then two numbers each for the stride, the padding and the dilation.
    """
    prepared = _prepare(scores, weight, bias, sparse, tuple(options))
    statistics = scores.new_empty(*prepared.statistics_shape, dtype=torch.float32)
    prepared.row_statistics(scores, statistics)
    if bias is None:
        bias = weight  # it is never read, and None would compile another kernel
    out = scores.new_empty(*prepared.out_shape)
    prepared.convolve(scores, statistics, weight, bias, out)
    return out, statistics


def _empty_gradients(scores: torch.Tensor, weight: torch.Tensor, *others: Any) -> list[torch.Tensor]:
    """Allocate the gradients that `_backward` returns for the same arguments, for torch.compile to trace with."""
    *_, for_scores, for_parameters = others
    gradients = []
    if for_scores:
        gradients.append(empty_contiguous_like(scores))
    if for_parameters:
        gradients += [empty_contiguous_like(weight), weight.new_empty(weight.shape[0])]
    return gradients


@custom_op_when_compiling("multi_token_attention_backward", fake=_empty_gradients)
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
    """Return the scores' gradient if `for_scores`, followed by the weight's and the bias's if `for_parameters`."""
    prepared = _prepare(scores, weight, None, sparse, tuple(options))
    parameter_gradients = prepared.parameter_gradients(scores, statistics, grad_out) if for_parameters else ()
    if not for_scores:
        return [*parameter_gradients]
    grad_scores = empty_contiguous_like(scores)
    prepared.convolve_transposed(grad_out, weight, grad_scores)
    prepared.normalization_backward(scores, statistics, grad_scores)
    return [grad_scores, *parameter_gradients]


class _MultiTokenAttentionFunction(torch.autograd.Function):
    """The autograd function of `multi_token_attention`."""

    @staticmethod
    def forward(
        ctx: Any,
        scores: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        sparse: bool,
        options: list[int],
    ) -> torch.Tensor:
        """Compute the output, and save the scores, the weight and the row statistics for the backward pass."""
        out, statistics = _forward(scores, weight, bias, sparse, options)
        ctx.save_for_backward(scores, weight, statistics)
        ctx.options = sparse, options
        return out

    @staticmethod
    @no_second_derivative
    def backward(ctx: Any, grad_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Return the gradients of those of the scores, the weight and the bias that need one, and None for the rest."""
        for_scores, for_weight, for_bias = ctx.needs_input_grad[:3]
        scores, weight, statistics = ctx.saved_tensors
        sparse, options = ctx.options
        for_parameters = for_weight or for_bias
        gradients = _backward(
            scores, weight, statistics, grad_out.contiguous(), sparse, options, for_scores, for_parameters
        )
        return (
            gradients[0] if for_scores else None,
            gradients[-2] if for_weight else None,
            gradients[-1] if for_bias else None,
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
    """Normalize the lower triangle of `scores` row by row, convolve it, and zero the result above the diagonal.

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
