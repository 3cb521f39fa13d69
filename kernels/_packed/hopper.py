"""The pipeline of the Hopper kernels: a producer warp copies tiles by TMA, and two consumer warpgroups multiply them.

A program stays on its multiprocessor and takes job after job from the plan. A job is 128 rows of one head of the owned
tensors (the queries, say), of which each warpgroup takes half. In each step of the job, one tile of each of the two
streamed tensors (the keys and values) passes by. The producer runs ahead, into the next job too, as far as its ring
buffers in shared memory allow.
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
from .plan import MAX_TOKENS, load_entry

Descriptor: TypeAlias = tma.tensor_descriptor
Shared: TypeAlias = gl.shared_memory_descriptor
Ring: TypeAlias = gl.tuple  # buffers, and for each a barrier for being full and one for being free
Pipeline: TypeAlias = gl.tuple  # the ring of owned tiles, the ring of streamed tiles, and the jobs' fields

HEAD_SIZE = gl.constexpr(HOPPER_HEAD_SIZE)
JOB_ROWS = gl.constexpr(128)
OWN_ROWS = gl.constexpr(64)
# Warps and registers of the second warpgroup and the producer warp. The first warpgroup gets what is left.
WARPS = gl.constexpr((4, 1))
REGISTERS = gl.constexpr((240, 24))
_JOB_FIELDS = gl.constexpr(16)
_MAX_TOKENS = gl.constexpr(MAX_TOKENS)
_BLOCK_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=5)
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # its name in Triton 3.6
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # its name up to Triton 3.7


class PipelineShape(NamedTuple):
    """How much of a kernel's data is in shared memory at once."""

    streamed: int  # rows of a streamed tile
    buffers: int  # buffers for streamed tiles, of which a step takes two
    jobs: int  # jobs whose owned rows are in shared memory at once


def persistent_program_count(device: torch.device, jobs: int) -> int:
    """Return how many programs (thread blocks) to launch for `jobs` pieces of work: at most one per multiprocessor."""
    return min(jobs, torch.cuda.get_device_properties(device).multi_processor_count)


class _UncheckedDescriptor(TensorDescriptor):
    """A TMA descriptor that does not validate its tensor."""

    def __post_init__(self) -> None:
        """Skip Triton's checks, which cost microseconds. `has_loadable_layout` has made them, in a cached step."""


def make_tma_descriptor(tensor: torch.Tensor, rows: int) -> Any:
    """Return a TMA descriptor that copies `rows` tokens of one head, and gives zeros past the end of any sequence.

    The tensor is [tokens, heads, HEAD_SIZE]. TMA checks only each axis's own bound. So a sequence is read from the last
    rows of an axis of 2^30, a second axis moves those rows to its place, and a third takes the 2^30 off again, as
    addresses wrap round at 2^64.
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
def _start_tma_copy(source: gl.tuple, head: Scalar, first: Scalar, buffer: Shared, full: Shared) -> None:
    """Start copying a tile of one head, from row `first` of a sequence, into `buffer`. The copy signals `full`.

    `source` is (TMA descriptor, the sequence's first token, its length). `buffer` is in shared memory, and `full` is
    the barrier on which its readers wait.
    """
    descriptor, start, length = source
    _tma_load(descriptor, [_MAX_TOKENS, start + length, head, _MAX_TOKENS - length + first, 0], full, buffer)


@gluon.jit
def _allocate_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Shared:
    """Allocate and initialise COUNT barriers in shared memory, each of which waits for ARRIVALS arrivals."""
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def _allocate_ring(descriptor: Descriptor, PLACES: gl.constexpr, TILES: gl.constexpr) -> Ring:
    """Allocate a shared-memory ring buffer for a descriptor's tiles. Return (tiles, full barriers, free barriers).

    Each of its PLACES places holds TILES tiles, and has one barrier that says it is filled and one that says it is
    free.
    """
    shape: gl.constexpr = [PLACES * TILES, 1, 1, 1, descriptor.block_shape[3], HEAD_SIZE]
    return (
        gl.allocate_shared_memory(descriptor.dtype, shape, descriptor.layout),
        _allocate_barriers(PLACES, 1),
        _allocate_barriers(PLACES, 2),
    )


@gluon.jit
def allocate_pipeline(owned: gl.tuple, streamed: Descriptor, BUFFERS: gl.constexpr, JOBS: gl.constexpr) -> Pipeline:
    """Allocate the shared memory through which an attention kernel's loading warp feeds its computing warpgroups.

    Return a ring buffer for the tiles that stay during a job (queries, say), one for the tiles that pass by (keys and
    values), and room for the integers that describe JOBS jobs. `owned` has the TMA descriptors of the tensors that
    stay, and `streamed` is that of either passing one, whose ring has BUFFERS places.
    """
    jobs = gl.allocate_shared_memory(gl.int32, [JOBS, _JOB_FIELDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    pipeline = _allocate_ring(owned[0], JOBS, 2 * len(owned)), _allocate_ring(streamed, BUFFERS, 1), jobs
    fence_async_shared()
    return pipeline


@gluon.jit
def _wait_on_ring(barriers: Shared, use: Scalar, LAPS_BEHIND: gl.constexpr) -> Scalar:
    """Wait until the ring buffer's place for its item number `use` is ready, and return the index of that place.

    Readers pass the "full" barriers, with LAPS_BEHIND 0. The writer passes the "free" barriers, with LAPS_BEHIND 1, to
    wait until the place's previous item has been read. Before the first lap, all places are free.
    """
    count = use.to(gl.uint32)
    place = (count % barriers.shape[0]).to(gl.int32)
    mbarrier.wait(barriers.index(place), ((count // barriers.shape[0] + LAPS_BEHIND) & 1).to(gl.int32))
    return place


@gluon.jit
def _release_ring_place(ring: Ring, use: Scalar) -> None:
    """Signal that this warpgroup has read a ring buffer's item number `use`, so that its place can be filled again."""
    mbarrier.arrive(ring[2].index((use.to(gl.uint32) % ring[2].shape[0]).to(gl.int32)))


@gluon.jit
def _as_matrix(buffer: Shared) -> Shared:
    """View a five-dimensional TMA buffer as a [rows, HEAD_SIZE] matrix."""
    return buffer.reshape([buffer.shape[3], HEAD_SIZE])


@gluon.constexpr_function
def _replicated_layout(warps: int) -> Any:
    """Return the Gluon register layout in which every thread holds all the integers that describe a piece of work."""
    return gl.BlockedLayout([_JOB_FIELDS.value], [32], [warps], [0])


# ---------------------------------------------------------------- the producer warp


@gluon.jit
def load_job(plan_ptr: Pointer, index: Scalar, slots: Scalar, heads: Scalar, fixed_rows: Scalar) -> tuple[Scalar, ...]:
    """Look up which tile of rows, of which head and sequence, job `index` of a persistent attention kernel computes.

    Return (head, tile or -1 after the last job, the sequence's number of tiles, sequence, its first token, its length,
    its number of target tokens). The plan is a table of `slots` tiles. They cover `fixed_rows` rows of each sequence,
    or all rows if that is 0. A sequence's jobs go head by head, so that the programs that run together stream the same
    tiles through L2.
    """
    tile, sequence, start, length, targets = load_entry(plan_ptr, gl.minimum(index // heads, slots - 1))
    tiles = gl.maximum(gl.cdiv(gl.where(fixed_rows > 0, fixed_rows, length), JOB_ROWS), 1)
    within = tile * heads + index % heads
    tile = gl.where((tile < 0) | (index // heads >= slots), -1, within % tiles)
    return within // tiles, tile, tiles, sequence, start, length, targets


@gluon.jit
def claim_next_job(counter_ptr: Pointer) -> Scalar:
    """Claim a persistent kernel's next unclaimed piece of work from an atomic counter, and return its index.

    The count starts at the number of programs, since each program's first index is its own id.
    """
    return gl.num_programs(0) + gl.atomic_add(counter_ptr, 1, sem="relaxed")


@gluon.jit
def _publish_job_fields(pipeline: Pipeline, job_number: Scalar, fields: gl.tuple) -> Scalar:
    """Write `fields`, the integers that describe a job, to shared memory for the computing warpgroups to read.

    First wait for a free place in the ring buffer of jobs. Return the index of that place.
    """
    place = _wait_on_ring(pipeline[0][2], job_number, 1)
    field = gl.arange(0, _JOB_FIELDS, layout=_replicated_layout(gl.num_warps()))
    record = gl.zeros_like(field)
    for index in gl.static_range(len(fields)):
        record = gl.where(field == index, fields[index], record)
    pipeline[2].index(place).store(record)
    _barrier()
    return place


@gluon.jit
def produce_job(
    pipeline: Pipeline, job_number: Scalar, fields: gl.tuple, sources: gl.tuple, head: Scalar, first: Scalar
) -> None:
    """Hand a job, a tile of rows to compute, to the computing warpgroups, and start loading it into shared memory.

    `fields` are the integers that describe the job, of which the first is its number of loop steps. `sources` has (TMA
    descriptor, first token, sequence length) for each tensor to load, from row `first` of the sequence.
    """
    buffers, full, _ = pipeline[0]
    place = _publish_job_fields(pipeline, job_number, fields)
    mbarrier.expect(full.index(place), 2 * len(sources) * sources[0][0].block_type.nbytes)
    for index in gl.static_range(2 * len(sources)):
        buffer = buffers.index(place * 2 * len(sources) + index)
        _start_tma_copy(sources[index // 2], head, first + index % 2 * OWN_ROWS, buffer, full.index(place))


@gluon.jit
def produce_step(pipeline: Pipeline, step: Scalar, sources: gl.tuple, head: Scalar, first: Scalar) -> None:
    """Start loading the two tiles of one loop step (keys and values, say) into shared memory, as buffers become free.

    `sources` has (TMA descriptor, first token, sequence length) for both tensors, and `first` is the row to start at.
    `step` counts all of this program's steps, and does not restart with each tile of results.
    """
    buffers, full, free = pipeline[1]
    for index in gl.static_range(2):
        place = _wait_on_ring(free, 2 * step + index, 1)
        mbarrier.expect(full.index(place), sources[index][0].block_type.nbytes)
        _start_tma_copy(sources[index], head, first, buffers.index(place), full.index(place))


@gluon.jit
def produce_end(pipeline: Pipeline, job_number: Scalar) -> None:
    """Tell a persistent kernel's computing warpgroups that no work is left, by sending them a job with 0 loop steps."""
    mbarrier.arrive(pipeline[0][1].index(_publish_job_fields(pipeline, job_number, (0,))))


# ---------------------------------------------------------------- the consumer warpgroups


@gluon.jit
def await_job(pipeline: Pipeline, job_number: Scalar, FIELDS: gl.constexpr) -> gl.tuple:
    """Wait until the loading warp has delivered the next job, and return the FIELDS integers that describe it.

    The first is the job's number of loop steps, which is 0 when no work is left.
    """
    layout: gl.constexpr = _replicated_layout(gl.num_warps())
    record = pipeline[2].index(_wait_on_ring(pipeline[0][1], job_number, 0)).load(layout)
    fields: gl.tuple = ()
    for index in gl.static_range(FIELDS):
        fields += (gl.sum(gl.where(gl.arange(0, _JOB_FIELDS, layout=layout) == index, record, 0), axis=0),)
    return fields


@gluon.jit
def owned_tile(pipeline: Pipeline, job_number: Scalar, TENSOR: gl.constexpr, HALF: gl.constexpr) -> Shared:
    """Return this warpgroup's rows of an input that stays in shared memory for a whole job (queries, say), as a matrix.

    TENSOR numbers those inputs. Two warpgroups split the job's rows, and HALF, 0 or 1, says which this is.
    """
    buffers, full, _ = pipeline[0]
    tiles: gl.constexpr = buffers.shape[0] // full.shape[0]
    return _as_matrix(buffers.index(job_number % full.shape[0] * tiles + 2 * TENSOR + HALF))


@gluon.jit
def release_job(pipeline: Pipeline, job_number: Scalar) -> None:
    """Tell the loading warp that this warpgroup is done with a job's shared memory, which can then be reused."""
    _release_ring_place(pipeline[0], job_number)


@gluon.jit
def await_tile(pipeline: Pipeline, step: Scalar, TENSOR: gl.constexpr) -> Shared:
    """Wait until a loop step's tile has been loaded, and return it as a matrix in shared memory.

    Each step loads a tile of two tensors (keys and values, say), and TENSOR, 0 or 1, picks one.
    """
    return _as_matrix(pipeline[1][0].index(_wait_on_ring(pipeline[1][1], 2 * step + TENSOR, 0)))


@gluon.jit
def release_tile(pipeline: Pipeline, step: Scalar, TENSOR: gl.constexpr) -> None:
    """Tell the loading warp that this warpgroup is done with a loop step's tile, so that its buffer can be reused.

    Each step loads a tile of two tensors (keys and values, say), and TENSOR, 0 or 1, picks one.
    """
    _release_ring_place(pipeline[1], 2 * step + TENSOR)


@gluon.jit
def wait_for_all_mmas(pipeline: Pipeline, step: Scalar, values: gl.tuple) -> gl.tuple:
    """Wait for all of this warpgroup's asynchronous matrix products, and return `values`, which are then safe to use.

    The wait comes only after the arithmetic that computes `values`, so that the two overlap. To keep that order, it
    first waits again for the second tile loaded for loop step `step`, which must not have been released yet.
    """
    # Without a barrier's loop before it, ptxas moves the wait up, past the arithmetic that is meant to hide it.
    await_tile(pipeline, step, 1)
    return warpgroup_mma_wait(0, values)


@gluon.constexpr_function
def mma_layout(cols: int) -> Any:
    """Return the register layout of a warpgroup's matrix product with `cols` columns."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, cols, 16])


@gluon.constexpr_function
def store_layout() -> Any:
    """Return the layout that gives each thread 16 bytes of a row, for wide stores."""
    return gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])


@gluon.jit
def owned_row_indices(COLS: gl.constexpr) -> Tile:
    """Return the indices of a warpgroup's 64 rows, in the register layout of a matrix product with COLS columns."""
    return gl.arange(0, OWN_ROWS, layout=gl.SliceLayout(1, mma_layout(COLS)))


@gluon.jit
def streamed_column_indices(COLS: gl.constexpr) -> Tile:
    """Return the column indices 0 to COLS − 1, in the register layout of a warpgroup's matrix product."""
    return gl.arange(0, COLS, layout=gl.SliceLayout(0, mma_layout(COLS)))


@gluon.jit
def zero_accumulator(COLS: gl.constexpr) -> Tile:
    """Return float32 zeros of shape [OWN_ROWS, COLS], laid out to accumulate a matrix product."""
    return gl.zeros([OWN_ROWS, COLS], gl.float32, mma_layout(COLS))


@gluon.jit
def start_score_mma(owned: Shared, streamed: Shared) -> Any:
    """Start the asynchronous matrix product owned·streamedᵀ, and return the handle to wait for."""
    return warpgroup_mma(
        owned, streamed.permute((1, 0)), zero_accumulator(streamed.shape[0]), use_acc=False, is_async=True
    )


@gluon.jit
def as_mma_operand(weights: Tile, dtype: gl.constexpr) -> Tile:
    """Cast weights to `dtype`, laid out as the left operand of a matrix product. They stay in their registers."""
    return gl.convert_layout(weights.to(dtype), gl.DotOperandLayout(0, mma_layout(HEAD_SIZE), 2), assert_trivial=True)


@gluon.jit
def store_owned_rows(
    base: Pointer, heads: Scalar, head: Scalar, start: Scalar, first: Scalar, end: Scalar, values: Tile
) -> None:
    """Store a warpgroup's tile of results, `values`, into one head's rows of a sequence in the output tensor.

    `base` points to a contiguous [tokens, heads, HEAD_SIZE], in which the sequence begins at token `start`. The tile
    begins at row `first` of the sequence, and rows from `end` on are left out.
    """
    row = gl.arange(0, OWN_ROWS, layout=gl.SliceLayout(1, store_layout()))[:, None]
    col = gl.arange(0, HEAD_SIZE, layout=gl.SliceLayout(0, store_layout()))[None, :]
    values = gl.convert_layout(values.to(base.dtype.element_ty), store_layout())
    base += ((start + first).to(gl.int64) * heads + head) * HEAD_SIZE
    gl.store(base + (row * heads * HEAD_SIZE + col), values, mask=row < end - first)
