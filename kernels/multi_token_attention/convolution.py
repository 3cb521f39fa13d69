"""The masked convolution of the probabilities, and its transpose.

Both are direct: a few channels leave tensor cores idle. A program is one warp that holds a few rows of results, each a
[channels, columns] tile. A loaded value serves several channels and rows, with no shared memory.
"""

from typing import Any

import triton
import triton.language as tl

from .._launch import Pointer, Scalar, Tile, ceil_div, unspecialized_jit
from .._prepared import Launch
from .geometry import Geometry
from .normalization import probability_window
from .tiling import has_long_rows, split_tile, tile_channels, tile_rows

_EDGE_COLS = 32
_INSIDE_COLS = 64  # of long rows, most of whose tiles need no mask
_MOST_REGISTERS = 128  # on long rows, so that enough warps hide each other's loads
_WIDEST_UNROLLED_KERNEL = 3


@triton.jit
def _slide(totals: tl.tuple, window: tl.tuple, taps_ptr: Pointer, TAP_STEP: tl.constexpr) -> tl.tuple:
    """Adds one column of the filter: totals[a] += taps[u] · window[a + u] for each tap u."""
    for u in tl.static_range(len(window) - len(totals) + 1):
        tap = tl.load(taps_ptr + u * TAP_STEP).to(tl.float32)
        added: tl.tuple = ()
        for a in tl.static_range(len(totals)):
            added += (totals[a] + tap * window[a + u],)
        totals = added
    return totals


@triton.jit
def _is_inside(
    top: Scalar, left: Scalar, height: Scalar, width: Scalar, ROWS: tl.constexpr, COLS: tl.constexpr
) -> Scalar:
    """Whether a whole tile lies in the lower triangle of a plane."""
    return (left >= 0) & (left + COLS <= tl.minimum(top + 1, width)) & (top + ROWS <= height)


@triton.jit
def _convolve_tile(
    pointers: tl.tuple,
    sizes: tl.tuple,
    place: tl.tuple,
    j: Tile,
    FILTER: tl.constexpr,
    SPARSE: tl.constexpr,
    ROWS: tl.constexpr,
    UNROLL: tl.constexpr,
    IS_INSIDE: tl.constexpr,
) -> None:
    scores_ptr, statistics_ptr, filters_ptr, bias, out_ptr = pointers
    group_ins, length, out_h, out_w, padding_h, padding_w = sizes
    batch_group, top, is_out = place
    totals = (tl.full((is_out.shape[0], j.shape[1]), 0.0, tl.float32),) * ROWS
    for in_in_group in range(group_ins):
        plane = batch_group.to(tl.int64) * group_ins + in_in_group
        filter_ptr = filters_ptr + in_in_group * (FILTER.height * FILTER.width)
        for v in tl.range(FILTER.width, loop_unroll_factor=UNROLL):
            corner = plane, top * FILTER.stride_h - padding_h, j * FILTER.stride_w - padding_w + v * FILTER.dilation_w
            window = probability_window(
                scores_ptr,
                statistics_ptr,
                length,
                corner,
                ROWS + FILTER.height - 1,
                FILTER.dilation_h,
                SPARSE,
                IS_INSIDE,
            )
            totals = _slide(totals, window, filter_ptr + v, FILTER.width)

    for a in tl.static_range(ROWS):
        if IS_INSIDE:
            tl.store(out_ptr + a * out_w + j, totals[a] + bias, mask=is_out)
        else:
            total = tl.where(j <= top + a, totals[a] + bias, 0.0)
            tl.store(out_ptr + a * out_w + j, total, mask=is_out & (top + a < out_h) & (j < out_w))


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
    FILTER: tl.constexpr,
    has_bias: Scalar,
    SPARSE: tl.constexpr,
    OUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    EDGE_COLS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    index, left = split_tile(tl.num_programs(0) - 1 - tl.program_id(0), out_w, COLS)  # the longest rows first
    index, first_out = split_tile(index, group_outs, OUTS)
    batch_group, top = split_tile(index, out_h, ROWS)
    out_in_group = first_out + tl.arange(0, OUTS)[:, None]
    is_out = out_in_group < group_outs
    out_ptr += ((batch_group.to(tl.int64) * group_outs + out_in_group) * out_h + top) * out_w
    j = left + tl.arange(0, COLS)[None, :].to(tl.int64)
    if left >= top + ROWS:
        for a in tl.static_range(ROWS):
            tl.store(out_ptr + a * out_w + j, 0.0, mask=is_out & (top + a < out_h) & (j < out_w))
        return

    # Spare channels repeat the last one, so that the filter's loads need no mask.
    out_channel = (batch_group % groups * group_outs + tl.minimum(out_in_group, group_outs - 1)).to(tl.int64)
    bias = tl.load(bias_ptr + out_channel, mask=has_bias != 0, other=0.0).to(tl.float32)
    filters_ptr = weight_ptr + out_channel * group_ins * (FILTER.height * FILTER.width)
    pointers, place = (scores_ptr, statistics_ptr, filters_ptr, bias, out_ptr), (batch_group, top, is_out)
    sizes = group_ins, length, out_h, out_w, padding_h, padding_w
    if COLS > EDGE_COLS:  # only with a stride and dilation of 1
        reads_inside = _is_inside(
            top - padding_h, left - padding_w, length, length, ROWS + FILTER.height - 1, COLS + FILTER.width - 1
        )
        if reads_inside & _is_inside(top, left, out_h, out_w, ROWS, COLS):
            _convolve_tile(pointers, sizes, place, j, FILTER, SPARSE, ROWS, UNROLL, True)
            return
    for part in range(left, left + COLS, EDGE_COLS):
        edge = part + tl.arange(0, EDGE_COLS)[None, :].to(tl.int64)
        _convolve_tile(pointers, sizes, place, edge, FILTER, SPARSE, ROWS, UNROLL, False)


@triton.jit
def _transposed_tile(
    pointers: tl.tuple,
    sizes: tl.tuple,
    place: tl.tuple,
    col: Tile,
    FILTER: tl.constexpr,
    ROWS: tl.constexpr,
    UNROLL: tl.constexpr,
    IS_INSIDE: tl.constexpr,
) -> None:
    planes_ptr, last_taps_ptr, grad_ptr = pointers
    group_ins, group_outs, length, out_h, out_w, padding_h, padding_w = sizes
    top, is_in = place
    totals = (tl.full((is_in.shape[0], col.shape[1]), 0.0, tl.float32),) * ROWS
    for _ in range(group_outs):
        for v in tl.range(FILTER.width, loop_unroll_factor=UNROLL):
            strided_j = col + padding_w - v * FILTER.dilation_w
            window: tl.tuple = ()
            for step in tl.static_range(1 - FILTER.height, ROWS):
                strided_i = top + padding_h + step * FILTER.dilation_h
                i = strided_i // FILTER.stride_h
                value_ptr = planes_ptr + i.to(tl.int64) * out_w + strided_j // FILTER.stride_w
                if IS_INSIDE:
                    window += (tl.load(value_ptr).to(tl.float32),)
                else:
                    is_output_row = (strided_i >= 0) & (strided_i % FILTER.stride_h == 0) & (i < out_h)
                    strided_width = tl.where(is_output_row, tl.minimum(i + 1, out_w) * FILTER.stride_w, 0)
                    visible = strided_j.to(tl.uint32) < strided_width.to(tl.uint32)  # negatives wrap round
                    visible &= strided_j % FILTER.stride_w == 0
                    window += (tl.load(value_ptr, mask=visible, other=0.0).to(tl.float32),)
            totals = _slide(totals, window, last_taps_ptr + v, -FILTER.width)
        planes_ptr += out_h.to(tl.int64) * out_w
        last_taps_ptr += group_ins * (FILTER.height * FILTER.width)

    for a in tl.static_range(ROWS):
        is_wanted = is_in if IS_INSIDE else is_in & (top + a < length) & (col <= top + a)
        tl.store(grad_ptr + a * length + col, totals[a], mask=is_wanted)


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
    FILTER: tl.constexpr,
    INS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    EDGE_COLS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    index, left = split_tile(tl.num_programs(0) - 1 - tl.program_id(0), length, COLS)
    index, first_in = split_tile(index, group_ins, INS)
    batch_group, top = split_tile(index, length, ROWS)
    if left >= top + ROWS:
        return
    in_in_group = first_in + tl.arange(0, INS)[:, None]
    filters = (batch_group % groups * group_outs).to(tl.int64) * group_ins + tl.minimum(in_in_group + 1, group_ins)
    pointers = (
        grad_out_ptr + batch_group.to(tl.int64) * group_outs * out_h * out_w,
        weight_ptr + (filters * FILTER.height - 1) * FILTER.width,
        grad_ptr + ((batch_group.to(tl.int64) * group_ins + in_in_group) * length + top) * length,
    )
    sizes, place = (group_ins, group_outs, length, out_h, out_w, padding_h, padding_w), (top, in_in_group < group_ins)
    if COLS > EDGE_COLS:  # only with a stride and dilation of 1
        corner = top + padding_h + 1 - FILTER.height, left + padding_w + 1 - FILTER.width
        reads_inside = _is_inside(*corner, out_h, out_w, ROWS + FILTER.height - 1, COLS + FILTER.width - 1)
        if reads_inside & _is_inside(top, left, length, length, ROWS, COLS):
            col = left + tl.arange(0, COLS)[None, :].to(tl.int64)
            _transposed_tile(pointers, sizes, place, col, FILTER, ROWS, UNROLL, True)
            return
    for part in range(left, tl.minimum(left + COLS, top + ROWS), EDGE_COLS):
        edge = part + tl.arange(0, EDGE_COLS)[None, :].to(tl.int64)
        _transposed_tile(pointers, sizes, place, edge, FILTER, ROWS, UNROLL, False)


def _launch(kernel: Any, geometry: Geometry, channels: int, size: tuple[int, int], *constants: Any) -> Launch:
    rows, tile = tile_rows(geometry), tile_channels(channels)
    cols = _INSIDE_COLS if has_long_rows(geometry) and geometry.stride == geometry.dilation == (1, 1) else _EDGE_COLS
    tiles = ceil_div(channels, tile) * ceil_div(size[0], rows) * ceil_div(size[1], cols)
    unroll = kernel_w if (kernel_w := geometry.kernel_size[1]) <= _WIDEST_UNROLLED_KERNEL else 1
    registers = _MOST_REGISTERS if cols > _EDGE_COLS else None
    arguments = *geometry.kernel_arguments(), *constants, tile, rows, cols, _EDGE_COLS, unroll
    return Launch(kernel, geometry.batch * geometry.groups * tiles, *arguments, num_warps=1, maxnreg=registers)


def convolve(geometry: Geometry, has_bias: bool, sparse: bool) -> Launch:
    """From the scores, their statistics, the weight and the bias or any tensor like it, fill in the output."""
    return _launch(_convolve, geometry, geometry.group_outs, geometry.out_size, int(has_bias), sparse)


def convolve_transposed(geometry: Geometry) -> Launch:
    """From the output's gradient and the weight, fill in the probabilities' gradient below the diagonal."""
    return _launch(_convolve_transposed, geometry, geometry.group_ins, (geometry.length,) * 2)
