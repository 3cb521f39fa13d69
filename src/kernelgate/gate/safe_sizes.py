"""Fails a case whose offsets or grid go wrong at a size at which the base's do not."""

from collections.abc import Iterator

from ..execution.worker_slot import WorkerSlot
from ..judging.plan import PlannedCase
from ..judging.safe_sizes import fail_as_lowered, find_lowered_sizes
from ..judging.values import is_let_through
from ..records.result import Gap, Reason, Result
from ..run.safe_sizes import find_safe_sizes
from ..shortening import first_line
from .context import GateContext


def fail_lowered_safe_sizes(context: GateContext) -> Iterator[Result]:
    """Yield a failure for each passed case whose safe size the change lowers. It replaces the case's earlier result."""
    testbed = context.testbed

    def compare_with_base(slot: WorkerSlot, planned: PlannedCase) -> Result | None:
        """Grow the base's version of a case, and return the case's new result if the head is safe for less."""
        old, head = planned.for_base, testbed.results[planned.case.id]
        assert old
        base = find_safe_sizes(testbed, slot, old, context.base.tree)
        if base.answer is None:
            what = f"the safe size of {head.op} was not compared, as the base's is not known"
            testbed.notes.gaps.append(Gap(what, Reason.SIZE_UNKNOWN, first_line(base.result.message)))
            return None
        # A change cannot excuse itself by promising less, or by making the first promise.
        promises = [old.operator.max_elements, planned.case.operator.max_elements]
        ceiling = max(filter(None, promises)) if all(promises) else None
        lowered = find_lowered_sizes(head.safe_sizes, base.answer, ceiling)
        return fail_as_lowered(head, lowered, context.rules) if lowered else None

    limited = [planned for planned in context.plan if _may_be_lowered(context, planned)]
    yield from filter(None, testbed.map_on_workers("growing the base", compare_with_base, limited))


def _may_be_lowered(context: GateContext, planned: PlannedCase) -> bool:
    """Return whether a case has passed, goes wrong at some size, and can be run at the base."""
    result = context.testbed.results.get(planned.case.id)
    if not result or not planned.at_base or not is_let_through(result):
        return False
    return any(size.is_fault for size in result.safe_sizes) and not context.find_base_obstacle(planned)
