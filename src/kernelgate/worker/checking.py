"""Runs the checks on a correctness case."""

from collections.abc import Iterator
from pathlib import Path
from typing import cast

from msgspec.structs import replace

from ..checks.registry import CHECKS, RACE_AFTER_ALL, Check
from ..checks.rig.dump import dump
from ..checks.rig.sampled import open_trial
from ..checks.rig.trial import Fault, NotApplicable, Trial
from ..harness.blame import Raised, Skip, context_works, during
from ..harness.interpreter.fidelity import ledger
from ..harness.subject import Subject
from ..records.case import CheckName
from ..records.result import Finding, Result, Verdict
from ..records.task import Task

_WRONG_ANSWERS = {"zeros": "zeros", "scaled": "a result 5% too large"}


def check(subject: Subject, hardware: str, task: Task, guarded: bool) -> tuple[Result, Trial]:
    with during(check="accuracy"):
        trial = open_trial(subject, subject.make_inputs(), guarded)
        failed: list[CheckName] = [] if trial.is_right else ["accuracy"]
    if ledger.unfaithful:
        raise Skip(ledger.unfaithful)
    waived = {each.check: each.reason for each in task.case.waive if subject.device.type in each.devices}
    findings: list[Finding] = []
    for name, entry in CHECKS.items():
        # A wrong answer is reported whichever check was asked for.
        if task.checks is not None and name not in task.checks and name not in failed:
            continue
        if name in waived:
            findings.append(Finding(name, "skipped", f"waived: {waived[name]}", excuse=waived[name]))
        elif reason := _obstacle(entry, trial, failed):
            findings.append(Finding(name, "skipped", reason))
        else:
            found = _findings(name, entry, trial, task.dump)
            may_be_a_race = not failed and "repeatability" in entry.after and "repeatability" not in waived
            if may_be_a_race and _fails(found) and context_works():
                race = _findings("repeatability", RACE_AFTER_ALL, trial, task.dump)
                if _fails(race):
                    findings = [each for each in findings if each.check != "repeatability"]
                    found = [*race, Finding(name, "skipped", "the repeatability check failed first")]
            failed += {cast(CheckName, each.check) for each in found if each.verdict == "failed"}
            findings += found
    verdict, message = _conclude(findings, _remarks(trial, findings))
    return Result.of(subject.case, hardware, verdict, message, findings=findings), trial


def _findings(name: CheckName, entry: Check, trial: Trial, dump_folder: str | None) -> list[Finding]:
    with during(check=name):
        found = list(_run(name, entry, trial, dump_folder)) or [Finding(name, "passed")]
    if ledger.unfaithful:  # only on a path that this check took, so the others' findings stand
        found, ledger.unfaithful = [Finding(name, "skipped", ledger.unfaithful)], None
    return found


def _fails(findings: list[Finding]) -> bool:
    return any(each.verdict == "failed" for each in findings)


def _obstacle(entry: Check, trial: Trial, failed: list[CheckName]) -> str:
    if blockers := [name for name in entry.after if name in failed]:
        return f"the {blockers[0]} check failed first"
    if not context_works():
        return "an earlier check broke the CUDA context"
    return "the case is too large to vary" if trial.is_large and not entry.when_large else ""


def _run(name: CheckName, entry: Check, trial: Trial, dump_folder: str | None) -> Iterator[Finding]:
    try:
        for found in entry.run(trial):
            if isinstance(found, Fault):
                fault, finding = found, Finding(name, "failed", f"{found.kind}: {found.detail}", kind=found.kind)
            else:
                fault, finding = Fault(found.kind, found.message), found
            if dump_folder and finding.verdict == "failed":
                path, dump_folder = dump(Path(dump_folder), trial, name, fault), None
                finding = replace(finding, message=f"{finding.message}\n  its tensors are in {path}")
            yield finding
    except (NotApplicable, Skip) as reason:
        yield Finding(name, "skipped", str(reason))
    except Raised as raised:
        if raised.out_of_memory:
            raise
        yield finding_for(raised)


def finding_for(raised: Raised) -> Finding:
    message = f"{raised.during.preamble}{raised}"
    return Finding(raised.during.check or "accuracy", raised.verdict, message, kind="exception")


def _remarks(trial: Trial, findings: list[Finding]) -> list[str]:
    subject = trial.subject
    remarks = [each.message for each in findings if each.verdict == "passed" and each.message]
    remarks += [f"{each.check} is {each.message}" for each in findings if each.excuse]
    remarks += [
        f"its limits are {each.factor:g} times the derived ones: {each.reason}"
        for each in subject.case.loosen
        if subject.device.type in each.devices
    ]
    return remarks + ([trial.remark] if trial.remark else [])


def _conclude(findings: list[Finding], remarks: list[str]) -> tuple[Verdict, str]:
    # Another check's finding is the cause of a wrong answer, so it comes first.
    by_cause = sorted(findings, key=lambda finding: finding.check == "accuracy")
    for verdict in ("failed", "error"):
        if problems := [finding.message for finding in by_cause if finding.verdict == verdict]:
            return verdict, "\n".join(problems + remarks)
    if all(each.verdict == "skipped" for each in findings):
        return "skipped", "; ".join(f"{each.check}: {each.message}" for each in findings)
    weak = [each for each in findings if each.weak in _WRONG_ANSWERS]
    remarks += [f"weak: for {each.tensor}, {_WRONG_ANSWERS[str(each.weak)]} would pass too" for each in weak]
    return "passed", "\n".join(remarks)
