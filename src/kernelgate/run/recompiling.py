"""Flags a kernel that is compiled again for each new size, which a sweep over warm caches never feels."""

from collections.abc import Iterable

from msgspec.structs import replace

from ..execution.pool import WorkerSlot
from ..judging.speed import judged
from ..manifest.values import case_id
from ..records.case import Case
from ..records.measurement import Summary
from ..records.requests import ListLaunches
from ..records.result import Comparison, Result
from ..records.tree import Tree
from .testbed import Testbed

# Sizes this far below a sweep's own share their tile size and their alignment, so they should share their code.
_STEPS = (1, 3, 5)
_SMALLEST_SIZE = 16


def note_recompiling(testbed: Testbed, cases: list[Case]) -> None:
    timed = {result.id for result in testbed.results.values() if result.measurement and result.measurement.kernels}
    for causes in testbed.pool.alone(
        lambda slot, it: _causes(testbed, slot, it), probed(it for it in cases if it.id in timed)
    ):
        testbed.notes.remarks.extend(causes or [])


def with_recompiling(testbed: Testbed, result: Result, case: Case, at_base: Case | None, base: Tree) -> Result:
    """Note each of a case's kernels that recompiles, and make it regress if one did not at the base."""

    def probe(slot: WorkerSlot, _: Case) -> tuple[list[str], list[str] | None]:
        now = _causes(testbed, slot, case) or []
        return now, _causes(testbed, slot, at_base, base) if now and at_base else None

    [(now, before)] = testbed.pool.alone(probe, [case])
    testbed.notes.remarks.extend(now)
    if before is None or len(now) <= len(before) or not result.comparisons:
        return result
    counted = Comparison("recompiles", Summary.exactly(len(before)), Summary.exactly(len(now)), "regressed", 0.0)
    causes = [cause.partition(": ")[2] for cause in now if cause not in before]
    return judged(replace(result, message=""), [*result.comparisons, counted], [*causes, *result.causes])


def probed(cases: Iterable[Case]) -> list[Case]:
    """Pick a case for each operator's sweep: the smallest that has room below it, or else the largest."""
    sized = [(size, case) for case in cases if type(size := case.params.get(case.axis or "")) is int]
    smallest: dict[tuple[str, str], Case] = {}
    for _, case in sorted(
        sized, key=lambda it: (it[0] < _SMALLEST_SIZE, abs(it[0] - _SMALLEST_SIZE), it[1].mode != "full")
    ):
        smallest.setdefault((case.operator.name, str(case.axis)), case)
    return list(smallest.values())


def _causes(testbed: Testbed, slot: WorkerSlot, case: Case, tree: Tree | None = None) -> list[str] | None:
    """Name each constant that differs between three neighbouring sizes. None if they cannot all be run."""
    axis, seen = str(case.axis), []
    for step in _STEPS:
        params = case.params | {axis: max(case.params.get(axis, 0), _SMALLEST_SIZE) - step}
        neighbour = replace(case, params=params, id=case_id(case.operator.name, params, case.mode))
        if (launches := slot.run(ListLaunches(neighbour, testbed.seed), tree).answer) is None:
            return None
        if not launches:
            return []
        seen.append({each.name: each.constants for each in launches})
    return [
        f"{case.operator.name}: {name} is compiled again for each new {axis}, since {key} is a constexpr."
        for name, constants in seen[0].items()
        for key in constants
        if len({each[name].get(key) for each in seen if name in each}) == len(_STEPS)
    ]
