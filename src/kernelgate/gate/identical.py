"""Settles a case whose two sides ask the same of the device, from one glance at each and without turns there."""

from msgspec.structs import replace

from ..compare.confirmation import overall
from ..compare.metrics import rules_for
from ..compare.paired import in_turns
from ..records.case import Case
from ..records.measurement import Measurement
from ..records.metrics import Threshold
from ..records.requests import OutputSample, Reply
from ..records.result import Reason
from ..run.timing import Timed

# One glance is noisier than turns, so it clears only what is well within host time's threshold.
_SHARE_OF_THE_THRESHOLD = 2 / 3
# What differs by more than this on the device is not identical, whatever its digest says.
_DEVICE_TIME = Threshold(0.06, 1.0)


def are_identical(base: Reply[OutputSample], head: Reply[OutputSample]) -> bool:
    if not (base.answer and head.answer):
        return False
    return (
        base.environment.versions == head.environment.versions
        and base.answer.device_work == head.answer.device_work != ""
    )


def cleared(base: Reply[Measurement], head: Reply[Measurement], at_base: Case, is_shared: bool) -> Timed | None:
    """Give the case's result if nothing has moved. None leaves it to the turns, so a glance never blames."""
    if not (base.answer and head.answer):
        return None
    if _DEVICE_TIME.shift(base.answer.time.typical, head.answer.time.typical) == "regressed":
        return None
    # On a shared device, a call that waits for it is timed with the others' work.
    if is_shared and (syncs := head.answer.metrics.get("syncs")) and syncs.p80:
        return None
    turn = _without_device_time(base.answer), _without_device_time(head.answer)
    comparisons = in_turns([turn], head.environment, 1, at_base.thresholds)
    limit = rules_for(head.environment, at_base.thresholds)["host_us"].paired
    strict = Threshold(limit.relative * _SHARE_OF_THE_THRESHOLD, limit.absolute * _SHARE_OF_THE_THRESHOLD)
    [host] = [it for it in comparisons if it.metric == "host_us"]
    if overall(comparisons) != "unchanged" or strict.shift(host.before.typical, host.after.typical) == "regressed":
        return None
    return Timed(replace(head.result, measurement=turn[1], reason=Reason.IDENTICAL), comparisons)


def _without_device_time(glanced: Measurement) -> Measurement:
    """Drop the one figure that is too rough to report."""
    return replace(glanced, metrics={name: it for name, it in glanced.metrics.items() if name != "device_us"})
