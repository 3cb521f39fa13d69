"""A torch.compile function of integer or 8-bit float weights."""

from collections.abc import Callable

import torch


def reference(stored: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return stored.to(scale.dtype) * scale[:, None]


def compiled() -> Callable[..., torch.Tensor]:
    return torch.compile(reference, dynamic=True)


def inputs(rows: int, cols: int, stored_dtype: torch.dtype, device: torch.device) -> dict[str, torch.Tensor]:
    stored = (20 * torch.randn(rows, cols, device=device)).clamp(-100, 100).to(stored_dtype)
    return {"stored": stored, "scale": torch.rand(rows, device=device)}
