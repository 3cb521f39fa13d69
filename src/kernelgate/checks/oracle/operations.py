"""What the reference's dispatch modes know of torch's operations."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

# These move, select or make values, and so round nothing. Any other operation is taken for arithmetic.
_EXACT = frozenset(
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


class Mode(TorchDispatchMode):
    """Sees each of torch's operations in a run of the reference."""

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self.handle(func, args, kwargs or {})


class GeneratorWatch(Mode):
    """Notices random numbers that come from a generator other than torch's default."""

    has_drawn = False

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.has_drawn |= kwargs.get("generator") is not None
        return func(*args, **kwargs)


class Marks:
    """A set of tensors that takes in their views, and keeps none of them alive."""

    def __init__(self) -> None:
        self._storages: set[StorageWeakRef] = set()

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return bool(self._storages) and StorageWeakRef(tensor.untyped_storage()) in self._storages

    def set(self, tensors: Sequence[torch.Tensor], is_marked: bool = True) -> None:
        for tensor in tensors if is_marked or self._storages else ():
            (self._storages.add if is_marked else self._storages.discard)(StorageWeakRef(tensor.untyped_storage()))


@cache
def name_of(func: Any) -> str:
    """An operation's name, the same for its in-place form."""
    return str(func.overloadpacket.__name__.removesuffix("_"))


@cache
def is_view(func: Any) -> bool:
    return bool(func.is_view or torch.Tag.inplace_view in func.tags)


@cache
def is_arithmetic(func: Any) -> bool:
    return not is_view(func) and name_of(func) not in _EXACT


def is_eight_bits(dtype: torch.dtype) -> bool:
    """Whether a type is a float of 8 bits, or a pair of 4."""
    return dtype.is_floating_point and dtype.itemsize == 1


def inexact_tensors(value: Any) -> list[torch.Tensor]:
    """The floating-point tensors among an operation's arguments or results."""
    if isinstance(value, tuple | list):
        return [tensor for each in value for tensor in inexact_tensors(each)]
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested
    return [value] if is_dense and (value.is_floating_point() or value.is_complex()) else []
