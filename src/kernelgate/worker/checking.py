"""Runs the checks on a correctness case."""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from msgspec.structs import replace

from ..backends.triton import interpreter
from ..backends.triton.autotuning import untuned
from ..checks.dump import dump
from ..checks.registry import CHECKS, RACE_AFTER_ALL, Check, checks_for
from ..checks.sampled import open_trial
from ..checks.trial import Fault, NotApplicable, Trial
from ..harness.blame import Raised, Skip, context_works, during, signature_of
from ..harness.inputs import Inputs
from ..harness.subject import Subject
from ..records import requests
from ..records.case import CheckName
from ..records.result import NOT_CHECKED, Finding, Reason, Result, Verdict

_WRONG_ANSWERS = {"zeros": "zeros", "scaled": "a result 5% too large"}
# That the best of so many calls is worse than the worst of as many others of one race is a chance of 1 in 12,870.
_CALLS_OF_A_RACE = 8


def check(subject: Subject, given: Inputs | None, hardware: str, request: requests.Check) -> tuple[Result, Trial]:
    is_waived = any(it.check == "autotune" and subject.backend.name in it.devices for it in subject.case.waive)
    is_excused = is_waived or any(subject.backend.name in it.devices for it in subject.case.xfail)
    # Where each config gets its turn anyway, ranking them would only keep the case waiting.
    tries_each_config = not is_excused and (request.checks is None or "autotune" in request.checks)
    with untuned(compiles_the_others=True) if tries_each_config else nullcontext():
        return _check(subject, given, hardware, request)


def compile_ahead(subject: Subject, name: CheckName) -> None:
    with untuned(compiles_the_others=name == "autotune"), during(check=name):
        trial = open_trial(subject, subject.make_inputs(), guarded=True)
        if not trial.is_large:
            list(_run(name, CHECKS[name], trial, None))


def _check(subject: Subject, given: Inputs | None, hardware: str, request: requests.Check) -> tuple[Result, Trial]:
    subject.ruled_out = request.ruled_out
    with during(check="accuracy"):
        inputs, guarded = given or subject.make_inputs(), not subject.backend.sanitized
        trial = open_trial(subject, inputs, guarded, request.is_whole)
        if request.ignores_failures and not trial.is_right:
            trial = open_trial(subject.without_reference(), inputs, guarded)
        failed: list[CheckName] = []
        if not trial.is_right:
            failed.append("accuracy" if trial.subject.case.has_reference else "repeatability")
    if interpreter.log.unfaithful:
        raise Skip(interpreter.log.unfaithful, Reason.NEEDS_GPU)
    findings = _run_checks(trial, request, failed)
    verdict, message = sum_up(findings, _remarks(trial, findings))
    reason = None
    if verdict == "skipped":
        reason = findings[0].reason if findings else Reason.NOT_APPLICABLE
    elif verdict == "passed" and not any(each.truth.numel() for each in trial.answer.tolerances.values()):
        reason = Reason.EMPTY
    elif verdict == "passed" and not subject.case.has_reference:
        reason = Reason.NO_REFERENCE
    return Result.of(subject.case, hardware, verdict, message, reason=reason, findings=findings), trial


def _run_checks(trial: Trial, request: requests.Check, failed: list[CheckName]) -> list[Finding]:
    """Run the checks in order. `failed` has the one that the ordinary call has failed already, if any."""
    subject = trial.subject
    waived = {each.check: each.reason for each in request.case.waive if subject.backend.name in each.devices}
    findings: list[Finding] = []
    for name, entry in checks_for(subject.operator, request.sources).items():
        # A wrong answer is reported whichever check was asked for.
        if request.checks is not None and name not in request.checks and name not in failed:
            continue
        if name in waived:
            findings.append(
                Finding(name, "skipped", f"waived: {waived[name]}", excuse=waived[name], reason=Reason.WAIVED)
            )
            continue
        if obstacle := _obstacle(name, entry, trial, failed):
            findings.append(obstacle)
            continue
        found = _findings(name, entry, trial, request.dump)
        may_be_a_race = not failed and "repeatability" in entry.after and "repeatability" not in waived
        if may_be_a_race and _fails(found) and context_works():
            race = _findings("repeatability", RACE_AFTER_ALL, trial, request.dump)
            if _fails(race):
                findings = [each for each in findings if each.check != "repeatability"]
                found = [*race, _skipped(name, "the repeatability check failed first", Reason.AFTER_FAILURE)]
        newly_failed = {finding.check for finding in found if finding.verdict == "failed"}
        failed += newly_failed & {"repeatability"} if request.ignores_failures else newly_failed
        findings += found
    return findings


def _findings(name: CheckName, entry: Check, trial: Trial, dump_folder: str | None) -> list[Finding]:
    with during(check=name):
        found = list(_run(name, entry, trial, dump_folder)) or [Finding(name, "passed")]
    if interpreter.log.unfaithful:  # only on a path that this check took, so the others' findings stand
        found, interpreter.log.unfaithful = [_skipped(name, interpreter.log.unfaithful, Reason.NEEDS_GPU)], None
    return found


def _skipped(name: CheckName, message: str, reason: Reason = Reason.NOT_APPLICABLE) -> Finding:
    return Finding(name, "skipped", message, reason=reason)


def _fails(findings: list[Finding]) -> bool:
    return any(each.verdict == "failed" for each in findings)


def _obstacle(name: CheckName, entry: Check, trial: Trial, failed: list[CheckName]) -> Finding | None:
    """Give the finding of a check that cannot be run."""
    if entry.needs_reference and not trial.subject.case.has_reference:
        return _skipped(name, "it needs a reference")
    if entry.moves_the_draws and trial.answer.is_random and not trial.subject.case.has_reference:
        return _skipped(name, "a random operator needs a reference for it")
    if blockers := [other for other in entry.after if other in failed]:
        return _skipped(name, f"the {blockers[0]} check failed first", Reason.AFTER_FAILURE)
    if not context_works():
        return _skipped(name, "an earlier check left the device unusable", Reason.AFTER_FAILURE)
    if trial.is_large and not entry.when_large:
        return _skipped(name, "the case is too large to vary")
    return None


def _run(name: CheckName, entry: Check, trial: Trial, dump_folder: str | None) -> Iterator[Finding]:
    try:
        for found in entry.run(trial):
            if isinstance(found, Fault):
                message, severity = f"{found.kind}: {found.detail}", _severity(trial, found)
                fault, finding = found, Finding(name, "failed", message, kind=found.kind, severity=severity)
                if name == "repeatability":
                    finding = replace(finding, spread=_spread(trial))
            else:
                fault, finding = Fault(found.kind, found.message), found
            if dump_folder and finding.verdict == "failed":
                path, dump_folder = dump(Path(dump_folder), trial, name, fault), None
                finding = replace(finding, message=f"{finding.message}\n  its tensors are in {path}")
            yield finding
    except NotApplicable as why:
        yield _skipped(name, str(why))
    except Skip as skip:  # the project's code skipped what this check varied
        yield _skipped(name, str(skip), Reason.NEEDS_GPU if skip.reason == Reason.NEEDS_GPU else Reason.NOT_APPLICABLE)
    except Raised as raised:
        if raised.out_of_memory or raised.timed_out or raised.rules_out:
            raise
        yield finding_for(raised)


def _severity(trial: Trial, fault: Fault) -> dict[str, float]:
    judgements = (
        (fault.answer or trial.answer).judge(trial.shown(fault.call)) if fault.call and not trial.sampler else []
    )
    return {**fault.severity, **{name: figure for each in judgements for name, figure in each.severity.items()}}


def _spread(trial: Trial) -> dict[str, tuple[float, float]]:
    """Measure how wrong a racy kernel is at its best and at its worst."""
    if trial.sampler:
        return {}
    calls = []
    for _ in range(_CALLS_OF_A_RACE):
        judgements = trial.answer.judge(trial.shown(trial.run()))
        calls.append({name: figure for judgement in judgements for name, figure in judgement.severity.items()})
    figures = {name: [call.get(name, 0.0) for call in calls] for name in set().union(*calls)}
    return {name: (min(values), max(values)) for name, values in figures.items()}


def finding_for(raised: Raised) -> Finding:
    message = f"{raised.during.preamble}{raised}\n{raised.during.remedy}".rstrip()
    severity = {f"{raised.during.preamble}{signature_of(raised.error)}": 1.0}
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


def sum_up(findings: list[Finding], remarks: list[str]) -> tuple[Verdict, str]:
    """Give the verdict and the message of a result with these findings."""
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
