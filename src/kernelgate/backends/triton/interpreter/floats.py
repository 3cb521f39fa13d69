"""bfloat16 and 8-bit floats, which NumPy lacks and the interpreter keeps as their bits."""

import functools
from typing import Any

import numpy as np
import torch

from .journal import give_up

_EIGHT_BITS = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
# Made now, as a torch operation inside a launch would be taken for the kernel's own.
_VALUES = {
    name: torch.arange(256, device="cpu").byte().view(dtype).float().numpy() for name, dtype in _EIGHT_BITS.items()
}
_SIGN, _NAN, _BF16_NAN = 0x80, 0x7F, 0x7FFF


def is_narrow(dtype: Any) -> bool:
    return dtype.scalar.name.startswith(("bf16", "fp8"))


def values_of(handle: Any) -> np.ndarray:
    """Give the numbers that a handle holds. Narrow floats come as float32."""
    if not is_narrow(handle.dtype):
        return handle.data
    if handle.dtype.scalar.is_bf16():
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return _table(handle.dtype.scalar.name)[handle.data]


def rounded(values: np.ndarray, dtype: Any, toward_zero: bool = False) -> np.ndarray:
    """Round numbers to a floating-point type as an NVIDIA GPU does, and give what the interpreter stores for it."""
    name = dtype.scalar.name
    if name == "bf16":
        single = values.astype(np.float32)
        bits = single.view(np.uint32)
        bits = bits if toward_zero else bits + (0x7FFF + (bits >> 16 & 1))
        return np.where(np.isnan(single), _BF16_NAN, bits >> 16).astype(np.uint16)
    if name.startswith("fp8"):
        return _to_eight_bits(values, name, toward_zero)
    nearest = values.astype(f"float{dtype.scalar.primitive_bitwidth}")
    return np.where(abs(nearest) > abs(values), np.nextafter(nearest, 0), nearest) if toward_zero else nearest


def _to_eight_bits(values: np.ndarray, name: str, toward_zero: bool) -> np.ndarray:
    """Round to the nearest, ties to even. What is too large becomes the largest finite value."""
    steps, size = _steps(name), np.abs(values)
    if toward_zero:
        code = np.searchsorted(steps, size, "right") - 1
    else:
        middles = (steps[:-1] + steps[1:]) / 2
        down, up = np.searchsorted(middles, size, "left"), np.searchsorted(middles, size, "right")
        code = np.where(down % 2, up, down)
    return np.where(np.isnan(values), _NAN, code | np.signbit(values) * _SIGN).astype(np.uint8)


@functools.cache
def _steps(name: str) -> np.ndarray:
    positive = _table(name)[:_SIGN]
    return positive[np.isfinite(positive)]


def _table(name: str) -> np.ndarray:
    if name not in _VALUES:
        give_up(f"Triton's interpreter cannot compute in {name}")
    return _VALUES[name]
