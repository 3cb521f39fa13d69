"""The right answer for one set of inputs, and the judgement of a kernel's against it."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch

from ...harness.blame import acting
from ...harness.inputs import Inputs
from ...harness.subject import Subject
from . import mismatch
from .comparer import Comparer
from .observation import Observation, Tensors, identical, is_gradient
from .reference import Reference
from .rounding import NarrowingWatch
from .tolerance import Tolerance

_NOISY_RUNS = 4
_JUMP_RUNS = 16
# Well past any sound kernel's rounding, so that a step within its reach is crossed in about half of the runs.
_JUMP_REACH, _JUMP_REACH_IN_FP32 = 4, 64
_TANGENT = 2.0**-10


@dataclass(frozen=True)
class Judgement:
    """Of one tensor. Without a `kind` of fault, it is right."""

    tensor: str
    kind: str = ""
    detail: str = ""
    error: float | None = None
    limit: float | None = None
    severity: dict[str, float] = field(default_factory=dict)


class Answer:
    """Limits only ever widen, so the costly runs that widen them wait until something would fail without them.

    With `exact_inputs` off, the kernel may be as wrong as rounding its inputs would make it.
    """

    def __init__(
        self,
        subject: Subject,
        inputs: Inputs,
        incoming: Tensors | None = None,
        exact_inputs: bool = True,
        notes_narrowing: bool = False,
    ) -> None:
        self._reference = Reference(subject, inputs, incoming)
        self._exact_inputs = exact_inputs
        self._comparer = Comparer(subject, inputs)
        self._has_noise = False
        # Unbound, so that an answer's tensors are freed with it and do not wait for the garbage collector.
        self._untried = [Answer.add_noise, Answer._add_other_gradients, Answer._add_jumps]
        self.yardstick = self._reference.yardstick()
        self.incoming, self.is_random = self._reference.incoming, subject.has_drawn()
        watch = NarrowingWatch()
        self.truth = self._reference.truth(watch if notes_narrowing else None)
        self.narrows_to = None if watch.narrowest == torch.float64 else watch.narrowest
        self.tolerances: dict[str, Tolerance] = {}
        with acting("reference"):
            for name, tensor in self.yardstick.items():
                exact = self.truth.get(name)
                if tensor is not None and (exact is None or exact.shape != tensor.shape):
                    raise ValueError(f"its {name} is missing or has another shape when it is run in float64")
                if tensor is not None and exact is not None:
                    self.tolerances[name] = Tolerance(exact, tensor, self._reference.eps, subject.looseness)

    @property
    def is_full_precision(self) -> bool:
        return self._reference.eps <= torch.finfo(torch.float32).eps

    def add_noise(self) -> None:
        if not self._has_noise:
            self._has_noise = True
            for draw in range(_NOISY_RUNS):
                noisy = self._reference.noisy(draw, self._reference.eps, inputs_too=not self._exact_inputs)
                for name, tolerance in self.tolerances.items():
                    if (tensor := noisy.get(name)) is not None:
                        tolerance.add_noisy_run(tensor)

    def judge(self, seen: Observation, names: Collection[str] | None = None) -> list[Judgement]:
        """Judge each tensor of the right answer, or those named, and each that should not be there."""
        wanted = [name for name in self.tolerances if names is None or name in names]
        judgements = [self._judge(name, seen.get(name)) for name in wanted]
        while self._untried and any(each.kind and each.error is not None for each in judgements):
            self._untried.pop(0)(self)
            judgements = [self._judge(name, seen.get(name)) for name in wanted]
        for name, actual in seen.items():
            if name not in self.tolerances and actual is not None and (not is_gradient(name) or actual.any()):
                kind = "unexpected gradient" if is_gradient(name) else "unexpected output"
                judgements.append(Judgement(name, kind, f"the kernel gives {name}, and the reference does not"))
        return judgements

    def tells_apart(self, first: Observation, second: Observation) -> list[str]:
        """The tensors in which two results, right or wrong, differ by more than rounding."""
        self.add_noise()
        return [
            name
            for name, tolerance in self.tolerances.items()
            if not identical(one := first.get(name), other := second.get(name))
            and (one is None or other is None or not tolerance.finds_alike(one, other))
        ]

    def weakness(self, name: str) -> mismatch.Weakness | None:
        tolerance = self.tolerances[name]
        if tolerance.truth_is_zero():
            return "exempt"
        truth = self.truth[name]
        assert truth is not None
        truth = truth.double() if truth.is_floating_point() else truth
        wrong: dict[mismatch.Weakness, torch.Tensor] = {"zeros": torch.where(truth.isfinite(), False, truth)}
        wrong |= {} if tolerance.is_exact else {"scaled": truth * 1.05}
        for weakness, tensor in wrong.items():
            objection = self._comparer.objection(name, tensor.to(tolerance.dtype), truth)
            if objection == "" or (objection is None and tolerance.deviation(tensor).passes):
                return weakness
        return None

    def _judge(self, name: str, actual: torch.Tensor | None) -> Judgement:
        tolerance = self.tolerances[name]
        if actual is None and is_gradient(name) and not tolerance.truth.any():
            return Judgement(name)
        if actual is None:
            kind = "missing gradient" if is_gradient(name) else "missing output"
            return Judgement(name, kind, f"the reference has {name}, and the kernel gives none")
        if wrong_form := mismatch.of_form(name, actual, tolerance):
            return Judgement(name, *wrong_form)
        if (objection := self._comparer.objection(name, actual, self.truth[name])) is not None:
            severity = tolerance.severity(name, actual) if objection else {}
            return Judgement(name, "refused by the comparer" if objection else "", objection, severity=severity)
        deviation = tolerance.deviation(actual)
        if deviation.passes:
            return Judgement(name, "", "", deviation.error, deviation.limit)
        kind, detail = mismatch.of_values(name, actual, tolerance, deviation)
        return Judgement(name, kind, detail, deviation.error, deviation.limit, tolerance.severity(name, actual))

    def _add_other_gradients(self) -> None:
        """Widen the rows' limits with other incoming gradients, since one alone can make a row small by luck."""
        if not self.incoming:
            return
        for draw in range(_NOISY_RUNS):
            other = self._reference.with_incoming_shuffled(draw)
            truth, noisy = other.truth(), other.noisy(draw, other.eps, inputs_too=not self._exact_inputs)
            for name in filter(is_gradient, self.tolerances):
                if (exact := truth.get(name)) is not None and (moved := noisy.get(name)) is not None:
                    self.tolerances[name].add_row_noise(exact, moved)

    def _add_jumps(self) -> None:
        """Finds where the reference is discontinuous: its response to a nudge is not that to a tiny one, scaled up."""
        reach = self._reference.eps * (_JUMP_REACH_IN_FP32 if self.is_full_precision else _JUMP_REACH)
        for draw in range(_NOISY_RUNS, _NOISY_RUNS + _JUMP_RUNS):
            far, near = (self._reference.noisy(draw, size, inputs_too=True) for size in (reach, reach * _TANGENT))
            for name, tolerance in self.tolerances.items():
                if (one := far.get(name)) is not None and (other := near.get(name)) is not None:
                    tolerance.add_jump(one, other, 1 / _TANGENT)
