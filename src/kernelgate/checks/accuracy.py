"""Outputs and gradients of an ordinary call, against the truth."""

from collections.abc import Iterator

from ..harness.interpreter.fidelity import ledger
from ..records.result import Finding
from .rig.trial import Trial

_DEFAULT_PRECISION = (
    "a float32 tl.dot names no input_precision, so most NVIDIA GPUs will use TF32 and fail this case; "
    'pass "ieee", or allow it with `tf32 = true`'
)


def check(trial: Trial) -> Iterator[Finding]:
    """Unlike the other checks, it has a finding for each tensor, so that errors are on record beside their limits."""
    answer = trial.answer
    if not answer.tolerances:
        why = "there is nothing to compare: the reference returns no tensor, and `mutates` names no argument"
        yield Finding("accuracy", "error", why)
    for name, tolerance in answer.tolerances.items():
        if tolerance.truth.numel() and tolerance.truth.isnan().all():
            yield Finding("accuracy", "error", f"the reference gives only NaN for {name}; mend it or the input maker")
            return

    for each in trial.judgements:
        figures = each.tensor, each.error, each.limit
        if each.kind:
            yield Finding("accuracy", "failed", f"{each.kind}: {each.detail}", *figures, kind=each.kind)
        else:
            yield Finding("accuracy", "passed", "", *figures, weak=answer.weakness(each.tensor))

    if answer.narrows_to:
        remark = f"the reference narrows to {answer.narrows_to} inside its float64 run, so the truth is only that exact"
        yield Finding("accuracy", "passed", f"{remark}; name an exact one with `truth`")
    if ledger.default_precision_dot and answer.is_full_precision:
        yield Finding("accuracy", "passed", _DEFAULT_PRECISION)
