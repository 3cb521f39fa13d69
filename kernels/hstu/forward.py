"""HSTU's forward pass, for whole sequences and for their last `delta` queries."""

import triton
import triton.language as tl

from .._launch import Pointer, Scalar
from .._packed.plan import load_program_entry
from .._packed.tiles import dot, load_rows, padded_width, store_rows
from .mask import make_mask_rule, query_key_mask, tile_at_step, visible_key_ranges, walk_over_keys
from .silu import TO_EXPONENT, TO_SILU, silu_and_slope


@triton.jit(do_not_specialize=["heads", "delta", "causal", "window", "context", "min_full"])
def hstu_forward(
    plan_ptr: Pointer,
    q_ptr: Pointer,
    k_ptr: Pointer,
    v_ptr: Pointer,
    out_ptr: Pointer,
    q_token_stride: Scalar,
    q_head_stride: Scalar,
    k_token_stride: Scalar,
    k_head_stride: Scalar,
    v_token_stride: Scalar,
    v_head_stride: Scalar,
    heads: Scalar,
    delta: Scalar,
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
    """Compute the output for one tile of OWNED queries of one head, streaming the keys and values that they attend to.

    If `delta` is not 0, q and the output hold only the last `delta` rows of each sequence.
    """
    head, tile, sequence, start, length, targets = load_program_entry(plan_ptr, heads)
    if tile < 0:
        return
    rows = tl.where(delta > 0, delta, length)
    q_start = tl.where(delta > 0, sequence * delta, start)
    # Counted from the end: the tile with the most keys goes first, and the part-filled one has the fewest.
    first_row = rows - (tile + 1) * OWNED
    first_query = first_row + length - rows
    q = load_rows(q_ptr + q_start * q_token_stride + head * q_head_stride, q_token_stride, first_row, rows, OWNED, D)
    k_ptr += start * k_token_stride + head * k_head_stride
    v_ptr += start * v_token_stride + head * v_head_stride

    rule = make_mask_rule(length, targets, causal, window, context, min_full)
    key_ranges = visible_key_ranges(first_query + tl.arange(0, OWNED), rule)
    steps, walk = walk_over_keys(key_ranges, first_query, STREAMED)
    out = tl.full((OWNED, padded_width(V)), 0.0, tl.float32)
    # One loop with a branch, not one loop for each kind of tile: the pipeline of loads never has to drain.
    for step in range(steps):
        first_key, unmasked = tile_at_step(step, walk, STREAMED)
        k = load_rows(k_ptr, k_token_stride, first_key, length, STREAMED, D)
        v = load_rows(v_ptr, v_token_stride, first_key, length, STREAMED, V)
        exponents = dot(q, tl.trans(k), None, TF32) * (alpha * TO_EXPONENT)
        if not unmasked:
            exponents = tl.where(query_key_mask(key_ranges, first_key + tl.arange(0, STREAMED), PLAIN), exponents, 0.0)
        out = dot(silu_and_slope(exponents, HAS_PTX=False)[0].to(v.dtype), v, out, TF32)

    # Scaling last keeps the weights clear of fp16's subnormals. A sequence shorter than delta lacks its first queries.
    out = tl.where((first_query + tl.arange(0, OWNED) >= 0)[:, None], out * (scale * TO_SILU), 0.0)
    store_rows(out_ptr + (q_start * heads + head) * V, heads * V, first_row, rows, out, V)
