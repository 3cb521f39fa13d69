"""What the call changed in its inputs and incoming gradients, beyond what the manifest declares."""

from collections.abc import Iterator

import torch

from ..harness.inputs import bytes_of, viewing
from ..harness.subject import INCOMING_GRADIENT
from .oracle.mismatch import count_and_place
from .oracle.observation import bits, identical
from .trial import Fault, Trial


def check(trial: Trial) -> Iterator[Fault]:
    call, operator = trial.ordinary, trial.subject.operator
    before, after = trial.inputs.tensors, call.inputs.tensors
    written = trial.inputs.tensors_of(trial.subject.written_arguments)

    has_changed_an_input = False
    for name in before:
        shares_a_written_one = any(before[name].data_ptr() == each.data_ptr() for each in written.values())
        if not shares_a_written_one and not identical(before[name], after[name]):
            advice = "if that is by design, name it in `mutates` or `destroys`"
            yield Fault("input changed", f"{name} {_change(before[name], after[name])}; {advice}", severity={name: 1})
            has_changed_an_input = True
    if has_changed_an_input:
        return
    for name, gradient in call.incoming.items():
        original = call.given_incoming[name].to(gradient.dtype)
        if INCOMING_GRADIENT not in operator.destroys and not identical(original, gradient):
            advice = f"if that is by design, add {INCOMING_GRADIENT!r} to `destroys`"
            yield Fault("incoming gradient changed", f"the gradient of {name} {_change(original, gradient)}; {advice}")
    if not trial.is_sampled:
        yield from _stray_writes(trial) if trial.subject.case.has_reference else ()
        yield from _writes_between_elements(before, after)


def _stray_writes(trial: Trial) -> Iterator[Fault]:
    """Find changes where the reference makes none, even those too small to be wrong."""
    for name, original in trial.inputs.tensors_of(trial.subject.operator.mutates).items():
        truth, actual = trial.answer.truth[name], trial.actual[name]
        if truth is not None and actual is not None and truth.shape == actual.shape == original.shape:
            kept = truth == original.to(truth.dtype)
            stray = kept & (actual.to(truth.dtype) != truth)
            # Otherwise all of it is recomputed, and a few values came out as they were.
            if stray.any() and kept.double().mean() > 0.01:
                where = count_and_place(stray)
                yield Fault(
                    "stray write",
                    f"{name} is changed where the reference leaves it alone: {where}",
                    severity={name: int(stray.sum())},
                )


def _writes_between_elements(before: dict[str, torch.Tensor], after: dict[str, torch.Tensor]) -> Iterator[Fault]:
    for name, tensor in before.items():
        storage, used = tensor.untyped_storage(), after[name].untyped_storage()
        if tensor.nbytes >= storage.nbytes() or storage.nbytes() != used.nbytes():
            continue
        expected = storage.clone()
        for other, original in before.items():
            if original.untyped_storage().data_ptr() == storage.data_ptr() and 0 not in original.stride():
                viewing(expected, like=original).copy_(after[other].detach())
        if not torch.equal(bytes_of(expected), bytes_of(used)):
            yield Fault("write outside a tensor", f"{name} is a view, and the rest of its buffer was changed")
            return


def _change(before: torch.Tensor, after: torch.Tensor) -> str:
    if before.shape != after.shape:
        return f"was reshaped from {tuple(before.shape)} to {tuple(after.shape)}"
    return f"was overwritten in {count_and_place(bits(before) != bits(after))}"
