from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

cross_entropy = F.cross_entropy


def rms_norm(norm: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


def layer_norm(norm: Any, x: Tensor) -> Tensor:
    return F.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.variance_epsilon)


def group_norm(norm: Any, x: Tensor) -> Tensor:
    return F.group_norm(x, norm.num_groups, norm.weight, norm.bias, norm.variance_epsilon)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotated(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]

    return rotated(q), rotated(k)


def swiglu(a: Tensor, b: Tensor) -> Tensor:
    return F.silu(a) * b


def geglu(a: Tensor, b: Tensor) -> Tensor:
    return F.gelu(a, approximate="tanh") * b


def fused_linear_cross_entropy(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy((input @ weight.T).to(torch.promote_types(input.dtype, torch.float32)), target)


def kl_div(input: Tensor, target: Tensor, reduction: str) -> Tensor:
    """Liger's loss is float32 for 16-bit inputs, where torch's keeps their dtype."""
    return F.kl_div(input, target, reduction=reduction).to(torch.promote_types(input.dtype, torch.float32))


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def multi_token_attention(scores: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    shares = scores.masked_fill(future, -torch.inf).softmax(-1)
    # A window ends at its own query, and is centred on its key.
    mixed = F.conv2d(F.pad(shares, (padding, padding, 2 * padding, 0)), weight, bias)
    return mixed.masked_fill(future, 0)
