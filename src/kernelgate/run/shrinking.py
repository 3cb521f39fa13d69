"""From a failure at sizes that were drawn from ranges, to the smallest sizes that fail in the same check."""

from collections.abc import Callable

from msgspec.structs import replace

from ..manifest.ranges import edge_sizes
from ..manifest.values import case_id
from ..records.case import Case
from ..records.result import Result


def shrink(case: Case, failure: Result, check: Callable[[Case], Result]) -> tuple[Case, Result]:
    def still_fails(name: str, size: int) -> bool:
        nonlocal case, failure
        params = case.params | {name: size}
        smaller = replace(case, params=params, id=case_id(case.operator.name, params))
        result = check(smaller)
        if not failed_checks(result) & failed_checks(failure):
            return False
        case, failure = smaller, result
        return True

    for name, least in [(name, span.least) for name, span in case.ranges.items()]:
        # Failures need not be monotonic in the size, so the edges are tried from below before halving the last gap.
        passes = least - 1
        for size in dict.fromkeys([least, *edge_sizes(least, case.params[name])]):
            if size >= case.params[name] or still_fails(name, size):
                break
            passes = size
        while case.params[name] - passes > 1:
            middle = (passes + case.params[name]) // 2
            if not still_fails(name, middle):
                passes = middle
    return case, failure


def failed_checks(result: Result) -> set[str]:
    """Name the checks that fail, but for those that the manifest expects to."""
    return {each.check for each in result.findings if each.verdict == "failed" and not each.excuse}
