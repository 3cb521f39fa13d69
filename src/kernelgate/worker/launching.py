"""Calls a case's kernel only so that its launches are recorded, in a process that passes for another GPU."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from ..backends.triton import dry_runs
from ..backends.triton.dry_runs import InterpretingLimit, ValuesNeeded
from ..backends.triton.interpreter import budget
from ..harness.blame import ProjectError, Skip, running_code_of
from ..harness.inputs import Inputs
from ..harness.nested import output_tensors
from ..harness.refusal import is_deliberate_rejection
from ..harness.subject import Subject
from ..measure.recording import Recorder
from ..records.result import Reason

# An adopted case gets its inputs by running its test, whose kernels are interpreted for at most this long.
_SECONDS_FOR_INPUTS = 2
# A budget also limits the size of tensors. This one allows 2^28 elements, as many workers share the host's memory.
_SECONDS_THAT_LIMIT_TENSORS = 512


@contextmanager
def skipping_limits_of_emulation() -> Iterator[None]:
    """Turn an exception of the project's code into Skip, if it may only show that the card is not really there.

    On a real one, its vendor's packages and tools would be installed, and torch would be built for it.
    """
    try:
        yield
    except ProjectError as raised:
        lacks_something = isinstance(raised.error, ImportError | OSError | MemoryError | subprocess.SubprocessError)
        if (raised.is_from_a_library or lacks_something) and not is_deliberate_rejection(raised.error):
            raise Skip(str(raised), Reason.NOT_COMPILED) from None
        raise


def make_launches(subject: Subject, recorder: Recorder, seconds: float) -> None:
    """Have a case make its launches, for `recorder` to keep. Raise Skip if kernelgate cannot get it to make them all.

    No kernel is run at first, so the size of a case hardly matters. If the wrapper then reads values or raises, the
    call is repeated with its kernels interpreted, for up to `seconds`.
    """
    with budget.limited_to(_SECONDS_THAT_LIMIT_TENSORS):
        with dry_runs.interpreting_at_most(_SECONDS_FOR_INPUTS):
            inputs = subject.make_inputs()
        forget_launches = recorder.checkpoint()
        with suppress(ValuesNeeded, ProjectError), dry_runs.interpreting_at_most(0) as dry_run:
            _call_kernel(subject, inputs, dry_run)
            return
        forget_launches()
        with dry_runs.interpreting_at_most(seconds) as dry_run:
            try:
                _call_kernel(subject, inputs, dry_run)
            except (ValuesNeeded, ProjectError):
                if not dry_run.why_skipped:
                    raise
                message = f"its wrapper needs the results of its kernels, and {dry_run.why_skipped}"
                raise Skip(message, Reason.NOT_COMPILED) from None


def _call_kernel(subject: Subject, inputs: Inputs, dry_run: InterpretingLimit) -> None:
    """Call the kernel forward and backward. If it has gradients, call it without them too, as inference does."""
    subject.reseed()
    training, inference = inputs.copy(), inputs.copy()
    with running_code_of("kernel"), dry_runs.stopping_at_reads(dry_run):
        outputs = [output for output in output_tensors(subject.bind(training)()).values() if output.requires_grad]
        leaves = list(training.differentiable.values())
        if not outputs or not leaves:
            return
        if subject.case.mode != "forward":
            torch.autograd.grad(outputs, leaves, [torch.ones_like(output) for output in outputs], allow_unused=True)
    dry_run.why_skipped = ""  # what the first call left unwritten is no concern of the second
    with running_code_of("kernel"), dry_runs.stopping_at_reads(dry_run), torch.no_grad():
        subject.bind(inference.map_values(lambda _, tensor: tensor.detach()))()
