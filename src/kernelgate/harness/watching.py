"""Provides a dispatch mode that sees the result of each torch operation that a kernel's wrapper makes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .torch_internals import OpOverload, TorchDispatchMode, redispatch_to_backend, tree_leaves

_BUILT_IN_NAMESPACES = ("aten", "prim", "prims", "profiler")


class OperationWatcher(TorchDispatchMode):
    """A dispatch mode that passes each torch operation's result to `on_result`, also inside custom operators."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.has_met_custom_operator = False

    def on_result(self, operation: str, result: Any, keywords: Mapping[str, Any]) -> Any:
        """Inspect a torch operation's result, and return what the caller gets in its place. Subclasses define this."""
        raise NotImplementedError

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let torch.compile compile under this mode. Otherwise it would quietly run the kernel's code eagerly."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """Run an operation and pass its result to `on_result`. For a custom operator, watch what it does inside."""
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            return func(*args, **kwargs)
        is_custom_operator = func.namespace not in _BUILT_IN_NAMESPACES
        self.has_met_custom_operator |= is_custom_operator
        if is_custom_operator and not types and (device_type := self._dispatch_device_type((args, kwargs))):
            # A custom operator allocates inside itself, where modes are normally off.
            with self:
                return redispatch_to_backend(func, device_type, args, kwargs)
        return self.on_result(func.overloadpacket.__name__, func(*args, **kwargs), kwargs)

    def _dispatch_device_type(self, arguments: object) -> str | None:
        """Return the device type, such as "cuda" or "cpu", whose implementation of an operator these arguments select.

        That is this mode's own device if any tensor among them is on it, and "cpu" if all are on the CPU. Return None
        if there is no tensor among them, or one on any other device.
        """
        device_types = {leaf.device.type for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)}
        if not device_types or not device_types <= {"cpu", self._device.type}:
            return None
        return self._device.type if len(device_types) > 1 else device_types.pop()
