"""Measures a GPU's peak memory bandwidth and arithmetic throughput, for the roofline."""

import statistics
from collections.abc import Callable

import torch

from ..backends.base import DeviceTimer
from ..harness.settings import allow_tf32
from ..records.run import Ceilings

_COPIED_BYTES = 256 << 20
_MATRIX_SIZE = 4096
_SAMPLES = 5


def measure_ceilings(timer: DeviceTimer, device: torch.device) -> Ceilings:
    """Measure the bytes that a device moves in a second, and its FLOPS in 16-bit and in float32 matrix products."""
    allow_tf32(False)
    source = torch.rand(_COPIED_BYTES // 4, device=device)
    bandwidth = _measure_rate(timer, 2 * _COPIED_BYTES, lambda: source + 1)
    flops = {
        "16-bit": _measure_matmul_flops(timer, device, torch.float16),
        "float32": _measure_matmul_flops(timer, device, torch.float32),
    }
    return Ceilings(bandwidth, flops)


def _measure_matmul_flops(timer: DeviceTimer, device: torch.device, dtype: torch.dtype) -> float:
    """Return the floating-point operations a second that a large matrix product reaches in a dtype."""
    matrix = torch.randn(_MATRIX_SIZE, _MATRIX_SIZE, dtype=dtype, device=device)
    return _measure_rate(timer, 2 * _MATRIX_SIZE**3, lambda: matrix @ matrix)


def _measure_rate(timer: DeviceTimer, amount: float, call: Callable[[], object]) -> float:
    """Warm a call up and time it, and return the `amount` of work that it does divided by its median seconds."""
    call()
    samples = timer.sample(lambda: call, _SAMPLES, seconds_a_call=0.001)
    return amount / statistics.median(sample.microseconds for sample in samples) * 1e6
