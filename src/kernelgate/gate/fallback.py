"""Notices a case for which the base runs the project's own kernels, and the change runs none."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ..execution.pool import WorkerSlot
from ..judging.plan import Owed
from ..judging.values import has_passed_without_kernels, with_fallback
from ..records.case import Kind
from ..records.requests import DigestOutputs
from ..records.result import Result
from ..records.tree import Tree
from .context import Context


def fallbacks(context: Context, plan: Sequence[Owed], kind: Kind) -> Iterator[Result]:
    """Yield a second result for each case of this kind that has passed by falling back."""
    testbed = context.testbed
    suspects = [
        owed
        for owed in plan
        if owed.at_base and owed.case.kind == kind and not owed.case.test_file and owed.case.id in testbed.results
        if has_passed_without_kernels(testbed.results[owed.case.id]) and not context.obstacle(owed)
    ]

    def launched(slot: WorkerSlot, owed: Owed, tree: Tree | None) -> list[str]:
        case = owed.at_base if tree and owed.at_base else owed.case
        return slot.run(DigestOutputs(case, testbed.seed, lines=[]), tree).result.launched

    def at_base(slot: WorkerSlot, owed: Owed) -> tuple[Owed, list[str]]:
        return owed, launched(slot, owed, context.base.tree)

    confirmed_ops: set[str] = set()
    for owed, kernels in list(testbed.each("listing the base's launches", at_base, suspects, alone=kind == "perf")):
        lost = _lost_code(context, owed, kernels)
        if lost and kernels and testbed.pool.kind.needs_gpu and owed.case.operator.name not in confirmed_ops:
            # A library that keeps its own launchers may be seen only at its first launch in a process.
            testbed.pool.stop()
            if any(testbed.pool.alone(lambda slot, it: launched(slot, it, None), [owed])):
                continue
        if lost:
            confirmed_ops.add(owed.case.operator.name)
            yield with_fallback(testbed.results[owed.case.id], lost, context.rules)


def _lost_code(context: Context, owed: Owed, kernels: list[str]) -> list[str]:
    """Name the kernels or the compiled libraries that the base used, unless a library has taken their place."""
    footprint = context.survey.footprints.get(owed.case.operator.name)
    if not footprint or not owed.at_base:
        return kernels
    at_base = context.survey.loading_at_base(owed.at_base).answer
    ours, theirs = (_own_libraries(side.kernel.binaries if side else set()) for side in (footprint, at_base))
    if ours - theirs:
        return []
    return kernels if ours else [*kernels, *theirs]


def _own_libraries(paths: set[str]) -> set[str]:
    return {path for path in paths if not Path(path).is_absolute()}
