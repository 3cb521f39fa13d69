"""The interpreter's bfloat16 and 8-bit floats, against torch's."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton.language as tl

from kernelgate.backends.triton.interpreter.floats import rounded, values_of

TYPES = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}


@pytest.fixture(params=TYPES, ids=str)
def dtype(request):
    return request.param


def every_value(dtype):
    bits = np.arange(2**dtype.primitive_bitwidth).astype(f"uint{dtype.primitive_bitwidth}")
    return bits, torch.from_numpy(bits).view(TYPES[dtype]).float().numpy()


def decoded(bits, dtype):
    return values_of(SimpleNamespace(data=bits, dtype=dtype))


def around_every_step(dtype):
    """Each finite value, each tie between two, and the floats on both sides of those."""
    values = every_value(dtype)[1]
    steps = np.sort(values[np.isfinite(values)])
    points = np.concatenate([steps, steps[1:] / 2 + steps[:-1] / 2])
    near = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
    return near.clip(steps[0], steps[-1]), steps


def test_every_code_has_torchs_value(dtype):
    bits, values = every_value(dtype)
    np.testing.assert_array_equal(decoded(bits, dtype), values)


def test_rounding_is_to_the_nearest_and_ties_go_to_even(dtype):
    values, _ = around_every_step(dtype)
    expected = torch.from_numpy(values).to(TYPES[dtype]).float().numpy()
    np.testing.assert_array_equal(decoded(rounded(values, dtype), dtype).view(np.uint32), expected.view(np.uint32))


def test_rounding_towards_zero_takes_the_next_step_down(dtype):
    values, steps = around_every_step(dtype)
    expected = np.copysign(steps[np.searchsorted(steps, np.abs(values), "right") - 1], values)
    np.testing.assert_array_equal(decoded(rounded(values, dtype, toward_zero=True), dtype), expected)


def test_eight_bits_saturate_and_bfloat16_overflows(dtype):
    largest = np.inf if dtype == tl.bfloat16 else torch.finfo(TYPES[dtype]).max
    values = np.array([3.4e38, -np.inf, np.nan], np.float32)
    np.testing.assert_array_equal(decoded(rounded(values, dtype), dtype), [largest, -largest, np.nan])
