"""How the kernels are compiled and how they split their work."""

import triton
import triton.language as tl

from .._launch import Scalar, next_power_of_2
from .geometry import Geometry

_MOST_CHANNELS_A_TILE = 4
_ROWS_THAT_SHARE = 4
_SHORTEST_LONG_ROW = 1024


def tile_rows(geometry: Geometry) -> int:
    """Neighbouring rows share most of what they load, unless a stride or a dilation sets their windows apart."""
    return _ROWS_THAT_SHARE if geometry.stride[0] == geometry.dilation[0] == 1 else 1


def has_long_rows(geometry: Geometry) -> bool:
    """Whether wide tiles pay. On short rows they leave much of the GPU idle."""
    return geometry.length >= _SHORTEST_LONG_ROW


def tile_channels(channels: int) -> int:
    return min(next_power_of_2(channels), _MOST_CHANNELS_A_TILE)


@triton.jit
def split_tile(index: Scalar, size: Scalar, TILE: tl.constexpr) -> tuple[Scalar, Scalar]:
    """Peels one tiled axis off a flat program index: what is left of the index, and where the tile starts.

    Grids are flat because CUDA limits their other two axes to 65,535.
    """
    tiles = (size + TILE - 1) // TILE
    return index // tiles, index % tiles * TILE
