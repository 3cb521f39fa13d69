"""Checks a gate's correctness cases, and asks the base wherever the verdict depends on it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ..execution.pool import WorkerSlot
from ..judging.case import judge_case
from ..judging.faults import faults_of
from ..judging.plan import Owed
from ..judging.values import apply_base_comparison, is_let_through, merge_later_checks
from ..records.case import Case
from ..records.result import Reason, Result
from ..run.checking import check, check_one, check_request, with_room
from .context import Context

# With wrong values beside one of these, the kernel's own results are too unsteady to compare others with.
_UNSTEADY = {"repeatability", "memory", "state"}


@dataclass(frozen=True)
class _Evidence:
    head: Result
    base: Result | None = None
    # For want of a reference: the change's values, judged by the base's kernel.
    compared: Result | None = None

    @property
    def ran_out_of_memory(self) -> bool:
        return any(result and result.reason == Reason.OUT_OF_MEMORY for result in (self.base, self.compared))


def check_correctness(context: Context, plan: Sequence[Owed]) -> Iterator[Result]:
    by_id = {owed.case.id: owed for owed in plan}
    waiting: dict[str, Result] = {}
    for head in check(context.testbed, [owed.case for owed in plan]):
        owed = by_id[head.id]
        context.machine_works |= head.verdict == "passed" or any(finding.tensor for finding in head.findings)
        if context.does_not_import(owed, head):
            yield from context.judge_import(owed)
        elif _needs_the_base(owed, head):
            waiting[head.id] = head
        else:
            yield from context.judge(owed, None, head)
        if context.testbed.options.exit_first and head.verdict == "failed":
            yield from _with_the_base(context, by_id, waiting)
            waiting = {}
    yield from _with_the_base(context, by_id, waiting)


def _needs_the_base(owed: Owed, head: Result) -> bool:
    is_settled = head.verdict == "passed" and owed.case.has_reference
    return bool(owed.for_base) and not is_settled


def _with_the_base(context: Context, plan: dict[str, Owed], heads: dict[str, Result]) -> Iterator[Result]:
    obstacles = {case_id: context.obstacle(plan[case_id]) for case_id in heads}

    def gather(slot: WorkerSlot, case: Case) -> _Evidence:
        return _gather(context, slot, plan[case.id], heads[case.id], obstacles[case.id])

    cases = [plan[case_id].case for case_id in heads]
    for case, evidence in with_room(
        context.testbed, "checking the base", gather, cases, lambda it: it.ran_out_of_memory
    ):
        owed = plan[case.id]
        for result in context.judge(owed, evidence.base, evidence.head):
            if evidence.compared:
                result = apply_base_comparison(owed, result, evidence.compared, context.rules)
            yield result


def _gather(context: Context, slot: WorkerSlot, owed: Owed, head: Result, obstacle: Result | None) -> _Evidence:
    """Run on the base whatever the verdict on one case needs."""

    def passes_so_far(base: Result | None, head: Result) -> bool:
        result = judge_case(owed, base, head, context.rules)
        return result is not None and is_let_through(result)

    base = None
    if head.verdict != "passed":
        base = _check_the_base(context, slot, owed, head, obstacle)
    if base and passes_so_far(base, head) and (held_back := _held_back(head)):
        request = replace(check_request(context.testbed, owed.case), checks=held_back, ignores_failures=True)
        later = check_one(context.testbed, slot, request)
        head = merge_later_checks(head, later)
        if faults_of(later):
            base = merge_later_checks(base, context.base_side.check(slot, owed, request))
    if owed.case.has_reference or not owed.for_base or not passes_so_far(base, head):
        return _Evidence(head, base)
    return _Evidence(head, base, obstacle or context.base_side.compare_kernels(slot, owed.for_base, owed.case))


def _check_the_base(
    context: Context, slot: WorkerSlot, owed: Owed, head: Result, obstacle: Result | None
) -> Result | None:
    # Without a generated file, the base may still show that it skips or fails the case.
    if obstacle and obstacle.reason != Reason.CANNOT_LOAD:
        return obstacle
    request = check_request(context.testbed, owed.case)
    if owed.at_base:
        return context.base_side.check(slot, owed, request)
    if head.verdict != "failed":
        return None
    # Only these matter for a new case, whose arguments the base's input maker may not know.
    failed_checks = sorted({fault.check for fault in faults_of(head)})
    return context.base_side.check(slot, owed, replace(request, checks=failed_checks))


def _held_back(head: Result) -> list[str]:
    """List the checks that an old failure has kept from running, and that do not depend on it."""
    failed = {fault.check for fault in faults_of(head)}
    if "accuracy" in failed and failed & _UNSTEADY:
        return []
    return [finding.check for finding in head.findings if finding.reason == Reason.AFTER_FAILURE]
