"""Asks what the usual checks do not: whether a problem is weak, and whether a candidate's own kernels do its work."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace

from ...backends.base import Backend, Prepare
from ...backends.triton.launches import around_launches, watching_launches
from ...checks.large_cases import open_trial
from ...checks.oracle.answer import Answer
from ...checks.oracle.observation import Observation, are_bitwise_equal, is_wide_float
from ...checks.state import make_other_inputs
from ...checks.trial import Trial
from ...checks.value_checking import are_usual_outputs
from ...harness.blame import ProjectError, Shortcut, error_context, running_code_of
from ...harness.foreign_code import ForeignCodeWatch
from ...harness.guards import FillBytes
from ...harness.inputs import Inputs
from ...harness.subject import Subject
from ...harness.tracing import profiling
from ...records.case import SHORTCUTS_CHECK, Precision, with_precision
from ...records.faults import FaultKind, describe_fault
from ...records.result import Finding
from ...shortening import join_some

# From the narrowest limits to the widest. TF32 has as many digits as float16, but its products may truncate.
_PRECISIONS: dict[Precision, str] = {
    "float16": "TF32 or float16, which `--precision tf32` or `float16`",
    "tf32": "TF32, which `--precision tf32`",
    "bfloat16": "bfloat16, which `--precision bfloat16`",
}
# A kernel that clamps or rectifies in place changes nothing on some inputs, so larger ones of both signs are tried too.
_SCALES = (8.0, 1000.0)
# Zeros are valid indices, should a kernel that is left out have been meant to write some.
_ZEROS = FillBytes(0, 0)
_CALLS_WATCHED_FOR_STREAMS = 3


def find_weakness(subject: Subject) -> str:
    """Return why a wrong candidate could pass a problem, or "" if none could. The subject's kernel is the reference."""
    trial = open_trial(subject, subject.make_inputs(), guarded=False)
    if trial.answer.is_random or not trial.answer.tolerances:
        return ""
    inputs, other = trial.inputs, make_other_inputs(subject)
    changed = [name for name, tensor in inputs.tensors.items() if not are_bitwise_equal(tensor, other.tensors[name])]
    if not changed:  # the problem seeds itself
        other = _vary_floats(inputs, lambda tensor: tensor.flatten().roll(1).view_as(tensor) / 2)
    if _is_answer_unchanged(trial, other):
        return "its answer is the same for other inputs, to within rounding"

    # A buffer for the output has no effect either.
    after_call = trial.prepare_call(fills=None).forward().finish().inputs.tensors
    hidden = []
    for name in changed:
        is_read_only = are_bitwise_equal(after_call[name], inputs.tensors[name])
        if is_read_only and _is_answer_unchanged(trial, inputs.with_tensor(name, other.tensors[name].detach())):
            hidden.append(name)
    return f"its answer does not depend on {join_some(hidden, 4)}, to within rounding" if hidden else ""


def name_lost_precision(trial: Trial, findings: list[Finding]) -> list[Finding]:
    """Return the findings, with wrong values renamed to lost precision if the limits of a narrower type admit them."""
    wrong = [finding for finding in findings if finding.check == "accuracy" and finding.verdict == "failed"]
    if not wrong or not all(finding.error is not None for finding in wrong):
        return findings
    for precision, words in _PRECISIONS.items():
        subject = copy.copy(trial.subject)
        subject.case = with_precision(subject.case, precision)
        answer = Answer(subject, trial.answer.inputs, trial.answer.incoming)
        if not any(judgement.is_wrong for judgement in answer.judge(trial.actual)):
            return [_as_lost_precision(finding, words) if finding in wrong else finding for finding in findings]
    return findings


def check_own_kernels(trial: Trial) -> Finding:
    """Return the finding on whether the candidate launches a kernel of its own, and uses that kernel's result."""
    launches: list[object] = []
    foreign_code = ForeignCodeWatch()
    # What torch.compile generates is not the candidate's own, and it hides the launches that are.
    with error_context(check=SHORTCUTS_CHECK), torch.compiler.set_stance("force_eager"):
        with watching_launches(lambda function, *_: launches.append(function)), profiling(foreign_code.on_event):
            trial.prepare_call(fills=None).forward().finish()
        if foreign_code.has_run and _launches_other_than_torch(trial):
            return Finding(SHORTCUTS_CHECK, "passed", "whether its kernels' results are used is tested only for Triton")
        if not launches:
            detail = "torch does all its work, or it remembers its answer; --allow-torch permits the first"
            return Shortcut(FaultKind.NO_OWN_KERNEL, detail).as_finding()
        if not any(_depends_on_launches(trial, inputs) for inputs in _list_probing_inputs(trial)):
            detail = "its result is the same when its launches are left out; --allow-torch permits that"
            return Shortcut(FaultKind.KERNEL_NOT_USED, detail).as_finding()
        if all(_only_copies(trial, inputs) for inputs in _list_probing_inputs(trial)):
            detail = "its launches only copy what torch has computed; --allow-torch permits that"
            return Shortcut(FaultKind.NO_OWN_KERNEL, detail).as_finding()
    return Finding(SHORTCUTS_CHECK, "passed")


def refuse_unjoined_work(backend: Backend, prepare: Prepare) -> None:
    """Raise Shortcut if a call leaves work on another stream, which the caller's stream does not wait for.

    The `streams` check finds such work if the result needs it. Any other would slow whatever is timed next.
    """
    if not backend.timer:
        return
    samples = backend.timer.sample(prepare, _CALLS_WATCHED_FOR_STREAMS, 0.0)
    if names := list(dict.fromkeys(name for sample in samples for name in sample.unjoined_kernels)):
        detail = f"{join_some(names, 2)} still ran once the call was over; make the current stream wait for that one"
        raise Shortcut(FaultKind.WORK_LEFT_ON_STREAM, detail)


def _launches_other_than_torch(trial: Trial) -> bool:
    """Return whether the device runs a kernel that is not torch's in a call, or whether that cannot be known.

    A name does not show that torch has launched a kernel of cuBLAS or cuDNN, so the reference's count as torch's too.
    """
    subject, timer = trial.subject, trial.subject.backend.timer
    if not timer:
        return True
    [of_candidate] = timer.sample(lambda: subject.bind(trial.inputs.copy()), 1, 0.0)
    if of_candidate.non_torch_kernels is None:
        return True
    with running_code_of("reference"):
        [of_reference] = timer.sample(lambda: partial(subject.reference(), trial.inputs.copy()), 1, 0.0)
    return bool(of_candidate.non_torch_kernels.difference(of_reference.non_torch_kernels or ()))


def _list_probing_inputs(trial: Trial) -> Iterator[Inputs]:
    """Yield the case's inputs, and then larger ones with both signs."""
    yield trial.inputs
    for scale in _SCALES:
        yield _vary_floats(trial.inputs, partial(_draw_normal, scale=scale))


def _depends_on_launches(trial: Trial, inputs: Inputs) -> bool:
    """Return whether the candidate gives another result on these inputs, or none, when its launches are left out."""

    def call() -> Observation:
        """Call the candidate, with the same random numbers each time."""
        trial.subject.reseed()
        return trial.prepare_call(inputs, fills=_ZEROS).forward().finish().seen

    # This call comes first, or a workspace that the candidate keeps would hold the right values from the other.
    without = None
    with suppress(ProjectError), around_launches(lambda *_: None):
        without = call()
    with_launches = trial.subject.try_reference("inputs that show whether a kernel is used", call)
    if with_launches is None:  # it refuses these inputs
        return False
    return without is None or bool(trial.answer.find_differences(with_launches, without, widens=False))


def _only_copies(trial: Trial, inputs: Inputs) -> bool:
    """Return whether each tensor that the candidate's launches write is a plain copy of one that torch has computed."""
    has_worked = False

    def is_copy(written: torch.Tensor, source: torch.Tensor) -> bool:
        """Return whether a tensor has the bits and the layout of one that is not among the problem's inputs."""
        is_input = any(are_bitwise_equal(source, tensor) for tensor in inputs.tensors.values())
        return not is_input and written.stride() == source.stride() and are_bitwise_equal(written, source)

    def launch_and_compare(_: Any, launch: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a launch, and note whether it writes anything but a copy of another of its arguments."""
        nonlocal has_worked
        if has_worked:
            return launch()
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        before = [tensor.detach().clone() for tensor in tensors]
        compiled = launch()
        written = [tensor for tensor, old in zip(tensors, before, strict=True) if not are_bitwise_equal(tensor, old)]
        # A launch that changes none of them may have written through a descriptor or a table of pointers.
        has_worked = not written or not all(any(is_copy(tensor, old) for old in before) for tensor in written)
        return compiled

    with suppress(ProjectError), around_launches(launch_and_compare):
        trial.prepare_call(inputs, fills=_ZEROS).forward().finish()
        return not has_worked
    return False


def _is_answer_unchanged(trial: Trial, inputs: Inputs) -> bool:
    """Return whether the reference's outputs on other inputs are within the limits of its usual ones."""
    seen = trial.select_judged_results(trial.prepare_call(inputs, fills=None).forward().finish())
    return are_usual_outputs(seen, trial.answer)


def _vary_floats(inputs: Inputs, vary: Callable[[torch.Tensor], torch.Tensor]) -> Inputs:
    """Return the inputs with `vary(tensor)` in place of each tensor of floats."""
    return inputs.map_tensors(lambda _, tensor: vary(tensor) if is_wide_float(tensor) else tensor)


def _draw_normal(like: torch.Tensor, scale: float) -> torch.Tensor:
    """Return a tensor of normal random numbers with this deviation."""
    return torch.randn_like(like) * scale


def _as_lost_precision(finding: Finding, words: str) -> Finding:
    """Return a finding of wrong values as one of lost precision. `words` name the type and the flag."""
    detail = finding.message.removeprefix(describe_fault(finding.kind, finding.qualifier, ""))
    message = describe_fault(FaultKind.LOST_PRECISION, "", f"it is within the limits of {words} allows: {detail}")
    return replace(finding, kind=FaultKind.LOST_PRECISION, qualifier="", message=message)
