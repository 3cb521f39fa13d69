"""Keeps the reference's float64 run in float64, even where its code asks for float32."""

from collections.abc import Sequence
from typing import Any

import torch

from ...harness.torch_internals import SCALED_MM, is_mutating
from .operations import (
    ReferenceMode,
    find_float_tensors,
    is_arithmetic,
    is_eight_bit_float,
    is_view,
    operation_name,
    select_written_arguments,
)

_WIDER_DTYPES = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_COPIES = ("_to_copy", "copy")


class Float64Mode(ReferenceMode):
    """Does all arithmetic in float64. A cast to 16 bits or fewer still rounds, since that may be the operator's point.

    `half_dtype` is the 16-bit type of the case's inputs, if they have one.
    """

    def __init__(self, half_dtype: torch.dtype | None) -> None:
        super().__init__()
        self._half_dtype = half_dtype
        # Whether any operation would have run differently without this mode.
        self.has_intervened = False

    def run_operation(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an operation with its float arguments, its `dtype` and its result widened to float64 where need be."""
        if func is torch.ops.aten.view.dtype:
            self.has_intervened = True
            return func(self._narrow_for_bit_view(*args), args[1])
        if func is SCALED_MM:
            self.has_intervened = True
            return _scaled_mm_in_float64(*args, **kwargs)
        if is_view(func):
            return func(*args, **kwargs)
        # A random number depends on the type that it is drawn in.
        if kwargs.get("dtype") in _WIDER_DTYPES and torch.Tag.nondeterministic_seeded not in func.tags:
            self.has_intervened = True
            kwargs = kwargs | {"dtype": _WIDER_DTYPES[kwargs["dtype"]]}
        if _needs_wider_arguments(func, args):
            self.has_intervened = True
            args = [_widen_argument(argument) for argument in args]
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.dtype in _WIDER_DTYPES and not is_mutating(func):
            self.has_intervened = True
            result = result.to(_WIDER_DTYPES[result.dtype])
        return result

    def _narrow_for_bit_view(self, tensor: torch.Tensor, viewed_as: torch.dtype) -> torch.Tensor:
        """Cast a widened tensor back to the dtype that the reference expects, before it reads the bits with `view`."""
        if tensor.dtype != torch.float64 or viewed_as.itemsize >= 8:
            return tensor
        if viewed_as.itemsize == 4 or not self._half_dtype:
            return tensor.float()
        if viewed_as.itemsize == 2:
            return tensor.to(self._half_dtype)
        raise TypeError("the bytes of a widened tensor are read")


def widest_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return float64 for a float dtype, complex128 for a complex one, and any other dtype unchanged."""
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def _needs_wider_arguments(func: Any, args: Sequence[Any]) -> bool:
    """Return whether an operation has narrow float arguments that must, and can, be cast to float64 first."""
    dtypes = [tensor.dtype for tensor in find_float_tensors(args)]
    if operation_name(func) in _COPIES or all(dtype == widest_dtype(dtype) for dtype in dtypes):
        return False
    if is_mutating(func):  # what it writes to cannot be replaced by a copy
        written = select_written_arguments(func, args)
        if not written:
            return False
        return all(tensor.dtype == widest_dtype(tensor.dtype) for tensor in find_float_tensors(written))
    return is_arithmetic(func) or torch.float64 in dtypes


def _widen_argument(argument: Any) -> Any:
    """Cast the float tensors in an operation's argument, which may be a list of them, to float64."""
    if isinstance(argument, tuple | list):
        return [_widen_argument(item) for item in argument]
    return argument.to(widest_dtype(argument.dtype)) if isinstance(argument, torch.Tensor) else argument


def _scaled_mm_in_float64(
    left: torch.Tensor,
    right: torch.Tensor,
    left_scale: torch.Tensor,
    right_scale: torch.Tensor,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> torch.Tensor:
    """Compute `torch._scaled_mm` in float64, which torch cannot, for scales by tensor or by row."""
    product = (left.double() * left_scale.double()) @ (right.double() * right_scale.double())
    if bias is not None:
        product = product + bias.double()
    dtype = out_dtype or left.dtype
    return product.to(dtype) if is_eight_bit_float(dtype) else product
