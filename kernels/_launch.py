"""Helpers that every operator needs around a launch, such as validating its tensors and selecting their device."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

# Aliases that only inform the reader.
# The compiler looks up every name in an annotation, and accepts only Triton's own types.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor

LOG2_E = tl.constexpr(1.4426950408889634)  # exp2 is one instruction, and exp is several
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
INTERPRETED: bool = triton.knobs.runtime.interpret
_ALREADY_CURRENT = nullcontext()


def unspecialized_jit(kernel: Callable[..., None]) -> Any:
    """Apply `triton.jit` so that a kernel compiles once for all sizes and alignments.

    It is for kernels that have no use for vector loads, or that are told by a constant when to use them.
    """
    parameters = inspect.signature(kernel).parameters
    run_time = [name for name, parameter in parameters.items() if parameter.annotation is not tl.constexpr]
    return triton.jit(kernel, do_not_specialize=run_time)


def require_floats(**tensors: torch.Tensor | None) -> None:
    """Raise ValueError unless the tensors share one supported dtype and one device that Triton can run on."""
    others = iter(tensors.items())
    first_name, first = next(others)
    assert first is not None
    if first.dtype not in FLOAT_DTYPES:
        raise ValueError(f"{first_name} must be float32, bfloat16 or float16, got {first.dtype}")
    if not (first.is_cuda or (INTERPRETED and first.is_cpu)):
        raise ValueError(f"{first_name} must be on a GPU (or on the CPU with TRITON_INTERPRET=1), got {first.device}")
    for name, tensor in others:
        if tensor is None:
            continue
        if tensor.dtype != first.dtype:
            raise ValueError(f"{name} must have {first_name}'s dtype, {first.dtype}, got {tensor.dtype}")
        if tensor.device != first.device:
            raise ValueError(f"{name} must be on {first_name}'s device, {first.device}, got {tensor.device}")


def device_guard(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """Return a context manager that makes the tensor's GPU the current one.

    Triton launches on the current GPU, which need not be the one that holds the data.
    """
    if tensor.is_cuda and tensor.get_device() != torch.cuda.current_device():
        return torch.cuda.device(tensor.device)
    return _ALREADY_CURRENT


def needs_grad(*tensors: torch.Tensor | None) -> bool:
    """Return whether grad mode is on and any of these tensors requires a gradient."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def no_second_derivative(backward: Callable[[Any, torch.Tensor], Any]) -> Callable[[Any, torch.Tensor], Any]:
    """Wrap an autograd `backward` so that differentiating it is an error, as `once_differentiable` does.

    That guard is applied only under `create_graph`. Any other pass cannot be differentiated, and is spared its
    microseconds.
    """
    guarded = once_differentiable(backward)

    def run(ctx: Any, gradient: torch.Tensor) -> Any:
        """Run the backward pass, under `once_differentiable` only if grad mode is on."""
        return guarded(ctx, gradient) if torch.is_grad_enabled() else backward(ctx, gradient)

    return run


# triton.cdiv and triton.next_power_of_2 cost microseconds on the host, which a small call notices.
def ceil_div(numerator: int, denominator: int) -> int:
    """Divide, rounding up."""
    return -(-numerator // denominator)


def next_power_of_2(n: int) -> int:
    """Return the smallest power of 2 that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()
