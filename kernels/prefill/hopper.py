"""Prefill on Hopper, for heads of 128 and a positive scale without ALiBi. A job's own keys come first."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from .._launch import LOG2_E, Pointer, Scalar
from .._packed import hopper
from .._packed.hopper import JOB_ROWS, OWN_ROWS, REGISTERS, SIZE, WARPS, Descriptor, Pipeline
from .._packed.plan import counter_at
from .steps import Paging, cache_places, dense_cache, store_in_cache, weigh


@gluon.jit
def _feed(
    pipeline: Pipeline,
    q: Descriptor,
    k: Descriptor,
    v: Descriptor,
    plan_ptr: Pointer,
    slots: Scalar,
    heads: Scalar,
    group_size: Scalar,
) -> None:
    number, step = 0, 0
    head, tile, tiles, sequence, start, length, _ = hopper.job_at(plan_ptr, gl.program_id(0), slots, heads, 0)
    while tile >= 0:
        steps = tiles - tile  # the last tile has the most keys, so it goes first
        fields = steps, head, sequence, start, length
        hopper.feed_job(pipeline, number, fields, ((q, start, length),), head, (steps - 1) * JOB_ROWS)
        for done in range(steps):
            first_key = (steps - 1 - done) * JOB_ROWS
            hopper.feed_step(
                pipeline, step + done, ((k, start, length), (v, start, length)), head // group_size, first_key
            )
        number, step = number + 1, step + steps
        index = hopper.next_index(counter_at(plan_ptr, slots, 0))
        head, tile, tiles, sequence, start, length, _ = hopper.job_at(plan_ptr, index, slots, heads, 0)
    hopper.feed_end(pipeline, number)


@gluon.jit
def _fill_caches(
    pipeline: Pipeline,
    step: Scalar,
    caches: gl.tuple,
    paging: Paging,
    job: gl.tuple,
    K_CHUNK: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    """Copy this warpgroup's own keys and values from shared memory."""
    k_cache_ptr, v_cache_ptr, k_block_stride, v_block_stride = caches
    kv_head, sequence, first, length = job
    layout: gl.constexpr = hopper.row_layout()
    places = cache_places(paging, sequence, first + gl.arange(0, OWN_ROWS, gl.SliceLayout(1, layout))[:, None], length)
    col = gl.arange(0, SIZE, gl.SliceLayout(0, layout))[None, :]
    new_k = hopper.await_tile(pipeline, step, 0).slice(HALF * OWN_ROWS, OWN_ROWS).load(layout)
    k_cache = dense_cache(k_cache_ptr, k_block_stride, paging[3], K_CHUNK, SIZE)
    store_in_cache(k_cache, places, kv_head, col, new_k, K_CHUNK, SIZE)
    new_v = hopper.await_tile(pipeline, step, 1).slice(HALF * OWN_ROWS, OWN_ROWS).load(layout)
    store_in_cache(
        dense_cache(v_cache_ptr, v_block_stride, paging[3], SIZE, SIZE), places, kv_head, col, new_v, SIZE, SIZE
    )


@gluon.jit
def _attend(pipeline: Pipeline, arguments: gl.tuple, K_CHUNK: gl.constexpr, HALF: gl.constexpr) -> None:
    out_ptr, caches, paging, heads, group_size, to_exponent = arguments
    number, step = 0, 0
    steps, head, sequence, start, length = hopper.await_job(pipeline, number, 5)
    while steps > 0:
        first = (steps - 1) * JOB_ROWS + HALF * OWN_ROWS
        if head % group_size == 0:
            _fill_caches(pipeline, step, caches, paging, (head // group_size, sequence, first, length), K_CHUNK, HALF)

        q, k = hopper.owned_tile(pipeline, number, 0, HALF), hopper.await_tile(pipeline, step, 0)
        scoring = hopper.start_scores(q, k)
        scores = warpgroup_mma_wait(0, [scoring])
        hopper.release_tile(pipeline, step, 0)
        query = HALF * OWN_ROWS + hopper.own_indices(JOB_ROWS)
        scores = gl.where(hopper.streamed_indices(JOB_ROWS)[None, :] <= query[:, None], scores, -float("inf"))
        total = gl.zeros_like(query, dtype=gl.float32)
        weights, _, peak, total = weigh(scores, total - float("inf"), total, to_exponent)
        factor, out = hopper.as_factor(weights, q.dtype), hopper.zeros(SIZE)

        # One step's softmax runs while the tensor cores add the last step's values.
        for later in range(step + 1, step + steps):
            k, v = hopper.await_tile(pipeline, later, 0), hopper.await_tile(pipeline, later - 1, 1)
            scoring = hopper.start_scores(q, k)
            adding = warpgroup_mma(factor, v, out, is_async=True)
            scores = warpgroup_mma_wait(1, [scoring])
            hopper.release_tile(pipeline, later, 0)
            weights, decay, peak, total = weigh(scores, peak, total, to_exponent)
            out, factor, weights = hopper.finish_products(pipeline, later - 1, (adding, factor, weights))
            hopper.release_tile(pipeline, later - 1, 1)
            factor, out = hopper.as_factor(weights, q.dtype), out * decay[:, None]

        number, step = number + 1, step + steps
        hopper.release_job(pipeline, number - 1)
        out = warpgroup_mma(factor, hopper.await_tile(pipeline, step - 1, 1), out)
        hopper.release_tile(pipeline, step - 1, 1)
        hopper.store_owned(out_ptr, heads, head, start, first, length, out * (1.0 / total)[:, None])
        steps, head, sequence, start, length = hopper.await_job(pipeline, number, 5)


@gluon.jit(do_not_specialize=["tables_ptr", "slots", "heads", "group_size", "table_width", "blocks", "block_size"])
def prefill_on_hopper(
    plan_ptr: Pointer,
    q: Descriptor,
    k: Descriptor,
    v: Descriptor,
    out_ptr: Pointer,
    k_cache_ptr: Pointer,
    v_cache_ptr: Pointer,
    tables_ptr: Pointer,
    slots: Scalar,
    k_block_stride: Scalar,
    v_block_stride: Scalar,
    heads: Scalar,
    group_size: Scalar,
    table_width: Scalar,
    blocks: Scalar,
    block_size: Scalar,
    sm_scale: Scalar,
    K_CHUNK: gl.constexpr,
    BUFFERS: gl.constexpr,
    JOBS: gl.constexpr,
) -> None:
    pipeline = hopper.open_pipeline((q,), k, BUFFERS, JOBS)
    caches, paging = (
        (k_cache_ptr, v_cache_ptr, k_block_stride, v_block_stride),
        (tables_ptr, table_width, blocks, block_size),
    )
    arguments = out_ptr, caches, paging, heads, group_size, sm_scale * LOG2_E
    gl.warp_specialize(
        [
            (_attend, (pipeline, arguments, K_CHUNK, 0)),
            (_attend, (pipeline, arguments, K_CHUNK, 1)),
            (_feed, (pipeline, q, k, v, plan_ptr, slots, heads, group_size)),
        ],
        WARPS,
        REGISTERS,
    )
