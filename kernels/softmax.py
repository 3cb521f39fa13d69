"""Softmax over the last axis.

A row that fits in registers is read once, and narrow rows share a program. A wider row is streamed twice.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from ._compiling import contiguous_like, opaque_to_compiler
from ._launch import Pointer, Scalar, Tile, ceil_div, device_of, needs_grad, next_power_of_2, require_floats

_WIDEST_RESIDENT_FORWARD = 32768
_WIDEST_RESIDENT_BACKWARD = 16384  # it holds two rows, y and dy
_SMALLEST_TILE = 1024
_STREAMED_TILE = 8192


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
    weights = tl.exp(x - tl.max(x, axis=1, keep_dims=True))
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
def _softmax_forward_streamed(x_ptr: Pointer, y_ptr: Pointer, cols: Scalar, TILE: tl.constexpr) -> None:
    row_start = tl.program_id(0).to(tl.int64) * cols
    peak = tl.full((), -float("inf"), tl.float32)
    total = tl.zeros((), tl.float32)
    for start in range(0, cols, TILE):
        col = start + tl.arange(0, TILE)
        x = tl.load(x_ptr + row_start + col, mask=col < cols, other=-float("inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(x))
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)  # a row may begin with whole tiles of -inf
        total = total * tl.exp(peak - shift) + tl.sum(tl.exp(x - shift))
        peak = new_peak

    tiles = tl.cdiv(cols, TILE)
    for step in range(tiles):
        col = (tiles - 1 - step) * TILE + tl.arange(0, TILE)  # backwards: the tail is still in L2
        x = tl.load(x_ptr + row_start + col, mask=col < cols, other=0.0).to(tl.float32)
        tl.store(y_ptr + row_start + col, tl.exp(x - peak) * (1.0 / total), mask=col < cols)


@triton.jit
def _softmax_backward_streamed(
    y_ptr: Pointer, dy_ptr: Pointer, dx_ptr: Pointer, cols: Scalar, TILE: tl.constexpr
) -> None:
    row_start = tl.program_id(0).to(tl.int64) * cols
    products = tl.zeros((TILE,), tl.float32)
    for start in range(0, cols, TILE):
        col = start + tl.arange(0, TILE)
        y = tl.load(y_ptr + row_start + col, mask=col < cols, other=0.0).to(tl.float32)
        products += y * tl.load(dy_ptr + row_start + col, mask=col < cols, other=0.0).to(tl.float32)
    expected = tl.sum(products)

    tiles = tl.cdiv(cols, TILE)
    for step in range(tiles):
        col = (tiles - 1 - step) * TILE + tl.arange(0, TILE)
        y = tl.load(y_ptr + row_start + col, mask=col < cols, other=0.0).to(tl.float32)
        dy = tl.load(dy_ptr + row_start + col, mask=col < cols, other=0.0).to(tl.float32)
        tl.store(dx_ptr + row_start + col, y * (dy - expected), mask=col < cols)


def _over_rows(resident: Any, streamed: Any, widest_resident: int, *operands: torch.Tensor) -> torch.Tensor:
    result = contiguous_like(operands[0])
    cols = result.shape[-1]
    rows = result.numel() // cols
    if rows == 0:
        return result
    with device_of(result):
        if cols > widest_resident:
            streamed[(rows,)](*operands, result, cols, TILE=_STREAMED_TILE, num_warps=16)
        else:
            tile_cols = next_power_of_2(cols)
            tile_rows = max(_SMALLEST_TILE // tile_cols, 1)
            warps = min(max(tile_cols // 512, 4), 32)
            grid = (ceil_div(rows, tile_rows),)
            resident[grid](*operands, result, rows, cols, ROWS=tile_rows, COLS=tile_cols, num_warps=warps)
    return result


@opaque_to_compiler("softmax_forward", fake=contiguous_like)
def _forward(x: torch.Tensor) -> torch.Tensor:
    return _over_rows(_softmax_forward, _softmax_forward_streamed, _WIDEST_RESIDENT_FORWARD, x.contiguous())


@opaque_to_compiler("softmax_backward", fake=contiguous_like)
def _backward(y: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
    return _over_rows(_softmax_backward, _softmax_backward_streamed, _WIDEST_RESIDENT_BACKWARD, y, dy.contiguous())


class _SoftmaxFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        y = _forward(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> torch.Tensor:
        (y,) = ctx.saved_tensors
        return _backward(y, dy)


def softmax(x: torch.Tensor) -> torch.Tensor:
    """Softmax over the last axis of `x`, of any width and strides. The result is contiguous."""
    require_floats(x=x)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have a last axis with at least one element, got shape {tuple(x.shape)}")
    return _SoftmaxFunction.apply(x) if needs_grad(x) else _forward(x)


class Softmax(torch.nn.Module):
    """`softmax` as a module."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return softmax(x)
