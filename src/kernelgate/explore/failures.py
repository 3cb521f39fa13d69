"""Tells a new failure of a search from another case of a known one, and shrinks the new ones.

There is no limit on how many are reported, so no cause can take another's place. When in doubt, a failure is new.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..execution.worker_slot import WorkerSlot
from ..records.case import Case, Params, Range
from ..records.coverage import Site
from ..records.faults import FaultKind
from ..records.result import Finding, Result
from ..run.shrinking import shrink
from .attempts import Attempt, CaseRunner, with_params
from .candidates import propose_simplifications

_MAX_SIMPLIFICATIONS = 40
# The kinds of coverage site that mean other code has run. Which lanes a mask lets through changes with most sizes.
_SITES_OF_OTHER_CODE = ("line", "second turn")
_ZERO = "zero"


class _Symptom(NamedTuple):
    """One way in which a case fails, whatever its sizes are."""

    check: str
    tensor: str | None
    # Of an exception or a crash: its type and words, without any numbers.
    signature: tuple[str, ...]


class _Change(NamedTuple):
    """How one argument differs from that of the case with which the search started."""

    argument: str
    # For a size, whether it is larger, smaller or zero. For anything else, its value.
    how: str


@dataclass(frozen=True)
class _Cause:
    """A symptom that has been reported, with the changes that brought it about."""

    symptom: _Symptom
    changes: frozenset[_Change]
    exception_text: str

    def explains(self, other: "_Cause") -> bool:
        """Return whether another failure has this symptom, and either these changes or the very same exception."""
        if other.symptom != self.symptom:
            return False
        if self.changes <= other.changes:
            return True
        is_same_exception = bool(self.exception_text) and other.exception_text == self.exception_text
        # A team may not care for empty tensors, so their failure must not stand for that of a real size.
        return is_same_exception and (other.has_zero or not self.has_zero)

    @property
    def has_zero(self) -> bool:
        """Whether one of the changes makes a number zero."""
        return any(change.how == _ZERO for change in self.changes)


class KnownFailures:
    """The failures that one operator's search has reported.

    `start` holds the arguments of the case with which the search started, and `defaults` those of the input maker.
    """

    def __init__(self, runner: CaseRunner, start: Params, defaults: Params) -> None:
        self._runner = runner
        self._start = start
        self._defaults = defaults
        self._causes: list[_Cause] = []
        self._failing_sites: set[Site] = set()

    def add(self, attempt: Attempt) -> None:
        """Remember the faults of a case, so that further cases of them are not taken for new."""
        self._causes += self._list_causes(attempt)
        self._failing_sites |= attempt.reached

    def is_new(self, attempt: Attempt, passing_sites: set[Site]) -> bool:
        """Return whether a case has a fault that no known one explains. `passing_sites` is what sound cases reach."""
        return bool(self._find_new_symptoms(attempt, passing_sites))

    def shrink(self, slot: WorkerSlot, failure: Attempt, passing_sites: set[Site]) -> Attempt:
        """Return the simplest case that has a new fault of `failure`: undo needless changes, then lower the sizes.

        That case still runs the code which only `failure` has reached, so shrinking does not stray to another fault.
        """
        symptoms = self._find_new_symptoms(failure, passing_sites)
        suspect_sites = self._find_suspect_sites(failure, passing_sites)
        checks = sorted({symptom.check for symptom in symptoms})
        may_need_compiler = any(symptom.signature for symptom in symptoms)
        smallest = failure

        def check_smaller(case: Case) -> Result:
            """Try a simpler case and keep it if it has the same fault. If not, return a result without findings."""
            nonlocal smallest
            attempt = self._runner.try_case(slot, with_params(case, case.params), checks, compiles=may_need_compiler)
            if symptoms & self._find_new_symptoms(attempt, passing_sites) and suspect_sites <= attempt.reached:
                smallest = attempt
                return attempt.result
            return replace(attempt.result, findings=[])

        simplifications = propose_simplifications(failure.case.params, self._start)
        for _ in range(_MAX_SIMPLIFICATIONS):
            params = next(simplifications, None)
            if params is None:
                break
            if params != self._start and check_smaller(with_params(failure.case, params)).findings:
                simplifications = propose_simplifications(params, self._start)
        shrink(replace(smallest.case, ranges=self._find_ranges(smallest.case)), smallest.result, check_smaller)
        return smallest

    def _find_ranges(self, case: Case) -> dict[str, Range]:
        """Return the range to shrink each changed size in. One that has grown stays above the start's, which passed."""
        start = self._defaults | self._start
        ranges = {}
        for name, value in case.params.items():
            before = start.get(name)
            if type(value) is not int or type(before) is not int or value == before:
                continue
            least = max(before + 1, 1) if value > before else 1
            if value > least:
                ranges[name] = Range(least, value, 2)
        return ranges

    def _find_new_symptoms(self, attempt: Attempt, passing_sites: set[Site]) -> set[_Symptom]:
        """Return those symptoms of a case that no known failure explains."""
        if not attempt.has_failed:
            return set()
        known = self._causes
        if self._find_suspect_sites(attempt, passing_sites):
            # It fails in code that no other case has run. Only a fault of the start itself would show there anyway.
            known = [cause for cause in known if not cause.changes]
        causes = self._list_causes(attempt)
        return {cause.symptom for cause in causes if not any(other.explains(cause) for other in known)}

    def _find_suspect_sites(self, attempt: Attempt, passing_sites: set[Site]) -> set[Site]:
        """Return the lines and loop turns that a case reaches, and that no sound case or known failure does."""
        new_sites = attempt.reached - passing_sites - self._failing_sites
        return {(file, line, kind) for file, line, kind in new_sites if kind in _SITES_OF_OTHER_CODE}

    def _list_causes(self, attempt: Attempt) -> list[_Cause]:
        """Return each unexpected fault of a case, with how the case differs from the start."""
        start = self._defaults | self._start
        changes: set[_Change] = set()
        for name, value in (self._defaults | attempt.case.params).items():
            changes.update(_describe_change(name, value, start.get(name)))
        faults = [finding for finding in attempt.result.findings if finding.verdict == "failed" and not finding.excuse]
        return [_Cause(_find_symptom(fault), frozenset(changes), fault.exception_text) for fault in faults]


def _find_symptom(fault: Finding) -> _Symptom:
    """Return what a failed finding has in common with those of the same fault at other sizes."""
    if fault.kind in (FaultKind.EXCEPTION, FaultKind.CRASH):
        return _Symptom(fault.check, None, tuple(fault.severity))
    return _Symptom(fault.check, fault.tensor, ())


def _describe_change(name: str, value: Any, before: Any) -> Iterator[_Change]:
    """Yield how an argument differs from what it was before. A list of the same length is compared place by place."""
    if value == before:
        return
    if type(value) is int and type(before) is int:
        if value == 0:
            yield _Change(name, _ZERO)
        else:
            yield _Change(name, "larger" if value > before else "smaller")
    elif isinstance(value, list) and isinstance(before, list):
        if len(value) == len(before):
            for index, (element, element_before) in enumerate(zip(value, before, strict=True)):
                yield from _describe_change(f"{name}[{index}]", element, element_before)
        elif value.count(0) > before.count(0):
            yield _Change(name, _ZERO)
        else:
            yield _Change(name, "longer" if len(value) > len(before) else "shorter")
    else:
        yield _Change(name, repr(value))
