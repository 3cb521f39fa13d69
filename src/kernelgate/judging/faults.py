"""Sets one result's faults beside another's, to tell an old failure from a new or a worse one."""

from collections import Counter

from ..records.result import Finding, Result

# Rounding alone moves the size of an error a little.
_NO_WORSE_WITHIN = 1.05


def faults_of(result: Result) -> list[Finding]:
    return [finding for finding in result.findings if finding.verdict in ("failed", "error")]


def is_no_worse(head: Result, base: Result) -> bool:
    """Whether the base has every fault that the change has, and to the same degree."""
    old, new = faults_of(base), faults_of(head)
    if head.verdict == "failed" and all(fault.excuse for fault in new):  # only an `xfail` entry is out of date
        return base.verdict == "failed" and all(fault.excuse for fault in old)
    # An `xfail` entry for a check that the base passes is judged as a weakening.
    checks_failed = {fault.check for fault in old}
    new = [fault for fault in new if not fault.excuse or fault.check in checks_failed]

    race = next(filter(_is_a_race, old), None)
    if race:
        if _has_errors_beyond(race, new):
            return False
        new = [fault for fault in new if not _is_measured(fault)]
    if Counter(map(_identity, new)) - Counter(map(_identity, old)):
        return False
    return all(any(_is_within(fault, other) for other in old if _identity(other) == _identity(fault)) for fault in new)


def _is_a_race(fault: Finding) -> bool:
    return fault.check == "repeatability" and fault.kind not in ("exception", "crash or hang")


def _has_errors_beyond(race: Finding, faults: list[Finding]) -> bool:
    """Whether the change's best call is worse than the base's worst, since a race is never the same twice."""
    spreads = [fault.spread for fault in faults if _is_a_race(fault)]
    if spreads:
        least = {name: low for name, (low, _) in spreads[0].items()}
    else:  # the change has no race, so one call speaks for all
        least = {name: figure for fault in faults if _is_measured(fault) for name, figure in fault.severity.items()}
    most = {name: high for name, (_, high) in race.spread.items()}
    return any(figure > most.get(name, 0) * _NO_WORSE_WITHIN for name, figure in least.items())


def _is_measured(fault: Finding) -> bool:
    """Whether a fault is one of wrong values, whose size is known and whose `kind` only says how they look."""
    return _is_a_race(fault) or (fault.tensor is not None and bool(fault.severity))


def _identity(fault: Finding) -> tuple[str, str | None, str]:
    return fault.check, fault.tensor, "" if _is_measured(fault) else fault.kind


def _is_within(fault: Finding, other: Finding) -> bool:
    figures = dict(fault.severity)
    # In unusual use, a NaN that has become a wrong number is no worse, although only numbers have an error's size.
    for name, count in fault.severity.items() if fault.check != "accuracy" else ():
        tensor, _, what = name.rpartition(": ")
        if what == "elements not finite" and count < other.severity.get(name, 0):
            del figures[f"{tensor}: largest error"], figures[f"{tensor}: RMS error"]
    return all(figure <= other.severity.get(name, 0) * _NO_WORSE_WITHIN for name, figure in figures.items())
