"""One program attends one tile of one head's queries, and copies the same tokens' keys and values to the cache."""

import triton
import triton.language as tl

from .._launch import LOG2_E, Pointer, Scalar
from .._packed.plan import planned_tile
from .._packed.tiles import dot, load_rows, padded, store_rows


@triton.jit(do_not_specialize=["heads", "group_size", "table_width", "blocks", "block_size"])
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
    k_cache_block_stride: Scalar,
    k_cache_head_stride: Scalar,
    k_cache_chunk_stride: Scalar,
    v_cache_block_stride: Scalar,
    v_cache_head_stride: Scalar,
    heads: Scalar,
    group_size: Scalar,
    table_width: Scalar,
    blocks: Scalar,
    block_size: Scalar,
    sm_scale: Scalar,
    # Constants, because Triton cannot otherwise see that a stride of 8 allows 16-byte stores.
    K_CACHE_SLOT_STRIDE: tl.constexpr,
    K_CACHE_COL_STRIDE: tl.constexpr,
    V_CACHE_SLOT_STRIDE: tl.constexpr,
    V_CACHE_COL_STRIDE: tl.constexpr,
    K_CHUNK: tl.constexpr,
    D: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SCALE_FIRST: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    head, tile, sequence, start, length, _ = planned_tile(plan_ptr, heads)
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
        entry = query // block_size
        listed = (query < length) & (entry < table_width)
        block = tl.load(tables_ptr + sequence * table_width + entry, mask=listed, other=-1).to(tl.int64)[:, None]
        slot = (query % block_size).to(tl.int64)[:, None]
        col = tl.arange(0, padded(D))[None, :]
        writable = (block >= 0) & (block < blocks) & (col < D)
        k_row = block * k_cache_block_stride + kv_head * k_cache_head_stride + slot * K_CACHE_SLOT_STRIDE
        k_col = (col // K_CHUNK).to(tl.int64) * k_cache_chunk_stride + (col % K_CHUNK).to(tl.int64) * K_CACHE_COL_STRIDE
        tl.store(k_cache_ptr + k_row + k_col, new_k, mask=writable)
        v_row = block * v_cache_block_stride + kv_head * v_cache_head_stride + slot * V_CACHE_SLOT_STRIDE
        tl.store(v_cache_ptr + v_row + col.to(tl.int64) * V_CACHE_COL_STRIDE, new_v, mask=writable)

    # A positive scale can wait until the peak is subtracted, which saves a multiplication for each score.
    to_exponent = LOG2_E if SCALE_FIRST else sm_scale * LOG2_E
    if slopes_ptr is not None:
        slope = tl.load(slopes_ptr + head).to(tl.float32)
    peak = tl.full((QUERIES,), -float("inf"), tl.float32)
    total = tl.full((QUERIES,), 0.0, tl.float32)
    out = tl.full((QUERIES, padded(D)), 0.0, tl.float32)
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
        # Every query sees key 0, so the peak is finite from the first step on. Subtracting before multiplying
        # keeps the peak's exponent at exactly 0, however large the scores.
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp2((scores - new_peak[:, None]) * to_exponent)
        decay = tl.exp2((peak - new_peak) * to_exponent)
        total = total * decay + tl.sum(weights, axis=1)
        out = dot(weights.to(v.dtype), v, out * decay[:, None], TF32)
        peak = new_peak
    store_rows(out_ptr + (start * heads + head) * D, heads * D, first_query, length, out * (1.0 / total)[:, None], D)
