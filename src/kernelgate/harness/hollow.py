"""Lets code make tensors of any size, by giving the large ones address space but no memory.

Such a *hollow* tensor is an ordinary CPU tensor, with real strides and a real address. Operations on it compute only
the shapes of their results. Floats in it read as zero, and integers as one value, which is the largest that they could
have. Small tensors stay real, so that tables of lengths and pages hold what they would in a real call.
"""

import mmap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import torch_internals
from .blame import Skip
from .torch_internals import TorchDispatchMode, tree_leaves, tree_map_only

_MOST_REAL_FLOATS = 1 << 16
_MOST_REAL_INTEGERS = 1 << 22
# No GPU holds a tensor with more elements than this.
_MOST_ELEMENTS = 1 << 41

# The largest value of the integers that each of these makes, from its positional arguments.
_LARGEST_VALUES: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_: 1),
    **dict.fromkeys(("full", "full_like", "new_full", "fill_"), lambda *arguments: arguments[-1]),
    "randint": lambda *bounds_and_size: bounds_and_size[-2] - 1,
    "randperm": lambda *arguments: arguments[0] - 1,
    "arange": lambda *bounds: range(*map(int, bounds))[-1],
}
# These give a view of a storage, although torch does not count them as views.
_STORAGE_OPERATIONS = ("set_", "_unsafe_view")
# These take a tensor only for its shape, dtype or device.
_ZERO_FACTORIES = ("zeros_like", "empty_like", "new_zeros", "new_empty", "new_empty_strided", "zero_")


class TensorTooLarge(Skip):
    """Code asked for a tensor that no GPU could hold."""


@dataclass
class HollowStorage:
    """The address space of a hollow tensor and its views."""

    # Kept so that the addresses are never used for anything else.
    storage: torch.UntypedStorage
    element_size: int
    # What each of its elements is taken to hold, if they are integers.
    value: int


class HollowMemory(TorchDispatchMode):
    """Makes every large tensor hollow while it is active.

    Random integers are also drawn as large as they can be, since large indices are the ones that overflow.
    """

    def __init__(self) -> None:
        super().__init__()
        # By the address at which each begins.
        self.storages: dict[int, HollowStorage] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Run an operation if its tensors are all small, and otherwise only work out the shapes of its results."""
        kwargs = kwargs or {}
        name = torch_internals.unqualified_name(func)
        if func.namespace not in ("aten", "prims"):  # the project's own operator, which launches its kernels
            with self:
                return torch_internals.redispatch_to_backend(func, "cpu", args, kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags or name in _STORAGE_OPERATIONS:
            return func(*args, **kwargs)
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        # A real tensor can be large too, if it is expanded.
        has_large_input = any(self._find_storage(tensor) or _is_large(tensor) for tensor in tensors)
        if name == "_local_scalar_dense" and has_large_input:
            return self._sample(args[0]).item()
        try:
            shapes = _run_on_meta_device(func, args, kwargs)
        except NotImplementedError:  # the shapes depend on the values, or torch has no rule for them
            if has_large_input:
                raise Skip(f"{func} needs the values of a tensor that is too large to have any") from None
            return func(*args, **kwargs)
        except RuntimeError:
            if has_large_input:
                raise
            return func(*args, **kwargs)
        results = [value for value in tree_leaves(shapes) if isinstance(value, torch.Tensor)]
        if not has_large_input and not any(map(_is_large, results)):
            return _with_largest_draws(func, args, func(*args, **kwargs))
        value = 0
        if any(map(_holds_integers, results)):
            value = self._find_largest_result(func, args, kwargs, tensors)
        if torch_internals.is_mutating(func):
            return self._pretend_to_write(func, args, kwargs, shapes, value)
        return tree_map_only(torch.Tensor, lambda like: self._make_result(like, value), shapes)

    def _find_storage(self, tensor: torch.Tensor) -> HollowStorage | None:
        """Return the storage of a hollow tensor, or None for a real one."""
        return self.storages.get(tensor.untyped_storage().data_ptr())

    def _sample(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a real tensor of one element that stands for a whole tensor: its largest integer, or else zero."""
        value = 0
        if hollow := self._find_storage(tensor):
            value = hollow.value
        elif _holds_integers(tensor) and tensor.numel():
            stored = [size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
            value = int(tensor.as_strided(stored, tensor.stride()).max())
        return torch.tensor(value).to(tensor.dtype)

    def _find_largest_result(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[torch.Tensor]
    ) -> int:
        """Return the value that the integers of an operation's result are taken to have, without running it whole."""
        name = torch_internals.unqualified_name(func)
        if name in _LARGEST_VALUES:
            return int(_LARGEST_VALUES[name](*args))
        if name in _ZERO_FACTORIES or not tensors:
            return 0
        if torch.Tag.pointwise in func.tags and "out" not in kwargs:
            sample_args, sample_kwargs = tree_map_only(torch.Tensor, self._sample, (args, kwargs))
            return int(tree_leaves(func(*sample_args, **sample_kwargs))[0])
        # Most other operations only move, pick or convert their first argument's values.
        return int(self._sample(args[1] if name == "copy_" else tensors[0]))

    def _pretend_to_write(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], shapes: Any, value: int) -> Any:
        """Return what an in-place operation would, without writing anything. A hollow result takes the new `value`."""
        parameters = torch_internals.schema_arguments(func)
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        written = [given[parameter.name] for parameter in parameters if parameter.is_write]
        for tensor in tree_leaves(written):
            if isinstance(tensor, torch.Tensor) and (hollow := self._find_storage(tensor)):
                hollow.value = value
        if shapes is None:
            return None
        return written[0] if len(written) == 1 else tuple(written)

    def _make_result(self, like: torch.Tensor, value: int) -> torch.Tensor:
        """Return a CPU tensor with the layout of a meta tensor, whose integers are all `value`."""
        if not _holds_integers(like):
            value = 0
        if not _is_large(like):
            result = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")
            return result.copy_(torch.tensor(value))
        if like.numel() > _MOST_ELEMENTS:
            raise TensorTooLarge(f"it makes a tensor of {like.numel():,} elements")
        storage = _reserve_addresses(like.untyped_storage().nbytes())
        self.storages[storage.data_ptr()] = HollowStorage(storage, like.element_size(), value)
        return torch.empty(0, dtype=like.dtype, device="cpu").set_(storage, 0, like.shape, like.stride())


def _run_on_meta_device(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an operation on tensors that have shapes but no values, and return its results."""

    def to_meta(tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor without values that has another's shape, strides and dtype."""
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    meta_args, meta_kwargs = tree_map_only(torch.Tensor, to_meta, (args, kwargs))
    meta_kwargs.pop("pin_memory", None)
    if any(parameter.name == "device" for parameter in torch_internals.schema_arguments(func)):
        meta_kwargs["device"] = torch.device("meta")
    if "generator" in meta_kwargs:
        meta_kwargs["generator"] = None
    return func(*meta_args, **meta_kwargs)


def _with_largest_draws(func: Any, args: Sequence[Any], result: Any) -> Any:
    """Return an operation's result, with random integers replaced by the largest draw and a permutation by a descent.

    Memory that is left uninitialised is zeroed, so that a run does not depend on what was there before.
    """
    name = torch_internals.unqualified_name(func)
    if name == "randint":
        return result.fill_(_LARGEST_VALUES[name](*args))
    if name == "randperm":
        return result.sort(descending=True).values
    if "empty" in name:
        return result.zero_()
    return result


def _reserve_addresses(size: int) -> torch.UntypedStorage:
    """Return a storage of `size` bytes that has no memory behind it. It reads as zeros, and cannot be written."""
    try:
        # Twice as much is reserved, so that an access which runs past one tensor does not land in the next.
        mapping = mmap.mmap(-1, 2 * size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, prot=mmap.PROT_READ)
    except OSError as error:
        raise Skip(f"this process cannot reserve addresses for {size:,} bytes: {error.strerror}") from None
    with warnings.catch_warnings(action="ignore"):  # that the buffer is not writable
        return torch.frombuffer(mapping, dtype=torch.uint8, count=size).untyped_storage()


def _holds_integers(tensor: torch.Tensor) -> bool:
    """Return whether a tensor holds integers or booleans."""
    return not (tensor.is_floating_point() or tensor.is_complex())


def _is_large(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is too large to be real. Integers may be more, since addresses depend on them."""
    return tensor.numel() > (_MOST_REAL_INTEGERS if _holds_integers(tensor) else _MOST_REAL_FLOATS)
