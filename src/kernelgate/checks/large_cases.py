"""Opens a case's trial, and handles cases too large for a float64 copy.

For those the kernel runs on everything, and the reference only on some slices.
"""

import random
from collections.abc import Iterable

import torch

from ..harness.inputs import Inputs
from ..harness.subject import Subject
from .call import KernelCall
from .oracle.observation import Observation
from .slices import Slicing, find_consecutive_ranges, find_slicing, take_slices
from .trial import Trial

# How much the reference is given at a time.
_ELEMENTS_WANTED = 1 << 22
_FEWEST_SLICES = 12
_MOST_SLICES = 256
# The most programs that a CUDA grid can have along its second or third axis.
_GRID_AXIS_LIMIT = 65535


def open_trial(subject: Subject, inputs: Inputs, guarded: bool, is_whole: bool = False) -> Trial:
    """Run the reference on a test case's inputs, and return the `Trial` through which checks call and judge the kernel.

    `subject` holds the case and its functions. With `guarded`, tensors are padded to catch out-of-bounds access. For a
    very large case the reference runs only on a sample of independent slices, such as rows. With `is_whole`, it runs on
    every slice, a range at a time, until the kernel is wrong in one.
    """
    most_elements = subject.backend.max_elements_checked_in_full
    is_huge = any(tensor.numel() > most_elements for tensor in inputs.tensors.values())
    slicing = find_slicing(subject, inputs) if is_huge and subject.case.has_reference else None
    if slicing is None:
        return Trial(subject, inputs, guarded)
    if is_whole:
        return _find_first_wrong_range(subject, inputs, guarded, slicing)
    chosen = _choose_slices(slicing, inputs, subject.seed)
    trial = SlicedTrial(subject, inputs, guarded, slicing, chosen)
    # NaN anywhere may have come from a guard zone, so slices that hold some join the others.
    if suspects := trial.find_unchecked_slices_with_nan():
        del trial  # it holds a copy of the whole case
        trial = SlicedTrial(subject, inputs, guarded, slicing, chosen.union(suspects))
    return trial


class SlicedTrial(Trial):
    """A trial in which the kernel runs on the whole case, and is judged only on the given slices."""

    is_sliced = True

    def __init__(
        self, subject: Subject, inputs: Inputs, guarded: bool, slicing: Slicing, slices: Iterable[int]
    ) -> None:
        self._slicing = slicing
        self._index = torch.tensor(sorted(slices))
        super().__init__(subject, inputs, guarded)
        # Zero outside those slices, so that the gradient of a shared weight comes from them alone.
        self.incoming = {name: self._pad_with_zeros(name, part) for name, part in self.answer.incoming.items()}
        self.remark = (
            f"the reference checked {len(self._index)} of its {slicing.count:,} slices; positions count within those"
        )

    def select_judged_results(self, call: KernelCall) -> Observation:
        """Return a kernel call's results cut down to the slices, such as rows, that the reference was run on.

        Results without the sliced axis stay whole.
        """
        results: Observation = {}
        for name, tensor in call.seen.items():
            if tensor is not None and self._has_slices(name, tensor):
                tensor = take_slices(tensor, self._slicing.result_axes[name], self._index)
            results[name] = tensor
        return results

    def find_unchecked_slices_with_nan(self) -> list[int]:
        """Return the indices of slices, such as rows, where the kernel gave NaN and the reference was not run.

        At most two are taken from each result.
        """
        found = []
        for name, axis in self._slicing.result_axes.items():
            tensor = self.first_call.seen.get(name)
            if tensor is None or not tensor.is_floating_point() or not self._has_slices(name, tensor):
                continue
            other_axes = [other for other in range(tensor.ndim) if other != axis]
            peaks = tensor.amax(other_axes) if other_axes else tensor
            found += peaks.isnan().nonzero().flatten()[:2].tolist()
        return sorted(set(found) - set(self._index.tolist()))

    def _select_reference_inputs(self) -> Inputs:
        """Return the inputs that the reference is run on: only the slices that are being checked now."""
        return self._slicing.slice_inputs(self.inputs, self._index)

    def _has_slices(self, name: str, tensor: torch.Tensor) -> bool:
        """Return whether the result `name` has, at its full length, the axis along which this large case is sampled."""
        axis = self._slicing.result_axes.get(name)
        return axis is not None and tensor.ndim > axis and tensor.shape[axis] == self._slicing.count

    def _pad_with_zeros(self, name: str, part: torch.Tensor) -> torch.Tensor:
        """Return a full-size gradient for the output `name`, with `part` in the checked slices and zeros elsewhere."""
        axis = self._slicing.result_axes[name]
        whole = part.new_zeros(*part.shape[:axis], self._slicing.count, *part.shape[axis + 1 :])
        ranges = find_consecutive_ranges(self._index)
        pieces = part.split([length for _, length in ranges], axis)
        for (start, length), piece in zip(ranges, pieces, strict=True):
            whole.narrow(axis, start, length).copy_(piece)
        return whole


def _find_first_wrong_range(subject: Subject, inputs: Inputs, guarded: bool, slicing: Slicing) -> Trial:
    """Compare a very large case with its reference a range of slices at a time, stopping where the kernel is wrong.

    Return the `SlicedTrial` of that range, or of the last one if all are right. `slicing` says how the inputs divide
    into independent slices, such as rows. With `guarded`, tensors are padded to catch out-of-bounds access.
    """
    length = max(_ELEMENTS_WANTED // slicing.elements_per_slice, _FEWEST_SLICES)
    start = 0
    while True:
        # The last range overlaps the one before it, as a few slices alone say little of the usual error.
        start = max(min(start, slicing.count - length), 0)
        stop = min(start + length, slicing.count)
        trial = SlicedTrial(subject, inputs, guarded, slicing, range(start, stop))
        if not trial.is_right:
            trial.remark = f"positions count from slice {start:,} of its {slicing.count:,}"
            return trial
        if stop == slicing.count:
            trial.remark = ""
            return trial
        del trial  # it holds a copy of the whole case
        start = stop


def _choose_slices(slicing: Slicing, inputs: Inputs, seed: int) -> set[int]:
    """Return the indices of the slices, such as rows, on which to compare a very large case with its reference.

    They are both ends, both sides of where a CUDA grid axis or a 32-bit offset overflows, and some at random.
    """
    edges = {1, slicing.count - 1, _GRID_AXIS_LIMIT, _GRID_AXIS_LIMIT + 1}
    for name, axis in slicing.input_axes.items():
        tensor = inputs.tensors[name]
        for offset_limit in (2**31 // tensor.element_size(), 2**31, 2**32):
            edges.add(offset_limit // max(tensor.stride(axis), 1) + 1)
    beside_edges = edges | {edge - 1 for edge in edges}
    chosen = {index for index in beside_edges if index < slicing.count}
    wanted = min(max(_ELEMENTS_WANTED // slicing.elements_per_slice, _FEWEST_SLICES), _MOST_SLICES, slicing.count)
    return chosen | set(random.Random(seed).sample(range(slicing.count), max(wanted - len(chosen), 2)))
