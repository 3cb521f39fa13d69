"""Compares the faults of two results, to tell an old failure from a new or a worse one."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from ..records.faults import ErrorFigure, FaultKind
from ..records.result import Finding, Result

# Rounding alone moves the size of an error a little.
_NO_WORSE_WITHIN = 1.05


def get_faults(result: Result) -> list[Finding]:
    """Return the findings of a result that failed or ended in an error."""
    return [finding for finding in result.findings if finding.verdict in ("failed", "error")]


def is_no_worse(head: Result, base: Result) -> bool:
    """Return whether the base has every fault that the head has, and at least to the same degree."""
    old, new = get_faults(base), get_faults(head)
    if head.verdict == "failed" and all(fault.excuse for fault in new):  # only an `xfail` entry is out of date
        return base.verdict == "failed" and all(fault.excuse for fault in old)
    # An `xfail` entry for a check that the base passes is judged as a weakening.
    checks_failed_at_base = {fault.check for fault in old}
    new = [fault for fault in new if not fault.excuse or fault.check in checks_failed_at_base]

    race = next(filter(_is_race, old), None)
    if race:
        if _has_errors_beyond_race(new, race):
            return False
        new = [fault for fault in new if not _has_measured_error(fault)]
    if Counter(map(_get_identity, new)) - Counter(map(_get_identity, old)):
        return False
    return all(_is_among(fault, old) for fault in new)


def find_new_faults(head: Result, base: Result) -> list[Finding]:
    """Return the head's faults that the base does not have, or has less badly."""
    old = get_faults(base)
    return [fault for fault in get_faults(head) if not _is_among(fault, old)]


def mark_fault_ages(head: Result, base: Result) -> Result:
    """Return the head's result with each fault marked as new, worse or old, beside the base's faults."""
    base_faults = get_faults(base)

    def mark(fault: Finding) -> Finding:
        """Return a failed finding marked as "new", "worse" or "old", with the base's figures if it is worse."""
        alike = [old for old in base_faults if _get_identity(old) == _get_identity(fault)]
        if not alike:
            return replace(fault, age="new")
        # One check may have several faults, such as one for each argument, whose figures have other names.
        nearest = [old for old in alike if old.severity.keys() >= fault.severity.keys()] or alike
        grown = min((_find_grown_figures(fault, old) for old in nearest), key=len)
        return replace(fault, age="worse" if grown else "old", base_severity=grown)

    findings = [mark(finding) if finding.verdict in ("failed", "error") else finding for finding in head.findings]
    return replace(head, findings=findings)


def _is_among(fault: Finding, base_faults: Sequence[Finding]) -> bool:
    """Return whether one of the base's faults is the same fault, and at least as severe."""
    return any(_get_identity(old) == _get_identity(fault) and _is_no_more_severe(fault, old) for old in base_faults)


def _is_race(fault: Finding) -> bool:
    """Return whether a fault is that repeated calls gave different values."""
    if fault.kind is FaultKind.RACE_WITHIN_PROGRAM:  # it is found in calls whose values are right
        return False
    return fault.check == "repeatability" and not fault.kind.is_abrupt


def _has_errors_beyond_race(faults: Sequence[Finding], base_race: Finding) -> bool:
    """Return whether the head's errors are too large to be explained by a race condition that the base has too.

    A race is never the same twice, so the head's best call in `faults` must be over 5% more wrong than the worst call
    in `base_race`, the base's finding that repeated calls differ.
    """
    head_race = next(filter(_is_race, faults), None)
    if head_race:
        smallest = {name: low for name, (low, _) in head_race.spread.items()}
    else:  # then one call speaks for all
        smallest = {}
        for fault in filter(_has_measured_error, faults):
            smallest |= fault.severity
    largest = {name: high for name, (_, high) in base_race.spread.items()}
    return any(figure > largest.get(name, 0) * _NO_WORSE_WITHIN for name, figure in smallest.items())


def _has_measured_error(fault: Finding) -> bool:
    """Return whether a failed finding is about wrong or unrepeatable values, and so has a measured size of error.

    Such findings are compared by that size, since their `kind` only says how the values look.
    """
    return _is_race(fault) or (fault.tensor is not None and bool(fault.severity))


def _get_identity(fault: Finding) -> tuple[str, str | None, str]:
    """Return the key by which two faults count as the same one, however severe each is."""
    return fault.check, fault.tensor, "" if _has_measured_error(fault) else fault.kind


def _is_no_more_severe(fault: Finding, base_fault: Finding) -> bool:
    """Return whether each figure of a fault, such as its largest error, is within 5% of the base's or below it."""
    return not _find_grown_figures(fault, base_fault)


def _find_grown_figures(fault: Finding, base_fault: Finding) -> dict[str, float]:
    """Return the base's value of each figure of a fault that is now more than 5% above that value."""
    now, before = dict(fault.severity), base_fault.severity
    if fault.check != "accuracy":
        # In unusual use, a NaN that has become a wrong number is no worse, although only numbers have an error's size.
        for tensor in fault.measured_tensors:
            not_finite = ErrorFigure.NOT_FINITE.key_for(tensor)
            if not_finite in now and now[not_finite] < before.get(not_finite, 0):
                del now[ErrorFigure.LARGEST.key_for(tensor)], now[ErrorFigure.RMS.key_for(tensor)]
    return {
        name: before.get(name, 0)
        for name, figure in now.items()
        if not figure <= before.get(name, 0) * _NO_WORSE_WITHIN
    }
