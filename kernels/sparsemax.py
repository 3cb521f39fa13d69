"""Sparsemax: the Euclidean projection of each row on the probability simplex, without sorting.

With z = x − max x, the result is max(z − τ, 0). Michelot's iteration finds τ: start at its lower bound, −1, and replace
it with (Σ z − 1) / count over the entries above it. That set only shrinks, and τ is exact once it stops: typically
after three to ten rounds. A row that fits in registers is read once; a wider one is streamed for its last rounds.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from ._compiling import custom_op_when_compiling, empty_contiguous_like
from ._launch import Pointer, Scalar, Tile, ceil_div, needs_grad, next_power_of_2, no_second_derivative, require_floats
from ._prepared import PreparedLaunch, cache_by_tensor_metadata

_SMALLEST_TILE = 1024
_LARGEST_RESIDENT_TILE = 16384
_LARGEST_RESIDENT_BACKWARD = 32768  # it holds dy, and of y only which entries are positive; needs wide loads
_STREAMED_TILE = 16384  # so large that few programs run at once, whose rows then stay in L2
_INTERLEAVED_ROWS = 16  # along an inner axis, neighbours in memory belong to different rows


@triton.jit
def positive_part(x: Tile) -> Tile:
    """Return max(x, 0), keeping NaN."""
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _finite_row_max(x: Tile) -> Tile:
    """Return each row's maximum, or 0 for a row that is all −∞, so that subtracting it gives no NaN."""
    row_max = tl.max(x, axis=1, keep_dims=True)
    return tl.where(row_max == -float("inf"), 0.0, row_max)


@triton.jit
def _entries_above(z: Tile, threshold: Tile) -> tuple[Tile, Tile]:
    """Return `z` with zeros where it is not above the threshold, and a tile with ones where it is."""
    below = z <= threshold  # false for NaN, which then spreads to its whole row
    return tl.where(below, 0.0, z), tl.where(below, 0.0, 1.0)


@triton.jit
def _update_threshold(threshold: Tile, totals: Tile, counts: Tile) -> tuple[Tile, Scalar]:
    """Improve each row's estimate of sparsemax's threshold (Michelot's iteration). Return it, and whether any rose.

    `totals` and `counts` sum, along each row, to the total and the number of its entries above the old threshold.
    """
    count = tl.maximum(tl.sum(counts, axis=1, keep_dims=True), 1.0)
    # The default division is approximate, and would let an entry exactly at the threshold into the support.
    raised = tl.div_rn(tl.sum(totals, axis=1, keep_dims=True) - 1.0, count)
    moved = tl.max((raised > threshold).to(tl.int32))
    return tl.maximum(threshold, raised, propagate_nan=tl.PropagateNan.ALL), moved


@triton.jit
def _find_threshold(z: Tile) -> Tile:
    """Return sparsemax's threshold τ for each row of a tile in registers, whose row maxima have been subtracted."""
    threshold = tl.full((z.shape[0], 1), -1.0, tl.float32)
    moved = tl.full((), 1, tl.int32)
    while moved > 0:
        values, ones = _entries_above(z, threshold)
        threshold, moved = _update_threshold(threshold, values, ones)
    return threshold


@triton.jit
def find_threshold_streamed(
    row_ptr: Pointer, width: Tile, widest: Scalar, col_stride: Scalar, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tuple[Tile, Tile]:
    """Return each row's maximum and its sparsemax threshold τ, reading the row from memory a tile at a time.

    Only the first `width` entries of a row count. Pointers, widths and results are [ROWS, 1].
    """
    lane_maxes = tl.full((ROWS, COLS), -float("inf"), tl.float32)
    for start in range(0, widest, COLS):
        col = start + tl.arange(0, COLS)[None, :]
        x = tl.load(row_ptr + col.to(tl.int64) * col_stride, mask=col < width, other=-float("inf"))
        lane_maxes = tl.maximum(lane_maxes, x.to(tl.float32), propagate_nan=tl.PropagateNan.ALL)
    row_max = _finite_row_max(lane_maxes)

    # Fewer entries have a lower τ. The τ of the lanes' maxima is usually the row's, which one round confirms.
    threshold = _find_threshold(lane_maxes - row_max)
    moved = tl.where(widest > COLS, 1, 0)
    while moved > 0:
        totals = tl.full((ROWS, COLS), 0.0, tl.float32)
        counts = tl.full((ROWS, COLS), 0.0, tl.float32)
        for start in range(0, widest, COLS):
            col = start + tl.arange(0, COLS)[None, :]
            x = tl.load(row_ptr + col.to(tl.int64) * col_stride, mask=col < width, other=-float("inf"))
            values, ones = _entries_above(x.to(tl.float32) - row_max, threshold)
            totals += values
            counts += ones
        threshold, moved = _update_threshold(threshold, totals, counts)
    return row_max, threshold


@triton.jit
def _row_starts(rows: Scalar, cols: Scalar, ROWS: tl.constexpr, INNER_AXIS: tl.constexpr) -> tuple[Tile, Tile, Scalar]:
    """Return the offsets at which this program's ROWS rows start, their widths (0 past the last row) and their stride.

    A row is a vector of `cols` entries that sparsemax normalises, and the stride is that between its entries. The
    tensor is [rows, cols], or [any, cols, rows] if INNER_AXIS.
    """
    if INNER_AXIS:
        tiles = (rows + ROWS - 1) // ROWS
        row = (tl.program_id(0) % tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        starts = (tl.program_id(0) // tiles).to(tl.int64) * rows * cols + row
        col_stride = rows
    else:
        row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        starts = row * cols
        col_stride = 1
    return starts, tl.where(row < rows, cols, 0), col_stride


@triton.jit
def _store_projection(y_ptr: Pointer, excess: Tile, inside: Tile) -> None:
    """Store max(excess, 0), where `excess` is how far each entry lies above its row's threshold."""
    y = positive_part(excess)
    if y_ptr.dtype.element_ty == tl.float16:  # backward reads the support from y, so it must not underflow to 0
        y = tl.where(y > 0, tl.maximum(y, 2.0**-24), y)
    tl.store(y_ptr, y, mask=inside)


@triton.jit
def _sparsemax_forward(
    x_ptr: Pointer,
    y_ptr: Pointer,
    rows: Scalar,
    cols: Scalar,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    INNER_AXIS: tl.constexpr,
    STREAMED: tl.constexpr,
) -> None:
    """Compute y = sparsemax(x) for ROWS rows, which are held in registers or, if STREAMED, read tile by tile."""
    starts, width, col_stride = _row_starts(rows, cols, ROWS, INNER_AXIS)
    if STREAMED:
        row_max, threshold = find_threshold_streamed(x_ptr + starts, width, cols, col_stride, ROWS, COLS)
        for start in range(0, cols, COLS):
            col = start + tl.arange(0, COLS)[None, :]
            offsets = starts + col.to(tl.int64) * col_stride
            x = tl.load(x_ptr + offsets, mask=col < width, other=0.0).to(tl.float32)
            _store_projection(y_ptr + offsets, (x - row_max) - threshold, col < width)
    else:
        col = tl.arange(0, COLS)[None, :]
        offsets = starts + col.to(tl.int64) * col_stride
        x = tl.load(x_ptr + offsets, mask=col < width, other=-float("inf")).to(tl.float32)
        z = x - _finite_row_max(x)
        _store_projection(y_ptr + offsets, z - _find_threshold(z), col < width)


@triton.jit
def _load_gradient_on_support(y_ptr: Pointer, dy_ptr: Pointer, inside: Tile, EVICT: tl.constexpr) -> tuple[Tile, Tile]:
    """Load dy with zeros outside the support, which is where y > 0. Return it, and the support as a mask."""
    support = tl.load(y_ptr, mask=inside, other=0.0, eviction_policy=EVICT).to(tl.float32) > 0
    dy = tl.load(dy_ptr, mask=inside, other=0.0, eviction_policy=EVICT).to(tl.float32)
    return tl.where(support, dy, 0.0), support


@triton.jit
def support_mean(totals: Tile, counts: Tile) -> Tile:
    """Return each row's mean over the support: its sum of `totals` divided by its sum of `counts`, or by 1 if none."""
    count = tl.maximum(tl.sum(counts, axis=1, keep_dims=True), 1.0)
    return tl.div_rn(tl.sum(totals, axis=1, keep_dims=True), count)


@triton.jit
def _sparsemax_backward(
    y_ptr: Pointer,
    dy_ptr: Pointer,
    dx_ptr: Pointer,
    rows: Scalar,
    cols: Scalar,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    INNER_AXIS: tl.constexpr,
    STREAMED: tl.constexpr,
) -> None:
    """Compute dx for ROWS rows: dy less its mean over the support where y > 0, and 0 elsewhere."""
    starts, width, col_stride = _row_starts(rows, cols, ROWS, INNER_AXIS)
    if STREAMED:
        total = tl.full((ROWS, 1), 0.0, tl.float32)
        count = tl.full((ROWS, 1), 0.0, tl.float32)
        for start in range(0, cols, COLS):
            col = start + tl.arange(0, COLS)[None, :]
            offsets = starts + col.to(tl.int64) * col_stride
            dy, support = _load_gradient_on_support(y_ptr + offsets, dy_ptr + offsets, col < width, "evict_last")
            total += tl.sum(dy, axis=1, keep_dims=True)
            count += tl.sum(support.to(tl.float32), axis=1, keep_dims=True)
        mean = support_mean(total, count)
        tiles = tl.cdiv(cols, COLS)
        for step in range(tiles):
            col = (tiles - 1 - step) * COLS + tl.arange(0, COLS)[None, :]  # backwards: the tail is likeliest in L2
            offsets = starts + col.to(tl.int64) * col_stride
            dy, support = _load_gradient_on_support(y_ptr + offsets, dy_ptr + offsets, col < width, "evict_first")
            tl.store(
                dx_ptr + offsets, tl.where(support, dy - mean, 0.0), mask=col < width, eviction_policy="evict_first"
            )
    else:
        col = tl.arange(0, COLS)[None, :]
        offsets = starts + col.to(tl.int64) * col_stride
        dy, support = _load_gradient_on_support(y_ptr + offsets, dy_ptr + offsets, col < width, "")
        mean = support_mean(dy, support.to(tl.float32))
        tl.store(dx_ptr + offsets, tl.where(support, dy - mean, 0.0), mask=col < width)


def _prepare_launch(dim: int, shape: torch.Size, kernel: Any, largest_resident: int) -> PreparedLaunch:
    """Choose tiles and warps for a sparsemax `kernel` along `dim` of a `shape`, and return a callable that launches it.

    Tiles of up to `largest_resident` elements are held in registers. Larger ones are read from memory piece by piece.
    """
    outer = math.prod(shape[:dim])
    cols = shape[dim]
    inner = math.prod(shape[dim + 1 :])
    tile_cols = next_power_of_2(cols)
    tile_rows = max(_SMALLEST_TILE // tile_cols, 1)
    slabs, rows = 1, outer
    if inner != 1:
        slabs, rows = outer, inner
        tile_rows = min(max(tile_rows, _INTERLEAVED_ROWS), next_power_of_2(inner))
    size = tile_rows * tile_cols
    streamed = size > largest_resident
    if streamed:
        tile_cols = _STREAMED_TILE // tile_rows
    # Few warps, where the registers allow it, as each round ends in a reduction.
    warps = 32 if size > _LARGEST_RESIDENT_TILE else min(max(size // 512, 1), 16)
    programs = slabs * ceil_div(rows, tile_rows)
    is_inner_axis = inner > 1
    return PreparedLaunch(kernel, programs, rows, cols, tile_rows, tile_cols, is_inner_axis, streamed, num_warps=warps)


@cache_by_tensor_metadata
def _prepare_forward(x: torch.Tensor, dim: int) -> PreparedLaunch:
    """Validate x, and return the launch of the forward kernel, to be called with (x, y)."""
    require_floats(input=x)
    if x.shape[dim] == 0:
        raise ValueError(f"input must have at least one element along dim {dim}, got shape {tuple(x.shape)}")
    return _prepare_launch(dim, x.shape, _sparsemax_forward, _LARGEST_RESIDENT_TILE)


@cache_by_tensor_metadata
def _prepare_backward(y: torch.Tensor, dy: torch.Tensor, dim: int) -> PreparedLaunch:
    """Return the launch of the backward kernel, to be called with (y, dy, dx). `dy` serves only the cache's key."""
    loads_are_wide = dim == y.ndim - 1 and y.shape[dim] % 16 == 0
    largest = _LARGEST_RESIDENT_BACKWARD if loads_are_wide else _LARGEST_RESIDENT_TILE
    return _prepare_launch(dim, y.shape, _sparsemax_backward, largest)


@custom_op_when_compiling("sparsemax_forward", fake=empty_contiguous_like)
def _forward(x: torch.Tensor, dim: int) -> torch.Tensor:
    """Compute sparsemax along `dim`, which is not negative, without autograd."""
    x = x.contiguous()
    launch = _prepare_forward(x, dim)
    y = empty_contiguous_like(x)
    launch(x, y)
    return y


@custom_op_when_compiling("sparsemax_backward", fake=empty_contiguous_like)
def _backward(y: torch.Tensor, dy: torch.Tensor, dim: int) -> torch.Tensor:
    """Compute the gradient of sparsemax's input from its output `y` and that output's gradient `dy`."""
    dy = dy.contiguous()
    launch = _prepare_backward(y, dy, dim)
    dx = empty_contiguous_like(y)
    launch(y, dy, dx)
    return dx


class _SparsemaxFunction(torch.autograd.Function):
    """The autograd function of `sparsemax`."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, dim: int) -> torch.Tensor:
        """Compute sparsemax, and save the result for the backward pass."""
        y = _forward(x, dim)
        ctx.save_for_backward(y)
        ctx.dim = dim
        return y

    @staticmethod
    @no_second_derivative
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None]:
        """Return the gradient of the input, and None for `dim`."""
        (y,) = ctx.saved_tensors
        return _backward(y, dy, ctx.dim), None


def sparsemax(input: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """Compute sparsemax along `dim` of `input`, of any width and strides. The result is contiguous.

    An entry of −∞ gives 0, even in a whole row of them. NaN or +∞ makes its row NaN.
    """
    if not isinstance(dim, int) or not -input.ndim <= dim < input.ndim:
        raise ValueError(f"dim must be an axis of input, whose shape is {tuple(input.shape)}, got {dim!r}")
    dim %= input.ndim
    if needs_grad(input):
        return _SparsemaxFunction.apply(input, dim)
    return _forward(input, dim)


class Sparsemax(torch.nn.Module):
    """`sparsemax` as a module."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Compute sparsemax along this module's `dim`."""
        return sparsemax(input, self.dim)

    def extra_repr(self) -> str:
        """Return the settings to show in the module's repr."""
        return f"dim={self.dim}"
