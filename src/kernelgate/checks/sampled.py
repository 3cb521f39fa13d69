"""A case too large for a float64 copy. The kernel runs on all of it, and the reference on some slices."""

import random
from collections.abc import Iterable

import torch

from ..harness.inputs import Inputs
from ..harness.subject import Subject
from .call import Call
from .oracle.answer import Answer
from .oracle.observation import Observation
from .slices import Slicing, find_slicing, runs_of, take
from .trial import Trial

_SAMPLED_ELEMENTS, _FEWEST_SLICES, _MOST_SLICES = 1 << 22, 12, 256


def open_trial(subject: Subject, inputs: Inputs, guarded: bool, is_whole: bool = False) -> Trial:
    """Set up a case's trial. If it `is_whole`, the reference gets every slice in turn, until one is wrong."""
    is_huge = any(each.numel() > subject.backend.most_elements_checked_whole for each in inputs.tensors.values())
    if not (is_huge and subject.case.has_reference) or not (slicing := find_slicing(subject, inputs)):
        return Trial(subject, inputs, guarded)
    if is_whole:
        return _first_wrong_stretch(subject, inputs, guarded, slicing)
    chosen = _choose(slicing, inputs, subject.seed)
    trial = SampledTrial(subject, inputs, guarded, slicing, chosen)
    # Poison anywhere is worth a look, so slices that hold NaN join the sample.
    if suspects := trial.slices_with_nan():
        del trial
        trial = SampledTrial(subject, inputs, guarded, slicing, chosen.union(suspects))
    return trial


def _first_wrong_stretch(subject: Subject, inputs: Inputs, guarded: bool, slicing: Slicing) -> Trial:
    """Give the trial of the first stretch of slices that is wrong, or else that of the last."""
    length = max(_SAMPLED_ELEMENTS // slicing.elements_a_slice, _FEWEST_SLICES)
    start = 0
    while True:
        # The last overlaps the one before it, as a few slices alone say little of the usual error.
        start = max(min(start, slicing.extent - length), 0)
        stop = min(start + length, slicing.extent)
        trial = SampledTrial(subject, inputs, guarded, slicing, range(start, stop))
        if not trial.is_right:
            trial.remark = f"positions count from slice {start:,} of its {slicing.extent:,}"
            return trial
        if stop == slicing.extent:
            trial.remark = ""
            return trial
        del trial  # it holds a copy of the whole case
        start = stop


class SampledTrial(Trial):
    is_sampled = True

    def __init__(
        self, subject: Subject, inputs: Inputs, guarded: bool, slicing: Slicing, slices: Iterable[int]
    ) -> None:
        self._slicing = slicing
        self.index = torch.tensor(sorted(slices))
        super().__init__(subject, inputs, guarded)
        # Zero outside the sample, so that the gradient of a shared weight is the sample's alone.
        self.incoming = {name: self._spread(name, part) for name, part in self.answer.incoming.items()}
        self.remark = (
            f"the reference checked {len(self.index)} of its {slicing.extent:,} slices; positions count within those"
        )

    def shown(self, call: Call) -> Observation:
        return {name: None if each is None else self._sample(name, each) for name, each in call.seen.items()}

    def slices_with_nan(self) -> list[int]:
        found = []
        for name, axis in self._slicing.result_axes.items():
            tensor = self.ordinary.seen.get(name)
            if tensor is not None and tensor.is_floating_point() and self._has_slices(name, tensor):
                peaks = (
                    tensor.amax([other for other in range(tensor.ndim) if other != axis]) if tensor.ndim > 1 else tensor
                )
                found += peaks.isnan().nonzero().flatten()[:2].tolist()
        return sorted(set(found) - set(self.index.tolist()))

    def _work_out_answer(self) -> Answer:
        return Answer(self.subject, self._slicing.of_inputs(self.inputs, self.index))

    def _has_slices(self, name: str, tensor: torch.Tensor) -> bool:
        axis = self._slicing.result_axes.get(name)
        return axis is not None and tensor.ndim > axis and tensor.shape[axis] == self._slicing.extent

    def _sample(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return take(tensor, self._slicing.result_axes[name], self.index) if self._has_slices(name, tensor) else tensor

    def _spread(self, name: str, part: torch.Tensor) -> torch.Tensor:
        axis = self._slicing.result_axes[name]
        whole = part.new_zeros(*part.shape[:axis], self._slicing.extent, *part.shape[axis + 1 :])
        runs = runs_of(self.index)
        for (start, length), piece in zip(runs, part.split([length for _, length in runs], axis), strict=True):
            whole.narrow(axis, start, length).copy_(piece)
        return whole


def _choose(slicing: Slicing, inputs: Inputs, seed: int) -> set[int]:
    """Choose slices: both ends, both sides of where a grid axis or a 32-bit offset runs out, and some at random."""
    edges = {1, slicing.extent - 1, 65535, 65536}
    for name, axis in slicing.input_axes.items():
        tensor = inputs.tensors[name]
        edges |= {limit // max(tensor.stride(axis), 1) + 1 for limit in (2**31 // tensor.element_size(), 2**31, 2**32)}
    chosen = {at for edge in edges for at in (edge - 1, edge) if at < slicing.extent}
    wanted = min(max(_SAMPLED_ELEMENTS // slicing.elements_a_slice, _FEWEST_SLICES), _MOST_SLICES, slicing.extent)
    return chosen | set(random.Random(seed).sample(range(slicing.extent), max(wanted - len(chosen), 2)))
