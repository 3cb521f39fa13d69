"""The sizes of one call, checked once and shared by its kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

IntOrPair: TypeAlias = int | Sequence[int]


class Filter(NamedTuple):
    """The filter's size, stride and dilation, which the convolution kernels are compiled for."""

    height: int
    width: int
    stride_h: int
    stride_w: int
    dilation_h: int
    dilation_w: int


class Geometry(NamedTuple):
    """The sizes and convolution options of one call. Pairs are (along the queries, along the keys).

    `group_ins` and `group_outs` are the input and output channels of one group.
    """

    batch: int
    groups: int
    group_ins: int
    group_outs: int
    length: int
    out_size: tuple[int, int]
    kernel_size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]

    @property
    def rows(self) -> int:
        """Return the number of rows of scores, over the whole batch and all channels."""
        return self.batch * self.groups * self.group_ins * self.length

    def kernel_arguments(self) -> tuple[Any, ...]:
        """Return the sizes, the padding and the `Filter`, in the order in which every convolution kernel takes them."""
        sizes = (self.groups, self.group_ins, self.group_outs, self.length, *self.out_size, *self.padding)
        return (*sizes, Filter(*self.kernel_size, *self.stride, *self.dilation))


def as_pair(name: str, value: IntOrPair, least: int) -> tuple[int, int]:
    """Return an integer or a pair of integers as a pair. Raise ValueError unless both are at least `least`."""
    pair: Any = (value, value) if isinstance(value, int) else value
    if isinstance(pair, (tuple, Sequence)) and len(pair) == 2:
        first, second = pair
        if isinstance(first, int) and isinstance(second, int) and first >= least and second >= least:
            return first, second
    raise ValueError(f"{name} must be an integer of at least {least}, or a pair of them, got {value!r}")


def require_groups(groups: int, in_channels: int, out_channels: int) -> None:
    """Raise ValueError unless both channel counts are positive, and `groups` divides them."""
    if min(in_channels, out_channels) < 1:
        raise ValueError(f"the channel counts must be positive, got {in_channels} in and {out_channels} out")
    if not isinstance(groups, int | torch.SymInt) or groups < 1 or in_channels % groups or out_channels % groups:
        raise ValueError(f"groups must divide the {in_channels} input and {out_channels} output channels, got {groups}")


def check_geometry(
    scores: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    groups: int,
    *pairs: int,
) -> Geometry:
    """Return the sizes of a call, or raise ValueError if its tensors' shapes and its options do not fit together.

    `pairs` has two numbers each for the stride, the padding and the dilation.
    """
    if scores.ndim != 4 or scores.shape[2] != scores.shape[3] or scores.shape[2] == 0:
        raise ValueError(f"scores must be [batch, channels, L, L] with L > 0, got shape {tuple(scores.shape)}")
    if weight.ndim != 4 or weight.numel() == 0:
        raise ValueError(f"weight must have four axes, none of them empty, got shape {tuple(weight.shape)}")
    batch, in_channels, length, _ = scores.shape
    out_channels, group_ins, kernel_h, kernel_w = weight.shape
    require_groups(groups, in_channels, out_channels)
    if group_ins * groups != in_channels:
        raise ValueError(
            f"weight's second axis must be {in_channels // groups} ({in_channels} channels in {groups} groups), "
            f"got shape {tuple(weight.shape)}"
        )
    if bias is not None and bias.shape != (out_channels,):
        raise ValueError(f"bias must have shape ({out_channels},), got {tuple(bias.shape)}")

    stride, padding, dilation = zip(pairs[::2], pairs[1::2], strict=True)
    kernel_size = (kernel_h, kernel_w)
    out_h = (length + 2 * padding[0] - dilation[0] * (kernel_h - 1) - 1) // stride[0] + 1
    out_w = (length + 2 * padding[1] - dilation[1] * (kernel_w - 1) - 1) // stride[1] + 1
    if min(out_h, out_w) < 1:
        raise ValueError(
            f"the filter must fit in the padded scores, got kernel size {kernel_size} and dilation {dilation} "
            f"for length {length} and padding {padding}"
        )
    group_outs = out_channels // groups
    return Geometry(
        batch, groups, group_ins, group_outs, length, (out_h, out_w), kernel_size, stride, padding, dilation
    )
