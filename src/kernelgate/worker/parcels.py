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
from ..checks.oracle.kernel_as_reference import make_reference
from ..checks.random_operators import DistributionJudge
from ..checks.trial import Trial
from ..harness.blame import ProjectError, running_code_of
from ..harness.inputs import Inputs
from ..harness.subject import Subject
from ..records.case import rename_arguments
from ..records.requests import Request, TensorFile
from ..records.result import Finding

# A declared case's inputs, or only the tensors among an adopted case's.
_SentInputs = Inputs | dict[str, torch.Tensor]


def open_file(parcel: TensorFile) -> IO[bytes]:
    """Open for reading the file of tensors that another worker has sent."""
    return Path(parcel.path).open("rb")


def delete_files(request: Request[Any]) -> None:
    """Delete each file of tensors that came with a request."""
    for value in astuple(request):
        if isinstance(value, TensorFile):
            Path(value.path).unlink(missing_ok=True)


def pack_inputs(subject: Subject) -> TensorFile:
    """Make a test case's inputs, save them for another revision's worker, and return a record of the temporary file."""
    return _save(_sendable_inputs(subject, subject.make_inputs()))


def unpack_inputs(subject: Subject, file: IO[bytes], renamed: Mapping[str, str]) -> Inputs:
    """Load the inputs that another revision's worker saved in `file`, and return them as this revision's arguments.

    `subject` is this revision's test case. `renamed` maps the other revision's argument names to this one's.
    """
    return _adapt_inputs(subject, _load(subject, file), renamed)


def pack_results(subject: Subject, inputs: Inputs | None) -> TensorFile:
    """Call a test case's kernel, and save its inputs and results in a file for another revision's worker to check.

    Return a record of that temporary file. If `inputs` is None, the case makes its own.
    """
    inputs = inputs or subject.make_inputs()
    draws = None
    if subject.case.has_reference:  # only a reference shows whether the operator must be judged by many draws
        trial = Trial(subject, inputs, guarded=False)
        results, incoming = trial.actual, trial.incoming
        draws = trial.distribution_judge.draws if trial.distribution_judge else None
    else:
        kernel_as_reference = make_reference(subject, inputs)
        results, incoming = kernel_as_reference.compute_yardstick(), kernel_as_reference.incoming
    return _save((_sendable_inputs(subject, inputs), dict(incoming), results, draws))


def judge_results(subject: Subject, file: IO[bytes], renamed: Mapping[str, str]) -> list[Finding]:
    """Compare the results that another revision's kernel saved in `file` with this revision's reference function.

    Return the accuracy findings, by the comparison function and tolerances of `subject`, this revision's test case.
    `renamed` maps the other revision's argument names to this one's.
    """
    sent_inputs, incoming, results, draws = _load(subject, file)
    inputs = _adapt_inputs(subject, sent_inputs, renamed)
    answer = Answer(subject, inputs, incoming)
    answer.precompute()
    judgements = answer.judge(rename_arguments(results, renamed))
    if draws and subject.case.has_reference:
        sampler = DistributionJudge.create_if_needed(subject, inputs, answer, judgements)
        if sampler:
            sampler.draws = rename_arguments(draws, renamed)
            judgements = sampler.revise_judgements(judgements)
    return list(accuracy.make_accuracy_findings(answer, judgements))


def _sendable_inputs(subject: Subject, inputs: Inputs) -> _SentInputs:
    """Return the part of a test case's inputs to send to another revision's worker, which is normally all of them.

    For a case taken from one of the project's tests, it is only the tensors, by name. The other arguments may be of the
    test's own classes, so the receiver gets them by running its own test.
    """
    return inputs.tensors if subject.case.is_adopted else inputs


def _adapt_inputs(subject: Subject, sent: _SentInputs, renamed: Mapping[str, str]) -> Inputs:
    """Return the inputs `sent` by another revision's worker as arguments for this revision's test case, `subject`.

    `renamed` maps their names to this revision's. If either case was taken from one of the project's tests, this one
    makes its own inputs, and the sent tensors replace the tensors among them, by name or else in order.
    """
    if isinstance(sent, Inputs) and not subject.case.is_adopted:
        return Inputs(rename_arguments(sent.values, renamed), sent.positional)
    own = subject.make_inputs()
    tensors = rename_arguments(sent.tensors if isinstance(sent, Inputs) else sent, renamed)
    if len(tensors) != len(own.tensors):
        raise ProjectError("input maker", LookupError("the two sides' tests pass the kernel different tensors"))
    if tensors.keys() != own.tensors.keys():
        tensors = dict(zip(own.tensors, tensors.values(), strict=True))
    return own.map_values(lambda name, _: tensors[name])


def _save(contents: object) -> TensorFile:
    """Write an object to a new temporary file with `torch.save`, and return the record that names that file."""
    with tempfile.NamedTemporaryFile(prefix="kernelgate-parcel-", delete=False) as file:
        try:
            with running_code_of("input maker"):  # what the input maker made may not be picklable
                torch.save(contents, file)
        except Exception:
            Path(file.name).unlink()
            raise
    return TensorFile(file.name)


def _load(subject: Subject, file: IO[bytes]) -> Any:
    """Read a file with `torch.load`, after importing the input maker, whose module may define the classes in it."""
    if subject.operator.inputs:
        subject.load("input maker", "inputs", subject.operator.inputs)
    with running_code_of("input maker"):
        return torch.load(file, weights_only=False)
