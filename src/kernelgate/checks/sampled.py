"""A case too large for a float64 copy. The kernel runs on all of it, and the reference on some slices."""

import random

import torch

from ..harness.inputs import Inputs
from ..harness.subject import Subject
from .call import Call
from .oracle.answer import Answer
from .oracle.observation import Observation
from .slices import Slicing, find_slicing, take
from .trial import Trial

_SAMPLED_ELEMENTS, _FEWEST_SLICES, _MOST_SLICES = 1 << 22, 12, 256


def open_trial(subject: Subject, inputs: Inputs, guarded: bool) -> Trial:
    is_huge = any(each.numel() > subject.backend.most_elements_checked_whole for each in inputs.tensors.values())
    if not (is_huge and subject.case.has_reference) or not (slicing := find_slicing(subject, inputs)):
        return Trial(subject, inputs, guarded)
    trial = SampledTrial(subject, inputs, guarded, slicing, [])
    # Poison anywhere is worth a look, so slices that hold NaN join the sample.
    if suspects := trial.slices_with_nan():
        del trial
        trial = SampledTrial(subject, inputs, guarded, slicing, suspects)
    return trial


class SampledTrial(Trial):
    is_sampled = True

    def __init__(self, subject: Subject, inputs: Inputs, guarded: bool, slicing: Slicing, also: list[int]) -> None:
        self._slicing = slicing
        self.index = torch.tensor(sorted({*_choose(slicing, inputs, subject.seed), *also}))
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
        for position, at in enumerate(self.index.tolist()):
            whole.select(axis, at).copy_(part.select(axis, position))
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
