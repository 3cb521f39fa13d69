"""Prefill attention's input maker, its count of work, and the peers that it is timed against."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.nn.attention import SDPBackend, sdpa_kernel

import refs

from .compiling import compile_for_each_shape

_SPARE_BLOCKS = 3


def standard_slopes(heads: int) -> torch.Tensor:
    """Return ALiBi's standard slope for each head, also for a number of heads that is no power of 2."""
    power = 1 << (heads.bit_length() - 1)
    exponents = [8 * (head + 1) if head < power else 4 * (2 * (head - power) + 1) for head in range(heads)]
    return 2.0 ** (-torch.tensor(exponents, dtype=torch.float32) / power)


def inputs(
    dtype: torch.dtype,
    device: torch.device,
    batch: int = 16,
    heads: int = 16,
    group_size: int = 1,
    head_dim: int = 32,
    block_size: int = 32,
    max_blocks: int = 8,
    seq_len: int | None = None,
    same_length: bool = True,
    lengths: Sequence[int] | None = None,
    alibi: bool = False,
    new_layout: bool = False,
    shuffle_blocks: bool = True,
    sm_scale: float | None = None,
    output_rank: int = 0,
    give_max_seq_len: bool = True,
    contiguous_q: bool = False,
    token_padding: int = 0,
    block_padding: int = 0,
) -> dict[str, Any]:
    """Make random arguments for `context_attention_unpadded`.

    Lengths are listed, or all `seq_len` (by default `max_blocks` whole blocks), or drawn from below it. q, k and v are
    slices of one buffer, whose tokens lie `token_padding` unused elements apart, as the caches' blocks do by
    `block_padding`. The caches start with random contents, so that a stray write shows.
    """
    longest = seq_len or max_blocks * block_size
    if lengths is not None:
        sizes, longest = torch.tensor(lengths), max(lengths)
    elif same_length:
        sizes = torch.full((batch,), longest)
    else:
        sizes = torch.randint(1, longest, (batch,))
    tokens = int(sizes.sum())
    kv_heads = heads // group_size

    def normal(shape: tuple[int, ...], padding: int) -> torch.Tensor:
        """Return a normal random tensor of this shape, whose slices on the first axis lie `padding` elements apart."""
        width = math.prod(shape[1:])
        return torch.empty(shape[0], width + padding, dtype=dtype, device=device)[:, :width].normal_().view(shape)

    buffer = normal((tokens, heads + 2 * kv_heads, head_dim), token_padding)
    q, k, v = buffer.split([heads, kv_heads, kv_heads], dim=1)

    in_use = torch.arange(0, longest, block_size) < sizes[:, None]
    blocks = int(in_use.sum()) + _SPARE_BLOCKS
    physical = torch.randperm(blocks) if shuffle_blocks else torch.arange(blocks)
    tables = torch.full(in_use.shape, -1).masked_scatter(in_use, physical)
    v_shape = (blocks, kv_heads, block_size, head_dim)
    chunk = 16 // dtype.itemsize
    k_shape = (*v_shape[:2], head_dim // chunk, block_size, chunk) if new_layout else v_shape

    output_shape = {0: None, 2: (tokens, heads * head_dim), 3: (tokens, heads, head_dim)}[output_rank]
    return {
        "q": q.contiguous() if contiguous_q else q,
        "k": k,
        "v": v,
        "k_cache": normal(k_shape, block_padding),
        "v_cache": normal(v_shape, block_padding),
        "context_lengths": sizes.to(device, torch.int32),
        "block_tables": tables.to(device, torch.int32),
        "block_size": block_size,
        "output": None if output_shape is None else normal(output_shape, 0),
        "alibi_slopes": standard_slopes(heads).to(device) if alibi else None,
        "max_seq_len": longest if give_max_seq_len else None,
        "sm_scale": sm_scale,
        "use_new_kcache_layout": new_layout,
    }


def work(inputs: dict[str, Any], mode: str) -> tuple[int, int]:
    """Return the least FLOPs and bytes moved that causal attention and filling the caches need."""
    q, k, lengths = inputs["q"], inputs["k"], inputs["context_lengths"].long()
    pairs = int((lengths * (lengths + 1) // 2).sum())
    return 4 * pairs * q.shape[1] * q.shape[2], 2 * q.nbytes + 4 * k.nbytes


def compiled(**_: Any) -> Callable[..., torch.Tensor]:
    """Return the reference under torch.compile, as a peer to time."""
    return compile_for_each_shape(refs.context_attention_unpadded)


def cudnn_alone(
    context_lengths: torch.Tensor, alibi_slopes: torch.Tensor | None, **_: Any
) -> Callable[..., torch.Tensor]:
    """Return a peer that runs cuDNN's causal attention and fills no cache, which is less work than the kernel does.

    Raise ValueError for unequal lengths or ALiBi.
    """
    if alibi_slopes is not None or len(context_lengths.unique()) != 1:
        raise ValueError("dense cuDNN attention needs equal lengths and no ALiBi")
    batch = len(context_lengths)

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sm_scale: float | None, **_: Any) -> torch.Tensor:
        """Run cuDNN's causal attention on packed sequences of equal length, and return the result as [T, H·D]."""
        q, k, v = (x.unflatten(0, (batch, -1)).transpose(1, 2) for x in (q, k, v))
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = F.scaled_dot_product_attention(
                q, k, v, is_causal=True, scale=sm_scale, enable_gqa=q.shape[1] != k.shape[1]
            )
        return out.transpose(1, 2).flatten(2).flatten(0, 1)

    return attend


@triton.jit
def _fill(
    from_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    place_ptr: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Copy 32 tokens of one head to a cache of [block, head, SIZE / GROUP, BLOCK, GROUP]."""
    token, head = tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32)[:, None], tl.program_id(1)
    col, place = tl.arange(0, SIZE)[None, :], tl.load(place_ptr + token, token < tokens)
    values = tl.load(from_ptr + token * token_stride + head * SIZE + col, token < tokens)
    inner = (col // GROUP * BLOCK + place % BLOCK) * GROUP + col % GROUP
    tl.store(cache_ptr + (place // BLOCK * HEADS + head) * BLOCK * SIZE + inner, values, token < tokens)


def cache_filler(q: torch.Tensor, block_tables: torch.Tensor, block_size: int, **_: Any) -> Callable[..., None]:
    """Return a function `fill(source, cache)` that copies keys or values into a paged cache with a Triton kernel.

    Each token's place is worked out beforehand, as a server's scheduler would have done.
    """
    position = torch.arange(len(q) // len(block_tables), device=q.device)
    places = (block_tables[:, position // block_size].long() * block_size + position % block_size).flatten()

    def fill(source: torch.Tensor, cache: torch.Tensor) -> None:
        """Copy packed keys or values to their places in the cache."""
        tokens, heads, size = source.shape
        grid = triton.cdiv(tokens, 32), heads
        _fill[grid](source, cache, places, tokens, source.stride(0), heads, size, block_size, cache.shape[-1])

    return fill


def cudnn_and_fill(**arguments: Any) -> Callable[..., torch.Tensor]:
    """Return a peer that does the kernel's whole job: it fills both caches, and then runs cuDNN's attention."""
    attend, fill = cudnn_alone(**arguments), cache_filler(**arguments)

    def attend_and_fill(
        k: torch.Tensor, v: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, **others: Any
    ) -> torch.Tensor:
        """Copy k and v into their caches, and return cuDNN's attention."""
        fill(k, k_cache)
        fill(v, v_cache)
        return attend(k=k, v=v, **others)

    return attend_and_fill
