"""Keeps the reference's float64 run in float64, where its code asks for float32."""

from collections.abc import Sequence
from typing import Any

import torch

from .operations import Mode, inexact_tensors, is_arithmetic, is_eight_bits, is_view, name_of

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_COPIES = ("_to_copy", "copy")
_REPLACED = frozenset({torch.ops.aten.view.dtype, torch.ops.aten._scaled_mm.default})


class Widening(Mode):
    """Does all arithmetic in float64. A cast to 16 bits or fewer still rounds, since that may be the operator's point.

    `half` is the 16-bit type of the case's inputs, if they have one.
    """

    def __init__(self, half: torch.dtype | None) -> None:
        super().__init__()
        self._half = half
        self.is_needed = False

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.is_needed |= func in _REPLACED
        if func is torch.ops.aten.view.dtype:
            return func(self._as_it_would_be(*args), args[1])
        if func is torch.ops.aten._scaled_mm.default:
            return _scaled_product(*args, **kwargs)
        if is_view(func):
            return func(*args, **kwargs)
        # A random number depends on the type that it is drawn in.
        if kwargs.get("dtype") in _WIDER and torch.Tag.nondeterministic_seeded not in func.tags:
            kwargs, self.is_needed = kwargs | {"dtype": _WIDER[kwargs["dtype"]]}, True
        if _computes_in_float64(func, args):
            args, self.is_needed = [_widened(each) for each in args], True
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.dtype in _WIDER and not func._schema.is_mutable:
            result, self.is_needed = result.to(_WIDER[result.dtype]), True
        return result

    def _as_it_would_be(self, tensor: torch.Tensor, viewed_as: torch.dtype) -> torch.Tensor:
        """Narrow a tensor whose bits are about to be read, to the type that the code expects."""
        if tensor.dtype != torch.float64 or viewed_as.itemsize >= 8:
            return tensor
        if viewed_as.itemsize == 4 or not self._half:
            return tensor.float()
        if viewed_as.itemsize == 2:
            return tensor.to(self._half)
        raise TypeError("the bytes of a widened tensor are read")


def widest(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def _computes_in_float64(func: Any, args: Sequence[Any]) -> bool:
    dtypes = [tensor.dtype for tensor in inexact_tensors(args)]
    if name_of(func) in _COPIES or all(dtype == widest(dtype) for dtype in dtypes):
        return False
    if func._schema.is_mutable:  # what it writes to cannot be replaced by a copy
        written = [it for it, formal in zip(args, func._schema.arguments, strict=False) if formal.is_write]
        return bool(written) and all(it.dtype == widest(it.dtype) for it in inexact_tensors(written))
    return is_arithmetic(func) or torch.float64 in dtypes


def _widened(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_widened(each) for each in value]
    return value.to(widest(value.dtype)) if isinstance(value, torch.Tensor) else value


def _scaled_product(
    left: torch.Tensor,
    right: torch.Tensor,
    left_scale: torch.Tensor,
    right_scale: torch.Tensor,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> torch.Tensor:
    """Work out `torch._scaled_mm`, which has no float64 form, for scales by tensor or by row."""
    product = (left.double() * left_scale.double()) @ (right.double() * right_scale.double())
    product = product if bias is None else product + bias.double()
    return product.to(dtype) if is_eight_bits(dtype := out_dtype or left.dtype) else product
