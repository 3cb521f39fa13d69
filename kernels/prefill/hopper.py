"""Prefill on Hopper, for heads of 128 and a positive scale without ALiBi.

A job's first step is the tile on the diagonal, which holds its own keys and values.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from .._launch import LOG2_E, Pointer, Scalar
from .._packed import hopper
from .._packed.hopper import HEAD_SIZE, JOB_ROWS, OWN_ROWS, REGISTERS, WARPS, Descriptor, Pipeline
from .._packed.plan import counter_pointer
from .steps import Paging, describe_dense_cache, find_cache_slots, online_softmax_step, store_in_cache


@gluon.jit
def _produce_tiles(
    pipeline: Pipeline,
    q: Descriptor,
    k: Descriptor,
    v: Descriptor,
    plan_ptr: Pointer,
    slots: Scalar,
    heads: Scalar,
    group_size: Scalar,
) -> None:
    """Run the warp that loads causal attention's inputs into shared memory for the computing warpgroups.

    For each tile of queries that it claims from the table at `plan_ptr`, it loads the queries, and then the tiles of
    keys and values from the diagonal back. `group_size` query heads share a key head.
    """
    job_number, step = 0, 0
    head, tile, tiles, sequence, start, length, _ = hopper.load_job(plan_ptr, gl.program_id(0), slots, heads, 0)
    while tile >= 0:
        steps = tiles - tile  # the last tile has the most keys, so it goes first
        fields = steps, head, sequence, start, length
        hopper.produce_job(pipeline, job_number, fields, ((q, start, length),), head, (steps - 1) * JOB_ROWS)
        for done in range(steps):
            first_key = (steps - 1 - done) * JOB_ROWS
            hopper.produce_step(
                pipeline, step + done, ((k, start, length), (v, start, length)), head // group_size, first_key
            )
        job_number, step = job_number + 1, step + steps
        index = hopper.claim_next_job(counter_pointer(plan_ptr, slots, 0))
        head, tile, tiles, sequence, start, length, _ = hopper.load_job(plan_ptr, index, slots, heads, 0)
    hopper.produce_end(pipeline, job_number)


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
    """Copy the keys and values of this warpgroup's own tokens from shared memory into the paged caches."""
    k_cache_ptr, v_cache_ptr, k_block_stride, v_block_stride = caches
    kv_head, sequence, first, length = job
    layout: gl.constexpr = hopper.store_layout()
    places = find_cache_slots(
        paging, sequence, first + gl.arange(0, OWN_ROWS, gl.SliceLayout(1, layout))[:, None], length
    )
    col = gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, layout))[None, :]
    new_k = hopper.await_tile(pipeline, step, 0).slice(HALF * OWN_ROWS, OWN_ROWS).load(layout)
    k_cache = describe_dense_cache(k_cache_ptr, k_block_stride, paging[3], K_CHUNK, HEAD_SIZE)
    store_in_cache(k_cache, places, kv_head, col, new_k, K_CHUNK, HEAD_SIZE)
    new_v = hopper.await_tile(pipeline, step, 1).slice(HALF * OWN_ROWS, OWN_ROWS).load(layout)
    store_in_cache(
        describe_dense_cache(v_cache_ptr, v_block_stride, paging[3], HEAD_SIZE, HEAD_SIZE),
        places,
        kv_head,
        col,
        new_v,
        HEAD_SIZE,
        HEAD_SIZE,
    )


@gluon.jit
def _consume_tiles(pipeline: Pipeline, arguments: gl.tuple, K_CHUNK: gl.constexpr, HALF: gl.constexpr) -> None:
    """Compute and store causal attention in one warpgroup, from tiles that another warp loads, until none is left.

    Two warpgroups split each tile of queries, and HALF says which this is. Of the query heads that share a key head,
    the first also copies the keys and values into the paged caches.
    """
    out_ptr, caches, paging, heads, group_size, to_exponent = arguments
    job_number, step = 0, 0
    steps, head, sequence, start, length = hopper.await_job(pipeline, job_number, 5)
    while steps > 0:
        first = (steps - 1) * JOB_ROWS + HALF * OWN_ROWS
        if head % group_size == 0:
            _fill_caches(pipeline, step, caches, paging, (head // group_size, sequence, first, length), K_CHUNK, HALF)

        q, k = hopper.owned_tile(pipeline, job_number, 0, HALF), hopper.await_tile(pipeline, step, 0)
        score_mma = hopper.start_score_mma(q, k)
        scores = warpgroup_mma_wait(0, [score_mma])
        hopper.release_tile(pipeline, step, 0)
        query = HALF * OWN_ROWS + hopper.owned_row_indices(JOB_ROWS)
        scores = gl.where(hopper.streamed_column_indices(JOB_ROWS)[None, :] <= query[:, None], scores, -float("inf"))
        total = gl.zeros_like(query, dtype=gl.float32)
        weights, _, row_max, total = online_softmax_step(scores, total - float("inf"), total, to_exponent)
        operand, out = hopper.as_mma_operand(weights, q.dtype), hopper.zero_accumulator(HEAD_SIZE)

        # One step's softmax runs while the tensor cores add the last step's values.
        for later in range(step + 1, step + steps):
            k, v = hopper.await_tile(pipeline, later, 0), hopper.await_tile(pipeline, later - 1, 1)
            score_mma = hopper.start_score_mma(q, k)
            value_mma = warpgroup_mma(operand, v, out, is_async=True)
            scores = warpgroup_mma_wait(1, [score_mma])
            hopper.release_tile(pipeline, later, 0)
            weights, decay, row_max, total = online_softmax_step(scores, row_max, total, to_exponent)
            out, operand, weights = hopper.wait_for_all_mmas(pipeline, later - 1, (value_mma, operand, weights))
            hopper.release_tile(pipeline, later - 1, 1)
            operand, out = hopper.as_mma_operand(weights, q.dtype), out * decay[:, None]

        job_number, step = job_number + 1, step + steps
        hopper.release_job(pipeline, job_number - 1)
        out = warpgroup_mma(operand, hopper.await_tile(pipeline, step - 1, 1), out)
        hopper.release_tile(pipeline, step - 1, 1)
        hopper.store_owned_rows(out_ptr, heads, head, start, first, length, out * (1.0 / total)[:, None])
        steps, head, sequence, start, length = hopper.await_job(pipeline, job_number, 5)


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
    """Compute causal attention and fill the paged caches, as a persistent kernel with a producer and two consumers."""
    pipeline = hopper.allocate_pipeline((q,), k, BUFFERS, JOBS)
    caches, paging = (
        (k_cache_ptr, v_cache_ptr, k_block_stride, v_block_stride),
        (tables_ptr, table_width, blocks, block_size),
    )
    arguments = out_ptr, caches, paging, heads, group_size, sm_scale * LOG2_E
    gl.warp_specialize(
        [
            (_consume_tiles, (pipeline, arguments, K_CHUNK, 0)),
            (_consume_tiles, (pipeline, arguments, K_CHUNK, 1)),
            (_produce_tiles, (pipeline, q, k, v, plan_ptr, slots, heads, group_size)),
        ],
        WARPS,
        REGISTERS,
    )
