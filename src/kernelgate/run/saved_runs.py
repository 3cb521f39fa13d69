"""One saved run against another. Nothing can be measured again, so the earlier one serves as a stored baseline."""

from msgspec.structs import replace

from ..compare.stored import against_baseline
from ..errors import UsageError
from ..judging.run import judge_run
from ..judging.speed import judged
from ..records.baseline import Entry, Source
from ..records.plan import Plan
from ..records.result import Reason, Result
from ..records.run import Run
from ..report.causes import causes

_OF_MEASURING = (Reason.UNMEASURED, Reason.UNMONITORED, Reason.NO_RESULT)


def compare_runs(before: Run, after: Run) -> Run:
    if before.other_environments or after.other_environments:
        raise UsageError("a run on several GPU models cannot be compared whole; the store has a file for each model")
    places = [f"{run.environment.hardware} by {run.environment.method}" for run in (before, after)]
    if places[0] != places[1]:
        raise UsageError(f"the runs cannot be compared: one was measured on {places[0]}, the other on {places[1]}")
    earlier = {result.id: result for result in before.results}
    if not earlier.keys() & {result.id for result in after.results}:
        raise UsageError("the runs have no case in common")
    results = [_compared(earlier.pop(result.id, None), result, before, after) for result in after.results]
    results += [
        Result(it.id, "perf", it.op, it.params, it.hardware, "missing", "only the earlier run has it", it.mode)
        for it in earlier.values()
        if it.measurement
    ]
    plan = Plan("compare", cases={after.environment.hardware: {result.id for result in results}})
    # What the later run left out of its own comparison, or of a gate's, has no bearing on this one.
    judgement = judge_run(plan, results, [gap for gap in after.gaps if gap.cause in _OF_MEASURING])
    notes = ["Saved runs are compared as they are; `perf` and `gate` would confirm a shift in fresh processes."]
    changes = {"verdict": judgement.verdict, "reasons": judgement.reasons, "gaps": judgement.gaps, "notes": notes}
    return replace(after, command="compare", base=before.commit, review=[], results=results, **changes)


def _compared(old: Result | None, new: Result, before: Run, after: Run) -> Result:
    if not (measured := new.measurement):
        return new
    new = replace(new, comparisons=[], drift=[], causes=[], repeat="", message="", reason=None)
    if not old or not old.measurement:
        return replace(new, verdict="new", message="the earlier run has no measurement of it")
    was, now = before.environment, after.environment
    entry = Entry(old.op, Source(before.commit, before.started, was.card, was.versions), old.measurement)
    comparisons = against_baseline(entry, measured, now, {})
    return judged(new, comparisons, causes(old.measurement, measured, (was.versions, now.versions), comparisons))
