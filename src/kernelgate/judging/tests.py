"""Judges a file of the project's own tests, by itself and beside the base's."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ..records.adoption import FileRun, TestOutcome
from ..records.case import Case
from ..records.result import Finding, Reason, Result
from ..report.wording import counted
from .case import Rules, explained, how_to_accept, judge_case
from .faults import faults_of
from .plan import Duty, Owed
from .values import is_let_through, with_fallback

_MOST_FAILURES_SHOWN = 3


def summed_up(case: Case, hardware: str, findings: Sequence[Finding]) -> Result:
    """Give a file the result of its worst test."""
    for verdict in ("failed", "error"):
        problems = [finding.message for finding in findings if finding.verdict == verdict]
        if problems:
            lines = problems[:_MOST_FAILURES_SHOWN]
            if len(problems) > len(lines):
                lines.append(f"… and {len(problems) - len(lines)} more of its tests")
            # Such as running out of time or memory, if that is all that went wrong.
            reasons = {finding.reason for finding in findings if finding.verdict == verdict}
            reason = None if None in reasons else min(filter(None, reasons))
            return Result.of(case, hardware, verdict, "\n".join(lines), reason=reason, findings=list(findings))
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


def to_ask_the_base(head: FileRun) -> list[str] | None:
    """List the tests of an adopted file whose verdict depends on what they do at the base. None: all of them."""
    named = set(head.collected)
    if head.result.verdict in ("failed", "error") and not faults_of(head.result):
        return None
    if any(finding.check not in named for finding in head.result.findings):  # it concerns the whole file
        return None
    not_passed = [outcome.id for outcome in head.outcomes if not (outcome.has_passed or outcome.has_failed_as_marked)]
    return not_passed + [outcome.id for outcomes in _without_launches(head).values() for outcome in outcomes]


def judge_file(case: Case, base: FileRun | None, head: FileRun, rules: Rules) -> Result:
    """Judge a file whose tests are the same on both sides. Of an adopted one, the base has run `to_ask_the_base`."""
    ours, theirs = head.result, base.result if base else None
    if base and case.is_adopted_file and len(head.collected) < len(base.collected) and ours.verdict != "error":
        # What is collected depends on the code that changed.
        gone = sorted(set(base.collected) - set(head.collected))
        skips = [Finding(test, "skipped", f"{test}: it is gone", reason=Reason.SKIPPED_BY_PROJECT) for test in gone]
        ours = replace(ours, findings=ours.findings + skips)
        theirs = replace(base.result, findings=base.result.findings + [Finding(test, "passed") for test in gone])
        if theirs.reason == Reason.NOT_APPLICABLE:  # none of its tests was asked for
            theirs = replace(theirs, verdict="passed", reason=None)
    result = judge_case(Owed(case, Duty.CHECK, case if base else None), theirs, ours, rules)
    assert result
    result = _with_only_new_failures(case, result, theirs)
    lost = _lost_launches(case, base, head) if base and is_let_through(result) else set()
    return with_fallback(result, lost, rules) if lost else result


def judge_edited_file(case: Case, old_failures: Sequence[TestOutcome], head: FileRun, rules: Rules) -> Result:
    """Judge an adopted file whose tests the change edits. A test may go on failing, although it is renamed or moved."""
    if not faults_of(head.result):
        return judge_file(case, None, head, rules)
    unclaimed, inherited = list(old_failures), []
    for outcome in (outcome for outcome in head.outcomes if outcome.has_failed):
        alike = [old for old in unclaimed if old.finding.severity == outcome.finding.severity]
        alike = [old for old in alike if old.parameters == outcome.parameters or old.function == outcome.function]
        if alike:
            old = min(alike, key=lambda old: (old.parameters != outcome.parameters, old.function != outcome.function))
            unclaimed.remove(old)
            inherited.append(replace(old.finding, check=outcome.id))
    base = replace(head.result, verdict="failed" if inherited else "passed", reason=None, findings=inherited)
    result = judge_case(Owed(case, Duty.CHECK, case), base, head.result, rules)
    assert result
    return _with_only_new_failures(case, result, base)


def judge_earlier_tests(
    case: Case, base: FileRun, changed: FileRun, rules: Rules, ops: Collection[str]
) -> Result | None:
    """Judge the base's version of a file, run with the change's code. `ops` are those that its failing tests call.

    The tests that no longer fit the code are left out, and None means that all are.
    """
    unfit = {outcome.id for outcome in changed.outcomes if outcome.does_not_fit}
    if unfit:
        findings = [finding for finding in changed.result.findings if finding.check not in unfit]
        if not findings:
            return None
        result = replace(summed_up(case, rules.hardware, findings), reached=changed.result.reached)
        changed = replace(changed, result=result)
        findings = [finding for finding in base.result.findings if finding.check not in unfit]
        base = replace(base, result=replace(base.result, findings=findings))
    result = judge_file(case, base, changed, rules)
    if result.verdict != "failed" or result.reason == Reason.FELL_BACK:
        return result
    reasons = [rules.accepts(op, "checks") for op in ops]
    accepted = rules.accepts(result.op, "checks") or (all(reasons) and next(iter(reasons), ""))
    if accepted:
        return explained(result, "skipped", Reason.ACCEPTED, f"accepted ({accepted})")
    op = min(ops) if len(ops) == 1 else result.op
    words = "this change edits tests, and its code fails them as they were at the base"
    return replace(result, message=f"{words}\n{result.message}\n{how_to_accept(op, 'checks')}")


def with_older_faults(result: Result, at_base: Sequence[Result], rules: Rules) -> Result:
    """Let a call pass that the base cannot make, if the base's own calls of the operator have the same kinds of fault.

    That never holds for the values of an ordinary call.
    """
    kinds = {(fault.check, fault.kind) for fault in faults_of(result)}
    older = {(fault.check, fault.kind) for other in at_base for fault in faults_of(other) if fault.check != "accuracy"}
    if not kinds or not kinds <= older or rules.strict_because:
        return result
    return explained(result, "skipped", Reason.FAILS_AT_BASE, "the base's calls of the operator fail in the same way")


def _with_only_new_failures(case: Case, result: Result, base: Result | None) -> Result:
    """Keep a file's old failures from crowding its new ones out of the message."""
    if result.reason != Reason.WORSE_THAN_BASE or not base:
        return result
    old = [(fault.check, fault.severity) for fault in faults_of(base)]
    new = [fault for fault in faults_of(result) if (fault.check, fault.severity) not in old]
    if not new or len(new) == len(faults_of(result)):
        return result
    others = counted(len(faults_of(result)) - len(new), "other test")
    return replace(
        result, message=f"{summed_up(case, result.hardware, new).message}\nas at the base, it fails {others}"
    )


def _without_launches(run: FileRun) -> dict[str, list[TestOutcome]]:
    """Give the passing tests of each test function in which no kernel of the project's is launched."""
    by_function = defaultdict(list)
    for outcome in run.outcomes:
        by_function[outcome.function].append(outcome)
    return {
        function: [outcome for outcome in outcomes if outcome.has_passed]
        for function, outcomes in by_function.items()
        if not any(outcome.launched for outcome in outcomes)
    }


def _lost_launches(case: Case, base: FileRun, head: FileRun) -> set[str]:
    """Name the kernels that the base launched in tests which now pass without any."""
    if not case.is_adopted_file:
        return set() if head.result.launched else set(base.result.launched)
    idle = {outcome.id for outcomes in _without_launches(head).values() for outcome in outcomes}
    return {name for outcome in base.outcomes if outcome.id in idle for name in outcome.launched}
