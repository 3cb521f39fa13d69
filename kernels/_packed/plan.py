"""Build the plan: a table that says which program computes which tile of which sequence.

The plan is built on the device from the true lengths, so a launch needs neither a host sync nor a bound on them. Each
of its slots holds one entry: a tile, its sequence, and that sequence's first token, length and targets.
"""

import torch
import triton
import triton.language as tl

from .._launch import Pointer, Scalar, Tile, ceil_div, unspecialized_jit
from .._prepared import PreparedLaunch

MAX_TOKENS = 1 << 30  # positions are 32-bit, and two of them get added
_FIELDS = tl.constexpr(5)
_SEQUENCES_PER_PROGRAM = 16
# Sequences are compared with all the others of their group, so this bounds the work for each.
_SEQUENCES_PER_GROUP = 1024
_OTHERS_PER_STEP = 128


@triton.jit
def _clamp(value: Tile, upper: Tile) -> Tile:
    """Clamp values to the range from 0 to `upper`.

    The host never sees offsets or lengths, so bad ones must not be able to lead outside the tensors.
    """
    return tl.minimum(tl.maximum(value, 0), upper)


@triton.jit
def _load_lengths(offsets_ptr: Pointer, lengths_ptr: Pointer, sequence: Tile, batch: Scalar, tokens: Scalar) -> Tile:
    """Load the lengths of the sequences with indices `sequence`, as differences of offsets or else from `lengths_ptr`.

    They are clamped to the total number of `tokens`. Indices past the batch's end give 0.
    """
    if offsets_ptr is not None:
        ends = tl.load(offsets_ptr + sequence + 1, mask=sequence < batch, other=0)
        given = ends - tl.load(offsets_ptr + sequence, mask=sequence < batch, other=0)
    else:
        given = tl.load(lengths_ptr + sequence, mask=sequence < batch, other=0)
    return _clamp(given, tokens).to(tl.int32)


@triton.jit
def _count_tiles(length: Tile, is_sequence: Tile, tile_rows: Scalar, fixed_rows: Scalar) -> Tile:
    """Return how many tiles of `tile_rows` rows cover each sequence: `length` rows, or `fixed_rows` if that is not 0.

    `is_sequence` is false for the padding past the batch's end, to which `fixed_rows` does not apply.
    """
    return (tl.where(is_sequence & (fixed_rows > 0), fixed_rows, length) + tile_rows - 1) // tile_rows


@unspecialized_jit
def _add_up_groups(
    totals_ptr: Pointer,
    offsets_ptr: Pointer,
    lengths_ptr: Pointer,
    batch: Scalar,
    tokens: Scalar,
    tile_rows: Scalar,
    fixed_rows: Scalar,
    GROUP: tl.constexpr,
) -> None:
    """Sum the tokens, and the tiles of `tile_rows` rows, of GROUP consecutive sequences, into `totals_ptr`.

    Each program sums one such group. The tiles cover `fixed_rows` rows of each sequence, or all rows if that is 0.
    """
    sequence = tl.program_id(0) * GROUP + tl.arange(0, GROUP)
    length = _load_lengths(offsets_ptr, lengths_ptr, sequence, batch, tokens)
    tiles = _count_tiles(length, sequence < batch, tile_rows, fixed_rows)
    tl.store(totals_ptr + 2 * tl.program_id(0), tl.sum(length.to(tl.int64)))
    tl.store(totals_ptr + 2 * tl.program_id(0) + 1, tl.sum(tiles.to(tl.int64)))


@unspecialized_jit
def _plan(
    plan_ptr: Pointer,
    running_ptr: Pointer,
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
    GROUP: tl.constexpr,
) -> None:
    """Fill the table that tells an attention kernel's programs which tile of which packed sequence each one computes.

    The table has `slots` rows, and then a row of zeroed counters. Each program writes the rows of OWN sequences, and
    marks some of the unused rows with -1. A sequence finds its rows by comparing itself with its group of GROUP
    sequences, OTHERS at a time, which sorts them in one short launch. With several groups, `running_ptr` has the
    numbers of tokens and tiles up to the end of each.
    """
    sequence = tl.program_id(0) * OWN + tl.arange(0, OWN)[:, None]
    length = _load_lengths(offsets_ptr, lengths_ptr, sequence, batch, tokens)
    start = tl.full((OWN, 1), 0, tl.int64)
    first_slot = tl.full((OWN, 1), 0, tl.int64)
    slots_taken = tl.full((), 0, tl.int64)
    group = tl.program_id(0) * OWN // GROUP
    for first in range(group * GROUP, tl.minimum((group + 1) * GROUP, batch), OTHERS):
        other = first + tl.arange(0, OTHERS)[None, :]
        other_length = _load_lengths(offsets_ptr, lengths_ptr, other, batch, tokens)
        other_tiles = _count_tiles(other_length, other < batch, tile_rows, fixed_rows).to(tl.int64)
        is_before = other < sequence
        if lengths_ptr is not None:
            start += tl.sum(tl.where(is_before, other_length.to(tl.int64), 0), axis=1, keep_dims=True)
        if LONGEST_FIRST:
            is_before = tl.where(other_length == length, is_before, other_length > length)
        first_slot += tl.sum(tl.where(is_before, other_tiles, 0), axis=1, keep_dims=True)
        slots_taken += tl.sum(other_tiles)
    if running_ptr is not None:
        if lengths_ptr is not None:
            start += tl.load(running_ptr + 2 * group - 2, mask=group > 0, other=0)
        first_slot += tl.load(running_ptr + 2 * group - 1, mask=group > 0, other=0)
        slots_taken = tl.load(running_ptr + 2 * ((batch - 1) // GROUP) + 1)

    if offsets_ptr is not None:
        start += tl.load(offsets_ptr + sequence, mask=sequence < batch, other=0)
    start = _clamp(start, tokens)
    tiles = _count_tiles(length, sequence < batch, tile_rows, fixed_rows)
    length = _clamp(length, tokens - start).to(tl.int32)
    tiles_inside = _count_tiles(length, sequence < batch, tile_rows, fixed_rows)
    targets = tl.full((OWN, 1), 0, tl.int32)
    if targets_ptr is not None:
        targets = _clamp(tl.load(targets_ptr + sequence, mask=sequence < batch, other=0), length)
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
    for field in tl.static_range(_FIELDS):
        tl.store(plan_ptr + slots.to(tl.int64) * _FIELDS + field, 0, mask=tl.program_id(0) == 0)


class Planner:
    """Builds plans: an entry for each tile of each sequence, then a few spare ones, and last a row of zeroed counters.

    The tiles cover a sequence's own length, or `fixed_rows` if that is set. `slots` counts the entries.
    """

    def __init__(
        self, batch: int, tokens: int, tile_rows: int, longest_first: bool = False, fixed_rows: int = 0
    ) -> None:
        """Prepare the launches that plan `batch` sequences of `tokens` tokens in all, in tiles of `tile_rows`."""
        if fixed_rows:
            self.slots = batch * ceil_div(fixed_rows, tile_rows)
        else:
            self.slots = min((tokens + batch * (tile_rows - 1)) // tile_rows, tokens)
        self._groups = ceil_div(batch, _SEQUENCES_PER_GROUP)
        self._add_up_groups = PreparedLaunch(
            _add_up_groups, self._groups, batch, tokens, tile_rows, fixed_rows, _SEQUENCES_PER_GROUP
        )
        self._fill_plan = PreparedLaunch(
            _plan,
            ceil_div(batch, _SEQUENCES_PER_PROGRAM),
            batch,
            tokens,
            self.slots,
            tile_rows,
            fixed_rows,
            longest_first,
            _SEQUENCES_PER_PROGRAM,
            _OTHERS_PER_STEP,
            _SEQUENCES_PER_GROUP,
        )

    def __call__(
        self, offsets: torch.Tensor | None, lengths: torch.Tensor | None, targets: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Build the plan on the device, for sequences that are given either as `offsets` or as `lengths`."""
        if offsets is not None:
            offsets = offsets.contiguous()
        if lengths is not None:
            lengths = lengths.contiguous()
        if targets is not None:
            targets = targets.contiguous()
        given = lengths if offsets is None else offsets
        assert given is not None

        running_totals = None
        if self._groups > 1:
            totals = given.new_empty((self._groups, 2), dtype=torch.int64)
            self._add_up_groups(totals, offsets, lengths)
            running_totals = totals.cumsum(0)
        plan = given.new_empty(self.slots + 1, _FIELDS.value, dtype=torch.int32)
        self._fill_plan(plan, running_totals, offsets, lengths, targets)
        return plan


@triton.jit
def load_entry(plan_ptr: Pointer, slot: Scalar) -> tuple[Scalar, ...]:
    """Load row `slot` of the table that assigns tiles of packed sequences to a kernel's programs.

    Return (tile or -1 if the row is unused, sequence, its first token, its length, its number of target tokens).
    """
    entry = plan_ptr + slot.to(tl.int64) * _FIELDS
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 4)


@triton.jit
def counter_pointer(plan_ptr: Pointer, slots: Scalar, NUMBER: tl.constexpr) -> Pointer:
    """Return the address of atomic counter NUMBER, from which a persistent kernel's programs claim their next work.

    The counters follow the `slots` rows of the table of work at `plan_ptr`.
    """
    return plan_ptr + slots.to(tl.int64) * _FIELDS + NUMBER


@triton.jit
def load_program_entry(plan_ptr: Pointer, heads: Scalar) -> tuple[Scalar, ...]:
    """Look up which head, and which tile of which packed sequence, this program computes, in the table at `plan_ptr`.

    Return (head, tile or -1 if none, sequence, its first token, its length, its number of target tokens).
    """
    tile, sequence, start, length, targets = load_entry(plan_ptr, tl.program_id(0) // heads)
    return (tl.program_id(0) % heads).to(tl.int64), tile, sequence.to(tl.int64), start.to(tl.int64), length, targets
