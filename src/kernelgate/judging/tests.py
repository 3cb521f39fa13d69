"""Judges a file of the project's own tests, by itself and beside the base's."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ..records.adoption import FileRun, TestOutcome
from ..records.case import Case
from ..records.result import Finding, Reason, Result
from ..report.formatting import format_count
from .case import Rules, how_to_accept, judge_case, with_new_verdict
from .faults import find_new_faults, get_faults
from .plan import Duty, PlannedCase
from .values import fail_as_fallback, is_let_through

_MAX_FAILURES_SHOWN = 3


def combine_test_findings(case: Case, hardware: str, findings: Sequence[Finding]) -> Result:
    """Combine the findings of a file's tests into one result, which has the verdict of the worst test."""
    for verdict in ("failed", "error"):
        problems = [finding for finding in findings if finding.verdict == verdict]
        if problems:
            # Such as running out of time or memory, if that is all that went wrong.
            reasons = {finding.reason for finding in problems}
            reason = None if None in reasons else min(filter(None, reasons))
            return Result.of(case, hardware, verdict, _join_messages(problems), reason=reason, findings=list(findings))
    if any(finding.verdict == "passed" for finding in findings):
        return Result.of(case, hardware, "passed", findings=list(findings))
    if not findings and not case.is_adopted_file:
        return Result.of(case, hardware, "error", "pytest collects no test from it")
    if not findings:
        return Result.of(case, hardware, "skipped", "pytest collects no test from it", reason=Reason.NOT_APPLICABLE)
    reason = findings[0].reason
    if reason == Reason.NEEDS_GPU and case.is_adopted_file:  # a folder is adopted for every device
        reason = Reason.BEYOND_INTERPRETER
    return Result.of(case, hardware, "skipped", findings[0].message, reason=reason, findings=list(findings))


def list_tests_to_run_at_base(head: FileRun) -> list[str] | None:
    """List the ids of a pytest file's tests that must also run at the base, given the file's run at the head.

    These are the tests that did not pass, other than expected failures, and those that passed without launching a
    kernel. None means the whole file.
    """
    if head.result.verdict in ("failed", "error") and not get_faults(head.result):
        return None
    if not {finding.check for finding in head.result.findings}.issubset(head.collected):  # it concerns the whole file
        return None
    not_passed = [test for test in head.outcomes if not test.has_passed and not test.has_failed_as_marked]
    return [test.id for test in not_passed + _find_tests_without_launches(head)]


def judge_file(case: Case, base: FileRun | None, head: FileRun, rules: Rules) -> Result:
    """Return the final result of a test file that the change does not edit, from its runs at the base and the head.

    For one of the project's own pytest files, `base` need only hold the tests that did not pass at the head or launched
    no kernel there.
    """
    head_result, base_result = head.result, base.result if base else None
    if base and case.is_adopted_file and len(head.collected) < len(base.collected) and head_result.verdict != "error":
        base_result, head_result = _count_uncollected_as_skipped(base, head)
    result = judge_case(PlannedCase(case, Duty.CHECK, case if base else None), base_result, head_result, rules)
    assert result
    result = _show_only_new_failures(result, base_result)
    if base and is_let_through(result):
        lost = _find_lost_launches(case, base, head)
        if lost:
            return fail_as_fallback(result, lost, rules)
    return result


def judge_edited_file(case: Case, base_failures: Sequence[TestOutcome], head: FileRun, rules: Rules) -> Result:
    """Return the final result of a pytest file whose tests the change edits, given its run at the head.

    A test may go on failing as one of `base_failures`, the failed tests of the base, did, although it has been renamed
    or moved.
    """
    if not get_faults(head.result):
        return judge_file(case, None, head, rules)
    unmatched = list(base_failures)
    inherited = []
    for test in head.outcomes:
        match = _find_same_failure(test, unmatched) if test.has_failed else None
        if match:
            unmatched.remove(match)
            inherited.append(replace(match.finding, check=test.id))
    base_result = replace(head.result, verdict="failed" if inherited else "passed", reason=None, findings=inherited)
    result = judge_case(PlannedCase(case, Duty.CHECK, case), base_result, head.result, rules)
    assert result
    return _show_only_new_failures(result, base_result)


def judge_base_tests(
    case: Case, on_base: FileRun, on_head: FileRun, rules: Rules, ops: Collection[str]
) -> Result | None:
    """Return the verdict on the base's version of an edited test file, as it ran with the head's code.

    The tests that no longer fit the code's names or signatures are left out, and None means that all are. `ops` are
    the operators that the failing tests call.
    """
    unfit = {test.id for test in on_head.outcomes if test.does_not_fit}
    if unfit:
        findings = [finding for finding in on_head.result.findings if finding.check not in unfit]
        if not findings:
            return None
        result = replace(combine_test_findings(case, rules.hardware, findings), reached=on_head.result.reached)
        on_head = replace(on_head, result=result)
        findings = [finding for finding in on_base.result.findings if finding.check not in unfit]
        on_base = replace(on_base, result=replace(on_base.result, findings=findings))
    result = judge_file(case, on_base, on_head, rules)
    if result.verdict != "failed" or result.reason == Reason.FELL_BACK:
        return result

    accepted_because = rules.acceptance_reason(result.op, "checks")
    reasons = [rules.acceptance_reason(op, "checks") for op in ops]
    if not accepted_because and reasons and all(reasons):
        accepted_because = reasons[0]
    if accepted_because:
        return with_new_verdict(result, "skipped", Reason.ACCEPTED, f"accepted ({accepted_because})")
    op = min(ops) if len(ops) == 1 else result.op
    explanation = "this change edits tests, and its code fails them as they were at the base"
    advice = how_to_accept(op, "checks")
    message = f"{explanation}\n{result.message}\n{advice}"
    return replace(result, message=message, explanations=[explanation, *result.explanations, advice])


def excuse_faults_of_base_calls(result: Result, base_results: Sequence[Result], rules: Rules) -> Result:
    """Turn a failed result into a skip if the base's calls of the same operator show the same kinds of fault.

    This is for a call that the base cannot make itself, as after a change of signature. A failed accuracy check is
    never excused, and nothing is in a strict run. Otherwise the result is returned as it is.
    """
    kinds = {(fault.check, fault.kind) for fault in get_faults(result)}
    base_faults = [fault for other in base_results for fault in get_faults(other)]
    base_kinds = {(fault.check, fault.kind) for fault in base_faults if fault.check != "accuracy"}
    if not kinds or not kinds <= base_kinds or rules.strict_because:
        return result
    return with_new_verdict(
        result, "skipped", Reason.FAILS_AT_BASE, "the base's calls of the operator fail in the same way"
    )


def _join_messages(problems: Sequence[Finding]) -> str:
    """Return the messages of the first few failed tests, and a count of the rest."""
    lines = [finding.message for finding in problems[:_MAX_FAILURES_SHOWN]]
    if len(problems) > len(lines):
        lines.append(f"… and {len(problems) - len(lines)} more of its tests")
    return "\n".join(lines)


def _count_uncollected_as_skipped(base: FileRun, head: FileRun) -> tuple[Result, Result]:
    """Return both sides' results for a test file, amended so that tests which vanished at the head show as lost.

    Each test that only the base collects is added as passed there, and as skipped at the head. An unedited file may
    collect fewer tests, since its parameters can come from the code that changed.
    """
    gone = sorted(set(base.collected) - set(head.collected))
    skips = [Finding(test, "skipped", f"{test}: it is gone", reason=Reason.SKIPPED_BY_PROJECT) for test in gone]
    base_result = replace(base.result, findings=base.result.findings + [Finding(test, "passed") for test in gone])
    if base_result.reason == Reason.NOT_APPLICABLE:  # none of its tests was asked for
        base_result = replace(base_result, verdict="passed", reason=None)
    return base_result, replace(head.result, findings=head.result.findings + skips)


def _find_same_failure(test: TestOutcome, base_failures: Sequence[TestOutcome]) -> TestOutcome | None:
    """Return the base's test that failed in the same way and has the same parameters or function, if there is one."""
    alike = [
        old
        for old in base_failures
        if old.finding.severity == test.finding.severity
        and (old.parameters == test.parameters or old.function == test.function)
    ]
    return min(alike, key=lambda old: (old.parameters != test.parameters, old.function != test.function), default=None)


def _show_only_new_failures(result: Result, base: Result | None) -> Result:
    """Rewrite the message of a file that fails at the base too, so that old failures do not crowd out the new ones."""
    if result.reason != Reason.WORSE_THAN_BASE or not base:
        return result
    new = find_new_faults(result, base)
    old_count = len(get_faults(result)) - len(new)
    if not new or not old_count:
        return result
    others = f"as at the base, it fails {format_count(old_count, 'other test')}"
    return replace(result, message=f"{_join_messages(new)}\n{others}", explanations=[others])


def _find_tests_without_launches(ran: FileRun) -> list[TestOutcome]:
    """Return the passing tests of each test function in which no kernel of the project's is ever launched."""
    launching = {test.function for test in ran.outcomes if test.launched}
    return [test for test in ran.outcomes if test.has_passed and test.function not in launching]


def _find_lost_launches(case: Case, base: FileRun, head: FileRun) -> set[str]:
    """Return the names of the kernels that the base launched in tests which now pass without launching any."""
    if not case.is_adopted_file:
        return set() if head.result.launched else set(base.result.launched)
    idle_ids = {test.id for test in _find_tests_without_launches(head)}
    return {name for test in base.outcomes if test.id in idle_ids for name in test.launched}
