"""Compares two saved runs. Nothing can be measured again, so the earlier run serves as a stored baseline."""

from msgspec.structs import replace

from ..compare.stored import compare_to_stored
from ..errors import UsageError
from ..judging.run import judge_run
from ..judging.speed import apply_comparisons
from ..records.baseline import Entry, Source
from ..records.plan import Plan
from ..records.result import Reason, Result
from ..records.run import Run
from ..report.causes import describe_differences

# Only these gaps of the later run matter. What it left out of its own comparison, or of a gate's, has no bearing.
_MEASUREMENT_GAPS = (Reason.UNMEASURED, Reason.UNMONITORED, Reason.NO_RESULT)


def compare_runs(before: Run, after: Run) -> Run:
    """Compare the timings of two saved runs, and return a copy of `after` judged with `before` as its baseline."""
    _require_comparable(before, after)
    unmatched = {result.id: result for result in before.results}
    results = [_compare_results(unmatched.pop(new.id, None), new, before, after) for new in after.results]
    for old in unmatched.values():
        if old.measurement:
            message = "only the earlier run has it"
            results.append(Result(old.id, "perf", old.op, old.params, old.hardware, "missing", message, old.mode))
    plan = Plan("compare", cases={after.environment.hardware: {result.id for result in results}})
    judgement = judge_run(plan, results, [gap for gap in after.gaps if gap.cause in _MEASUREMENT_GAPS])
    return replace(
        after,
        command="compare",
        base=before.commit,
        review=[],
        notes_by_topic=[],
        results=results,
        verdict=judgement.verdict,
        reasons=judgement.reasons,
        gaps=judgement.gaps,
        notes=["Saved runs are compared as they are; `perf` and `gate` would confirm a shift in fresh processes."],
    )


def _require_comparable(before: Run, after: Run) -> None:
    """Raise UsageError unless two runs were measured on the same single GPU model, in one way, and share a case."""
    if before.other_environments or after.other_environments:
        raise UsageError("a run on several GPU models cannot be compared whole; the store has a file for each model")
    first, second = (f"{run.environment.hardware} by {run.environment.method}" for run in (before, after))
    if first != second:
        raise UsageError(f"the runs cannot be compared: one was measured on {first}, the other on {second}")
    if not {result.id for result in before.results} & {result.id for result in after.results}:
        raise UsageError("the runs have no case in common")


def _compare_results(old: Result | None, new: Result, before: Run, after: Run) -> Result:
    """Compare one case's timing `new`, from the run `after`, with its timing `old`, from the run `before`.

    Return a copy of `new` with the verdict, such as regressed or improved. It is "new" if there is no earlier
    measurement. A result that has no measurement itself is returned as it is.
    """
    measurement = new.measurement
    if not measurement:
        return new
    new = replace(
        new, comparisons=[], drift=[], causes=[], differences=[], explanations=[], repeat="", message="", reason=None
    )
    if not old or not old.measurement:
        return replace(new, verdict="new", message="the earlier run has no measurement of it")
    source = Source(before.commit, before.started, before.environment.card, before.environment.versions)
    comparisons = compare_to_stored(Entry(old.op, source, old.measurement), measurement, after.environment, {})
    versions = (before.environment.versions, after.environment.versions)
    return apply_comparisons(
        new, comparisons, describe_differences(old.measurement, measurement, versions, comparisons)
    )
