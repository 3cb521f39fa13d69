"""Finds out whether an operator treats the slices along some axis independently, by running its reference on a few."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..harness.blame import ProjectError
from ..harness.inputs import Inputs
from ..harness.subject import Subject
from ..harness.torch_internals import tree_leaves, tree_map_only
from .oracle.observation import Observation, Tensors, is_gradient
from .oracle.operations import ReferenceMode
from .oracle.reference import Reference

_SLICES_PROBED = 4
_MOST_PROBED_ELEMENTS = 1 << 24
_MOST_TEMPORARY_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class Slicing:
    """A way to cut a case into slices that the operator treats independently, such as the rows of a softmax."""

    count: int
    elements_per_slice: int
    # The axis of each input and result that has slices. A gradient without one is a sum over them.
    input_axes: dict[str, int]
    result_axes: dict[str, int]

    def slice_inputs(self, inputs: Inputs, index: torch.Tensor) -> Inputs:
        """Return the inputs with only the slices in `index`. Inputs without the sliced axis stay whole."""
        return inputs.map_tensors(lambda name, tensor: take_slices(tensor, self.input_axes.get(name), index))


def take_slices(tensor: torch.Tensor, axis: int | None, index: torch.Tensor) -> torch.Tensor:
    """Return what `tensor.index_select(axis, index)` would, or the whole tensor if `axis` is None."""
    if axis is None:
        return tensor
    # Piece by piece, since torch's own gathers have had trouble past 2^31 elements.
    pieces = [tensor.narrow(axis, start, length) for start, length in find_consecutive_ranges(index)]
    return torch.cat(pieces, dim=axis)


def find_consecutive_ranges(index: torch.Tensor) -> list[tuple[int, int]]:
    """Return the start and the length of each range of consecutive numbers in a sorted index."""
    lengths = (index - torch.arange(len(index))).unique_consecutive(return_counts=True)[1]
    return list(zip(index[lengths.cumsum(0) - lengths].tolist(), lengths.tolist(), strict=True))


def find_slicing(subject: Subject, inputs: Inputs) -> Slicing | None:
    """Find an axis along which a large case splits into independent slices, such as rows. Return a `Slicing`, or None.

    The axes of the largest input are tried in order, by running the reference function of `subject` on a few slices.
    """
    tensors = inputs.tensors
    largest = max(tensors.values(), key=torch.Tensor.numel)
    for axis, count in enumerate(largest.shape[:-1]):
        axes = {name: axis for name, tensor in tensors.items() if tensor.ndim > axis and tensor.shape[axis] == count}
        elements_per_slice = sum(tensors[name].numel() for name in axes) // max(count, 1)
        largest_unsliced = max((tensor.numel() for name, tensor in tensors.items() if name not in axes), default=0)
        is_probe_small = (
            _SLICES_PROBED * elements_per_slice <= _MOST_PROBED_ELEMENTS
            and largest_unsliced <= _MOST_TEMPORARY_ELEMENTS
        )
        if count < 2 * _SLICES_PROBED or not is_probe_small:
            continue
        try:
            result_axes = _probe_independence(subject, inputs, axes)
        except ProjectError:
            continue
        if result_axes is not None:
            return Slicing(count, elements_per_slice, axes, result_axes)
    return None


def _probe_independence(subject: Subject, inputs: Inputs, input_axes: Mapping[str, int]) -> dict[str, int] | None:
    """Test whether the reference gives the same results on a few slices of the inputs apart as together.

    `input_axes` gives the axis along which to slice each input. If it does, return the matching axis of each result by
    name, and else None. The reference runs on the CPU, where inconsistent slices raise an exception and do not leave
    the device unusable.
    """
    on_cpu = subject.on_cpu()

    def run_on_slices(index: torch.Tensor, incoming: Tensors | None = None) -> tuple[Observation, Tensors]:
        """Return the reference's float64 results on the slices in `index`, and the incoming gradients that it used."""
        part = inputs.map_tensors(lambda name, tensor: take_slices(tensor, input_axes.get(name), index).cpu())
        reference = Reference(on_cpu, part, incoming)
        return reference.compute_truth(_TensorSizeLimit()), reference.incoming

    index = torch.arange(_SLICES_PROBED)
    together, incoming = run_on_slices(index)
    single, _ = run_on_slices(index[:1])
    result_axes = _infer_result_axes(together, single)
    if result_axes is None:
        return None
    parts = []
    for subset in (index[:1], index[1:]):
        sliced_incoming = {
            name: take_slices(gradient, result_axes[name], subset) for name, gradient in incoming.items()
        }
        parts.append(run_on_slices(subset, sliced_incoming)[0])
    return result_axes if _is_made_of_parts(together, parts[0], parts[1], result_axes) else None


def _infer_result_axes(together: Observation, single: Observation) -> dict[str, int] | None:
    """Return, by name, the axis of each result that corresponds to the axis along which the inputs were sliced.

    It is the one whose length differs between `together`, the results on a few slices, and `single`, those on one.
    Return None if an output has no such axis, or any result changes its shape in another way.
    """
    result_axes = {}
    for name, tensor in together.items():
        of_one_slice = single.get(name)
        if tensor is None or of_one_slice is None or tensor.ndim != of_one_slice.ndim:
            continue
        grown = [axis for axis in range(tensor.ndim) if tensor.shape[axis] != of_one_slice.shape[axis]]
        if len(grown) == 1 and tensor.shape[grown[0]] == _SLICES_PROBED:
            result_axes[name] = grown[0]
        elif grown or not is_gradient(name):
            return None
    return result_axes


def _is_made_of_parts(whole: Observation, first: Observation, second: Observation, axes: Mapping[str, int]) -> bool:
    """Return whether the results `whole` can be rebuilt from `first` and `second`, computed on two parts of the inputs.

    A result that has an axis in `axes` must be their concatenation along it, and any other must be their sum.
    """
    for name, tensor in whole.items():
        if tensor is None:
            continue
        one, other = first.get(name), second.get(name)
        if one is None or other is None:
            return False
        joined = torch.cat([one, other], axes[name]) if name in axes else one + other
        if not torch.allclose(joined.double(), tensor.double(), rtol=1e-4, atol=1e-6, equal_nan=True):
            return False
    return True


class _TensorSizeLimit(ReferenceMode):
    """Ends a probe before it makes a huge tensor, as a reference that pads to the whole case's lengths would."""

    def run_operation(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an operation, or raise `MemoryError` if a try on the meta device shows that its result would be huge."""
        meta_kwargs = kwargs | {"device": "meta"} if "device" in kwargs else kwargs
        try:
            meta_args = tree_map_only(torch.Tensor, lambda tensor: torch.empty_like(tensor, device="meta"), args)
            foreseen = tree_leaves(func(*meta_args, **meta_kwargs))
        except (RuntimeError, TypeError, ValueError, IndexError):  # its size depends on the values
            foreseen = []
        is_huge = any(isinstance(leaf, torch.Tensor) and leaf.numel() > _MOST_TEMPORARY_ELEMENTS for leaf in foreseen)
        if is_huge and not func.is_view:
            raise MemoryError
        return func(*args, **kwargs)
