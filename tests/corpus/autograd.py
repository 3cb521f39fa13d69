import torch

from . import entry
from .common import double_into, normal, product, with_backward

PAIR = normal(grad=True, x=(4, 25), y=(4, 25))


def multiply(ctx, x, y):
    return x * y


@entry(lambda x: x * x, normal(grad=True, x=100), "autograd", "second backward pass differs")
def saved_value_spent_by_backward(x, fault):
    def forward(ctx, x):
        ctx.copy = x.clone(memory_format=torch.contiguous_format)
        return x * x

    return with_backward(forward, lambda ctx, dy, x: dy * (double_into(ctx.copy, ctx.copy) if fault else 2 * x), x)


@entry(product, PAIR, "autograd", "with x frozen")
def wrong_flag_for_a_gradient(x, y, fault):
    def backward(ctx, dz, x, y):
        return dz * y, dz * x if ctx.needs_input_grad[0 if fault else 1] else None

    return with_backward(multiply, backward, x, y)


@entry(product, PAIR, "autograd", "with x, y frozen, the kernel raised")
def needs_a_gradient_to_run(x, y, fault):
    if x.requires_grad or y.requires_grad or not fault:
        z = x * y
    return z


@entry(product, PAIR, "autograd", "wrong under no_grad")
def wrong_inference_path(x, y, fault):
    return x * (y if torch.is_grad_enabled() or not fault else y.abs())


@entry(product, PAIR, "accuracy", "missing gradient")
def gradient_forgotten(x, y, fault):
    return with_backward(multiply, lambda ctx, dz, x, y: (dz * y, None if fault else dz * x), x, y)


@entry(product, PAIR, "accuracy", "a narrower dtype")
def gradient_in_the_wrong_dtype(x, y, fault):
    dtype = torch.bfloat16 if fault else x.dtype
    return with_backward(multiply, lambda ctx, dz, x, y: (dz * y, (dz * x).to(dtype)), x, y)


@entry(product, PAIR, "accuracy", "expected shape compatible with")
def gradient_in_the_wrong_shape(x, y, fault):
    return with_backward(multiply, lambda ctx, dz, x, y: (dz * y, (dz * x).flatten(0, fault + 0)), x, y)


@entry(lambda x: (x * x).sum(1), normal(grad=True, x=(4, 25)), "accuracy", "wrong gradient")
def one_incoming_value_for_every_row(x, fault):
    return with_backward(lambda ctx, x: (x * x).sum(1), lambda ctx, dy, x: 2 * x * (dy[0] if fault else dy[:, None]), x)
