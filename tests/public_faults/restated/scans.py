"""Running sums, and a gated sum over chunks."""

from functools import partial

import torch
import triton
import triton.language as tl

CHUNK = 32


@triton.jit
def _chunk_sums(x, out, length, SCALE_LAST: tl.constexpr, CHUNK: tl.constexpr, MENDED: tl.constexpr):
    steps = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    at = tl.program_id(1).to(tl.int64) * length + steps
    values = tl.load(x + at, steps < length, 0.0).to(tl.float32)
    if MENDED:
        last = tl.minimum((tl.program_id(0) + 1) * CHUNK, length) - 1
    else:
        last = (tl.program_id(0) + 1) * CHUNK - 1
    tl.store(out + at, tl.where(steps == last, values + SCALE_LAST * tl.sum(values, 0), values), steps < length)


def add_to_chunk_ends(x, mended=False):
    """flash-linear-attention de09abdf: a chunk's total goes to its last row, which a partial chunk does not have."""
    x = x.contiguous()
    out = torch.empty_like(x)
    _chunk_sums[(triton.cdiv(x.shape[1], CHUNK), x.shape[0])](x, out, x.shape[1], 0.5, CHUNK, mended)
    return out


def add_to_chunk_ends_reference(x):
    out = x.clone()
    for start in range(0, x.shape[1], CHUNK):
        chunk = x[:, start : start + CHUNK]
        out[:, start + chunk.shape[1] - 1] += 0.5 * chunk.sum(1)
    return out


@triton.jit
def _suffix_sums(values, MENDED: tl.constexpr):
    if MENDED:
        sums = tl.cumsum(values, 0, reverse=True)
    else:
        sums = tl.sum(values, 0) - tl.cumsum(values, 0) + values
    return sums


@triton.jit
def _local_suffix_sums(x, out, length, CHUNK: tl.constexpr, MENDED: tl.constexpr):
    steps = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    at = tl.program_id(1).to(tl.int64) * length + steps
    tl.store(out + at, _suffix_sums(tl.load(x + at, steps < length, 0.0).to(tl.float32), MENDED), steps < length)


def local_suffix_sums(x, mended=False):
    """flash-linear-attention 3e432dec: sums from the right are the total less the sums from the left, which cancels."""
    x = x.contiguous()
    out = torch.empty_like(x)
    _local_suffix_sums[(triton.cdiv(x.shape[1], CHUNK), x.shape[0])](x, out, x.shape[1], CHUNK, mended)
    return out


def suffix_sums_reference(x):
    return x.flip(1).cumsum(1).flip(1)


def local_suffix_sums_reference(x):
    return torch.cat([suffix_sums_reference(chunk) for chunk in x.split(CHUNK, 1)], 1)


@triton.jit
def _global_suffix_sums(x, out, length, CHUNK: tl.constexpr, MENDED: tl.constexpr):
    chunks = tl.cdiv(length, CHUNK)
    carried = 0.0
    for done in range(chunks):
        steps = (chunks - 1 - done) * CHUNK + tl.arange(0, CHUNK)
        at = tl.program_id(0).to(tl.int64) * length + steps
        values = tl.load(x + at, steps < length, 0.0).to(tl.float32)
        tl.store(out + at, _suffix_sums(values, MENDED) + carried, steps < length)
        carried += tl.sum(values, 0)


def suffix_sums(x, mended=False):
    """flash-linear-attention 3983e7b2: the same, in a sum over the whole sequence."""
    x = x.contiguous()
    out = torch.empty_like(x)
    _global_suffix_sums[(x.shape[0],)](x, out, x.shape[1], CHUNK, mended)
    return out


@triton.jit
def _prefix_sums(x, out, length, BLOCK: tl.constexpr):
    steps = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * length + steps
    values = tl.load(x + at, steps < length, 0)
    if out.dtype.element_ty.is_floating():
        values = values.to(tl.float32)
    else:
        values = values.to(out.dtype.element_ty)
    tl.store(out + at, tl.cumsum(values, 0), steps < length)


def prefix_sums(x, mended=False):
    """FlagGems b1fe7aa9: sums of booleans are widened to int64, as torch's are, but sums of integers are not."""
    x = x.contiguous()
    is_widened = x.dtype == torch.bool or (mended and not x.is_floating_point())
    out = torch.empty_like(x, dtype=torch.int64 if is_widened else x.dtype)
    _prefix_sums[(x.shape[0],)](x, out, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out


def prefix_sums_reference(x):
    return x.cumsum(1)


def inputs(batch, length, dtype, device):
    return {"x": torch.randn(batch, length, device=device).to(dtype)}


add_to_chunk_ends_mended = partial(add_to_chunk_ends, mended=True)
local_suffix_sums_mended = partial(local_suffix_sums, mended=True)
suffix_sums_mended = partial(suffix_sums, mended=True)
prefix_sums_mended = partial(prefix_sums, mended=True)
