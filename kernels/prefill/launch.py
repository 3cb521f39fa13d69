"""Launch prefill's kernels. Tiles follow from dtype, head size and GPU, so no length recompiles."""

from dataclasses import dataclass

import torch

from .._launch import next_power_of_2
from .._packed import hopper
from .._packed.host import allows_tf32, can_use_hopper_kernels, has_large_shared_memory, outer_strides
from .._packed.plan import Planner
from .._packed.tiles import Tiling
from .._prepared import PreparedLaunch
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
_ON_HOPPER = hopper.PipelineShape(streamed=128, buffers=4, jobs=2)
_ROWS_FILLED_PER_STEP = 16


def _choose_tiling(q: torch.Tensor) -> Tiling:
    """Return the portable kernel's tiling, by dtype, head size and the GPU's shared memory."""
    size = max(next_power_of_2(q.shape[2]), 32)
    if q.dtype == torch.float32:
        return _FP32[size]
    return _LARGE_16_BIT[size] if has_large_shared_memory(q.device) else _SMALL_16_BIT[size]


def _as_chunked(cache: torch.Tensor) -> torch.Tensor:
    """View a cache as [blocks, heads, chunks, block size, chunk size]. The old layout has a single chunk."""
    return cache if cache.ndim == 5 else cache.unsqueeze(2)


def _has_dense_blocks(cache: torch.Tensor) -> bool:
    """Return whether each block of a cache is contiguous and aligned, so that the attention kernel can fill it."""
    is_aligned = cache.data_ptr() % 16 == 0 and (cache.stride(0) % 16 == 0 or cache.is_contiguous())
    return is_aligned and cache[:1].is_contiguous()


@dataclass
class PreparedPrefill:
    """The launches of one prefill call, for tensors with certain metadata."""

    make_plan: Planner
    # The launches that fill the key cache and the value cache, or None if the attention kernel does that.
    cache_fills: tuple[PreparedLaunch, PreparedLaunch] | None
    attend: PreparedLaunch
    is_on_hopper: bool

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
        """Launch the kernels that plan the tiles, fill the caches and write the attention's result to `out`."""
        plan = self.make_plan(None, lengths)
        tables = tables.contiguous()
        if self.cache_fills:
            fill_keys, fill_values = self.cache_fills
            fill_keys(plan, k, k_cache, tables)
            fill_values(plan, v, v_cache, tables)
            k_cache = v_cache = out  # never written as such, and aligned as the usual caches are
        if self.is_on_hopper:
            rows = hopper.OWN_ROWS.value, _ON_HOPPER.streamed, _ON_HOPPER.streamed
            self.attend(plan, *map(hopper.make_tma_descriptor, (q, k, v), rows), out, k_cache, v_cache, tables)
        else:
            if slopes is not None:
                slopes = slopes.contiguous()
            self.attend(plan, q, k, v, out, k_cache, v_cache, tables, slopes)


def _prepare_cache_fill(
    source: torch.Tensor, cache: torch.Tensor, table_width: int, slots: int, tile_rows: int
) -> PreparedLaunch:
    """Return a callable that launches a copy of `source`, keys or values, into a paged cache of any strides.

    The tokens are split into at most `slots` tiles of `tile_rows`. `table_width` is the block table's number of
    columns.
    """
    cache = _as_chunked(cache)
    blocks, heads, _, block_size, chunk = cache.shape
    return PreparedLaunch(
        fill_cache,
        slots * heads,
        *outer_strides(source),
        *cache.stride(),
        heads=heads,
        table_width=table_width,
        blocks=blocks,
        block_size=block_size,
        CHUNK=chunk,
        D=source.shape[2],
        ROWS=tile_rows,
        STEP=_ROWS_FILLED_PER_STEP,
    )


def prepare_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    tables: torch.Tensor,
    has_slopes: bool,
    sm_scale: float,
) -> PreparedPrefill:
    """Choose the kernels and tiles for validated arguments, and return their launches."""
    tokens, heads, size = q.shape
    blocks, kv_heads, block_size, _ = v_cache.shape
    batch, table_width = tables.shape
    scales_first = has_slopes or sm_scale <= 0
    is_on_hopper = can_use_hopper_kernels(q) and not scales_first
    tiling = _choose_tiling(q)
    tile_rows = hopper.JOB_ROWS.value if is_on_hopper else tiling.owned
    planner = Planner(batch, tokens, tile_rows)

    if _has_dense_blocks(k_cache) and _has_dense_blocks(v_cache):
        cache_fills = None
        k_block_stride, v_block_stride = k_cache.stride(0), v_cache.stride(0)
    else:
        cache_fills = (
            _prepare_cache_fill(k, k_cache, table_width, planner.slots, tile_rows),
            _prepare_cache_fill(v, v_cache, table_width, planner.slots, tile_rows),
        )
        blocks = k_block_stride = v_block_stride = 0  # so that the attention kernel leaves the caches alone

    jobs = planner.slots * heads
    arguments = {
        "k_block_stride": k_block_stride,
        "v_block_stride": v_block_stride,
        "heads": heads,
        "group_size": heads // kv_heads,
        "table_width": table_width,
        "blocks": blocks,
        "block_size": block_size,
        "sm_scale": sm_scale,
        "K_CHUNK": k_cache.shape[-1],
    }
    if is_on_hopper:
        attend = PreparedLaunch(
            prefill_on_hopper,
            hopper.persistent_program_count(q.device, jobs),
            slots=planner.slots,
            BUFFERS=_ON_HOPPER.buffers,
            JOBS=_ON_HOPPER.jobs,
            **arguments,
        )
    else:
        attend = PreparedLaunch(
            prefill,
            jobs,
            *outer_strides(q, k, v),
            D=size,
            QUERIES=tile_rows,
            KEYS=tiling.streamed,
            SCALE_FIRST=scales_first,
            TF32=allows_tf32(q),
            **arguments,
            **tiling.launch_options(),
        )
    return PreparedPrefill(planner, cache_fills, attend, is_on_hopper)
