"""A regression, in the light of the `[[accept]]` entries that the change adds."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..compare.confirmation import overall
from ..records.case import Acceptance, Case, matches
from ..records.metrics import metric
from ..records.result import Comparison, Reason, Result


def with_acceptances(case: Case, result: Result, entries: Sequence[Acceptance]) -> Result:
    own = [entry for entry in entries if entry.op == result.op and matches(entry.where, case.params)]
    worse = [each for each in result.comparisons if each.verdict in ("regressed", "undecided")]
    if not own or not worse or result.verdict not in ("regressed", "undecided"):
        return result
    covering = [next((entry for entry in own if _covers(entry, each)), None) for each in worse]
    if uncovered := [each for each, entry in zip(worse, covering, strict=True) if entry is None]:
        message = f"{result.message}\nthat is beyond what its [[accept]] entry allows"
        return replace(result, verdict=overall(uncovered), message=message)
    reasons = "; ".join(dict.fromkeys(entry.reason for entry in covering if entry))
    return replace(result, verdict="new", reason=Reason.ACCEPTED, message=f"accepted ({reasons}): {result.message}")


def _covers(entry: Acceptance, comparison: Comparison) -> bool:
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
    in_doubt = comparison.verdict == "undecided"
    if in_doubt and not comparison.interval:  # nobody knows how much worse it is
        return False
    if not comparison.before.typical:  # it has no ratio, so any entry for the metric covers it
        return True
    return (comparison.interval[1] if in_doubt and comparison.interval else comparison.ratio) <= 1 + limit
