"""Guard zones around every tensor that a kernel is given or allocates, and poison in those it leaves uninitialised."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .blame import synchronize
from .inputs import bytes_of, viewing
from .watching import Watcher

# Repeated, these bytes read as NaN (or -1), and as a large finite number, in every dtype. A maximum ignores NaN.
NAN, LARGE = 0xFF, 0x7B

_NARROWEST_ZONE, _WIDEST_ZONE = 256 << 10, 16 << 20
_ALIGNMENT = 512
_MOST_BYTES_OF_TEMPORARIES = 1 << 30
_UNINITIALISED = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"})
_INITIALISED = frozenset(
    {"clone", "_to_copy"}
    | {form.format(value) for value in ("zeros", "ones", "full") for form in ("{}", "{}_like", "new_{}")}
)


@dataclass(frozen=True)
class Fills:
    zones: int = NAN
    allocations: int = NAN


@dataclass
class _Block:
    name: str
    buffer: torch.Tensor
    zone: int
    # For an allocation of the kernel's own.
    tensor: weakref.ref[torch.Tensor] | None = None

    @property
    def zones(self) -> dict[str, torch.Tensor]:
        return {"before the start": self.buffer[: self.zone], "past the end": self.buffer[-self.zone :]}


class Guards(Watcher):
    """Guards the allocations made inside `with`, and the copies made by `clone`."""

    def __init__(self, device: torch.device, fills: Fills) -> None:
        super().__init__(device)
        self._fills = fills
        self._blocks: list[_Block] = []
        self._bytes_since_sweep = 0
        self._writes: list[str] = []
        self.stray_bytes = 0
        self._reads: dict[tuple[int, str], _Block] = {}

    def clone(self, name: str, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        if storage.device != self._device or not storage.nbytes():
            return storage.clone()
        return self._allocate(name, storage.nbytes(), contents=storage)

    def is_stray(self, addresses: np.ndarray) -> bool:
        return bool(self._zones_holding(addresses))

    def note_load(self, addresses: np.ndarray) -> None:
        self._reads |= self._zones_holding(addresses)

    def release(self, results: Mapping[str, torch.Tensor]) -> tuple[list[str], list[str]]:
        """Free the guards, and say where the kernel wrote and read outside a tensor. `results` lend their names."""
        names = {tensor.untyped_storage().data_ptr(): name for name, tensor in results.items()}
        for block in self._blocks:
            if block.tensor is not None:
                block.name = names.get(block.buffer.data_ptr() + block.zone, block.name)
        self._inspect(self._blocks)
        reads = [f"{side} of {block.name}" for (_, side), block in self._reads.items()]
        self._blocks, self._reads = [], {}
        return self._writes, reads

    def after(self, operation: str, result: Any, keywords: Mapping[str, Any]) -> Any:
        is_fresh = operation in _UNINITIALISED or operation in _INITIALISED
        if not (is_fresh and type(result) is torch.Tensor and result.layout == torch.strided):
            return result
        storage = result.untyped_storage()
        if result.device != self._device or not storage.nbytes() or result.is_quantized or keywords.get("pin_memory"):
            return result
        self._sweep(storage.nbytes())
        contents = storage if operation in _INITIALISED else None
        inside = self._allocate(f"an allocation of shape {tuple(result.shape)}", storage.nbytes(), contents)
        if contents is None and self._fills.allocations != self._fills.zones:
            bytes_of(inside).fill_(self._fills.allocations)
        guarded = viewing(inside, like=result)
        self._blocks[-1].tensor = weakref.ref(guarded)
        return guarded

    def _zones_holding(self, addresses: np.ndarray) -> dict[tuple[int, str], _Block]:
        if not addresses.size:
            return {}
        lowest, highest, found = int(addresses.min()), int(addresses.max()), {}
        for block in self._blocks:
            start = block.buffer.data_ptr()
            end = start + block.buffer.nbytes
            for side, first in (("before the start", start), ("past the end", end - block.zone)):
                beyond = first + block.zone
                if lowest < beyond and highest >= first and ((addresses >= first) & (addresses < beyond)).any():
                    found[start, side] = block
        return found

    def _allocate(self, name: str, size: int, contents: torch.UntypedStorage | None) -> torch.UntypedStorage:
        zone = min(max(size, _NARROWEST_ZONE), _WIDEST_ZONE) // _ALIGNMENT * _ALIGNMENT
        block = _Block(
            name, torch.full((size + 2 * zone,), self._fills.zones, dtype=torch.uint8, device=self._device), zone
        )
        self._blocks.append(block)
        # A storage of its own, since some code takes a fresh tensor's offset to be zero.
        inside = block.buffer.untyped_storage()[zone : zone + size]
        return inside if contents is None else inside.copy_(contents)

    def _sweep(self, size: int) -> None:
        """Lets go of dead temporaries, so that a loop of them does not fill the device."""
        self._bytes_since_sweep += size + 2 * _NARROWEST_ZONE
        if self._bytes_since_sweep > _MOST_BYTES_OF_TEMPORARIES:
            self._bytes_since_sweep = 0
            dead = {id(block): block for block in self._blocks if block.tensor is not None and block.tensor() is None}
            self._inspect(list(dead.values()))
            self._blocks = [block for block in self._blocks if id(block) not in dead]

    def _inspect(self, blocks: Sequence[_Block]) -> None:
        if not blocks:
            return
        synchronize()
        every_zone = torch.cat([zone for block in blocks for zone in block.zones.values()])
        if not (every_zone.view(torch.int64) != int.from_bytes([self._fills.zones] * 8, signed=True)).any():
            return
        for block in blocks:
            for side, zone in block.zones.items():
                if count := int((zone != self._fills.zones).sum()):
                    self.stray_bytes += count
                    self._writes.append(f"{count:,} bytes {side} of {block.name}")
