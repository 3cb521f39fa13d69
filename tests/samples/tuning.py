"""Triton kernels whose launches the gate explains."""

import os
import time

import torch
import triton
import triton.language as tl
from doubling import double, inputs  # noqa: F401


@triton.jit
def _double(x_ptr, y_ptr, N: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, 2 * tl.load(x_ptr + at, mask=at < N), mask=at < N)


def size_is_constexpr(x):
    y = torch.empty(x.shape, device=x.device)
    _double[(1,)](x.contiguous(), y, N=len(x), BLOCK=128)
    return y


def by_chance(call, quantiles):
    """Noise in the tuning: the base's process prefers the first config, and the work tree's the second."""
    by_chance.calls = getattr(by_chance, "calls", 0) + 1
    return [(by_chance.calls + ("kernelgate-base-" in os.fspath(__file__))) % 2] * len(quantiles)


_tuned = triton.autotune([triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 256})], ["N"])(_double)
_tuned.__class__ = type("Tuner", (type(_tuned),), {"do_bench": staticmethod(by_chance)})


def second_config_is_slow(x):
    y = torch.empty(x.shape, device=x.device)
    _tuned[(1,)](x.contiguous(), y, len(x))
    time.sleep(0.02 * (_tuned.best_config.kwargs["BLOCK"] == 256))
    return y
