"""Makes interpreted reductions and scans round as a GPU's do, and speeds them up by combining whole slices at once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....patching import patched
from .floats import is_narrow, rounded, values_of

# One array for each input of a reduction or a scan.
Arrays = list[np.ndarray]
Combiner = Callable[[Arrays, Arrays], Arrays]


def install(interpreter: Any) -> None:
    """Patch the reductions and scans of Triton's interpreter to round as a GPU's do, and to run vectorised."""
    reduce_class, scan_class = interpreter.ReduceOps, interpreter.ScanOps
    reduce_class.sum = _with_pairwise_sum(interpreter, reduce_class.sum)
    reduce_class.generic_reduce = _vectorised(interpreter, _reduce_pairwise, reduce_class.generic_reduce)
    scan_class.generic_scan = _vectorised(interpreter, _scan_by_slices, scan_class.generic_scan)
    scan_class.cumsum = _with_generic_scan_for_narrow_floats(scan_class.cumsum)
    scan_class.cumprod = _with_generic_scan_for_narrow_floats(scan_class.cumprod)


def _with_pairwise_sum(interpreter: Any, original_sum: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the interpreter's sum so that it adds floats of 16 bits or fewer in a tree, as a GPU does."""

    def sum_in_pairs(reduction: Any, tensor: Any) -> Any:
        """Sum a tensor, rounding 16-bit floats at each level of a tree. NumPy would add them one after another."""
        if not tensor.dtype.is_floating() or tensor.dtype.primitive_bitwidth > 16:
            return original_sum(reduction, tensor)

        def add_and_round(left: Arrays, right: Arrays) -> Arrays:
            """Add two slices of a tensor, and round the sums to the tensor's type."""
            left_values = values_of(interpreter.TensorHandle(left[0], tensor.dtype))
            right_values = values_of(interpreter.TensorHandle(right[0], tensor.dtype))
            return [rounded(left_values + right_values, tensor.dtype)]

        return _reduce_pairwise(reduction, [tensor], add_and_round)[0]

    return sum_in_pairs


def _vectorised(interpreter: Any, by_slices: Callable[..., Any], by_elements: Callable[..., Any]) -> Callable[..., Any]:
    """Return a reduce or scan method for Triton's interpreter that combines whole NumPy slices at once, for speed.

    It calls `by_slices`, and falls back on Triton's slow `by_elements` if the kernel's combine function cannot take
    whole slices, as when it branches.
    """

    def apply_by_slices_or_elements(operation: Any, tensors: Sequence[Any]) -> Any:
        """Reduce or scan tensors by whole slices, or element by element if the combine function needs that."""
        try:
            return by_slices(operation, tensors, _make_slice_combiner(interpreter.tl, operation, tensors))
        except (interpreter.InterpreterError, AttributeError):  # the combine function branches, or gives a constant
            return by_elements(operation, tensors)

    return apply_by_slices_or_elements


def _make_slice_combiner(tl: Any, operation: Any, tensors: Sequence[Any]) -> Combiner:
    """Return a function that applies the combine function of a `tl.reduce` or a scan to whole NumPy slices at once.

    `operation` is the interpreter's object for that reduction or scan, and `tensors` are its inputs.
    """
    dtypes = [tensor.dtype for tensor in tensors]

    def combine_slices(left: Arrays, right: Arrays) -> Arrays:
        """Apply the kernel's combine function to two slices of each input, and return the results as arrays."""
        operands = [*map(operation.to_tensor, left, dtypes), *map(operation.to_tensor, right, dtypes)]
        with patched(tl.tensor, __bool__=_raise_on_branch):
            results = operation.combine_fn(*operands)
        if not isinstance(results, tuple | tl.tuple):
            results = [results]
        return [np.broadcast_to(result.handle.data, left[0].shape) for result in results]

    return combine_slices


def _with_generic_scan_for_narrow_floats(scan_method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `cumsum` or `cumprod` so that bfloat16 and 8-bit floats, which NumPy lacks, take the generic scan."""

    def scan_tensor(scan: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """Scan a tensor with NumPy, or with the kernel's combine function if NumPy lacks the tensor's type."""
        if is_narrow(tensor.dtype):
            return scan.generic_scan([tensor])
        return scan_method(scan, tensor, *args, **kwargs)

    return scan_tensor


def _reduce_pairwise(reduction: Any, tensors: Sequence[Any], combine: Combiner) -> list[Any]:
    """Reduce tensors along the reduction's axis in a tree, by combining neighbouring slices until one is left."""
    axis = getattr(reduction.axis, "value", reduction.axis)
    if axis is None:
        arrays = [tensor.handle.data.ravel() for tensor in tensors]
        reduced_axes = tuple(range(tensors[0].handle.data.ndim))
    else:
        arrays = [np.moveaxis(tensor.handle.data, axis, 0) for tensor in tensors]
        reduced_axes = (axis,)
    while len(arrays[0]) > 1:
        arrays = combine([array[0::2] for array in arrays], [array[1::2] for array in arrays])
    results = [array[0] for array in arrays]
    if reduction.keep_dims:
        results = [np.expand_dims(result, reduced_axes) for result in results]
    return [reduction.to_tensor(result, tensor.dtype) for result, tensor in zip(results, tensors, strict=True)]


def _scan_by_slices(scan: Any, tensors: Sequence[Any], combine: Combiner) -> list[Any]:
    """Return the inclusive scan of tensors along the scan's axis, by combining each slice with the total before it."""
    axis = getattr(scan.axis, "value", scan.axis)
    arrays = [np.moveaxis(tensor.handle.data, axis, 0).copy() for tensor in tensors]
    for index in range(1, len(arrays[0])):
        previous, current = slice(index - 1, index), slice(index, index + 1)
        totals = combine([array[previous] for array in arrays], [array[current] for array in arrays])
        for array, total in zip(arrays, totals, strict=True):
            array[current] = total
    results = [np.moveaxis(array, 0, axis) for array in arrays]
    return [scan.to_tensor(result, tensor.dtype) for result, tensor in zip(results, tensors, strict=True)]


def _raise_on_branch(_: Any) -> bool:
    """Raise ValueError in place of `tensor.__bool__`, since a combine function cannot branch on a whole slice."""
    raise ValueError("the elements of a slice may take different branches")
