"""Compares the speed of a gate's perf cases with the base's, and has their values judged."""

import dataclasses
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ..errors import UsageError
from ..execution.pool import WorkerSlot
from ..judging.plan import Owed
from ..records.baseline import Baseline
from ..records.result import BLOCKING, Reason, Result
from ..run.recompiling import probed, with_recompiling
from ..run.timing import measure_ceilings, point_of
from .context import Context
from .pairing import OtherSide, Paired, Pairing
from .perf_values import PerfValues, perf_values, verify_at_base
from .revisions import Revisions


def compare_speed(context: Context, plan: Sequence[Owed], revisions: Revisions) -> Iterator[Result]:
    testbed, base = context.testbed, context.base
    checks = {case.id for case in testbed.cases if case.kind == "correctness"}
    wrong = {result.op for result in testbed.results.values() if result.id in checks and result.verdict in BLOCKING}
    for owed in plan:
        if owed.case.operator.name in wrong:
            skipped = testbed.result(owed.case, "skipped", "its operator failed a correctness case")
            yield from context.judge(owed, None, replace(skipped, reason=Reason.OPERATOR_FAILED))
    plan = [owed for owed in plan if owed.case.operator.name not in wrong]
    if not plan:
        return

    obstacles = {owed.case.id: obstacle for owed in plan if (obstacle := context.obstacle(owed))}
    stored_decides = bool(context.survey.changed_pins) and not base.python
    pairing = Pairing(testbed, plan, OtherSide(base.tree, _stored(context, revisions), stored_decides, obstacles))
    points_to_probe = {point_of(case) for case in probed(owed.case for owed in plan)}
    # Whatever else runs on the device must wait until all is timed.
    waiting = []
    for paired in pairing.evidence():
        context.machine_works |= paired.head.measurement is not None
        is_probed = point_of(paired.owed.case) in points_to_probe and _launches_triton(paired.head)
        if context.does_not_import(paired.owed, paired.head):
            yield from context.judge_import(paired.owed)
        elif is_probed or _needs_its_values_judged(context, paired) or _fails_as_a_new_case(paired):
            waiting.append(paired)
        else:
            yield from context.judge(paired.owed, paired.base, paired.head)
    pairing.note_discarded()
    yield from _finish(context, _with_recompiling(context, waiting, points_to_probe), obstacles)
    measure_ceilings(testbed, [owed.case for owed in plan])


def _stored(context: Context, revisions: Revisions) -> Baseline:
    """Load the base's baseline, since the change may have rewritten its own."""
    try:
        stored = context.testbed.baseline_files(context.base.root).load()
    except UsageError as error:
        why = str(error).replace(f"{context.base.root}/", "")
        context.testbed.notes.remarks.append(f"The base's baseline is not used: {why}")
        return {}
    return {new: stored[old] for new, old in revisions.stored_ids.items() if old in stored}


def _launches_triton(head: Result) -> bool:
    return bool(head.measurement and any(kernel.code for kernel in head.measurement.kernels))


def _needs_its_values_judged(context: Context, paired: Paired) -> bool:
    """Outputs that agree with the base's in every bit are no worse than the base's, which is all that is asked."""
    return paired.head.measurement is not None and (not paired.is_same or bool(context.strict_because))


def _fails_as_a_new_case(paired: Paired) -> bool:
    return paired.head.verdict == "failed" and paired.owed.backported is not None


def _with_recompiling(context: Context, waiting: list[Paired], points: set[str]) -> list[Paired]:
    candidates = [it.owed.case for it in waiting if point_of(it.owed.case) in points and _launches_triton(it.head)]
    chosen = {case.id for case in probed(candidates)}
    result = []
    for paired in waiting:
        if paired.owed.case.id in chosen:
            case, at_base = paired.owed.case, paired.owed.at_base
            head = with_recompiling(context.testbed, paired.head, case, at_base, context.base.tree)
            paired = dataclasses.replace(paired, head=head)
        result.append(paired)
    return result


def _finish(context: Context, waiting: list[Paired], obstacles: dict[str, Result]) -> Iterator[Result]:
    """Judge the values, once for each point, and then each case."""
    testbed, base_side = context.testbed, context.base_side
    by_point: dict[str, Paired] = {}
    # The last of a point speaks for it: one whose outputs differ, and of those, one with gradients.
    for paired in sorted(waiting, key=lambda it: (not it.is_same, it.owed.case.mode != "forward")):
        if _needs_its_values_judged(context, paired) or _fails_as_a_new_case(paired):
            by_point[point_of(paired.owed.case)] = paired

    def examine(slot: WorkerSlot, point: str) -> tuple[str, PerfValues]:
        paired = by_point[point]
        owed, obstacle = paired.owed, obstacles.get(paired.owed.case.id)
        if _fails_as_a_new_case(paired):
            return point, PerfValues(base=obstacle or verify_at_base(testbed, base_side, slot, owed, is_whole=False))
        return point, perf_values(testbed, base_side, slot, owed, obstacle, paired.is_same)

    values = dict(testbed.each("judging the values of perf cases", examine, list(by_point), alone=True))
    for paired in waiting:
        owed = paired.owed
        base = values[point_of(owed.case)].base if _fails_as_a_new_case(paired) else paired.base
        for result in context.judge(owed, base, paired.head):
            if _needs_its_values_judged(context, paired):
                result = values[point_of(owed.case)].applied_to(owed, result, context.rules)
            yield result
