"""How the kernels are compiled and how they split their work."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from .._launch import Scalar, next_power_of_2
from .geometry import Geometry

_MOST_CHANNELS_A_TILE = 4
_ROWS_THAT_SHARE = 4


def unspecialized_jit(kernel: Callable[..., None]) -> Any:
    """`triton.jit` that compiles once for all lengths and alignments.

    Shifted taps and the triangular mask rule out vector loads, so knowing what divides by 16 would gain little.
    """
    parameters = inspect.signature(kernel).parameters
    run_time = [name for name, parameter in parameters.items() if parameter.annotation is not tl.constexpr]
    return triton.jit(kernel, do_not_specialize=run_time)


def tile_rows(geometry: Geometry) -> int:
    """Neighbouring rows share most of what they load, unless a stride or a dilation sets their windows apart."""
    return _ROWS_THAT_SHARE if geometry.stride[0] == geometry.dilation[0] == 1 else 1


def tile_channels(channels: int) -> int:
    return min(next_power_of_2(channels), _MOST_CHANNELS_A_TILE)


@triton.jit
def split_tile(index: Scalar, size: Scalar, TILE: tl.constexpr) -> tuple[Scalar, Scalar]:
    """Peels one tiled axis off a flat program index: what is left of the index, and where the tile starts.

    Grids are flat because CUDA limits their other two axes to 65,535.
    """
    tiles = (size + TILE - 1) // TILE
    return index // tiles, index % tiles * TILE
