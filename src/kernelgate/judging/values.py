"""Amends a case's result by what else is known of its values, and of the code that computed them."""

from collections.abc import Collection

from msgspec.structs import replace

from ..records.case import Case, Device
from ..records.result import BLOCKING, INCONCLUSIVE, NOT_CHECKED, Finding, Reason, Result, Verdict
from .case import Rules, explained, how_to_accept, is_unusable, judge_failure
from .faults import faults_of, is_no_worse
from .plan import Owed, was_run

_STOOD_IN = "its values were checked against the base's kernel, and not against a reference"
_DIFFERS = "its values differ from the base's kernel, which stands in for the reference"


def is_let_through(result: Result) -> bool:
    """Whether a case was run, and nothing so far keeps the gate from passing."""
    return was_run(result) and result.verdict not in BLOCKING | INCONCLUSIVE


def launches_nothing(result: Result) -> bool:
    """Whether a case passes without a kernel of the project's. One with nothing to compute needs none."""
    was_called = result.reason != Reason.OPERATOR_FAILED
    return was_called and is_let_through(result) and not result.launched and result.reason != Reason.EMPTY


def with_compilation(
    case: Case, result: Result, compiling: Result, rejections: list[Finding] | None, device: Device
) -> Result:
    """Fail a case that the interpreter ran and the compiler rejects. Without `rejections`, `compiling` broke off."""
    if rejections is None:
        if result.verdict in BLOCKING | INCONCLUSIVE:
            return result
        verdict: Verdict = "failed" if compiling.verdict == "failed" else "error"
        broken_off = replace(result, findings=result.findings + compiling.findings, output=compiling.output)
        return explained(broken_off, verdict, compiling.reason, f"while it was compiled, {compiling.message}")
    waived = {waiver.check for waiver in case.waive if device in waiver.devices}
    # Where the interpreter raised too, that is the same fault.
    raised = {fault.check for fault in faults_of(result) if fault.kind == "exception"}
    rejections = [finding for finding in rejections if finding.check not in waived | raised]
    if not rejections:
        return result
    reason = result.reason if result.verdict == "failed" else None
    rejected = replace(result, findings=result.findings + rejections)
    return explained(rejected, "failed", reason, "\n".join(finding.message for finding in rejections))


def with_later_checks(result: Result, later: Result) -> Result:
    """Put in the findings of the checks that a failure had held back."""
    if later.verdict in INCONCLUSIVE and not later.findings:
        return explained(result, "error", later.reason, later.message)
    rerun = {finding.check for finding in later.findings}
    kept = [finding for finding in result.findings if finding.check not in rerun or finding.verdict != "skipped"]
    result = replace(result, findings=kept + later.findings)
    faults = [fault.message for fault in faults_of(later) if not fault.excuse]
    if not faults:
        return result
    return explained(result, "failed", None, "\n".join(faults))


def with_base_comparison(owed: Owed, result: Result, compared: Result | None, rules: Rules) -> Result:
    """Judge a case that has no reference by how its values compare with those of the base's kernel."""
    unjudged = replace(result, reason=Reason.NO_REFERENCE) if result.measurement and is_let_through(result) else result
    if compared is None:
        return unjudged
    own_lines = [line for line in result.message.splitlines() if line != NOT_CHECKED]
    checked = replace(result, message="\n".join(own_lines))
    if compared.verdict == "passed":
        reason = Reason.BASE_STOOD_IN if result.reason in (None, Reason.NO_REFERENCE) else result.reason
        return explained(checked, result.verdict, reason, _STOOD_IN)
    if compared.verdict == "failed":
        accepted = rules.accepts(result.op, "checks")
        if accepted:
            words = f"{NOT_CHECKED}, and differ from the base's: accepted ({accepted})"
            return explained(checked, result.verdict, Reason.ACCEPTED, words)
        faults = faults_of(compared)
        lines = [_DIFFERS, *(fault.message for fault in faults), how_to_accept(result.op, "checks")]
        failed = replace(result, verdict="failed", reason=Reason.DIFFERS_FROM_BASE, message="\n".join(lines))
        return replace(failed, findings=result.findings + faults)
    if compared.reason == Reason.BROKEN_AT_BASE or compared.verdict == "skipped" or not owed.at_base:
        return unjudged
    words = f"it has no reference, and the base's kernel could not stand in: {compared.message}"
    return replace(result, verdict="undecided", reason=Reason.BASE_UNUSABLE, message=words)


def with_verification(owed: Owed, timed: Result, head: Result, base: Result | None, rules: Rules) -> Result:
    """Judge a perf case by what the reference says of each side's values at its size."""
    is_worse_than_known = (
        head.reason == Reason.KNOWN_FAILURE and base and faults_of(base) and not is_no_worse(head, base)
    )
    if head.verdict == "failed" or is_worse_than_known:
        wrong = replace(head, id=timed.id, mode=timed.mode, verdict="failed")
        failure = judge_failure(owed, base, replace(wrong, message=f"it is wrong at this size: {head.message}"), rules)
        if failure.verdict != "skipped":
            return failure
        if timed.verdict in BLOCKING:
            return timed
        return explained(timed, timed.verdict, Reason.FAILS_AT_BASE, "it is wrong at this size, at the base too")
    if head.verdict == "passed" and owed.at_base and base and base.verdict == "failed" and not is_unusable(base):
        uncompared = replace(timed, comparisons=[], causes=[], message="")
        return explained(uncompared, "new", Reason.BROKEN_AT_BASE, f"it is broken at the base: {base.message}")
    return timed


def without_verification(timed: Result, head: Result, compared: Result | None, rules: Rules) -> Result:
    """Judge a perf case that the reference cannot run. `compared` sets its values beside the base's kernel's."""
    if timed.verdict in BLOCKING | INCONCLUSIVE:
        return timed
    if compared and compared.verdict == "passed":
        return explained(timed, timed.verdict, timed.reason or Reason.BASE_STOOD_IN, _STOOD_IN)
    words = f"the reference cannot run this size: {head.message}"
    if compared and compared.verdict == "failed":
        words = f"its values differ from the base's, and {words}"
    accepted = rules.accepts(timed.op, "checks")
    if accepted:
        return explained(timed, timed.verdict, Reason.ACCEPTED, f"accepted ({accepted}): {words}")
    return explained(timed, "undecided", Reason.UNVERIFIED, f"{words}\n{how_to_accept(timed.op, 'checks')}")


def with_fallback(result: Result, no_longer_used: Collection[str], rules: Rules) -> Result:
    """Fail a case for which the base used these kernels or libraries of the project's, and the change uses none."""
    words = f"it launches none of the project's kernels, where the base ran {', '.join(sorted(no_longer_used))}"
    accepted = rules.accepts(result.op, "checks") or rules.accepts(result.op, "cases")
    if accepted:
        return explained(result, result.verdict, Reason.ACCEPTED, f"accepted ({accepted}): {words}")
    advice = f"it may have fallen back to torch, as after a failed import; {how_to_accept(result.op, 'checks')}"
    return replace(result, verdict="failed", reason=Reason.FELL_BACK, message=f"{words}\n{advice}")
