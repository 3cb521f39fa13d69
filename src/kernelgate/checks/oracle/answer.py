"""The right answer for one set of inputs, and the judgement of a kernel's against it."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch

from ...harness.blame import acting
from ...harness.inputs import Inputs
from ...harness.subject import Subject
from . import mismatch
from .comparer import Comparer
from .observation import PACKED_FP4, Observation, Tensors, identical, is_gradient, unpacked
from .operations import GeneratorWatch, is_eight_bits
from .rounding import SummingNoise
from .stand_in import reference_for
from .steps import Steps
from .ties import BreakingTies, Choosing, holds_integers, indices_among
from .tolerance import Margin, Tolerance, underflow_of

_NOISY_RUNS = 4
_JUMP_RUNS = 16
# A quantiser has thousands of elements near a step, and each must be seen to cross it.
_STEP_RUNS = 48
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
    # It was judged by its distribution over many calls.
    is_drawn: bool = False
    # Where they differ: the kernel's, and the reference's.
    shapes: list[list[int]] = field(default_factory=list)


class Answer:
    """Limits only ever widen, so the costly runs that widen them wait until something would fail without them.

    A `variation` names inputs that kernelgate has varied. The kernel may then be as wrong as rounding them would make
    it. `picks` are the kernel's indices, which the reference is to choose too.
    """

    def __init__(
        self,
        subject: Subject,
        inputs: Inputs,
        incoming: Tensors | None = None,
        variation: str = "",
        picks: Mapping[int, torch.Tensor] | None = None,
    ) -> None:
        self._subject, self._inputs, self._variation, self._picks = subject, inputs, variation, picks
        self._reference = reference = reference_for(subject, inputs, incoming, variation, picks)
        self._comparer = Comparer(subject, inputs)
        self._has_noise = False
        # Unbound, so that an answer's tensors are freed with it and do not wait for the garbage collector.
        self._untried: list[Callable[[Answer], None]] = [
            *(Answer.add_noise, Answer._add_fp8_accumulation, Answer._add_other_gradients),
            *(Answer._add_summing, Answer._add_jumps, Answer._add_steps),
        ]
        self.yardstick = reference.yardstick()
        self.incoming, has_drawn = reference.incoming, subject.has_drawn()
        choosing, generators = Choosing(), GeneratorWatch()
        has_integers = any(each is not None and holds_integers(each) for each in self.yardstick.values())
        may_draw = subject.reference_draws is not False
        self.truth = reference.truth(*[generators] * may_draw, *[choosing] * has_integers)
        subject.reference_draws = subject.reference_draws or generators.has_drawn
        self.is_random = has_drawn or generators.has_drawn
        self._indices = (
            {}
            if picks or self.is_random
            else indices_among(self.truth, choosing.choices, underflow_of(reference.coarsest))
        )
        self._chooses = bool(choosing.choices)
        # The answer with the kernel's last indices, and the room that it is to have.
        self._followed: Answer | None = None
        self._ignores_the_undefined = False
        self._room: tuple[float, Mapping[str, torch.Tensor | float]] = 1.0, {}
        self.tolerances: dict[str, Tolerance] = {}
        with acting("reference"):
            for name, tensor in self.yardstick.items():
                exact = self.truth.get(name)
                if tensor is not None and (exact is None or exact.shape != tensor.shape):
                    raise ValueError(f"its {name} is missing or has another shape when it is run in float64")
                if tensor is not None and exact is not None:
                    self.tolerances[name] = self._tolerance(name, exact, tensor)

    @property
    def is_full_precision(self) -> bool:
        return self._reference.eps <= torch.finfo(torch.float32).eps

    @property
    def has_indices(self) -> bool:
        return bool(self._indices)

    @property
    def margins(self) -> dict[str, Margin]:
        return {name: each for name, each in self.tolerances.items() if isinstance(each, Margin)}

    @property
    def remarks(self) -> list[str]:
        """What a reader should know of how the limits came about."""
        shortfall = self._reference.shortfall
        remarks = (
            [f"the reference does not run in float64, so the truth is only as exact as {shortfall}"]
            if shortfall
            else []
        )
        return (
            remarks
            + self._subject.remarks_on(self._inputs)
            + ["its limits allow for the short accumulator of fp8 tensor cores"] * self._reference.has_fp8_product
        )

    def add_noise(self) -> None:
        if self._has_noise:
            return
        self._has_noise = True
        for draw in range(_NOISY_RUNS):
            self._absorb(self._noisy(draw, self._reference.eps, inputs_too=bool(self._variation)))
        if self._indices:
            self._reference.yardstick(choosing := Choosing())
            for indices in self._indices.values():
                indices.add_run(choosing.choices)

    def make_room(self, factor: float, absolute: Mapping[str, torch.Tensor | float]) -> None:
        """Widen the limits of floats by a factor, and then by an amount for each."""
        self._room = factor, absolute
        for name, margin in self.margins.items():
            margin.widen(factor, absolute.get(name, 0.0))

    def ignore_what_is_undefined(self) -> None:
        """Let floats be anything where the truth is NaN or infinite."""
        self._ignores_the_undefined = True
        for margin in self.margins.values():
            margin.ignore_what_is_undefined()

    def judge(self, seen: Observation, names: Collection[str] | None = None) -> list[Judgement]:
        """Judge each tensor of the right answer, or those named, and each that should not be there."""
        wanted = [name for name in self.tolerances if names is None or name in names]
        objections, answer = self._settle_ties(seen)
        if answer is not self:
            return answer.judge(seen, names)
        if objections:  # what follows from wrong indices cannot be judged
            return objections
        judgements = self._with_patience(lambda: [self._judge(name, seen.get(name)) for name in wanted])
        for name, actual in seen.items():
            if name not in self.tolerances and actual is not None and (not is_gradient(name) or actual.any()):
                kind = "unexpected gradient" if is_gradient(name) else "unexpected output"
                judgements.append(Judgement(name, kind, f"the kernel gives {name}, and the reference does not"))
        return judgements

    def with_ties_as_in(self, seen: Observation) -> "Answer":
        """Give the answer that a result is judged against: this one, unless the result's indices settle ties."""
        return self._settle_ties(seen)[1]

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
        if self._followed:
            return self._followed.weakness(name)
        tolerance = self.tolerances[name]
        if tolerance.truth_is_zero():
            return "exempt"
        truth = self.truth[name]
        assert truth is not None
        exact = unpacked(truth).double() if truth.is_floating_point() else truth
        wrong: dict[mismatch.Weakness, torch.Tensor] = {"zeros": torch.where(exact.isfinite(), False, exact)}
        wrong |= {} if tolerance.is_stepped else {"scaled": exact * 1.05}
        for weakness, tensor in wrong.items():
            is_packed = tensor.shape != truth.shape
            tensor = torch.zeros_like(truth.view(torch.uint8)).view(truth.dtype) if is_packed else tensor
            objection = self._comparer.objection(name, tensor := tensor.to(tolerance.dtype), truth)
            if objection == "" or (objection is None and tolerance.deviation(tensor).passes):
                return weakness
        return None

    def _tolerance(self, name: str, truth: torch.Tensor, yardstick: torch.Tensor) -> Tolerance:
        looseness, is_inexact = self._subject.looseness, yardstick.is_floating_point() or yardstick.is_complex()
        # Steps cannot be multiplied, so narrow floats that the manifest loosens are judged as wide ones are.
        is_loosened = looseness > 1 and yardstick.dtype != PACKED_FP4
        if is_inexact and (is_loosened or not is_eight_bits(yardstick.dtype)):
            return Margin(truth, yardstick, self._reference.eps, looseness, is_gradient(name))
        return Steps(truth, yardstick, are_picks=self._chooses)

    def _with_patience(self, judge: Callable[[], list[Judgement]]) -> list[Judgement]:
        """Judge, and judge again with wider limits while something fails that they might let pass."""
        judgements = judge()
        while self._untried and any(each.kind and each.error is not None for each in judgements):
            self._untried.pop(0)(self)
            judgements = judge()
        return judgements

    def _settle_ties(self, seen: Observation) -> tuple[list[Judgement], "Answer"]:
        indices = {name: it for name in self._indices if (it := seen.get(name)) is not None and self._is_ours(name, it)}
        objections = self._with_patience(partial(self._judge_indices, indices))
        return objections, self._following(indices) if indices and not objections else self

    def _is_ours(self, name: str, actual: torch.Tensor) -> bool:
        """Whether a tensor has the right form, and no comparer takes it over."""
        has_the_form = not mismatch.of_form(name, actual, self.tolerances[name])
        return has_the_form and self._comparer.objection(name, actual, self.truth[name]) is None

    def _judge_indices(self, given: Tensors) -> list[Judgement]:
        objections = {name: self._indices[name].objection(name, actual) for name, actual in given.items()}
        return [
            Judgement(name, "wrong values", found[0], found[1], 0.0, {f"{name}: rows off": found[1]})
            for name, found in objections.items()
            if found
        ]

    def _following(self, given: Tensors) -> "Answer":
        """Give the answer of a reference that breaks its ties as the kernel did."""
        picks = {self._indices[name].call: self._indices[name].picks_like(actual) for name, actual in given.items()}
        earlier = self._followed._picks or {} if self._followed else {}
        if not self._followed or not all(identical(earlier.get(call), each) for call, each in picks.items()):
            self._followed = Answer(self._subject, self._inputs, self.incoming, self._variation, picks)
            self._followed.make_room(*self._room)
            if self._ignores_the_undefined:
                self._followed.ignore_what_is_undefined()
            self._followed.add_noise()
        return self._followed

    def _judge(self, name: str, actual: torch.Tensor | None) -> Judgement:
        tolerance = self.tolerances[name]
        if actual is None and is_gradient(name) and not tolerance.truth.any():
            return Judgement(name)
        if actual is None:
            kind = "missing gradient" if is_gradient(name) else "missing output"
            return Judgement(name, kind, f"the reference has {name}, and the kernel gives none")
        if wrong_form := mismatch.of_form(name, actual, tolerance):
            shapes = [list(actual.shape), list(tolerance.shape)] if actual.shape != tolerance.shape else []
            return Judgement(name, *wrong_form, shapes=shapes)
        if (objection := self._comparer.objection(name, actual, self.truth[name])) is not None:
            severity = tolerance.severity(name, actual) if objection else {}
            return Judgement(name, "refused by the comparer" if objection else "", objection, severity=severity)
        deviation = tolerance.deviation(actual)
        if deviation.passes:
            return Judgement(name, "", "", deviation.error, deviation.limit)
        kind, detail = mismatch.of_values(name, actual, tolerance, deviation)
        return Judgement(name, kind, detail, deviation.error, deviation.limit, tolerance.severity(name, actual))

    def _noisy(self, draw: int, eps: float, inputs_too: bool, keeps_ties: bool = False) -> Observation:
        """Run the reference with rounding, and note how far that moves the scores that it chooses by."""
        reference, is_nudge = self._reference, draw >= _NOISY_RUNS
        choosing = BreakingTies(draw, underflow_of(reference.coarsest)) if is_nudge else Choosing()
        reach = _JUMP_REACH * eps / self._jump_size if reference.has_fp8_product else 0.0
        noisy = reference.noisy(
            draw, eps, inputs_too, *([choosing] if self._chooses else []), fp8_reach=reach, keeps_ties=keeps_ties
        )
        for indices in self._indices.values():
            # Inputs that are compared as they are have exact ties only.
            if not is_nudge or indices.is_computed:
                indices.add_run(choosing.choices)
        return noisy

    def _absorb(self, noisy: Observation, weight: float | None = None, only_steps: bool = False) -> None:
        for name, tolerance in self.tolerances.items():
            if (tensor := noisy.get(name)) is not None and (tolerance.is_stepped or not only_steps):
                tolerance.add_noisy_run(tensor, weight)

    @property
    def _jump_size(self) -> float:
        return self._reference.eps * (_JUMP_REACH_IN_FP32 if self.is_full_precision else _JUMP_REACH)

    def _add_fp8_accumulation(self) -> None:
        for draw in range(_NOISY_RUNS):
            noisy = self._reference.noisy(draw, 0.0, False, fp8_reach=1.0)
            if not self._reference.has_fp8_product:
                return
            self._absorb(noisy, weight=1)

    def _add_summing(self) -> None:
        """Widen the rows' limits by what float32 sums lose, which matters in a short row whose terms cancel."""
        eps = min(self._reference.eps, torch.finfo(torch.float32).eps)
        for draw in range(_NOISY_RUNS):
            noisy = self._reference.noisy(draw, 0.0, False, summing := SummingNoise(eps, draw))
            if not summing.applies:
                return
            self._add_row_noise(self.margins, self.truth, noisy)

    def _add_other_gradients(self) -> None:
        """Widen the rows' limits with other incoming gradients, since one alone can make a row small by luck."""
        if not self.incoming:
            return
        for draw in range(_NOISY_RUNS):
            other = self._reference.with_incoming_shuffled(draw)
            truth, noisy = other.truth(), other.noisy(draw, other.eps, inputs_too=bool(self._variation))
            self._add_row_noise(filter(is_gradient, self.margins), truth, noisy)

    def _add_row_noise(self, names: Iterable[str], truth: Observation, noisy: Observation) -> None:
        for name in names:
            if (exact := truth.get(name)) is not None and (moved := noisy.get(name)) is not None:
                self.margins[name].add_row_noise(exact, moved)

    def _add_jumps(self) -> None:
        """Find where the reference is discontinuous: its response to a nudge is not that to a tiny one, scaled up."""
        for draw in range(_NOISY_RUNS, _NOISY_RUNS + _JUMP_RUNS):
            far, near = (self._noisy(draw, self._jump_size * scale, inputs_too=True) for scale in (1, _TANGENT))
            self._absorb(far, only_steps=True)
            for name, margin in self.margins.items():
                if (one := far.get(name)) is not None and (other := near.get(name)) is not None:
                    margin.add_jump(one, other, 1 / _TANGENT)

    def _add_steps(self) -> None:
        first = _NOISY_RUNS + _JUMP_RUNS
        for draw in range(first, first + _STEP_RUNS) if len(self.margins) < len(self.tolerances) else ():
            # The largest of many tied values would otherwise move only upwards, and take its scale with it.
            self._absorb(self._noisy(draw, self._jump_size, True, keeps_ties=draw % 2 == 0), only_steps=True)
