"""How the kernels are compiled and how they split their work."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from .._launch import INTERPRETED, Scalar, next_power_of_2

_MOST_CHANNELS_A_TILE = 4


def unspecialized_jit(kernel: Callable[..., None]) -> Any:
    """`triton.jit` that compiles once for all lengths and alignments.

    Shifted taps and the triangular mask rule out vector loads, so knowing what divides by 16 would gain little.
    """
    parameters = inspect.signature(kernel).parameters
    run_time = [name for name, parameter in parameters.items() if parameter.annotation is not tl.constexpr]
    return triton.jit(kernel, do_not_specialize=run_time)


def tile_rows(on_gpu: int) -> int:
    """The interpreter's time goes with the number of programs, not with their size."""
    return 16 if INTERPRETED else on_gpu


def tile_channels(channels: int) -> int:
    return min(next_power_of_2(channels), _MOST_CHANNELS_A_TILE)


@triton.jit
def split_tile(index: Scalar, size: Scalar, TILE: tl.constexpr) -> tuple[Scalar, Scalar]:
    """Peels one tiled axis off a flat program index: what is left of the index, and where the tile starts.

    Grids are flat because CUDA limits their other two axes to 65,535.
    """
    tiles = (size + TILE - 1) // TILE
    return index // tiles, index % tiles * TILE
