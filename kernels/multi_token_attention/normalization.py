"""Causal softmax and sparsemax of the rows, kept as two numbers a row, and their gradients.

With z = score − peak, a probability is 2^(z·log₂e − level) for softmax and max(z − level, 0) for sparsemax. Adding the
two numbers into one would lose the level to rounding when the scores are large.
"""

import triton
import triton.language as tl

from .._launch import LOG2_E, Pointer, Scalar, Tile, unspecialized_jit
from .._prepared import Launch
from ..sparsemax import positive_part, streamed_threshold, support_mean
from .geometry import Geometry
from .tiling import Patch, has_long_rows

_COLS, _COLS_OF_LONG_ROWS = 256, 512


@triton.jit
def load_statistics(statistics_ptr: Pointer, flat_row: Tile) -> tuple[Tile, Tile]:
    peak_ptr = statistics_ptr + 2 * flat_row
    return tl.load(peak_ptr), tl.load(peak_ptr + 1)


@triton.jit
def _probabilities(scores: Tile, peak: Tile, level: Tile, SPARSE: tl.constexpr) -> Tile:
    z = scores.to(tl.float32) - peak
    return positive_part(z - level) if SPARSE else tl.exp2(z * LOG2_E - level)


@triton.jit
def load_probabilities(score_ptr: Pointer, visible: Tile, peak: Tile, level: Tile, SPARSE: tl.constexpr) -> Tile:
    return tl.where(visible, _probabilities(tl.load(score_ptr, mask=visible, other=0.0), peak, level, SPARSE), 0.0)


@triton.jit
def probability_window(
    scores_ptr: Pointer,
    statistics_ptr: Pointer,
    length: Scalar,
    corner: tl.tuple,
    FILTER: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    SPARSE: tl.constexpr,
) -> Patch:
    """A patch from the `corner`, which is (planes, row, columns), a dilation apart. Outside the triangle it is 0."""
    plane, top, left = corner
    window: Patch = ()
    for a in tl.static_range(ROWS):
        row = top + a * FILTER.dilation_h
        width = tl.where((row >= 0) & (row < length), row + 1, 0)
        flat_row = plane * length + top + a * FILTER.dilation_h
        peak, level = load_statistics(statistics_ptr, tl.where(width > 0, flat_row, 0))
        values: tl.tuple = ()
        for b in tl.static_range(COLS):
            col = left + b * FILTER.dilation_w
            visible = col.to(tl.uint32) < width.to(tl.uint32)  # negatives wrap round
            values += (load_probabilities(scores_ptr + flat_row * length + col, visible, peak, level, SPARSE),)
        window += (values,)
    return window


@triton.jit
def _causal_row(length: Scalar) -> tuple[Scalar, Scalar]:
    """This program's row, counted over all planes, and how many keys it sees."""
    flat_row = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest rows first
    return flat_row.to(tl.int64), flat_row % length + 1


@triton.jit
def _softmax_statistics(row_ptr: Pointer, width: Scalar, COLS: tl.constexpr) -> tuple[Tile, Tile]:
    peak = tl.full((1, 1), -float("inf"), tl.float32)
    totals = tl.full((1, COLS), 0.0, tl.float32)
    for start in range(0, width, COLS):
        col = start + tl.arange(0, COLS)[None, :]
        x = tl.load(row_ptr + col.to(tl.int64), mask=col < width, other=-float("inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(x, axis=1, keep_dims=True))
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)  # a row may begin with whole tiles of -inf
        totals = totals * tl.exp2((peak - shift) * LOG2_E) + tl.exp2((x - shift) * LOG2_E)
        peak = new_peak
    return peak, tl.log2(tl.sum(totals, axis=1, keep_dims=True))


@unspecialized_jit
def _row_statistics(
    scores_ptr: Pointer,
    statistics_ptr: Pointer,
    length: Scalar,
    SPARSE: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    flat_row, width = _causal_row(length)
    if SPARSE:
        peak, level = streamed_threshold(scores_ptr + flat_row * length, width, width, 1, 1, COLS)
    else:
        peak, level = _softmax_statistics(scores_ptr + flat_row * length, width, COLS)
    tl.store(statistics_ptr + 2 * flat_row, tl.sum(peak))
    tl.store(statistics_ptr + 2 * flat_row + 1, tl.sum(level))


@unspecialized_jit
def _normalization_backward(
    scores_ptr: Pointer,
    statistics_ptr: Pointer,
    grad_ptr: Pointer,
    length: Scalar,
    SPARSE: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    flat_row, width = _causal_row(length)
    peak, level = load_statistics(statistics_ptr, flat_row)
    lane = tl.arange(0, COLS)[None, :]
    score_ptr = scores_ptr + flat_row * length + lane
    grad_ptr += flat_row * length + lane

    totals = tl.full((1, COLS), 0.0, tl.float32)
    counts = tl.full((1, COLS), 0.0, tl.float32)
    for start in range(0, width, COLS):
        visible = lane < width - start
        p = load_probabilities(score_ptr + start, visible, peak, level, SPARSE)
        dp = tl.load(grad_ptr + start, mask=visible, other=0.0).to(tl.float32)
        if SPARSE:
            totals += tl.where(p > 0, dp, 0.0)
            counts += tl.where(p > 0, 1.0, 0.0)
        else:
            totals += p * dp
    mean = support_mean(totals, counts) if SPARSE else tl.sum(totals, axis=1, keep_dims=True)

    for start in range(0, length, COLS):
        visible = lane < width - start
        dx = tl.full((1, COLS), 0.0, tl.float32)
        if start < width:
            p = load_probabilities(score_ptr + start, visible, peak, level, SPARSE)
            centred = tl.load(grad_ptr + start, mask=visible, other=0.0).to(tl.float32) - mean
            dx = tl.where(p > 0, centred, 0.0) if SPARSE else tl.where(visible, p * centred, 0.0)
        tl.store(grad_ptr + start, dx, mask=lane < length - start)


def row_statistics(geometry: Geometry, sparse: bool) -> Launch:
    """From the scores, fill in each row's peak and level, as [batch, channels, L, 2]."""
    cols = _COLS_OF_LONG_ROWS if has_long_rows(geometry) else _COLS
    return Launch(_row_statistics, geometry.rows, geometry.length, sparse, cols, num_warps=1)


def normalization_backward(geometry: Geometry, sparse: bool) -> Launch:
    """Turn the probabilities' gradient, in a lower triangle, into the scores' gradient in the whole of its tensor."""
    cols = _COLS_OF_LONG_ROWS if has_long_rows(geometry) else _COLS
    return Launch(_normalization_backward, geometry.rows, geometry.length, sparse, cols, num_warps=cols // _COLS)
