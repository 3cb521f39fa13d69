"""HSTU's mask as intervals of tokens, which also say which tiles to skip and which need no mask.

Positions never fall along a sequence, so a range of positions is a range of tokens. A query therefore sees itself and
one interval of keys. A key is seen by itself and three intervals of queries: the context, its neighbours within the
window, and the tail that ignores the window.

A walk is the list of tiles that one program visits: every tile up to an end, but for two ranges that it jumps over.
A PLAIN mask is causal, with no window and no context, and takes fewer comparisons.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from .._launch import Scalar, Tile
from .._packed.plan import MAX_TOKENS

MaskRule: TypeAlias = tl.tuple  # one sequence's mask, from `make_mask_rule`
Walk: TypeAlias = tl.tuple  # the tiles that one program visits, from `_make_walk`

_UNLIMITED = tl.constexpr(MAX_TOKENS)


@triton.jit
def make_mask_rule(
    length: Scalar, targets: Scalar, causal: Scalar, window: Scalar, context: Scalar, min_full: Scalar
) -> MaskRule:
    """Return the tuple from which the kernels work out which keys each query of one sequence may attend to.

    The sequence has `length` tokens. Its last `targets` do not see each other, and its first `context` see all but the
    targets. `window` limits how far a query sees, and `min_full` lifts that limit for the targets and that many
    positions before them. An option of 0 is off.
    """
    shift = tl.maximum(context - 1, 0)
    target_position = tl.maximum(length - shift - targets, 0)  # at 0 or below, the mask is the identity
    reach = tl.where(window > 0, window, _UNLIMITED)
    full_position = tl.where(min_full > 0, target_position - min_full, _UNLIMITED)
    return (length, shift, target_position), causal != 0, reach, context, full_position


@triton.jit
def _first_token_at(position: Tile, layout: tl.tuple) -> Tile:
    """Return the index of the first token whose position for masking is at least `position`, or the sequence's length.

    Positions differ from indices since the context tokens at the start share one, as do the target tokens at the end.
    `layout` is (length, the index less the position of the tokens in between, the targets' position).
    """
    length, shift, target_position = layout
    return tl.where(position <= 0, 0, tl.where(position > target_position, length, position + shift))


@triton.jit
def _make_walk(end: Scalar, skip_a: tl.tuple, skip_b: tl.tuple, unmasked: tl.tuple, TILE: tl.constexpr) -> Walk:
    """Plan an attention loop over the tiles of TILE tokens up to `end`, which skips two masked ranges of tokens.

    Return the number of steps, and a tuple from which `tile_at_step` finds each step's tile. From the first tile that
    would start inside either range, the loop goes on at that range's end. `skip_a` comes first. Tiles within the range
    `unmasked` need no mask.
    """
    a_step = (skip_a[0] + TILE - 1) // TILE
    a_jump = tl.maximum(skip_a[1] - a_step * TILE, 0)
    b_step = (skip_b[0] - a_jump + TILE - 1) // TILE
    b_jump = tl.maximum(skip_b[1] - a_jump - b_step * TILE, 0)
    steps = (end - a_jump - b_jump + TILE - 1) // TILE
    return steps, (a_step, a_jump, b_step, b_jump, unmasked[0], unmasked[1])


@triton.jit
def tile_at_step(step: Scalar, walk: Walk, TILE: tl.constexpr) -> tuple[Scalar, Scalar]:
    """Return the first token of the tile that an attention loop visits at `step`, and whether that tile needs no mask.

    `walk` says which masked ranges of tokens the loop skips, and which range is entirely visible.
    """
    a_step, a_jump, b_step, b_jump, unmasked_from, unmasked_to = walk
    first = step * TILE + tl.where(a_step <= step, a_jump, 0) + tl.where(b_step <= step, b_jump, 0)
    return first, (first >= unmasked_from) & (first + TILE <= unmasked_to)


@triton.jit
def visible_key_ranges(query: Tile, rule: MaskRule) -> tl.tuple:
    """Return (query, low, high): each query attends to itself, and to the keys from `low` up to `high`.

    `query` holds token indices, and is returned capped at the sequence's last. `rule` describes the sequence's mask.
    """
    layout, causal, reach, context, full_position = rule
    length, shift, target_position = layout
    query = tl.minimum(query, length - 1)  # those before the start count as position 0
    position = tl.minimum(tl.maximum(query - shift, 0), target_position)
    reach = tl.where(position >= full_position, _UNLIMITED, reach)
    beyond = tl.where(causal | (position == target_position), position, position + reach + 1)
    beyond = tl.where((context > 0) & (position == 0), tl.maximum(beyond, target_position), beyond)
    low = _first_token_at(position - reach, layout)
    high = _first_token_at(beyond, layout)
    return query, low, high


@triton.jit
def walk_over_keys(key_ranges: tl.tuple, first: Scalar, KEYS: tl.constexpr) -> tuple[Scalar, Walk]:
    """Plan the loop over only those tiles of KEYS keys that a tile of queries, from token `first` on, attends to.

    Return the number of steps, and a tuple from which `tile_at_step` finds each step's tile.
    """
    query, low, high = key_ranges
    highest = tl.max(high, 0)
    end = tl.maximum(highest, tl.max(query, 0) + 1)
    # Targets do not see each other, which leaves a gap between the history and their own diagonal.
    return _make_walk(end, (0, tl.min(low, 0)), (highest, first), (tl.max(low, 0), tl.min(high, 0)), KEYS)


@triton.jit
def query_key_mask(key_ranges: tl.tuple, keys: Tile, PLAIN: tl.constexpr) -> Tile:
    """Return the [queries, keys] mask that is true where a query attends to a key."""
    query, low, high = key_ranges
    key = keys[None, :]
    near = key < high[:, None]
    if not PLAIN:
        near &= key >= low[:, None]
    return near | (key == query[:, None])


@triton.jit
def attending_query_ranges(key: Tile, rule: MaskRule) -> tl.tuple:
    """Return (key, context_end, low, high, tail), which say which queries attend to each key besides itself.

    They are those before `context_end`, those from `low` up to `high`, and those from `tail` on.
    """
    layout, causal, reach, context, full_position = rule
    length, shift, target_position = layout
    key = tl.minimum(key, length - 1)
    position = tl.minimum(tl.maximum(key - shift, 0), target_position)
    is_target = position == target_position
    context_end = tl.where(is_target, 0, context)
    low = _first_token_at(tl.where(causal, position + 1, tl.minimum(position - reach, full_position)), layout)
    high = _first_token_at(tl.where(is_target, position, position + reach + 1), layout)
    tail = tl.where(is_target, length, tl.maximum(_first_token_at(full_position, layout), low))
    return key, context_end, low, high, tail


@triton.jit
def walk_over_queries(
    query_ranges: tl.tuple, first: Scalar, length: Scalar, QUERIES: tl.constexpr
) -> tuple[Scalar, Walk]:
    """Plan the loop over only those tiles of QUERIES queries that attend to a tile of keys, from token `first` on.

    Return the number of steps, and a tuple from which `tile_at_step` finds each step's tile.
    """
    key, context_end, low, high, tail = query_ranges
    highest, tail_start = tl.max(tl.maximum(high, key + 1), 0), tl.min(tail, 0)
    end = tl.where(tail_start < length, length, highest)
    before = tl.max(context_end, 0), tl.minimum(tl.min(low, 0), first)
    return _make_walk(end, before, (highest, tl.minimum(tail_start, end)), (tl.max(low, 0), tl.min(high, 0)), QUERIES)


@triton.jit
def key_query_mask(query_ranges: tl.tuple, queries: Tile, PLAIN: tl.constexpr) -> Tile:
    """Return the [keys, queries] mask that is true where a query attends to a key.

    It may admit queries past the end, which load as zeros and add nothing.
    """
    key, context_end, low, high, tail = query_ranges
    query = queries[None, :]
    if PLAIN:
        end = tl.where(low < high, high, key + 1)
        visible = (query - key[:, None]).to(tl.uint32) < (end - key).to(tl.uint32)[:, None]  # negatives wrap round
    else:
        near = (query >= low[:, None]) & (query < high[:, None])
        visible = (query == key[:, None]) | (query < context_end[:, None]) | near | (query >= tail[:, None])
    return visible
