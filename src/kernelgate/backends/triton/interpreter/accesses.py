"""Wraps the interpreter's loads, stores and atomics, and shows each to the functions that subscribe."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..threads import AccessKind


@dataclass(slots=True)
class Access:
    """A load, store or atomic operation that a kernel is about to make. Its tensors are the interpreter's handles."""

    kind: AccessKind
    # The interpreter's builder, which knows the grid and the running program.
    builder: Any
    # A subscriber may replace the pointers and the mask. A compare-and-swap has None for a mask.
    pointers: Any
    mask: Any
    # What a store writes, or the operand of an atomic operation.
    values: Any = None
    is_volatile: bool = False
    # A subscriber may set this, to be given the value that a load or an atomic operation returns.
    on_loaded: Callable[[Any], None] | None = None
    # That value, once the access has been made.
    loaded: Any = None

    def active_elements(self) -> np.ndarray:
        """Return an array of the pointers' shape that is true where the access is not masked off."""
        mask = True if self.mask is None else self.mask.data
        return np.broadcast_to(mask, self.pointers.data.shape)


Subscriber = Callable[[Access], None]

# The newest is first.
_subscribers: list[Subscriber] = []


def subscribe(subscriber: Subscriber) -> None:
    """Call a function before each memory access of an interpreted kernel, ahead of earlier subscribers."""
    _subscribers.insert(0, subscriber)


@contextmanager
def subscribed(subscriber: Subscriber) -> Iterator[None]:
    """Inside the block, call a function before each memory access of an interpreted kernel."""
    subscribe(subscriber)
    try:
        yield
    finally:
        _subscribers.remove(subscriber)


@contextmanager
def subscribed_alone(subscriber: Subscriber) -> Iterator[None]:
    """Inside the block, show each memory access to this function, and to no other subscriber."""
    others = list(_subscribers)
    _subscribers[:] = [subscriber]
    try:
        yield
    finally:
        _subscribers[:] = others


def install(interpreter: Any) -> None:
    """Patch the loads, stores and atomics of Triton's interpreter to call the registered callbacks beforehand."""
    builder_class = interpreter.InterpreterBuilder
    wrappers = {
        "create_masked_load": _wrap_load,
        "create_masked_store": _wrap_store,
        "create_atomic_rmw": _wrap_read_modify_write,
        "create_atomic_cas": _wrap_compare_and_swap,
    }
    for name, wrap in wrappers.items():
        if hasattr(builder_class, name):  # otherwise the guard refuses the features that need the method
            setattr(builder_class, name, wrap(getattr(builder_class, name)))
    # Before Triton 3.9, block pointers and descriptors pass a bare array where every other access has a handle.
    for name in ("BlockPointerHandle", "TensorDescHandle"):
        if owner := getattr(interpreter, name, None):
            owner.materialize_pointers = _with_mask_as_handle(owner.materialize_pointers, interpreter)


def _notify_subscribers(access: Access) -> None:
    """Pass a memory access to each subscriber, the newest first."""
    for subscriber in _subscribers:
        subscriber(access)


def _deliver(access: Access, loaded: Any) -> Any:
    """Note the value that an access has loaded, pass it to the subscriber that asked for it, and return it."""
    access.loaded = loaded
    if access.on_loaded:
        access.on_loaded(loaded)
    return loaded


def _wrap_load(load: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the Triton interpreter's `create_masked_load` so that registered callbacks see each load beforehand.

    A callback may replace the load's mask, or ask to be given the loaded value.
    """

    def notify_and_load(builder: Any, pointers: Any, mask: Any, *others: Any, **options: Any) -> Any:
        """Pass an interpreted kernel's load to the registered callbacks, then perform it and return the loaded value.

        A callback may replace the mask, or ask to be given the value.
        """
        is_volatile = options["is_volatile"] if "is_volatile" in options else others[-1]
        access = Access(AccessKind.LOAD, builder, pointers, mask, is_volatile=is_volatile)
        _notify_subscribers(access)
        return _deliver(access, load(builder, access.pointers, access.mask, *others, **options))

    return notify_and_load


def _wrap_store(store: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `create_masked_store` so that subscribers see each store before it is made."""

    def notify_and_store(builder: Any, pointers: Any, values: Any, mask: Any, *others: Any, **options: Any) -> Any:
        """Show a store to the subscribers, and then make it."""
        access = Access(AccessKind.STORE, builder, pointers, mask, values)
        _notify_subscribers(access)
        return store(builder, access.pointers, values, access.mask, *others, **options)

    return notify_and_store


def _wrap_read_modify_write(update: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `create_atomic_rmw` so that subscribers see each atomic update before it is made."""

    def notify_and_update(builder: Any, operation: Any, pointers: Any, values: Any, mask: Any, *others: Any) -> Any:
        """Show an atomic read-modify-write to the subscribers, and then make it."""
        access = Access(AccessKind.ATOMIC, builder, pointers, mask, values)
        _notify_subscribers(access)
        return _deliver(access, update(builder, operation, access.pointers, values, access.mask, *others))

    return notify_and_update


def _wrap_compare_and_swap(swap: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `create_atomic_cas` so that subscribers see each compare-and-swap before it is made."""

    def notify_and_swap(builder: Any, pointers: Any, expected: Any, values: Any, *others: Any) -> Any:
        """Show an atomic compare-and-swap to the subscribers, and then make it."""
        access = Access(AccessKind.ATOMIC, builder, pointers, mask=None, values=values)
        _notify_subscribers(access)
        return _deliver(access, swap(builder, access.pointers, expected, values, *others))

    return notify_and_swap


def _with_mask_as_handle(materialize: Callable[..., Any], interpreter: Any) -> Callable[..., Any]:
    """Wrap `materialize_pointers` so that the mask which it returns is always a `TensorHandle`."""

    def materialize_pointers(*args: Any) -> tuple[Any, Any]:
        """Return the pointers and the mask of a block pointer or a descriptor, both as handles."""
        pointers, mask = materialize(*args)
        if not isinstance(mask, interpreter.TensorHandle):
            mask = interpreter.TensorHandle(mask, interpreter.tl.int1)
        return pointers, mask

    return materialize_pointers
