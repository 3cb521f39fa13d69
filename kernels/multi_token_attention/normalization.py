"""Causal softmax and sparsemax of the rows, kept as two numbers a row, and their gradients.

With z = score − peak, a probability is 2^(z·log₂e − level) for softmax and max(z − level, 0) for sparsemax. Adding the
two numbers into one would lose the level to rounding when the scores are large.
"""

import torch
import triton
import triton.language as tl

from .._launch import LOG2_E, Pointer, Scalar, Tile, ceil_div
from ..sparsemax import positive_part, streamed_threshold, support_mean
from .tiling import split_tile, unspecialized_jit

_ROWS = 1
_COLS = 256


@triton.jit
def load_statistics(statistics_ptr: Pointer, flat_row: Tile, inside: Tile) -> tuple[Tile, Tile]:
    peak_ptr = statistics_ptr + 2 * flat_row
    return tl.load(peak_ptr, mask=inside, other=0.0), tl.load(peak_ptr + 1, mask=inside, other=0.0)


@triton.jit
def load_probabilities(score_ptr: Pointer, visible: Tile, peak: Tile, level: Tile, SPARSE: tl.constexpr) -> Tile:
    z = tl.load(score_ptr, mask=visible, other=-float("inf")).to(tl.float32) - peak
    return tl.where(visible, positive_part(z - level) if SPARSE else tl.exp2(z * LOG2_E - level), 0.0)


@triton.jit
def probability_window(
    scores_ptr: Pointer,
    statistics_ptr: Pointer,
    length: Scalar,
    corner: tl.tuple,
    is_plane: Tile,
    ROWS: tl.constexpr,
    ROW_STEP: tl.constexpr,
    SPARSE: tl.constexpr,
) -> tl.tuple:
    """A tile for each of ROWS rows from the `corner`, which is (planes, row, columns). Outside the triangle it is 0."""
    plane, top, col = corner
    window: tl.tuple = ()
    for step in tl.static_range(ROWS):
        row = top + step * ROW_STEP
        width = tl.where((row >= 0) & (row < length), row + 1, 0)
        flat_row = plane * length + top + step * ROW_STEP
        peak, level = load_statistics(statistics_ptr, flat_row, is_plane & (width > 0))
        visible = is_plane & (col.to(tl.uint32) < width.to(tl.uint32))  # negatives wrap round
        window += (load_probabilities(scores_ptr + flat_row * length + col, visible, peak, level, SPARSE),)
    return window


@triton.jit
def _causal_rows(length: Scalar, ROWS: tl.constexpr) -> tuple[Tile, Tile, Scalar]:
    """This program's rows, counted over all planes, how many keys each sees (0 past the plane's end), and the most."""
    plane, top = split_tile(tl.num_programs(0) - 1 - tl.program_id(0), length, ROWS)  # the longest rows first
    row = top + tl.arange(0, ROWS)[:, None]
    return plane.to(tl.int64) * length + row, tl.where(row < length, row + 1, 0), tl.minimum(top + ROWS, length)


@triton.jit
def _softmax_statistics(
    row_ptr: Pointer, width: Tile, widest: Scalar, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tuple[Tile, Tile]:
    peak = tl.full((ROWS, 1), -float("inf"), tl.float32)
    totals = tl.full((ROWS, COLS), 0.0, tl.float32)
    for start in range(0, widest, COLS):
        col = start + tl.arange(0, COLS)[None, :]
        x = tl.load(row_ptr + col.to(tl.int64), mask=col < width, other=-float("inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(x, axis=1, keep_dims=True))
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)  # a row may begin with whole tiles of -inf
        totals = totals * tl.exp2((peak - shift) * LOG2_E) + tl.exp2((x - shift) * LOG2_E)
        peak = new_peak
    return peak, tl.log2(tl.where(width > 0, tl.sum(totals, axis=1, keep_dims=True), 1.0))


@unspecialized_jit
def _row_statistics(
    scores_ptr: Pointer,
    statistics_ptr: Pointer,
    length: Scalar,
    SPARSE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    flat_row, width, widest = _causal_rows(length, ROWS)
    if SPARSE:
        peak, level = streamed_threshold(scores_ptr + flat_row * length, width, widest, 1, ROWS, COLS)
    else:
        peak, level = _softmax_statistics(scores_ptr + flat_row * length, width, widest, ROWS, COLS)
    tl.store(statistics_ptr + 2 * flat_row, peak, mask=width > 0)
    tl.store(statistics_ptr + 2 * flat_row + 1, level, mask=width > 0)


@unspecialized_jit
def _normalization_backward(
    scores_ptr: Pointer,
    statistics_ptr: Pointer,
    grad_ptr: Pointer,
    length: Scalar,
    SPARSE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    flat_row, width, widest = _causal_rows(length, ROWS)
    peak, level = load_statistics(statistics_ptr, flat_row, width > 0)
    lane = tl.arange(0, COLS)[None, :]
    score_ptr = scores_ptr + flat_row * length + lane
    grad_ptr += flat_row * length + lane

    totals = tl.full((ROWS, COLS), 0.0, tl.float32)
    counts = tl.full((ROWS, COLS), 0.0, tl.float32)
    for start in range(0, widest, COLS):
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
        dx = tl.full((ROWS, COLS), 0.0, tl.float32)
        if start < widest:
            p = load_probabilities(score_ptr + start, visible, peak, level, SPARSE)
            centred = tl.load(grad_ptr + start, mask=visible, other=0.0).to(tl.float32) - mean
            dx = tl.where(p > 0, centred, 0.0) if SPARSE else tl.where(visible, p * centred, 0.0)
        tl.store(grad_ptr + start, dx, mask=(width > 0) & (lane < length - start))


def _grid(scores: torch.Tensor) -> tuple[int]:
    batch, channels, length, _ = scores.shape
    return (batch * channels * ceil_div(length, _ROWS),)


def row_statistics(scores: torch.Tensor, sparse: bool) -> torch.Tensor:
    """Each row's peak and level, as [batch, channels, L, 2]."""
    statistics = torch.empty((*scores.shape[:3], 2), dtype=torch.float32, device=scores.device)
    _row_statistics[_grid(scores)](scores, statistics, scores.shape[3], sparse, _ROWS, _COLS, num_warps=1)
    return statistics


def normalization_backward_(grad: torch.Tensor, scores: torch.Tensor, statistics: torch.Tensor, sparse: bool) -> None:
    """Turns the probabilities' gradient, in the lower triangle of `grad`, into the scores' gradient in all of it."""
    _normalization_backward[_grid(scores)](scores, statistics, grad, scores.shape[3], sparse, _ROWS, _COLS, num_warps=1)
