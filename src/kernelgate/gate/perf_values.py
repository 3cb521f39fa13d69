"""Judges the values of perf cases, whose sizes no correctness case may have."""

from dataclasses import dataclass

from msgspec.structs import replace

from ..execution.worker_slot import WorkerSlot
from ..judging.case import Rules
from ..judging.plan import PlannedCase
from ..judging.speed import adapt_accuracy_result
from ..judging.values import apply_base_comparison, apply_missing_reference_check, apply_reference_check
from ..records.requests import Check
from ..records.result import BLOCKING, Reason, Result
from ..run import timing
from ..run.testbed import Testbed
from .base_side import BaseSide


@dataclass(frozen=True)
class PerfValues:
    """What is known of whether the values at one perf point are right."""

    # Each side's accuracy check against the reference.
    head: Result | None = None
    base: Result | None = None
    # Where the reference can say nothing: the head's values, judged by the base's kernel.
    compared: Result | None = None

    def apply_to(self, planned: PlannedCase, timed: Result, rules: Rules) -> Result:
        """Return `timed`, a perf case's timing result, amended by these checks of whether its outputs are right.

        Newly wrong outputs fail the case. Outputs that could not be checked add a note or leave it undecided.
        """
        if self.head and _is_conclusive(self.head):
            timed = replace(timed, launched=self.head.launched or timed.launched, reached=self.head.reached)
            return apply_reference_check(planned, timed, self.head, self.base, rules)
        if self.head:
            return apply_missing_reference_check(timed, self.head, self.compared, rules)
        if timed.verdict in BLOCKING and not (self.compared and self.compared.verdict == "failed"):
            return timed
        return apply_base_comparison(planned, timed, self.compared, rules)


def check_perf_values(
    testbed: Testbed,
    base_side: BaseSide,
    slot: WorkerSlot,
    planned: PlannedCase,
    obstacle: Result | None,
    has_same_outputs: bool,
) -> PerfValues:
    """Check a perf case's values against the reference, or where that cannot be done, against the base's kernel.

    `obstacle` says why the base cannot run, if so. `has_same_outputs` says that the sides agree in every bit.
    """
    head = timing.verify_values(testbed, slot, planned.case) if planned.case.has_reference else None
    if not planned.for_base:
        return PerfValues(head)
    if head and _is_conclusive(head):
        if has_same_outputs:
            return PerfValues(head, head)
        if not planned.at_base and head.verdict == "passed":
            return PerfValues(head)
        base = obstacle or verify_at_base(testbed, base_side, slot, planned, is_whole=head.verdict != "passed")
        return PerfValues(head, base)
    if has_same_outputs:
        return PerfValues(head, compared=testbed.result(planned.case, "passed", ""))
    return PerfValues(head, compared=obstacle or base_side.judge_on_head_inputs(slot, planned.for_base, planned.case))


def verify_at_base(
    testbed: Testbed, base_side: BaseSide, slot: WorkerSlot, planned: PlannedCase, is_whole: bool
) -> Result:
    """Run the accuracy check on the base's kernel for a perf case, on every slice of a huge one if `is_whole`."""
    assert planned.for_base
    checked = base_side.check(slot, planned, Check(planned.case, testbed.seed, ["accuracy"], is_whole=is_whole))
    return adapt_accuracy_result(planned.for_base, checked, testbed.device)


def _is_conclusive(verified: Result) -> bool:
    """Return whether an accuracy check reached a verdict on the values: passed, failed or a known failure."""
    return verified.verdict in ("passed", "failed") or verified.reason == Reason.KNOWN_FAILURE
