"""Finds loads from outside any tensor. One counts only if its value has an effect, since the compiler drops the rest.

The value of a stray load is tainted, and so is all that is computed from it. The load is reported once a tainted value
reaches an operation with an effect, such as a store or a branch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from ....patching import patched
from . import accesses
from .accesses import Access, AccessKind

# An empty tensor's address is zero, and nothing is mapped this close to it.
_NULL_PAGES = 4 << 20
# An operation has an effect if its name holds one of these.
_EFFECTS = ("store", "atomic", "scatter", "descriptor_reduce", "print", "__bool__", "__index__")

# Reports one stray load. A tainted value holds a set of these.
Reporter = Callable[[], None]


class EmptyRead(Exception):
    """A kernel used what it loaded from an empty tensor."""


@dataclass
class _StrayLoadState:
    """What is being looked for, and whether taint is being propagated in the running launch."""

    is_stray: Callable[[np.ndarray], bool] | None = None
    on_use: Callable[[np.ndarray], None] = lambda _: None
    has_empty_argument: bool = False
    # The patches that propagate taint. They slow every operation, so they wait for a launch's first stray load.
    taint_patches: ExitStack = field(default_factory=ExitStack)
    is_propagating: bool = False


_state = _StrayLoadState()


def install(interpreter: Any) -> None:
    """Have every interpreted load checked for addresses in an empty tensor, or outside any tensor."""
    accesses.subscribe(partial(_check_load, interpreter))


@contextmanager
def tracking_launch(arguments: Sequence[Any]) -> Iterator[None]:
    """Set up the detection of out-of-bounds loads for the one interpreted kernel launch that the block makes.

    On entry, note whether any of the launch's `arguments` is an empty tensor. On exit, remove the patches that follow
    the values of such loads through the kernel.
    """
    _state.has_empty_argument = any(isinstance(value, torch.Tensor) and not value.numel() for value in arguments)
    try:
        with _state.taint_patches:
            yield
    finally:
        _state.is_propagating = False


@contextmanager
def watching_stray_loads(
    is_stray: Callable[[np.ndarray], bool], on_use: Callable[[np.ndarray], None]
) -> Iterator[None]:
    """Inside the block, detect out-of-bounds loads in interpreted kernels whose values are really used.

    `is_stray` is given each load's addresses, and says whether it is out of bounds. `on_use` is given the addresses of
    such a load once its value reaches a store, a branch or another side effect.
    """
    with patched(_state, is_stray=is_stray, on_use=on_use):
        yield


def _check_load(interpreter: Any, access: Access) -> None:
    """If a memory access is an out-of-bounds load, arrange to mark its value so that any later use is reported.

    Reads of an empty tensor are also masked off, since they would crash the process.
    """
    if access.kind is not AccessKind.LOAD or not (_state.has_empty_argument or _state.is_stray):
        return
    active = access.active_elements().astype(bool)
    if _state.has_empty_argument:
        reads_null = active & (access.pointers.data < _NULL_PAGES)
        if reads_null.any():
            access.mask = interpreter.TensorHandle(active & ~reads_null, interpreter.tl.int1)
            access.on_loaded = partial(_taint_loaded_value, interpreter, _raise_empty_read)
            return
    if _state.is_stray:
        addresses = access.pointers.data[active]
        if _state.is_stray(addresses):
            access.on_loaded = partial(_taint_loaded_value, interpreter, partial(_state.on_use, addresses))


def _taint_loaded_value(interpreter: Any, reporter: Reporter, value: Any) -> None:
    """Mark the value of an out-of-bounds load, so that `reporter` is called if it ever affects a store or a branch."""
    _start_propagating_taint(interpreter)
    _taint(value, {reporter})


def _start_propagating_taint(interpreter: Any) -> None:
    """Patch the interpreter's operations, for the rest of the launch, to follow values from out-of-bounds loads.

    A result computed from such a value is marked too, and a side effect such as a store reports the load.
    """
    if _state.is_propagating:
        return
    _state.is_propagating = True
    builder_class = interpreter.InterpreterBuilder
    operations = [(builder_class, name) for name in vars(builder_class) if name.startswith("create_")]
    operations += [(interpreter.ReduceScanOpInterface, "apply")]
    operations += [(interpreter.tl.tensor, name) for name in ("__bool__", "__index__")]
    for owner, name in operations:
        has_effect = any(word in name for word in _EFFECTS)
        wrapper = _with_taint_tracking(getattr(owner, name), has_effect)
        _state.taint_patches.enter_context(patched(owner, **{name: wrapper}))


def _with_taint_tracking(operation: Callable[..., Any], has_effect: bool) -> Callable[..., Any]:
    """Wrap an operation of Triton's interpreter so that it follows values that come from out-of-bounds loads.

    If an operand is marked as such a value, the load is reported if the operation `has_effect`, as a store or a branch
    does. Otherwise the result is marked too.
    """

    def call_and_track_taint(*args: Any, **kwargs: Any) -> Any:
        """Run the wrapped operation and return its result, following operands that come from out-of-bounds loads.

        An operation with a side effect, such as a store, reports those loads. Any other marks its result as from them.
        """
        reporters: set[Reporter] = set()
        for handle in _handles_in(args):
            reporters.update(getattr(handle, "stray_loads", ()))
        if has_effect:
            for report in reporters:
                report()
        result = operation(*args, **kwargs)
        if reporters and not has_effect:
            _taint(result, reporters)
        return result

    return call_and_track_taint


def _taint(value: Any, reporters: set[Reporter]) -> None:
    """Mark an interpreted kernel's value as derived from out-of-bounds loads, by attaching `reporters` to it.

    Each of those is a callback that reports one load, and is called if the value reaches a side effect such as a store.
    """
    for handle in _handles_in(value):
        handle.stray_loads = reporters | getattr(handle, "stray_loads", set())


def _handles_in(value: Any) -> Iterator[Any]:
    """Yield the data objects of Triton's interpreter, such as `TensorHandle`, in a tensor or a nested sequence."""
    if isinstance(value, tuple | list) or type(value).__name__ == "tuple":  # or Triton's own
        for item in value:
            yield from _handles_in(item)
        return
    handle = getattr(value, "handle", value)
    if type(handle).__name__.endswith("Handle"):
        yield handle


def _raise_empty_read() -> None:
    """Raise the error which says that a kernel used a value from an empty tensor."""
    raise EmptyRead("it uses a value that it loads from an empty tensor")
