from typing import Any

import torch
from liger_kernel.transformers.group_norm import LigerGroupNorm
from liger_kernel.transformers.layer_norm import LigerLayerNorm
from liger_kernel.transformers.rms_norm import LigerRMSNorm
from torch import Tensor, nn


def _leaf(*shape: int, **like: Any) -> Tensor:
    return torch.randn(shape, **like, requires_grad=True)


def _trained(module: nn.Module, **like: Any) -> nn.Module:
    """Weights of one and biases of zero would hide a kernel that ignores them."""
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module.to(**like)


def rms_norm(rows: int, cols: int, **like: Any) -> tuple[nn.Module, Tensor]:
    return _trained(LigerRMSNorm(cols), **like), _leaf(rows, cols, **like)


def layer_norm(rows: int, cols: int, **like: Any) -> tuple[nn.Module, Tensor]:
    return _trained(LigerLayerNorm(cols, bias=True), **like), _leaf(rows, cols, **like)


def group_norm(shape: list[int], groups: int, **like: Any) -> tuple[nn.Module, Tensor]:
    return _trained(LigerGroupNorm(shape[1], groups, bias=True), **like), _leaf(*shape, **like)


def rope(batch: int, length: int, heads: int, size: int, **like: Any) -> dict[str, Tensor]:
    q, k = (torch.randn(batch, length, n, size, **like).transpose(1, 2).requires_grad_() for n in (heads, heads // 2))
    angles = torch.randn(1, length, size // 2, **like).repeat(1, 1, 2)
    return {"q": q, "k": k, "cos": angles.cos(), "sin": angles.sin()}


def gated(rows: int, cols: int, **like: Any) -> dict[str, Tensor]:
    return {"a": _leaf(rows, cols, **like), "b": _leaf(rows, cols, **like)}


def cross_entropy(rows: int, cols: int, dtype: torch.dtype, device: torch.device, **options: Any) -> dict[str, Any]:
    target = torch.randint(cols, (rows,), device=device)
    target[0] = -100  # ignored
    return {"input": _leaf(rows, cols, dtype=dtype, device=device), "target": target, **options}


def fused_linear_cross_entropy(rows: int, hidden: int, classes: int, **like: Any) -> dict[str, Tensor]:
    weight = (torch.randn(classes, hidden, **like) * hidden**-0.5).requires_grad_()
    target = torch.randint(classes, (rows,), device=like["device"])
    return {"input": _leaf(rows, hidden, **like), "weight": weight, "target": target}


def kl_div(rows: int, cols: int, **like: Any) -> dict[str, Any]:
    ours, theirs = torch.randn(2, rows, cols, **like)
    return {"input": ours.log_softmax(-1).requires_grad_(), "target": theirs.softmax(-1), "reduction": "batchmean"}


def softmax(rows: int, cols: int, **like: Any) -> dict[str, Tensor]:
    return {"x": _leaf(rows, cols, **like)}


def multi_token_attention(length: int, **like: Any) -> dict[str, Any]:
    scores, weight = _leaf(2, 4, length, length, **like), _leaf(4, 4, 3, 3, **like)
    return {"scores": scores, "weight": weight, "bias": _leaf(4, **like), "padding": 1}
