"""Prefill's portable Triton kernels: attention that also fills the caches, and a cache fill for unusual strides."""

import triton
import triton.language as tl

from .._launch import LOG2_E, Pointer, Scalar, unspecialized_jit
from .._packed.plan import load_program_entry
from .._packed.tiles import dot, load_rows, padded_width, store_rows
from .steps import describe_dense_cache, find_cache_slots, online_softmax_step, store_in_cache


@triton.jit(
    do_not_specialize=[
        "plan_ptr",
        "tables_ptr",
        "slopes_ptr",
        "heads",
        "group_size",
        "table_width",
        "blocks",
        "block_size",
    ]
)
def prefill(
    plan_ptr: Pointer,
    q_ptr: Pointer,
    k_ptr: Pointer,
    v_ptr: Pointer,
    out_ptr: Pointer,
    k_cache_ptr: Pointer,
    v_cache_ptr: Pointer,
    tables_ptr: Pointer,
    slopes_ptr: Pointer,
    q_token_stride: Scalar,
    q_head_stride: Scalar,
    k_token_stride: Scalar,
    k_head_stride: Scalar,
    v_token_stride: Scalar,
    v_head_stride: Scalar,
    k_block_stride: Scalar,
    v_block_stride: Scalar,
    heads: Scalar,
    group_size: Scalar,
    table_width: Scalar,
    blocks: Scalar,
    block_size: Scalar,
    sm_scale: Scalar,
    K_CHUNK: tl.constexpr,
    D: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SCALE_FIRST: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    """Compute causal attention for one tile of one head's queries, and cache those tokens' keys and values.

    If `blocks` is 0, it leaves the caches alone.
    """
    head, tile, sequence, start, length, _ = load_program_entry(plan_ptr, heads)
    if tile < 0:
        return
    kv_head = (head.to(tl.int32) // group_size).to(tl.int64)
    k_ptr += start * k_token_stride + kv_head * k_head_stride
    v_ptr += start * v_token_stride + kv_head * v_head_stride
    first_query = ((length - 1) // QUERIES - tile) * QUERIES  # the last tile has the most keys, so it goes first
    query = first_query + tl.arange(0, QUERIES)
    q = load_rows(
        q_ptr + start * q_token_stride + head * q_head_stride, q_token_stride, first_query, length, QUERIES, D
    )

    if head == kv_head * group_size:
        new_k = load_rows(k_ptr, k_token_stride, first_query, length, QUERIES, D)
        new_v = load_rows(v_ptr, v_token_stride, first_query, length, QUERIES, D)
        places = find_cache_slots((tables_ptr, table_width, blocks, block_size), sequence, query[:, None], length)
        col = tl.arange(0, padded_width(D))[None, :]
        k_cache = describe_dense_cache(k_cache_ptr, k_block_stride, block_size, K_CHUNK, D)
        store_in_cache(k_cache, places, kv_head, col, new_k, K_CHUNK, D)
        store_in_cache(
            describe_dense_cache(v_cache_ptr, v_block_stride, block_size, D, D), places, kv_head, col, new_v, D, D
        )

    # A positive scale can wait until the maximum is subtracted, which saves a multiplication for each score.
    to_exponent = LOG2_E if SCALE_FIRST else sm_scale * LOG2_E
    if slopes_ptr is not None:
        slope = tl.load(slopes_ptr + head).to(tl.float32)
    row_max = tl.full((QUERIES,), -float("inf"), tl.float32)
    total = tl.full((QUERIES,), 0.0, tl.float32)
    out = tl.full((QUERIES, padded_width(D)), 0.0, tl.float32)
    # One loop with a branch, not a second loop for the diagonal: the pipeline of loads never has to drain.
    for first_key in range(0, tl.minimum(first_query + QUERIES, length), KEYS):
        k = load_rows(k_ptr, k_token_stride, first_key, length, KEYS, D)
        v = load_rows(v_ptr, v_token_stride, first_key, length, KEYS, D)
        scores = dot(q, tl.trans(k), None, TF32)
        if SCALE_FIRST:
            scores *= sm_scale
        if slopes_ptr is not None:
            distance = (query - first_key).to(tl.float32)[:, None] - tl.arange(0, KEYS).to(tl.float32)[None, :]
            scores -= slope * distance
        if first_query < first_key + KEYS:
            scores = tl.where(tl.arange(0, KEYS)[None, :] <= (query - first_key)[:, None], scores, -float("inf"))
        # Every query sees key 0, so the maximum is finite from the first step on.
        weights, decay, row_max, total = online_softmax_step(scores, row_max, total, to_exponent)
        out = dot(weights.to(v.dtype), v, out * decay[:, None], TF32)
    store_rows(out_ptr + (start * heads + head) * D, heads * D, first_query, length, out * (1.0 / total)[:, None], D)


@unspecialized_jit
def fill_cache(
    plan_ptr: Pointer,
    new_ptr: Pointer,
    cache_ptr: Pointer,
    tables_ptr: Pointer,
    token_stride: Scalar,
    head_stride: Scalar,
    cache_block_stride: Scalar,
    cache_head_stride: Scalar,
    cache_chunk_stride: Scalar,
    cache_slot_stride: Scalar,
    cache_col_stride: Scalar,
    heads: Scalar,
    table_width: Scalar,
    blocks: Scalar,
    block_size: Scalar,
    CHUNK: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Copy one tile of one head's keys or values into a paged cache of any strides.

    Without this kernel, such strides would compile the whole attention again.
    """
    head, tile, sequence, start, length, _ = load_program_entry(plan_ptr, heads)
    if tile < 0:
        return
    cache = cache_ptr, cache_block_stride, cache_head_stride, cache_chunk_stride, cache_slot_stride, cache_col_stride
    for first in range(tile * ROWS, (tile + 1) * ROWS, STEP):
        new = load_rows(new_ptr + start * token_stride + head * head_stride, token_stride, first, length, STEP, D)
        token = first + tl.arange(0, STEP)[:, None]
        places = find_cache_slots((tables_ptr, table_width, blocks, block_size), sequence, token, length)
        store_in_cache(cache, places, head, tl.arange(0, padded_width(D))[None, :], new, CHUNK, D)
