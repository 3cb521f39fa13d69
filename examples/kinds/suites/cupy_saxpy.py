"""A CUDA kernel, through CuPy, that works in place."""

import functools
from typing import Any

import numpy as np
import torch

_SOURCE = """
extern "C" __global__ void saxpy(float a, const float* x, float* y, long long n) {
    long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (at < n) y[at] += a * x[at];
}
"""


@functools.cache
def _saxpy() -> Any:
    import cupy

    return cupy.RawKernel(_SOURCE, "saxpy")


def kernel(a: float, x: torch.Tensor, y: torch.Tensor) -> None:
    import cupy

    if not (x.is_contiguous() and y.is_contiguous()):
        raise ValueError("x and y must be contiguous")
    arguments = (np.float32(a), np.uint64(x.data_ptr()), np.uint64(y.data_ptr()), np.int64(x.numel()))
    with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
        _saxpy()((-(-x.numel() // 256),), (256,), arguments)


def reference(a: float, x: torch.Tensor, y: torch.Tensor) -> None:
    y += a * x


def inputs(n: int, device: torch.device) -> dict[str, Any]:
    return {"a": 1.5, "x": torch.randn(n, device=device), "y": torch.randn(n, device=device)}
