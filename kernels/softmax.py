"""Softmax over the last axis.

A row that fits in registers is read once, and narrow rows share a program. A wider row is streamed twice, by
programs so large that few run at once: their rows then stay in L2 for the second pass.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ._compiling import contiguous_like, opaque_to_compiler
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
from ._prepared import Launch, once_for_each_form

_WIDEST_RESIDENT_FORWARD = 32768
_WIDEST_RESIDENT_BACKWARD = 16384  # it holds two rows, y and dy
_SMALLEST_TILE = 1024
_STREAMED_TILE = 32768


@triton.jit
def _row_tile(rows: Scalar, cols: Scalar, ROWS: tl.constexpr, COLS: tl.constexpr) -> tuple[Tile, Tile]:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, COLS)[None, :]
    return row * cols + col, (row < rows) & (col < cols)


@triton.jit(do_not_specialize=["rows"])
def _softmax_forward(
    x_ptr: Pointer, y_ptr: Pointer, rows: Scalar, cols: Scalar, ROWS: tl.constexpr, COLS: tl.constexpr
) -> None:
    offsets, inside = _row_tile(rows, cols, ROWS, COLS)
    x = tl.load(x_ptr + offsets, mask=inside, other=-float("inf")).to(tl.float32)
    weights = tl.exp2((x - tl.max(x, axis=1, keep_dims=True)) * LOG2_E)
    tl.store(y_ptr + offsets, weights * (1.0 / tl.sum(weights, axis=1, keep_dims=True)), mask=inside)


@triton.jit(do_not_specialize=["rows"])
def _softmax_backward(
    y_ptr: Pointer, dy_ptr: Pointer, dx_ptr: Pointer, rows: Scalar, cols: Scalar, ROWS: tl.constexpr, COLS: tl.constexpr
) -> None:
    offsets, inside = _row_tile(rows, cols, ROWS, COLS)
    y = tl.load(y_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    dy = tl.load(dy_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    tl.store(dx_ptr + offsets, y * (dy - tl.sum(y * dy, axis=1, keep_dims=True)), mask=inside)


@triton.jit
def _stream(row_ptr: Pointer, col: Tile, cols: Scalar, OTHER: tl.constexpr, IS_LAST_USE: tl.constexpr) -> Tile:
    policy: tl.constexpr = "evict_first" if IS_LAST_USE else "evict_last"
    return tl.load(row_ptr + col, mask=col < cols, other=OTHER, eviction_policy=policy).to(tl.float32)


@triton.jit
def _softmax_forward_streamed(x_ptr: Pointer, y_ptr: Pointer, cols: Scalar, TILE: tl.constexpr) -> None:
    row_start = tl.program_id(0).to(tl.int64) * cols
    peak = tl.full((), -float("inf"), tl.float32)
    total = tl.zeros((), tl.float32)
    for start in range(0, cols, TILE):
        x = _stream(x_ptr + row_start, start + tl.arange(0, TILE), cols, -float("inf"), False)
        new_peak = tl.maximum(peak, tl.max(x))
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)  # a row may begin with whole tiles of -inf
        total = total * tl.exp(peak - shift) + tl.sum(tl.exp2((x - shift) * LOG2_E))
        peak = new_peak

    tiles = tl.cdiv(cols, TILE)
    for step in range(tiles):
        col = (tiles - 1 - step) * TILE + tl.arange(0, TILE)  # backwards: the tail is the likeliest to be in L2
        y = tl.exp2((_stream(x_ptr + row_start, col, cols, 0.0, True) - peak) * LOG2_E) * (1.0 / total)
        tl.store(y_ptr + row_start + col, y, mask=col < cols, eviction_policy="evict_first")


@triton.jit
def _softmax_backward_streamed(
    y_ptr: Pointer, dy_ptr: Pointer, dx_ptr: Pointer, cols: Scalar, TILE: tl.constexpr
) -> None:
    row_start = tl.program_id(0).to(tl.int64) * cols
    y_ptr += row_start
    dy_ptr += row_start
    expected = tl.zeros((), tl.float32)
    for start in range(0, cols, TILE):
        col = start + tl.arange(0, TILE)
        expected += tl.sum(_stream(y_ptr, col, cols, 0.0, False) * _stream(dy_ptr, col, cols, 0.0, False))

    tiles = tl.cdiv(cols, TILE)
    for step in range(tiles):
        col = (tiles - 1 - step) * TILE + tl.arange(0, TILE)
        dx = _stream(y_ptr, col, cols, 0.0, True) * (_stream(dy_ptr, col, cols, 0.0, True) - expected)
        tl.store(dx_ptr + row_start + col, dx, mask=col < cols, eviction_policy="evict_first")


def _over_rows(resident: Any, streamed: Any, widest_resident: int, like: torch.Tensor) -> Launch:
    cols = like.shape[-1]
    rows = like.numel() // cols
    if cols > widest_resident:
        tile = _STREAMED_TILE if cols % 16 == 0 else _STREAMED_TILE // 4  # narrow loads take more registers
        return Launch(streamed, rows, cols, tile, num_warps=32)
    tile_cols = next_power_of_2(cols)
    tile_rows, warps = max(_SMALLEST_TILE // tile_cols, 1), min(max(tile_cols // 512, 4), 32)
    return Launch(resident, ceil_div(rows, tile_rows), rows, cols, tile_rows, tile_cols, num_warps=warps)


@once_for_each_form
def _forward_launch(x: torch.Tensor) -> Launch:
    require_floats(x=x)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have a last axis with at least one element, got shape {tuple(x.shape)}")
    return _over_rows(_softmax_forward, _softmax_forward_streamed, _WIDEST_RESIDENT_FORWARD, x)


@once_for_each_form
def _backward_launch(y: torch.Tensor, dy: torch.Tensor) -> Launch:
    return _over_rows(_softmax_backward, _softmax_backward_streamed, _WIDEST_RESIDENT_BACKWARD, y)


@opaque_to_compiler("softmax_forward", fake=contiguous_like)
def _forward(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    _forward_launch(x)(x, y := contiguous_like(x))
    return y


@opaque_to_compiler("softmax_backward", fake=contiguous_like)
def _backward(y: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
    dy = dy.contiguous()
    _backward_launch(y, dy)(y, dy, dx := contiguous_like(y))
    return dx


class _SoftmaxFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        y = _forward(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    @no_second_derivative
    def backward(ctx: Any, dy: torch.Tensor) -> torch.Tensor:
        (y,) = ctx.saved_tensors
        return _backward(y, dy)


def softmax(x: torch.Tensor) -> torch.Tensor:
    """Softmax over the last axis of `x`, of any width and strides. The result is contiguous."""
    return _SoftmaxFunction.apply(x) if needs_grad(x) else _forward(x)


class Softmax(torch.nn.Module):
    """`softmax` as a module."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return softmax(x)
