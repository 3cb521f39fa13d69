"""Softmax over the last axis.

A row that fits in registers (a resident row) is read once, and narrow rows share a program. A wider row is streamed
twice, by programs so large that few run at once: their rows then stay in L2 for the second pass.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ._compiling import custom_op_when_compiling, empty_contiguous_like
from ._launch import (
    LOG2_E,
    Pointer,
    Scalar,
    Tile,
    ceil_div,
    needs_grad,
    next_power_of_2,
    no_second_derivative,
    require_floats,
)
from ._prepared import PreparedLaunch, cache_by_tensor_metadata

_WIDEST_RESIDENT_FORWARD = 32768
_WIDEST_RESIDENT_BACKWARD = 16384  # it holds two rows, y and dy
_SMALLEST_TILE = 1024
_STREAMED_TILE = 32768


@triton.jit
def _tile_offsets_and_mask(rows: Scalar, cols: Scalar, ROWS: tl.constexpr, COLS: tl.constexpr) -> tuple[Tile, Tile]:
    """Return the offsets of this program's ROWS × COLS tile in a [rows, cols] tensor, and which are in bounds."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, COLS)[None, :]
    return row * cols + col, (row < rows) & (col < cols)


@triton.jit(do_not_specialize=["rows"])
def _softmax_forward(
    x_ptr: Pointer, y_ptr: Pointer, rows: Scalar, cols: Scalar, ROWS: tl.constexpr, COLS: tl.constexpr
) -> None:
    """Compute y = softmax(x) for ROWS rows that fit in registers."""
    offsets, inside = _tile_offsets_and_mask(rows, cols, ROWS, COLS)
    x = tl.load(x_ptr + offsets, mask=inside, other=-float("inf")).to(tl.float32)
    weights = tl.exp2((x - tl.max(x, axis=1, keep_dims=True)) * LOG2_E)
    tl.store(y_ptr + offsets, weights * (1.0 / tl.sum(weights, axis=1, keep_dims=True)), mask=inside)


@triton.jit(do_not_specialize=["rows"])
def _softmax_backward(
    y_ptr: Pointer, dy_ptr: Pointer, dx_ptr: Pointer, rows: Scalar, cols: Scalar, ROWS: tl.constexpr, COLS: tl.constexpr
) -> None:
    """Compute dx = y·(dy − Σ y·dy) for ROWS rows that fit in registers."""
    offsets, inside = _tile_offsets_and_mask(rows, cols, ROWS, COLS)
    y = tl.load(y_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    dy = tl.load(dy_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    tl.store(dx_ptr + offsets, y * (dy - tl.sum(y * dy, axis=1, keep_dims=True)), mask=inside)


@triton.jit
def _load_streamed(row_ptr: Pointer, col: Tile, cols: Scalar, OTHER: tl.constexpr, IS_LAST_USE: tl.constexpr) -> Tile:
    """Load a tile of a row as float32, with OTHER past its end. Ask L2 to keep the tile unless this is its last use."""
    policy: tl.constexpr = "evict_first" if IS_LAST_USE else "evict_last"
    return tl.load(row_ptr + col, mask=col < cols, other=OTHER, eviction_policy=policy).to(tl.float32)


@triton.jit
def _softmax_forward_streamed(x_ptr: Pointer, y_ptr: Pointer, cols: Scalar, TILE: tl.constexpr) -> None:
    """Compute y = softmax(x) for one wide row, in two passes: one for its maximum and sum, and one for the results."""
    row_start = tl.program_id(0).to(tl.int64) * cols
    row_max = tl.full((), -float("inf"), tl.float32)
    total = tl.zeros((), tl.float32)
    for start in range(0, cols, TILE):
        x = _load_streamed(x_ptr + row_start, start + tl.arange(0, TILE), cols, -float("inf"), False)
        new_max = tl.maximum(row_max, tl.max(x))
        shift = tl.where(new_max == -float("inf"), 0.0, new_max)  # a row may begin with whole tiles of -inf
        total = total * tl.exp(row_max - shift) + tl.sum(tl.exp2((x - shift) * LOG2_E))
        row_max = new_max

    tiles = tl.cdiv(cols, TILE)
    for step in range(tiles):
        col = (tiles - 1 - step) * TILE + tl.arange(0, TILE)  # backwards: the tail is the likeliest to be in L2
        y = tl.exp2((_load_streamed(x_ptr + row_start, col, cols, 0.0, True) - row_max) * LOG2_E) * (1.0 / total)
        tl.store(y_ptr + row_start + col, y, mask=col < cols, eviction_policy="evict_first")


@triton.jit
def _softmax_backward_streamed(
    y_ptr: Pointer, dy_ptr: Pointer, dx_ptr: Pointer, cols: Scalar, TILE: tl.constexpr
) -> None:
    """Compute dx = y·(dy − Σ y·dy) for one wide row, in two passes: one for the sum, and one for the results."""
    row_start = tl.program_id(0).to(tl.int64) * cols
    y_ptr += row_start
    dy_ptr += row_start
    y_dot_dy = tl.zeros((), tl.float32)
    for start in range(0, cols, TILE):
        col = start + tl.arange(0, TILE)
        y_dot_dy += tl.sum(_load_streamed(y_ptr, col, cols, 0.0, False) * _load_streamed(dy_ptr, col, cols, 0.0, False))

    tiles = tl.cdiv(cols, TILE)
    for step in range(tiles):
        col = (tiles - 1 - step) * TILE + tl.arange(0, TILE)
        dx = _load_streamed(y_ptr, col, cols, 0.0, True) * (_load_streamed(dy_ptr, col, cols, 0.0, True) - y_dot_dy)
        tl.store(dx_ptr + row_start + col, dx, mask=col < cols, eviction_policy="evict_first")


def _prepare_launch(resident: Any, streamed: Any, widest_resident: int, like: torch.Tensor) -> PreparedLaunch:
    """Choose a softmax kernel, tiles and warps for tensors `like` this one, and return a callable that launches it.

    Rows up to `widest_resident` wide get the kernel `resident`, which holds them in registers. Wider ones get
    `streamed`, which reads them tile by tile.
    """
    cols = like.shape[-1]
    rows = like.numel() // cols
    if cols > widest_resident:
        tile = _STREAMED_TILE if cols % 16 == 0 else _STREAMED_TILE // 4  # narrow loads take more registers
        return PreparedLaunch(streamed, rows, cols, tile, num_warps=32)
    tile_cols = next_power_of_2(cols)
    tile_rows = max(_SMALLEST_TILE // tile_cols, 1)
    warps = min(max(tile_cols // 512, 4), 32)
    return PreparedLaunch(resident, ceil_div(rows, tile_rows), rows, cols, tile_rows, tile_cols, num_warps=warps)


@cache_by_tensor_metadata
def _prepare_forward(x: torch.Tensor) -> PreparedLaunch:
    """Validate x, and return the launch of the forward kernel, to be called with (x, y)."""
    require_floats(x=x)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have a last axis with at least one element, got shape {tuple(x.shape)}")
    return _prepare_launch(_softmax_forward, _softmax_forward_streamed, _WIDEST_RESIDENT_FORWARD, x)


@cache_by_tensor_metadata
def _prepare_backward(y: torch.Tensor, dy: torch.Tensor) -> PreparedLaunch:
    """Return the launch of the backward kernel, to be called with (y, dy, dx). `dy` serves only the cache's key."""
    return _prepare_launch(_softmax_backward, _softmax_backward_streamed, _WIDEST_RESIDENT_BACKWARD, y)


@custom_op_when_compiling("softmax_forward", fake=empty_contiguous_like)
def _forward(x: torch.Tensor) -> torch.Tensor:
    """Compute softmax over the last axis, without autograd."""
    x = x.contiguous()
    launch = _prepare_forward(x)
    y = empty_contiguous_like(x)
    launch(x, y)
    return y


@custom_op_when_compiling("softmax_backward", fake=empty_contiguous_like)
def _backward(y: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
    """Compute the gradient of softmax's input from its output `y` and that output's gradient `dy`."""
    dy = dy.contiguous()
    launch = _prepare_backward(y, dy)
    dx = empty_contiguous_like(y)
    launch(y, dy, dx)
    return dx


class _SoftmaxFunction(torch.autograd.Function):
    """The autograd function of `softmax`."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        """Compute softmax, and save the result for the backward pass."""
        y = _forward(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    @no_second_derivative
    def backward(ctx: Any, dy: torch.Tensor) -> torch.Tensor:
        """Return the gradient of the input."""
        (y,) = ctx.saved_tensors
        return _backward(y, dy)


def softmax(x: torch.Tensor) -> torch.Tensor:
    """Compute softmax over the last axis of `x`, of any width and strides. The result is contiguous."""
    return _SoftmaxFunction.apply(x) if needs_grad(x) else _forward(x)


class Softmax(torch.nn.Module):
    """`softmax` as a module."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Compute softmax over the last axis of `x`."""
        return softmax(x)
