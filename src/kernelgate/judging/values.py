"""Amends a case's result with later evidence about its values, and about the code that computed them."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ..records.case import Case, Device
from ..records.faults import FaultKind
from ..records.result import BLOCKING, INCONCLUSIVE, Finding, Reason, Result, Verdict
from .case import Rules, fail_with_faults, how_to_accept, is_unusable, judge_failure, with_new_verdict
from .faults import get_faults, is_no_worse
from .plan import PlannedCase, was_run

_CHECKED_AGAINST_BASE = "its values were checked against the base's kernel, and not against a reference"
_DIFFERS_FROM_BASE = "its values differ from the base's kernel, which stands in for the reference"


def is_let_through(result: Result) -> bool:
    """Return whether a case was run, and its result does not keep the gate from passing."""
    return was_run(result) and result.verdict not in BLOCKING | INCONCLUSIVE


def has_passed_without_kernels(result: Result) -> bool:
    """Return whether a case ran and passed with non-empty outputs, but launched none of the project's kernels."""
    was_called = result.reason != Reason.OPERATOR_FAILED
    return was_called and is_let_through(result) and not result.launched and result.reason != Reason.EMPTY


def add_findings(result: Result, findings: Sequence[Finding]) -> Result:
    """Return a result with the findings of a check that the driver ran, and failed if one of them has failed."""
    findings = [finding for finding in findings if finding not in result.findings]
    if not result.findings and result.reason == Reason.NOT_APPLICABLE and findings:  # no other check was asked for
        result = replace(result, verdict="passed", reason=None)
    result = replace(result, findings=[*result.findings, *findings])
    messages = [finding.message for finding in findings if finding.verdict == "failed"]
    if not messages:
        return result
    reason = result.reason if result.verdict == "failed" else None
    return replace(result, verdict="failed", reason=reason, message="\n".join([*messages, result.message]).rstrip())


def apply_compile_errors(
    case: Case, result: Result, compiling: Result, rejections: list[Finding] | None, device: Device
) -> Result:
    """Fail a result if the compiler rejects a kernel that Triton's interpreter ran for the case.

    `compiling` is the result of the request to compile, and `rejections` its findings, or None if it broke off.
    """
    if rejections is None:
        if result.verdict in BLOCKING | INCONCLUSIVE:
            return result
        verdict: Verdict = "failed" if compiling.verdict == "failed" else "error"
        broken_off = replace(result, findings=result.findings + compiling.findings, output=compiling.output)
        return with_new_verdict(broken_off, verdict, compiling.reason, f"while it was compiled, {compiling.message}")
    waived = {waiver.check for waiver in case.waive if device in waiver.devices}
    # Where the interpreter raised too, that is the same fault.
    raised = {fault.check for fault in get_faults(result) if fault.kind == FaultKind.EXCEPTION}
    rejections = [finding for finding in rejections if finding.check not in waived | raised]
    if not rejections:
        return result
    reason = result.reason if result.verdict == "failed" else None
    rejected = replace(result, findings=result.findings + rejections)
    return fail_with_faults(rejected, reason, rejections)


def merge_later_checks(result: Result, later: Result) -> Result:
    """Add to a result the findings of a second run, of the checks that an earlier failure had held back."""
    if later.verdict in INCONCLUSIVE and not later.findings:
        return with_new_verdict(result, "error", later.reason, later.message)
    rerun = {finding.check for finding in later.findings}
    kept = [finding for finding in result.findings if finding.check not in rerun or finding.verdict != "skipped"]
    result = replace(result, findings=kept + later.findings, safe_sizes=result.safe_sizes or later.safe_sizes)
    faults = [fault for fault in get_faults(later) if not fault.excuse]
    if not faults:
        return result
    return fail_with_faults(result, None, faults)


def apply_base_comparison(planned: PlannedCase, result: Result, compared: Result | None, rules: Rules) -> Result:
    """Fail or annotate the result of a case without a reference, by how its values compare with the base kernel's.

    `compared` is the result of that comparison, or None if none was made.
    """
    unjudged = result
    if result.measurement and is_let_through(result):
        unjudged = replace(result, reason=Reason.NO_REFERENCE)
    if compared is None:
        return unjudged
    if compared.verdict == "passed":
        reason = Reason.BASE_STOOD_IN if result.reason in (None, Reason.NO_REFERENCE) else result.reason
        return with_new_verdict(result, result.verdict, reason, _CHECKED_AGAINST_BASE)
    if compared.verdict == "failed":
        accepted = rules.acceptance_reason(result.op, "checks")
        if accepted:
            explanation = (
                f"its values were not checked against a reference, and differ from the base's: accepted ({accepted})"
            )
            return with_new_verdict(result, result.verdict, Reason.ACCEPTED, explanation)
        faults = get_faults(compared)
        advice = how_to_accept(result.op, "checks")
        lines = [_DIFFERS_FROM_BASE, *(fault.message for fault in faults), advice]
        failed = replace(result, verdict="failed", reason=Reason.DIFFERS_FROM_BASE, message="\n".join(lines))
        earlier = result.findings
        if result.reason == Reason.FAILS_AT_BASE:
            earlier = [replace(finding, age="old") if finding.verdict == "failed" else finding for finding in earlier]
        return replace(failed, findings=earlier + faults, explanations=[_DIFFERS_FROM_BASE, advice])
    if compared.reason == Reason.BROKEN_AT_BASE or compared.verdict == "skipped" or not planned.at_base:
        return unjudged
    explanation = f"it has no reference, and the base's kernel could not stand in: {compared.message}"
    return replace(result, verdict="undecided", reason=Reason.BASE_UNUSABLE, message=explanation)


def apply_reference_check(
    planned: PlannedCase, timed: Result, head: Result, base: Result | None, rules: Rules
) -> Result:
    """Amend a perf case's timed result with each side's accuracy check at that size.

    Wrong values at the head fail the case, unless the base is as wrong. Wrong values only at the base void the timing.
    """
    is_worse_than_known = (
        head.reason == Reason.KNOWN_FAILURE and base and get_faults(base) and not is_no_worse(head, base)
    )
    if head.verdict == "failed" or is_worse_than_known:
        wrong = replace(head, id=timed.id, mode=timed.mode, verdict="failed")
        failure = judge_failure(
            planned, base, replace(wrong, message=f"it is wrong at this size: {head.message}"), rules
        )
        if failure.verdict != "skipped":
            return failure
        if timed.verdict in BLOCKING:
            return timed
        return with_new_verdict(timed, timed.verdict, Reason.FAILS_AT_BASE, "it is wrong at this size, at the base too")
    if head.verdict == "passed" and planned.at_base and base and base.verdict == "failed" and not is_unusable(base):
        uncompared = replace(timed, comparisons=[], causes=[], differences=[], message="")
        return with_new_verdict(uncompared, "new", Reason.BROKEN_AT_BASE, f"it is broken at the base: {base.message}")
    return timed


def apply_missing_reference_check(timed: Result, head: Result, compared: Result | None, rules: Rules) -> Result:
    """Return a perf case's timing result, amended because the reference could not check its outputs at that size.

    `head` is the attempted check's result, which says why. The case is undecided, unless `compared` shows that its
    values match the base kernel's, or an `[[accept]]` entry allows it.
    """
    if timed.verdict in BLOCKING | INCONCLUSIVE:
        return timed
    if compared and compared.verdict == "passed":
        return with_new_verdict(timed, timed.verdict, timed.reason or Reason.BASE_STOOD_IN, _CHECKED_AGAINST_BASE)
    explanation = f"the reference cannot run this size: {head.message}"
    if compared and compared.verdict == "failed":
        explanation = f"its values differ from the base's, and {explanation}"
    accepted = rules.acceptance_reason(timed.op, "checks")
    if accepted:
        return with_new_verdict(timed, timed.verdict, Reason.ACCEPTED, f"accepted ({accepted}): {explanation}")
    return with_new_verdict(
        timed, "undecided", Reason.UNVERIFIED, f"{explanation}\n{how_to_accept(timed.op, 'checks')}"
    )


def fail_as_fallback(result: Result, no_longer_used: Collection[str], rules: Rules) -> Result:
    """Fail a case that no longer uses the project's kernels or libraries that the base used, unless accepted."""
    explanation = f"it launches none of the project's kernels, where the base ran {', '.join(sorted(no_longer_used))}"
    accepted = rules.acceptance_reason(result.op, "checks") or rules.acceptance_reason(result.op, "cases")
    if accepted:
        return with_new_verdict(result, result.verdict, Reason.ACCEPTED, f"accepted ({accepted}): {explanation}")
    advice = f"it may have fallen back to torch, as after a failed import; {how_to_accept(result.op, 'checks')}"
    return replace(result, verdict="failed", reason=Reason.FELL_BACK, message=f"{explanation}\n{advice}")
