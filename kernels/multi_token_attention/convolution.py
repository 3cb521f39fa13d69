"""The masked convolution of the probabilities, and its transpose.

Both are direct: a few channels leave tensor cores idle. A program is one warp, and each of its threads holds a patch of
results for a few channels. A loaded value then serves several channels, rows and columns.
"""

from typing import Any

import triton
import triton.language as tl

from .._launch import Pointer, Scalar, Tile, ceil_div, unspecialized_jit
from .._prepared import PreparedLaunch
from .geometry import Geometry
from .normalization import load_probability_window
from .tiling import THREADS, Patch, patch_shape, split_tile, tile_channels

_WIDEST_WHOLE_FILTER = 3  # a wider one is taken a column at a time, which bounds the code and the registers
_PATCH_OF_LONG_ROWS = 4, 4
_MAX_REGISTERS = 128  # so that enough warps hide each other's loads


@triton.jit
def _accumulate_taps(
    totals: Patch, window: Patch, taps_ptr: Pointer, ROW_STEP: tl.constexpr, COL_STEP: tl.constexpr
) -> Patch:
    """Convolve a `window` of inputs with the filter weights (taps) at `taps_ptr`, and return `totals` plus the result.

    That is totals[a][b] + Σ taps[u, v] · window[a + u][b + v], over each tap that the window has room for. ROW_STEP and
    COL_STEP are the strides of the taps.
    """
    for u in tl.static_range(len(window) - len(totals) + 1):
        for v in tl.static_range(len(window[0]) - len(totals[0]) + 1):
            tap = tl.load(taps_ptr + u * ROW_STEP + v * COL_STEP).to(tl.float32)
            added: Patch = ()
            for a in tl.static_range(len(totals)):
                row: tl.tuple = ()
                for b in tl.static_range(len(totals[a])):
                    row += (totals[a][b] + tap * window[a + u][b + v],)
                added += (row,)
            totals = added
    return totals


@triton.jit
def _interleave_columns(row: tl.tuple) -> Tile:
    """Interleave the 1, 2 or 4 tensors in `row` element by element, into one tensor that can be stored contiguously.

    Each holds one of the adjacent output columns that every thread computes.
    """
    if len(row) == 4:
        row = tl.interleave(row[0], row[2]), tl.interleave(row[1], row[3])
    return tl.interleave(row[0], row[1]) if len(row) == 2 else row[0]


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
    PADDING_W: tl.constexpr,  # a row's loads then share one address, which saves spills
    FILTER: tl.constexpr,
    has_bias: Scalar,
    SPARSE: tl.constexpr,
    STORED_AT_ONCE: tl.constexpr,
    OUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    TAP_COLS: tl.constexpr,
) -> None:
    """Compute one tile of the output: convolve the probabilities, add the bias, and store 0 above the diagonal.

    The probabilities are rebuilt from the scores and their row statistics as they are loaded.
    """
    index, left = split_tile(tl.num_programs(0) - 1 - tl.program_id(0), out_w, THREADS * COLS)  # longest rows first
    index, first_out = split_tile(index, group_outs, OUTS)
    batch_group, top = split_tile(index, out_h, ROWS)
    out_in_group = first_out + tl.arange(0, OUTS)[:, None]
    # Spare channels repeat the last one, so that the filter's loads need no mask.
    out_channel = (batch_group % groups * group_outs + tl.minimum(out_in_group, group_outs - 1)).to(tl.int64)
    bias = tl.load(bias_ptr + out_channel, mask=has_bias != 0, other=0.0).to(tl.float32)
    filter_ptr = weight_ptr + out_channel * group_ins * (FILTER.height * FILTER.width)
    first_row = top * FILTER.stride_h - padding_h
    first_col = (left + COLS * tl.arange(0, THREADS)[None, :].to(tl.int64)) * FILTER.stride_w - PADDING_W

    totals = ((tl.full((OUTS, THREADS), 0.0, tl.float32),) * COLS,) * ROWS
    for in_in_group in range(tl.where(left < top + ROWS, group_ins, 0)):  # above the diagonal, zeros are stored
        plane = batch_group.to(tl.int64) * group_ins + in_in_group
        for v in range(0, FILTER.width, TAP_COLS):
            corner = plane, first_row, first_col + v * FILTER.dilation_w
            window = load_probability_window(
                scores_ptr,
                statistics_ptr,
                length,
                corner,
                FILTER,
                ROWS + FILTER.height - 1,
                COLS + TAP_COLS - 1,
                SPARSE,
            )
            totals = _accumulate_taps(totals, window, filter_ptr + v, FILTER.width, 1)
        filter_ptr += FILTER.height * FILTER.width

    out_w = out_w // STORED_AT_ONCE * STORED_AT_ONCE  # the same value, which the compiler now knows to be a multiple
    j = left + tl.arange(0, THREADS * COLS)[None, :].to(tl.int64)
    out_ptr += ((batch_group.to(tl.int64) * group_outs + out_in_group) * out_h + top) * out_w + j
    out_ptr = tl.multiple_of(out_ptr, (1, STORED_AT_ONCE * out_ptr.dtype.element_ty.itemsize))
    is_wanted = (out_in_group < group_outs) & (j < out_w)
    for a in tl.static_range(ROWS):
        total = tl.where(j <= top + a, _interleave_columns(totals[a]) + bias, 0.0)
        tl.store(out_ptr + a * out_w, total, mask=is_wanted & (top + a < out_h))


@triton.jit
def _load_gradient_window(
    plane_ptr: Pointer,
    out_h: Scalar,
    out_w: Scalar,
    corner: tl.tuple,
    FILTER: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> Patch:
    """Load ROWS × COLS values of a convolution's output gradient, as the window that the transposed convolution reads.

    The gradient is read as if zeros were inserted between its values to undo the stride, and is 0 outside the lower
    triangle. The window starts at `corner`, and its values lie a dilation apart.
    """
    window: Patch = ()
    for a in tl.static_range(ROWS):
        strided_i = corner[0] + a * FILTER.dilation_h
        i = strided_i // FILTER.stride_h
        is_output_row = (strided_i >= 0) & (strided_i % FILTER.stride_h == 0) & (i < out_h)
        strided_width = tl.where(is_output_row, tl.minimum(i + 1, out_w) * FILTER.stride_w, 0)
        row: tl.tuple = ()
        for b in tl.static_range(COLS):
            strided_j = corner[1] + b * FILTER.dilation_w
            visible = strided_j.to(tl.uint32) < strided_width.to(tl.uint32)  # negatives wrap round
            visible &= strided_j % FILTER.stride_w == 0
            value_ptr = plane_ptr + i.to(tl.int64) * out_w + strided_j // FILTER.stride_w
            row += (tl.load(value_ptr, mask=visible, other=0.0).to(tl.float32),)
        window += (row,)
    return window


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
    STORED_AT_ONCE: tl.constexpr,
    INS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    TAP_COLS: tl.constexpr,
) -> None:
    """Compute one tile of the probabilities' gradient, by convolving the output's gradient with the flipped filter.

    Only the lower triangle is stored, with the rest of each vector that the diagonal cuts.
    """
    # The kernels before and after this one go from the last row to the first, so each begins with what is still in L2.
    index, left = split_tile(tl.program_id(0), length, THREADS * COLS)
    index, first_in = split_tile(index, group_ins, INS)
    batch_group, top = split_tile(index, length, ROWS)
    if left >= top + ROWS:
        return
    in_in_group = first_in + tl.arange(0, INS)[:, None]
    filters = (batch_group % groups * group_outs).to(tl.int64) * group_ins + tl.minimum(in_in_group + 1, group_ins)
    last_tap_ptr = weight_ptr + filters * (FILTER.height * FILTER.width) - 1  # the filter is taken back to front
    plane_ptr = grad_out_ptr + batch_group.to(tl.int64) * group_outs * out_h * out_w
    first_row = top + padding_h - (FILTER.height - 1) * FILTER.dilation_h
    first_col = left + COLS * tl.arange(0, THREADS)[None, :].to(tl.int64)
    first_col += padding_w - (FILTER.width - 1) * FILTER.dilation_w

    totals = ((tl.full((INS, THREADS), 0.0, tl.float32),) * COLS,) * ROWS
    for _ in range(group_outs):
        for v in range(0, FILTER.width, TAP_COLS):
            corner = first_row, first_col + v * FILTER.dilation_w
            window = _load_gradient_window(
                plane_ptr, out_h, out_w, corner, FILTER, ROWS + FILTER.height - 1, COLS + TAP_COLS - 1
            )
            totals = _accumulate_taps(totals, window, last_tap_ptr - v, -FILTER.width, -1)
        plane_ptr += out_h.to(tl.int64) * out_w
        last_tap_ptr += group_ins * (FILTER.height * FILTER.width)

    length = length // STORED_AT_ONCE * STORED_AT_ONCE  # the same value, which the compiler now knows to be a multiple
    col = left + tl.arange(0, THREADS * COLS)[None, :].to(tl.int64)
    grad_ptr += ((batch_group.to(tl.int64) * group_ins + in_in_group) * length + top) * length + col
    grad_ptr = tl.multiple_of(grad_ptr, (1, STORED_AT_ONCE * grad_ptr.dtype.element_ty.itemsize))
    for a in tl.static_range(ROWS):
        width = (top + a + STORED_AT_ONCE) // STORED_AT_ONCE * STORED_AT_ONCE
        is_wanted = (in_in_group < group_ins) & (top + a < length) & (col < width)
        tl.store(grad_ptr + a * length, _interleave_columns(totals[a]), mask=is_wanted)


def _prepare_launch(
    kernel: Any, geometry: Geometry, channels: int, size: tuple[int, int], **arguments: Any
) -> PreparedLaunch:
    """Choose tiles and a grid for the convolution `kernel` or its transpose, and return a callable that launches it.

    The kernel's result has `channels` channels in each convolution group, each of height and width `size`.
    """
    rows, cols = patch_shape(geometry, _PATCH_OF_LONG_ROWS)
    channel_tiles = ceil_div(channels, tile_channels(channels))
    tiles = channel_tiles * ceil_div(size[0], rows) * ceil_div(size[1], THREADS.value * cols)
    filter_width = geometry.kernel_size[1]
    return PreparedLaunch(
        kernel,
        geometry.batch * geometry.groups * tiles,
        *geometry.kernel_arguments(),
        ROWS=rows,
        COLS=cols,
        STORED_AT_ONCE=cols if size[1] % cols == 0 else 1,
        TAP_COLS=filter_width if filter_width <= _WIDEST_WHOLE_FILTER else 1,
        num_warps=1,
        maxnreg=_MAX_REGISTERS,
        **arguments,
    )


def prepare_convolution(geometry: Geometry, has_bias: bool, sparse: bool) -> PreparedLaunch:
    """Return the launch that computes the output, to be called with (scores, statistics, weight, bias, out).

    Without a bias, any tensor of its dtype takes its place.
    """
    return _prepare_launch(
        _convolve,
        geometry,
        geometry.group_outs,
        geometry.out_size,
        has_bias=int(has_bias),
        SPARSE=sparse,
        OUTS=tile_channels(geometry.group_outs),
    )


def prepare_transposed_convolution(geometry: Geometry) -> PreparedLaunch:
    """Return the launch that computes the probabilities' gradient, to be called with (grad_out, weight, grad).

    Above the diagonal, it leaves `grad` undefined.
    """
    size = geometry.length, geometry.length
    return _prepare_launch(
        _convolve_transposed, geometry, geometry.group_ins, size, INS=tile_channels(geometry.group_ins)
    )
