"""A kernel with branches that only some calls take."""

import torch
import triton
import triton.language as tl


@triton.jit
def _shifted(x):
    return x + 1


@triton.jit
def _scale(x_ptr, y_ptr, n, CLIP: tl.constexpr, WIDE: tl.constexpr):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    x = tl.load(x_ptr + at, mask=at < n)
    if WIDE:
        kind: tl.constexpr = tl.float64
    else:
        kind: tl.constexpr = tl.float32
    if CLIP:
        x = tl.minimum(_shifted(x), 6.0)
    tl.store(y_ptr + at, x.to(kind) * 2, mask=at < n)


def scale(x, clip=False):
    y = torch.empty_like(x := x.contiguous())
    _scale[(triton.cdiv(len(x), 128),)](x, y, len(x), clip, False)
    return y


def reference(x, clip=False):
    return (x + 1).clamp(max=6) * 2 if clip else x * 2


def inputs(n, device, clip=False):
    return {"x": torch.randn(n, device=device), "clip": clip}
