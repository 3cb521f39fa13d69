"""Finds loads from outside any tensor. One counts only if its value has an effect: the compiler drops the rest."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

# An empty tensor's address is zero, and nothing is mapped this close to it.
_NULL_PAGES = 4 << 20
_EFFECTS = ("store", "atomic", "scatter", "descriptor_reduce", "print", "__bool__", "__index__")

# Reports a stray load.
Report = Callable[[], None]


class EmptyRead(Exception):
    """A kernel used what it loaded from an empty tensor."""


@dataclass
class _Watch:
    is_stray: Callable[[np.ndarray], bool] | None = None
    on_use: Callable[[np.ndarray], None] = lambda _: None
    has_empty_argument: bool = False
    # What follows values through a launch. It slows every operation, so it waits for the first stray load.
    followers: ExitStack = field(default_factory=ExitStack)
    is_following: bool = False


_watch = _Watch()


def install(interpreter: Any) -> None:
    builder, handle, tl = interpreter.InterpreterBuilder, interpreter.TensorHandle, interpreter.tl
    load = builder.create_masked_load

    def create_masked_load(self: Any, pointers: Any, mask: Any, *others: Any, **options: Any) -> Any:
        reports: list[Report] = []
        if _watch.has_empty_argument or _watch.is_stray:
            lanes = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
            if _watch.has_empty_argument and (null := lanes & (pointers.data < _NULL_PAGES)).any():
                reports, mask = [_report_empty_read], handle(lanes & ~null, tl.int1)
            elif _watch.is_stray and _watch.is_stray(addresses := pointers.data[lanes]):
                reports = [partial(_watch.on_use, addresses)]
        value = load(self, pointers, mask, *others, **options)
        if reports:
            _follow_values(interpreter)
            _mark(value, set(reports))
        return value

    def with_a_handle_for_its_mask(materialize: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> tuple[Any, Any]:
            pointers, mask = materialize(*args)
            return pointers, mask if isinstance(mask, handle) else handle(mask, tl.int1)

        return call

    builder.create_masked_load = create_masked_load
    # Before Triton 3.9, block pointers and descriptors pass a bare array where every other access has a handle.
    for owner in filter(None, (getattr(interpreter, it, None) for it in ("BlockPointerHandle", "TensorDescHandle"))):
        owner.materialize_pointers = with_a_handle_for_its_mask(owner.materialize_pointers)


@contextmanager
def launching(arguments: Sequence[Any]) -> Iterator[None]:
    _watch.has_empty_argument = any(isinstance(each, torch.Tensor) and not each.numel() for each in arguments)
    try:
        with _watch.followers:
            yield
    finally:
        _watch.is_following = False


@contextmanager
def watching_loads(is_stray: Callable[[np.ndarray], bool], on_use: Callable[[np.ndarray], None]) -> Iterator[None]:
    """Ask about the addresses of each load, and report those of a stray one once its value has an effect."""
    with patch.multiple(_watch, is_stray=is_stray, on_use=on_use):
        yield


def _follow_values(interpreter: Any) -> None:
    """For the rest of the launch, pass the marks of each operation's operands on to its result."""
    if _watch.is_following:
        return
    _watch.is_following, builder = True, interpreter.InterpreterBuilder
    operations = [(builder, name) for name in vars(builder) if name.startswith("create_")]
    operations += [(interpreter.ReduceScanOpInterface, "apply")]
    operations += [(interpreter.tl.tensor, name) for name in ("__bool__", "__index__")]
    for owner, name in operations:
        has_effect = any(word in name for word in _EFFECTS)
        _watch.followers.enter_context(patch.object(owner, name, _following(getattr(owner, name), has_effect)))


def _following(operation: Callable[..., Any], has_effect: bool) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        reports = {report for holder in _holders(args) for report in getattr(holder, "stray_loads", ())}
        for report in reports if has_effect else ():
            report()
        result = operation(*args, **kwargs)
        if reports and not has_effect:
            _mark(result, reports)
        return result

    return call


def _mark(value: Any, reports: set[Report]) -> None:
    for holder in _holders(value):
        holder.stray_loads = reports | getattr(holder, "stray_loads", set())


def _holders(value: Any) -> Iterator[Any]:
    """Yield the interpreter's handles in a value."""
    if isinstance(value, tuple | list) or type(value).__name__ == "tuple":  # or Triton's own
        for each in value:
            yield from _holders(each)
    elif type(value := getattr(value, "handle", value)).__name__.endswith("Handle"):
        yield value


def _report_empty_read() -> None:
    raise EmptyRead("it uses a value that it loads from an empty tensor")
