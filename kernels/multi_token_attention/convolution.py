"""The masked convolution of the probabilities, and its transpose.

Both are direct: a few channels leave tensor cores idle. A program is one warp that holds a few rows of results, each a
[channels, columns] tile. A loaded value serves several channels and rows, with no shared memory.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from .._launch import Pointer, Scalar, Tile, ceil_div
from .geometry import Geometry
from .normalization import probability_window
from .tiling import split_tile, tile_channels, tile_rows, unspecialized_jit

_COLS = 32  # 64 would be quicker on long rows, and slower than torch.compile on short ones
_TRANSPOSED_COLS = 64
_WIDEST_UNROLLED_KERNEL = 3


@triton.jit
def _slide(totals: tl.tuple, window: tl.tuple, taps_ptr: Pointer, TAP_STEP: tl.constexpr, is_channel: Tile) -> tl.tuple:
    """Adds one column of the filter: totals[a] += taps[u] · window[a + u] for each tap u."""
    for u in tl.static_range(len(window) - len(totals) + 1):
        tap = tl.load(taps_ptr + u * TAP_STEP, mask=is_channel, other=0.0).to(tl.float32)
        added: tl.tuple = ()
        for a in tl.static_range(len(totals)):
            added += (totals[a] + tap * window[a + u],)
        totals = added
    return totals


@unspecialized_jit
def _convolve(
    scores_ptr: Pointer,
    statistics_ptr: Pointer,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    out_ptr: Pointer,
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
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    index, left = split_tile(tl.num_programs(0) - 1 - tl.program_id(0), out_w, COLS)  # the longest rows first
    index, first_out = split_tile(index, group_outs, OUTS)
    batch_group, top = split_tile(index, out_h, ROWS)
    out_in_group = first_out + tl.arange(0, OUTS)[:, None]
    is_out = out_in_group < group_outs
    out_channel = batch_group % groups * group_outs + out_in_group
    j = left + tl.arange(0, COLS)[None, :].to(tl.int64)
    out_ptr += ((batch_group.to(tl.int64) * group_outs + out_in_group) * out_h + top) * out_w + j
    if left >= top + ROWS:
        for a in tl.static_range(ROWS):
            tl.store(out_ptr + a * out_w, 0.0, mask=is_out & (top + a < out_h) & (j < out_w))
        return

    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + out_channel, mask=is_out, other=0.0).to(tl.float32)
    totals = (tl.full((OUTS, COLS), 0.0, tl.float32),) * ROWS
    for in_in_group in range(group_ins):
        plane = batch_group.to(tl.int64) * group_ins + in_in_group
        filter_ptr = weight_ptr + (out_channel.to(tl.int64) * group_ins + in_in_group) * (KERNEL_H * KERNEL_W)
        for v in tl.range(KERNEL_W, loop_unroll_factor=UNROLL):
            corner = (plane, top * STRIDE_H - padding_h, j * STRIDE_W - padding_w + v * DILATION_W)
            window = probability_window(
                scores_ptr, statistics_ptr, length, corner, True, ROWS + KERNEL_H - 1, DILATION_H, SPARSE
            )
            totals = _slide(totals, window, filter_ptr + v, KERNEL_W, is_out)

    for a in tl.static_range(ROWS):
        total = tl.where(j <= top + a, totals[a] + bias, 0.0)
        tl.store(out_ptr + a * out_w, total, mask=is_out & (top + a < out_h) & (j < out_w))


@unspecialized_jit
def _convolve_transposed(
    grad_out_ptr: Pointer,
    weight_ptr: Pointer,
    grad_ptr: Pointer,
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
    INS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    index, left = split_tile(tl.num_programs(0) - 1 - tl.program_id(0), length, COLS)
    index, first_in = split_tile(index, group_ins, INS)
    batch_group, top = split_tile(index, length, ROWS)
    if left >= top + ROWS:
        return
    in_in_group = first_in + tl.arange(0, INS)[:, None]
    is_in = in_in_group < group_ins
    col = left + tl.arange(0, COLS)[None, :].to(tl.int64)

    totals = (tl.full((INS, COLS), 0.0, tl.float32),) * ROWS
    for out_in_group in range(group_outs):
        plane_ptr = grad_out_ptr + (batch_group.to(tl.int64) * group_outs + out_in_group) * out_h * out_w
        out_channel = (batch_group % groups * group_outs + out_in_group).to(tl.int64)
        last_taps_ptr = weight_ptr + ((out_channel * group_ins + in_in_group + 1) * KERNEL_H - 1) * KERNEL_W
        for v in tl.range(KERNEL_W, loop_unroll_factor=UNROLL):
            strided_j = col + padding_w - v * DILATION_W
            window: tl.tuple = ()
            for step in tl.static_range(1 - KERNEL_H, ROWS):
                strided_i = top + padding_h + step * DILATION_H
                i = strided_i // STRIDE_H
                is_output_row = (strided_i >= 0) & (strided_i % STRIDE_H == 0) & (i < out_h)
                strided_width = tl.where(is_output_row, tl.minimum(i + 1, out_w) * STRIDE_W, 0)
                visible = strided_j.to(tl.uint32) < strided_width.to(tl.uint32)  # negatives wrap round
                visible &= strided_j % STRIDE_W == 0
                row_ptr = plane_ptr + i.to(tl.int64) * out_w
                window += (tl.load(row_ptr + strided_j // STRIDE_W, mask=visible, other=0.0).to(tl.float32),)
            totals = _slide(totals, window, last_taps_ptr + v, -KERNEL_W, is_in)

    grad_ptr += ((batch_group.to(tl.int64) * group_ins + in_in_group) * length + top) * length + col
    for a in tl.static_range(ROWS):
        tl.store(grad_ptr + a * length, totals[a], mask=is_in & (top + a < length) & (col <= top + a))


def _launch(kernel: Any, geometry: Geometry, cols: int, result: torch.Tensor, *arguments: Any) -> None:
    batch, all_channels, height, width = result.shape
    channels, rows, kernel_w = all_channels // geometry.groups, tile_rows(geometry), geometry.kernel_size[1]
    tile = tile_channels(channels)
    tiles = ceil_div(channels, tile) * ceil_div(height, rows) * ceil_div(width, cols)
    unroll = kernel_w if kernel_w <= _WIDEST_UNROLLED_KERNEL else 1
    kernel[(batch * geometry.groups * tiles,)](*arguments, tile, rows, cols, unroll, num_warps=1)


def convolve(
    scores: torch.Tensor,
    statistics: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    geometry: Geometry,
    sparse: bool,
) -> torch.Tensor:
    out = torch.empty((geometry.batch, weight.shape[0], *geometry.out_size), dtype=scores.dtype, device=scores.device)
    arguments = (scores, statistics, weight, bias, out, *geometry.kernel_arguments(), sparse)
    _launch(_convolve, geometry, _COLS, out, *arguments)
    return out


def convolve_transposed(grad_out: torch.Tensor, weight: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """The probabilities' gradient. Above the diagonal it is left unwritten."""
    shape = (geometry.batch, geometry.groups * geometry.group_ins, geometry.length, geometry.length)
    grad = torch.empty(shape, dtype=grad_out.dtype, device=grad_out.device)
    arguments = (grad_out, weight, grad, *geometry.kernel_arguments())
    _launch(_convolve_transposed, geometry, _TRANSPOSED_COLS, grad, *arguments)
    return grad
