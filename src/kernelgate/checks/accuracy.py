"""Outputs and gradients of an ordinary call, against the truth."""

from collections.abc import Iterator

from ..backends.triton import interpreter
from ..records.result import Finding
from .oracle.answer import Answer, Judgement
from .trial import Trial

_DEFAULT_PRECISION = (
    "a float32 tl.dot names no input_precision, so most NVIDIA GPUs will use TF32 and fail this case; "
    'pass "ieee", or allow it with `tf32 = true`'
)


def check(trial: Trial) -> Iterator[Finding]:
    """Yield a finding for each tensor, right or wrong, so that errors are on record beside their limits."""
    answer = trial.answer
    if not answer.tolerances:
        why = "there is nothing to compare: the reference returns no tensor, and `mutates` names no argument"
        yield Finding("accuracy", "error", why)
    for name, tolerance in answer.tolerances.items():
        if tolerance.truth.numel() and tolerance.truth.isnan().all():
            yield Finding("accuracy", "error", f"the reference gives only NaN for {name}; mend it or the input maker")
            return

    yield from findings_of(answer, trial.judgements)
    for remark in [*answer.remarks, *([trial.sampler.remark] if trial.sampler else [])]:
        yield Finding("accuracy", "passed", remark)
    if interpreter.log.default_precision_dot and answer.is_full_precision:
        yield Finding("accuracy", "passed", _DEFAULT_PRECISION)


def findings_of(answer: Answer, judgements: list[Judgement]) -> Iterator[Finding]:
    for each in judgements:
        figures = each.tensor, each.error, each.limit
        if each.kind:
            message = f"{each.kind}: {each.detail}"
            yield Finding(
                "accuracy", "failed", message, *figures, kind=each.kind, severity=each.severity, shapes=each.shapes
            )
        else:
            yield Finding(
                "accuracy", "passed", "", *figures, weak=None if each.is_drawn else answer.weakness(each.tensor)
            )
