"""Prefill's public function: argument checks, tile shapes and the launch."""

import torch

from .._compiling import opaque_to_compiler
from .._launch import FLOAT_DTYPES, device_of, next_power_of_2, require_floats
from .._packed.host import (
    fits_large_tiles,
    outer_strides,
    require_integers,
    require_packed,
    require_shape,
    uses_tf32,
    with_dense_rows,
)
from .._packed.plan import plan_tiles
from .._packed.tiles import Tiling
from .kernel import prefill

# By head size. The compute tile has nothing to do with the cache's block size.
_LARGE_16_BIT = {
    32: Tiling(64, 64, 4, 3),
    64: Tiling(128, 64, 4, 3),
    128: Tiling(64, 64, 4, 3),
    256: Tiling(128, 64, 8, 2),
}
# These fit in 99 KB of shared memory.
_SMALL_16_BIT = {
    32: Tiling(128, 64, 4, 3),
    64: Tiling(128, 64, 4, 3),
    128: Tiling(64, 32, 4, 3),
    256: Tiling(64, 32, 8, 2),
}
_FP32 = {32: Tiling(32, 32, 4, 2), 64: Tiling(32, 32, 4, 2), 128: Tiling(32, 16, 8, 2), 256: Tiling(16, 16, 8, 2)}


def _tiling(q: torch.Tensor) -> Tiling:
    size = max(next_power_of_2(q.shape[2]), 32)
    if q.dtype == torch.float32:
        return _FP32[size]
    return (_LARGE_16_BIT if fits_large_tiles(q.device) else _SMALL_16_BIT)[size]


@opaque_to_compiler("prefill", fake=lambda *_: None, mutates=("out", "k_cache", "v_cache"))
def _launch(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    lengths: torch.Tensor,
    tables: torch.Tensor,
    slopes: torch.Tensor | None,
    sm_scale: float,
) -> None:
    q, k, v = with_dense_rows(q, k, v)
    tokens, heads, size = q.shape
    blocks, kv_heads, block_size, _ = v_cache.shape
    if k_cache.ndim == 4:
        k_cache = k_cache.unsqueeze(2)  # the old layout is the new one with a single chunk
    tiling = _tiling(q)
    with device_of(q):
        plan = plan_tiles(tokens, tiling.owned, lengths=lengths)
        prefill[(len(plan) * heads,)](
            *(plan, q, k, v, out, k_cache, v_cache, tables.contiguous()),
            None if slopes is None else slopes.contiguous(),
            *outer_strides(q, k, v),
            *k_cache.stride()[:3],
            *v_cache.stride()[:2],
            *(heads, heads // kv_heads, tables.shape[1], blocks, block_size, sm_scale),
            *k_cache.stride()[3:],
            *v_cache.stride()[2:],
            K_CHUNK=k_cache.shape[4],
            D=size,
            QUERIES=tiling.owned,
            KEYS=tiling.streamed,
            SCALE_FIRST=slopes is not None or sm_scale <= 0,
            TF32=uses_tf32(q),
            **tiling.launch_options(),
        )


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
    require_floats(q=q, k=k, v=v, k_cache=k_cache, v_cache=v_cache, output=output)
    require_packed(q=q, k=k, v=v)
    tokens, heads, size = q.shape
    require_shape("k", k, (tokens, k.shape[1], size))
    require_shape("v", v, k.shape)
    if k.shape[1] == 0 or heads == 0 or heads % k.shape[1]:
        raise ValueError(f"q's heads must be a positive multiple of k's, got {heads} and {k.shape[1]}")
    _require_caches(k, k_cache, v_cache, block_size, use_new_kcache_layout)
    _require_tables(q, context_lengths, block_tables, block_size)
    if max_seq_len is not None and max_seq_len < 0:
        raise ValueError(f"max_seq_len must not be negative, got {max_seq_len}")
    if alibi_slopes is not None:
        require_shape("alibi_slopes", alibi_slopes, (heads,))
        if alibi_slopes.dtype not in FLOAT_DTYPES or alibi_slopes.device != q.device:
            raise ValueError(
                f"alibi_slopes must be float32, bfloat16 or float16 on {q.device}, "
                f"got {alibi_slopes.dtype} on {alibi_slopes.device}"
            )
    if output is None:
        output = q.new_empty((tokens, heads * size))
    elif output.shape not in ((tokens, heads * size), q.shape) or not output.is_contiguous():
        raise ValueError(
            f"output must be contiguous, of shape {(tokens, heads * size)} or {tuple(q.shape)}, "
            f"got shape {tuple(output.shape)} with strides {output.stride()}"
        )
    if tokens:
        scale = size**-0.5 if sm_scale is None else float(sm_scale)
        with torch.no_grad():
            _launch(q, k, v, output, k_cache, v_cache, context_lengths, block_tables, alibi_slopes, scale)
    return output
