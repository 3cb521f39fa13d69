"""The most that this GPU moves and multiplies in a second, for the roofline."""

import statistics
from collections.abc import Callable

import torch

from ..backends.base import DeviceTimer
from ..harness.settings import allow_tf32
from ..records.run import Ceilings

_COPIED_BYTES, _SIDE, _SAMPLES = 256 << 20, 4096, 5


def ceilings(timer: DeviceTimer, device: torch.device) -> Ceilings:
    def per_second(amount: float, call: Callable[[], object]) -> float:
        call()
        samples = timer.sample(lambda: call, _SAMPLES, seconds_a_call=0.001)
        return amount / statistics.median(each.microseconds for each in samples) * 1e6

    def flops(dtype: torch.dtype) -> float:
        matrix = torch.randn(_SIDE, _SIDE, dtype=dtype, device=device)
        return per_second(2 * _SIDE**3, lambda: matrix @ matrix)

    allow_tf32(False)
    source = torch.rand(_COPIED_BYTES // 4, device=device)
    bandwidth = per_second(2 * _COPIED_BYTES, lambda: source + 1)
    return Ceilings(bandwidth, {"16-bit": flops(torch.float16), "float32": flops(torch.float32)})
