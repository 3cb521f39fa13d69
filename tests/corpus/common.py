import torch
import triton
import triton.language as tl


def normal(grad=False, scale=1.0, **shapes):
    """An ordinary input maker."""

    def make(dtype, device):
        return {
            name: (scale * torch.randn(shape, device=device)).to(dtype).requires_grad_(grad)
            for name, shape in shapes.items()
        }

    return make


def double(x):
    return 2 * x


def softmax(x):
    return x.softmax(-1)


def product(x, y):
    return x * y


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


@triton.jit
def _double(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, 2 * tl.load(x_ptr + at, mask=at < n), mask=at < n)


def double_into(y, x, n=None):
    """Takes both tensors for contiguous."""
    n = x.numel() if n is None else n
    _double[(triton.cdiv(n, 512),)](x, y, n, BLOCK=512)
    return y


def fresh(like):
    return torch.empty(like.shape, dtype=like.dtype, device=like.device)


def with_backward(forward, backward, *inputs):
    """`backward(ctx, dy, *inputs)` gives the gradients."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(ctx, *inputs)

        @staticmethod
        def backward(ctx, dy):
            return backward(ctx, dy, *ctx.saved_tensors)

    return Function.apply(*inputs)
