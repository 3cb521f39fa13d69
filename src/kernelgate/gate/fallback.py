"""Fails a case for which the base runs the project's own kernels and the head has fallen back to none."""

from collections.abc import Iterator
from pathlib import Path

from ..execution.worker_slot import WorkerSlot
from ..judging.plan import PlannedCase
from ..judging.values import fail_as_fallback, has_passed_without_kernels
from ..records.case import Case, Kind
from ..records.requests import DigestOutputs
from ..records.result import Result
from ..records.tree import Footprint, Tree
from .context import GateContext


def fail_correctness_fallbacks(context: GateContext) -> Iterator[Result]:
    """Yield a failure for each passed correctness case that launches no project kernel, where the base launched one.

    The code has then probably fallen back to plain PyTorch. The new result replaces the case's earlier one.
    """
    return _fail_fallbacks(context, "correctness")


def fail_perf_fallbacks(context: GateContext) -> Iterator[Result]:
    """Yield a failure for each passed perf case that launches no project kernel, where the base launched one.

    The code has then probably fallen back to plain PyTorch. The new result replaces the case's earlier one.
    """
    return _fail_fallbacks(context, "perf")


def _fail_fallbacks(context: GateContext, kind: Kind) -> Iterator[Result]:
    """Yield a failure for each passed case that has stopped using the project's kernels, as by falling back to torch.

    Cases of this `kind`, "correctness" or "perf", that launched no kernel are called at the base to see if they did.
    """
    testbed = context.testbed
    suspects = [planned for planned in context.plan if planned.case.kind == kind and _may_fall_back(context, planned)]

    def list_launches(slot: WorkerSlot, case: Case, tree: Tree | None = None) -> list[str]:
        """Call a case once with the code in `tree`, by default the head's, and name the kernels that it launched."""
        return slot.run(DigestOutputs(case, testbed.seed, lines=[]), tree).result.launched

    def list_base_launches(slot: WorkerSlot, planned: PlannedCase) -> tuple[PlannedCase, list[str]]:
        """Return a planned case with the names of the kernels that the base's version of it launches."""
        assert planned.at_base
        return planned, list_launches(slot, planned.at_base, context.base.tree)

    base_launches = list(
        testbed.map_on_workers("listing the base's launches", list_base_launches, suspects, alone=kind == "perf")
    )
    confirmed_ops: set[str] = set()
    for planned, kernels in base_launches:
        case = planned.case
        lost = _list_lost_code(context, planned, kernels)
        if not lost:
            continue
        if kernels and testbed.pool.kind.needs_gpu and case.operator.name not in confirmed_ops:
            # A library that keeps its own launchers may be seen only at its first launch in a process.
            testbed.pool.stop()
            if any(testbed.pool.map_exclusive(list_launches, [case])):
                continue
        confirmed_ops.add(case.operator.name)
        yield fail_as_fallback(testbed.results[case.id], lost, context.rules)


def _may_fall_back(context: GateContext, planned: PlannedCase) -> bool:
    """Return whether a case has passed without launching a kernel, and the base can show whether it used to."""
    result = context.testbed.results.get(planned.case.id)
    if not result or not planned.at_base or planned.case.test_file:
        return False
    return has_passed_without_kernels(result) and not context.find_base_obstacle(planned)


def _list_lost_code(context: GateContext, planned: PlannedCase, base_kernels: list[str]) -> list[str]:
    """List the kernels and compiled libraries that the base uses for a case and the head no longer does.

    `base_kernels` names those that the base launched, where the head launched none. The list is empty if the head loads
    a new library, to which the work may have moved.
    """
    footprint = context.survey.footprints.get(planned.case.operator.name)
    if not footprint or not planned.at_base:
        return base_kernels
    head_libraries = _project_libraries(footprint)
    base_libraries = _project_libraries(context.obstacles.import_at_base(planned.at_base).answer)
    if head_libraries - base_libraries:
        return []
    if head_libraries:
        return base_kernels
    return [*base_kernels, *base_libraries]


def _project_libraries(footprint: Footprint | None) -> set[str]:
    """Return the compiled libraries inside the project that a kernel was seen to load."""
    if not footprint:
        return set()
    return {path for path in footprint.kernel.binaries if not Path(path).is_absolute()}
