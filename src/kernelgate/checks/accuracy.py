"""The `accuracy` check: compares the outputs and gradients of an ordinary call with the truth."""

from collections.abc import Iterator

from ..backends.triton import interpreter
from ..records.result import Finding
from .oracle.answer import Answer
from .oracle.judgement import TensorJudgement
from .trial import Trial

_DEFAULT_PRECISION_REMARK = (
    "a float32 tl.dot names no input_precision, so most NVIDIA GPUs will use TF32 and fail this case; "
    'pass "ieee", or allow it with `tf32 = true`'
)


def check(trial: Trial) -> Iterator[Finding]:
    """Compare the kernel's outputs and gradients with the reference's, and yield a passed or failed finding for each.

    Those that pass are reported too, so that their errors are on record beside their limits.
    """
    answer = trial.answer
    if not answer.tolerances:
        message = "there is nothing to compare: the reference returns no tensor, and `mutates` names no argument"
        yield Finding("accuracy", "error", message)
    for name, tolerance in answer.tolerances.items():
        if tolerance.truth.numel() and tolerance.truth.isnan().all():
            yield Finding("accuracy", "error", f"the reference gives only NaN for {name}; mend it or the input maker")
            return

    yield from make_accuracy_findings(answer, trial.judgements)
    for remark in _list_remarks(trial):
        yield Finding("accuracy", "passed", remark)


def make_accuracy_findings(answer: Answer, judgements: list[TensorJudgement]) -> Iterator[Finding]:
    """Yield a passed or failed `accuracy` finding for each tensor that was compared with the reference's `answer`.

    A passed finding also says whether the limits are so loose that a wrong result, such as zeros, would pass too.
    """
    for judgement in judgements:
        figures = judgement.tensor, judgement.error, judgement.limit
        if judgement.is_wrong:
            yield Finding(
                "accuracy",
                "failed",
                judgement.message,
                *figures,
                kind=judgement.kind,
                qualifier=judgement.qualifier,
                severity=judgement.severity,
                shapes=judgement.shapes,
            )
        else:
            weakness = None if judgement.is_by_distribution else answer.find_weakness(judgement)
            yield Finding("accuracy", "passed", "", *figures, weak=weakness)


def _list_remarks(trial: Trial) -> list[str]:
    """Return notes for the report on anything unusual in how a test case was compared with its reference.

    Examples are a reference that cannot run in float64, limits widened for fp8, and a kernel that is random.
    """
    remarks = list(trial.answer.remarks)
    if any(judgement.allows_for_fp8 for judgement in trial.first_call_judgements):
        remarks.append("its limits allow for the short accumulator of fp8 tensor cores")
    if trial.distribution_judge:
        remarks.append(trial.distribution_judge.remark)
    if interpreter.log.default_precision_dot and trial.answer.is_full_precision:
        remarks.append(_DEFAULT_PRECISION_REMARK)
    return remarks
