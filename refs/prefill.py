"""Prefill attention. Sequences are padded with zeros to one length, so the batch is a few dense products."""

import torch


def context_attention_unpadded(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    context_lengths: torch.Tensor,
    block_tables: torch.Tensor,
    block_size: int,
    output: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    max_seq_len: int | None = None,
    sm_scale: float | None = None,
    use_new_kcache_layout: bool = False,
) -> torch.Tensor:
    """Compute causal attention within each packed sequence, as [T, H·D], and copy k and v into their paged caches.

    out_i = Σ_{j≤i} softmax_j(sm_scale·⟨q_i, k_j⟩ − slope·(i − j))·v_j. Token i of sequence b is copied to slot i mod
    block_size of block block_tables[b, i // block_size].
    """
    tokens, heads, size = q.shape
    batch = len(context_lengths)
    width = int(context_lengths.max()) if tokens else 0
    token = torch.arange(tokens, device=q.device)
    ends = context_lengths.cumsum(0)
    sequence = torch.searchsorted(ends, token, right=True)
    position = token - (ends - context_lengths)[sequence]

    block = block_tables[sequence, position // block_size].long()
    slot = position % block_size
    v_cache[block, :, slot] = v
    if use_new_kcache_layout:
        k_cache[block, :, :, slot] = k.unflatten(2, (k_cache.shape[2], k_cache.shape[4]))
    else:
        k_cache[block, :, slot] = k

    def pad(x: torch.Tensor) -> torch.Tensor:
        """Scatter packed tokens into a zero-padded [batch, width, heads, size], repeating shared heads."""
        padded = x.new_zeros(batch, width, x.shape[1], size)
        padded[sequence, position] = x
        return padded.repeat_interleave(heads // x.shape[1], dim=2)  # query head h reads KV head h // (H / H_kv)

    at_least_fp32 = torch.promote_types(q.dtype, torch.float32)
    scores = torch.einsum("bihd,bjhd->bhij", pad(q), pad(k)).to(at_least_fp32)
    scores = scores * (size**-0.5 if sm_scale is None else sm_scale)
    index = torch.arange(width, device=q.device)
    distance = index[:, None] - index
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.to(at_least_fp32)[:, None, None] * distance
    weights = scores.masked_fill(distance < 0, -torch.inf).softmax(dim=-1).to(v.dtype)
    out = torch.einsum("bhij,bjhd->bihd", weights, pad(v))[sequence, position].flatten(1)
    return out if output is None else output.copy_(out.reshape(output.shape))
