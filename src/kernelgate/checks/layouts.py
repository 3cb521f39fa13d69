"""The same values, laid out in memory in other ways. Each returns None for a tensor that it cannot change.

`n` numbers the argument, so that no two get the same strides. The gaps hold poison.
"""

from collections.abc import Sequence

import torch

from ..harness.guards import NAN
from ..harness.inputs import bytes_of

# Strides that stay multiples of 16 spare Triton a compilation.
_PADDING = 16


def transposed(tensor: torch.Tensor, n: int) -> torch.Tensor | None:
    """Swap the last two axes in memory."""
    axes = _long_axes(tensor)
    return _swapped(tensor, axes[-2], axes[-1]) if len(axes) >= 2 else None


def permuted(tensor: torch.Tensor, n: int) -> torch.Tensor | None:
    """Swap the two axes before the last in memory, as attention's heads and tokens often are."""
    axes = _long_axes(tensor)
    return _swapped(tensor, axes[-3], axes[-2]) if len(axes) >= 3 else None


def sliced(tensor: torch.Tensor, n: int) -> torch.Tensor | None:
    """Cut from a tensor that is larger along every axis."""
    if tensor.ndim < 2:
        return None
    larger = [size + (size > 1) for size in tensor.shape[:-1]] + [tensor.shape[-1] + _PADDING * (n + 1)]
    return _poisoned(tensor, larger)[tuple(map(slice, tensor.shape))].copy_(tensor)


def strided(tensor: torch.Tensor, n: int) -> torch.Tensor | None:
    return _poisoned(tensor, [*tensor.shape, 2 + n % 2])[..., 0].copy_(tensor) if tensor.numel() > 1 else None


def offset(tensor: torch.Tensor, alignment: int) -> torch.Tensor | None:
    """Place a tensor some way into its buffer, aligned to as many bytes as kernels may count on."""
    skipped = max(alignment // tensor.element_size(), 1)
    return _poisoned(tensor, [skipped + tensor.numel()])[skipped:].view(tensor.shape).copy_(tensor)


def expanded(tensor: torch.Tensor, every_axis: bool) -> torch.Tensor | None:
    """Repeat the first slice, or the first element, with a stride of zero. Only this layout changes the values."""
    axes = _long_axes(tensor)
    if not axes:
        return None
    first = tensor
    for axis in axes if every_axis else axes[:1]:
        first = first.narrow(axis, 0, 1)
    # In a buffer of the full size, so that a kernel which ignores the strides reads poison, and does not crash.
    return _poisoned(tensor, [tensor.numel()])[: first.numel()].view(first.shape).copy_(first).expand(tensor.shape)


def _long_axes(tensor: torch.Tensor) -> list[int]:
    return [axis for axis, size in enumerate(tensor.shape) if size > 1]


def _swapped(tensor: torch.Tensor, one: int, other: int) -> torch.Tensor:
    return tensor.transpose(one, other).contiguous().transpose(one, other)


def _poisoned(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Make a buffer of NaN. Integers get zeros: they may be indices, and a wrong answer says more than a crash."""
    buffer = like.new_empty(tuple(shape))
    bytes_of(buffer.untyped_storage()).fill_(NAN if like.is_floating_point() else 0)
    return buffer
