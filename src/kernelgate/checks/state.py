"""What one call leaves behind for the next: a stale cache, a reused output buffer, or values saved outside `ctx`."""

from collections.abc import Iterator

import torch

from ..harness.blame import during
from ..harness.inputs import Inputs, bytes_of
from .oracle.answer import Answer
from .oracle.observation import identical
from .trial import Fault, Trial

_KIND = "depends on an earlier call"
OTHER_SEED = 7919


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
        again = trial.begin(other, answer.incoming)
        again.inputs = _refilled(first.inputs, again.inputs)
        if detail := trial.objection(again.forward().backward().finish(), answer):
            yield Fault(_KIND, f"called again with new values in the same tensors, {detail}", again, answer)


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
