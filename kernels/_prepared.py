"""Work out each launch once and cache it, since a small call spends longer on the host than on the GPU."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch
import triton

from ._launch import device_guard

Prepared = TypeVar("Prepared")

_MAX_CACHE_ENTRIES = 1024


def cache_by_tensor_metadata(prepare: Callable[..., Prepared]) -> Callable[..., Prepared]:
    """Cache a function's results by its arguments, where a tensor counts only by its metadata.

    That is its shape, strides, dtype, device and alignment to 16 bytes. A result must therefore hold no tensor.
    """
    cache: dict[tuple[Any, ...], Prepared] = {}

    @wraps(prepare)
    def cached_prepare(*arguments: Any) -> Prepared:
        """Return the cached result for arguments like these, computing it on the first call."""
        # Written out in place, since a helper call for each argument would slow every launch.
        key = tuple(
            [
                (arg.shape, arg.stride(), arg.dtype, arg.device, arg.data_ptr() & 15)
                if isinstance(arg, torch.Tensor)
                else arg
                for arg in arguments
            ]
        )
        try:
            return cache[key]
        except KeyError:
            pass
        if len(cache) >= _MAX_CACHE_ENTRIES:
            cache.clear()
        cache[key] = prepared = prepare(*arguments)
        return prepared

    return cached_prepare


class PreparedLaunch:
    """A kernel with its grid and all its arguments but the leading tensors, whose metadata must never change.

    The first call goes through Triton. Later ones skip its search for the compiled kernel, which is most of the time.
    """

    def __init__(self, kernel: Any, programs: int, *positional: Any, **named: Any) -> None:
        """Store a launch of `programs` programs. `named` has the kernel's last arguments, and any launch options."""
        self._kernel = kernel
        self._programs = programs
        self._positional = positional
        self._named = named
        self._fixed_arguments = (*positional, *[named[name] for name in kernel.arg_names if name in named])
        self._compiled: Any = None

    def __call__(self, *tensors: Any) -> None:
        """Launch the kernel on these tensors: directly if the compiled kernel is known, or else through Triton."""
        compiled = self._compiled
        if (
            compiled is None
            or self._kernel.hash != self._source_hash
            or torch.cuda.current_device() != self._device
            or _is_launch_hooked()
        ):
            self._launch_through_triton(tensors)
            return
        addresses = [arg.data_ptr() if isinstance(arg, torch.Tensor) else arg for arg in tensors]
        compiled.run(
            self._programs,
            1,
            1,
            self._current_stream(self._device),
            compiled.function,
            compiled.packed_metadata,
            None,  # the launch's metadata, which only hooks read
            None,  # the hook before the launch
            None,  # the hook after it
            *addresses,
            *self._fixed_arguments,
        )

    def _launch_through_triton(self, tensors: tuple[Any, ...]) -> None:
        """Launch the kernel in the usual way, and on a GPU, remember the compiled kernel for later calls."""
        if not self._programs:
            return
        with device_guard(tensors[0]):
            compiled = self._kernel[(self._programs,)](*tensors, *self._positional, **self._named)
        if tensors[0].is_cuda and isinstance(self._kernel, triton.JITFunction):
            self._source_hash = self._kernel.hash
            self._device = tensors[0].get_device()
            self._current_stream = triton.runtime.driver.active.get_current_stream
            self._compiled = compiled


def _is_launch_hooked() -> bool:
    """Return whether a profiler has hooked Triton's launches, or a tool has wrapped `JITFunction.run`."""
    if triton.JITFunction.run.__module__ != triton.JITFunction.__module__:
        return True
    hook = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))
