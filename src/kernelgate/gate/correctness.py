"""Checks a gate's correctness cases, and runs the base wherever the verdict depends on it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from ..execution.worker_slot import WorkerSlot
from ..judging.case import judge_case
from ..judging.faults import get_faults
from ..judging.plan import Duty, PlannedCase
from ..judging.targets import get_refused_targets
from ..judging.values import apply_base_comparison, is_let_through, merge_later_checks
from ..records.case import Case
from ..records.result import Reason, Result
from ..run.checking import build_check_request, check_pending_cases, run_check_request, run_with_memory_fallback
from .context import GateContext

# With wrong values beside a failure of one of these, the kernel's own results are too unsteady to compare others with.
_UNSTEADY_CHECKS = {"repeatability", "memory", "state"}


@dataclass(frozen=True)
class _BothSides:
    """The results from which one correctness case is judged."""

    head: Result
    base: Result | None = None
    # For a case without a reference: the head's values, judged by the base's kernel.
    compared: Result | None = None

    def ran_out_of_memory(self) -> bool:
        """Return whether a request that involved the base ran out of memory."""
        return any(result and result.reason == Reason.OUT_OF_MEMORY for result in (self.base, self.compared))


def check_correctness(context: GateContext) -> Iterator[Result]:
    """Check the pending correctness cases at the head, consult the base where needed, and yield their results."""
    plan = {planned.case.id: planned for planned in context.pending(Duty.CHECK) if not planned.case.test_file}
    waiting_for_base: dict[str, Result] = {}
    for head in check_pending_cases(context.testbed, [planned.case for planned in plan.values()]):
        planned = plan[head.id]
        context.machine_works |= head.verdict == "passed" or any(finding.tensor for finding in head.findings)
        if context.is_skip_hiding_import_error(planned, head):
            yield from context.judge_import(planned)
        elif _needs_base(planned, head):
            waiting_for_base[head.id] = head
        else:
            yield from context.judge(planned, None, head)
        if context.testbed.options.exit_first and head.verdict == "failed":
            yield from _judge_with_base(context, plan, waiting_for_base)
            waiting_for_base = {}
    yield from _judge_with_base(context, plan, waiting_for_base)


def _needs_base(planned: PlannedCase, head: Result) -> bool:
    """Return whether the base must run a case too: it has the case, and the head did not pass against a reference."""
    is_settled = _has_passed_in_full(head) and planned.case.has_reference
    return bool(planned.for_base) and not is_settled


def _has_passed_in_full(head: Result) -> bool:
    """Return whether a case passed, and the project refused none of its targets."""
    return head.verdict == "passed" and not get_refused_targets(head)


def _judge_with_base(
    context: GateContext, plan: Mapping[str, PlannedCase], heads: Mapping[str, Result]
) -> Iterator[Result]:
    """Run the base on the cases whose head results are given by id, and yield their final results."""
    obstacles = {case_id: context.find_base_obstacle(plan[case_id]) for case_id in heads}

    def run_base(slot: WorkerSlot, case: Case) -> _BothSides:
        """Run what one case's verdict still needs from the base, and return the results of both sides."""
        return _gather_results(context, slot, plan[case.id], heads[case.id], obstacles[case.id])

    cases = [plan[case_id].case for case_id in heads]
    for case, sides in run_with_memory_fallback(
        context.testbed, "checking the base", run_base, cases, _BothSides.ran_out_of_memory
    ):
        planned = plan[case.id]
        for result in context.judge(planned, sides.base, sides.head):
            if sides.compared:
                result = apply_base_comparison(planned, result, sides.compared, context.rules)
            yield result


def _gather_results(
    context: GateContext, slot: WorkerSlot, planned: PlannedCase, head: Result, obstacle: Result | None
) -> _BothSides:
    """Finish the runs that a case's verdict needs, given its result at the head, and return both sides' results.

    If the head did not pass, the base is checked too. If the failure proves old, the checks that were skipped after it
    are run. Without a reference, the head's values are compared with the base kernel's. `obstacle` is an error result
    if the base cannot be run.
    """

    def passes_so_far(base: Result | None, head: Result) -> bool:
        """Return whether the case would let the gate pass, judged by these results of the base and the head."""
        result = judge_case(planned, base, head, context.rules)
        return result is not None and is_let_through(result)

    base = None
    if not _has_passed_in_full(head):
        base = _check_base(context, slot, planned, head, obstacle)
    held_back = _list_held_back_checks(head)
    if base and held_back and passes_so_far(base, head):
        request = replace(build_check_request(context.testbed, planned.case), checks=held_back, ignores_failures=True)
        later = run_check_request(context.testbed, slot, request)
        head = merge_later_checks(head, later)
        if get_faults(later):
            base = merge_later_checks(base, context.base_side.check(slot, planned, request))
    if planned.case.has_reference or not planned.for_base or not passes_so_far(base, head):
        return _BothSides(head, base)
    compared = obstacle or context.base_side.judge_on_head_inputs(slot, planned.for_base, planned.case)
    return _BothSides(head, base, compared)


def _check_base(
    context: GateContext, slot: WorkerSlot, planned: PlannedCase, head: Result, obstacle: Result | None
) -> Result | None:
    """Run on the base's kernel the checks of a case that the head did not pass, and return the base's result.

    `obstacle` is an error result if the base cannot be run, and is usually returned as it is. A case that the base
    lacks runs only the checks that failed at the head, and gives None if the head did not fail it.
    """
    # Without a generated file, the base may still show that it skips or fails the case.
    if obstacle and obstacle.reason != Reason.CANNOT_LOAD:
        return obstacle
    request = build_check_request(context.testbed, planned.case)
    if planned.at_base:
        if any(finding.reason == Reason.AFTER_FAILURE for finding in head.findings):
            # The others, which take most of the time, have nothing to be compared with yet.
            ran = {finding.check for finding in head.findings if finding.reason != Reason.AFTER_FAILURE}
            request = replace(request, checks=sorted(ran))
        return context.base_side.check(slot, planned, request)
    if head.verdict != "failed":
        return None
    # Only these matter for a new case, whose arguments the base's input maker may not know.
    failed_checks = sorted({fault.check for fault in get_faults(head)})
    return context.base_side.check(slot, planned, replace(request, checks=failed_checks))


def _list_held_back_checks(head: Result) -> list[str]:
    """List the checks that were skipped after an earlier one failed, unless the failure would make them meaningless."""
    failed = {fault.check for fault in get_faults(head)}
    if "accuracy" in failed and failed & _UNSTEADY_CHECKS:
        return []
    return [finding.check for finding in head.findings if finding.reason == Reason.AFTER_FAILURE]
