"""Lets one tree's inputs meet another's kernel, and one tree's results meet another's judges.

The tensors go through a file on the workers' node, since those of a perf case can take gigabytes.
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


def receive(parcel: Parcel) -> IO[bytes]:
    return Path(parcel.path).open("rb")


def discard(request: Request[Any]) -> None:
    """Delete the file of any parcel that came with a request."""
    for value in astuple(request):
        if isinstance(value, Parcel):
            Path(value.path).unlink(missing_ok=True)


def pack_inputs(subject: Subject) -> Parcel:
    return _pack(_portable(subject, subject.make_inputs()))


def unpack_inputs(subject: Subject, file: IO[bytes], renamed: Mapping[str, str]) -> Inputs:
    return _fitted(subject, _unpack(subject, file), renamed)


def observe(subject: Subject, given: Inputs | None) -> Parcel:
    """Call the kernel once, on the given inputs or its own, and pack the inputs and results for `judge`."""
    inputs = given or subject.make_inputs()
    draws = None
    if subject.case.has_reference:  # only a reference shows whether the operator must be judged by many draws
        trial = Trial(subject, inputs, guarded=False)
        seen, incoming = trial.actual, trial.incoming
        draws = trial.sampler.draws if trial.sampler else None
    else:
        stand_in = reference_for(subject, inputs)
        seen, incoming = stand_in.yardstick(), stand_in.incoming
    return _pack((_portable(subject, inputs), dict(incoming), seen, draws))


def judge(subject: Subject, file: IO[bytes], renamed: Mapping[str, str]) -> list[Finding]:
    """Judge what another tree's kernel gave, by this tree's reference, comparer and limits."""
    given, incoming, seen, draws = _unpack(subject, file)
    inputs = _fitted(subject, given, renamed)
    answer = Answer(subject, inputs, incoming)
    answer.add_noise()
    judgements = answer.judge(renaming_arguments(seen, renamed))
    if draws and subject.case.has_reference and (sampler := Sampler.if_needed(subject, inputs, answer, judgements)):
        sampler.draws = renaming_arguments(draws, renamed)
        judgements = sampler.revised(judgements)
    return list(accuracy.findings_of(answer, judgements))


def _portable(subject: Subject, inputs: Inputs) -> Inputs | dict[str, torch.Tensor]:
    """A test's arguments may be of its own classes, so the receiver runs its own test, and takes only the tensors."""
    return inputs.tensors if subject.case.is_adopted else inputs


def _fitted(subject: Subject, given: Inputs | dict[str, torch.Tensor], renamed: Mapping[str, str]) -> Inputs:
    """Turn another tree's inputs into arguments for this tree's functions."""
    if isinstance(given, Inputs) and not subject.case.is_adopted:
        return Inputs(renaming_arguments(given.values, renamed), given.positional)
    own = subject.make_inputs()
    tensors = renaming_arguments(given.tensors if isinstance(given, Inputs) else given, renamed)
    if len(tensors) != len(own.tensors):
        raise Raised("input maker", LookupError("the two sides' tests pass the kernel different tensors"))
    if tensors.keys() != own.tensors.keys():
        tensors = dict(zip(own.tensors, tensors.values(), strict=True))
    return own.replacing(lambda name, _: tensors[name])


def _pack(contents: object) -> Parcel:
    with tempfile.NamedTemporaryFile(prefix="kernelgate-parcel-", delete=False) as file:
        try:
            with acting("input maker"):  # what it made may not be picklable
                torch.save(contents, file)
        except Exception:
            Path(file.name).unlink()
            raise
    return Parcel(file.name)


def _unpack(subject: Subject, file: IO[bytes]) -> Any:
    if subject.operator.inputs:
        subject.load("input maker", "inputs", subject.operator.inputs)  # for the classes of its arguments
    with acting("input maker"):
        return torch.load(file, weights_only=False)
