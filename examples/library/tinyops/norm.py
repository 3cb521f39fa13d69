from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def _forward(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, cols: tl.tensor, eps: tl.tensor, BLOCK: tl.constexpr
) -> None:
    col = tl.arange(0, BLOCK)
    at = tl.program_id(0) * cols + col
    x = tl.load(x_ptr + at, mask=col < cols, other=0.0).to(tl.float32)
    w = tl.load(w_ptr + col, mask=col < cols, other=0.0).to(tl.float32)
    tl.store(y_ptr + at, x * tl.rsqrt(tl.sum(x * x) / cols + eps) * w, mask=col < cols)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        x, weight, cols = x.contiguous(), weight.contiguous(), x.shape[-1]
        y = torch.empty_like(x)
        _forward[(x.numel() // cols,)](x, weight, y, cols, eps, triton.next_power_of_2(cols))
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        x, weight = (each.float() for each in ctx.saved_tensors)
        scale = (x.square().mean(-1, keepdim=True) + ctx.eps).rsqrt()
        unit, weighted = x * scale, dy * weight
        dx = scale * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
        return dx, (dy * unit).flatten(0, -2).sum(0), None


class RMSNorm(torch.nn.Module):
    def __init__(self, cols: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.ones(cols)), eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _RMSNorm.apply(x, self.weight, self.eps)
