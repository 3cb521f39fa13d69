"""Runs the checks on a correctness case."""

import io
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import torch
from msgspec.structs import replace

from ..backends.triton import interpreter
from ..backends.triton.autotuning import untuned
from ..checks import accuracy
from ..checks.dump import dump
from ..checks.oracle.answer import Answer
from ..checks.registry import CHECKS, RACE_AFTER_ALL, Check, checks_for
from ..checks.sampled import open_trial
from ..checks.sampler import Sampler
from ..checks.trial import Fault, NotApplicable, Trial
from ..harness.blame import Raised, Skip, TooLarge, acting, context_works, during
from ..harness.inputs import Inputs
from ..harness.subject import Subject
from ..records import requests
from ..records.case import CheckName
from ..records.result import NOT_CHECKED, Finding, Reason, Result, Verdict

_WRONG_ANSWERS = {"zeros": "zeros", "scaled": "a result 5% too large"}
# What `observe` gives travels through the driver.
_MOST_OBSERVED_BYTES = 128 << 20


def check(subject: Subject, hardware: str, request: requests.Check) -> tuple[Result, Trial]:
    is_waived = any(it.check == "autotune" and subject.backend.name in it.devices for it in subject.case.waive)
    is_excused = is_waived or any(subject.backend.name in it.devices for it in subject.case.xfail)
    # Where each config gets its turn anyway, ranking them would only keep the case waiting.
    tries_each_config = not is_excused and (request.checks is None or "autotune" in request.checks)
    with untuned(compiles_the_others=True) if tries_each_config else nullcontext():
        return _check(subject, hardware, request)


def compile_ahead(subject: Subject, name: CheckName) -> None:
    with untuned(compiles_the_others=name == "autotune"), during(check=name):
        trial = open_trial(subject, subject.make_inputs(), guarded=True)
        if not trial.is_large:
            list(_run(name, CHECKS[name], trial, None))


def _check(subject: Subject, hardware: str, request: requests.Check) -> tuple[Result, Trial]:
    subject.ruled_out, has_reference = request.ruled_out, subject.case.has_reference
    with during(check="accuracy"):
        trial = open_trial(subject, subject.make_inputs(), guarded=not subject.backend.sanitized)
        failed: list[CheckName] = [] if trial.is_right else ["accuracy" if has_reference else "repeatability"]
    if interpreter.log.unfaithful:
        raise Skip(interpreter.log.unfaithful)
    waived = {each.check: each.reason for each in request.case.waive if subject.backend.name in each.devices}
    findings: list[Finding] = []
    for name, entry in checks_for(subject.operator, request.sources).items():
        # A wrong answer is reported whichever check was asked for.
        if request.checks is not None and name not in request.checks and name not in failed:
            continue
        if name in waived:
            findings.append(Finding(name, "skipped", f"waived: {waived[name]}", excuse=waived[name]))
        elif reason := _obstacle(entry, trial, failed):
            findings.append(Finding(name, "skipped", reason))
        else:
            found = _findings(name, entry, trial, request.dump)
            may_be_a_race = not failed and "repeatability" in entry.after and "repeatability" not in waived
            if may_be_a_race and _fails(found) and context_works():
                race = _findings("repeatability", RACE_AFTER_ALL, trial, request.dump)
                if _fails(race):
                    findings = [each for each in findings if each.check != "repeatability"]
                    found = [*race, Finding(name, "skipped", "the repeatability check failed first")]
            failed += {each.check for each in found if each.verdict == "failed"}
            findings += found
    verdict, message = _conclude(findings, _remarks(trial, findings))
    is_empty = verdict == "passed" and not any(each.truth.numel() for each in trial.answer.tolerances.values())
    why = Reason.EMPTY if is_empty else Reason.NO_REFERENCE if verdict == "passed" and not has_reference else None
    return Result.of(subject.case, hardware, verdict, message, reason=why, findings=findings), trial


def observe(subject: Subject) -> bytes:
    """Call the kernel once, and pack its inputs and results for `judge`."""
    inputs = subject.make_inputs()
    if inputs.stored_bytes > _MOST_OBSERVED_BYTES:
        raise TooLarge("it is too large to send to the base")
    trial, buffer = Trial(subject, inputs, guarded=False), io.BytesIO()
    seen, draws = trial.actual, trial.sampler.draws if trial.sampler else None
    with acting("input maker"):  # what it made may not be picklable
        # A test's arguments may be of its own classes, so the base runs its own test, and takes only the tensors.
        given = inputs.tensors if subject.case.is_borrowed else inputs
        torch.save((given, dict(trial.incoming), seen, draws), buffer)
    return buffer.getvalue()


def judge(subject: Subject, hardware: str, observed: bytes) -> Result:
    """Judge what another tree's kernel gave, by this tree's reference, comparer and limits."""
    if subject.operator.inputs:
        subject.load("input maker", "inputs", subject.operator.inputs)  # for the classes of its arguments
    with acting("input maker"):
        inputs, incoming, seen, draws = torch.load(io.BytesIO(observed), weights_only=False)
    if isinstance(inputs, dict):
        inputs = _filled_with(subject.make_inputs(), inputs)
    answer = Answer(subject, inputs, incoming)
    answer.add_noise()
    judgements = answer.judge(seen)
    if draws and subject.case.has_reference and (sampler := Sampler.if_needed(subject, inputs, answer, judgements)):
        sampler.draws = draws
        judgements = sampler.revised(judgements)
    findings = list(accuracy.findings_of(answer, judgements))
    return Result.of(subject.case, hardware, *_conclude(findings, []), findings=findings)


def _filled_with(own: Inputs, tensors: dict[str, torch.Tensor]) -> Inputs:
    """Put another tree's tensors in the place of these, by name or else in order."""
    if len(tensors) != len(own.tensors):
        raise Raised("input maker", LookupError("the two sides' tests pass the kernel different tensors"))
    theirs = tensors if tensors.keys() == own.tensors.keys() else dict(zip(own.tensors, tensors.values(), strict=True))
    return own.replacing(lambda name, _: theirs[name])


def _findings(name: CheckName, entry: Check, trial: Trial, dump_folder: str | None) -> list[Finding]:
    with during(check=name):
        found = list(_run(name, entry, trial, dump_folder)) or [Finding(name, "passed")]
    if interpreter.log.unfaithful:  # only on a path that this check took, so the others' findings stand
        found, interpreter.log.unfaithful = [Finding(name, "skipped", interpreter.log.unfaithful)], None
    return found


def _fails(findings: list[Finding]) -> bool:
    return any(each.verdict == "failed" for each in findings)


def _obstacle(entry: Check, trial: Trial, failed: list[CheckName]) -> str:
    if entry.needs_reference and not trial.subject.case.has_reference:
        return "it needs a reference"
    if entry.moves_the_draws and trial.answer.is_random and not trial.subject.case.has_reference:
        return "a random operator needs a reference for it"
    if blockers := [name for name in entry.after if name in failed]:
        return f"the {blockers[0]} check failed first"
    if not context_works():
        return "an earlier check left the device unusable"
    return "the case is too large to vary" if trial.is_large and not entry.when_large else ""


def _run(name: CheckName, entry: Check, trial: Trial, dump_folder: str | None) -> Iterator[Finding]:
    try:
        for found in entry.run(trial):
            if isinstance(found, Fault):
                message, severity = f"{found.kind}: {found.detail}", _severity(trial, found)
                fault, finding = found, Finding(name, "failed", message, kind=found.kind, severity=severity)
            else:
                fault, finding = Fault(found.kind, found.message), found
            if dump_folder and finding.verdict == "failed":
                path, dump_folder = dump(Path(dump_folder), trial, name, fault), None
                finding = replace(finding, message=f"{finding.message}\n  its tensors are in {path}")
            yield finding
    except (NotApplicable, Skip) as reason:
        yield Finding(name, "skipped", str(reason))
    except Raised as raised:
        if raised.out_of_memory or raised.rules_out:
            raise
        yield finding_for(raised)


def _severity(trial: Trial, fault: Fault) -> dict[str, float]:
    judgements = (
        (fault.answer or trial.answer).judge(trial.shown(fault.call)) if fault.call and not trial.sampler else []
    )
    return {**fault.severity, **{name: figure for each in judgements for name, figure in each.severity.items()}}


def finding_for(raised: Raised) -> Finding:
    message = f"{raised.during.preamble}{raised}\n{raised.during.remedy}".rstrip()
    severity = {f"{raised.during.preamble}{type(raised.error).__name__}": 1.0}
    return Finding(raised.during.check or "accuracy", raised.verdict, message, kind="exception", severity=severity)


def _remarks(trial: Trial, findings: list[Finding]) -> list[str]:
    subject = trial.subject
    remarks = [
        each.message for each in findings if (each.verdict == "passed" and each.message) or each.kind == "uncaptured"
    ]
    remarks += [f"{each.check} is {each.message}" for each in findings if each.excuse]
    remarks += [
        f"its limits are {each.factor:g} times the derived ones: {each.reason}"
        for each in subject.case.loosen
        if subject.backend.name in each.devices
    ]
    remarks += [] if subject.case.has_reference else [NOT_CHECKED]
    return remarks + ([trial.remark] if trial.remark else [])


def _conclude(findings: list[Finding], remarks: list[str]) -> tuple[Verdict, str]:
    # Another check's finding is the cause of a wrong answer, so it comes first.
    by_cause = sorted(findings, key=lambda finding: finding.check == "accuracy")
    for verdict in ("failed", "error"):
        if problems := [finding.message for finding in by_cause if finding.verdict == verdict]:
            first = next(finding.check for finding in by_cause if finding.verdict == verdict)
            section = first if first in CHECKS else "your-own-checks"
            return verdict, "\n".join([*problems, *remarks, f"see kernelgate's docs/checks.md#{section}"])
    if all(each.verdict == "skipped" for each in findings):
        return "skipped", "; ".join(f"{each.check}: {each.message}" for each in findings)
    weak = [each for each in findings if each.weak in _WRONG_ANSWERS]
    remarks += [f"weak: for {each.tensor}, {_WRONG_ANSWERS[str(each.weak)]} would pass too" for each in weak]
    return "passed", "\n".join(remarks)
