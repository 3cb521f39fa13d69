"""Compares the speed of a gate's perf cases with the base's, and has their values judged."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from ..errors import UsageError
from ..execution.worker_slot import WorkerSlot
from ..judging.plan import Duty, PlannedCase
from ..records.baseline import Baseline
from ..records.result import BLOCKING, Reason, Result
from ..run.recompiling import apply_recompilation_check, pick_recompilation_probes
from ..run.timing import measure_ceilings, point_of
from .context import GateContext
from .pairing import OtherSide, PairedResult, prepare_pairing
from .perf_values import PerfValues, check_perf_values, verify_at_base


def compare_speed(context: GateContext) -> Iterator[Result]:
    """Time the pending perf cases against the base and yield their results, skipping operators that are incorrect."""
    failed_ops = _find_failed_operators(context)
    to_time = []
    for planned in context.pending(Duty.COMPARE):
        if planned.case.operator.name in failed_ops:
            message = "its operator failed a correctness case"
            skipped = context.testbed.result(planned.case, "skipped", message, reason=Reason.OPERATOR_FAILED)
            yield from context.judge(planned, None, skipped)
        else:
            to_time.append(planned)
    if to_time:
        yield from _time_and_judge(context, to_time)
        measure_ceilings(context.testbed, [planned.case for planned in to_time])


def _find_failed_operators(context: GateContext) -> set[str]:
    """Return the names of the operators that have a blocking result for a correctness case."""
    testbed = context.testbed
    case_ids = {case.id for case in testbed.cases if case.kind == "correctness"}
    return {result.op for result in testbed.results.values() if result.id in case_ids and result.verdict in BLOCKING}


def _time_and_judge(context: GateContext, plan: Sequence[PlannedCase]) -> Iterator[Result]:
    """Time perf cases on both sides, then probe for recompilation and check values where needed, and yield results."""
    base = context.base
    obstacles = {}
    for planned in plan:
        if obstacle := context.find_base_obstacle(planned):
            obstacles[planned.case.id] = obstacle
    stored_decides = bool(context.survey.files_with_changed_pins) and not base.python
    other = OtherSide(base.tree, _load_base_baseline(context), stored_decides, obstacles)
    pairing = prepare_pairing(context.testbed, plan, other)
    points_to_probe = {point_of(case) for case in pick_recompilation_probes(planned.case for planned in plan)}
    # Whatever else runs on the device must wait until all is timed.
    waiting = []
    for paired in pairing.time_cases():
        context.machine_works |= paired.head.measurement is not None
        if context.is_skip_hiding_import_error(paired.planned, paired.head):
            yield from context.judge_import(paired.planned)
        elif (
            _may_be_probed(paired, points_to_probe)
            or _needs_value_check(context, paired)
            or _is_failing_new_case(paired)
        ):
            waiting.append(paired)
        else:
            yield from context.judge(paired.planned, paired.base, paired.head)
    pairing.note_discarded_turns()
    yield from _judge_with_values(context, _probe_recompilation(context, waiting, points_to_probe), obstacles)


def _load_base_baseline(context: GateContext) -> Baseline:
    """Load the base's stored baseline under the head's case ids, since the change may have rewritten its own."""
    try:
        stored = context.testbed.baseline_files(context.base.root).load()
    except UsageError as error:
        why = str(error).replace(f"{context.base.root}/", "")
        context.testbed.notes.remarks.append(f"The base's baseline is not used: {why}")
        return {}
    return {new: stored[old] for new, old in context.revisions.stored_ids.items() if old in stored}


def _may_be_probed(paired: PairedResult, points_to_probe: set[str]) -> bool:
    """Return whether a timed case can be used to test if its kernels are compiled again for each new input size.

    It can if the head launched a Triton kernel in `paired`, its timing results, and its id without the forward or
    backward mode is in `points_to_probe`.
    """
    measurement = paired.head.measurement
    if not measurement or point_of(paired.planned.case) not in points_to_probe:
        return False
    return any(kernel.code for kernel in measurement.kernels)


def _needs_value_check(context: GateContext, paired: PairedResult) -> bool:
    """Return whether a measured case's values must be checked: they differ from the base's, or the gate is strict.

    Outputs that agree with the base's in every bit are no worse than the base's, which is all that is otherwise asked.
    """
    return paired.head.measurement is not None and (not paired.has_same_outputs or bool(context.strict_because))


def _is_failing_new_case(paired: PairedResult) -> bool:
    """Return whether the head fails a perf case that the change adds to an existing operator."""
    return paired.head.verdict == "failed" and paired.planned.backported is not None


def _probe_recompilation(
    context: GateContext, waiting: list[PairedResult], points_to_probe: set[str]
) -> list[PairedResult]:
    """Test whether kernels are compiled again for each new input size, and return `waiting` with the findings added.

    `waiting` holds both sides' results of timed cases. One case is tested for each series of sizes, from those whose id
    without the forward or backward mode is in `points_to_probe`.
    """
    candidates = [paired.planned.case for paired in waiting if _may_be_probed(paired, points_to_probe)]
    chosen = {case.id for case in pick_recompilation_probes(candidates)}
    amended = []
    for paired in waiting:
        planned = paired.planned
        if planned.case.id in chosen:
            head = apply_recompilation_check(
                context.testbed, paired.head, planned.case, planned.at_base, context.base.tree
            )
            paired = dataclasses.replace(paired, head=head)
        amended.append(paired)
    return amended


def _judge_with_values(
    context: GateContext, waiting: list[PairedResult], obstacles: Mapping[str, Result]
) -> Iterator[Result]:
    """Check the outputs of timed cases where that is needed, and yield each case's final result.

    `waiting` holds both sides' timing results for each case. `obstacles` holds, by case id, the error results that say
    why the base cannot be run.
    """
    values = _check_values_by_point(context, waiting, obstacles)
    for paired in waiting:
        planned, point = paired.planned, point_of(paired.planned.case)
        base = values[point].base if _is_failing_new_case(paired) else paired.base
        for result in context.judge(planned, base, paired.head):
            if _needs_value_check(context, paired):
                result = values[point].apply_to(planned, result, context.rules)
            yield result


def _check_values_by_point(
    context: GateContext, waiting: list[PairedResult], obstacles: Mapping[str, Result]
) -> dict[str, PerfValues]:
    """Check the values of the perf cases that need it, once for each set of inputs, and return the outcomes.

    Cases that differ only in being forward or backward share their inputs, and the outcomes are keyed by their id
    without that mode. `obstacles` holds, by case id, the results that say why the base cannot be run.
    """
    testbed, base_side = context.testbed, context.base_side
    by_point: dict[str, PairedResult] = {}
    # The last case of a point speaks for it: one whose outputs differ, and of those, one with gradients.
    for paired in sorted(waiting, key=lambda pair: (not pair.has_same_outputs, pair.planned.case.mode != "forward")):
        if _needs_value_check(context, paired) or _is_failing_new_case(paired):
            by_point[point_of(paired.planned.case)] = paired

    def check_point(slot: WorkerSlot, point: str) -> tuple[str, PerfValues]:
        """Check the outputs for one set of inputs, whose id is `point`, and return that id with the outcome."""
        paired = by_point[point]
        planned, obstacle = paired.planned, obstacles.get(paired.planned.case.id)
        if _is_failing_new_case(paired):
            return point, PerfValues(base=obstacle or verify_at_base(testbed, base_side, slot, planned, is_whole=False))
        return point, check_perf_values(testbed, base_side, slot, planned, obstacle, paired.has_same_outputs)

    return dict(testbed.map_on_workers("judging the values of perf cases", check_point, list(by_point), alone=True))
