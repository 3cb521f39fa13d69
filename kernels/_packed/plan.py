"""Which program computes which tile of which sequence.

The plan is built on the device from the true lengths, so a launch needs neither a host sync nor a bound on them.
"""

import torch
import triton
import triton.language as tl

from .._launch import Pointer, Scalar, Tile, ceil_div

MAX_TOKENS = 1 << 30  # positions are 32-bit, and two of them get added
_FIELDS = tl.constexpr(5)
_SEQUENCES_A_PROGRAM = 16
_OTHERS_A_STEP = 128


@triton.jit
def _within(value: Tile, most: Tile) -> Tile:
    """The host never sees offsets or lengths, so bad ones must not be able to lead outside the tensors."""
    return tl.minimum(tl.maximum(value, 0), most)


@triton.jit
def _lengths(offsets_ptr: Pointer, lengths_ptr: Pointer, sequence: Tile, batch: Scalar, tokens: Scalar) -> Tile:
    if offsets_ptr is not None:
        ends = tl.load(offsets_ptr + sequence + 1, mask=sequence < batch, other=0)
        given = ends - tl.load(offsets_ptr + sequence, mask=sequence < batch, other=0)
    else:
        given = tl.load(lengths_ptr + sequence, mask=sequence < batch, other=0)
    return _within(given, tokens).to(tl.int32)


@triton.jit
def _tiles(length: Tile, is_sequence: Tile, tile_rows: Scalar, fixed_rows: Scalar) -> Tile:
    return (tl.where(is_sequence & (fixed_rows > 0), fixed_rows, length) + tile_rows - 1) // tile_rows


@triton.jit(do_not_specialize=["batch", "tokens", "slots", "tile_rows", "fixed_rows"])
def _plan(
    plan_ptr: Pointer,
    offsets_ptr: Pointer,
    lengths_ptr: Pointer,
    targets_ptr: Pointer,
    batch: Scalar,
    tokens: Scalar,
    slots: Scalar,
    tile_rows: Scalar,
    fixed_rows: Scalar,
    LONGEST_FIRST: tl.constexpr,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    """Each sequence finds its slots by looking at all the others, which sorts them in one short launch."""
    sequence = tl.program_id(0) * OWN + tl.arange(0, OWN)[:, None]
    length = _lengths(offsets_ptr, lengths_ptr, sequence, batch, tokens)
    start = tl.full((OWN, 1), 0, tl.int64)
    first_slot = tl.full((OWN, 1), 0, tl.int64)
    slots_taken = tl.full((), 0, tl.int64)
    for first in range(0, batch, OTHERS):
        other = first + tl.arange(0, OTHERS)[None, :]
        other_length = _lengths(offsets_ptr, lengths_ptr, other, batch, tokens)
        other_tiles = _tiles(other_length, other < batch, tile_rows, fixed_rows).to(tl.int64)
        is_before = other < sequence
        if lengths_ptr is not None:
            start += tl.sum(tl.where(is_before, other_length.to(tl.int64), 0), axis=1, keep_dims=True)
        if LONGEST_FIRST:
            is_before = tl.where(other_length == length, is_before, other_length > length)
        first_slot += tl.sum(tl.where(is_before, other_tiles, 0), axis=1, keep_dims=True)
        slots_taken += tl.sum(other_tiles)

    if offsets_ptr is not None:
        start += tl.load(offsets_ptr + sequence, mask=sequence < batch, other=0)
    start = _within(start, tokens)
    tiles = _tiles(length, sequence < batch, tile_rows, fixed_rows)
    length = _within(length, tokens - start).to(tl.int32)
    tiles_inside = _tiles(length, sequence < batch, tile_rows, fixed_rows)
    targets = tl.full((OWN, 1), 0, tl.int32)
    if targets_ptr is not None:
        targets = _within(tl.load(targets_ptr + sequence, mask=sequence < batch, other=0), length)
    for first in range(0, tl.max(tiles), 16):
        tile = first + tl.arange(0, 16)[None, :]
        entry = (tl.where(tile < tiles_inside, tile, -1), sequence, start, length, targets)
        for field in tl.static_range(_FIELDS):
            slot = first_slot + tile
            tl.store(plan_ptr + slot * _FIELDS + field, entry[field], mask=(tile < tiles) & (slot < slots))

    for first_spare in range(slots_taken + tl.program_id(0) * OWN, slots, tl.num_programs(0) * OWN):
        spare = first_spare + tl.arange(0, OWN).to(tl.int64)
        for field in tl.static_range(_FIELDS):
            tl.store(plan_ptr + spare * _FIELDS + field, -1, mask=spare < slots)


def plan_tiles(
    tokens: int,
    tile_rows: int,
    *,
    offsets: torch.Tensor | None = None,
    lengths: torch.Tensor | None = None,
    targets: torch.Tensor | None = None,
    longest_first: bool = False,
    fixed_rows: int = 0,
) -> torch.Tensor:
    """One entry for each tile of each sequence, given as `offsets` or as `lengths`, then a few spare entries.

    The tiles cover a sequence's own length, or `fixed_rows` if that is set.
    """
    if offsets is not None:
        batch, device = len(offsets) - 1, offsets.device
    else:
        assert lengths is not None
        batch, device = len(lengths), lengths.device
    if fixed_rows:
        slots = batch * ceil_div(fixed_rows, tile_rows)
    else:
        slots = min((tokens + batch * (tile_rows - 1)) // tile_rows, tokens)
    plan = torch.empty((slots, _FIELDS.value), dtype=torch.int32, device=device)
    per_sequence = (None if tensor is None else tensor.contiguous() for tensor in (offsets, lengths, targets))
    sizes = (batch, tokens, slots, tile_rows, fixed_rows)
    _plan[(ceil_div(batch, _SEQUENCES_A_PROGRAM),)](
        plan, *per_sequence, *sizes, longest_first, _SEQUENCES_A_PROGRAM, _OTHERS_A_STEP
    )
    return plan


@triton.jit
def planned_tile(plan_ptr: Pointer, heads: Scalar) -> tuple[Scalar, ...]:
    """This program's head, tile (-1 if spare), sequence, and that sequence's first token, length and targets."""
    entry = plan_ptr + (tl.program_id(0) // heads).to(tl.int64) * _FIELDS
    head = (tl.program_id(0) % heads).to(tl.int64)
    sequence, start = tl.load(entry + 1).to(tl.int64), tl.load(entry + 2).to(tl.int64)
    return head, tl.load(entry), sequence, start, tl.load(entry + 3), tl.load(entry + 4)
