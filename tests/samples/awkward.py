"""Operators at the edges of what kernelgate can run and judge."""

import os
import time
import unittest
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from doubling import double, inputs, sound  # noqa: F401
from triton.experimental import gluon


@gluon.jit
def _in_gluon(x_ptr):
    pass


def gluon_kernel(x):
    _in_gluon[(1,)](x)
    return double(x)


@triton.jit
def _odd(x_ptr, HOW: tl.constexpr):
    at = tl.arange(0, 16)
    if HOW == "descriptor atomic":
        tl.make_tensor_descriptor(x_ptr, [64], [1], [16]).atomic_add([0], tl.zeros((16,), tl.float32))
    if HOW == "sound":  # a tuple has `values` only when it is compiled
        pair = at, at
        tl.store(x_ptr + pair.values[0], 0)
    if HOW == "no such axis":
        tl.store(x_ptr, tl.sum(at, 3))


def launching(how):
    def kernel(x):
        _odd[(1,)](x.clone(), how)
        return double(x)

    return kernel


descriptor_atomic, trips_the_interpreter, sums_a_missing_axis = map(
    launching, ("descriptor atomic", "sound", "no such axis")
)


def moves_to_cuda(x):
    return double(x.cuda())


def checks_its_device(x):
    if x.device.type != "cuda":
        raise ValueError("wrong device")
    return double(x)


def chooses_by_device(x):
    return x * 3 if x.is_cuda or torch.cuda.is_available() or torch.cuda.device_count() > 0 else double(x)


@triton.jit
def _double(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, 2 * tl.load(x_ptr + at, mask=at < n), mask=at < n)


def _count(*_, **__):
    with Path("launches").open("a") as file:
        file.write("x")


_double.add_pre_run_hook(_count)
CONFIGS = [triton.Config({"BLOCK": 128 << n}, num_warps=warps) for n in range(3) for warps in (1, 2, 4, 8)]
_tuned = triton.autotune(CONFIGS, ["n"])(_double)


def tuned(x):
    _tuned[(1,)](x.contiguous(), y := torch.empty(x.shape), len(x))
    return y


def hides_its_result(x):
    return double(x), (each for each in x)


def labels_its_result(x):
    return double(x), "fast path", x.dtype, None, 1j


def takes_a_second(x):
    time.sleep(1)
    return double(x)


def aborts_on_large_values(x):
    if x.abs().max() > 100:
        os.abort()
    return double(x)


def skips_small_values(x):
    if x.abs().max() < 1:
        pytest.skip("too small")
    return double(x)


def wrong_when_large(x):
    return double(x).clamp(max=50)


def needs_a_package(*_, **__):
    pytest.importorskip("not_installed")


def skipping_inputs(n, device):
    raise unittest.SkipTest("no data here")


def two_vectors(n, device):
    return {"x": torch.randn(n), "y": torch.randn(n, requires_grad=True)}


def add(x, y):
    return x + y


class _AddDense(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y, trusts_its_gradient):
        ctx.trusts = trusts_its_gradient
        return x.as_strided(x.shape, (1,)) + y.as_strided(y.shape, (1,))

    @staticmethod
    def backward(ctx, dz):
        return None, dz.as_strided(dz.shape, (1,)).clone() if ctx.trusts else dz.clone(), None


def adds_dense(x, y):
    return _AddDense.apply(x, y, False)


def adds_dense_backward_too(x, y):
    return _AddDense.apply(x, y, True)


def crashes_when_strided(x):
    return double(x) if x.is_contiguous() else os.abort()


def refuses(x):
    return {1: double}[x.stride(0)](x)
