"""The gradients of the weight and the bias.

A program owns a block of weights and a share of the output's rows. Each thread keeps that block's sums over its own
pixels in registers, and the shares are added in a fixed order afterwards, so results repeat exactly.
"""

import torch
import triton.language as tl

from .._launch import Pointer, Scalar, ceil_div
from .geometry import Geometry
from .normalization import probability_window
from .tiling import split_tile, tile_channels, tile_rows, unspecialized_jit

_COLS = 32  # a program is one warp, and a thread has one column
_MOST_TAPS = 4
_MOST_INS = 2  # with more, registers run out before a step's loads are all in flight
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
    KERNEL_H: tl.constexpr,
    KERNEL_W: tl.constexpr,
    STRIDE_H: tl.constexpr,
    STRIDE_W: tl.constexpr,
    DILATION_H: tl.constexpr,
    DILATION_W: tl.constexpr,
    SPARSE: tl.constexpr,
    OUTS: tl.constexpr,
    INS: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    index, v = split_tile(tl.program_id(0), KERNEL_W, 1)
    index, first_u = split_tile(index, KERNEL_H, TAPS)
    index, first_in = split_tile(index, group_ins, INS)
    index, first_out = split_tile(index, group_outs, OUTS)
    share, group = split_tile(index, groups, 1)
    out_in_group = first_out + tl.arange(0, OUTS)[:, None, None]
    in_in_group = first_in + tl.arange(0, INS)[None, :, None]
    is_out, is_in = out_in_group < group_outs, in_in_group < group_ins

    weight_sums = (tl.full((OUTS, INS, COLS), 0.0, tl.float32),) * TAPS
    bias_sums = tl.full((OUTS, 1, COLS), 0.0, tl.float32)
    for band in range(share // parts, bands, shares // parts):
        batch, top = split_tile(bands - 1 - band, out_h, ROWS)  # the longest rows first
        batch_group = batch.to(tl.int64) * groups + group
        top_ptr = grad_out_ptr + ((batch_group * group_outs + out_in_group) * out_h + top) * out_w
        plane, row = batch_group * group_ins + in_in_group, top * STRIDE_H + first_u * DILATION_H - padding_h
        end = tl.minimum(top + ROWS, out_w)
        span = (end + parts * COLS - 1) // (parts * COLS) * COLS
        for left in range(share % parts * span, tl.minimum((share % parts + 1) * span, end), COLS):
            j = left + tl.arange(0, COLS)[None, None, :].to(tl.int64)
            corner = (plane, row, j * STRIDE_W - padding_w + v * DILATION_W)
            window = probability_window(
                scores_ptr, statistics_ptr, length, corner, is_in, ROWS + TAPS - 1, DILATION_H, SPARSE
            )
            for a in tl.static_range(ROWS):
                width = tl.where(top + a < out_h, tl.minimum(top + a + 1, out_w), 0)
                visible = is_out & (j.to(tl.int32) < width)
                grad_out = tl.load(top_ptr + a * out_w + j, mask=visible, other=0.0).to(tl.float32)
                bias_sums += grad_out
                added: tl.tuple = ()
                for u in tl.static_range(TAPS):
                    added += (weight_sums[u] + grad_out * window[a + u],)
                weight_sums = added

    out_channel = group.to(tl.int64) * group_outs + out_in_group
    for u in tl.static_range(TAPS):
        weight = ((out_channel * group_ins + in_in_group) * KERNEL_H + first_u + u) * KERNEL_W + v
        is_weight = is_out & is_in & (first_u + u < KERNEL_H)
        tl.store(partials_ptr + weight * shares + share, tl.sum(weight_sums[u], 2, keep_dims=True), mask=is_weight)
    if first_in + first_u + v == 0:
        bias = groups.to(tl.int64) * group_outs * group_ins * (KERNEL_H * KERNEL_W) + out_channel
        tl.store(partials_ptr + bias * shares + share, tl.sum(bias_sums, 2, keep_dims=True), mask=is_out)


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


def parameter_gradients(
    scores: torch.Tensor, statistics: torch.Tensor, grad_out: torch.Tensor, geometry: Geometry, sparse: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight's and the bias's."""
    kernel_h, kernel_w = geometry.kernel_size
    outs, ins = tile_channels(geometry.group_outs), min(tile_channels(geometry.group_ins), _MOST_INS)
    rows = tile_rows(geometry)
    tap_blocks = ceil_div(kernel_h, _MOST_TAPS)
    taps = ceil_div(kernel_h, tap_blocks)
    channel_blocks = geometry.groups * ceil_div(geometry.group_outs, outs) * ceil_div(geometry.group_ins, ins)
    blocks = channel_blocks * tap_blocks * kernel_w
    bands = geometry.batch * ceil_div(geometry.out_size[0], rows)
    wanted = ceil_div(_PROGRAMS, blocks)
    parts = max(min(wanted // max(bands, 1), geometry.out_size[1] // _COLS), 1)  # too few bands are split by columns
    shares = min(wanted, bands) * parts

    bias = scores.new_empty(geometry.groups * geometry.group_outs)
    weight = scores.new_empty((len(bias), geometry.group_ins, kernel_h, kernel_w))
    partials = scores.new_empty((weight.numel() + len(bias), shares), dtype=torch.float32)
    arguments = (scores, statistics, grad_out, partials, bands, shares, parts, *geometry.kernel_arguments(), sparse)
    _partial_gradients[(shares * blocks,)](*arguments, outs, ins, taps, rows, _COLS, num_warps=1)
    _add_shares[(len(partials),)](partials, weight, bias, weight.numel(), shares, _SHARES_A_STEP)
    return weight, bias
