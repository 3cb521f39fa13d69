"""Applies the manifest's `xfail` entries to a result."""

from msgspec.structs import replace

from ..records.case import Allowance, Case, Device
from ..records.result import Finding, Reason, Result

# A known failure of one of these checks also explains wrong values, so it excuses `accuracy` too.
_CAUSES_OF_WRONG_VALUES = ("memory", "repeatability", "autotune")


def apply_known_failures(case: Case, result: Result, device: Device, every_check_ran: bool) -> Result:
    """Apply a case's `xfail` entries strictly: expected failures become a skip, and an unexpected pass fails."""
    xfails = [xfail for xfail in case.xfail if device in xfail.devices]
    if not xfails or result.verdict not in ("passed", "failed"):
        return result
    findings = _excuse_findings(result.findings, xfails)
    failures = [finding for finding in findings if finding.verdict == "failed"]
    unexpected = [failure.message for failure in failures if not failure.excuse]
    for xfail in xfails:
        if _has_unexpectedly_passed(xfail, findings, every_check_ran):
            unexpected.append(f"its known failure is gone, so remove the `xfail` entry: {xfail.reason}")
    expected = [
        f"known failure of the {failure.check} check: {failure.excuse}" for failure in failures if failure.excuse
    ]
    if not unexpected and not expected:
        return result
    message = "\n".join(dict.fromkeys(unexpected + expected))
    if unexpected:
        return replace(result, verdict="failed", message=message, findings=findings)
    return replace(result, verdict="skipped", reason=Reason.KNOWN_FAILURE, message=message, findings=findings)


def _excuse_findings(findings: list[Finding], xfails: list[Allowance]) -> list[Finding]:
    """Return the findings with `excuse` set on each failure that an `xfail` entry expects.

    An expected failure of the memory, repeatability or autotune check explains wrong values, so it excuses a failed
    accuracy check too.
    """
    excused = [_excuse_finding(finding, xfails) for finding in findings]
    for cause in excused:
        if cause.excuse and cause.verdict == "failed" and cause.check in _CAUSES_OF_WRONG_VALUES:
            return [_excuse_finding(finding, [Allowance(cause.excuse, "accuracy")]) for finding in excused]
    return excused


def _excuse_finding(finding: Finding, xfails: list[Allowance]) -> Finding:
    """Set a failed finding's `excuse` to the reason of the first `xfail` entry that covers its check."""
    reasons = [xfail.reason for xfail in xfails if xfail.check in (None, finding.check)]
    if reasons and finding.verdict == "failed":
        return replace(finding, excuse=reasons[0])
    return finding


def _has_unexpectedly_passed(xfail: Allowance, findings: list[Finding], every_check_ran: bool) -> bool:
    """Return whether the checks that an `xfail` entry covers were run and none failed."""
    verdicts = {finding.verdict for finding in findings if xfail.check in (None, finding.check)}
    return "passed" in verdicts and "failed" not in verdicts and (xfail.check is not None or every_check_ran)
