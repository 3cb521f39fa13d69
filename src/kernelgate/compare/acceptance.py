"""A regression, in the light of the `[[accept]]` entries that the change adds."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..records.case import THRESHOLD_NAMES, Acceptance, Case, matches
from ..records.measurement import WORK_COUNTS
from ..records.result import Comparison, Result
from .confirmation import overall

_COUNT_NAMES = {"syncs": "host_syncs", "spills": "spills", "slow_dots": "slow_dots"}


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
    return replace(result, verdict="new", message=f"accepted ({reasons}): {result.message}")


def _covers(entry: Acceptance, comparison: Comparison) -> bool:
    if count := _COUNT_NAMES.get(comparison.metric):
        return comparison.after.typical - comparison.before.typical <= entry.up_to.get(count, 0)
    if comparison.metric in WORK_COUNTS:  # a count that was zero has no ratio, and any entry for work covers it
        return "work" in entry.up_to and (not comparison.before.typical or comparison.ratio <= 1 + entry.up_to["work"])
    limits = {THRESHOLD_NAMES[name]: limit for name, limit in entry.up_to.items() if name in THRESHOLD_NAMES}
    if "device_us" in limits:  # a slower kernel makes a slower call
        limits.setdefault("wall_us", limits["device_us"])
    in_doubt = comparison.verdict == "undecided"
    ratio = comparison.interval[1] if in_doubt and comparison.interval else comparison.ratio
    return comparison.metric in limits and ratio <= 1 + limits[comparison.metric]
