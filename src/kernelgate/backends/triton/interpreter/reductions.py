"""Reductions and scans that round as a GPU's do, and that combine whole slices in place of single elements."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import numpy as np

from .floats import is_narrow, rounded, values_of

Arrays = list[np.ndarray]


def install(interpreter: Any) -> None:
    tl, reducing, scanning = interpreter.tl, interpreter.ReduceOps, interpreter.ScanOps
    plain_sum, one_by_one = reducing.sum, reducing.generic_reduce

    def sum_in_pairs(self: Any, tensor: Any) -> Any:
        """Add 16-bit floats in a tree, rounding at each level. NumPy would add them one after another."""
        if not tensor.dtype.is_floating() or tensor.dtype.primitive_bitwidth > 16:
            return plain_sum(self, tensor)

        def add(left: Arrays, right: Arrays) -> Arrays:
            one, other = (values_of(interpreter.TensorHandle(it[0], tensor.dtype)) for it in (left, right))
            return [rounded(one + other, tensor.dtype)]

        return _reduced(self, [tensor], add)[0]

    def combining(self: Any, tensors: Sequence[Any]) -> Callable[[Arrays, Arrays], Arrays]:
        def combine(left: Arrays, right: Arrays) -> Arrays:
            operands = [self.to_tensor(it, like.dtype) for side in (left, right) for it, like in zip(side, tensors)]  # noqa: B905
            with patch.object(tl.tensor, "__bool__", _refuse_to_branch):
                results = self.combine_fn(*operands)
            results = results if isinstance(results, tuple | tl.tuple) else [results]
            return [np.broadcast_to(each.handle.data, left[0].shape) for each in results]

        return combine

    def by_slices(whole: Callable[..., Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: Any, tensors: Sequence[Any]) -> Any:
            try:
                return whole(self, tensors, combining(self, tensors))
            except (interpreter.InterpreterError, AttributeError):  # it branches, or gives a constant
                return otherwise(self, tensors)

        return call

    def by_its_function_if_narrow(operation: Callable[..., Any], generic: str) -> Callable[..., Any]:
        def call(self: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
            if is_narrow(tensor.dtype):
                return getattr(self, generic)([tensor])
            return operation(self, tensor, *args, **kwargs)

        return call

    reducing.sum, reducing.generic_reduce = sum_in_pairs, by_slices(_reduced, one_by_one)
    scanning.generic_scan = by_slices(_scanned, scanning.generic_scan)
    for name in ("cumsum", "cumprod"):
        setattr(scanning, name, by_its_function_if_narrow(getattr(scanning, name), "generic_scan"))


def _reduced(reduction: Any, tensors: Sequence[Any], combine: Callable[[Arrays, Arrays], Arrays]) -> list[Any]:
    axis, rank = reduction.axis, tensors[0].handle.data.ndim
    axis = getattr(axis, "value", axis)
    arrays = [it.handle.data.ravel() if axis is None else np.moveaxis(it.handle.data, axis, 0) for it in tensors]
    while len(arrays[0]) > 1:
        arrays = combine([it[0::2] for it in arrays], [it[1::2] for it in arrays])
    results = [it[0] for it in arrays]
    if reduction.keep_dims:
        results = [np.expand_dims(it, tuple(range(rank)) if axis is None else axis) for it in results]
    return [reduction.to_tensor(result, like.dtype) for result, like in zip(results, tensors, strict=True)]


def _scanned(scan: Any, tensors: Sequence[Any], combine: Callable[[Arrays, Arrays], Arrays]) -> list[Any]:
    axis = getattr(scan.axis, "value", scan.axis)
    arrays = [np.moveaxis(it.handle.data, axis, 0).copy() for it in tensors]
    for at in range(1, len(arrays[0])):
        totals = combine([it[at - 1 : at] for it in arrays], [it[at : at + 1] for it in arrays])
        for array, total in zip(arrays, totals, strict=True):
            array[at : at + 1] = total
    return [scan.to_tensor(np.moveaxis(it, 0, axis), like.dtype) for it, like in zip(arrays, tensors, strict=True)]


def _refuse_to_branch(_: Any) -> bool:
    raise ValueError("the elements of a slice may take different branches")
