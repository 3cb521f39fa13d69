"""Attention over cached keys."""

from functools import partial

import torch
import triton
import triton.language as tl

TILE = 16


@triton.jit
def _scores(q, cache, table, out, length, PAGE: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr):
    request, dims = tl.program_id(1).to(tl.int64), tl.arange(0, D)
    tokens = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    pages = tl.load(table + request * tl.cdiv(length, PAGE) + tokens // PAGE, tokens < length, 0)
    keys = tl.load(cache + (pages * PAGE + tokens % PAGE)[:, None] * D + dims[None, :])
    scores = tl.sum(keys * tl.load(q + request * D + dims)[None, :], 1)
    tl.store(out + request * length + tokens, scores, tokens < length)


def paged_scores(q, cache, table, length, mended=False):
    """AITER 04907edc21: every page is taken to hold one token."""
    out = q.new_empty(len(q), length)
    page = cache.shape[1] if mended else 1
    grid = (triton.cdiv(length, TILE), len(q))
    _scores[grid](q.contiguous(), cache.contiguous(), table.contiguous(), out, length, page, q.shape[1], TILE)
    return out


def paged_scores_reference(q, cache, table, length):
    return torch.einsum("bd,btd->bt", q, cache[table].flatten(1, 2)[:, :length])


def paged_inputs(batch, length, page, device):
    table = torch.randint(64, (batch, triton.cdiv(length, page)), device=device)
    q, cache = torch.randn(batch, 16, device=device), torch.randn(64, page, 16, device=device)
    return {"q": q, "cache": cache, "table": table, "length": length}


@triton.jit
def _attend_to_split(q, k, v, parts, totals, length, D: tl.constexpr, TILE: tl.constexpr):
    query, split, dims = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.arange(0, D)
    tokens = split * TILE + tl.arange(0, TILE)
    is_seen = tokens <= length - tl.num_programs(0) + query
    at = tokens[:, None] * D + dims[None, :]
    scores = tl.sum(tl.load(k + at, is_seen[:, None], 0.0) * tl.load(q + query * D + dims)[None, :], 1)
    scores = tl.where(is_seen, scores, float("-inf"))
    largest = tl.max(scores, 0)
    weights = tl.where(is_seen, tl.exp(scores - largest), 0.0)
    part = tl.sum(weights[:, None] * tl.load(v + at, is_seen[:, None], 0.0), 0) / tl.sum(weights, 0)
    slot = query * tl.num_programs(1) + split
    tl.store(parts + slot * D + dims, part)
    tl.store(totals + slot, largest + tl.log(tl.sum(weights, 0)))


@triton.jit
def _join_splits(parts, totals, out, splits, D: tl.constexpr, BLOCK: tl.constexpr, MENDED: tl.constexpr):
    query, split, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, D)
    total = tl.load(totals + query * splits + split, split < splits, float("-inf"))
    part = tl.load(parts + (query * splits + split)[:, None] * D + dims[None, :], split[:, None] < splits, 0.0)
    weights = tl.where(total == float("-inf"), 0.0, tl.exp(total - tl.max(total, 0)))
    if MENDED:
        part = tl.where(total[:, None] == float("-inf"), 0.0, part)
    tl.store(out + query * D + dims, tl.sum(weights[:, None] * part, 0) / tl.sum(weights, 0))


def split_attention(q, k, v, mended=False):
    """AITER 44146e6ef2: a split that the causal mask hides whole holds NaN, and 0 times that is NaN."""
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    splits, width = triton.cdiv(len(k), TILE), q.shape[1]
    parts, totals, out = q.new_empty(len(q), splits, width), q.new_empty(len(q), splits), torch.empty_like(q)
    _attend_to_split[(len(q), splits)](q, k, v, parts, totals, len(k), width, TILE)
    _join_splits[(len(q),)](parts, totals, out, splits, width, triton.next_power_of_2(splits), mended)
    return out


def split_attention_reference(q, k, v):
    is_seen = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(len(k) - len(q))
    return (q @ k.T).masked_fill(~is_seen, -torch.inf).softmax(1) @ v


def attention_inputs(queries, length, device):
    assert queries <= length
    return tuple(torch.randn(rows, 16, device=device) for rows in (queries, length, length))


paged_scores_mended = partial(paged_scores, mended=True)
split_attention_mended = partial(split_attention, mended=True)
