"""Passes one tree's inputs to another tree's kernel, and one tree's results to another tree's reference.

The tensors go through a parcel, a file on the workers' node, since those of a perf case can take gigabytes.
"""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch
from msgspec.structs import astuple

from ..checks import accuracy
from ..checks.oracle.answer import Answer
from ..checks.oracle.stand_in import reference_for
from ..checks.sampler import Sampler
from ..checks.trial import Trial
from ..harness.blame import Raised, acting
from ..harness.inputs import Inputs
from ..harness.subject import Subject
from ..records.case import renaming_arguments
from ..records.requests import Parcel, Request
from ..records.result import Finding

# A declared case's inputs, or only the tensors among an adopted case's.
_SentInputs = Inputs | dict[str, torch.Tensor]


def open_file(parcel: Parcel) -> IO[bytes]:
    """Open for reading the file of tensors that another worker has sent."""
    return Path(parcel.path).open("rb")


def delete_files(request: Request[Any]) -> None:
    """Delete each file of tensors that came with a request."""
    for value in astuple(request):
        if isinstance(value, Parcel):
            Path(value.path).unlink(missing_ok=True)


def pack_inputs(subject: Subject) -> Parcel:
    """Make a case's inputs, and save them in a file for another tree's worker."""
    return _save(_sendable_inputs(subject, subject.make_inputs()))


def unpack_inputs(subject: Subject, file: IO[bytes], renamed: Mapping[str, str]) -> Inputs:
    """Load the inputs that another tree saved, as this tree's arguments. `renamed` maps their names to this tree's."""
    return _adapt_inputs(subject, _load(subject, file), renamed)


def pack_results(subject: Subject, inputs: Inputs | None) -> Parcel:
    """Call the kernel on `inputs` or the case's own, and save the inputs and results in a file for `judge_results`."""
    inputs = inputs or subject.make_inputs()
    draws = None
    if subject.case.has_reference:  # only a reference shows whether the operator must be judged by many draws
        trial = Trial(subject, inputs, guarded=False)
        results, incoming = trial.actual, trial.incoming
        draws = trial.sampler.draws if trial.sampler else None
    else:
        kernel_as_reference = reference_for(subject, inputs)
        results, incoming = kernel_as_reference.yardstick(), kernel_as_reference.incoming
    return _save((_sendable_inputs(subject, inputs), dict(incoming), results, draws))


def judge_results(subject: Subject, file: IO[bytes], renamed: Mapping[str, str]) -> list[Finding]:
    """Load the results of another tree's kernel, and judge them by this tree's reference, comparer and limits."""
    sent_inputs, incoming, results, draws = _load(subject, file)
    inputs = _adapt_inputs(subject, sent_inputs, renamed)
    answer = Answer(subject, inputs, incoming)
    answer.add_noise()
    judgements = answer.judge(renaming_arguments(results, renamed))
    if draws and subject.case.has_reference:
        sampler = Sampler.if_needed(subject, inputs, answer, judgements)
        if sampler:
            sampler.draws = renaming_arguments(draws, renamed)
            judgements = sampler.revised(judgements)
    return list(accuracy.findings_of(answer, judgements))


def _sendable_inputs(subject: Subject, inputs: Inputs) -> _SentInputs:
    """Return what is sent of a case's inputs: all of them, or for an adopted case, only the tensors.

    A test's arguments may be of the test's own classes, so the receiver runs its own test for the other arguments.
    """
    return inputs.tensors if subject.case.is_adopted else inputs


def _adapt_inputs(subject: Subject, sent: _SentInputs, renamed: Mapping[str, str]) -> Inputs:
    """Turn another tree's inputs into arguments for this tree's functions.

    If either case is adopted, the sent tensors replace those among this tree's own inputs, by name or else in order.
    """
    if isinstance(sent, Inputs) and not subject.case.is_adopted:
        return Inputs(renaming_arguments(sent.values, renamed), sent.positional)
    own = subject.make_inputs()
    tensors = renaming_arguments(sent.tensors if isinstance(sent, Inputs) else sent, renamed)
    if len(tensors) != len(own.tensors):
        raise Raised("input maker", LookupError("the two sides' tests pass the kernel different tensors"))
    if tensors.keys() != own.tensors.keys():
        tensors = dict(zip(own.tensors, tensors.values(), strict=True))
    return own.replacing(lambda name, _: tensors[name])


def _save(contents: object) -> Parcel:
    """Write an object to a new temporary file with `torch.save`, and return the parcel that names that file."""
    with tempfile.NamedTemporaryFile(prefix="kernelgate-parcel-", delete=False) as file:
        try:
            with acting("input maker"):  # what the input maker made may not be picklable
                torch.save(contents, file)
        except Exception:
            Path(file.name).unlink()
            raise
    return Parcel(file.name)


def _load(subject: Subject, file: IO[bytes]) -> Any:
    """Read a file with `torch.load`, after importing the input maker, whose module may define the classes in it."""
    if subject.operator.inputs:
        subject.load("input maker", "inputs", subject.operator.inputs)
    with acting("input maker"):
        return torch.load(file, weights_only=False)
