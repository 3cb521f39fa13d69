"""A project's own check: a row's result must not depend on the other rows of its batch."""

from collections.abc import Callable
from types import NotImplementedType

import torch


def is_batch_invariant(
    kernel: Callable[..., torch.Tensor], inputs: dict[str, torch.Tensor]
) -> NotImplementedType | None:
    x = inputs["x"]
    if len(x) < 2:
        return NotImplemented
    together, alone = kernel(x=x)[:1], kernel(x=x[:1])
    assert torch.equal(together, alone), f"row 0 moves by {(together - alone).abs().max():.3g} in a batch of {len(x)}"
    return None


def softmax(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(-1)


def rows(rows: int, device: torch.device) -> dict[str, torch.Tensor]:
    return {"x": torch.randn(rows, 100, device=device)}
