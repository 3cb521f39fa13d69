"""What the Hopper kernels share: a pipeline from one warp that copies tiles to two warpgroups that multiply them.

A program stays on its multiprocessor and takes job after job from the plan. A job is 128 rows of one head, which the
two warpgroups own half each, and the tiles of the other side that they stream past. The feeding warp runs ahead, into
the next job too, as far as its rings of buffers in shared memory allow.
"""

from typing import Any, NamedTuple, TypeAlias

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .._launch import Pointer, Scalar, Tile
from .host import HOPPER_HEAD_SIZE
from .plan import MAX_TOKENS, entry_at

Descriptor: TypeAlias = tma.tensor_descriptor
Shared: TypeAlias = gl.shared_memory_descriptor
Ring: TypeAlias = gl.tuple  # buffers, and for each a barrier for being full and one for being free
Pipeline: TypeAlias = gl.tuple  # from `open_pipeline`

SIZE = gl.constexpr(HOPPER_HEAD_SIZE)
JOB_ROWS = gl.constexpr(128)
OWN_ROWS = gl.constexpr(64)
# Warps and registers of the second warpgroup and the feeding warp. The first warpgroup gets what is left.
WARPS = gl.constexpr((4, 1))
REGISTERS = gl.constexpr((240, 24))
_JOB_FIELDS = gl.constexpr(16)
_LIMIT = gl.constexpr(MAX_TOKENS)
_BLOCK_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=5)


class Staging(NamedTuple):
    streamed: int  # rows of the other side in one step
    buffers: int  # of streamed tiles, of which a step takes two
    jobs: int  # whose owned rows are in shared memory at once


def programs_for(device: torch.device, jobs: int) -> int:
    return min(jobs, torch.cuda.get_device_properties(device).multi_processor_count)


class _UncheckedDescriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Skip Triton's checks, which cost microseconds. `is_fit_to_load` has made them, once for each form."""


def descriptor(tensor: torch.Tensor, rows: int) -> Any:
    """Describe [tokens, heads, SIZE] so that the copy engine gives zeros past the end of any sequence.

    It checks only each axis's own bound. So a sequence is read from the last rows of an axis of 2^30, a second axis
    moves those rows to its place, and a third takes the 2^30 off again, as addresses wrap round at 2^64.
    """
    token_stride, head_stride, _ = tensor.stride()
    return _UncheckedDescriptor(
        tensor,
        [MAX_TOKENS + 1, MAX_TOKENS + 1, tensor.shape[1], MAX_TOKENS, HOPPER_HEAD_SIZE],
        [(1 << 64) // MAX_TOKENS - token_stride, token_stride, head_stride, token_stride, 1],
        [1, 1, 1, rows, HOPPER_HEAD_SIZE],
        _BLOCK_LAYOUT,
    )


@gluon.jit
def _copy(source: gl.tuple, head: Scalar, first: Scalar, buffer: Shared, full: Shared) -> None:
    """`source` is a descriptor, and its sequence's first token and length."""
    described, start, length = source
    tma.async_copy_global_to_shared(described, [_LIMIT, start + length, head, _LIMIT - length + first, 0], full, buffer)


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Shared:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def _ring(described: Descriptor, PLACES: gl.constexpr, TILES: gl.constexpr) -> Ring:
    shape: gl.constexpr = [PLACES * TILES, 1, 1, 1, described.block_shape[3], SIZE]
    return (
        gl.allocate_shared_memory(described.dtype, shape, described.layout),
        _barriers(PLACES, 1),
        _barriers(PLACES, 2),
    )


@gluon.jit
def open_pipeline(owned: gl.tuple, streamed: Descriptor, BUFFERS: gl.constexpr, JOBS: gl.constexpr) -> Pipeline:
    """Allocate for the descriptors of the owned tensors, and for that of either streamed one."""
    jobs = gl.allocate_shared_memory(gl.int32, [JOBS, _JOB_FIELDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    pipeline = _ring(owned[0], JOBS, 2 * len(owned)), _ring(streamed, BUFFERS, 1), jobs
    fence_async_shared()
    return pipeline


@gluon.jit
def _wait(barriers: Shared, number: Scalar, LAPS_BEHIND: gl.constexpr) -> Scalar:
    """Wait for the barrier of a ring's nth use, and give its place. Before the first lap, all are free."""
    count = number.to(gl.uint32)
    place = (count % barriers.shape[0]).to(gl.int32)
    mbarrier.wait(barriers.index(place), ((count // barriers.shape[0] + LAPS_BEHIND) & 1).to(gl.int32))
    return place


@gluon.jit
def _release(ring: Ring, number: Scalar) -> None:
    mbarrier.arrive(ring[2].index((number.to(gl.uint32) % ring[2].shape[0]).to(gl.int32)))


@gluon.jit
def _matrix(buffer: Shared) -> Shared:
    return buffer.reshape([buffer.shape[3], SIZE])


@gluon.constexpr_function
def _in_every_thread(warps: int) -> Any:
    return gl.BlockedLayout([_JOB_FIELDS.value], [32], [warps], [0])


# ---------------------------------------------------------------- the feeding warp


@gluon.jit
def job_at(plan_ptr: Pointer, index: Scalar, slots: Scalar, heads: Scalar, fixed_rows: Scalar) -> tuple[Scalar, ...]:
    """Give a job's head, tile and tiles of its sequence, and the rest of its entry. The tile is -1 after the last job.

    A sequence's jobs go head by head, so that the programs that run together stream the same tiles through L2.
    """
    tile, sequence, start, length, targets = entry_at(plan_ptr, gl.minimum(index // heads, slots - 1))
    tiles = gl.maximum(gl.cdiv(gl.where(fixed_rows > 0, fixed_rows, length), JOB_ROWS), 1)
    within = tile * heads + index % heads
    tile = gl.where((tile < 0) | (index // heads >= slots), -1, within % tiles)
    return within // tiles, tile, tiles, sequence, start, length, targets


@gluon.jit
def next_index(counter_ptr: Pointer) -> Scalar:
    return gl.num_programs(0) + gl.atomic_add(counter_ptr, 1, sem="relaxed")


@gluon.jit
def _post(pipeline: Pipeline, number: Scalar, fields: gl.tuple) -> Scalar:
    place = _wait(pipeline[0][2], number, 1)
    field = gl.arange(0, _JOB_FIELDS, layout=_in_every_thread(gl.num_warps()))
    record = gl.zeros_like(field)
    for index in gl.static_range(len(fields)):
        record = gl.where(field == index, fields[index], record)
    pipeline[2].index(place).store(record)
    gl.thread_barrier()
    return place


@gluon.jit
def feed_job(
    pipeline: Pipeline, number: Scalar, fields: gl.tuple, sources: gl.tuple, head: Scalar, first: Scalar
) -> None:
    """Hand over a job's fields, of which the first is its number of steps, and its rows of each owned tensor."""
    buffers, full, _ = pipeline[0]
    place = _post(pipeline, number, fields)
    mbarrier.expect(full.index(place), 2 * len(sources) * sources[0][0].block_type.nbytes)
    for index in gl.static_range(2 * len(sources)):
        buffer = buffers.index(place * 2 * len(sources) + index)
        _copy(sources[index // 2], head, first + index % 2 * OWN_ROWS, buffer, full.index(place))


@gluon.jit
def feed_step(pipeline: Pipeline, step: Scalar, sources: gl.tuple, head: Scalar, first: Scalar) -> None:
    """Copy a tile of each streamed tensor. Steps are counted on through all of a program's jobs."""
    buffers, full, free = pipeline[1]
    for index in gl.static_range(2):
        place = _wait(free, 2 * step + index, 1)
        mbarrier.expect(full.index(place), sources[index][0].block_type.nbytes)
        _copy(sources[index], head, first, buffers.index(place), full.index(place))


@gluon.jit
def feed_end(pipeline: Pipeline, number: Scalar) -> None:
    mbarrier.arrive(pipeline[0][1].index(_post(pipeline, number, (0,))))


# ---------------------------------------------------------------- the warpgroups


@gluon.jit
def await_job(pipeline: Pipeline, number: Scalar, FIELDS: gl.constexpr) -> gl.tuple:
    """Give a job's fields. The first is 0 after the last job."""
    layout: gl.constexpr = _in_every_thread(gl.num_warps())
    record = pipeline[2].index(_wait(pipeline[0][1], number, 0)).load(layout)
    fields: gl.tuple = ()
    for index in gl.static_range(FIELDS):
        fields += (gl.sum(gl.where(gl.arange(0, _JOB_FIELDS, layout=layout) == index, record, 0), axis=0),)
    return fields


@gluon.jit
def owned_tile(pipeline: Pipeline, number: Scalar, TENSOR: gl.constexpr, HALF: gl.constexpr) -> Shared:
    buffers, full, _ = pipeline[0]
    tiles: gl.constexpr = buffers.shape[0] // full.shape[0]
    return _matrix(buffers.index(number % full.shape[0] * tiles + 2 * TENSOR + HALF))


@gluon.jit
def release_job(pipeline: Pipeline, number: Scalar) -> None:
    _release(pipeline[0], number)


@gluon.jit
def await_tile(pipeline: Pipeline, step: Scalar, TENSOR: gl.constexpr) -> Shared:
    return _matrix(pipeline[1][0].index(_wait(pipeline[1][1], 2 * step + TENSOR, 0)))


@gluon.jit
def release_tile(pipeline: Pipeline, step: Scalar, TENSOR: gl.constexpr) -> None:
    _release(pipeline[1], 2 * step + TENSOR)


@gluon.jit
def finish_products(pipeline: Pipeline, step: Scalar, values: gl.tuple) -> gl.tuple:
    """Wait for every product, once `values` have been worked out. `step`'s second tile must still be held."""
    # Without a barrier's loop before it, ptxas moves the wait up, past the arithmetic that is meant to hide it.
    await_tile(pipeline, step, 1)
    return warpgroup_mma_wait(0, values)


@gluon.constexpr_function
def product_layout(cols: int) -> Any:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, cols, 16])


@gluon.constexpr_function
def row_layout() -> Any:
    """16 bytes of a row to each thread, for wide stores."""
    return gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])


@gluon.jit
def own_indices(COLS: gl.constexpr) -> Tile:
    return gl.arange(0, OWN_ROWS, layout=gl.SliceLayout(1, product_layout(COLS)))


@gluon.jit
def streamed_indices(COLS: gl.constexpr) -> Tile:
    return gl.arange(0, COLS, layout=gl.SliceLayout(0, product_layout(COLS)))


@gluon.jit
def zeros(COLS: gl.constexpr) -> Tile:
    return gl.zeros([OWN_ROWS, COLS], gl.float32, product_layout(COLS))


@gluon.jit
def start_scores(owned: Shared, streamed: Shared) -> Any:
    """Start owned·streamedᵀ, which runs on until it is waited for."""
    return warpgroup_mma(owned, streamed.permute((1, 0)), zeros(streamed.shape[0]), use_acc=False, is_async=True)


@gluon.jit
def as_factor(weights: Tile, dtype: gl.constexpr) -> Tile:
    """Round weights, as the left factor of a product. They stay in their registers."""
    return gl.convert_layout(weights.to(dtype), gl.DotOperandLayout(0, product_layout(SIZE), 2), assert_trivial=True)


@gluon.jit
def store_owned(
    base: Pointer, heads: Scalar, head: Scalar, start: Scalar, first: Scalar, end: Scalar, values: Tile
) -> None:
    """Store rows `first` to `end` of the sequence at `start`, in a contiguous [tokens, heads, SIZE]."""
    row = gl.arange(0, OWN_ROWS, layout=gl.SliceLayout(1, row_layout()))[:, None]
    col = gl.arange(0, SIZE, layout=gl.SliceLayout(0, row_layout()))[None, :]
    values = gl.convert_layout(values.to(base.dtype.element_ty), row_layout())
    base += ((start + first).to(gl.int64) * heads + head) * SIZE
    gl.store(base + (row * heads * SIZE + col), values, mask=row < end - first)
