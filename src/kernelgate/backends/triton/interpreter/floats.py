"""Converts to and from narrow floats: bfloat16 and 8-bit ones, which NumPy lacks and the interpreter keeps as bits."""

import functools
from typing import Any

import numpy as np
import torch

from .activity import skip_as_unsupported

_FP8_DTYPES = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
# The value of each of the 256 codes. Made now, as a torch operation inside a launch would be
# taken for the kernel's own.
_FP8_VALUES = {
    name: torch.arange(256, device="cpu").byte().view(dtype).float().numpy() for name, dtype in _FP8_DTYPES.items()
}
_FP8_SIGN = 0x80
_FP8_NAN = 0x7F
_BF16_NAN = 0x7FFF


def is_narrow(dtype: Any) -> bool:
    """Return whether a Triton type is bfloat16 or an 8-bit float, which NumPy lacks."""
    return dtype.scalar.name.startswith(("bf16", "fp8"))


def values_of(handle: Any) -> np.ndarray:
    """Return a tensor of Triton's interpreter as a NumPy array, with bfloat16 and 8-bit floats decoded to float32."""
    if not is_narrow(handle.dtype):
        return handle.data
    if handle.dtype.scalar.is_bf16():
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return _fp8_values(handle.dtype.scalar.name)[handle.data]


def rounded(values: np.ndarray, dtype: Any, toward_zero: bool = False) -> np.ndarray:
    """Return a NumPy array rounded to a Triton float type as an NVIDIA GPU rounds: to nearest, or toward zero.

    For bfloat16 and 8-bit floats, which NumPy lacks, the result holds their bit patterns as unsigned integers.
    """
    name = dtype.scalar.name
    if name == "bf16":
        single = values.astype(np.float32)
        bits = single.view(np.uint32)
        if not toward_zero:
            bits = bits + (0x7FFF + (bits >> 16 & 1))  # to the nearest, ties to even
        return np.where(np.isnan(single), _BF16_NAN, bits >> 16).astype(np.uint16)
    if name.startswith("fp8"):
        return _round_to_fp8(values, name, toward_zero)
    nearest = values.astype(f"float{dtype.scalar.primitive_bitwidth}")
    if toward_zero:
        return np.where(abs(nearest) > abs(values), np.nextafter(nearest, 0), nearest)
    return nearest


def _round_to_fp8(values: np.ndarray, name: str, toward_zero: bool) -> np.ndarray:
    """Round an array to the 8-bit float type `name`, such as "fp8e5", and return the bit patterns as uint8.

    Rounding is to the nearest with ties to even, or toward zero. What is too large becomes the largest finite value.
    """
    steps, magnitude = _fp8_magnitudes(name), np.abs(values)
    if toward_zero:
        code = np.searchsorted(steps, magnitude, "right") - 1
    else:
        middles = (steps[:-1] + steps[1:]) / 2
        down, up = np.searchsorted(middles, magnitude, "left"), np.searchsorted(middles, magnitude, "right")
        code = np.where(down % 2, up, down)
    return np.where(np.isnan(values), _FP8_NAN, code | np.signbit(values) * _FP8_SIGN).astype(np.uint8)


@functools.cache
def _fp8_magnitudes(name: str) -> np.ndarray:
    """Return the finite, non-negative values of an 8-bit float type, in rising order."""
    positive = _fp8_values(name)[:_FP8_SIGN]
    return positive[np.isfinite(positive)]


def _fp8_values(name: str) -> np.ndarray:
    """Return the value of each of an 8-bit float type's 256 codes. Skip the case for a type that is not known."""
    if name not in _FP8_VALUES:
        skip_as_unsupported(f"Triton's interpreter cannot compute in {name}")
    return _FP8_VALUES[name]
