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

from ._compiling import contiguous_like, opaque_to_compiler
from ._launch import Pointer, Scalar, Tile, ceil_div, needs_grad, next_power_of_2, no_second_derivative, require_floats
from ._prepared import Launch, once_for_each_form

_SMALLEST_TILE = 1024
_LARGEST_RESIDENT_TILE = 16384
_LARGEST_RESIDENT_BACKWARD = 32768  # it holds dy, and of y only which entries are positive; needs wide loads
_STREAMED_TILE = 16384  # so large that few programs run at once, whose rows then stay in L2
_INTERLEAVED_ROWS = 16  # along an inner axis, neighbours in memory belong to different rows


@triton.jit
def positive_part(x: Tile) -> Tile:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _finite_peak(x: Tile) -> Tile:
    peak = tl.max(x, axis=1, keep_dims=True)
    return tl.where(peak == -float("inf"), 0.0, peak)


@triton.jit
def _above(z: Tile, threshold: Tile) -> tuple[Tile, Tile]:
    below = z <= threshold  # false for NaN, which then spreads to its whole row
    return tl.where(below, 0.0, z), tl.where(below, 0.0, 1.0)


@triton.jit
def _raise_threshold(threshold: Tile, totals: Tile, counts: Tile) -> tuple[Tile, Scalar]:
    count = tl.maximum(tl.sum(counts, axis=1, keep_dims=True), 1.0)
    # The default division is approximate, and would let an entry exactly at the threshold into the support.
    raised = tl.div_rn(tl.sum(totals, axis=1, keep_dims=True) - 1.0, count)
    moved = tl.max((raised > threshold).to(tl.int32))
    return tl.maximum(threshold, raised, propagate_nan=tl.PropagateNan.ALL), moved


@triton.jit
def _resident_threshold(z: Tile) -> Tile:
    threshold = tl.full((z.shape[0], 1), -1.0, tl.float32)
    moved = tl.full((), 1, tl.int32)
    while moved > 0:
        values, ones = _above(z, threshold)
        threshold, moved = _raise_threshold(threshold, values, ones)
    return threshold


@triton.jit
def streamed_threshold(
    row_ptr: Pointer, width: Tile, widest: Scalar, col_stride: Scalar, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tuple[Tile, Tile]:
    """The peak and τ of the first `width` entries of each row. Pointers, widths and results are [ROWS, 1]."""
    peaks = tl.full((ROWS, COLS), -float("inf"), tl.float32)
    for start in range(0, widest, COLS):
        col = start + tl.arange(0, COLS)[None, :]
        x = tl.load(row_ptr + col.to(tl.int64) * col_stride, mask=col < width, other=-float("inf"))
        peaks = tl.maximum(peaks, x.to(tl.float32), propagate_nan=tl.PropagateNan.ALL)
    peak = _finite_peak(peaks)

    # Fewer entries have a lower τ. That of the lanes' peaks is usually the row's already, which one round confirms.
    threshold = _resident_threshold(peaks - peak)
    moved = tl.where(widest > COLS, 1, 0)
    while moved > 0:
        totals = tl.full((ROWS, COLS), 0.0, tl.float32)
        counts = tl.full((ROWS, COLS), 0.0, tl.float32)
        for start in range(0, widest, COLS):
            col = start + tl.arange(0, COLS)[None, :]
            x = tl.load(row_ptr + col.to(tl.int64) * col_stride, mask=col < width, other=-float("inf"))
            values, ones = _above(x.to(tl.float32) - peak, threshold)
            totals += values
            counts += ones
        threshold, moved = _raise_threshold(threshold, totals, counts)
    return peak, threshold


@triton.jit
def _row_starts(rows: Scalar, cols: Scalar, ROWS: tl.constexpr, INNER_AXIS: tl.constexpr) -> tuple[Tile, Tile, Scalar]:
    """Where this program's rows start, their widths (0 past the last row) and the distance between their entries.

    The tensor is [rows, cols], or [any, cols, rows] if the axis is an inner one.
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
    starts, width, col_stride = _row_starts(rows, cols, ROWS, INNER_AXIS)
    if STREAMED:
        peak, threshold = streamed_threshold(x_ptr + starts, width, cols, col_stride, ROWS, COLS)
        for start in range(0, cols, COLS):
            col = start + tl.arange(0, COLS)[None, :]
            offsets = starts + col.to(tl.int64) * col_stride
            x = tl.load(x_ptr + offsets, mask=col < width, other=0.0).to(tl.float32)
            _store_projection(y_ptr + offsets, (x - peak) - threshold, col < width)
    else:
        col = tl.arange(0, COLS)[None, :]
        offsets = starts + col.to(tl.int64) * col_stride
        x = tl.load(x_ptr + offsets, mask=col < width, other=-float("inf")).to(tl.float32)
        z = x - _finite_peak(x)
        _store_projection(y_ptr + offsets, z - _resident_threshold(z), col < width)


@triton.jit
def _gradient_on_support(y_ptr: Pointer, dy_ptr: Pointer, inside: Tile, EVICT: tl.constexpr) -> tuple[Tile, Tile]:
    support = tl.load(y_ptr, mask=inside, other=0.0, eviction_policy=EVICT).to(tl.float32) > 0
    dy = tl.load(dy_ptr, mask=inside, other=0.0, eviction_policy=EVICT).to(tl.float32)
    return tl.where(support, dy, 0.0), support


@triton.jit
def support_mean(totals: Tile, counts: Tile) -> Tile:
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
    starts, width, col_stride = _row_starts(rows, cols, ROWS, INNER_AXIS)
    if STREAMED:
        total = tl.full((ROWS, 1), 0.0, tl.float32)
        count = tl.full((ROWS, 1), 0.0, tl.float32)
        for start in range(0, cols, COLS):
            col = start + tl.arange(0, COLS)[None, :]
            offsets = starts + col.to(tl.int64) * col_stride
            dy, support = _gradient_on_support(y_ptr + offsets, dy_ptr + offsets, col < width, "evict_last")
            total += tl.sum(dy, axis=1, keep_dims=True)
            count += tl.sum(support.to(tl.float32), axis=1, keep_dims=True)
        mean = support_mean(total, count)
        tiles = tl.cdiv(cols, COLS)
        for step in range(tiles):
            col = (tiles - 1 - step) * COLS + tl.arange(0, COLS)[None, :]  # backwards: the tail is likeliest in L2
            offsets = starts + col.to(tl.int64) * col_stride
            dy, support = _gradient_on_support(y_ptr + offsets, dy_ptr + offsets, col < width, "evict_first")
            tl.store(
                dx_ptr + offsets, tl.where(support, dy - mean, 0.0), mask=col < width, eviction_policy="evict_first"
            )
    else:
        col = tl.arange(0, COLS)[None, :]
        offsets = starts + col.to(tl.int64) * col_stride
        dy, support = _gradient_on_support(y_ptr + offsets, dy_ptr + offsets, col < width, "")
        mean = support_mean(dy, support.to(tl.float32))
        tl.store(dx_ptr + offsets, tl.where(support, dy - mean, 0.0), mask=col < width)


def _along(dim: int, shape: torch.Size, kernel: Any, largest_resident: int) -> Launch:
    outer, cols, inner = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    tile_cols = next_power_of_2(cols)
    tile_rows = max(_SMALLEST_TILE // tile_cols, 1)
    slabs, rows = 1, outer
    if inner != 1:
        slabs, rows = outer, inner
        tile_rows = min(max(tile_rows, _INTERLEAVED_ROWS), next_power_of_2(inner))
    size = tile_rows * tile_cols
    if streamed := size > largest_resident:
        tile_cols = _STREAMED_TILE // tile_rows
    # Few, where the registers allow it, as each round ends in a reduction.
    warps = 32 if size > _LARGEST_RESIDENT_TILE else min(max(size // 512, 1), 16)
    programs = slabs * ceil_div(rows, tile_rows)
    return Launch(kernel, programs, rows, cols, tile_rows, tile_cols, inner > 1, streamed, num_warps=warps)


@once_for_each_form
def _forward_launch(x: torch.Tensor, dim: int) -> Launch:
    require_floats(input=x)
    if x.shape[dim] == 0:
        raise ValueError(f"input must have at least one element along dim {dim}, got shape {tuple(x.shape)}")
    return _along(dim, x.shape, _sparsemax_forward, _LARGEST_RESIDENT_TILE)


@once_for_each_form
def _backward_launch(y: torch.Tensor, dy: torch.Tensor, dim: int) -> Launch:
    loads_are_wide = dim == y.ndim - 1 and y.shape[dim] % 16 == 0
    largest = _LARGEST_RESIDENT_BACKWARD if loads_are_wide else _LARGEST_RESIDENT_TILE
    return _along(dim, y.shape, _sparsemax_backward, largest)


@opaque_to_compiler("sparsemax_forward", fake=contiguous_like)
def _forward(x: torch.Tensor, dim: int) -> torch.Tensor:
    x = x.contiguous()
    _forward_launch(x, dim)(x, y := contiguous_like(x))
    return y


@opaque_to_compiler("sparsemax_backward", fake=contiguous_like)
def _backward(y: torch.Tensor, dy: torch.Tensor, dim: int) -> torch.Tensor:
    dy = dy.contiguous()
    _backward_launch(y, dy, dim)(y, dy, dx := contiguous_like(y))
    return dx


class _SparsemaxFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, dim: int) -> torch.Tensor:
        y = _forward(x, dim)
        ctx.save_for_backward(y)
        ctx.dim = dim
        return y

    @staticmethod
    @no_second_derivative
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None]:
        (y,) = ctx.saved_tensors
        return _backward(y, dy, ctx.dim), None


def sparsemax(input: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """Sparsemax along `dim` of `input`, of any width and strides. The result is contiguous.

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
        return sparsemax(input, self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"
