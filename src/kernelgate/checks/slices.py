"""Finds out whether an operator treats the slices along some axis independently, by asking its reference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..harness.blame import Raised
from ..harness.inputs import Inputs
from ..harness.subject import Subject
from .oracle.observation import Observation, Tensors, is_gradient
from .oracle.reference import Reference

_PROBED = 4
_LARGEST_PROBE = 1 << 24
_LARGEST_TEMPORARY = 1 << 26


class _StaysSmall(TorchDispatchMode):
    """Ends a probe before it makes a huge tensor, as a reference that pads to the whole case's lengths would."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            shapes = tree_map_only(torch.Tensor, lambda it: torch.empty_like(it, device="meta"), args)
            foreseen = tree_leaves(func(*shapes, **kwargs | ({"device": "meta"} if "device" in kwargs else {})))
        except (RuntimeError, TypeError, ValueError, IndexError):  # its size depends on the values
            foreseen = []
        if not func.is_view and any(it.numel() > _LARGEST_TEMPORARY for it in foreseen if isinstance(it, torch.Tensor)):
            raise MemoryError
        return func(*args, **kwargs)


@dataclass(frozen=True)
class Slicing:
    extent: int
    elements_a_slice: int
    # The axis of each input and result that has slices. A gradient without one is a sum over them.
    input_axes: dict[str, int]
    result_axes: dict[str, int]

    def of_inputs(self, inputs: Inputs, index: torch.Tensor) -> Inputs:
        return inputs.with_data(lambda name, tensor: take(tensor, self.input_axes.get(name), index))


def take(tensor: torch.Tensor, axis: int | None, index: torch.Tensor) -> torch.Tensor:
    if axis is None:
        return tensor
    # Piece by piece, since torch's own gathers have had trouble past 2^31 elements.
    return torch.cat([tensor.narrow(axis, start, length) for start, length in runs_of(index)], dim=axis)


def runs_of(index: torch.Tensor) -> list[tuple[int, int]]:
    """Give the start and the length of each run of consecutive numbers."""
    lengths = (index - torch.arange(len(index))).unique_consecutive(return_counts=True)[1]
    return list(zip(index[lengths.cumsum(0) - lengths].tolist(), lengths.tolist(), strict=True))


def find_slicing(subject: Subject, inputs: Inputs) -> Slicing | None:
    tensors = inputs.tensors
    largest = max(tensors.values(), key=torch.Tensor.numel)
    for axis, extent in enumerate(largest.shape[:-1]):
        axes = {name: axis for name, each in tensors.items() if each.ndim > axis and each.shape[axis] == extent}
        elements = sum(tensors[name].numel() for name in axes) // max(extent, 1)
        whole = max((each.numel() for name, each in tensors.items() if name not in axes), default=0)
        if extent >= 2 * _PROBED and _PROBED * elements <= _LARGEST_PROBE and whole <= _LARGEST_TEMPORARY:
            try:
                result_axes = _probe(subject, inputs, axes)
            except Raised:
                continue
            if result_axes is not None:
                return Slicing(extent, elements, axes, result_axes)
    return None


def _probe(subject: Subject, inputs: Inputs, axes: Mapping[str, int]) -> dict[str, int] | None:
    """Try the reference on the CPU, where inconsistent slices raise an exception and do not poison the device."""
    on_cpu = subject.on_cpu()

    def truth(index: torch.Tensor, incoming: Tensors | None = None) -> tuple[Observation, Tensors]:
        part = inputs.with_data(lambda name, tensor: take(tensor, axes.get(name), index).cpu())
        reference = Reference(on_cpu, part, incoming)
        return reference.truth(_StaysSmall()), reference.incoming

    index = torch.arange(_PROBED)
    (whole, incoming), (one, _) = truth(index), truth(index[:1])
    found: dict[str, int] = {}
    for name, tensor in whole.items():
        single = one.get(name)
        if tensor is None or single is None or tensor.ndim != single.ndim:
            continue
        differing = [axis for axis in range(tensor.ndim) if tensor.shape[axis] != single.shape[axis]]
        if len(differing) == 1 and tensor.shape[differing[0]] == _PROBED:
            found[name] = differing[0]
        elif differing or not is_gradient(name):
            return None

    parts = [
        truth(some, {name: take(each, found[name], some) for name, each in incoming.items()})[0]
        for some in (index[:1], index[1:])
    ]
    for name, tensor in whole.items():
        pieces = [piece for part in parts if (piece := part.get(name)) is not None]
        if tensor is not None:
            if len(pieces) != len(parts):
                return None
            joined = torch.cat(pieces, found[name]) if name in found else pieces[0] + pieces[1]
            if not torch.allclose(joined.double(), tensor.double(), rtol=1e-4, atol=1e-6, equal_nan=True):
                return None
    return found
