"""Input makers. They give positional arguments, since FlagGems and torch name theirs differently.

Only `rms_norm` needs gradients: FlagGems leaves the others' backward passes to torch, which calls separate operators.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def topk(rows: int, cols: int, k: int, **like: Any) -> tuple[Tensor, int]:
    return torch.randn(rows, cols, **like), k


def along(shape: list[int], dim: int, **like: Any) -> tuple[Tensor, int]:
    return torch.randn(shape, **like), dim


def multinomial(rows: int, categories: int, samples: int, **like: Any) -> tuple[Tensor, int, bool]:
    weights = torch.rand(rows, categories, **like)
    weights[:, 1] = 0  # must never be drawn
    return weights, samples, True  # without replacement, FlagGems calls torch and no kernel


def dropout(rows: int, cols: int, p: float, **like: Any) -> tuple[Tensor, float, bool]:
    return torch.randn(rows, cols, **like), p, True


def pointwise(rows: int, cols: int, **like: Any) -> tuple[Tensor]:
    return (torch.randn(rows, cols, **like),)


def rms_norm(rows: int, cols: int, **like: Any) -> tuple[Tensor, list[int], Tensor, float]:
    x, weight = torch.randn(rows, cols, **like, requires_grad=True), torch.randn(cols, **like, requires_grad=True)
    return x, [cols], weight, 1e-5


def group_mm(groups: list[int], k: int, n: int, **like: Any) -> tuple[Tensor, Tensor, Tensor]:
    ends = torch.tensor(groups, device=like["device"]).cumsum(0, dtype=torch.int32)
    return torch.randn(sum(groups), k, **like), torch.randn(len(groups), k, n, **like), ends


def chunk_local_cumsum(batch: int, length: int, heads: int, chunk_size: int, **like: Any) -> tuple[Tensor, int]:
    return F.logsigmoid(torch.randn(batch, length, heads, **like)), chunk_size
