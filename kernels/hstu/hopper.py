"""HSTU's three passes on Hopper, for heads of 128. They differ in what their warpgroups do with the tiles."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from .._launch import Pointer, Scalar, Tile
from .._packed import hopper
from .._packed.hopper import JOB_ROWS, OWN_ROWS, REGISTERS, SIZE, WARPS, Descriptor, Pipeline
from .._packed.plan import counter_at
from .mask import (
    Walk,
    is_seen_by,
    keys_of_queries,
    queries_of_keys,
    sees,
    sequence_rule,
    tile_at,
    walk_over_keys,
    walk_over_queries,
)
from .silu import HIDDEN, TO_EXPONENT, TO_SILU, TO_SLOPE, silu_and_slope

# Each pass also has the plan's counter of this number.
FORWARD, TO_Q, TO_KV = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


@gluon.jit
def _feed(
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
    STREAMED: gl.constexpr = streamed[0].block_shape[3]
    within = gl.arange(0, JOB_ROWS, layout=gl.BlockedLayout([1], [32], [1], [0]))
    number, step = 0, 0
    head, tile, tiles, sequence, start, length, targets = hopper.job_at(plan_ptr, gl.program_id(0), slots, heads, delta)
    while tile >= 0:
        rule = sequence_rule(length, targets, *mask)
        own_start, rows = gl.where(delta > 0, sequence * delta, start), gl.where(delta > 0, delta, length)
        # The tile with the most steps goes first.
        if PASS == TO_KV:
            first = tile * JOB_ROWS
            steps, walk = walk_over_queries(queries_of_keys(first + within, rule), first, length, STREAMED)
        else:
            first = (tiles - 1 - tile) * JOB_ROWS
            first_query = first + length - rows
            steps, walk = walk_over_keys(keys_of_queries(first_query + within, rule), first_query, STREAMED)
        steps = gl.maximum(steps, 1)  # rows before a short sequence's start have none
        sources: gl.tuple = ()
        for index in gl.static_range(len(owned)):
            sources += ((owned[index], own_start, rows),)
        fields = steps, head, own_start, first, rows, length, targets
        hopper.feed_job(pipeline, number, fields + walk, sources, head, first)
        others = (streamed[0], start, length), (streamed[1], start, length)
        for done in range(steps):
            hopper.feed_step(pipeline, step + done, others, head, tile_at(done, walk, STREAMED)[0])
        number, step = number + 1, step + steps
        job = hopper.next_index(counter_at(plan_ptr, slots, PASS))
        head, tile, tiles, sequence, start, length, targets = hopper.job_at(plan_ptr, job, slots, heads, delta)
    hopper.feed_end(pipeline, number)


@gluon.jit
def _await_job(pipeline: Pipeline, number: Scalar, HALF: gl.constexpr) -> tuple[Scalar, gl.tuple, gl.tuple, Walk]:
    """Give the steps, this warpgroup's place as `store_owned` takes it, the length and targets, and the walk."""
    fields = hopper.await_job(pipeline, number, 13)
    return fields[0], (fields[1], fields[2], fields[3] + HALF * OWN_ROWS, fields[4]), fields[5:7], fields[7:]


@gluon.jit
def _activate(
    scores: Tile, alpha: Scalar, ranges: gl.tuple, done: Scalar, walk: Walk, PLAIN: gl.constexpr, PASS: gl.constexpr
) -> tuple[Tile, Tile]:
    """Give the masked SiLUs and slopes of a step's scores."""
    first, unmasked = tile_at(done, walk, scores.shape[1])
    exponents = scores * (alpha * TO_EXPONENT)
    if not unmasked:
        others = first + hopper.streamed_indices(scores.shape[1])
        visible = is_seen_by(ranges, others, PLAIN) if PASS == TO_KV else sees(ranges, others, PLAIN)
        exponents = gl.where(visible, exponents, HIDDEN)
    return silu_and_slope(exponents, HAS_PTX=True)


@gluon.jit
def _forward(pipeline: Pipeline, arguments: gl.tuple, PLAIN: gl.constexpr, HALF: gl.constexpr) -> None:
    results, heads, alpha, scale, mask = arguments
    number, step = 0, 0
    steps, place, sequence, walk = _await_job(pipeline, number, HALF)
    while steps > 0:
        q, k = hopper.owned_tile(pipeline, number, 0, HALF), hopper.await_tile(pipeline, step, 0)
        scoring = hopper.start_scores(q, k)
        _, _, first_row, rows = place
        first_query = first_row + sequence[0] - rows
        seen = keys_of_queries(first_query + hopper.own_indices(k.shape[0]), sequence_rule(*sequence, *mask))
        scores = warpgroup_mma_wait(0, [scoring])
        hopper.release_tile(pipeline, step, 0)
        weights = _activate(scores, alpha, seen, 0, walk, PLAIN, FORWARD)[0]
        factor, out = hopper.as_factor(weights, q.dtype), hopper.zeros(SIZE)

        # One step's SiLUs run while the tensor cores add the last step's values.
        for later in range(step + 1, step + steps):
            k, v = hopper.await_tile(pipeline, later, 0), hopper.await_tile(pipeline, later - 1, 1)
            scoring = hopper.start_scores(q, k)
            adding = warpgroup_mma(factor, v, out, is_async=True)
            scores = warpgroup_mma_wait(1, [scoring])
            hopper.release_tile(pipeline, later, 0)
            weights = _activate(scores, alpha, seen, later - step, walk, PLAIN, FORWARD)[0]
            out, factor, weights = hopper.finish_products(pipeline, later - 1, (adding, factor, weights))
            hopper.release_tile(pipeline, later - 1, 1)
            factor = hopper.as_factor(weights, q.dtype)

        number, step = number + 1, step + steps
        hopper.release_job(pipeline, number - 1)
        out = warpgroup_mma(factor, hopper.await_tile(pipeline, step - 1, 1), out)
        hopper.release_tile(pipeline, step - 1, 1)
        # A sequence shorter than delta lacks its first queries.
        out = gl.where((first_query + hopper.own_indices(SIZE) >= 0)[:, None], out * (scale * TO_SILU), 0.0)
        hopper.store_owned(results[0], heads, *place, out)
        steps, place, sequence, walk = _await_job(pipeline, number, HALF)


@gluon.jit
def _backward(pipeline: Pipeline, arguments: gl.tuple, PLAIN: gl.constexpr, HALF: gl.constexpr) -> None:
    """Own q and dout, and stream k and v, for dq. With two results, it is the other way round, for dk and dv."""
    results, heads, alpha, scale, mask = arguments
    PASS: gl.constexpr = TO_KV if len(results) == 2 else TO_Q
    STREAMED: gl.constexpr = pipeline[1][0].shape[4]
    number, step = 0, 0
    steps, place, sequence, walk = _await_job(pipeline, number, HALF)
    while steps > 0:
        own, rule = place[2] + hopper.own_indices(STREAMED), sequence_rule(*sequence, *mask)
        ranges = queries_of_keys(own, rule) if PASS == TO_KV else keys_of_queries(own, rule)
        own_for_scores = hopper.owned_tile(pipeline, number, 0, HALF)
        own_for_weights = hopper.owned_tile(pipeline, number, 1, HALF)
        gradient, dv = hopper.zeros(SIZE), hopper.zeros(SIZE)
        for now in range(step, step + steps):
            for_scores, for_weights = hopper.await_tile(pipeline, now, 0), hopper.await_tile(pipeline, now, 1)
            scoring = hopper.start_scores(own_for_scores, for_scores)
            weighing = hopper.start_scores(own_for_weights, for_weights)
            scores = warpgroup_mma_wait(1, [scoring])
            silu, slope = _activate(scores, alpha, ranges, now - step, walk, PLAIN, PASS)
            if PASS == TO_KV:
                weights = hopper.as_factor(silu, for_scores.dtype)
                adding = warpgroup_mma(weights, for_weights, dv, is_async=True)
                dweights, slope = warpgroup_mma_wait(1, [weighing, slope])
            else:
                dweights, slope = hopper.finish_products(pipeline, now, (weighing, slope))
            dscores = hopper.as_factor(dweights * slope, for_scores.dtype)
            summing = warpgroup_mma(dscores, for_scores, gradient, is_async=True)
            if PASS == TO_KV:
                dv, weights = warpgroup_mma_wait(1, [adding, weights])
            hopper.release_tile(pipeline, now, 1)
            gradient, dscores = warpgroup_mma_wait(0, [summing, dscores])
            hopper.release_tile(pipeline, now, 0)

        hopper.release_job(pipeline, number)
        hopper.store_owned(results[0], heads, *place, gradient * (alpha * scale * TO_SLOPE))
        if PASS == TO_KV:
            hopper.store_owned(results[1], heads, *place, dv * (scale * TO_SILU))
        number, step = number + 1, step + steps
        steps, place, sequence, walk = _await_job(pipeline, number, HALF)


_AT_RUN_TIME = ["slots", "heads", "delta", "causal", "window", "context", "min_full"]


@gluon.jit(do_not_specialize=_AT_RUN_TIME)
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
    pipeline, mask = hopper.open_pipeline((q,), k, BUFFERS, JOBS), (causal, window, context, min_full)
    arguments = (out_ptr,), heads, alpha, scale, mask
    gl.warp_specialize(
        [
            (_forward, (pipeline, arguments, PLAIN, 0)),
            (_forward, (pipeline, arguments, PLAIN, 1)),
            (_feed, (pipeline, (q,), (k, v), plan_ptr, slots, heads, delta, mask, FORWARD)),
        ],
        WARPS,
        REGISTERS,
    )


def _backward_name(form: Any) -> str:
    return f"hstu_backward_{'q' if 'dv_ptr' in form.constants else 'kv'}_on_hopper"


@gluon.jit(do_not_specialize=_AT_RUN_TIME, repr=_backward_name)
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
    """Give dk and dv, or without a place for dv, dq."""
    results: gl.tuple = (gradient_ptr,)
    if dv_ptr is None:
        owned, streamed = (q, dout), (k, v)
    else:
        owned, streamed, results = (k, v), (q, dout), (gradient_ptr, dv_ptr)
    pipeline, mask = hopper.open_pipeline(owned, streamed[0], BUFFERS, JOBS), (causal, window, context, min_full)
    arguments = results, heads, alpha, scale, mask
    gl.warp_specialize(
        [
            (_backward, (pipeline, arguments, PLAIN, 0)),
            (_backward, (pipeline, arguments, PLAIN, 1)),
            (_feed, (pipeline, owned, streamed, plan_ptr, slots, heads, 0, mask, TO_Q if dv_ptr is None else TO_KV)),
        ],
        WARPS,
        REGISTERS,
    )
