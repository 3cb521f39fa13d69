"""The ways that autograd calls an operator besides one backward pass for every input."""

from collections.abc import Collection, Iterator

import torch

from ..harness.blame import Raised, context_works, during
from ..harness.inputs import Inputs
from ..harness.refusal import is_deliberate
from .oracle.observation import is_gradient
from .trial import Fault, NotApplicable, Trial

_MOST_INPUTS = 8


def check(trial: Trial) -> Iterator[Fault]:
    # One tensor that is passed twice goes by its first name.
    names = list({id(each): name for name, each in reversed(trial.inputs.differentiable.items())}.values())[::-1]
    if not names:
        raise NotApplicable("no input needs a gradient")
    yield from _second_backward(trial)

    forward = [name for name in trial.answer.tolerances if not is_gradient(name)]
    with during(circumstance="under torch.no_grad()"), torch.no_grad():
        call = trial.begin().forward().finish()
    if detail := trial.objection(call, names=forward):
        yield Fault("wrong under no_grad", detail, call)

    some = names[:_MOST_INPUTS]
    choices = [frozenset(names), *(frozenset({name}) for name in some), *(frozenset(names) - {name} for name in some)]
    for frozen in filter(None, dict.fromkeys(choices)):
        how = f"with {', '.join(name for name in names if name in frozen)} frozen"
        with during(circumstance=how):
            call = trial.run(_freezing(trial.inputs, frozen))
        if detail := trial.objection(call, names=forward + [f"{name}.grad" for name in names if name not in frozen]):
            yield Fault("wrong with frozen inputs", f"{how}, {detail}", call)
            return


def _second_backward(trial: Trial) -> Iterator[Fault]:
    if trial.inputs.tensors_of(trial.subject.operator.destroys):
        return  # it has spent what it saved, as the manifest says
    call = trial.begin().forward()
    with during(circumstance="in a second backward pass"):
        try:
            call.backward(retain=True).backward()
        except Raised as raised:
            if context_works() and is_deliberate(raised.error):
                return
            raise
    if detail := trial.objection(call.finish()):
        advice = "if it uses an input as scratch by design, name that in `destroys`"
        yield Fault("second backward pass differs", f"with retain_graph=True, {detail}; {advice}", call)


def _freezing(inputs: Inputs, names: Collection[str]) -> Inputs:
    return inputs.replacing(lambda name, tensor: tensor.detach() if name in names else tensor)
