"""Classifies torch's ATen operations for the dispatch modes that the reference runs under.

This is the checks' one place for torch's private `TorchDispatchMode` and for an operation's `_schema`.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ...harness.torch_internals import TorchDispatchMode, schema_arguments

# These move, select or make values, and so round nothing. Any other operation is taken for arithmetic.
_EXACT_OPERATIONS = frozenset(
    """_to_copy copy clone contiguous _unsafe_view lift_fresh lift_fresh_copy detach set resize
    cat stack repeat repeat_interleave flip roll tril triu constant_pad_nd diag_embed im2col
    index index_select index_put _index_put_impl index_copy index_fill gather scatter take embedding
    masked_fill masked_select masked_scatter where select_scatter slice_scatter as_strided_scatter
    select_backward slice_backward threshold_backward diagonal_backward
    max min amax amin maximum minimum sort topk kthvalue median cummax cummin max_pool2d_with_indices
    neg abs sign sgn relu clamp clamp_min clamp_max floor ceil round trunc nan_to_num
    empty empty_like empty_strided new_empty new_empty_strided zero zeros zeros_like new_zeros
    ones ones_like new_ones full full_like new_full fill scalar_tensor arange eye bernoulli rand rand_like""".split()  # noqa: SIM905
)


class ReferenceMode(TorchDispatchMode):
    """A dispatch mode that intercepts each ATen operation in a run of the reference."""

    def run_operation(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run one intercepted operation, and return the result that the reference is to get."""
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """Pass an operation that torch dispatches on to `run_operation`."""
        return self.run_operation(func, args, kwargs or {})


class GeneratorDetector(ReferenceMode):
    """Detects random numbers that come from a generator other than torch's default."""

    has_drawn = False

    def run_operation(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a torch operation unchanged, and set `has_drawn` if it draws from an explicit `torch.Generator`."""
        self.has_drawn |= kwargs.get("generator") is not None
        return func(*args, **kwargs)


class WeakStorageSet:
    """A set of tensors that also contains their views, and keeps none of them alive."""

    def __init__(self) -> None:
        self._storages: set[StorageWeakRef] = set()

    def __contains__(self, tensor: torch.Tensor) -> bool:
        """Return whether a tensor shares its storage with one that was added."""
        return bool(self._storages) and StorageWeakRef(tensor.untyped_storage()) in self._storages

    def add(self, tensors: Sequence[torch.Tensor]) -> None:
        """Add these tensors, and with them all their views, to the set."""
        for tensor in tensors:
            self._storages.add(StorageWeakRef(tensor.untyped_storage()))

    def discard(self, tensors: Sequence[torch.Tensor]) -> None:
        """Remove these tensors, and with them all their views, from the set if they are in it."""
        if self._storages:
            for tensor in tensors:
                self._storages.discard(StorageWeakRef(tensor.untyped_storage()))


@cache
def operation_name(func: Any) -> str:
    """Return an ATen operation's name without its overload or in-place suffix: "add" for `add_.Tensor`."""
    return str(func.overloadpacket.__name__.removesuffix("_"))


@cache
def is_view(func: Any) -> bool:
    """Return whether an ATen operation only makes a view, or changes a tensor's metadata in place."""
    return bool(func.is_view or torch.Tag.inplace_view in func.tags)


@cache
def is_arithmetic(func: Any) -> bool:
    """Return whether an ATen operation may round its result, unlike one that only moves, selects or makes values."""
    return not is_view(func) and operation_name(func) not in _EXACT_OPERATIONS


def select_written_arguments(func: Any, args: Sequence[Any]) -> list[Any]:
    """Return those of an ATen operation's positional arguments that it writes to."""
    return [value for value, parameter in zip(args, schema_arguments(func), strict=False) if parameter.is_write]


def bind_arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all arguments of a call of an ATen operation by name, with the defaults filled in."""
    parameters = schema_arguments(func)
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    positional = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)}
    return defaults | positional | kwargs


def is_eight_bit_float(dtype: torch.dtype) -> bool:
    """Return whether a dtype is a float of 8 bits, or a pair of 4-bit floats."""
    return dtype.is_floating_point and dtype.itemsize == 1


def find_float_tensors(value: Any) -> list[torch.Tensor]:
    """Return the dense real or complex floating-point tensors among an operation's arguments or results."""
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in find_float_tensors(item)]
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested
    return [value] if is_dense and (value.is_floating_point() or value.is_complex()) else []
