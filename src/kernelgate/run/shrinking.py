"""Shrinks a failure at sizes that were drawn from ranges to the smallest sizes that fail the same check."""

from collections.abc import Callable

from msgspec.structs import replace

from ..manifest.ranges import edge_sizes
from ..manifest.values import case_id
from ..records.case import Case
from ..records.result import Result


def shrink(case: Case, failure: Result, check: Callable[[Case], Result]) -> tuple[Case, Result]:
    """Reduce a failing test case to the smallest sizes at which it still fails, and return that case and its result.

    `failure` is the original result, and `check` runs a case and returns its result. A smaller case counts only if it
    fails one of the same checks. Only sizes for which the manifest gives a range are lowered, within that range.
    """

    def try_size(name: str, size: int) -> bool:
        """Check the case with one size lowered. If it fails the same check, keep it as the smallest and return True."""
        nonlocal case, failure
        params = case.params | {name: size}
        smaller = replace(case, params=params, id=case_id(case.operator.name, params))
        result = check(smaller)
        if not find_failed_checks(result) & find_failed_checks(failure):
            return False
        case, failure = smaller, result
        return True

    least_sizes = {name: span.least for name, span in case.ranges.items()}
    for name, least in least_sizes.items():
        # Failures need not be monotonic in the size, so the edges are tried from below before halving the last gap.
        passing_size = least - 1
        for size in dict.fromkeys([least, *edge_sizes(least, case.params[name])]):
            if size >= case.params[name] or try_size(name, size):
                break
            passing_size = size
        while case.params[name] - passing_size > 1:
            middle = (passing_size + case.params[name]) // 2
            if not try_size(name, middle):
                passing_size = middle
    return case, failure


def find_failed_checks(result: Result) -> set[str]:
    """Return the names of the checks that failed in a result, other than those that the manifest expects to fail."""
    return {finding.check for finding in result.findings if finding.verdict == "failed" and not finding.excuse}
