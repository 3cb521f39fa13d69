"""The gradients of the weight and the bias.

A program owns a block of weights and a share of the output's rows. Each thread keeps that block's sums over its own
pixels in registers, and the shares are added in a fixed order afterwards, so results repeat exactly.
"""

import torch
import triton.language as tl

from .._launch import Pointer, Scalar, ceil_div, next_power_of_2
from .geometry import Geometry
from .normalization import load_probabilities, load_statistics
from .tiling import split_tile, tile_channels, tile_rows, unspecialized_jit

_WARPS = 4
_ROWS = tile_rows(on_gpu=_WARPS)
_COLS = 32  # so a warp has one row, and a thread one pixel
_MOST_SUMS_A_THREAD = 64
_MOST_LOADS_A_THREAD = 16
_PROGRAMS = 2048  # fills a large GPU several times over, and bounds the partial sums' memory


@unspecialized_jit
def _partial_gradients(
    scores_ptr: Pointer,
    statistics_ptr: Pointer,
    grad_out_ptr: Pointer,
    partials_ptr: Pointer,
    bands: Scalar,
    shares: Scalar,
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
    index, first_v = split_tile(tl.program_id(0), KERNEL_W, TAPS)
    index, u = split_tile(index, KERNEL_H, 1)
    index, first_in = split_tile(index, group_ins, INS)
    index, first_out = split_tile(index, group_outs, OUTS)
    share, group = split_tile(index, groups, 1)
    out_in_group = first_out + tl.arange(0, OUTS)[:, None, None, None]
    in_in_group = first_in + tl.arange(0, INS)[None, :, None, None]
    v = first_v + tl.arange(0, TAPS)[None, None, :, None]
    pixel = tl.arange(0, ROWS * COLS)[None, None, None, :]
    is_out, is_in, is_tap = out_in_group < group_outs, in_in_group < group_ins, v < KERNEL_W

    weight_sums = tl.full((OUTS, INS, TAPS, ROWS * COLS), 0.0, tl.float32)
    bias_sums = tl.full((OUTS, 1, 1, ROWS * COLS), 0.0, tl.float32)
    for band in range(share, bands, shares):
        batch, top = split_tile(bands - 1 - band, out_h, ROWS)  # the longest rows first
        batch_group = batch.to(tl.int64) * groups + group
        i = top + pixel // COLS
        out_width = tl.where(i < out_h, tl.minimum(i + 1, out_w), 0)
        out_row_ptr = grad_out_ptr + ((batch_group * group_outs + out_in_group) * out_h + i) * out_w
        row = i * STRIDE_H + u * DILATION_H - padding_h
        width = tl.where((row >= 0) & (row < length) & (i < out_h), row + 1, 0)
        flat_row = (batch_group * group_ins + in_in_group) * length + row
        peak, level = load_statistics(statistics_ptr, flat_row, is_in & (width > 0))
        row_ptr = scores_ptr + flat_row * length
        for left in range(0, tl.minimum(top + ROWS, out_w), COLS):
            j = left + pixel % COLS
            grad_out = tl.load(out_row_ptr + j, mask=is_out & (j < out_width), other=0.0).to(tl.float32)
            col = (j * STRIDE_W - padding_w).to(tl.int64) + v * DILATION_W
            visible = is_in & is_tap & (col.to(tl.uint32) < width.to(tl.uint32))  # negatives wrap round
            weight_sums += grad_out * load_probabilities(row_ptr + col, visible, peak, level, SPARSE)
            bias_sums += grad_out

    out_channels = groups.to(tl.int64) * group_outs
    weights = out_channels * group_ins * (KERNEL_H * KERNEL_W)
    share_ptr = partials_ptr + share * (weights + out_channels)
    out_channel = group.to(tl.int64) * group_outs + out_in_group
    offsets = ((out_channel * group_ins + in_in_group) * KERNEL_H + u) * KERNEL_W + v
    tl.store(share_ptr + offsets, tl.sum(weight_sums, axis=3, keep_dims=True), mask=is_out & is_in & is_tap)
    if first_in + u + first_v == 0:
        tl.store(share_ptr + weights + out_channel, tl.sum(bias_sums, axis=3, keep_dims=True), mask=is_out)


def parameter_gradients(
    scores: torch.Tensor, statistics: torch.Tensor, grad_out: torch.Tensor, geometry: Geometry, sparse: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight's and the bias's gradients, as float32 views of one buffer."""
    kernel_h, kernel_w = geometry.kernel_size
    outs, ins = tile_channels(geometry.group_outs), tile_channels(geometry.group_ins)
    taps = min(next_power_of_2(kernel_w), _MOST_SUMS_A_THREAD // (outs * ins), _MOST_LOADS_A_THREAD // ins)
    channel_blocks = geometry.groups * ceil_div(geometry.group_outs, outs) * ceil_div(geometry.group_ins, ins)
    blocks = channel_blocks * kernel_h * ceil_div(kernel_w, taps)
    bands = geometry.batch * ceil_div(geometry.out_size[0], _ROWS)
    shares = min(ceil_div(_PROGRAMS, blocks), bands)

    out_channels = geometry.groups * geometry.group_outs
    weights = out_channels * geometry.group_ins * kernel_h * kernel_w
    partials = torch.empty((shares, weights + out_channels), dtype=torch.float32, device=scores.device)
    arguments = (scores, statistics, grad_out, partials, bands, shares, *geometry.kernel_arguments(), sparse)
    _partial_gradients[(shares * blocks,)](*arguments, outs, ins, taps, _ROWS, _COLS, num_warps=_WARPS)
    sums = partials.sum(dim=0)
    return sums[:weights].view(out_channels, geometry.group_ins, kernel_h, kernel_w), sums[weights:]
