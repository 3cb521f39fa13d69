from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _leaf(*shape: int, **like: Any) -> Tensor:
    return torch.randn(shape, **like, requires_grad=True)


def _log_decay(*shape: int, **like: Any) -> Tensor:
    return F.logsigmoid(torch.randn(shape, **like)).requires_grad_()


def _state(*shape: int, device: torch.device) -> dict[str, Any]:
    """The arguments that carry a recurrence's state in and out, which is float32 whatever the inputs are."""
    return {"initial_state": _leaf(*shape, device=device), "output_final_state": True}


def hgrn(batch: int, length: int, size: int, **like: Any) -> dict[str, Any]:
    x, g = _leaf(batch, length, size, **like), _log_decay(batch, length, size, **like)
    return {"x": x, "g": g, **_state(batch, size, device=like["device"])}


def gla(batch: int, length: int, heads: int, size: int, **like: Any) -> dict[str, Any]:
    shape = batch, length, heads, size
    q, k, v = (_leaf(*shape, **like) for _ in range(3))
    state = _state(batch, heads, size, size, device=like["device"])
    return {"q": q, "k": k, "v": v, "gk": _log_decay(*shape, **like), **state}


def delta_rule(batch: int, length: int, heads: int, size: int, **like: Any) -> dict[str, Any]:
    shape = batch, length, heads, size
    # Longer keys, or a beta above one, make the recurrence diverge.
    q, k = (F.normalize(torch.randn(shape, **like), dim=-1).requires_grad_() for _ in range(2))
    beta = torch.randn(shape[:-1], **like).sigmoid().requires_grad_()
    state = _state(batch, heads, size, size, device=like["device"])
    return {"q": q, "k": k, "v": _leaf(*shape, **like), "beta": beta, **state}


def gated_delta_rule(batch: int, length: int, heads: int, size: int, **like: Any) -> dict[str, Any]:
    """The delta rule's inputs and a decay, without gradients: the recurrent form has no backward pass."""
    made = delta_rule(batch, length, heads, size, **like)
    made["g"] = _log_decay(batch, length, heads, device=like["device"])
    return {name: it.detach() if isinstance(it, Tensor) else it for name, it in made.items()}


def attention(batch: int, length: int, heads: int, kv_heads: int, size: int, **like: Any) -> dict[str, Tensor]:
    q, k, v = (_leaf(batch, length, n, size, **like) for n in (heads, kv_heads, kv_heads))
    return {"q": q, "k": k, "v": v}


def rms_norm(rows: int, cols: int, **like: Any) -> dict[str, Any]:
    x, residual = _leaf(rows, cols, **like), _leaf(rows, cols, **like)
    return {"x": x, "weight": _leaf(cols, **like), "bias": _leaf(cols, **like), "residual": residual, "prenorm": True}


def rotary(length: int, heads: int, size: int, interleaved: bool, **like: Any) -> dict[str, Any]:
    angles = torch.randn(length, size // 2, **like)
    x = _leaf(1, length, heads, size, **like)
    return {"x": x, "cos": angles.cos(), "sin": angles.sin(), "interleaved": interleaved}


def l2norm(rows: int, cols: int, **like: Any) -> dict[str, Any]:
    return {"x": _leaf(rows, cols, **like), "eps": 1e-6}
