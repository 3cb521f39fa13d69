"""The reference in a test: the steps from an operator's inputs to the tensors that its results are compared with."""

from collections.abc import Iterable, Mapping

import torch

from .comparing import Expected, as_a_whole, in_pieces
from .tape import Step, Tape, Value
from .twins import Twins

_TAKES_ONLY_THE_FORM = ("zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones", "new_empty")
_NOT_COMPARED = "does not compare most of a result with a tensor that it computes from the inputs"


class NoReference(Exception):
    """Raised with the reason, in words that follow "its test"."""


class Recipe:
    """`given` are the values of a call's inputs, and `results` those of what it returned or wrote, each by name.

    A wrong kernel is paired as a right one was, as long as its test compares outright or fails.
    """

    def __init__(self, tape: Tape, given: Mapping[str, Value], results: Mapping[str, Value]) -> None:
        self._given, self._results = given, results
        self._twin_of = Twins(given).of
        self.expected: dict[str, Expected] = {}
        varied = {value.origin for value in given.values() if value.dtype.is_floating_point}
        refusals = []
        for name, result in results.items():
            for whole in as_a_whole(tape, result):
                if not (refusal := self._refusal_of(*whole.values)):
                    self.expected[name] = whole
                    break
                refusals.append(refusal)
            else:
                if pieces := in_pieces(tape, result, varied, lambda it: not self._refusal_of(it)):
                    self.expected[name] = pieces
        if not self.expected:
            raise refusals[0] if refusals else NoReference(_NOT_COMPARED)
        self.agrees = all(each.agrees for each in self.expected.values())
        self._values = self._ancestors(value for each in self.expected.values() for value in each.values)
        self._twins = {value: twin for value in self._values if (twin := self._twin_of(value))}
        self.is_a_guess = any(twin.is_a_guess for twin in self._twins.values())
        steps = {it.step for it in self._values if it.step and it not in self._twins}
        self.steps: list[Step] = sorted(steps, key=lambda step: step.index)
        self._require_all_inputs()
        self._require_no_numbers(tape)

    def is_differentiable_in(self, name: str) -> bool:
        """Whether the test lets the reference's gradient reach an input, if it gives it any."""
        has_gradients = any(value.needs_grad for each in self.expected.values() for value in each.values)
        return not has_gradients or any(it.needs_grad for it, twin in self._twins.items() if name in twin.names)

    def run(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Work out the expected tensors for other inputs, in the shapes and types of the kernel's."""
        # Where the inputs are widened, so are the test's casts to their types.
        by_size = sorted(self._given.items(), key=lambda each: each[1].shape.numel())
        dtypes = {value.dtype: tensors[name].dtype for name, value in by_size if value.dtype.is_floating_point}
        made = {it: it.kept.detach().clone() for it in self._values if it.kept is not None and it not in self._twins}
        for value, twin in self._twins.items():
            tensor = twin.put_together(tensors)
            dtype = tensor.dtype if value.dtype == self._given[twin.names[0]].dtype else value.dtype
            made[value] = tensor.reshape(value.shape).to(value.device, dtype, copy=True)
        outputs: dict[Step | None, list[Value]] = {step: [] for step in self.steps}
        for value in self._values - made.keys():
            outputs[value.step].append(value)
        for step in self.steps:
            places = step.replay(made, dtypes)
            made |= {value: places[value.place] for value in outputs[step]}
        return {name: _like(it.put_together(made), self._results[name], dtypes) for name, it in self.expected.items()}

    def _ancestors(self, values: Iterable[Value]) -> set[Value]:
        """Gather values with all that they come from, back to those that stand for inputs."""
        pending, found = list(values), set()
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                if value.step and value.step.launches and not self._twin_of(value):
                    raise NoReference(f"compares it with the result of other kernels, those of {value.step.name}")
                if not self._twin_of(value) and value.step:
                    pending += value.step.inputs.values()
        return found

    def _refusal_of(self, expected: Value) -> NoReference | None:
        try:
            self._require_usable(self._ancestors([expected]))
        except NoReference as refusal:
            return refusal.with_traceback(None)  # which would keep the test's tensors alive
        return None

    def _require_usable(self, values: set[Value]) -> None:
        if any(it.is_unexplained and not self._twin_of(it) for it in values):
            raise NoReference("builds its expected tensor by writing to views of it")
        if not self._depends_on_the_inputs(values):
            raise NoReference("compares it with a tensor that is not computed from its inputs")

    def _depends_on_the_inputs(self, values: set[Value]) -> bool:
        steps = {it.step for it in values if it.step and not self._twin_of(it)}
        read = (it for step in steps if step.name not in _TAKES_ONLY_THE_FORM for it in step.inputs.values())
        return any(map(self._twin_of, read if steps else values))

    def _require_all_inputs(self) -> None:
        """Refuse a reference that would not follow an input which the checks vary."""
        used = {self._given[name].origin for twin in self._twins.values() for name in twin.names}
        for name, value in self._given.items():
            is_varied = value.dtype.is_floating_point and value.shape.numel() and name not in self._results
            if is_varied and value.origin not in used:
                raise NoReference(f"does not compute its expected tensor from {name} as the kernel gets it")

    def _require_no_numbers(self, tape: Tape) -> None:
        last = max((step.index for step in self.steps), default=-1)
        for step in (step for step in tape.read_out if step.index < last):
            try:
                values = self._ancestors(step.inputs.values())
            except NoReference:  # the number comes from a kernel, and is only looked at
                continue
            if any(map(self._twin_of, values)):
                raise NoReference(f"takes a number out of the inputs with `{step.name}`, which could not follow them")


def _like(tensor: torch.Tensor, result: Value, dtypes: Mapping[torch.dtype, torch.dtype]) -> torch.Tensor:
    tensor = tensor.reshape(result.shape) if tensor.numel() == result.shape.numel() else tensor
    return tensor.to(result.device, dtypes.get(result.dtype, result.dtype))
