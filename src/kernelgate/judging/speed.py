"""Gives a timed case its verdict from its comparisons, in `perf`, `gate` and `calibrate`."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from ..compare.confirmation import Round, overall_verdict
from ..records.case import Case, Device
from ..records.differences import Difference
from ..records.result import Reason, Result
from ..report.formatting import describe_changed_metrics
from ..shortening import first_line, shorten


def apply_comparisons(result: Result, comparisons: Round, differences: Sequence[Difference]) -> Result:
    """Return a measured result with these comparisons, and with the verdict of the worst of them.

    `differences` says what differs between the sides, and is reported only if the case regressed or improved.
    """
    verdict = overall_verdict(comparisons)
    if verdict not in ("regressed", "improved"):
        differences = []
    causes = [difference.text for difference in differences]
    lines = [describe_changed_metrics(comparisons), *(f"what changed: {cause}" for cause in causes), result.message]
    message = "\n".join(filter(None, lines))
    return replace(
        result, verdict=verdict, message=message, comparisons=comparisons, causes=causes, differences=list(differences)
    )


def adapt_accuracy_result(case: Case, checked: Result, device: Device) -> Result:
    """Adapt the accuracy check's result to a perf case, by applying `xfail` and making lack of resources an error.

    The check needs far more memory and time than the kernel, so running out of either is not the kernel's failure.
    """
    known = [entry for entry in case.xfail if device in entry.devices and entry.check in (None, "accuracy")]
    if checked.reason in (Reason.OUT_OF_MEMORY, Reason.TIMED_OUT, Reason.MACHINERY_FAILED):
        return replace(checked, verdict="error")
    if checked.verdict == "failed" and known:
        message = f"known failure: {known[0].reason}"
        return replace(checked, verdict="skipped", reason=Reason.KNOWN_FAILURE, message=message)
    return checked


def apply_verification(timed: Result, verified: Result, occasion: str) -> Result:
    """Fail a timed result if the reference found its values wrong, or mark it unverified if the check did not run.

    `verified` is the accuracy check's result. `occasion` begins the failure's message, and says why the check was run.
    """
    if verified.verdict == "failed":
        message = f"{occasion}, and it is wrong at this size: {verified.message}"
        return replace(verified, id=timed.id, mode=timed.mode, message=message)
    if verified.verdict == "passed":
        return replace(timed, findings=verified.findings)
    why = shorten(first_line(verified.message), 200)
    message = "\n".join(filter(None, [timed.message, f"the reference did not check it: {why}"]))
    return replace(timed, reason=Reason.UNVERIFIED, message=message)


def judge_for_baseline(timed: Result, verified: Result, disturbance: str) -> Result:
    """Return the result that says whether `perf --accept` may store a timing as the new baseline.

    A slowdown is accepted. The result fails if `verified`, the accuracy check's result, found wrong values, and is
    undecided if `disturbance` names something that disturbed the timing.
    """
    if timed.verdict in ("regressed", "undecided"):
        timed = replace(timed, verdict="new", reason=Reason.ACCEPTED, message=f"accepted: {timed.message}")
    result = apply_verification(timed, verified, "it is not accepted")
    if disturbance and result.verdict != "failed":
        message = f"it is not accepted: {disturbance}"
        return replace(timed, verdict="undecided", reason=Reason.DISTURBED, message=message, comparisons=[])
    return result


def summarise_calibration(results: Sequence[Result], smallest_slowdown: float | None) -> Result:
    """Merge one case's results from several gates of identical code into a result that counts false alarms.

    `smallest_slowdown` is the least that a gate would detect, or None if it would miss even a doubling.
    """
    counts = Counter(result.verdict for result in results)
    message = f"{counts['regressed']} false alarms and {counts['undecided']} undecided in {len(results)} gates"
    if smallest_slowdown is None:
        message += "; too noisy to find even a doubling"
    alarms = [result for result in results if result.verdict in ("regressed", "undecided")]
    if alarms:
        message += f"\n{alarms[0].message}"
    verdict = "undecided" if alarms or smallest_slowdown is None else "unchanged"
    return replace(
        results[-1], verdict=verdict, message=message, causes=[], differences=[], smallest_slowdown=smallest_slowdown
    )
