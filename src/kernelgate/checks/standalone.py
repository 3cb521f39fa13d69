"""The accuracy check on functions and arguments that no manifest names."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..backends.base import backend_class, device_holding
from ..harness import settings
from ..harness.blame import Raised
from ..harness.inputs import Inputs
from ..harness.subject import Subject
from ..records.case import Callee, Case, Operator
from .trial import Trial


def objections(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    tf32: bool,
) -> list[str]:
    """List what is wrong with the kernel's results. torch's random state and settings are left as they were."""

    def spreading(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *values: function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    inputs = Inputs({f"args[{n}]": value for n, value in enumerate(args)} | dict(kwargs), positional=True)
    inputs = inputs.with_data(lambda _, tensor: tensor)
    backend = backend_class(device_holding(list(inputs.tensors.values())))()
    functions = {"kernel": spreading(kernel), "reference": spreading(reference)}
    case = Case("given", "correctness", Operator("given", Callee("kernel"), "reference", ""), {}, tf32=tf32)
    random_states = [(generator, generator.get_state()) for generator in backend.generators()]
    try:
        with settings.preserved():
            trial = Trial(Subject(case, backend, 0, load=lambda path, _: functions[path]), inputs, guarded=False)
            if not trial.answer.tolerances:
                return ["there is nothing to compare: the reference returns no tensor"]
            return [f"{each.kind}: {each.detail}" for each in trial.judgements if each.kind]
    except Raised as raised:
        raise raised.error from None
    finally:
        for generator, state in random_states:
            generator.set_state(state)
