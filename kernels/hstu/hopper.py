"""HSTU's three passes on Hopper, for heads of 128. They differ in what their consumer warpgroups do with the tiles."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from .._launch import Pointer, Scalar, Tile
from .._packed import hopper
from .._packed.hopper import HEAD_SIZE, JOB_ROWS, OWN_ROWS, REGISTERS, WARPS, Descriptor, Pipeline
from .._packed.plan import counter_pointer
from .mask import (
    Walk,
    attending_query_ranges,
    key_query_mask,
    make_mask_rule,
    query_key_mask,
    tile_at_step,
    visible_key_ranges,
    walk_over_keys,
    walk_over_queries,
)
from .silu import MASKED_EXPONENT, TO_EXPONENT, TO_SILU, TO_SLOPE, silu_and_slope

# The passes. Each takes its jobs from the plan's counter of the same number.
FORWARD = gl.constexpr(0)
BACKWARD_Q = gl.constexpr(1)
BACKWARD_KV = gl.constexpr(2)


@gluon.jit
def _produce_tiles(
    pipeline: Pipeline,
    owned: gl.tuple,
    streamed: gl.tuple,
    plan_ptr: Pointer,
    slots: Scalar,
    heads: Scalar,
    delta: Scalar,
    mask: gl.tuple,
    PASS: gl.constexpr,
) -> None:
    """Run the warp that loads HSTU attention's inputs into shared memory for the computing warpgroups.

    For each tile of rows that it claims from the table at `plan_ptr`, it loads those rows of the `owned` tensors
    (queries, say), and then each tile of the `streamed` ones (keys and values) that the mask does not hide entirely.
    PASS picks the forward pass or one of the two backward passes.
    """
    STREAMED: gl.constexpr = streamed[0].block_shape[3]
    within = gl.arange(0, JOB_ROWS, layout=gl.BlockedLayout([1], [32], [1], [0]))
    job_number, step = 0, 0
    head, tile, tiles, sequence, start, length, targets = hopper.load_job(
        plan_ptr, gl.program_id(0), slots, heads, delta
    )
    while tile >= 0:
        rule = make_mask_rule(length, targets, *mask)
        own_start, rows = gl.where(delta > 0, sequence * delta, start), gl.where(delta > 0, delta, length)
        # The tile with the most steps goes first.
        if PASS == BACKWARD_KV:
            first = tile * JOB_ROWS
            steps, walk = walk_over_queries(attending_query_ranges(first + within, rule), first, length, STREAMED)
        else:
            first = (tiles - 1 - tile) * JOB_ROWS
            first_query = first + length - rows
            steps, walk = walk_over_keys(visible_key_ranges(first_query + within, rule), first_query, STREAMED)
        steps = gl.maximum(steps, 1)  # rows before a short sequence's start have none
        sources: gl.tuple = ()
        for index in gl.static_range(len(owned)):
            sources += ((owned[index], own_start, rows),)
        fields = steps, head, own_start, first, rows, length, targets
        hopper.produce_job(pipeline, job_number, fields + walk, sources, head, first)
        others = (streamed[0], start, length), (streamed[1], start, length)
        for done in range(steps):
            hopper.produce_step(pipeline, step + done, others, head, tile_at_step(done, walk, STREAMED)[0])
        job_number, step = job_number + 1, step + steps
        job = hopper.claim_next_job(counter_pointer(plan_ptr, slots, PASS))
        head, tile, tiles, sequence, start, length, targets = hopper.load_job(plan_ptr, job, slots, heads, delta)
    hopper.produce_end(pipeline, job_number)


@gluon.jit
def _await_job(pipeline: Pipeline, job_number: Scalar, HALF: gl.constexpr) -> tuple[Scalar, gl.tuple, gl.tuple, Walk]:
    """Wait until the next tile of rows to compute has been loaded, and return what this warpgroup needs to know of it.

    That is the number of loop steps, the warpgroup's HALF of the rows as (head, start, first, end) for
    `store_owned_rows`, the sequence's (length, number of targets), and the tuple that says which tile each step visits.
    """
    fields = hopper.await_job(pipeline, job_number, 13)
    return fields[0], (fields[1], fields[2], fields[3] + HALF * OWN_ROWS, fields[4]), fields[5:7], fields[7:]


@gluon.jit
def _masked_silu_and_slope(
    scores: Tile, alpha: Scalar, ranges: gl.tuple, done: Scalar, walk: Walk, PLAIN: gl.constexpr, PASS: gl.constexpr
) -> tuple[Tile, Tile]:
    """Return silu(alpha·scores) and its derivative for a tile of attention scores, both 0 where they are masked.

    `ranges` says which tokens each row is paired with. The tile is number `done` of those that `walk` lists. The
    results lack the same constant factors as those of `silu_and_slope`.
    """
    first, unmasked = tile_at_step(done, walk, scores.shape[1])
    exponents = scores * (alpha * TO_EXPONENT)
    if not unmasked:
        others = first + hopper.streamed_column_indices(scores.shape[1])
        visible = (
            key_query_mask(ranges, others, PLAIN) if PASS == BACKWARD_KV else query_key_mask(ranges, others, PLAIN)
        )
        exponents = gl.where(visible, exponents, MASKED_EXPONENT)
    return silu_and_slope(exponents, HAS_PTX=True)


@gluon.jit
def _consume_forward(pipeline: Pipeline, arguments: gl.tuple, PLAIN: gl.constexpr, HALF: gl.constexpr) -> None:
    """Compute and store HSTU attention's output in one warpgroup, from tiles that another warp loads.

    Two warpgroups split each tile of queries, and HALF says which this is. PLAIN means a causal mask without window or
    context.
    """
    results, heads, alpha, scale, mask = arguments
    job_number, step = 0, 0
    steps, place, sequence, walk = _await_job(pipeline, job_number, HALF)
    while steps > 0:
        q, k = hopper.owned_tile(pipeline, job_number, 0, HALF), hopper.await_tile(pipeline, step, 0)
        score_mma = hopper.start_score_mma(q, k)
        _, _, first_row, rows = place
        first_query = first_row + sequence[0] - rows
        key_ranges = visible_key_ranges(
            first_query + hopper.owned_row_indices(k.shape[0]), make_mask_rule(*sequence, *mask)
        )
        scores = warpgroup_mma_wait(0, [score_mma])
        hopper.release_tile(pipeline, step, 0)
        weights = _masked_silu_and_slope(scores, alpha, key_ranges, 0, walk, PLAIN, FORWARD)[0]
        operand, out = hopper.as_mma_operand(weights, q.dtype), hopper.zero_accumulator(HEAD_SIZE)

        # One step's SiLUs run while the tensor cores add the last step's values.
        for later in range(step + 1, step + steps):
            k, v = hopper.await_tile(pipeline, later, 0), hopper.await_tile(pipeline, later - 1, 1)
            score_mma = hopper.start_score_mma(q, k)
            value_mma = warpgroup_mma(operand, v, out, is_async=True)
            scores = warpgroup_mma_wait(1, [score_mma])
            hopper.release_tile(pipeline, later, 0)
            weights = _masked_silu_and_slope(scores, alpha, key_ranges, later - step, walk, PLAIN, FORWARD)[0]
            out, operand, weights = hopper.wait_for_all_mmas(pipeline, later - 1, (value_mma, operand, weights))
            hopper.release_tile(pipeline, later - 1, 1)
            operand = hopper.as_mma_operand(weights, q.dtype)

        job_number, step = job_number + 1, step + steps
        hopper.release_job(pipeline, job_number - 1)
        out = warpgroup_mma(operand, hopper.await_tile(pipeline, step - 1, 1), out)
        hopper.release_tile(pipeline, step - 1, 1)
        # A sequence shorter than delta lacks its first queries.
        out = gl.where((first_query + hopper.owned_row_indices(HEAD_SIZE) >= 0)[:, None], out * (scale * TO_SILU), 0.0)
        hopper.store_owned_rows(results[0], heads, *place, out)
        steps, place, sequence, walk = _await_job(pipeline, job_number, HALF)


@gluon.jit
def _consume_backward(pipeline: Pipeline, arguments: gl.tuple, PLAIN: gl.constexpr, HALF: gl.constexpr) -> None:
    """Compute and store HSTU attention's gradients in one warpgroup, from tiles that another warp loads.

    With one result pointer in `arguments` it computes dq: it keeps rows of q and dout, and loops over k and v. With two
    it computes dk and dv, the other way round. Two warpgroups split each tile of rows, and HALF says which this is.
    """
    results, heads, alpha, scale, mask = arguments
    PASS: gl.constexpr = BACKWARD_KV if len(results) == 2 else BACKWARD_Q
    STREAMED: gl.constexpr = pipeline[1][0].shape[4]
    job_number, step = 0, 0
    steps, place, sequence, walk = _await_job(pipeline, job_number, HALF)
    while steps > 0:
        own, rule = place[2] + hopper.owned_row_indices(STREAMED), make_mask_rule(*sequence, *mask)
        ranges = attending_query_ranges(own, rule) if PASS == BACKWARD_KV else visible_key_ranges(own, rule)
        own_for_scores = hopper.owned_tile(pipeline, job_number, 0, HALF)
        own_for_weights = hopper.owned_tile(pipeline, job_number, 1, HALF)
        gradient, dv = hopper.zero_accumulator(HEAD_SIZE), hopper.zero_accumulator(HEAD_SIZE)
        for now in range(step, step + steps):
            for_scores, for_weights = hopper.await_tile(pipeline, now, 0), hopper.await_tile(pipeline, now, 1)
            score_mma = hopper.start_score_mma(own_for_scores, for_scores)
            dweights_mma = hopper.start_score_mma(own_for_weights, for_weights)
            scores = warpgroup_mma_wait(1, [score_mma])
            silu, slope = _masked_silu_and_slope(scores, alpha, ranges, now - step, walk, PLAIN, PASS)
            if PASS == BACKWARD_KV:
                weights = hopper.as_mma_operand(silu, for_scores.dtype)
                value_mma = warpgroup_mma(weights, for_weights, dv, is_async=True)
                dweights, slope = warpgroup_mma_wait(1, [dweights_mma, slope])
            else:
                dweights, slope = hopper.wait_for_all_mmas(pipeline, now, (dweights_mma, slope))
            dscores = hopper.as_mma_operand(dweights * slope, for_scores.dtype)
            gradient_mma = warpgroup_mma(dscores, for_scores, gradient, is_async=True)
            if PASS == BACKWARD_KV:
                dv, weights = warpgroup_mma_wait(1, [value_mma, weights])
            hopper.release_tile(pipeline, now, 1)
            gradient, dscores = warpgroup_mma_wait(0, [gradient_mma, dscores])
            hopper.release_tile(pipeline, now, 0)

        hopper.release_job(pipeline, job_number)
        hopper.store_owned_rows(results[0], heads, *place, gradient * (alpha * scale * TO_SLOPE))
        if PASS == BACKWARD_KV:
            hopper.store_owned_rows(results[1], heads, *place, dv * (scale * TO_SILU))
        job_number, step = job_number + 1, step + steps
        steps, place, sequence, walk = _await_job(pipeline, job_number, HALF)


_UNSPECIALIZED = ["slots", "heads", "delta", "causal", "window", "context", "min_full"]


@gluon.jit(do_not_specialize=_UNSPECIALIZED)
def hstu_forward_on_hopper(
    plan_ptr: Pointer,
    q: Descriptor,
    k: Descriptor,
    v: Descriptor,
    out_ptr: Pointer,
    slots: Scalar,
    heads: Scalar,
    delta: Scalar,
    alpha: Scalar,
    scale: Scalar,
    causal: Scalar,
    window: Scalar,
    context: Scalar,
    min_full: Scalar,
    PLAIN: gl.constexpr,
    BUFFERS: gl.constexpr,
    JOBS: gl.constexpr,
) -> None:
    """Compute HSTU's forward pass, as a persistent kernel with one producer warp and two consumer warpgroups."""
    pipeline, mask = hopper.allocate_pipeline((q,), k, BUFFERS, JOBS), (causal, window, context, min_full)
    arguments = (out_ptr,), heads, alpha, scale, mask
    gl.warp_specialize(
        [
            (_consume_forward, (pipeline, arguments, PLAIN, 0)),
            (_consume_forward, (pipeline, arguments, PLAIN, 1)),
            (_produce_tiles, (pipeline, (q,), (k, v), plan_ptr, slots, heads, delta, mask, FORWARD)),
        ],
        WARPS,
        REGISTERS,
    )


def _name_backward_kernel(specialization: Any) -> str:
    """Return the name under which a specialisation of the backward kernel is compiled, by the gradients it computes."""
    # A pointer is a constant only if it is None.
    return "hstu_backward_q_on_hopper" if "dv_ptr" in specialization.constants else "hstu_backward_kv_on_hopper"


@gluon.jit(do_not_specialize=_UNSPECIALIZED, repr=_name_backward_kernel)
def hstu_backward_on_hopper(
    plan_ptr: Pointer,
    q: Descriptor,
    k: Descriptor,
    v: Descriptor,
    dout: Descriptor,
    gradient_ptr: Pointer,
    dv_ptr: Pointer,
    slots: Scalar,
    heads: Scalar,
    alpha: Scalar,
    scale: Scalar,
    causal: Scalar,
    window: Scalar,
    context: Scalar,
    min_full: Scalar,
    PLAIN: gl.constexpr,
    BUFFERS: gl.constexpr,
    JOBS: gl.constexpr,
) -> None:
    """Compute dk and dv, or dq if `dv_ptr` is None, as a persistent kernel. dk or dq goes to `gradient_ptr`."""
    results: gl.tuple = (gradient_ptr,)
    if dv_ptr is None:
        owned, streamed = (q, dout), (k, v)
    else:
        owned, streamed, results = (k, v), (q, dout), (gradient_ptr, dv_ptr)
    pipeline, mask = hopper.allocate_pipeline(owned, streamed[0], BUFFERS, JOBS), (causal, window, context, min_full)
    arguments = results, heads, alpha, scale, mask
    gl.warp_specialize(
        [
            (_consume_backward, (pipeline, arguments, PLAIN, 0)),
            (_consume_backward, (pipeline, arguments, PLAIN, 1)),
            (
                _produce_tiles,
                (
                    pipeline,
                    owned,
                    streamed,
                    plan_ptr,
                    slots,
                    heads,
                    0,
                    mask,
                    BACKWARD_Q if dv_ptr is None else BACKWARD_KV,
                ),
            ),
        ],
        WARPS,
        REGISTERS,
    )
