"""Outputs and gradients of an ordinary call, against the truth."""

from collections.abc import Iterator

from msgspec.structs import replace

from ..records.result import Finding
from .trial import Trial


def check(trial: Trial) -> Iterator[Finding]:
    oracle = trial.oracle
    for finding in trial.judge("accuracy", trial.actual):
        if finding.verdict == "passed" and finding.tensor:
            finding = replace(finding, weak=oracle.tolerances[finding.tensor].weakness)
        yield finding
    if not oracle.tolerances:
        message = "there is nothing to compare: the reference returns no tensor, and `mutates` names no argument"
        yield Finding("accuracy", "error", message)
    if oracle.narrows_to:
        yield Finding(
            "accuracy",
            "passed",
            f"the reference narrows to {oracle.narrows_to} inside its float64 run, so the truth is only that exact; "
            "name an exact one with `truth`",
        )
