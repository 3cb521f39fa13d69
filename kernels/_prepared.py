"""Calls that are worked out once, since a small one spends longer on the host than on the GPU."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch
import triton

from ._launch import device_of

Prepared = TypeVar("Prepared")

_MOST_KEPT = 1024


def once_for_each_form(prepare: Callable[..., Prepared]) -> Callable[..., Prepared]:
    """Remember a function's result for its arguments. Tensors count by their form, so it must keep none of them."""
    kept: dict[tuple[Any, ...], Prepared] = {}

    @wraps(prepare)
    def recall(*arguments: Any) -> Prepared:
        key = tuple(
            [
                (it.shape, it.stride(), it.dtype, it.device, it.data_ptr() & 15) if isinstance(it, torch.Tensor) else it
                for it in arguments
            ]
        )
        try:
            return kept[key]
        except KeyError:
            pass
        if len(kept) >= _MOST_KEPT:
            kept.clear()
        kept[key] = prepared = prepare(*arguments)
        return prepared

    return recall


class Launch:
    """A kernel with its grid and all but its leading arguments, which are tensors that must keep their form.

    The first call goes through Triton. Later ones skip its search for the compiled kernel, which is most of the time.
    """

    def __init__(self, kernel: Any, programs: int, *scalars: Any, **named: Any) -> None:
        self._kernel, self._programs, self._scalars, self._named = kernel, programs, scalars, named
        self._rest = (*scalars, *(named[name] for name in kernel.arg_names if name in named))
        self._compiled: Any = None

    def __call__(self, *tensors: Any) -> None:
        compiled = self._compiled
        if (
            compiled is None
            or self._kernel.hash != self._source
            or torch.cuda.current_device() != self._device
            or _launches_are_watched()
        ):
            self._through_triton(tensors)
            return
        addresses = [it.data_ptr() if isinstance(it, torch.Tensor) else it for it in tensors]
        place = self._programs, 1, 1, self._current_stream(self._device)
        compiled.run(*place, compiled.function, compiled.packed_metadata, None, None, None, *addresses, *self._rest)

    def _through_triton(self, tensors: tuple[Any, ...]) -> None:
        if not self._programs:
            return
        with device_of(tensors[0]):
            compiled = self._kernel[(self._programs,)](*tensors, *self._scalars, **self._named)
        if tensors[0].is_cuda and isinstance(self._kernel, triton.JITFunction):
            self._source, self._device = self._kernel.hash, tensors[0].get_device()
            self._current_stream = triton.runtime.driver.active.get_current_stream
            self._compiled = compiled


def _launches_are_watched() -> bool:
    """Whether a profiler has hooked Triton's launches, or a tool has wrapped them."""
    is_wrapped = triton.JITFunction.run.__module__ != triton.JITFunction.__module__
    return is_wrapped or bool(getattr(hook := triton.knobs.runtime.launch_enter_hook, "calls", hook))
