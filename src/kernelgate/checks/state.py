"""What one call leaves behind for the next: a stale cache, a reused output buffer, or values saved outside `ctx`."""

from collections.abc import Iterator

import torch

from ..harness.blame import during
from ..harness.inputs import Inputs, bytes_of
from .oracle.answer import Answer
from .oracle.observation import Observation, identical, is_gradient
from .trial import Fault, Trial

_KIND = "depends on an earlier call"
OTHER_SEED = 7919
_MOST_INPUTS = 8


def check(trial: Trial) -> Iterator[Fault]:
    subject = trial.subject
    other = subject.with_seed(subject.seed + OTHER_SEED).make_inputs()
    answer = Answer(subject, other)

    first = trial.begin().forward()
    with during(circumstance="when it is called again with other values"):
        between = trial.run(other, answer.incoming)
    if detail := trial.objection(between, answer):
        kind = _KIND if _repeats_an_earlier_answer(trial, between.seen, answer) else f"{_KIND}, or on the values"
        yield Fault(kind, f"called again with other values, {detail}", between, answer)
        return
    if overwritten := [name for name, output in first.outputs.items() if not identical(output, first.seen[name])]:
        yield Fault(_KIND, f"a later call overwrote {', '.join(overwritten)}, which an earlier one had returned")
        return
    if detail := trial.objection(first.backward().finish()):
        yield Fault(_KIND, f"with another call between its forward and backward passes, {detail}", first)
        return

    if layouts_of(other) == layouts_of(first.inputs):
        if not subject.case.has_reference and (ignored := _ignored_inputs(trial, other, between.seen)):
            yield Fault(_KIND, f"called again with other values in {ignored}, it gave the same result")
            return
        again = trial.begin(other, answer.incoming)
        again.inputs = _refilled(first.inputs, again.inputs)
        if detail := trial.objection(again.forward().backward().finish(), answer):
            yield Fault(_KIND, f"called again with new values in the same tensors, {detail}", again, answer)


def _ignored_inputs(trial: Trial, other: Inputs, with_other: Observation) -> str:
    """Name inputs that must matter, and whose new values change nothing. That shows a stale cache."""
    old, new = trial.inputs.tensors, other.tensors
    outputs = {name: it for name, it in trial.actual.items() if it is not None and not is_gradient(name)}

    def is_as_before(seen: Observation) -> bool:
        return all(identical(tensor, seen.get(name)) for name, tensor in outputs.items())

    def varies(tensor: torch.Tensor | None) -> bool:
        is_wide = tensor is not None and tensor.is_floating_point() and tensor.element_size() > 1
        return tensor is not None and is_wide and tensor.numel() > 1 and bool(tensor.max() > tensor.min())

    changed = [name for name in old if not identical(old[name], new[name])]
    if not any(map(varies, outputs.values())):
        return ""
    if changed and len(changed) == len(old) and is_as_before(with_other) and not trial.answer.is_random:
        return ", ".join(changed)
    for name in [name for name in changed if varies(trial.actual.get(f"{name}.grad"))][:_MOST_INPUTS]:
        mixed = trial.inputs.with_data(lambda each, tensor: new[each].detach() if each == name else tensor)  # noqa: B023
        if is_as_before(trial.begin(mixed).forward().finish().seen):
            return name
    return ""


def _repeats_an_earlier_answer(trial: Trial, seen: dict[str, torch.Tensor | None], answer: Answer) -> bool:
    return any(
        each.kind and identical(seen.get(each.tensor), trial.actual.get(each.tensor)) for each in answer.judge(seen)
    )


def layouts_of(inputs: Inputs) -> dict[str, object]:
    return {
        name: (each.shape, each.stride(), each.storage_offset(), each.dtype, each.untyped_storage().nbytes())
        for name, each in inputs.tensors.items()
    }


def _refilled(old: Inputs, new: Inputs) -> Inputs:
    """The new arguments, in the very tensors that held the old ones."""
    tensors = old.tensors

    def refill(name: str, tensor: torch.Tensor) -> torch.Tensor:
        bytes_of(tensors[name].untyped_storage()).copy_(bytes_of(tensor.untyped_storage()))
        torch.autograd.graph.increment_version(tensors[name])  # as an in-place update would
        return tensors[name]

    return new.replacing(refill)
