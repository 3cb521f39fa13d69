"""Prefill's public function and its argument checks."""

from collections.abc import Callable

import torch

from .._compiling import opaque_to_compiler
from .._launch import FLOAT_DTYPES, require_floats
from .._packed.host import (
    allows_tf32,
    is_fit_to_load,
    made_fit_to_load,
    require_integers,
    require_packed,
    require_shape,
)
from .._prepared import once_for_each_form
from .launch import Prefill


def _require_caches(
    k: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, block_size: int, chunked: bool
) -> None:
    _, kv_heads, size = k.shape
    if block_size <= 0:
        raise ValueError(f"block_size must be positive, got {block_size}")
    blocks = len(v_cache) if v_cache.ndim else 0
    require_shape("v_cache", v_cache, (blocks, kv_heads, block_size, size))
    if not chunked:
        require_shape("k_cache", k_cache, v_cache.shape)
    elif k_cache.ndim != 5 or k_cache.shape[2] * k_cache.shape[4] != size:
        raise ValueError(
            f"k_cache must be [blocks, {kv_heads}, {size}/x, {block_size}, x] in the new layout, "
            f"got shape {tuple(k_cache.shape)}"
        )
    else:
        require_shape("k_cache", k_cache, (blocks, kv_heads, k_cache.shape[2], block_size, k_cache.shape[4]))
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if any(stride == 0 and extent > 1 for extent, stride in zip(cache.shape, cache.stride(), strict=True)):
            raise ValueError(f"{name} is written to, so it must not be expanded, got strides {cache.stride()}")


def _require_tables(q: torch.Tensor, lengths: torch.Tensor, tables: torch.Tensor, block_size: int) -> None:
    require_integers("context_lengths", lengths, 1, q.device)
    require_integers("block_tables", tables, 2, q.device)
    require_shape("block_tables", tables, (len(lengths), tables.shape[1]))
    if tables.numel() * block_size < len(q):
        raise ValueError(
            f"block_tables must have room for {len(q)} tokens in blocks of {block_size}, "
            f"got shape {tuple(tables.shape)}"
        )


@once_for_each_form
def _prepare(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    output: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    lengths: torch.Tensor,
    tables: torch.Tensor,
    slopes: torch.Tensor | None,
    block_size: int,
    sm_scale: float | None,
    chunked: bool,
    _allows_tf32: bool,
) -> Callable[..., None] | None:
    """Check the arguments, and give their launches. None says that q, k or v must be copied first."""
    require_floats(q=q, k=k, v=v, k_cache=k_cache, v_cache=v_cache, output=output)
    require_packed(q=q, k=k, v=v)
    tokens, heads, size = q.shape
    require_shape("k", k, (tokens, k.shape[1], size))
    require_shape("v", v, k.shape)
    if k.shape[1] == 0 or heads == 0 or heads % k.shape[1]:
        raise ValueError(f"q's heads must be a positive multiple of k's, got {heads} and {k.shape[1]}")
    _require_caches(k, k_cache, v_cache, block_size, chunked)
    _require_tables(q, lengths, tables, block_size)
    if slopes is not None:
        require_shape("alibi_slopes", slopes, (heads,))
        if slopes.dtype not in FLOAT_DTYPES or slopes.device != q.device:
            raise ValueError(
                f"alibi_slopes must be float32, bfloat16 or float16 on {q.device}, "
                f"got {slopes.dtype} on {slopes.device}"
            )
    if output.shape not in ((tokens, heads * size), q.shape) or not output.is_contiguous():
        raise ValueError(
            f"output must be contiguous, of shape {(tokens, heads * size)} or {tuple(q.shape)}, "
            f"got shape {tuple(output.shape)} with strides {output.stride()}"
        )
    if not tokens:
        return lambda *_: None
    if not all(map(is_fit_to_load, (q, k, v))):
        return None
    return Prefill(q, k, v, k_cache, v_cache, tables, slopes is not None, size**-0.5 if sm_scale is None else sm_scale)


@opaque_to_compiler("prefill", fake=lambda *_: None, mutates=("output", "k_cache", "v_cache"))
def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    output: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    lengths: torch.Tensor,
    tables: torch.Tensor,
    slopes: torch.Tensor | None,
    block_size: int,
    sm_scale: float | None,
    chunked: bool,
) -> None:
    others, options = (output, k_cache, v_cache, lengths, tables, slopes), (block_size, sm_scale, chunked)
    if launch := _prepare(q, k, v, *others, *options, allows_tf32(q)):
        launch(q, k, v, *others)
    else:
        q, k, v = made_fit_to_load(q, k, v)
        _attend(q, k, v, *others, *options)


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
    """Causal softmax attention within each packed sequence, as [T, H·D]. Copies k and v into their paged caches.

    q is [T, H, D], with D up to 256, and k and v are [T, H_kv, D]. The result carries no gradient.

    The call never waits for the device, with or without `max_seq_len`, which has no effect. It therefore cannot check
    that `context_lengths` sum to T, and a token whose block is missing or out of range is left out of the cache.
    """
    if max_seq_len is not None and max_seq_len < 0:
        raise ValueError(f"max_seq_len must not be negative, got {max_seq_len}")
    if output is None:
        shape = q.shape
        output = q.new_empty((shape[0], shape[1] * shape[2]) if len(shape) == 3 else shape)
    scale = sm_scale if sm_scale is None else float(sm_scale)
    caches = k_cache, v_cache, context_lengths, block_tables
    _attend(q, k, v, output, *caches, alibi_slopes, block_size, scale, bool(use_new_kcache_layout))
    return output
