"""Finds the dimensions along which a case can grow, and makes its inputs at a larger size.

A dimension is an argument of the input maker, or a set of axes of the inputs that have one size. The second kind
serves adopted calls, which have no input maker, and sizes that an input maker fixes, such as that of a cache.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ...harness.hollow import HollowMemory, TensorTooLarge
from ...harness.inputs import Inputs
from ...harness.subject import Subject

# A tensor's name, and the number of one of its axes.
Axis = tuple[str, int]

_INDEX_DTYPES = (torch.int32, torch.int64)


@dataclass(frozen=True)
class Argument:
    """An argument of the input maker that is a whole number, or a list of them."""

    name: str
    value: int | tuple[int, ...]

    def times(self, factor: int) -> int | list[int]:
        """Return the argument's value with each number multiplied by a factor."""
        if isinstance(self.value, int):
            return self.value * factor
        return [number * factor for number in self.value]


@dataclass(frozen=True)
class AxisGroup:
    """Axes of the inputs that have one size, and so are taken to grow together, with the numbers that equal it."""

    axes: tuple[Axis, ...]
    size: int
    # The integer tensors whose values are places along these axes, as the pages in a page table are.
    tables: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """Return the words for this dimension in a message, such as "axis 0 of x"."""
        tensor, axis = self.axes[0]
        return f"axis {axis} of {tensor}"


Dimension = Argument | AxisGroup
# The factor by which each dimension has grown.
Growth = Mapping[Dimension, int]


class GrowingCase:
    """Makes the inputs of one case at any size. Its methods must be called while a `HollowMemory` is active."""

    def __init__(self, subject: Subject, adopted_inputs: Inputs | None) -> None:
        """Prepare to grow a case. `adopted_inputs` are those of its call, if it has no input maker."""
        self.subject = subject
        self._adopted_inputs = adopted_inputs

    def make_inputs(self, growth: Growth) -> Inputs:
        """Return fresh inputs in which each dimension of `growth` is that many times as large as in the case."""
        if self._adopted_inputs:
            inputs = self._adopted_inputs.map_tensors(lambda _, tensor: tensor.clone())
        else:
            grown = {each.name: each.times(factor) for each, factor in growth.items() if isinstance(each, Argument)}
            inputs = self.subject.with_params(grown).make_inputs()
        for dimension, factor in growth.items():
            if isinstance(dimension, AxisGroup):
                inputs = _grow_axes(inputs, dimension, factor)
        return inputs

    def list_shapes(self, growth: Growth) -> dict[str, tuple[int, ...]]:
        """Return the shape of each input tensor of the grown case, by its name."""
        with HollowMemory():
            return {name: tensor.shape for name, tensor in self.make_inputs(growth).tensors.items()}

    def list_arguments(self) -> list[Argument]:
        """Return the input maker's arguments that could be sizes, with those that the case leaves at their default."""
        if self._adopted_inputs:
            return []
        parameters = inspect.signature(self.subject.load_input_maker()).parameters.values()
        values = {parameter.name: parameter.default for parameter in parameters} | self.subject.case.params
        arguments = []
        for name, value in values.items():
            if _is_size(value):
                arguments.append(Argument(name, value))
            elif isinstance(value, list | tuple) and any(map(_is_size, value)) and {*map(type, value)} == {int}:
                arguments.append(Argument(name, tuple(value)))
        return arguments


def group_axes(inputs: Inputs) -> Iterator[AxisGroup]:
    """Yield a group for each size that axes of the inputs have. Of axes of size 1, only first axes are grouped.

    A size that only tables of indices have is left out, since their values decide how long they may be.
    """
    data = {name for name, tensor in inputs.tensors.items() if tensor.dtype not in _INDEX_DTYPES}
    axes_by_size: dict[int, list[Axis]] = defaultdict(list)
    # The largest tensor comes first, and names the group.
    for name, tensor in sorted(inputs.tensors.items(), key=lambda item: -item[1].numel()):
        for axis, size in enumerate(tensor.shape):
            if size > 1 or (size == 1 and axis == 0 and tensor.dim() > 1):
                axes_by_size[size].append((name, axis))
    for size, axes in axes_by_size.items():
        if not data or any(name in data for name, _ in axes):
            yield AxisGroup(tuple(axes), size)


def list_possible_tables(inputs: Inputs, group: AxisGroup) -> list[str]:
    """Return the names of the integer inputs whose values could all be places along a group's axes."""
    return [
        name
        for name, tensor in inputs.tensors.items()
        if tensor.dtype in _INDEX_DTYPES and tensor.numel() and 0 <= int(tensor.max()) <= group.size
    ]


def _grow_axes(inputs: Inputs, group: AxisGroup, factor: int) -> Inputs:
    """Return inputs in which a group's axes are `factor` times as long, and its tables point at their far end."""

    def grow_tensor(name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return one input tensor at its new size, with its axes in the same order in memory."""
        if name in group.tables:
            tensor = _move_to_far_end(tensor, group.size, factor)
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        tensor = tensor.permute(order)
        for position, axis in enumerate(order):
            if (name, axis) in group.axes:
                tensor = tensor.repeat_interleave(factor, position)
        return tensor.permute([order.index(axis) for axis in range(len(order))])

    def grow_number(_: str, number: int) -> int:
        """Return a whole number among the arguments, multiplied by the factor if it is the size of the axes."""
        return number * factor if type(number) is int and number == group.size > 1 else number

    return inputs.map_tensors(grow_tensor).map_values(grow_number, kind=int)


def _move_to_far_end(table: torch.Tensor, size: int, factor: int) -> torch.Tensor:
    """Return a table of places along an axis of this size, for the axis made `factor` times as long.

    A table that holds the size itself is one of lengths or boundaries, and is stretched. Any other is one of indices,
    and is moved, except for its negative entries, which mark padding.
    """
    if size * factor > torch.iinfo(table.dtype).max:
        raise TensorTooLarge(f"a table of {table.dtype} cannot hold an index of {size * factor:,}")
    if int(table.max()) == size:
        return table * factor
    return torch.where(table >= 0, table + size * (factor - 1), table)


def _is_size(value: Any) -> bool:
    """Return whether a value is a whole number above zero, and not a boolean."""
    return type(value) is int and value > 0
