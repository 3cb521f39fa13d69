"""HSTU's backward pass. Both kernels recompute the scores; in return neither needs atomics, so results repeat."""

import triton
import triton.language as tl

from .._launch import Pointer, Scalar
from .._packed.plan import load_program_entry
from .._packed.tiles import dot, load_rows, padded_width, store_rows
from .mask import (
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


@triton.jit(do_not_specialize=["heads", "causal", "window", "context", "min_full"])
def hstu_backward_q(
    plan_ptr: Pointer,
    q_ptr: Pointer,
    k_ptr: Pointer,
    v_ptr: Pointer,
    dout_ptr: Pointer,
    dq_ptr: Pointer,
    q_token_stride: Scalar,
    q_head_stride: Scalar,
    k_token_stride: Scalar,
    k_head_stride: Scalar,
    v_token_stride: Scalar,
    v_head_stride: Scalar,
    dout_token_stride: Scalar,
    dout_head_stride: Scalar,
    heads: Scalar,
    alpha: Scalar,
    scale: Scalar,
    causal: Scalar,
    window: Scalar,
    context: Scalar,
    min_full: Scalar,
    D: tl.constexpr,
    V: tl.constexpr,
    OWNED: tl.constexpr,
    STREAMED: tl.constexpr,
    PLAIN: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    """Compute dq for one tile of OWNED queries of one head, streaming the keys and values that they attend to."""
    head, tile, _, start, length, targets = load_program_entry(plan_ptr, heads)
    if tile < 0:
        return
    q_ptr += start * q_token_stride + head * q_head_stride
    k_ptr += start * k_token_stride + head * k_head_stride
    v_ptr += start * v_token_stride + head * v_head_stride
    dout_ptr += start * dout_token_stride + head * dout_head_stride
    first_query = length - (tile + 1) * OWNED  # as in the forward pass
    q = load_rows(q_ptr, q_token_stride, first_query, length, OWNED, D)
    dout = load_rows(dout_ptr, dout_token_stride, first_query, length, OWNED, V)

    rule = make_mask_rule(length, targets, causal, window, context, min_full)
    key_ranges = visible_key_ranges(first_query + tl.arange(0, OWNED), rule)
    steps, walk = walk_over_keys(key_ranges, first_query, STREAMED)
    dq = tl.full((OWNED, padded_width(D)), 0.0, tl.float32)
    for step in range(steps):
        first_key, unmasked = tile_at_step(step, walk, STREAMED)
        k = load_rows(k_ptr, k_token_stride, first_key, length, STREAMED, D)
        v = load_rows(v_ptr, v_token_stride, first_key, length, STREAMED, V)
        exponents = dot(q, tl.trans(k), None, TF32) * (alpha * TO_EXPONENT)
        if not unmasked:
            exponents = tl.where(
                query_key_mask(key_ranges, first_key + tl.arange(0, STREAMED), PLAIN), exponents, MASKED_EXPONENT
            )
        slope = silu_and_slope(exponents, HAS_PTX=False)[1]
        dscores = dot(dout, tl.trans(v), None, TF32) * slope
        dq = dot(dscores.to(k.dtype), k, dq, TF32)
    store_rows(dq_ptr + (start * heads + head) * D, heads * D, first_query, length, dq * (alpha * scale * TO_SLOPE), D)


@triton.jit(do_not_specialize=["heads", "causal", "window", "context", "min_full"])
def hstu_backward_kv(
    plan_ptr: Pointer,
    q_ptr: Pointer,
    k_ptr: Pointer,
    v_ptr: Pointer,
    dout_ptr: Pointer,
    dk_ptr: Pointer,
    dv_ptr: Pointer,
    q_token_stride: Scalar,
    q_head_stride: Scalar,
    k_token_stride: Scalar,
    k_head_stride: Scalar,
    v_token_stride: Scalar,
    v_head_stride: Scalar,
    dout_token_stride: Scalar,
    dout_head_stride: Scalar,
    heads: Scalar,
    alpha: Scalar,
    scale: Scalar,
    causal: Scalar,
    window: Scalar,
    context: Scalar,
    min_full: Scalar,
    D: tl.constexpr,
    V: tl.constexpr,
    OWNED: tl.constexpr,
    STREAMED: tl.constexpr,
    PLAIN: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    """Compute dk and dv for one tile of OWNED keys of one head, streaming the queries that attend to them."""
    head, tile, _, start, length, targets = load_program_entry(plan_ptr, heads)
    if tile < 0:
        return
    q_ptr += start * q_token_stride + head * q_head_stride
    k_ptr += start * k_token_stride + head * k_head_stride
    v_ptr += start * v_token_stride + head * v_head_stride
    dout_ptr += start * dout_token_stride + head * dout_head_stride
    first_key = tile * OWNED
    k = load_rows(k_ptr, k_token_stride, first_key, length, OWNED, D)
    v = load_rows(v_ptr, v_token_stride, first_key, length, OWNED, V)

    rule = make_mask_rule(length, targets, causal, window, context, min_full)
    query_ranges = attending_query_ranges(first_key + tl.arange(0, OWNED), rule)
    steps, walk = walk_over_queries(query_ranges, first_key, length, STREAMED)
    dk = tl.full((OWNED, padded_width(D)), 0.0, tl.float32)
    dv = tl.full((OWNED, padded_width(V)), 0.0, tl.float32)
    # Tiles are keys by queries here, so that the weights feed the next product straight from registers.
    for step in range(steps):
        first_query, unmasked = tile_at_step(step, walk, STREAMED)
        q = load_rows(q_ptr, q_token_stride, first_query, length, STREAMED, D)
        dout = load_rows(dout_ptr, dout_token_stride, first_query, length, STREAMED, V)
        exponents = dot(k, tl.trans(q), None, TF32) * (alpha * TO_EXPONENT)
        dweights = dot(v, tl.trans(dout), None, TF32)
        if not unmasked:
            exponents = tl.where(
                key_query_mask(query_ranges, first_query + tl.arange(0, STREAMED), PLAIN), exponents, MASKED_EXPONENT
            )
        silu, slope = silu_and_slope(exponents, HAS_PTX=False)
        dv = dot(silu.to(q.dtype), dout, dv, TF32)
        dk = dot((dweights * slope).to(q.dtype), q, dk, TF32)
    store_rows(dk_ptr + (start * heads + head) * D, heads * D, first_key, length, dk * (alpha * scale * TO_SLOPE), D)
    store_rows(dv_ptr + (start * heads + head) * V, heads * V, first_key, length, dv * (scale * TO_SILU), V)
