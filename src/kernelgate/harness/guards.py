"""Detects a kernel's out-of-bounds accesses and unwritten outputs.

Every tensor that the kernel is given or allocates gets a guard zone on each side, and uninitialised ones are poisoned.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .blame import synchronize
from .inputs import bytes_of, view_like
from .watching import OperationWatcher

# Repeated, these bytes read as NaN (or -1), and as a large finite number, in every dtype. A maximum ignores NaN.
NAN, LARGE = 0xFF, 0x7B

_MIN_ZONE_BYTES, _MAX_ZONE_BYTES = 256 << 10, 16 << 20
_ALIGNMENT = 512
_BYTES_BETWEEN_SWEEPS = 1 << 30
_BEFORE, _AFTER = "before the start", "past the end"

# The torch operations that allocate their result.
_UNINITIALISED = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"})
_INITIALISED = frozenset(
    {"clone", "_to_copy"}
    | {"zeros", "zeros_like", "new_zeros"}
    | {"ones", "ones_like", "new_ones"}
    | {"full", "full_like", "new_full"}
)


@dataclass(frozen=True)
class FillBytes:
    """The byte that fills the guard zones, and the byte that fills uninitialised allocations."""

    zones: int = NAN
    allocations: int = NAN


@dataclass
class _GuardedBuffer:
    """The memory of one tensor, between two guard zones."""

    name: str
    data: torch.Tensor
    zone_bytes: int
    # Set if the kernel allocated the tensor, and was not given it.
    allocation: weakref.ref[torch.Tensor] | None = None

    @property
    def zones(self) -> dict[str, torch.Tensor]:
        """Return the padding on each side of the tensor's memory, under the keys "before the start" and "past the end".

        The padding is filled with a known byte, so that an out-of-bounds write shows.
        """
        return {_BEFORE: self.data[: self.zone_bytes], _AFTER: self.data[-self.zone_bytes :]}

    @property
    def is_dead(self) -> bool:
        """Return whether this is an allocation of the kernel's whose tensor has been freed."""
        return self.allocation is not None and self.allocation() is None


class Guards(OperationWatcher):
    """A dispatch mode that puts guard zones around the tensors allocated under it, and around the copies of `clone`."""

    def __init__(self, device: torch.device, fills: FillBytes) -> None:
        super().__init__(device)
        self.stray_bytes = 0
        self._fills = fills
        self._buffers: list[_GuardedBuffer] = []
        self._bytes_since_sweep = 0
        self._stray_writes: list[str] = []
        # The buffers whose zones were read, by their address and the zone's side.
        self._stray_reads: dict[tuple[int, str], _GuardedBuffer] = {}

    def clone(self, name: str, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        """Return a copy of an input's storage with padding on both sides, in which out-of-bounds accesses are detected.

        `name` is what messages call the input. A storage that is empty or on another device is copied without padding.
        """
        if storage.device != self._device or not storage.nbytes():
            return storage.clone()
        return self._allocate(name, storage.nbytes(), contents=storage)

    def is_in_guard_zone(self, addresses: np.ndarray) -> bool:
        """Return whether any of these addresses is out of bounds, in the padding that was put around a tensor."""
        return bool(self._find_zones_containing(addresses))

    def record_load(self, addresses: np.ndarray) -> None:
        """Record an out-of-bounds read if any address that a kernel loads from is in the padding around a tensor."""
        self._stray_reads |= self._find_zones_containing(addresses)

    def release(self, results: Mapping[str, torch.Tensor]) -> tuple[list[str], list[str]]:
        """Free the padded tensors, and return two lists of messages: the kernel's out-of-bounds writes, and its reads.

        `results` holds the kernel's output tensors by name, so that a message can call an allocation by that name.
        """
        names = {tensor.untyped_storage().data_ptr(): name for name, tensor in results.items()}
        for buffer in self._buffers:
            if buffer.allocation is not None:
                buffer.name = names.get(buffer.data.data_ptr() + buffer.zone_bytes, buffer.name)
        self._record_stray_writes(self._buffers)
        reads = [f"{side} of {buffer.name}" for (_, side), buffer in self._stray_reads.items()]
        self._buffers, self._stray_reads = [], {}
        return self._stray_writes, reads

    def on_result(self, operation: str, result: Any, keywords: Mapping[str, Any]) -> Any:
        """Return a torch operation's result, moved into padded memory if it is a newly allocated tensor.

        The padding reveals out-of-bounds accesses. An uninitialised tensor is also filled with a marker such as NaN,
        which reveals the elements that the kernel never writes. `keywords` are the operation's keyword arguments.
        """
        is_allocation = operation in _UNINITIALISED or operation in _INITIALISED
        if not (is_allocation and type(result) is torch.Tensor and result.layout == torch.strided):
            return result
        storage = result.untyped_storage()
        if result.device != self._device or not storage.nbytes() or result.is_quantized or keywords.get("pin_memory"):
            return result
        self._sweep_if_due(storage.nbytes())
        contents = storage if operation in _INITIALISED else None
        guarded_storage = self._allocate(f"an allocation of shape {tuple(result.shape)}", storage.nbytes(), contents)
        if contents is None and self._fills.allocations != self._fills.zones:
            bytes_of(guarded_storage).fill_(self._fills.allocations)
        guarded = view_like(guarded_storage, like=result)
        self._buffers[-1].allocation = weakref.ref(guarded)
        return guarded

    def _find_zones_containing(self, addresses: np.ndarray) -> dict[tuple[int, str], _GuardedBuffer]:
        """Return the padded buffers that these addresses overrun: those with one of the addresses in their padding.

        Each key is the buffer's own address and the side that was hit, "before the start" or "past the end".
        """
        if not addresses.size:
            return {}
        lowest, highest = int(addresses.min()), int(addresses.max())
        found = {}
        for buffer in self._buffers:
            start = buffer.data.data_ptr()
            end = start + buffer.data.nbytes
            for side, zone_start in ((_BEFORE, start), (_AFTER, end - buffer.zone_bytes)):
                zone_end = zone_start + buffer.zone_bytes
                may_overlap = lowest < zone_end and highest >= zone_start
                if may_overlap and ((addresses >= zone_start) & (addresses < zone_end)).any():
                    found[start, side] = buffer
        return found

    def _allocate(self, name: str, size: int, contents: torch.UntypedStorage | None) -> torch.UntypedStorage:
        """Return a new storage of `size` bytes with padding on both sides, which reveals out-of-bounds accesses.

        It holds a copy of `contents`, or else the byte that fills the padding. `name` is what messages call it.
        """
        zone_bytes = min(max(size, _MIN_ZONE_BYTES), _MAX_ZONE_BYTES) // _ALIGNMENT * _ALIGNMENT
        data = torch.full((size + 2 * zone_bytes,), self._fills.zones, dtype=torch.uint8, device=self._device)
        self._buffers.append(_GuardedBuffer(name, data, zone_bytes))
        # A storage of its own, since some code takes a fresh tensor's offset to be zero.
        storage = data.untyped_storage()[zone_bytes : zone_bytes + size]
        return storage if contents is None else storage.copy_(contents)

    def _sweep_if_due(self, size: int) -> None:
        """Count an allocation of `size` bytes, and after each gigabyte, free the padded buffers whose tensors are gone.

        Their padding is first checked for out-of-bounds writes. Without this, a loop that makes temporaries would fill
        the device.
        """
        self._bytes_since_sweep += size + 2 * _MIN_ZONE_BYTES
        if self._bytes_since_sweep > _BYTES_BETWEEN_SWEEPS:
            self._bytes_since_sweep = 0
            dead = {id(buffer): buffer for buffer in self._buffers if buffer.is_dead}
            self._record_stray_writes(list(dead.values()))
            self._buffers = [buffer for buffer in self._buffers if id(buffer) not in dead]

    def _record_stray_writes(self, buffers: Sequence[_GuardedBuffer]) -> None:
        """Record an out-of-bounds write for each side of these buffers whose padding has been overwritten."""
        if not buffers:
            return
        synchronize()
        # Nearly always nothing was written, which one comparison of whole words shows.
        every_zone = torch.cat([zone for buffer in buffers for zone in buffer.zones.values()])
        fill_word = int.from_bytes([self._fills.zones] * 8, signed=True)
        if not (every_zone.view(torch.int64) != fill_word).any():
            return
        for buffer in buffers:
            for side, zone in buffer.zones.items():
                if count := int((zone != self._fills.zones).sum()):
                    self.stray_bytes += count
                    self._stray_writes.append(f"{count:,} bytes {side} of {buffer.name}")
