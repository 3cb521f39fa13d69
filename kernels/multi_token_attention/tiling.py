"""Split the work of the convolution kernels into tiles for programs, and patches for threads."""

from typing import TypeAlias

import triton
import triton.language as tl

from .._launch import Scalar, next_power_of_2
from .geometry import Geometry

# Neighbouring values that one thread holds, as a tuple of rows. Each value is a tile, of channels by threads.
Patch: TypeAlias = tl.tuple

THREADS = tl.constexpr(32)  # a program is one warp
_MAX_CHANNELS_PER_TILE = 4
_PATCH_OF_SHORT_ROWS = 2, 1
_PATCH_OF_MEDIUM_ROWS = 2, 2
_SHORTEST_MEDIUM_ROW = 256
_SHORTEST_LONG_ROW = 512


def patch_shape(geometry: Geometry, of_long_rows: tuple[int, int]) -> tuple[int, int]:
    """Return how many rows and columns of a convolution's results one thread computes.

    That is the pair `of_long_rows` if the input's rows are long, and otherwise fewer. Neighbouring results share most
    of what they load. Along an axis where a stride or a dilation sets their windows apart, a thread computes only one.
    """
    if has_long_rows(geometry):
        largest = of_long_rows
    elif geometry.length >= _SHORTEST_MEDIUM_ROW:
        largest = _PATCH_OF_MEDIUM_ROWS
    else:
        largest = _PATCH_OF_SHORT_ROWS
    axes = zip(largest, geometry.stride, geometry.dilation, strict=True)
    rows, cols = (size if stride == dilation == 1 else 1 for size, stride, dilation in axes)
    return rows, cols


def has_long_rows(geometry: Geometry) -> bool:
    """Return whether the rows are long enough for wide tiles, which on short rows leave much of the GPU idle."""
    return geometry.length >= _SHORTEST_LONG_ROW


def tile_channels(channels: int) -> int:
    """Return how many channels one program handles: their number rounded up to a power of 2, up to a limit."""
    return min(next_power_of_2(channels), _MAX_CHANNELS_PER_TILE)


@triton.jit
def split_tile(index: Scalar, size: Scalar, TILE: tl.constexpr) -> tuple[Scalar, Scalar]:
    """Split one tiled axis off a flat program index. Return the remaining index, and where this program's tile starts.

    Grids are flat because CUDA limits their other two axes to 65,535.
    """
    tiles = (size + TILE - 1) // TILE
    return index // tiles, index % tiles * TILE
