"""Kernels that raise for some arguments, on purpose or by accident."""

import torch
import triton
import triton.language as tl

_SCALES = {"plain": 1.0}


@triton.jit
def _refuse_negation(MODE: tl.constexpr):
    tl.static_assert(MODE != "negated")


@triton.jit
def _copy(x_ptr, y_ptr, MODE: tl.constexpr, HOW: tl.constexpr):
    at = tl.arange(0, 4)
    x = tl.load(x_ptr + at)
    if HOW == "static_assert":
        _refuse_negation(MODE)
    if MODE == "negated":
        # The interpreter never enters this branch, but the compiler reads it.
        if tl.program_id(0) > 0:
            if HOW == "late_static_assert":
                _refuse_negation(MODE)
            if HOW == "does_not_compile":
                x = tl.zeros((8,), tl.float32)
        if HOW == "misuses_triton":
            x = tl.flip(x, 1)
        x = -x
    tl.store(y_ptr + at, x)


def _launch(x, mode, how):
    y = x.new_empty(4)
    _copy[(1,)](x.contiguous(), y, mode, how)
    return y


def static_assert(x, mode):
    return _launch(x, mode, "static_assert")


def late_static_assert(x, mode):
    return _launch(x, mode, "late_static_assert")


def does_not_compile(x, mode):
    return _launch(x, mode, "does_not_compile")


def misuses_triton(x, mode):
    return _launch(x, mode, "misuses_triton")


def key_error(x, mode):
    return _SCALES[mode] * x


def asserts(x, mode):
    assert mode in _SCALES
    return x.clone()


def reference(x, mode):
    return {"plain": 1, "negated": -1}[mode] * x


def inputs(device, mode="plain"):
    return {"x": torch.randn(4, device=device), "mode": mode}
