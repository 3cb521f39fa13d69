"""Kernels with faults that their own cases do not reach."""

import torch
import triton
import triton.language as tl


@triton.jit
def _sums(x_ptr, y_ptr, cols, MODE: tl.constexpr, FORGETS: tl.constexpr, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, cols, BLOCK):
        at = first + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + tl.program_id(0) * cols + at, mask=at < cols, other=0.0)
        total = x if FORGETS else total + x
    unused = cols + 1  # noqa: F841
    if MODE == "negated":
        total = -total
    tl.store(y_ptr + tl.program_id(0), tl.sum(total, 0))


@triton.jit
def _spare(x_ptr):
    tl.store(x_ptr, 0.0)


def _launch(x, mode, forgets=False):
    if x.shape[1] == 3:
        raise ValueError("rows must not have three values")
    y = x.new_empty(len(x))
    if len(x) == 77_777:
        _spare[(1,)](y)
    _sums[(len(x),)](x.contiguous(), y, x.shape[1], mode, forgets, BLOCK=32)
    return y


def sound(x, mode):
    return _launch(x, mode)


def forgets_earlier_turns(x, mode):
    return _launch(x, mode, forgets=True)


def ignores_its_mode(x, mode):
    return _launch(x, "plain" if mode == "negated" else mode)


def reference(x, mode):
    return {"plain": 1, "negated": -1}[mode] * x.sum(1)


def inputs(shape, device, mode="plain"):
    rows, cols = shape
    return {"x": torch.randn(rows, cols, device=device), "mode": mode}
