"""Copies a tensor's values into other memory layouts, for the `layout` check.

Each function returns None for a tensor that cannot take its layout. `position` numbers the argument, so that no two
arguments get the same strides. The gaps between elements hold NaN.
"""

from collections.abc import Sequence

import torch

from ..harness.guards import NAN
from ..harness.inputs import bytes_of

# Strides that stay multiples of 16 spare Triton a compilation.
_ROW_PADDING = 16


def make_transposed(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the same values with the last two axes swapped in memory. Axes of size 1 do not count."""
    axes = _list_long_axes(tensor)
    return _swap_in_memory(tensor, axes[-2], axes[-1]) if len(axes) >= 2 else None


def make_permuted(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the same values with the two axes before the last swapped in memory, as attention's heads often are."""
    axes = _list_long_axes(tensor)
    return _swap_in_memory(tensor, axes[-3], axes[-2]) if len(axes) >= 3 else None


def make_sliced(tensor: torch.Tensor, position: int) -> torch.Tensor | None:
    """Return a non-contiguous copy of a tensor that is a slice of a larger buffer, or None if it has under two axes.

    `position` numbers the argument and sets the padding of its rows, so that no two arguments get the same strides.
    """
    if tensor.ndim < 2:
        return None
    larger = [size + 1 if size > 1 else size for size in tensor.shape[:-1]]
    larger.append(tensor.shape[-1] + _ROW_PADDING * (position + 1))
    return _allocate_poisoned(tensor, larger)[tuple(map(slice, tensor.shape))].copy_(tensor)


def make_strided(tensor: torch.Tensor, position: int) -> torch.Tensor | None:
    """Return a copy of a tensor with a stride of 2 or 3 along the last axis, or None if it has under two elements.

    `position` numbers the argument and picks the stride, so that neighbouring arguments differ.
    """
    if tensor.numel() <= 1:
        return None
    return _allocate_poisoned(tensor, [*tensor.shape, 2 + position % 2])[..., 0].copy_(tensor)


def make_offset(tensor: torch.Tensor, alignment: int) -> torch.Tensor | None:
    """Return the same values at a storage offset of `alignment` bytes, which is all that kernels may count on."""
    skipped = max(alignment // tensor.element_size(), 1)
    return _allocate_poisoned(tensor, [skipped + tensor.numel()])[skipped:].view(tensor.shape).copy_(tensor)


def make_expanded(tensor: torch.Tensor, every_axis: bool) -> torch.Tensor | None:
    """Return a broadcast (stride-zero) tensor of the same shape that repeats the first slice of `tensor`.

    With `every_axis` it repeats the first element. Return None if no axis is longer than 1. Unlike the other layouts
    that kernels are tested on, this one changes the values.
    """
    axes = _list_long_axes(tensor)
    if not axes:
        return None
    if not every_axis:
        axes = axes[:1]
    first = tensor
    for axis in axes:
        first = first.narrow(axis, 0, 1)
    # In a buffer of the full size, so that a kernel which ignores the strides reads poison, and does not crash.
    buffer = _allocate_poisoned(tensor, [tensor.numel()])
    return buffer[: first.numel()].view(first.shape).copy_(first).expand(tensor.shape)


def _list_long_axes(tensor: torch.Tensor) -> list[int]:
    """List the axes along which a tensor has more than one element."""
    return [axis for axis, size in enumerate(tensor.shape) if size > 1]


def _swap_in_memory(tensor: torch.Tensor, one: int, other: int) -> torch.Tensor:
    """Return a tensor of the same shape and values in which two axes have changed places in memory."""
    return tensor.transpose(one, other).contiguous().transpose(one, other)


def _allocate_poisoned(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Return a tensor of `shape`, with the dtype and device of `like`, filled with NaN so that stray reads show.

    Integers get zeros instead: they may be indices, and a wrong answer says more than a crash.
    """
    buffer = like.new_empty(tuple(shape))
    bytes_of(buffer.untyped_storage()).fill_(NAN if like.is_floating_point() else 0)
    return buffer
