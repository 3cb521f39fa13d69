"""The gradients of the weight and the bias.

A program owns a block of one input channel's weights, and a share of the output's rows. Each thread keeps that block's
sums over its own pixels in registers, and the shares are added in a fixed order afterwards, so results repeat exactly.
"""

import math

import torch
import triton.language as tl

from .._launch import Pointer, Scalar, ceil_div, unspecialized_jit
from .._prepared import Launch
from .geometry import Geometry
from .normalization import probability_window
from .tiling import THREADS, Patch, has_long_rows, patch_shape, split_tile, tile_channels

_PATCH_OF_LONG_ROWS = 2, 4
_MOST_REGISTERS = 128  # so that enough warps hide each other's loads
_MOST_TAPS, _MOST_TAPS_IN_ALL = 4, 9  # of one column of the filter, and of several
_SHARES_A_STEP = 1024
_PROGRAMS = 4096  # fills a large GPU several times over, and bounds the partial sums' memory


@unspecialized_jit
def _partial_gradients(
    scores_ptr: Pointer,
    statistics_ptr: Pointer,
    grad_out_ptr: Pointer,
    partials_ptr: Pointer,
    bands: Scalar,
    shares: Scalar,
    parts: Scalar,
    groups: Scalar,
    group_ins: Scalar,
    group_outs: Scalar,
    length: Scalar,
    out_h: Scalar,
    out_w: Scalar,
    padding_h: Scalar,
    padding_w: Scalar,
    FILTER: tl.constexpr,
    SPARSE: tl.constexpr,
    OUTS: tl.constexpr,
    TAPS: tl.constexpr,
    TAP_COLS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    index, first_v = split_tile(tl.program_id(0), FILTER.width, TAP_COLS)
    index, first_u = split_tile(index, FILTER.height, TAPS)
    index, in_in_group = split_tile(index, group_ins, 1)
    index, first_out = split_tile(index, group_outs, OUTS)
    share, group = split_tile(index, groups, 1)
    # Where no axis is contiguous, Triton 3.6 spreads the threads over the first.
    thread, out_in_group = tl.arange(0, THREADS)[:, None], first_out + tl.arange(0, OUTS)[None, :]
    is_out = out_in_group < group_outs
    # Spare channels repeat the last one, so that one mask serves all the channels' loads.
    out_in_group = tl.minimum(out_in_group, group_outs - 1)

    weight_sums = (tl.full((THREADS, OUTS), 0.0, tl.float32),) * (TAP_COLS * TAPS)
    bias_sums = tl.full((THREADS, OUTS), 0.0, tl.float32)
    for band in range(share // parts, bands, shares // parts):
        batch, top = split_tile(bands - 1 - band, out_h, ROWS)  # the longest rows first
        batch_group = batch.to(tl.int64) * groups + group
        top_ptr = grad_out_ptr + ((batch_group * group_outs + out_in_group) * out_h + top) * out_w
        plane = batch_group * group_ins + in_in_group
        row = top * FILTER.stride_h + first_u * FILTER.dilation_h - padding_h
        end = tl.minimum(top + ROWS, out_w)
        span = (end + parts * THREADS * COLS - 1) // (parts * THREADS * COLS) * (THREADS * COLS)
        for left in range(share % parts * span, tl.minimum((share % parts + 1) * span, end), THREADS * COLS):
            j = left + COLS * thread.to(tl.int64)
            grad_outs: Patch = ()
            for a in tl.static_range(ROWS):
                width = tl.where(top + a < out_h, tl.minimum(top + a + 1, out_w), 0)
                values: tl.tuple = ()
                for b in tl.static_range(COLS):
                    visible = (j + b).to(tl.int32) < width
                    values += (tl.load(top_ptr + a * out_w + j + b, mask=visible, other=0.0).to(tl.float32),)
                    bias_sums += values[b]
                grad_outs += (values,)
            corner = plane, row, j * FILTER.stride_w - padding_w + first_v * FILTER.dilation_w
            window = probability_window(
                scores_ptr, statistics_ptr, length, corner, FILTER, ROWS + TAPS - 1, COLS + TAP_COLS - 1, SPARSE
            )
            added: tl.tuple = ()
            for tap in tl.static_range(TAP_COLS * TAPS):
                sums = weight_sums[tap]
                for a in tl.static_range(ROWS):
                    for b in tl.static_range(COLS):
                        sums += grad_outs[a][b] * window[a + tap % TAPS][b + tap // TAPS]
                added += (sums,)
            weight_sums = added

    out_channel = group.to(tl.int64) * group_outs + out_in_group
    for tap in tl.static_range(TAP_COLS * TAPS):
        tap_row, tap_col = first_u + tap % TAPS, first_v + tap // TAPS
        weight = ((out_channel * group_ins + in_in_group) * FILTER.height + tap_row) * FILTER.width + tap_col
        is_weight = is_out & (tap_row < FILTER.height)
        tl.store(partials_ptr + weight * shares + share, tl.sum(weight_sums[tap], 0, keep_dims=True), mask=is_weight)
    if in_in_group + first_u + first_v == 0:
        bias = groups.to(tl.int64) * group_outs * group_ins * (FILTER.height * FILTER.width) + out_channel
        tl.store(partials_ptr + bias * shares + share, tl.sum(bias_sums, 0, keep_dims=True), mask=is_out)


@unspecialized_jit
def _add_shares(
    partials_ptr: Pointer, weight_ptr: Pointer, bias_ptr: Pointer, weights: Scalar, shares: Scalar, STEP: tl.constexpr
) -> None:
    parameter = tl.program_id(0).to(tl.int64)
    totals = tl.full((STEP,), 0.0, tl.float32)
    for first in range(0, shares, STEP):
        share = first + tl.arange(0, STEP)
        totals += tl.load(partials_ptr + parameter * shares + share, mask=share < shares, other=0.0)
    if parameter < weights:
        tl.store(weight_ptr + parameter, tl.sum(totals))
    else:
        tl.store(bias_ptr + (parameter - weights), tl.sum(totals))


class ParameterGradients:
    """Gives the weight's and the bias's."""

    def __init__(self, geometry: Geometry, sparse: bool) -> None:
        kernel_h, kernel_w = geometry.kernel_size
        outs = tile_channels(geometry.group_outs)
        (rows, cols), tap_blocks = patch_shape(geometry, _PATCH_OF_LONG_ROWS), ceil_div(kernel_h, _MOST_TAPS)
        taps = ceil_div(kernel_h, tap_blocks)
        tap_cols = kernel_w if has_long_rows(geometry) and taps * kernel_w <= _MOST_TAPS_IN_ALL else 1
        channel_blocks = geometry.groups * ceil_div(geometry.group_outs, outs) * geometry.group_ins
        blocks = channel_blocks * tap_blocks * kernel_w // tap_cols
        bands = geometry.batch * ceil_div(geometry.out_size[0], rows)
        wanted = ceil_div(_PROGRAMS, blocks)
        # Too few bands are split by columns.
        parts = max(min(wanted // max(bands, 1), geometry.out_size[1] // (THREADS.value * cols)), 1)
        shares = min(wanted, bands) * parts

        self._biases = geometry.groups * geometry.group_outs
        self._weight_shape = self._biases, geometry.group_ins, kernel_h, kernel_w
        weights = math.prod(self._weight_shape)
        self._partials_shape = weights + self._biases, shares
        arguments = bands, shares, parts, *geometry.kernel_arguments(), sparse, outs, taps, tap_cols, rows, cols
        self._partial = Launch(_partial_gradients, shares * blocks, *arguments, num_warps=1, maxnreg=_MOST_REGISTERS)
        self._add = Launch(_add_shares, weights + self._biases, weights, shares, _SHARES_A_STEP)

    def __call__(
        self, scores: torch.Tensor, statistics: torch.Tensor, grad_out: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self._partial(scores, statistics, grad_out, partials := statistics.new_empty(*self._partials_shape))
        self._add(partials, weight := scores.new_empty(*self._weight_shape), bias := scores.new_empty(self._biases))
        return weight, bias
