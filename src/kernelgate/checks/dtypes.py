"""The `dtypes` check: calls the kernel in the mixed precision of training.

That is float32 inputs under autocast, or float32 parameters beside 16-bit activations.
"""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from msgspec.structs import replace

from ..backends.triton.autotuning import forcing_config
from ..harness.blame import ProjectError, Skip, error_context
from ..harness.inputs import Inputs
from ..harness.refusal import is_deliberate_rejection
from ..patching import patched
from ..records.faults import FaultKind
from ..records.result import Reason
from .call import KernelCall
from .oracle.answer import Answer
from .oracle.observation import Tensors, is_wide_float
from .oracle.reference import Reference, RunContext
from .trial import Fault, NotApplicable, Trial

# torch's words for mismatched dtypes. Any other error under autocast is likely the device's own, as a CPU lacks many
# bfloat16 kernels.
_DTYPE_MISMATCH = re.compile(r"same d?type|dtypes? (must|should)|expected (scalar )?d?type|Input type", re.IGNORECASE)


def check(trial: Trial) -> Iterator[Fault]:
    """Check the kernel in mixed precision, and yield a fault if its results are wrong.

    A float32 test case is run under autocast, and a 16-bit one with its weight-like inputs cast to float32.
    """
    floats = {name: tensor for name, tensor in trial.inputs.tensors.items() if is_wide_float(tensor)}
    dtypes = {tensor.dtype for tensor in floats.values()}
    if not dtypes or torch.float64 in dtypes:
        raise NotApplicable("it needs floating-point inputs of 16 or 32 bits")
    if trial.distribution_judge:
        raise NotApplicable("its results are random, so one call cannot judge them")
    # Other dtypes would make each autotuner compile all its configs again.
    with forcing_config(0):
        if dtypes == {torch.float32}:
            yield from _check_under_autocast(trial)
        else:
            yield from _check_float32_parameters(trial, floats)


def _check_under_autocast(trial: Trial) -> Iterator[Fault]:
    """Run the forward pass under autocast to bfloat16, and yield a fault if it is wrong even by bfloat16's limits."""
    circumstance = "under autocast to bfloat16"
    device_type = trial.subject.device.type
    _require_reference_to_run(trial, trial.inputs, circumstance, torch.autocast(device_type, torch.bfloat16))
    call = trial.prepare_call()
    with error_context(circumstance=circumstance), _record_other_autocast_devices(device_type) as other_devices:
        try:
            with torch.autocast(device_type, torch.bfloat16):
                call.forward()
            call.backward().finish()
        except ProjectError as raised:
            is_a_mismatch = _DTYPE_MISMATCH.search(str(raised.error)) and not is_deliberate_rejection(raised.error)
            if raised.is_fatal or (is_a_mismatch and not other_devices):
                raise
            if is_a_mismatch:
                raise _skip_for_other_device(other_devices[0]) from None
            raise NotApplicable(f"{circumstance}, {raised}") from None
    if not trial.describe_errors(call):
        return
    if other_devices:
        raise _skip_for_other_device(other_devices[0])

    in_bfloat16 = copy.copy(trial.subject)
    in_bfloat16.case = replace(in_bfloat16.case, params=in_bfloat16.case.params | {"dtype": "bfloat16"})
    answer = Answer(in_bfloat16, trial.inputs, trial.incoming, circumstance, defers_noise=True).precompute()
    _cast_results_to_match(call, answer)
    if detail := trial.describe_errors(call, answer):
        yield Fault(FaultKind.WRONG_UNDER_AUTOCAST, f"{circumstance}, {detail}", call, answer)


def _skip_for_other_device(device_type: str) -> Skip:
    """Return the skip for a kernel that handles autocast only on another type of device, which must judge it."""
    return Skip(f"it guards itself against autocast only on {device_type}", Reason.NEEDS_GPU)


def _check_float32_parameters(trial: Trial, floats: Tensors) -> Iterator[Fault]:
    """Call the kernel with float32 weights beside 16-bit activations, and yield a fault if the result is wrong.

    `floats` are the float inputs by name. The 16-bit ones with fewer axes than the largest are taken for weights, and
    cast. Their values stay the same, and so does the right answer.
    """
    largest = max(floats.values(), key=torch.Tensor.numel)
    written = trial.inputs.tensors_of(trial.subject.written_arguments)
    parameters = [
        name
        for name, tensor in floats.items()
        if tensor.ndim < largest.ndim and tensor.element_size() == 2 and name not in written
    ]
    if not parameters:
        raise NotApplicable("it has no 16-bit parameter beside its largest input")
    inputs = trial.inputs.map_tensors(lambda name, tensor: tensor.float() if name in parameters else tensor)
    circumstance = f"with {', '.join(parameters)} in float32"
    _require_reference_to_run(trial, inputs, circumstance)
    with error_context(circumstance=circumstance):
        try:
            call = trial.run(inputs)
        except ProjectError as raised:
            if raised.is_fatal:
                raise
            raise NotApplicable(f"it refuses mixed dtypes: {circumstance}, {raised}") from None
    _cast_results_to_match(call, trial.answer)
    if detail := trial.describe_errors(call):
        yield Fault(FaultKind.WRONG_WITH_MIXED_DTYPES, f"{circumstance}, {detail}", call)


def _require_reference_to_run(trial: Trial, inputs: Inputs, variation: str, *contexts: RunContext) -> None:
    """Skip the current check, by raising `NotApplicable`, unless the reference function runs on these inputs.

    It runs inside the context managers `contexts`. `variation` says, for the message, how the call was varied.
    """
    reference = Reference(trial.subject, inputs, trial.incoming, variation)
    if trial.subject.try_reference(variation, lambda: reference.compute_yardstick(*contexts)) is None:
        raise NotApplicable(f"the reference does not run {variation}")


def _cast_results_to_match(call: KernelCall, answer: Answer) -> None:
    """Cast the float results stored in a kernel call to the dtypes of the reference's `answer`, in place.

    Which dtype a mixed-precision call returns is a matter of convention, so only the values should be judged.
    """
    for name, tolerance in answer.limits.float_tolerances.items():
        tensor = call.seen.get(name)
        if tensor is not None and tensor.is_floating_point():
            call.seen[name] = tensor.to(tolerance.dtype)


@contextmanager
def _record_other_autocast_devices(own_device_type: str) -> Iterator[list[str]]:
    """Yield a list that collects each device type but `own_device_type` that the block passes to torch's autocast.

    This detects code that handles autocast only for "cuda", say, and so does nothing for it on a CPU.
    """
    other_devices: list[str] = []
    original_init, original_get_dtype = torch.autocast.__init__, torch.get_autocast_dtype

    def recording_init(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        """Set up a `torch.autocast`, and record its device type if that is not the case's own."""
        if device_type != own_device_type:
            other_devices.append(device_type)
        original_init(self, device_type, *args, **kwargs)

    def recording_get_dtype(device_type: str) -> torch.dtype:
        """Return `torch.get_autocast_dtype`, and record the device type if that is not the case's own."""
        if device_type != own_device_type:
            other_devices.append(device_type)
        return original_get_dtype(device_type)

    with patched(torch.autocast, __init__=recording_init), patched(torch, get_autocast_dtype=recording_get_dtype):
        yield other_devices
