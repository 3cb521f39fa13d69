"""Inputs and incoming gradients that are not laid out as the input maker's. The answer must be the same, or refused."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch

from ..harness.blame import Raised, during
from ..harness.inputs import argument_of
from ..harness.subject import INCOMING_GRADIENT
from ..manifest.contracts import default_name, name_for
from ..records.case import Operator
from ..records.result import Finding
from . import layouts
from .call import INCOMING, Call
from .oracle.answer import Answer
from .oracle.observation import Tensors, differing
from .trial import Fault, NotApplicable, Trial

_KIND = "wrong with another memory layout"


def check(trial: Trial) -> Iterator[Fault | Finding]:
    operator = trial.subject.operator
    tensors = {name: each.detach() for name, each in trial.inputs.tensors.items()}
    tensors = {name: each for name, each in tensors.items() if not operator.is_promised_dense(argument_of(name))}
    tensors |= {INCOMING + name: each for name, each in trial.incoming.items()}
    tensors = {name: each for name, each in tensors.items() if each.numel() and each.ndim}
    if not tensors:
        raise NotApplicable("no argument has a layout to change")

    survey = _Survey(trial)
    for layout, changed, together in _variations(trial, tensors):
        survey.try_out(layout, changed, together)
    faults = list(survey.faults.values())
    if faults and survey.culprits:
        faults[-1] = replace(faults[-1], detail=f"{faults[-1].detail}\n{_remedy(operator, survey.culprits)}")
    yield from faults
    if survey.refusals:
        errors = " or ".join(dict.fromkeys(survey.refusals.values()))
        yield Finding(
            "layout", "passed", f"it refuses other layouts of {', '.join(survey.refusals)}, by raising {errors}"
        )


def _remedy(operator: Operator, arguments: Iterable[str]) -> str:
    promised = dict.fromkeys([*(operator.contiguous if isinstance(operator.contiguous, list) else []), *arguments])
    entry = f"[ops.{operator.name}]"
    if operator.name == default_name(operator.kernel.path):
        entry = f'a new [ops.{name_for(operator.kernel.path, ())}] with kernel = "{operator.kernel.path}"'
    return (
        f"  make it contiguous, or refuse it; or if callers always pass it dense, say so under {entry}:\n"
        f"  contiguous = {json.dumps(list(promised), ensure_ascii=False)}"
    )


def _arguments_among(names: Iterable[str]) -> list[str]:
    return [argument_of(name) for name in names if not name.startswith(INCOMING)]


def _variations(trial: Trial, tensors: Tensors) -> Iterator[tuple[str, Tensors, bool]]:
    """Yield each layout's name, the tensors that can take it, and whether they may first be tried all at once."""

    def offset(tensor: torch.Tensor, _: int) -> torch.Tensor | None:
        return layouts.offset(tensor, trial.subject.backend.alignment)

    def taking(layout: Callable[[torch.Tensor, int], torch.Tensor | None]) -> Tensors:
        return {name: new for n, (name, old) in enumerate(tensors.items()) if (new := layout(old, n)) is not None}

    # Laid out alike, the arguments of an elementwise kernel give the right answer by luck.
    yield "transposed", (matrices := taking(layouts.transposed)), False
    yield "strided", {name: each for name, each in taking(layouts.strided).items() if name not in matrices}, False
    for layout in (layouts.permuted, layouts.sliced, layouts.strided, offset):
        yield layout.__name__, taking(layout), True

    written = trial.inputs.tensors_of(trial.subject.written_arguments)
    spends_incoming = INCOMING_GRADIENT in trial.subject.operator.destroys
    repeated = {
        name: new
        for name, old in tensors.items()
        if old.is_floating_point() and name not in written and not (spends_incoming and name.startswith(INCOMING))
        if (new := layouts.expanded(old, every_axis=name.startswith(INCOMING))) is not None
    }
    for is_incoming in (True, False):
        yield "expanded", {name: it for name, it in repeated.items() if name.startswith(INCOMING) == is_incoming}, True


@dataclass
class _Survey:
    """The first fault and the first refusal of each tensor. Every one is tried, so that one edit can mend them all."""

    trial: Trial
    faults: dict[str, Fault] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)
    # The arguments that a contract would cover.
    culprits: dict[str, None] = field(default_factory=dict)

    def try_out(self, layout: str, changed: Tensors, together: bool) -> None:
        """All at once is enough while the answer is right. One at a time names the culprit, or gets past a refusal."""
        changed = {name: each for name, each in changed.items() if name not in self.faults}
        joint = None
        if together and len(changed) > 1 and (joint := _Attempt(self.trial, layout, changed).outcome()) is None:
            return
        known = len(self.faults)
        for name, tensor in changed.items():
            self._note([name], _Attempt(self.trial, layout, {name: tensor}).outcome())
        if isinstance(joint, Fault) and len(self.faults) == known == 0:
            self._note(list(changed), joint)

    def _note(self, names: list[str], outcome: Fault | Raised | None) -> None:
        if isinstance(outcome, Fault):
            self.faults[", ".join(names)] = outcome
            self.culprits |= dict.fromkeys(_arguments_among(names))
        elif outcome:
            self.refusals.setdefault(names[0], type(outcome.error).__name__)


@dataclass
class _Attempt:
    trial: Trial
    layout: str
    changed: Tensors

    def outcome(self) -> Fault | Raised | None:
        """Call the kernel with the changed tensors. Give its fault, or what it raised if that is a refusal."""
        [name, *others] = self.changed
        how = f"with {', '.join(self.changed)} {self.layout}"
        how += "" if others else f" (strides {self.changed[name].stride()})"
        extent = {f"{name} {self.layout}": 1.0 for name in self.changed}
        arguments = _arguments_among(self.changed)
        with during(circumstance=how, remedy=_remedy(self.trial.subject.operator, arguments) if arguments else ""):
            try:
                call = self._run(self.changed)
            except Raised as raised:
                if raised.ends_the_case:
                    raise
                if others or arguments:
                    return raised
                advice = "autograd chooses that layout, so make the gradient contiguous in the backward pass"
                return Fault("trips over another memory layout", f"{how}, {raised}\n  {advice}", severity=extent)
        detail, answer = self._against_dense(call) if self.layout == "expanded" else (self.trial.objection(call), None)
        return Fault(_KIND, f"{how}, {detail}", call, answer, extent) if detail else None

    def _against_dense(self, call: Call) -> tuple[str, Answer | None]:
        """Judge a call on repeated values. They may be outside the domain, so a dense copy must pass first."""
        try:
            dense = self._run(
                {name: each.clone(memory_format=torch.contiguous_format) for name, each in self.changed.items()}
            )
            if not call.stray_writes and not differing(dense.seen, call.seen, dense.seen):
                return "", None
        except Raised as raised:
            if raised.ends_the_case:
                raise
            return "", None
        if not (
            answer := self.trial.answer_if_defined(
                f"{', '.join(self.changed)} repeated", dense.given, dense.given_incoming
            )
        ):
            return "", None
        detail = self.trial.objection(call, answer)
        is_the_layout = call.stray_writes or (detail and answer.tells_apart(dense.seen, call.seen))
        return detail if is_the_layout and not self.trial.objection(dense, answer) else "", answer

    def _run(self, changed: Tensors) -> Call:
        inputs = self.trial.inputs.with_data(lambda name, tensor: changed.get(name, tensor).detach())
        incoming = {name: changed.get(INCOMING + name, each) for name, each in self.trial.incoming.items()}
        return self.trial.run(inputs, incoming)
