from typing import Any

from fla.ops.attn.naive import naive_parallel_attn
from fla.ops.delta_rule.naive import delta_rule_recurrence
from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule
from torch import Tensor


def delta_rule(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, **state: Any) -> tuple[Tensor, Tensor]:
    """Calls fla's reference, which puts heads before time."""
    output, final = delta_rule_recurrence(*(it.transpose(1, 2) for it in (q, k, v, beta)), **state)
    return output.transpose(1, 2), final


def gated_delta_rule(v: Tensor, **others: Any) -> tuple[Tensor, Tensor]:
    """Calls fla's reference, which leaves its output in float32."""
    output, final = naive_recurrent_gated_delta_rule(v=v, **others)
    return output.to(v.dtype), final


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Calls fla's reference, and drops the largest logits that it also returns."""
    return naive_parallel_attn(q, k, v)[0]


def l2norm(x: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().sum(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)
