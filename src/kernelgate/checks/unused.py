"""NaN in the input elements that the result does not depend on, as in a freed page or a masked key."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..harness.inputs import Inputs
from .oracle.observation import PACKED_FP4, Observation, Tensors, identical, is_gradient
from .oracle.operations import Mode, name_of
from .oracle.reference import Reference
from .trial import Fault, NotApplicable, Trial
from .values import is_normalised

_VARIATION = "inputs that show what is unused"
# Beyond this a value is taken for a mask's, and it is far enough to win any comparison with an ordinary one.
_HUGE = 1e4


class _ZeroWins(Mode):
    """Makes zero times NaN zero, so that NaN reaches only what depends on it."""

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name_of(func) == "mul" and not func._schema.is_mutable:
            return func(*args, **kwargs).masked_fill(torch.as_tensor(args[0] == 0) | (args[1] == 0), 0)
        if name_of(func) not in ("mm", "bmm"):
            return func(*args, **kwargs)
        left, right = args
        reached = left.isnan().double() @ (right != 0).double() + (left != 0).double() @ right.isnan().double()
        return func(*(it.masked_fill(it.isnan(), 0) for it in args)).masked_fill(reached > 0, torch.nan)


def check(trial: Trial) -> Iterator[Fault]:
    if trial.answer.is_random:
        raise NotApplicable("what a random operator uses depends on its draw")
    if not (unused := _unused_elements(trial)):
        raise NotApplicable("the reference's gradients show no input element that it leaves unused")
    outputs = [name for name in trial.answer.tolerances if not is_gradient(name)]
    for name, marked in unused.items():
        how = f"with NaN in the {int(marked.sum()):,} elements of {name} that the reference does not use"
        call = trial.run_unless_refused(_filled(trial.inputs, {name: marked}, torch.nan), how)
        if call and (detail := trial.objection(call, names=outputs)):
            advice = "mask the load, or select with `where`: zero times NaN is NaN"
            yield Fault("depends on unused memory", f"{how}, {detail}\n  {advice}", call, severity={name: 1})


def _unused_elements(trial: Trial) -> Tensors:
    """Find elements that have no gradient, and that change nothing when they are made NaN or huge.

    The zeros and infinities among the floats are taken out first. What only they hide, no kernel can leave unread.
    """
    written = trial.inputs.tensors_of(trial.subject.written_arguments)

    def plain(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point() or tensor.dtype == PACKED_FP4:
            return tensor
        values = tensor.detach().float()
        return (
            values.where((values != 0) & (values.abs() < _HUGE), 1).to(tensor.dtype).requires_grad_(name not in written)
        )

    inputs = trial.inputs.replacing(plain)
    if not inputs.differentiable or not (truth := _truth(trial, inputs)):
        return {}
    found = {}
    for name, tensor in inputs.differentiable.items():
        gradient = truth.get(f"{name}.grad")
        is_free = 0 not in trial.inputs.tensors[name].stride() and not is_normalised(trial.inputs.tensors[name])
        if gradient is not None and is_free and (marked := gradient == 0).any():
            largest = min(_HUGE, torch.finfo(tensor.dtype).max)
            others = (
                _truth(trial, _filled(inputs, {name: marked}, it), _ZeroWins()) for it in (torch.nan, largest, -largest)
            )
            if all(_has_the_same_outputs(truth, other) for other in others):
                found[name] = marked
    return found


def _truth(trial: Trial, inputs: Inputs, *modes: Mode) -> Observation:
    subject = trial.subject
    return subject.unless_refused(_VARIATION, lambda: Reference(subject, inputs, None, _VARIATION).truth(*modes)) or {}


def _has_the_same_outputs(one: Observation, other: Observation) -> bool:
    pairs = [(tensor, other.get(name)) for name, tensor in one.items() if not is_gradient(name)]
    return all(
        identical(a, b) or (a is not None and b is not None and a.element_size() > 1 and torch.equal(a, b))
        for a, b in pairs
    )


def _filled(inputs: Inputs, marks: Tensors, value: float) -> Inputs:
    def fill(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name not in marks:
            return tensor
        wide = tensor if tensor.element_size() > 1 else tensor.float()
        return torch.empty_like(tensor).copy_(wide.masked_fill(marks[name], value))

    return inputs.with_data(fill)
