"""Follows one case's results in order, to know which faults and regressions it still has, and since when."""

import math
from collections import defaultdict
from collections.abc import Sequence

from ..records.case import OWN_TESTS
from ..records.history import CaseHistory, FaultType, StandingFault, StandingRegression
from ..shortening import shorten
from .brief_results import BriefFinding, BriefResult

_LONGEST_MESSAGE = 600
# Every judged result speaks for these, with or without a finding. "" stands for a failure that no check found.
_ALWAYS_CHECKED = frozenset({"", "accuracy", OWN_TESTS})


def shorten_message(message: str) -> str:
    """Return a message as it is, or if it is very long, its first words and an ellipsis."""
    return shorten(message, _LONGEST_MESSAGE)


class StandingTracker:
    """Keeps the `faults`, `regressions` and `regressed_runs` of one case up to date."""

    def __init__(self, case: CaseHistory) -> None:
        self._case = case
        self._last_judged: int | None = None
        # The latest run in which every check passed, and by check, any later run that made the check.
        self._last_full_pass: int | None = None
        self._last_run_by_check: dict[str, int] = {}
        # When each fault began. It is kept until its check passes, as a race may show as another kind each night.
        self._onsets: dict[FaultType, tuple[int, int]] = {}

    def overlooks_fault(self, result: BriefResult) -> bool:
        """Return whether a passing result proves nothing, because it left out a check that the case is known to fail.

        That happens with --quick, for example.
        """
        if result.verdict != "passed" or not self._case.faults:
            return False
        # Few runs use the sanitizer, so a later pass need not show it.
        needed = {fault.check for fault in self._case.faults} - _ALWAYS_CHECKED - {"sanitizer"}
        return not needed <= {finding.check for finding in result.findings}

    def add_result(self, run_index: int, result: BriefResult, has_all_checks: bool) -> None:
        """Update which failures and regressions a case still has, and since which run, from its next judged result.

        `has_all_checks` is false for a run that --check limited to some checks.
        """
        if result.verdict == "failed" or not has_all_checks:
            self._update_faults(run_index, result)
        else:
            self._last_full_pass = run_index
            self._last_run_by_check.clear()
            self._onsets.clear()
            self._case.faults.clear()
        if result.verdict != "failed":
            self._update_regressions(run_index, result)
        self._last_judged = run_index

    def _update_faults(self, run_index: int, result: BriefResult) -> None:
        """Update the case's unresolved failures from a new result, noting between which runs each one began.

        Failures of checks that did not run in a failed result are kept.
        """
        made = {finding.check for finding in result.findings if finding.verdict != "skipped" or finding.excuse}
        made |= _ALWAYS_CHECKED
        if result.verdict != "failed":
            made |= {fault.check for fault in self._case.faults}
        found = _group_failed_findings(result)
        passed = made - {fault.check for fault in found}
        self._onsets = {fault: onset for fault, onset in self._onsets.items() if fault.check not in passed}

        faults = {fault: standing for fault, standing in self._case.faults.items() if fault.check not in made}
        for fault, findings in found.items():
            last_without = self._last_run_by_check.get(fault.check, self._last_full_pass)
            onset = self._onsets.setdefault(fault, (run_index if last_without is None else last_without, run_index))
            faults[fault] = _summarise_findings(findings, onset)
        self._case.faults = faults
        self._last_run_by_check |= dict.fromkeys(made, run_index)

    def _update_regressions(self, run_index: int, result: BriefResult) -> None:
        """Set the case's unresolved performance regressions to the metrics that regressed in a new result.

        A metric that had regressed already keeps the runs between which that began.
        """
        earlier, self._case.regressions = self._case.regressions, {}
        if result.verdict != "regressed":
            return
        for comparison in result.comparisons:
            if comparison.verdict != "regressed":
                continue
            baseline = comparison.before.typical
            if comparison.metric in earlier:
                between, first_ratio = earlier[comparison.metric].between, earlier[comparison.metric].first_ratio
            else:
                between = (run_index if self._last_judged is None else self._last_judged, run_index)
                first_ratio = comparison.after.typical / baseline if baseline else math.inf
            regression = StandingRegression(between, first_ratio, baseline, comparison.threshold)
            self._case.regressions[comparison.metric] = regression
            self._case.regressed_runs.setdefault(comparison.metric, []).append(run_index)


def _group_failed_findings(result: BriefResult) -> dict[FaultType, list[BriefFinding]]:
    """Group a result's failed checks by check, kind of fault and exception, leaving out those expected to fail.

    A failed result without any gets one stand-in with its own message. Any other verdict gives an empty dict.
    """
    if result.verdict != "failed":
        return {}
    found: defaultdict[FaultType, list[BriefFinding]] = defaultdict(list)
    for finding in result.findings:
        if finding.verdict == "failed" and not finding.excuse:
            check = OWN_TESTS if result.op == OWN_TESTS else finding.check
            found[FaultType(check, finding.kind, finding.exception)].append(finding)
    return found or {FaultType("", reason=result.reason): [BriefFinding("", "failed", result.message)]}


def _summarise_findings(findings: Sequence[BriefFinding], between: tuple[int, int]) -> StandingFault:
    """Merge a case's failed checks of one type into one record, with the worst one's message and error, and a count.

    `between` holds the indices of the two runs between which the failure began.
    """
    worst = max(findings, key=_relative_error)
    message = shorten_message(worst.message)
    if len(findings) > 1:
        message += f"\nand {len(findings) - 1} more of this kind in the case"
    return StandingFault(between, message, _relative_error(worst))


def _relative_error(finding: BriefFinding) -> float:
    """Return a finding's error as a multiple of its limit, or 0 if it has no such figures."""
    return finding.error / finding.limit if finding.error and finding.limit else 0.0
