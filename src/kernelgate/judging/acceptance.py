"""Applies the `[[accept]]` entries that a change adds to its performance regressions."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..compare.confirmation import overall_verdict
from ..records.case import Acceptance, Case, matches_pattern
from ..records.metrics import metric
from ..records.result import Comparison, Reason, Result


def apply_acceptances(case: Case, result: Result, entries: Sequence[Acceptance]) -> Result:
    """Let a regressed or undecided perf result pass if `[[accept]]` entries allow each metric that got worse."""
    matching = [entry for entry in entries if entry.op == result.op and matches_pattern(entry.where, case.params)]
    worse = [comparison for comparison in result.comparisons if comparison.verdict in ("regressed", "undecided")]
    if not matching or not worse or result.verdict not in ("regressed", "undecided"):
        return result
    reasons, not_allowed = [], []
    for comparison in worse:
        allowing = next((entry for entry in matching if _is_within_limit(entry, comparison)), None)
        if allowing:
            reasons.append(allowing.reason)
        else:
            not_allowed.append(comparison)
    if not_allowed:
        message = f"{result.message}\nthat is beyond what its [[accept]] entry allows"
        return replace(result, verdict=overall_verdict(not_allowed), message=message)
    message = f"accepted ({'; '.join(dict.fromkeys(reasons))}): {result.message}"
    return replace(result, verdict="new", reason=Reason.ACCEPTED, message=message)


def _is_within_limit(entry: Acceptance, comparison: Comparison) -> bool:
    """Return whether a metric got worse by no more than an `[[accept]]` entry's `up_to` allows."""
    row = metric(comparison.metric)
    limit = entry.up_to.get(row.key)
    if limit is None and row.name in ("wall_us", "host_us"):  # a slower kernel makes a slower call
        limit = entry.up_to.get(metric("device_us").key)
    if limit is None:
        return False
    if row.name == "host_us":  # it is a part of the wall time, which has its own comparison
        return True
    if row.is_accepted_by_count:
        return comparison.after.typical - comparison.before.typical <= limit
    is_undecided = comparison.verdict == "undecided"
    if is_undecided and not comparison.interval:  # nobody knows how much worse it is
        return False
    if not comparison.before.typical:  # it has no ratio, so any entry for the metric covers it
        return True
    if is_undecided and comparison.interval:
        return comparison.interval[1] <= 1 + limit
    return comparison.ratio <= 1 + limit
