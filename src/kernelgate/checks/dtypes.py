"""The mixed precision of training: float32 inputs under autocast, and float32 parameters beside 16-bit activations."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from msgspec.structs import replace

from ..backends.triton.autotuning import forcing_config
from ..harness.blame import Raised, during
from ..harness.inputs import Inputs
from ..harness.refusal import is_deliberate
from .call import Call
from .oracle.answer import Answer
from .oracle.reference import Reference
from .trial import Fault, NotApplicable, Trial

# Any other error under autocast is likely the device's own, as a CPU lacks many bfloat16 kernels.
_ABOUT_DTYPES = re.compile(r"same d?type|dtypes? (must|should)|expected (scalar )?d?type|Input type", re.IGNORECASE)


def check(trial: Trial) -> Iterator[Fault]:
    floats = {name: it for name, it in trial.inputs.tensors.items() if it.is_floating_point() and it.element_size() > 1}
    dtypes = {each.dtype for each in floats.values()}
    if trial.sampler or not dtypes or torch.float64 in dtypes:
        raise NotApplicable("it needs inputs of 16 or 32 bits, and results that one call can judge")
    # Other dtypes would make each autotuner compile all its configs again.
    with forcing_config(0):
        yield from _under_autocast(trial) if dtypes == {torch.float32} else _with_wide_parameters(trial, floats)


def _under_autocast(trial: Trial) -> Iterator[Fault]:
    how, device = "under autocast to bfloat16", trial.subject.device.type
    _require_the_reference(trial, trial.inputs, how, torch.autocast(device, torch.bfloat16))
    call = trial.begin()
    with during(circumstance=how), _other_devices_asked_about(device) as others:
        try:
            with torch.autocast(device, torch.bfloat16):
                call.forward()
            call.backward().finish()
        except Raised as raised:
            is_a_mismatch = _ABOUT_DTYPES.search(str(raised.error)) and not is_deliberate(raised.error)
            if raised.ends_the_case or (is_a_mismatch and not others):
                raise
            raise NotApplicable(f"{how}, {raised}") from None
    if not trial.objection(call):
        return
    if others:
        raise NotApplicable(f"it guards itself against autocast only on {others[0]}")
    coarse = copy.copy(trial.subject)
    coarse.case = replace(coarse.case, params=coarse.case.params | {"dtype": "bfloat16"})
    answer = Answer(coarse, trial.inputs, trial.incoming, variation=how)
    if detail := trial.objection(_in_the_answers_dtypes(call, answer), answer):
        yield Fault("wrong under autocast", f"{how}, {detail}", call, answer)


def _with_wide_parameters(trial: Trial, floats: dict[str, torch.Tensor]) -> Iterator[Fault]:
    """Widen the inputs that have fewer axes than the largest. Their values stay, and so does the right answer."""
    axes = max(floats.values(), key=torch.Tensor.numel).ndim
    written = trial.inputs.tensors_of(trial.subject.written_arguments)
    names = [name for name, it in floats.items() if it.ndim < axes and it.element_size() == 2 and name not in written]
    if not names:
        raise NotApplicable("it has no 16-bit parameter beside its largest input")
    inputs = trial.inputs.with_data(lambda name, tensor: tensor.float() if name in names else tensor)
    _require_the_reference(trial, inputs, how := f"with {', '.join(names)} in float32")
    with during(circumstance=how):
        try:
            call = trial.run(inputs)
        except Raised as raised:
            if raised.ends_the_case:
                raise
            raise NotApplicable(f"it refuses mixed dtypes: {how}, {raised}") from None
    if detail := trial.objection(_in_the_answers_dtypes(call, trial.answer)):
        yield Fault("wrong with mixed dtypes", f"{how}, {detail}", call)


def _require_the_reference(trial: Trial, inputs: Inputs, how: str, *modes: Any) -> None:
    subject = trial.subject
    if subject.unless_refused(how, lambda: Reference(subject, inputs, trial.incoming, how).yardstick(*modes)) is None:
        raise NotApplicable(f"the reference does not run {how}")


def _in_the_answers_dtypes(call: Call, answer: Answer) -> Call:
    """Cast a call's floats, since which dtype a mixed call gives is a matter of convention."""
    for name, margin in answer.margins.items():
        if (tensor := call.seen.get(name)) is not None and tensor.is_floating_point():
            call.seen[name] = tensor.to(margin.dtype)
    return call


@contextmanager
def _other_devices_asked_about(device: str) -> Iterator[list[str]]:
    """Note code that handles autocast for another device by name, which does nothing for it on this one."""
    others: list[str] = []
    begin, dtype_of = torch.autocast.__init__, torch.get_autocast_dtype

    def note(name: str) -> str:
        others.extend([name] * (name != device))
        return name

    def begun(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        begin(self, note(device_type), *args, **kwargs)

    with (
        patch.object(torch.autocast, "__init__", begun),
        patch.object(torch, "get_autocast_dtype", lambda it: dtype_of(note(it))),
    ):
        yield others
