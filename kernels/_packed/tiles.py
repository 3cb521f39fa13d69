"""Tile shapes, and the functions that load, store and multiply tiles in the portable attention kernels."""

from typing import NamedTuple

import triton
import triton.language as tl

from .._launch import Pointer, Scalar, Tile


class Tiling(NamedTuple):
    """A kernel's tile sizes and launch options."""

    owned: int  # rows of the result that one program computes
    streamed: int  # rows of the other side that it takes in one step
    warps: int
    stages: int
    registers: int | None = None  # a cap that lets two programs share a multiprocessor

    def launch_options(self) -> dict[str, int]:
        """Return the keyword arguments that give Triton the warps, the stages and any cap on registers."""
        options = {"num_warps": self.warps, "num_stages": self.stages}
        return options if self.registers is None else {**options, "maxnreg": self.registers}


@triton.jit
def load_rows(
    base: Pointer, stride: Scalar, first: Scalar, end: Scalar, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> Tile:
    """Load ROWS rows of a matrix from row `first` on, as a tile whose WIDTH is padded to one that `tl.dot` accepts.

    Rows before 0 or from `end` on, and the padding columns, are zero.
    """
    row = tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, padded_width(WIDTH))[None, :]
    inside = (first + row).to(tl.uint32) < end.to(tl.uint32)  # negatives wrap round
    if padded_width(WIDTH) != WIDTH:
        inside = inside & (col < WIDTH)
    return tl.load(base + tl.cast(first, tl.int64) * stride + (row * stride + col), mask=inside, other=0.0)


@triton.jit
def store_rows(base: Pointer, stride: Scalar, first: Scalar, end: Scalar, values: Tile, WIDTH: tl.constexpr) -> None:
    """Store a tile from row `first` on, leaving out what lies outside rows 0 to `end` or past WIDTH."""
    row = first + tl.arange(0, values.shape[0])[:, None]
    col = tl.arange(0, values.shape[1])[None, :]
    tl.store(base + row.to(tl.int64) * stride + col, values, mask=(row >= 0) & (row < end) & (col < WIDTH))


@triton.constexpr_function
def padded_width(width: int) -> int:
    """Round a width up to one that `tl.dot` accepts: a power of 2, and at least 16."""
    return max(1 << (width - 1).bit_length(), 16)


@triton.jit
def _round_to_tf32(x: Tile) -> Tile:
    """Round float32 values to the nearest TF32 value, keeping NaN."""
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)  # the carry would turn some NaNs into zero


@triton.jit
def dot(a: Tile, b: Tile, total: Tile, TF32: tl.constexpr) -> Tile:
    """Return a·b + total, accumulated in float32. `total` may be None. With TF32, a and b are first rounded to that."""
    if TF32:
        # Tensor cores drop the low bits, and that bias towards zero would add up over the chained products.
        total = tl.dot(_round_to_tf32(a), _round_to_tf32(b), total, input_precision="tf32")
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total
