"""Causal softmax and sparsemax of the rows, kept as two statistics for each row, and their gradients.

The statistics are the row's maximum and its level. With z = score − maximum, a probability is 2^(z·log₂e − level) for
softmax and max(z − level, 0) for sparsemax. Adding the two numbers into one would lose the level to rounding when the
scores are large.
"""

import torch
import triton
import triton.language as tl

from .._launch import LOG2_E, Pointer, Scalar, Tile, unspecialized_jit
from .._prepared import PreparedLaunch
from ..sparsemax import find_threshold_streamed, positive_part, support_mean
from .geometry import Geometry
from .tiling import Patch, has_long_rows

_COLS = 256
_COLS_OF_LONG_ROWS = 512
_VECTOR_BYTES = 16


@triton.jit
def load_statistics(statistics_ptr: Pointer, flat_row: Tile) -> tuple[Tile, Tile]:
    """Load the two numbers that turn a row's scores into probabilities: the row's maximum, and its normaliser.

    That is log₂ of Σ exp(score − maximum) for softmax, and the threshold for sparsemax.
    """
    max_ptr = statistics_ptr + 2 * flat_row
    return tl.load(max_ptr), tl.load(max_ptr + 1)


@triton.jit
def _probabilities(scores: Tile, row_max: Tile, level: Tile, SPARSE: tl.constexpr) -> Tile:
    """Turn scores into softmax or, if SPARSE, sparsemax probabilities, given their row's statistics.

    `level` is log₂ of Σ exp(score − row_max) for softmax, and the threshold for sparsemax.
    """
    z = scores.to(tl.float32) - row_max
    return positive_part(z - level) if SPARSE else tl.exp2(z * LOG2_E - level)


@triton.jit
def load_probabilities(score_ptr: Pointer, visible: Tile, row_max: Tile, level: Tile, SPARSE: tl.constexpr) -> Tile:
    """Load scores and turn them into probabilities by their row's statistics. Those that are not `visible` are 0."""
    return tl.where(visible, _probabilities(tl.load(score_ptr, mask=visible, other=0.0), row_max, level, SPARSE), 0.0)


@triton.jit
def load_probability_window(
    scores_ptr: Pointer,
    statistics_ptr: Pointer,
    length: Scalar,
    corner: tl.tuple,
    FILTER: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    SPARSE: tl.constexpr,
) -> Patch:
    """Load a ROWS × COLS window of attention scores for a convolution, and return it as probabilities.

    They are rebuilt from each row's softmax or, if SPARSE, sparsemax statistics, and are 0 outside the lower triangle.
    The values lie FILTER's dilation apart. `corner` is the top left, as (indices of the score matrices, row, columns).
    """
    plane, top, left = corner
    window: Patch = ()
    for a in tl.static_range(ROWS):
        row = top + a * FILTER.dilation_h
        width = tl.where((row >= 0) & (row < length), row + 1, 0)
        flat_row = plane * length + top + a * FILTER.dilation_h
        row_max, level = load_statistics(statistics_ptr, tl.where(width > 0, flat_row, 0))
        values: tl.tuple = ()
        for b in tl.static_range(COLS):
            col = left + b * FILTER.dilation_w
            visible = col.to(tl.uint32) < width.to(tl.uint32)  # negatives wrap round
            values += (load_probabilities(scores_ptr + flat_row * length + col, visible, row_max, level, SPARSE),)
        window += (values,)
    return window


@triton.jit
def _program_row_and_width(length: Scalar) -> tuple[Scalar, Scalar]:
    """Return the row of scores that this program works on, and how many keys the causal mask lets that row see.

    Rows are numbered through all the `length` × `length` matrices of the batch and its channels.
    """
    flat_row = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest rows first
    return flat_row.to(tl.int64), flat_row % length + 1


@triton.jit
def _locate_row(first_ptr: Pointer, flat_row: Scalar, length: Scalar, VECTOR: tl.constexpr) -> Pointer:
    """Return the address of a row, which the compiler is told is aligned to VECTOR elements."""
    return tl.multiple_of(first_ptr + flat_row * length, VECTOR * first_ptr.dtype.element_ty.itemsize)


@triton.jit
def _load_visible(row_ptr: Pointer, col: Tile, width: Scalar, other: tl.constexpr, VECTOR: tl.constexpr) -> Tile:
    """Load some columns of a row as float32, with `other` in those from `width` on.

    The load's own mask ends at a multiple of VECTOR, or it could not fetch so many elements at once.
    """
    values = tl.load(row_ptr + col.to(tl.int64), mask=col < (width + VECTOR - 1) // VECTOR * VECTOR, other=0.0)
    return tl.where(col < width, values.to(tl.float32), other)


@triton.jit
def _softmax_statistics(row_ptr: Pointer, width: Scalar, COLS: tl.constexpr, VECTOR: tl.constexpr) -> tuple[Tile, Tile]:
    """Return the maximum m of a row's first `width` scores, and log₂ of Σ exp(score − m), in one pass."""
    row_max = tl.full((1, 1), -float("inf"), tl.float32)
    totals = tl.full((1, COLS), 0.0, tl.float32)
    for start in range(0, width, COLS):
        x = _load_visible(row_ptr, start + tl.arange(0, COLS)[None, :], width, -float("inf"), VECTOR)
        new_max = tl.maximum(row_max, tl.max(x, axis=1, keep_dims=True))
        shift = tl.where(new_max == -float("inf"), 0.0, new_max)  # a row may begin with whole tiles of -inf
        totals = totals * tl.exp2((row_max - shift) * LOG2_E) + tl.exp2((x - shift) * LOG2_E)
        row_max = new_max
    return row_max, tl.log2(tl.sum(totals, axis=1, keep_dims=True))


@unspecialized_jit
def _row_statistics(
    scores_ptr: Pointer,
    statistics_ptr: Pointer,
    length: Scalar,
    SPARSE: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Store the two numbers from which one causal row's softmax or, if SPARSE, sparsemax probabilities can be rebuilt.

    They are the row's maximum, and either log₂ of Σ exp(score − maximum) or sparsemax's threshold.
    """
    flat_row, width = _program_row_and_width(length)
    row_ptr = _locate_row(scores_ptr, flat_row, length, VECTOR)
    if SPARSE:
        row_max, level = find_threshold_streamed(row_ptr, width, width, 1, 1, COLS)
    else:
        row_max, level = _softmax_statistics(row_ptr, width, COLS, VECTOR)
    tl.store(statistics_ptr + 2 * flat_row, tl.sum(row_max))
    tl.store(statistics_ptr + 2 * flat_row + 1, tl.sum(level))


@unspecialized_jit
def _normalization_backward(
    scores_ptr: Pointer,
    statistics_ptr: Pointer,
    grad_ptr: Pointer,
    length: Scalar,
    SPARSE: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Turn one row of the probabilities' gradient into the scores' gradient, in place, with 0 above the diagonal."""
    flat_row, width = _program_row_and_width(length)
    row_max, level = load_statistics(statistics_ptr, flat_row)
    score_ptr = _locate_row(scores_ptr, flat_row, length, VECTOR)
    grad_ptr = _locate_row(grad_ptr, flat_row, length, VECTOR)

    totals = tl.full((1, COLS), 0.0, tl.float32)
    counts = tl.full((1, COLS), 0.0, tl.float32)
    for start in range(0, width, COLS):
        col = start + tl.arange(0, COLS)[None, :]
        p = _probabilities(_load_visible(score_ptr, col, width, -float("inf"), VECTOR), row_max, level, SPARSE)
        dp = _load_visible(grad_ptr, col, width, 0.0, VECTOR)
        if SPARSE:
            totals += tl.where(p > 0, dp, 0.0)
            counts += tl.where(p > 0, 1.0, 0.0)
        else:
            totals += p * dp
    mean = support_mean(totals, counts) if SPARSE else tl.sum(totals, axis=1, keep_dims=True)

    length = length // VECTOR * VECTOR  # the same value, which the compiler now knows to be a multiple
    for start in range(0, length, COLS):
        col = start + tl.arange(0, COLS)[None, :]
        dx = tl.full((1, COLS), 0.0, tl.float32)
        if start < width:
            p = _probabilities(_load_visible(score_ptr, col, width, -float("inf"), VECTOR), row_max, level, SPARSE)
            centred = _load_visible(grad_ptr, col, width, 0.0, VECTOR) - mean
            dx = tl.where(p > 0, centred, 0.0) if SPARSE else tl.where(col < width, p * centred, 0.0)
        tl.store(grad_ptr + col.to(tl.int64), dx, mask=col < length)


def choose_vector_width(geometry: Geometry, scores: torch.Tensor) -> int:
    """Return how many scores a thread loads at once: several if every row is aligned, and long enough to gain by it."""
    row_bytes = geometry.length * scores.element_size()
    if has_long_rows(geometry) and scores.data_ptr() % _VECTOR_BYTES == row_bytes % _VECTOR_BYTES == 0:
        return _VECTOR_BYTES // scores.element_size()
    return 1


def prepare_row_statistics(geometry: Geometry, sparse: bool, vector: int) -> PreparedLaunch:
    """Return a callable of (scores, statistics) that launches the kernel which finds each row's normaliser.

    The statistics are [batch, channels, L, 2]: each row's maximum, and then log₂ of softmax's sum or, if `sparse`,
    sparsemax's threshold.
    """
    cols = _COLS_OF_LONG_ROWS if has_long_rows(geometry) else _COLS
    return PreparedLaunch(_row_statistics, geometry.rows, geometry.length, sparse, cols, vector, num_warps=1)


def prepare_normalization_backward(geometry: Geometry, sparse: bool, vector: int) -> PreparedLaunch:
    """Return the launch of softmax's or sparsemax's backward pass, to be called with (scores, statistics, grad).

    It turns the probabilities' gradient, in the lower triangle of `grad`, into the scores' gradient in the whole of it.
    """
    cols = _COLS_OF_LONG_ROWS if has_long_rows(geometry) else _COLS
    return PreparedLaunch(
        _normalization_backward, geometry.rows, geometry.length, sparse, cols, vector, num_warps=cols // _COLS
    )
