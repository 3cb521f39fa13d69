import torch
import triton
import triton.language as tl

from . import entry
from .common import double, fresh


def vector(n, dtype, device):
    return (torch.randn(n, dtype=dtype, device=device),)


@entry(double, vector, "accuracy", "shrunk to n=1025", 'dtype = "float32", n = { min = 1, max = 5000, count = 5 }')
def only_the_first_block(x, fault):
    y = 2 * x
    if fault:
        y[1024:] = 0
    return y


def matrix(rows, cols, dtype, device):
    return torch.randn(rows, cols, dtype=dtype, device=device), torch.randn(cols, dtype=dtype, device=device)


@entry(
    lambda x, w: x * w, matrix, "accuracy", "slices", 'dtype = "float16", rows = 70000, cols = 256', devices=("cpu",)
)
def row_index_wraps(x, w, fault):
    y = x * w
    if fault:
        y[65536:] = y[: len(x) - 65536].clone()
    return y


@triton.jit
def _double_on_axis(x_ptr, y_ptr, AXIS: tl.constexpr):
    at = tl.program_id(AXIS)
    tl.store(y_ptr + at, 2 * tl.load(x_ptr + at))


@entry(double, vector, "accuracy", "invalid argument", 'dtype = "float32", n = 70000', devices=("cuda",))
def too_many_programs_on_the_second_axis(x, fault):
    y = fresh(x)
    _double_on_axis[(1, len(x)) if fault else (len(x),)](x.contiguous(), y, AXIS=int(fault))
    return y
