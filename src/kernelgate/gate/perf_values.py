"""Judges the values of perf cases, whose sizes no correctness case may have."""

from dataclasses import dataclass

from msgspec.structs import replace

from ..execution.pool import WorkerSlot
from ..judging.case import Rules
from ..judging.plan import Owed
from ..judging.speed import as_verification
from ..judging.values import apply_base_comparison, apply_missing_reference_check, apply_reference_check
from ..records.requests import Check
from ..records.result import BLOCKING, Reason, Result
from ..run import timing
from ..run.testbed import Testbed
from .base_side import BaseSide


@dataclass(frozen=True)
class PerfValues:
    """What is known of the values at one point."""

    # What the reference says of each side.
    head: Result | None = None
    base: Result | None = None
    # Where it can say nothing: the change's values, judged by the base's kernel.
    compared: Result | None = None

    def applied_to(self, owed: Owed, timed: Result, rules: Rules) -> Result:
        if self.head and _has_spoken(self.head):
            timed = replace(timed, launched=self.head.launched or timed.launched, reached=self.head.reached)
            return apply_reference_check(owed, timed, self.head, self.base, rules)
        if self.head:
            return apply_missing_reference_check(timed, self.head, self.compared, rules)
        if timed.verdict in BLOCKING and not (self.compared and self.compared.verdict == "failed"):
            return timed
        return apply_base_comparison(owed, timed, self.compared, rules)


def perf_values(
    testbed: Testbed, base_side: BaseSide, slot: WorkerSlot, owed: Owed, obstacle: Result | None, is_same: bool
) -> PerfValues:
    """Ask the reference, or failing that the base's kernel. `is_same`: the two sides' outputs agree in every bit."""
    head = timing.verify(testbed, slot, owed.case) if owed.case.has_reference else None
    if not owed.for_base:
        return PerfValues(head)
    if head and _has_spoken(head):
        if is_same:
            return PerfValues(head, head)
        if not owed.at_base and head.verdict == "passed":
            return PerfValues(head)
        return PerfValues(head, obstacle or verify_at_base(testbed, base_side, slot, owed, head.verdict != "passed"))
    if is_same:
        return PerfValues(head, compared=testbed.result(owed.case, "passed", ""))
    return PerfValues(head, compared=obstacle or base_side.compare_kernels(slot, owed.for_base, owed.case))


def verify_at_base(testbed: Testbed, base_side: BaseSide, slot: WorkerSlot, owed: Owed, is_whole: bool) -> Result:
    assert owed.for_base
    checked = base_side.check(slot, owed, Check(owed.case, testbed.seed, ["accuracy"], is_whole=is_whole))
    return as_verification(owed.for_base, checked, testbed.device)


def _has_spoken(verified: Result) -> bool:
    return verified.verdict in ("passed", "failed") or verified.reason == Reason.KNOWN_FAILURE
