"""Inputs and incoming gradients that are not laid out as the input maker's. The answer must be the same, or refused."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..harness.blame import Raised, context_works, during
from ..harness.refusal import is_deliberate
from ..harness.subject import INCOMING_GRADIENT
from . import layouts
from .call import INCOMING, Call
from .oracle.answer import Answer
from .oracle.observation import Tensors, identical
from .trial import Fault, NotApplicable, Trial

_KIND = "wrong with another memory layout"


def check(trial: Trial) -> Iterator[Fault]:
    tensors = {name: each.detach() for name, each in trial.inputs.tensors.items()}
    tensors |= {INCOMING + name: each for name, each in trial.incoming.items()}
    tensors = {name: each for name, each in tensors.items() if each.numel() and each.ndim}
    if not tensors:
        raise NotApplicable("no argument has a layout to change")

    def offset(tensor: torch.Tensor, _: int) -> torch.Tensor | None:
        return layouts.offset(tensor, trial.subject.backend.alignment)

    for layout in (layouts.transposed, layouts.permuted, layouts.sliced, layouts.strided, offset):
        changed = {name: new for n, (name, old) in enumerate(tensors.items()) if (new := layout(old, n)) is not None}
        # Transposed alike, the arguments of an elementwise kernel give the right answer by luck.
        if faults := _faults(trial, layout.__name__, changed, together=layout is not layouts.transposed):
            yield from faults
            return

    written = trial.inputs.tensors_of(trial.subject.written_arguments)
    spends_incoming = INCOMING_GRADIENT in trial.subject.operator.destroys
    repeated = {
        name: new
        for name, old in tensors.items()
        if old.is_floating_point() and name not in written and not (spends_incoming and name.startswith(INCOMING))
        if (new := layouts.expanded(old, every_axis=name.startswith(INCOMING))) is not None
    }
    for is_incoming in (True, False):
        group = {name: each for name, each in repeated.items() if name.startswith(INCOMING) == is_incoming}
        yield from _faults(trial, "expanded", group, together=True)


def _faults(trial: Trial, layout: str, changed: Tensors, together: bool) -> list[Fault]:
    """All at once is enough while the answer is right. One at a time names the culprit, or gets past a refusal."""
    joint = None
    if together and len(changed) > 1:
        joint = _Attempt(trial, layout, changed).outcome()
        if joint is None:
            return []
    singly = [_Attempt(trial, layout, {name: tensor}).outcome() for name, tensor in changed.items()]
    faults = [each for each in singly if isinstance(each, Fault)]
    return faults or ([joint] if isinstance(joint, Fault) else [])


@dataclass
class _Attempt:
    trial: Trial
    layout: str
    changed: Tensors

    def outcome(self) -> Fault | Raised | None:
        """What was raised, if the kernel refused."""
        how = f"with {', '.join(self.changed)} {self.layout}"
        how += f" (strides {next(iter(self.changed.values())).stride()})" if len(self.changed) == 1 else ""
        extent = {f"{name} {self.layout}": 1.0 for name in self.changed}
        with during(circumstance=how):
            try:
                call = self._run(self.changed)
            except Raised as raised:
                if raised.ends_the_case:
                    raise
                if is_deliberate(raised.error):
                    return raised
                advice = "make it contiguous, or refuse it with a `raise` of your own"
                return Fault("trips over another memory layout", f"{how}, {raised}\n  {advice}", severity=extent)
        detail, answer = self._against_dense(call) if self.layout == "expanded" else (self.trial.objection(call), None)
        return Fault(_KIND, f"{how}, {detail}", call, answer, extent) if detail else None

    def _against_dense(self, call: Call) -> tuple[str, Answer | None]:
        """Judge a call on repeated values. They may be outside the domain, so a dense copy must pass first."""
        try:
            dense = self._run(
                {name: each.clone(memory_format=torch.contiguous_format) for name, each in self.changed.items()}
            )
            if not call.stray_writes and all(identical(each, call.seen.get(name)) for name, each in dense.seen.items()):
                return "", None
            answer = Answer(self.trial.subject, dense.given, dense.given_incoming, exact_inputs=False)
        except Raised:
            if not context_works():
                raise
            return "", None
        detail = self.trial.objection(call, answer)
        is_the_layout = call.stray_writes or (detail and answer.tells_apart(dense.seen, call.seen))
        return detail if is_the_layout and not self.trial.objection(dense, answer) else "", answer

    def _run(self, changed: Tensors) -> Call:
        inputs = self.trial.inputs.with_data(lambda name, tensor: changed.get(name, tensor).detach())
        incoming = {name: changed.get(INCOMING + name, each) for name, each in self.trial.incoming.items()}
        return self.trial.run(inputs, incoming)
