"""An autotuned kernel whose grid fits only its first config, which short inputs do not show."""

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 16})], key=["n"])
@triton.jit
def _negate(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, -tl.load(x_ptr + at, mask=at < n), mask=at < n)


def negate(x):
    y = x.new_empty(len(x))
    _negate[(triton.cdiv(len(x), 32),)](x.contiguous(), y, len(x))
    return y


def reference(x):
    return -x


def inputs(n, device):
    return {"x": torch.randn(n, device=device)}
