"""Judges a perf case whose two sides give the device identical work, without timing them in turns."""

from msgspec.structs import replace

from ..compare.confirmation import overall_verdict
from ..compare.metrics import rules_for
from ..compare.paired import compare_turns
from ..records.case import Case
from ..records.measurement import Measurement
from ..records.metrics import Threshold
from ..records.requests import CallDigests, Reply
from ..records.result import Reason
from ..run.timing import TimingOutcome

# A single measurement is noisier than turns, so it clears only what is well within host time's threshold.
_FRACTION_OF_THRESHOLD = 2 / 3
# What differs by more than this on the device is not identical, whatever its digest says.
_DEVICE_TIME_LIMIT = Threshold(0.06, 1.0)


def has_identical_device_work(base: Reply[CallDigests], head: Reply[CallDigests]) -> bool:
    """Return whether both sides launch the same compiled code with the same arguments and library versions."""
    if not (base.answer and head.answer):
        return False
    return (
        base.environment.versions == head.environment.versions
        and base.answer.device_work == head.answer.device_work != ""
    )


def judge_by_host_costs(
    base: Reply[Measurement], head: Reply[Measurement], base_case: Case, is_shared: bool
) -> TimingOutcome | None:
    """Return an "unchanged" outcome for a case with identical GPU work, if its CPU-side costs have not moved either.

    `base` and `head` each hold one measurement, and `base_case` gives the thresholds. Otherwise return None, which
    leaves the case to be timed in full, so one measurement never fails a case. `is_shared` says that other workers were
    using the device.
    """
    if not (base.answer and head.answer):
        return None
    if _DEVICE_TIME_LIMIT.classify_change(base.answer.time.typical, head.answer.time.typical) == "regressed":
        return None
    # On a shared device, a call that waits for it is timed with the others' work.
    syncs = head.answer.metrics.get("syncs")
    if is_shared and syncs and syncs.p80:
        return None
    turn = _without_device_time(base.answer), _without_device_time(head.answer)
    comparisons = compare_turns([turn], head.environment, 1, base_case.thresholds)
    limit = rules_for(head.environment, base_case.thresholds)["host_us"].paired
    strict = Threshold(limit.relative * _FRACTION_OF_THRESHOLD, limit.absolute * _FRACTION_OF_THRESHOLD)
    [host] = [comparison for comparison in comparisons if comparison.metric == "host_us"]
    if (
        overall_verdict(comparisons) != "unchanged"
        or strict.classify_change(host.before.typical, host.after.typical) == "regressed"
    ):
        return None
    return TimingOutcome(replace(head.result, measurement=turn[1], reason=Reason.IDENTICAL), comparisons)


def _without_device_time(measurement: Measurement) -> Measurement:
    """Return a measurement of host costs without its device time, which is too rough to report."""
    metrics = {name: summary for name, summary in measurement.metrics.items() if name != "device_us"}
    return replace(measurement, metrics=metrics)
