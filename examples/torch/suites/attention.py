from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def _attention(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)


flash = partial(_attention, SDPBackend.FLASH_ATTENTION)
efficient = partial(_attention, SDPBackend.EFFICIENT_ATTENTION)
cudnn = partial(_attention, SDPBackend.CUDNN_ATTENTION)


def reference(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    scores = q.float() @ k.float().mT / q.shape[-1] ** 0.5
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


def inputs(length: int, size: int, causal: bool, **like: Any) -> dict[str, Any]:
    return {name: torch.randn(2, 3, length, size, **like, requires_grad=True) for name in "qkv"} | {"causal": causal}
