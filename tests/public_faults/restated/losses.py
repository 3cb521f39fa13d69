"""Cross entropy whose gradient at the true class is rounded to 16 bits before 1 is taken from it."""

from functools import partial

import torch
import triton
import triton.language as tl


@triton.jit
def _store_gradient(gradient, logits, columns, width, target, picked, total, scale, MENDED: tl.constexpr):
    tl.store(gradient + columns, tl.exp(logits - total) * scale, columns < width)
    tl.debug_barrier()
    if MENDED:
        tl.store(gradient + target, (tl.exp(picked - total) - 1) * scale)
    else:
        tl.store(gradient + target, tl.load(gradient + target).to(tl.float32) - scale)


@triton.jit
def _rows(
    x, targets, losses, incoming, gradient, width, GRADIENT: tl.constexpr, BLOCK: tl.constexpr, MENDED: tl.constexpr
):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    target = tl.load(targets + row)
    logits = tl.load(x + row * width + columns, columns < width, float("-inf")).to(tl.float32)
    picked = tl.load(x + row * width + target).to(tl.float32)
    largest = tl.max(logits, 0)
    total = tl.log(tl.sum(tl.exp(logits - largest), 0))
    logits, picked = logits - largest, picked - largest
    if losses is not None:
        tl.store(losses + row, total - picked)
    if GRADIENT:
        scale = 1.0 if incoming is None else tl.load(incoming + row).to(tl.float32)
        _store_gradient(gradient + row * width, logits, columns, width, target, picked, total, scale, MENDED)


def _launch(x, targets, losses, incoming, gradient, mended):
    block = triton.next_power_of_2(x.shape[1])
    _rows[(len(x),)](x, targets, losses, incoming, gradient, x.shape[1], gradient is not None, block, mended)


class _GradientInForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, targets, mended):
        losses, gradient = x.new_empty(len(x)), torch.empty_like(x)
        _launch(x, targets, losses, None, gradient, mended)
        ctx.save_for_backward(gradient)
        return losses

    @staticmethod
    def backward(ctx, incoming):
        return ctx.saved_tensors[0] * incoming[:, None], None, None


class _GradientInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, targets, mended):
        losses = x.new_empty(len(x))
        _launch(x, targets, losses, None, None, mended)
        ctx.save_for_backward(x, targets)
        ctx.mended = mended
        return losses

    @staticmethod
    def backward(ctx, incoming):
        x, targets = ctx.saved_tensors
        gradient = torch.empty_like(x)
        _launch(x, targets, None, incoming.contiguous(), gradient, ctx.mended)
        return gradient, None, None


def gradient_in_forward(x, targets, mended=False):
    """Liger-Kernel be1cdc17."""
    return _GradientInForward.apply(x.contiguous(), targets.contiguous(), mended)


def gradient_in_backward(x, targets, mended=False):
    """Liger-Kernel 33936a8e."""
    return _GradientInBackward.apply(x.contiguous(), targets.contiguous(), mended)


def reference(x, targets):
    return torch.nn.functional.cross_entropy(x, targets, reduction="none")


def inputs(rows, classes, dtype, device):
    x = torch.randn(rows, classes, device=device, dtype=dtype, requires_grad=True)
    return {"x": x, "targets": torch.randint(classes, (rows,), device=device)}


gradient_in_forward_mended = partial(gradient_in_forward, mended=True)
gradient_in_backward_mended = partial(gradient_in_backward, mended=True)
