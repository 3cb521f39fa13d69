"""Lets the host's autocast serve as the GPU's, for the stand-in. The two cast different operations."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

# What CUDA's autocast runs in float32, and in the narrow type, where the host's leaves the inputs as they are.
_IN_FLOAT32 = (
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv", "exp", "expm1", "log", "log10", "log1p", "log2", "pow"),
    *("reciprocal", "rsqrt", "softplus", "softmax", "log_softmax", "logsumexp", "sum", "cumsum", "cumprod"),
    *("layer_norm", "native_layer_norm", "group_norm", "rms_norm", "norm", "renorm", "dist", "cosine_similarity"),
)
_NARROWED = ("addmv", "addr", "mv")
_HOSTS_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    begin, enter, leave = torch.autocast.__init__, torch.autocast.__enter__, torch.autocast.__exit__
    is_enabled, dtype_of = torch.is_autocast_enabled, torch.get_autocast_dtype
    # For each autocast block that is open, whether it was meant for the GPU.
    blocks: list[bool] = []

    def begun(context: Any, device_type: str, dtype: torch.dtype | None = None, *args: Any, **kwargs: Any) -> None:
        context.is_for_the_gpu = _on_the_host(device_type) != device_type
        if context.is_for_the_gpu:
            dtype = dtype or torch.float16
        begin(context, _on_the_host(device_type), dtype, *args, **kwargs)

    def entered(context: Any) -> Any:
        blocks.append(getattr(context, "is_for_the_gpu", False))
        return enter(context)

    def left(context: Any, *exception: Any) -> Any:
        blocks.pop()
        return leave(context, *exception)

    with ExitStack() as patches:
        patches.enter_context(patch.multiple(torch.autocast, __init__=begun, __enter__=entered, __exit__=left))
        patches.enter_context(
            patch.multiple(
                torch,
                is_autocast_enabled=lambda device_type="cuda": is_enabled(_on_the_host(device_type)),
                get_autocast_dtype=lambda device_type: dtype_of(_on_the_host(device_type)),
                get_autocast_gpu_dtype=lambda: dtype_of("cpu"),
            )
        )
        library = patches.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for operation in _cast_only_on_a_gpu():
            library.impl(operation, _casting(operation, blocks), "AutocastCPU")
        yield


def _on_the_host(device_type: str) -> str:
    return "cpu" if str(device_type).startswith("cuda") else device_type


def _cast_only_on_a_gpu() -> Iterator[Any]:
    for name in (*_IN_FLOAT32, *_NARROWED):
        packet = getattr(torch.ops.aten, name)
        for operation in (getattr(packet, overload) for overload in packet.overloads()):
            if not torch._C._dispatch_has_kernel(operation.name()):  # it exists only in TorchScript
                continue
            if _has_kernel(operation.name(), "AutocastCUDA") and not _has_kernel(operation.name(), "AutocastCPU"):
                yield operation


def _casting(operation: Any, blocks: list[bool]) -> Callable[..., Any]:
    def cast(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.dtype == torch.float64:
            return value
        return value.to(torch.get_autocast_dtype("cpu") if operation._opname in _NARROWED else torch.float32)

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_HOSTS_KEY):
            if blocks and blocks[-1]:
                args = tuple(map(cast, args))
            return operation(*args, **kwargs)

    return run
