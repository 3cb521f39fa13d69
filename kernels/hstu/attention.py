"""HSTU's public functions, with their argument checks and autograd."""

from typing import Any

import torch

from .._launch import needs_grad, no_second_derivative, require_floats
from .._packed.host import require_integers, require_packed, require_shape
from .._packed.plan import MAX_TOKENS
from . import launch


class _HstuFunction(torch.autograd.Function):
    """The autograd function of `hstu_mha`."""

    @staticmethod
    def forward(
        ctx: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        offsets: torch.Tensor,
        targets: torch.Tensor | None,
        options: tuple[float, float, list[int], bool],
    ) -> torch.Tensor:
        """Compute HSTU attention, and save its inputs. `options` is (alpha, scale, mask, longest_first)."""
        ctx.save_for_backward(q, k, v, offsets, targets)
        ctx.options = options
        return launch.forward(q, k, v, offsets, targets, *options, 0)

    @staticmethod
    @no_second_derivative
    def backward(ctx: Any, dout: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Return the gradients of those of q, k and v that need one, and None for every other input."""
        q, k, v, offsets, targets = ctx.saved_tensors
        wants_q, wants_k, wants_v = ctx.needs_input_grad[:3]
        dq, dk, dv = launch.backward(wants_q, wants_k or wants_v, q, k, v, dout, offsets, targets, *ctx.options)
        return dq if wants_q else None, dk if wants_k else None, dv if wants_v else None, None, None, None


def _require_sequences(
    k: torch.Tensor, v: torch.Tensor, seq_offsets: torch.Tensor, num_targets: torch.Tensor | None
) -> None:
    """Raise ValueError unless `v`, the offsets and the target counts have shapes, dtypes and devices that fit `k`."""
    tokens, heads, _ = k.shape
    require_shape("v", v, (tokens, heads, v.shape[2]))
    require_integers("seq_offsets", seq_offsets, 1, k.device)
    batch = seq_offsets.shape[0] - 1
    if batch < (1 if tokens else 0):
        raise ValueError(f"seq_offsets must run from 0 to {tokens}, got shape {tuple(seq_offsets.shape)}")
    if num_targets is not None:
        require_integers("num_targets", num_targets, 1, k.device)
        require_shape("num_targets", num_targets, (batch,))


def _output_scale(max_seq_len: int, scaling_seqlen: int) -> float:
    """Validate both lengths, and return 1/Z, where Z is `scaling_seqlen`, or `max_seq_len` if that is -1."""
    if max_seq_len <= 0:
        raise ValueError(f"max_seq_len must be positive, got {max_seq_len}")
    if scaling_seqlen <= 0 and scaling_seqlen != -1:
        raise ValueError(f"scaling_seqlen must be positive, or -1 for max_seq_len, got {scaling_seqlen}")
    return 1.0 / (max_seq_len if scaling_seqlen == -1 else scaling_seqlen)


def _pack_mask_options(
    causal: bool, max_attn_len: int, contextual_seq_len: int, min_full_attn_seq_len: int
) -> list[int]:
    """Validate the mask's options, and return them as the kernels take them: [causal, window, context, min_full]."""
    spans = {
        "max_attn_len": max_attn_len,
        "contextual_seq_len": contextual_seq_len,
        "min_full_attn_seq_len": min_full_attn_seq_len,
    }
    for name, span in spans.items():
        if span < 0:
            raise ValueError(f"{name} must not be negative, got {span}")
    return [int(causal), *(min(int(span), MAX_TOKENS) for span in spans.values())]


def hstu_mha(
    max_seq_len: int,
    alpha: float,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seq_offsets: torch.Tensor,
    causal: bool = True,
    dropout_pr: float = 0.0,
    training: bool = True,
    num_targets: torch.Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    min_full_attn_seq_len: int = 0,
    sort_by_length: bool = False,
    scaling_seqlen: int = -1,
) -> torch.Tensor:
    """Compute HSTU attention, (mask ∘ silu(alpha·q·kᵀ) / Z)·v, for each sequence and head.

    `refs.hstu.mask` spells out the mask. q and k are [T, H, D], v and the result [T, H, V], with D and V up to 256.
    `seq_offsets` must rise from 0 to T, which is not checked because that would need a host sync. Z is
    `scaling_seqlen`, or by default `max_seq_len`, which has no other use: longer sequences are computed in full.
    `sort_by_length` starts the longest sequences first and changes no value. There is no dropout.
    """
    require_floats(q=q, k=k, v=v)
    require_packed(q=q, k=k, v=v)
    require_shape("k", k, q.shape)
    _require_sequences(k, v, seq_offsets, num_targets)
    if training and dropout_pr != 0:
        raise ValueError(f"dropout is not supported: dropout_pr must be 0 when training, got {dropout_pr}")
    mask = _pack_mask_options(causal, max_attn_len, contextual_seq_len, min_full_attn_seq_len)
    options = (float(alpha), _output_scale(max_seq_len, scaling_seqlen), mask, bool(sort_by_length))
    if needs_grad(q, k, v):
        return _HstuFunction.apply(q, k, v, seq_offsets, num_targets, options)
    return launch.forward(q, k, v, seq_offsets, num_targets, *options, 0)


def delta_hstu_mha(
    max_seq_len: int,
    alpha: float,
    delta_q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seq_offsets: torch.Tensor,
    num_targets: torch.Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    scaling_seqlen: int = -1,
) -> torch.Tensor:
    """Compute the last Δ rows of causal `hstu_mha` for each of B sequences, from `delta_q` of shape [B·Δ, H, D].

    The result carries no gradient. A sequence shorter than Δ gets zeros in the rows that come before its start.
    """
    require_floats(delta_q=delta_q, k=k, v=v)
    require_packed(delta_q=delta_q, k=k, v=v)
    require_shape("k", k, (k.shape[0], delta_q.shape[1], delta_q.shape[2]))
    _require_sequences(k, v, seq_offsets, num_targets)
    batch = len(seq_offsets) - 1
    if batch == 0 or len(delta_q) % batch:
        raise ValueError(f"delta_q must have equally many rows for each of {batch} sequences, got {len(delta_q)} rows")
    mask = _pack_mask_options(True, max_attn_len, contextual_seq_len, 0)
    options = (float(alpha), _output_scale(max_seq_len, scaling_seqlen), mask, False)
    with torch.no_grad():
        return launch.forward(delta_q, k, v, seq_offsets, num_targets, *options, len(delta_q) // batch)
