import torch
import triton
import triton.language as tl

from . import entry
from .common import double, double_into, fresh, normal, with_backward


@triton.jit
def _double_tail(x_ptr, y_ptr, n, reads, writes, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y_ptr + at, 2 * tl.load(x_ptr + at, mask=at < reads, other=0.0), mask=at < writes)


@entry(double, normal(x=100), "memory", "bytes past the end of output")
def store_without_a_mask(x, fault):
    y = fresh(x)
    _double_tail[(1,)](x.contiguous(), y, 100, 100, 128 if fault else 100, BLOCK=128)
    return y


@entry(double, normal(x=100), "memory", "read past the end of x", devices=("cpu",))
def load_without_a_mask(x, fault):
    """What it reads is thrown away, so on a GPU only compute-sanitizer sees it."""
    y = fresh(x)
    _double_tail[(1,)](x.contiguous(), y, 100, 101 if fault else 100, 100, BLOCK=128)
    return y


@triton.jit
def _reduce(x_ptr, y_ptr, first, beyond, BLOCK: tl.constexpr, PEAK: tl.constexpr):
    at = first + tl.arange(0, BLOCK)
    if PEAK:
        tl.store(y_ptr, tl.max(tl.load(x_ptr + at, mask=at < beyond, other=-float("inf"))))
    else:
        tl.store(y_ptr, tl.sum(tl.load(x_ptr + at, mask=at < beyond, other=0.0)))


@entry(lambda x: x.sum(), normal(x=100), "memory", "read outside a tensor")
def sum_starts_one_early(x, fault):
    y = x.new_empty(())
    _reduce[(1,)](x.contiguous(), y, -1 if fault else 0, 100, BLOCK=128, PEAK=False)
    return y


@entry(lambda x: x.max(), normal(x=100), "memory", "read outside a tensor")
def maximum_ends_one_late(x, fault):
    y = x.new_empty(())
    _reduce[(1,)](x.contiguous(), y, 0, 101 if fault else 100, BLOCK=128, PEAK=True)
    return y


@triton.jit
def _lower_triangle(x_ptr, y_ptr, N: tl.constexpr, ONLY_BELOW: tl.constexpr):
    row, col = tl.arange(0, N)[:, None], tl.arange(0, N)[None, :]
    kept = tl.where(col <= row, tl.load(x_ptr + row * N + col), 0.0)
    tl.store(y_ptr + row * N + col, kept, mask=(col <= row) | (not ONLY_BELOW))


@entry(lambda x: x.tril(), normal(x=(16, 16)), "memory", "memory never written")
def zeros_never_written(x, fault):
    y = fresh(x)
    _lower_triangle[(1,)](x.contiguous(), y, N=16, ONLY_BELOW=fault)
    return y


@entry(lambda x: x[:4] * 2, normal(grad=True, x=(8, 16)), "memory", "x.grad changes with")
def gradient_of_unused_rows_never_written(x, fault):
    def backward(ctx, dy, x):
        return double_into(fresh(x) if fault else x.new_zeros(x.shape), dy.contiguous())

    return with_backward(lambda ctx, x: x[:4] * 2, backward, x)


@torch.library.custom_op("corpus::double", mutates_args=())
def _double_op(x: torch.Tensor, n: int) -> torch.Tensor:
    return double_into(fresh(x), x.contiguous(), n)


@entry(double, normal(x=100), "memory", "memory never written")
def tail_never_written_inside_a_custom_op(x, fault):
    return _double_op(x, 96 if fault else 100)
