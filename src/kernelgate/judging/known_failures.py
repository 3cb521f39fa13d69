"""A result, in the light of the manifest's `xfail` entries."""

from msgspec.structs import replace

from ..records.case import Allowance, Case, Device
from ..records.result import Finding, Reason, Result

_CAUSES = ("memory", "repeatability", "autotune")


def allowing_for_known_failures(case: Case, result: Result, device: Device, every_check_ran: bool) -> Result:
    known = [each for each in case.xfail if device in each.devices]
    if not known or result.verdict not in ("passed", "failed"):
        return result
    findings = [_excused(each, known) for each in result.findings]
    # A wrong answer that one of these checks explains is the same failure.
    if causes := [
        each.excuse for each in findings if each.excuse and each.verdict == "failed" and each.check in _CAUSES
    ]:
        findings = [_excused(each, [Allowance(causes[0], "accuracy")]) for each in findings]
    failures = [each for each in findings if each.verdict == "failed"]
    unexpected = [each.message for each in failures if not each.excuse]
    unexpected += [
        f"its known failure is gone, so remove the `xfail` entry: {each.reason}"
        for each in known
        if _has_passed(each, findings, every_check_ran)
    ]
    expected = [f"known failure of the {each.check} check: {each.excuse}" for each in failures if each.excuse]
    if not unexpected and not expected:
        return result
    message = "\n".join(dict.fromkeys(unexpected + expected))
    if unexpected:
        return replace(result, verdict="failed", message=message, findings=findings)
    return replace(result, verdict="skipped", reason=Reason.KNOWN_FAILURE, message=message, findings=findings)


def _excused(finding: Finding, known: list[Allowance]) -> Finding:
    reasons = [each.reason for each in known if each.check in (None, finding.check)]
    return replace(finding, excuse=reasons[0]) if reasons and finding.verdict == "failed" else finding


def _has_passed(known: Allowance, findings: list[Finding], every_check_ran: bool) -> bool:
    verdicts = {each.verdict for each in findings if known.check in (None, each.check)}
    return "passed" in verdicts and "failed" not in verdicts and (known.check is not None or every_check_ran)
