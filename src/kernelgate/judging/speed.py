"""Gives a timed case its verdict from its comparisons, in `perf`, `gate` and `calibrate`."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from ..compare.confirmation import Round, overall
from ..records.case import Case, Device
from ..records.result import Reason, Result
from ..report.wording import describe_shifts


def judged(result: Result, comparisons: Round, causes: list[str]) -> Result:
    """Give a measured case the verdict of its gravest comparison. `causes` says what differs between the sides."""
    verdict = overall(comparisons)
    if verdict not in ("regressed", "improved"):
        causes = []
    lines = [describe_shifts(comparisons), *(f"what changed: {cause}" for cause in causes), result.message]
    message = "\n".join(filter(None, lines))
    return replace(result, verdict=verdict, message=message, comparisons=comparisons, causes=causes)


def as_verification(case: Case, checked: Result, device: Device) -> Result:
    """Say what the accuracy check shows of a perf case. The check needs far more memory and time than the kernel."""
    known = [entry for entry in case.xfail if device in entry.devices and entry.check in (None, "accuracy")]
    if checked.reason in (Reason.OUT_OF_MEMORY, Reason.TIMED_OUT, Reason.MACHINERY_FAILED):
        return replace(checked, verdict="error")
    if checked.verdict == "failed" and known:
        message = f"known failure: {known[0].reason}"
        return replace(checked, verdict="skipped", reason=Reason.KNOWN_FAILURE, message=message)
    return checked


def if_right(timed: Result, verified: Result, occasion: str) -> Result:
    """Let a measurement stand unless the reference has found the case wrong. `occasion` says why it was asked."""
    if verified.verdict == "failed":
        message = f"{occasion}, and it is wrong at this size: {verified.message}"
        return replace(verified, id=timed.id, mode=timed.mode, message=message)
    if verified.verdict == "passed":
        return replace(timed, findings=verified.findings)
    why = verified.message.partition("\n")[0][:200]
    message = "\n".join(filter(None, [timed.message, f"the reference did not check it: {why}"]))
    return replace(timed, reason=Reason.UNVERIFIED, message=message)


def for_the_baseline(timed: Result, verified: Result, disturbance: str) -> Result:
    """Judge a measurement that `perf --accept` is to store. Only a wrong or a disturbed one is refused."""
    if timed.verdict in ("regressed", "undecided"):
        timed = replace(timed, verdict="new", reason=Reason.ACCEPTED, message=f"accepted: {timed.message}")
    result = if_right(timed, verified, "it is not accepted")
    if disturbance and result.verdict != "failed":
        message = f"it is not accepted: {disturbance}"
        return replace(timed, verdict="undecided", reason=Reason.DISTURBED, message=message, comparisons=[])
    return result


def calibrated(results: Sequence[Result], smallest_slowdown: float | None) -> Result:
    """Sum up one case's results in several gates of identical code. None: not even a doubling would be found."""
    counts = Counter(result.verdict for result in results)
    message = f"{counts['regressed']} false alarms and {counts['undecided']} undecided in {len(results)} gates"
    if smallest_slowdown is None:
        message += "; too noisy to find even a doubling"
    alarms = [result for result in results if result.verdict in ("regressed", "undecided")]
    if alarms:
        message += f"\n{alarms[0].message}"
    verdict = "undecided" if alarms or smallest_slowdown is None else "unchanged"
    return replace(results[-1], verdict=verdict, message=message, causes=[], smallest_slowdown=smallest_slowdown)
