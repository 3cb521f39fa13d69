"""Runs the checks on a correctness case."""

from ..checks.registry import CHECKS
from ..checks.trial import Trial
from ..harness.subject import Subject
from ..records.result import Finding, Result, Verdict


def check(subject: Subject, hardware: str, names: list[str]) -> tuple[Result, Trial]:
    """No names: every check."""
    trial = Trial(subject, subject.make_inputs())
    findings = [finding for name in names or CHECKS for finding in CHECKS[name](trial)]
    verdict, message = _conclude(findings)
    return Result.of(subject.case, hardware, verdict, message, findings=findings), trial


def _conclude(findings: list[Finding]) -> tuple[Verdict, str]:
    notes = [finding.message for finding in findings if finding.verdict == "passed" and finding.message]
    for verdict in ("failed", "error"):
        if problems := [finding.message for finding in findings if finding.verdict == verdict]:
            return verdict, "\n".join(problems + notes)
    wrong_answers = {"zeros": "zeros", "scaled": "a result 5% too large"}
    notes += [
        f"weak: for {finding.tensor}, {wrong_answers[finding.weak]} would pass too"
        for finding in findings
        if finding.weak in wrong_answers
    ]
    return "passed", "\n".join(notes)
