"""Tile shapes and launches for prefill. Shapes follow from dtype, head size and GPU, so no length recompiles."""

import torch

from .._launch import next_power_of_2
from .._packed import hopper
from .._packed.host import allows_tf32, fits_large_tiles, outer_strides, suits_hopper_kernels
from .._packed.plan import Planner
from .._packed.tiles import Tiling
from .._prepared import Launch
from .hopper import prefill_on_hopper
from .kernel import fill_cache, prefill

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
_ON_HOPPER = hopper.Staging(streamed=128, buffers=4, jobs=2)
_ROWS_FILLED_A_STEP = 16


def _tiling(q: torch.Tensor) -> Tiling:
    size = max(next_power_of_2(q.shape[2]), 32)
    if q.dtype == torch.float32:
        return _FP32[size]
    return (_LARGE_16_BIT if fits_large_tiles(q.device) else _SMALL_16_BIT)[size]


def _chunked(cache: torch.Tensor) -> torch.Tensor:
    """The old layout is the new one with a single chunk."""
    return cache if cache.ndim == 5 else cache.unsqueeze(2)


def _has_dense_blocks(cache: torch.Tensor) -> bool:
    is_aligned = not cache.data_ptr() % 16 and (not cache.stride(0) % 16 or cache.is_contiguous())
    return is_aligned and cache[:1].is_contiguous()


class Prefill:
    """The launches for arguments of one form, which have been checked."""

    def __init__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        k_cache: torch.Tensor,
        v_cache: torch.Tensor,
        tables: torch.Tensor,
        has_slopes: bool,
        sm_scale: float,
    ) -> None:
        tokens, heads, size = q.shape
        blocks, kv_heads, block_size, _ = v_cache.shape
        batch, table_width = tables.shape
        scales_first, tiling = has_slopes or sm_scale <= 0, _tiling(q)
        self._is_on_hopper = suits_hopper_kernels(q) and not scales_first
        rows = hopper.JOB_ROWS.value if self._is_on_hopper else tiling.owned
        self._plan = Planner(batch, tokens, rows)
        slots, self._fills = self._plan.slots, []
        if _has_dense_blocks(k_cache) and _has_dense_blocks(v_cache):
            block_strides = k_cache.stride(0), v_cache.stride(0)
        else:
            for new, cache in ((k, _chunked(k_cache)), (v, _chunked(v_cache))):
                sizes = *outer_strides(new), *cache.stride(), kv_heads, table_width, blocks, block_size
                self._fills.append(
                    Launch(fill_cache, slots * kv_heads, *sizes, cache.shape[4], size, rows, _ROWS_FILLED_A_STEP)
                )
            block_strides, blocks = (0, 0), 0

        scalars = *block_strides, heads, heads // kv_heads, table_width, blocks, block_size, sm_scale, k_cache.shape[-1]
        if self._is_on_hopper:
            programs = hopper.programs_for(q.device, slots * heads)
            self._attend = Launch(prefill_on_hopper, programs, slots, *scalars, *_ON_HOPPER[1:])
        else:
            constants = size, rows, tiling.streamed, scales_first, allows_tf32(q)
            strides = outer_strides(q, k, v)
            self._attend = Launch(prefill, slots * heads, *strides, *scalars, *constants, **tiling.launch_options())

    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        out: torch.Tensor,
        k_cache: torch.Tensor,
        v_cache: torch.Tensor,
        lengths: torch.Tensor,
        tables: torch.Tensor,
        slopes: torch.Tensor | None,
    ) -> None:
        plan, tables = self._plan(None, lengths), tables.contiguous()
        if self._fills:
            self._fills[0](plan, k, k_cache, tables)
            self._fills[1](plan, v, v_cache, tables)
            k_cache = v_cache = out  # never written as such, and aligned as the usual caches are
        if self._is_on_hopper:
            rows = hopper.OWN_ROWS.value, _ON_HOPPER.streamed, _ON_HOPPER.streamed
            self._attend(plan, *map(hopper.descriptor, (q, k, v), rows), out, k_cache, v_cache, tables)
        else:
            self._attend(
                plan, q, k, v, out, k_cache, v_cache, tables, slopes if slopes is None else slopes.contiguous()
            )
