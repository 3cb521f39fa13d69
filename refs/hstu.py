"""HSTU attention. Sequences are padded with zeros to one length, so the batch is a few dense products."""

import torch
import torch.nn.functional as F


def mask(
    i: torch.Tensor, j: torch.Tensor, n: torch.Tensor, t: torch.Tensor | int, causal: bool, w: int, c: int, f: int
) -> torch.Tensor:
    """Return whether query i sees key j, in a sequence of n tokens: c of context, then history, then t targets.

    w is the window (0 for none), which the last f history tokens and, if f > 0, the targets ignore.
    """
    shift = max(c - 1, 0)
    m = n - shift - t
    pos_i = torch.minimum((i - shift).clamp(min=0), m)  # context tokens share position 0, targets share m
    pos_j = torch.minimum((j - shift).clamp(min=0), m)
    dist = pos_i - pos_j if causal else (pos_i - pos_j).abs()
    visible = (i == j) | (dist > 0)
    if w > 0:
        visible = visible & ((dist <= w) | ((pos_i >= m - f) & (f > 0)))
    if c > 0:
        visible = visible | ((pos_i == 0) & (pos_j < m))
    return visible & (i >= 0) & (i < n) & (j < n)


def _padded_rows(seq_offsets: torch.Tensor, tokens: int, width: int) -> torch.Tensor:
    """Return each packed token's row in a batch where every sequence is padded to `width` rows."""
    token = torch.arange(tokens, device=seq_offsets.device)
    sequence = torch.searchsorted(seq_offsets.contiguous(), token, right=True) - 1
    return sequence * width + token - seq_offsets[sequence]


def _pad_sequences(x: torch.Tensor, rows: torch.Tensor, batch: int, width: int) -> torch.Tensor:
    """Scatter packed tokens to their `rows` in a zero-padded tensor of shape [batch, width, ...]."""
    return x.new_zeros(batch * width, *x.shape[1:]).index_copy(0, rows, x).unflatten(0, (batch, width))


def _attention_weights(q: torch.Tensor, k: torch.Tensor, visible: torch.Tensor, alpha: float, z: int) -> torch.Tensor:
    """Return silu(alpha·q·kᵀ) / z for padded q and k, with 0 where a pair is not `visible`."""
    scores = alpha * torch.einsum("bihd,bjhd->bhij", q, k)
    return F.silu(scores.masked_fill(~visible[:, None], 0)) / z  # silu(0) = 0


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

    Z is `scaling_seqlen`, or by default `max_seq_len`.
    """
    n = seq_offsets.diff()[:, None, None]
    t = 0 if num_targets is None else num_targets[:, None, None]
    batch = len(n)
    width = int(n.max()) if batch else 0
    j = torch.arange(width, device=q.device)
    visible = mask(j[:, None], j, n, t, causal, max_attn_len, contextual_seq_len, min_full_attn_seq_len)

    rows = _padded_rows(seq_offsets, len(k), width)
    q, k, v = (_pad_sequences(x, rows, batch, width) for x in (q, k, v))
    weights = _attention_weights(q, k, visible, alpha, max_seq_len if scaling_seqlen == -1 else scaling_seqlen)
    if training and dropout_pr > 0:
        weights = F.dropout(weights, dropout_pr)
    return torch.einsum("bhij,bjhe->bihe", weights, v).flatten(0, 1).index_select(0, rows)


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
    """Compute the last Δ rows of causal `hstu_mha`. Row b·Δ + r of `delta_q` is query n − Δ + r of sequence b."""
    n = seq_offsets.diff()[:, None, None]
    t = 0 if num_targets is None else num_targets[:, None, None]
    batch = len(n)
    width = int(n.max())
    delta = len(delta_q) // batch
    i = n - delta + torch.arange(delta, device=k.device)[:, None]
    visible = mask(i, torch.arange(width, device=k.device), n, t, True, max_attn_len, contextual_seq_len, 0)

    rows = _padded_rows(seq_offsets, len(k), width)
    q = delta_q.unflatten(0, (batch, delta))
    k, v = (_pad_sequences(x, rows, batch, width) for x in (k, v))
    weights = _attention_weights(q, k, visible, alpha, max_seq_len if scaling_seqlen == -1 else scaling_seqlen)
    return torch.einsum("bhij,bjhe->bihe", weights, v).flatten(0, 1)
