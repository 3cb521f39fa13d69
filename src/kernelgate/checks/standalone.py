"""Runs the accuracy check on functions and arguments that no manifest names, for `kernelgate.testing`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..backends.base import backend_class, device_holding
from ..harness import settings
from ..harness.blame import ProjectError
from ..harness.inputs import Inputs
from ..harness.subject import Subject
from ..records.case import Callee, Case, Operator
from .trial import Trial


def find_mismatches(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    tf32: bool,
) -> list[str]:
    """Call a kernel and its reference on the arguments, and return a message for each wrong output or gradient.

    torch's random state and settings are left as they were.
    """

    def taking_flat_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function so that it takes the values of `args` and then those of `kwargs`, all by position."""
        return lambda *values: function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    named = {f"args[{position}]": value for position, value in enumerate(args)} | dict(kwargs)
    inputs = Inputs(named, positional=True).map_tensors(lambda _, tensor: tensor)
    backend = backend_class(device_holding(list(inputs.tensors.values())))()
    functions = {"kernel": taking_flat_arguments(kernel), "reference": taking_flat_arguments(reference)}
    case = Case("given", "correctness", Operator("given", Callee("kernel"), "reference", ""), {}, tf32=tf32)
    random_states = [(generator, generator.get_state()) for generator in backend.generators()]
    try:
        with settings.preserved():
            trial = Trial(Subject(case, backend, 0, load=lambda path, _: functions[path]), inputs, guarded=False)
            if not trial.answer.tolerances:
                return ["there is nothing to compare: the reference returns no tensor"]
            return [judgement.message for judgement in trial.judgements if judgement.is_wrong]
    except ProjectError as raised:
        raise raised.error from None
    finally:
        for generator, state in random_states:
            generator.set_state(state)
