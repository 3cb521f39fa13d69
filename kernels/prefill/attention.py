"""Prefill's public function and its argument checks."""

from collections.abc import Callable

import torch

from .._compiling import custom_op_when_compiling
from .._launch import FLOAT_DTYPES, require_floats
from .._packed.host import (
    allows_tf32,
    has_loadable_layout,
    require_integers,
    require_packed,
    require_shape,
    with_loadable_layout,
)
from .._prepared import cache_by_tensor_metadata
from .launch import prepare_prefill


def _require_caches(
    k: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, block_size: int, chunked: bool
) -> None:
    """Raise ValueError unless both paged caches have shapes that fit `k` and `block_size`, and are not expanded views.

    `chunked` says that the key cache has the new, five-dimensional layout.
    """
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
    """Raise ValueError unless the lengths and block tables are integer tensors that match, with room for q's tokens."""
    require_integers("context_lengths", lengths, 1, q.device)
    require_integers("block_tables", tables, 2, q.device)
    require_shape("block_tables", tables, (len(lengths), tables.shape[1]))
    if tables.numel() * block_size < len(q):
        raise ValueError(
            f"block_tables must have room for {len(q)} tokens in blocks of {block_size}, "
            f"got shape {tuple(tables.shape)}"
        )


def _require_slopes(q: torch.Tensor, slopes: torch.Tensor) -> None:
    """Raise ValueError unless there is one floating-point ALiBi slope for each of q's heads, on q's device."""
    require_shape("alibi_slopes", slopes, (q.shape[1],))
    if slopes.dtype not in FLOAT_DTYPES or slopes.device != q.device:
        raise ValueError(
            f"alibi_slopes must be float32, bfloat16 or float16 on {q.device}, got {slopes.dtype} on {slopes.device}"
        )


def _require_output(q: torch.Tensor, output: torch.Tensor) -> None:
    """Raise ValueError unless the output is contiguous, and shaped like q with or without its heads flattened."""
    tokens, heads, size = q.shape
    if output.shape not in ((tokens, heads * size), q.shape) or not output.is_contiguous():
        raise ValueError(
            f"output must be contiguous, of shape {(tokens, heads * size)} or {tuple(q.shape)}, "
            f"got shape {tuple(output.shape)} with strides {output.stride()}"
        )


@cache_by_tensor_metadata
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
    """Validate the arguments, and return a function that launches prefill's kernels on tensors like these.

    Return None if q, k or v must first be copied into a better layout. `_allows_tf32` serves only the cache's key.
    """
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
        _require_slopes(q, slopes)
    _require_output(q, output)
    if not tokens:
        return lambda *_: None
    if not all(map(has_loadable_layout, (q, k, v))):
        return None
    if sm_scale is None:
        sm_scale = size**-0.5
    return prepare_prefill(q, k, v, k_cache, v_cache, tables, slopes is not None, sm_scale)


@custom_op_when_compiling("prefill", fake=lambda *_: None, mutates=("output", "k_cache", "v_cache"))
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
    """Write causal attention's result to `output`, and k and v to their caches, without autograd."""
    other_tensors = output, k_cache, v_cache, lengths, tables, slopes
    launch = _prepare(q, k, v, *other_tensors, block_size, sm_scale, chunked, allows_tf32(q))
    if launch:
        launch(q, k, v, *other_tensors)
    else:
        q, k, v = with_loadable_layout(q, k, v)
        _attend(q, k, v, *other_tensors, block_size, sm_scale, chunked)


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
    """Compute causal softmax attention within each packed sequence, and copy k and v into their paged caches.

    q is [T, H, D], with D up to 256, and k and v are [T, H_kv, D]. The result is [T, H·D], and carries no gradient.

    The call never waits for the device, with or without `max_seq_len`, which has no effect. It therefore cannot check
    that `context_lengths` sum to T, and a token whose block is missing or out of range is left out of the cache.
    """
    if max_seq_len is not None and max_seq_len < 0:
        raise ValueError(f"max_seq_len must not be negative, got {max_seq_len}")
    if output is None:
        shape = q.shape
        output = q.new_empty((shape[0], shape[1] * shape[2]) if len(shape) == 3 else shape)
    if sm_scale is not None:
        sm_scale = float(sm_scale)
    chunked = bool(use_new_kcache_layout)
    _attend(
        q, k, v, output, k_cache, v_cache, context_lengths, block_tables, alibi_slopes, block_size, sm_scale, chunked
    )
    return output
