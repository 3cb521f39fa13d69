"""The reference for softmax."""

import torch


def softmax(x: torch.Tensor) -> torch.Tensor:
    """Compute y_j = exp(x_j) / Σ_l exp(x_l), over the last axis."""
    return torch.softmax(x, dim=-1)
