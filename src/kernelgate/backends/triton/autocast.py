"""Emulates CUDA's autocast with the CPU's, for the emulated GPU. The two cast different operations."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...harness import torch_internals
from ...patching import patched

# What CUDA's autocast runs in float32, and in the narrow type, where the CPU's leaves the inputs as they are.
_IN_FLOAT32 = (
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv", "exp", "expm1", "log", "log10", "log1p", "log2", "pow"),
    *("reciprocal", "rsqrt", "softplus", "softmax", "log_softmax", "logsumexp", "sum", "cumsum", "cumprod"),
    *("layer_norm", "native_layer_norm", "group_norm", "rms_norm", "norm", "renorm", "dist", "cosine_similarity"),
)
_NARROWED = ("addmv", "addr", "mv")


@contextmanager
def emulating_cuda_autocast() -> Iterator[None]:
    """Inside the block, make `torch.autocast("cuda")` cast CPU tensors as it would cast CUDA ones."""
    # For each autocast block that is open, whether it was meant for the GPU.
    open_blocks: list[bool] = []
    with (
        _redirecting_autocast_blocks(open_blocks),
        _redirecting_autocast_queries(),
        torch_internals.scoped_library("aten", "IMPL") as library,
    ):
        for operation in _operations_cast_only_by_cuda():
            library.impl(operation, _make_autocast_kernel(operation, open_blocks), "AutocastCPU")
        yield


@contextmanager
def _redirecting_autocast_blocks(open_blocks: list[bool]) -> Iterator[None]:
    """Inside the block, make `torch.autocast("cuda")` turn on the CPU's autocast instead.

    The list `open_blocks` is kept as a stack with a bool for each active autocast context: true if it asked for CUDA.
    """
    original_init = torch.autocast.__init__
    original_enter, original_exit = torch.autocast.__enter__, torch.autocast.__exit__

    def init_block(context: Any, device_type: str, dtype: torch.dtype | None = None, *args: Any, **kwargs: Any) -> None:
        """Initialise an autocast context for the CPU in place of CUDA, keeping CUDA's default of float16."""
        context.is_for_the_gpu = _cpu_in_place_of_cuda(device_type) != device_type
        if context.is_for_the_gpu:
            dtype = dtype or torch.float16
        original_init(context, _cpu_in_place_of_cuda(device_type), dtype, *args, **kwargs)

    def enter_block(context: Any) -> Any:
        """Enter an autocast context, and note whether it was meant for the GPU."""
        open_blocks.append(getattr(context, "is_for_the_gpu", False))
        return original_enter(context)

    def exit_block(context: Any, *exception: Any) -> Any:
        """Replace `torch.autocast.__exit__`: pop the context off the stack of active ones, and exit it as usual."""
        open_blocks.pop()
        return original_exit(context, *exception)

    with patched(torch.autocast, __init__=init_block, __enter__=enter_block, __exit__=exit_block):
        yield


@contextmanager
def _redirecting_autocast_queries() -> Iterator[None]:
    """Make torch's functions that report on CUDA's autocast report on the CPU's instead."""
    is_enabled, get_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    with patched(
        torch,
        is_autocast_enabled=lambda device_type="cuda": is_enabled(_cpu_in_place_of_cuda(device_type)),
        get_autocast_dtype=lambda device_type: get_dtype(_cpu_in_place_of_cuda(device_type)),
        get_autocast_gpu_dtype=lambda: get_dtype("cpu"),
    ):
        yield


def _cpu_in_place_of_cuda(device_type: str) -> str:
    """Return "cpu" for a CUDA device type, and any other unchanged."""
    return "cpu" if str(device_type).startswith("cuda") else device_type


def _operations_cast_only_by_cuda() -> Iterator[Any]:
    """Yield the ATen operator overloads whose inputs CUDA's autocast casts and the CPU's does not.

    Only a fixed list of operators, such as `exp` and `softmax`, is searched.
    """
    for name in (*_IN_FLOAT32, *_NARROWED):
        packet = getattr(torch.ops.aten, name)
        for overload in packet.overloads():
            operation = getattr(packet, overload)
            if not torch_internals.is_known_to_dispatcher(operation):  # it exists only in TorchScript
                continue
            is_cast_by_cuda = torch_internals.has_kernel_for_key(operation, "AutocastCUDA")
            if is_cast_by_cuda and not torch_internals.has_kernel_for_key(operation, "AutocastCPU"):
                yield operation


def _make_autocast_kernel(operation: Any, open_blocks: list[bool]) -> Callable[..., Any]:
    """Return a CPU autocast implementation of an ATen operation, which casts its inputs as CUDA's autocast would.

    `open_blocks` tells for each active autocast context whether it asked for CUDA. Inputs are cast only if the
    innermost one did.
    """

    def cast_argument(value: Any) -> Any:
        """Cast a floating-point tensor, unless it is float64, to the type in which CUDA would run the operation."""
        if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.dtype == torch.float64:
            return value
        is_narrowed = torch_internals.unqualified_name(operation) in _NARROWED
        return value.to(torch.get_autocast_dtype("cpu") if is_narrowed else torch.float32)

    def cast_and_run(*args: Any, **kwargs: Any) -> Any:
        """Run the operation, with its inputs cast if the innermost autocast block was meant for the GPU."""
        with torch_internals.cpu_autocast_excluded():
            if open_blocks and open_blocks[-1]:
                args = tuple(map(cast_argument, args))
            return operation(*args, **kwargs)

    return cast_and_run
