"""The sizes of one call, checked once and shared by its kernels."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

IntOrPair: TypeAlias = int | Sequence[int]


class Geometry(NamedTuple):
    """Pairs are (along the queries, along the keys)."""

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

    def flattened(self) -> list[int]:
        """As a custom operator can take it."""
        return [*self[:5], *self.out_size, *self.kernel_size, *self.stride, *self.padding, *self.dilation]

    @classmethod
    def unflattened(cls, sizes: Sequence[int]) -> "Geometry":
        return cls._make((*sizes[:5], *zip(sizes[5::2], sizes[6::2], strict=True)))

    def kernel_arguments(self) -> tuple[int, ...]:
        """What each convolution kernel takes after its pointers."""
        sizes = (self.groups, self.group_ins, self.group_outs, self.length, *self.out_size, *self.padding)
        return (*sizes, *self.kernel_size, *self.stride, *self.dilation)


def as_pair(name: str, value: IntOrPair, least: int) -> tuple[int, int]:
    pair = value if isinstance(value, Sequence) else (value, value)
    if len(pair) == 2 and all(isinstance(each, int) and each >= least for each in pair):
        return pair[0], pair[1]
    raise ValueError(f"{name} must be an integer of at least {least}, or a pair of them, got {value!r}")


def require_groups(groups: int, in_channels: int, out_channels: int) -> None:
    if min(in_channels, out_channels) < 1:
        raise ValueError(f"the channel counts must be positive, got {in_channels} in and {out_channels} out")
    if not isinstance(groups, int) or groups < 1 or in_channels % groups or out_channels % groups:
        raise ValueError(f"groups must divide the {in_channels} input and {out_channels} output channels, got {groups}")


def checked_geometry(
    scores: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: IntOrPair,
    padding: IntOrPair,
    dilation: IntOrPair,
    groups: int,
) -> Geometry:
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

    stride = as_pair("stride", stride, least=1)
    padding = as_pair("padding", padding, least=0)
    dilation = as_pair("dilation", dilation, least=1)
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
