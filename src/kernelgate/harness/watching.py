"""A dispatch mode that sees the result of each torch operation that a kernel's wrapper makes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def after(self, operation: str, result: Any, keywords: Mapping[str, Any]) -> Any:
        """See an operation's result, and return what the caller gets in its place."""
        raise NotImplementedError

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # else torch.compile would quietly run eager code in the kernel's place

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        if func.namespace not in ("aten", "prim", "prims", "profiler") and not types:
            devices = {leaf.device.type for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
            if devices and devices <= {"cpu", self._device.type}:
                # A custom operator allocates inside itself, where modes are normally off.
                backend = getattr(
                    torch._C.DispatchKey, (self._device.type if len(devices) > 1 else devices.pop()).upper()
                )
                with self:
                    return func.redispatch(torch._C.DispatchKeySet(backend), *args, **kwargs)
        return self.after(func.overloadpacket.__name__, func(*args, **kwargs), kwargs)
