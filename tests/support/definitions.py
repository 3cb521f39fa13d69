"""The bundled operators, written out a row at a time, as an independent check of the references in refs/.

The references are vectorised, and the kernels are judged by them, so a mistake that both share would pass. These
functions take the same arguments and share no code or method with them. `pytest --golden FOLDER` compares them with
results from the upstream projects.
"""

from itertools import accumulate, pairwise, product

import torch
import torch.nn.functional as F


def softmax(x):
    """Return the softmax of the last axis, for inputs that are too small to overflow."""
    return x.exp() / x.exp().sum(-1, keepdim=True)


def sparsemax(x, dim=-1):
    """Project each row onto the simplex, by dropping the entries under the threshold until none is left."""
    rows = x.movedim(dim, -1)
    projected = []
    for row in rows.reshape(-1, rows.shape[-1]):
        support = torch.ones_like(row, dtype=torch.bool)
        while True:
            threshold = (row[support].sum() - 1) / support.sum()
            if (row[support] > threshold).all():
                break
            support = support & (row > threshold)
        projected.append((row - threshold) * support)
    return torch.stack(projected).reshape(rows.shape).movedim(-1, dim)


def multi_token_attention(scores, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, sparse=False):
    """Normalise each row up to the diagonal, convolve one tap at a time, and zero what lies above the diagonal."""
    normalise = sparsemax if sparse else softmax
    length = scores.shape[-1]
    rows = [F.pad(normalise(scores[:, :, i, : i + 1]), (0, length - i - 1)) for i in range(length)]
    padded = F.pad(torch.stack(rows, dim=2), (padding,) * 4)

    outs, ins, height, width = weight.shape
    out_rows = torch.arange(0, padded.shape[2] - dilation * (height - 1), stride, device=scores.device)[:, None]
    out_cols = torch.arange(0, padded.shape[3] - dilation * (width - 1), stride, device=scores.device)
    channels = []
    for out in range(outs):
        first_input = out // (outs // groups) * ins
        total = 0 if bias is None else bias[out]
        for offset, down, across in product(range(ins), range(height), range(width)):
            tap = padded[:, first_input + offset, out_rows + down * dilation, out_cols + across * dilation]
            total = total + weight[out, offset, down, across] * tap
        channels.append(total * (out_cols <= out_rows))
    return torch.stack(channels, dim=1)


def hstu_mha(
    max_seq_len,
    alpha,
    q,
    k,
    v,
    seq_offsets,
    causal=True,
    num_targets=None,
    max_attn_len=0,
    contextual_seq_len=0,
    min_full_attn_seq_len=0,
    sort_by_length=False,
    scaling_seqlen=-1,
):
    """Return, for each query, the sum of the values that it sees, each weighted by the SiLU of its score."""
    divisor = max_seq_len if scaling_seqlen == -1 else scaling_seqlen
    rows = []
    for sequence, (start, end) in enumerate(pairwise(seq_offsets.tolist())):
        first_target = end - start - (0 if num_targets is None else int(num_targets[sequence]))
        rules = (first_target, causal, max_attn_len, contextual_seq_len, min_full_attn_seq_len)
        for query in range(end - start):
            seen = [start + key for key in range(end - start) if _is_visible(query, key, *rules)]
            scores = alpha * (q[start + query] * k[seen]).sum(-1, keepdim=True)
            rows.append((scores * scores.sigmoid() * v[seen]).sum(0) / divisor)
    return torch.stack(rows)


def _is_visible(query, key, first_target, causal, window, context, unwindowed):
    """Return whether a query sees a key, in a sequence of context tokens, then history, and then targets."""
    if query == key:
        return True
    if query < context and key < first_target:
        return True
    if query >= first_target and key >= first_target:
        return False
    if causal and key > query:
        return False
    if window == 0 or (unwindowed > 0 and query >= first_target - unwindowed):
        return True

    def position(token):
        """Count the whole context as its last token, and every target as the first."""
        return min(max(token, context - 1), first_target)

    return abs(position(query) - position(key)) <= window


def delta_hstu_mha(delta_q, k, seq_offsets, **others):
    """Return the last rows of each sequence's causal attention, whose queries are `delta_q`."""
    ends = seq_offsets[1:].tolist()
    last_rows = [row for end in ends for row in range(end - len(delta_q) // len(ends), end)]
    q = torch.zeros_like(k)
    q[last_rows] = delta_q
    return hstu_mha(q=q, k=k, seq_offsets=seq_offsets, **others)[last_rows]


def context_attention_unpadded(
    q,
    k,
    v,
    k_cache,
    v_cache,
    context_lengths,
    block_tables,
    block_size,
    output=None,
    alibi_slopes=None,
    max_seq_len=None,
    sm_scale=None,
    use_new_kcache_layout=False,
):
    """Return causal attention, one token and head at a time, and copy each token's key and value to its slot."""
    assert output is None
    _, heads, size = q.shape
    scale = size**-0.5 if sm_scale is None else sm_scale
    out = torch.empty_like(q)
    for sequence, (start, end) in enumerate(pairwise(accumulate(context_lengths.tolist(), initial=0))):
        for token in range(start, end):
            page, slot = divmod(token - start, block_size)
            block = int(block_tables[sequence, page])
            v_cache[block, :, slot] = v[token]
            key_slot = k_cache[block].select(2 if use_new_kcache_layout else 1, slot)
            key_slot.copy_(k[token].reshape(key_slot.shape))
            for head in range(heads):
                kv_head = head * k.shape[1] // heads
                scores = scale * k[start : token + 1, kv_head] @ q[token, head]
                if alibi_slopes is not None:
                    scores -= alibi_slopes[head] * torch.arange(token - start, -1, -1, device=q.device)
                out[token, head] = softmax(scores) @ v[start : token + 1, kv_head]
    return out.flatten(1)
