"""Steps that prefill's kernels share: one of the online softmax, and the store into a paged cache."""

from typing import TypeAlias

import triton
import triton.language as tl

from .._launch import Pointer, Scalar, Tile

# A cache's pointer, and the strides of its blocks, heads, chunks, slots and columns.
Cache: TypeAlias = tl.tuple
# The block tables' pointer and width, and the caches' number of blocks and their size.
Paging: TypeAlias = tl.tuple


@triton.jit
def online_softmax_step(scores: Tile, row_max: Tile, total: Tile, to_exponent: Scalar) -> tuple[Tile, Tile, Tile, Tile]:
    """Add a tile of scores to a running softmax, and return (weights, decay, new row maximum, new total).

    The weights are not normalised. The decay is the factor by which earlier tiles' weights shrink.
    """
    # Subtracting before multiplying keeps the maximum's exponent at exactly 0, however large the scores.
    new_max = tl.maximum(row_max, tl.max(scores, axis=1))
    weights = tl.exp2((scores - new_max[:, None]) * to_exponent)
    decay = tl.exp2((row_max - new_max) * to_exponent)
    return weights, decay, new_max, total * decay + tl.sum(weights, axis=1)


@triton.jit
def find_cache_slots(paging: Paging, sequence: Scalar, token: Tile, length: Scalar) -> tuple[Tile, Tile, Tile]:
    """Look tokens up in their sequence's block table. Return their blocks and slots, and which of those are valid."""
    tables_ptr, table_width, blocks, block_size = paging
    entry = token // block_size
    listed = (token < length) & (entry < table_width)
    block = tl.load(tables_ptr + sequence.to(tl.int64) * table_width + entry, mask=listed, other=-1).to(tl.int64)
    return block, (token % block_size).to(tl.int64), (block >= 0) & (block < blocks)


@triton.jit
def store_in_cache(
    cache: Cache, places: tl.tuple, head: Scalar, col: Tile, values: Tile, CHUNK: tl.constexpr, D: tl.constexpr
) -> None:
    """Store one head's keys or values in a paged cache, at the places from `find_cache_slots` that are valid."""
    cache_ptr, block_stride, head_stride, chunk_stride, slot_stride, col_stride = cache
    block, slot, has_a_place = places
    row = block * block_stride + head.to(tl.int64) * head_stride + slot * slot_stride
    within = (col // CHUNK).to(tl.int64) * chunk_stride + (col % CHUNK).to(tl.int64) * col_stride
    tl.store(cache_ptr + row + within, values, mask=has_a_place & (col < D))


@triton.jit
def describe_dense_cache(
    cache_ptr: Pointer, block_stride: Scalar, block_size: Scalar, CHUNK: tl.constexpr, D: tl.constexpr
) -> Cache:
    """Return the pointer and the strides of a cache whose blocks are contiguous.

    Since the strides are spelt out, the compiler can see how wide its stores may be.
    """
    return cache_ptr, block_stride, block_size * D, block_size * CHUNK, CHUNK, 1
