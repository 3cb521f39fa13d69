"""Padding, and picking the largest entries of a row."""

from functools import partial

import torch
import triton
import triton.language as tl


@triton.jit
def _pad(x, out, width, left, right, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * width + columns - left, (columns >= left) & (columns < left + width), 0.0)
    tl.store(out + row * (left + width + right) + columns, values, columns < left + width + right)


def pad(x, sides):
    out = x.new_empty(len(x), x.shape[1] + sum(sides))
    _pad[(len(x),)](x.contiguous(), out, x.shape[1], *sides, triton.next_power_of_2(out.shape[1]))
    return out


def pad_with_zeros(x, pad):
    """FlagGems e00a7bdd: a parameter hides the function that is called."""
    return pad(x, pad)


def pad_with_zeros_mended(x, sides):
    return pad(x, sides)


def pad_inputs(rows, width, device):
    return torch.randn(rows, width, device=device), (2, 3)


@triton.jit
def _argmax(x, out, width, inner, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    start = row // inner * width * inner + row % inner
    tl.store(out + row, tl.argmax(tl.load(x + start + columns.to(tl.int64) * inner, columns < width, float("-inf")), 0))


def argmax(x, mended=False):
    """FlagGems db1ace88: an empty tensor makes the wrapper divide by zero."""
    out = x.new_empty(x.shape[0], x.shape[2], dtype=torch.int64)
    if mended and not x.numel():
        return out
    outer, width = x.shape[:2]
    inner = x.numel() // outer // width
    _argmax[(outer * inner,)](x.contiguous(), out, width, inner, triton.next_power_of_2(width))
    return out


def argmax_reference(x):
    return x.argmax(1)


def argmax_inputs(outer, width, inner, device):
    return {"x": torch.randn(outer, width, inner, device=device)}


@triton.jit
def _route(logits, chosen, experts, K: tl.constexpr, BLOCK: tl.constexpr, MENDED: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    bits = tl.load(logits + row * experts + columns, columns < experts, float("-inf")).to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, ~bits ^ -(2**31), bits).to(tl.int64) + 2**31
    keys = ordered * 2**16 + columns
    if MENDED:
        keys = tl.where(columns < experts, keys, -1)
    for rank in tl.static_range(K):
        best = tl.max(keys, 0)
        tl.store(chosen + row * K + rank, best % 2**16)
        keys = tl.where(keys == best, -1, keys)


def route(logits, k, mended=False):
    """AITER f88f5bab40: padding ties with a logit of -inf and wins, so an expert that does not exist is chosen."""
    assert k <= logits.shape[1]
    chosen = logits.new_empty(len(logits), k, dtype=torch.int64)
    block = triton.next_power_of_2(logits.shape[1])
    _route[(len(logits),)](logits.float().contiguous(), chosen, logits.shape[1], k, block, mended)
    return chosen


def route_reference(logits, k):
    """Of equal logits, the last comes first."""
    return logits.sort(dim=1, stable=True).indices.flip(1)[:, :k]


def route_inputs(tokens, experts, k, device):
    return {"logits": torch.randn(tokens, experts, device=device), "k": k}


argmax_mended = partial(argmax, mended=True)
route_mended = partial(route, mended=True)
