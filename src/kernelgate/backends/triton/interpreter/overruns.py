"""Keeps a store that runs over the edge of a tensor from corrupting the process, where no guard zones catch it.

On a GPU such a store usually lands in the allocator's pool. In the interpreter it lands in the heap, and the process
crashes or hangs at some later time, which may be in another test.
"""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from ....patching import patched
from ..guard import internal
from . import accesses
from .accesses import Access, AccessKind


@dataclass
class _Launch:
    """A kernel launch that is under way."""

    kernel_name: str
    arguments: Sequence[Any]

    @cached_property
    def argument_storages(self) -> set[range]:
        """The addresses that the launch's tensor arguments take up."""
        return _list_storages(self.arguments)

    @cached_property
    def live_storages(self) -> set[range]:
        """The addresses of all the tensors of the process, which a kernel may reach by a table of pointers."""
        return _list_storages(gc.get_objects())


@dataclass
class _State:
    """What the interpreter is running."""

    launch: _Launch = field(default_factory=lambda: _Launch("", ()))


_state = _State()


@contextmanager
def tracking_launch(kernel_name: str, arguments: Sequence[Any]) -> Iterator[None]:
    """Note the arguments of the one interpreted launch that the block makes."""
    with patched(_state, launch=_Launch(kernel_name, arguments)):
        yield


@contextmanager
def contained() -> Iterator[set[str]]:
    """Inside the block, leave out the part of a store that overruns a tensor, and yield the names of such kernels."""
    kernel_names: set[str] = set()
    with accesses.subscribed(partial(_contain_overrun, kernel_names)):
        yield kernel_names


def _contain_overrun(kernel_names: set[str], access: Access) -> None:
    """Mask off what a store writes outside the launch's arguments, if it writes both to one and to no tensor at all."""
    if access.kind is AccessKind.LOAD or access.mask is None:
        return
    launch, addresses = _state.launch, access.pointers.data
    active = access.active_elements().astype(bool)
    written = addresses[active]
    if not written.size:
        return
    lowest, highest = int(written.min()), int(written.max())
    if any(lowest in storage and highest in storage for storage in launch.argument_storages):
        return
    inside = active & _are_within(addresses, launch.argument_storages)
    outside = addresses[active & ~inside]
    if not inside.any() or not outside.size or _are_within(outside, launch.live_storages).all():
        return
    kernel_names.add(launch.kernel_name)
    interpreter = internal("runtime.interpreter")
    access.mask = interpreter.TensorHandle(inside, interpreter.tl.int1)


def _are_within(addresses: np.ndarray, storages: Iterable[range]) -> np.ndarray:
    """Return an array that is true for each address which lies in one of the storages."""
    within = np.zeros(addresses.shape, dtype=bool)
    for storage in storages:
        within |= (addresses >= storage.start) & (addresses < storage.stop)
    return within


def _list_storages(values: Iterable[Any]) -> set[range]:
    """Return the range of addresses behind each of these values that is a tensor with memory of its own."""
    storages = set()
    for value in values:
        if issubclass(type(value), torch.Tensor):  # `isinstance` would wake lazy modules and proxies
            with suppress(RuntimeError):  # as for a sparse or a fake tensor
                storage = value.untyped_storage()
                storages.add(range(storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
    return storages
