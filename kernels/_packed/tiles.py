"""What attention over packed sequences needs, whatever its formula: a plan of tiles, and ways to move them.

The plan is built on the device from the true lengths, so a launch needs neither a host sync nor a bound on them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .._launch import Pointer, Scalar, Tile

MAX_TOKENS = 1 << 30  # positions are 32-bit, and two of them get added
_PLAN_FIELDS = tl.constexpr(5)
_PLAN_CHUNK = 512


class Tiling(NamedTuple):
    owned: int  # rows of the result that one program computes
    streamed: int  # rows of the other side that it takes in one step
    warps: int
    stages: int
    registers: int | None = None  # a cap that lets two programs share a multiprocessor

    def launch_options(self) -> dict[str, int]:
        options = {"num_warps": self.warps, "num_stages": self.stages}
        return options if self.registers is None else {**options, "maxnreg": self.registers}


@triton.jit(do_not_specialize=["batch", "tokens", "slots", "tile_rows", "fixed_rows"])
def _plan(
    plan_ptr: Pointer,
    offsets_ptr: Pointer,
    lengths_ptr: Pointer,
    targets_ptr: Pointer,
    order_ptr: Pointer,
    batch: Scalar,
    tokens: Scalar,
    slots: Scalar,
    tile_rows: Scalar,
    fixed_rows: Scalar,
    CHUNK: tl.constexpr,
) -> None:
    slots_taken = tl.full((), 0, tl.int64)
    tokens_taken = tl.full((), 0, tl.int64)
    for chunk in range(0, batch, CHUNK):
        sequence = chunk + tl.arange(0, CHUNK)
        present = sequence < batch
        if order_ptr is not None:
            sequence = tl.load(order_ptr + sequence, mask=present, other=0).to(tl.int32)
        if offsets_ptr is not None:
            start = tl.load(offsets_ptr + sequence, mask=present, other=0).to(tl.int64)
            end = tl.load(offsets_ptr + sequence + 1, mask=present, other=0).to(tl.int64)
        else:
            given = tl.load(lengths_ptr + sequence, mask=present, other=0).to(tl.int64)
            end = tokens_taken + tl.cumsum(given, 0)
            start = end - given
            tokens_taken += tl.sum(given)
        # The host never sees these values, so bad ones must not be able to lead outside the tensors.
        start = tl.minimum(tl.maximum(start, 0), tokens)
        length = (tl.minimum(tl.maximum(end, start), tokens) - start).to(tl.int32)
        targets = tl.full((CHUNK,), 0, tl.int32)
        if targets_ptr is not None:
            targets = tl.minimum(tl.maximum(tl.load(targets_ptr + sequence, mask=present, other=0), 0), length)

        rows = tl.where(present & (fixed_rows > 0), fixed_rows, length)
        tiles = (rows + tile_rows - 1) // tile_rows
        first_slot = slots_taken + tl.cumsum(tiles, 0) - tiles
        slots_taken += tl.sum(tiles)
        for tile in range(tl.max(tiles)):
            entry = plan_ptr + (first_slot + tile) * _PLAN_FIELDS
            wanted = (tile < tiles) & (first_slot + tile < slots) & (first_slot >= 0)
            tl.store(entry, tile, mask=wanted)
            tl.store(entry + 1, sequence, mask=wanted)
            tl.store(entry + 2, start, mask=wanted)
            tl.store(entry + 3, length, mask=wanted)
            tl.store(entry + 4, targets, mask=wanted)

    for spare in range(tl.maximum(slots_taken, 0), slots, CHUNK):
        slot = spare + tl.arange(0, CHUNK).to(tl.int64)
        for field in tl.static_range(_PLAN_FIELDS):
            tl.store(plan_ptr + slot * _PLAN_FIELDS + field, -1, mask=slot < slots)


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

    The tiles cover a sequence's own length, or `fixed_rows` if that is set. `longest_first` needs `offsets`.
    """
    if offsets is not None:
        batch, device = len(offsets) - 1, offsets.device
    else:
        assert lengths is not None
        batch, device = len(lengths), lengths.device
    if fixed_rows:
        slots = batch * ((fixed_rows + tile_rows - 1) // tile_rows)
    else:
        slots = min((tokens + batch * (tile_rows - 1)) // tile_rows, tokens)
    order = offsets.diff().argsort(descending=True) if longest_first and offsets is not None else None
    plan = torch.empty((slots, _PLAN_FIELDS.value), dtype=torch.int32, device=device)
    per_sequence = (None if tensor is None else tensor.contiguous() for tensor in (offsets, lengths, targets))
    _plan[(1,)](plan, *per_sequence, order, batch, tokens, slots, tile_rows, fixed_rows, CHUNK=_PLAN_CHUNK)
    return plan


@triton.jit
def planned_tile(plan_ptr: Pointer, heads: Scalar) -> tuple[Scalar, ...]:
    """This program's head, tile (-1 if spare), sequence, and that sequence's first token, length and targets."""
    entry = plan_ptr + (tl.program_id(0) // heads).to(tl.int64) * _PLAN_FIELDS
    head = (tl.program_id(0) % heads).to(tl.int64)
    sequence, start = tl.load(entry + 1).to(tl.int64), tl.load(entry + 2).to(tl.int64)
    return head, tl.load(entry), sequence, start, tl.load(entry + 3), tl.load(entry + 4)


@triton.jit
def load_rows(
    base: Pointer, stride: Scalar, first: Scalar, end: Scalar, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> Tile:
    """ROWS rows from `first`, as a tile that a dot accepts: zero from row `end` on and past WIDTH."""
    row = tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, padded(WIDTH))[None, :]
    inside = row < end - first
    if padded(WIDTH) != WIDTH:
        inside = inside & (col < WIDTH)
    return tl.load(base + tl.cast(first, tl.int64) * stride + (row.to(tl.int64) * stride + col), mask=inside, other=0.0)


@triton.jit
def store_rows(base: Pointer, stride: Scalar, first: Scalar, end: Scalar, values: Tile, WIDTH: tl.constexpr) -> None:
    row = first + tl.arange(0, values.shape[0])[:, None]
    col = tl.arange(0, values.shape[1])[None, :]
    tl.store(base + row.to(tl.int64) * stride + col, values, mask=(row < end) & (col < WIDTH))


@triton.constexpr_function
def padded(width: int) -> int:
    return max(1 << (width - 1).bit_length(), 16)


@triton.jit
def _round_to_tf32(x: Tile) -> Tile:
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)  # the carry would turn some NaNs into zero


@triton.jit
def dot(a: Tile, b: Tile, total: Tile, TF32: tl.constexpr) -> Tile:
    """a·b + total (which may be None), accumulated in fp32."""
    if TF32:
        # Tensor cores drop the low bits, and that bias towards zero would add up over the chained products.
        total = tl.dot(_round_to_tf32(a), _round_to_tf32(b), total, input_precision="tf32")
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total
