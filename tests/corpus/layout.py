import torch
import triton
import triton.language as tl

from . import entry
from .common import double, double_into, fresh, normal, product, with_backward


@entry(double, normal(x=(6, 20)), "layout", "with x transposed")
def input_taken_for_contiguous(x, fault):
    return double_into(fresh(x), x if fault else x.contiguous())


@entry(double, normal(grad=True, x=(6, 20)), "layout", "the gradient of output transposed")
def incoming_gradient_taken_for_contiguous(x, fault):
    return with_backward(
        lambda ctx, x: 2 * x, lambda ctx, dy, x: double_into(fresh(x), dy if fault else dy.contiguous()), x
    )


@triton.jit
def _multiply_rows(x_ptr, y_ptr, z_ptr, x_stride, y_stride, cols, BLOCK: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * x_stride + col, mask=col < cols)
    tl.store(z_ptr + row * cols + col, x * tl.load(y_ptr + row * y_stride + col, mask=col < cols), mask=col < cols)


def multiply_rows(x, y, strides):
    x, y = (each if each.stride(1) == 1 else each.contiguous() for each in (x, y))
    z = fresh(x)
    _multiply_rows[(len(x),)](x, y, z, *strides(x, y), x.shape[1], BLOCK=32)
    return z


@entry(product, normal(x=(3, 20), y=(3, 20)), "layout", "sliced")
def one_stride_for_two_tensors(x, y, fault):
    return multiply_rows(x, y, lambda x, y: (x.stride(0), (x if fault else y).stride(0)))


@entry(product, normal(x=(3, 20), y=(3, 20)), "layout", "with y expanded")
def zero_stride_taken_for_a_default(x, y, fault):
    return multiply_rows(x, y, lambda x, y: (x.stride(0), y.stride(0) or 20 * fault))


@entry(double, normal(x=(6, 20)), "layout", "with x offset")
def storage_offset_dropped(x, fault):
    x = x.contiguous()
    return 2 * x.as_strided(x.shape, x.stride(), 0 if fault else x.storage_offset())


@entry(double, normal(x=(2, 3, 20)))
def refused_by_a_view(x):
    return (2 * x.view(-1)).view(x.shape)


@entry(double, normal(grad=True, x=(6, 20)), "layout", "trips over")
def incoming_gradient_refused(x, fault):
    def backward(ctx, dy, x):
        assert dy.is_contiguous() or not fault, "give me a dense gradient"
        return 2 * dy

    return with_backward(lambda ctx, x: 2 * x, backward, x)


@entry(double, normal(grad=True, x=(6, 20)), "layout", "the gradient of output expanded")
def gradient_of_a_sum_taken_for_dense(x, fault):
    def backward(ctx, dy, x):
        is_dense = dy.is_contiguous() or (fault and not any(dy.stride()))
        return double_into(fresh(x), dy if is_dense else dy.clone(memory_format=torch.contiguous_format))

    return with_backward(lambda ctx, x: 2 * x, backward, x)
