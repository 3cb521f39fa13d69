"""The masked convolution of the probabilities, and its transpose.

Both are direct: a few channels leave tensor cores idle. A program is one warp that holds a [channels, rows, columns]
tile, so each loaded value serves several channels and each weight serves several columns, with no shared memory.
"""

import torch
import triton.language as tl

from .._launch import Pointer, Scalar, ceil_div
from .geometry import Geometry
from .normalization import load_probabilities, load_statistics
from .tiling import split_tile, tile_channels, tile_rows, unspecialized_jit

_ROWS = tile_rows(on_gpu=1)
_COLS = 128
_WIDEST_UNROLLED_KERNEL = 7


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
    index, left = split_tile(tl.program_id(0), out_w, COLS)
    index, first_out = split_tile(index, group_outs, OUTS)
    batch_group, top = split_tile(index, out_h, ROWS)
    out_in_group = first_out + tl.arange(0, OUTS)[:, None, None]
    is_channel = out_in_group < group_outs
    out_channel = batch_group % groups * group_outs + out_in_group
    i = top + tl.arange(0, ROWS)[None, :, None]
    j = left + tl.arange(0, COLS)[None, None, :]

    total = tl.full((OUTS, ROWS, COLS), 0.0, tl.float32)
    if left < top + ROWS:
        first_col = j * STRIDE_W - padding_w
        filter_ptr = weight_ptr + out_channel.to(tl.int64) * group_ins * (KERNEL_H * KERNEL_W)
        for filter_row in range(group_ins * KERNEL_H):
            row = i * STRIDE_H + filter_row % KERNEL_H * DILATION_H - padding_h
            width = tl.where((row >= 0) & (row < length), row + 1, 0)
            flat_row = (batch_group.to(tl.int64) * group_ins + filter_row // KERNEL_H) * length + row
            peak, level = load_statistics(statistics_ptr, flat_row, width > 0)
            first_ptr = scores_ptr + flat_row * length + first_col
            for v in tl.range(KERNEL_W, loop_unroll_factor=UNROLL):
                visible = (first_col + v * DILATION_W).to(tl.uint32) < width.to(tl.uint32)  # negatives wrap round
                p = load_probabilities(first_ptr + v * DILATION_W, visible, peak, level, SPARSE)
                total += p * tl.load(filter_ptr + filter_row * KERNEL_W + v, mask=is_channel, other=0.0).to(tl.float32)
        if bias_ptr is not None:
            total += tl.load(bias_ptr + out_channel, mask=is_channel, other=0.0).to(tl.float32)

    offsets = ((batch_group.to(tl.int64) * group_outs + out_in_group) * out_h + i) * out_w + j
    tl.store(out_ptr + offsets, tl.where(j <= i, total, 0.0), mask=is_channel & (i < out_h) & (j < out_w))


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
    index, left = split_tile(tl.program_id(0), length, COLS)
    index, first_in = split_tile(index, group_ins, INS)
    batch_group, top = split_tile(index, length, ROWS)
    if left >= top + ROWS:
        return
    in_in_group = first_in + tl.arange(0, INS)[:, None, None]
    is_channel = in_in_group < group_ins
    row = top + tl.arange(0, ROWS)[None, :, None]
    col = left + tl.arange(0, COLS)[None, None, :]

    total = tl.full((INS, ROWS, COLS), 0.0, tl.float32)
    for filter_row in range(group_outs * KERNEL_H):
        out_in_group = filter_row // KERNEL_H
        u = filter_row % KERNEL_H
        strided_i = row + padding_h - u * DILATION_H
        i = strided_i // STRIDE_H
        is_output_row = (strided_i >= 0) & (strided_i % STRIDE_H == 0) & (i < out_h)
        strided_width = tl.where(is_output_row, tl.minimum(i + 1, out_w) * STRIDE_W, 0)
        row_ptr = grad_out_ptr + ((batch_group.to(tl.int64) * group_outs + out_in_group) * out_h + i) * out_w
        out_channel = (batch_group % groups * group_outs + out_in_group).to(tl.int64)
        taps_ptr = weight_ptr + ((out_channel * group_ins + in_in_group) * KERNEL_H + u) * KERNEL_W
        for v in tl.range(KERNEL_W, loop_unroll_factor=UNROLL):
            strided_j = (col + padding_w).to(tl.int64) - v * DILATION_W
            visible = strided_j.to(tl.uint32) < strided_width.to(tl.uint32)  # negatives wrap round
            visible &= strided_j % STRIDE_W == 0
            grad_out = tl.load(row_ptr + strided_j // STRIDE_W, mask=visible, other=0.0).to(tl.float32)
            total += grad_out * tl.load(taps_ptr + v, mask=is_channel, other=0.0).to(tl.float32)

    offsets = ((batch_group.to(tl.int64) * group_ins + in_in_group) * length + row) * length + col
    tl.store(grad_ptr + offsets, total, mask=is_channel & (row < length) & (col <= row))


def _tiling(geometry: Geometry, channels: int, height: int, width: int) -> tuple[tuple[int], tuple[int, ...]]:
    """The grid, and the kernels' last four arguments."""
    tile = tile_channels(channels)
    tiles = ceil_div(channels, tile) * ceil_div(height, _ROWS) * ceil_div(width, _COLS)
    kernel_w = geometry.kernel_size[1]
    unroll = kernel_w if kernel_w <= _WIDEST_UNROLLED_KERNEL else 1
    return (geometry.batch * geometry.groups * tiles,), (tile, _ROWS, _COLS, unroll)


def convolve(
    scores: torch.Tensor,
    statistics: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    geometry: Geometry,
    sparse: bool,
) -> torch.Tensor:
    out = torch.empty((geometry.batch, weight.shape[0], *geometry.out_size), dtype=scores.dtype, device=scores.device)
    grid, tile = _tiling(geometry, geometry.group_outs, *geometry.out_size)
    _convolve[grid](scores, statistics, weight, bias, out, *geometry.kernel_arguments(), sparse, *tile, num_warps=1)
    return out


def convolve_transposed(grad_out: torch.Tensor, weight: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """The probabilities' gradient. Above the diagonal it is left unwritten."""
    shape = (geometry.batch, geometry.groups * geometry.group_ins, geometry.length, geometry.length)
    grad = torch.empty(shape, dtype=grad_out.dtype, device=grad_out.device)
    grid, tile = _tiling(geometry, geometry.group_ins, geometry.length, geometry.length)
    _convolve_transposed[grid](grad_out, weight, grad, *geometry.kernel_arguments(), *tile, num_warps=1)
    return grad
