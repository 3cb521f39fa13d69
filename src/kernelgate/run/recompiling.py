"""Finds kernels that are compiled again for each new size, a cost that timing with warm caches never shows."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from ..execution.pool import WorkerSlot
from ..judging.speed import apply_comparisons
from ..manifest.values import case_id
from ..records.case import Case
from ..records.differences import Difference, DifferenceKind
from ..records.measurement import Summary
from ..records.requests import ListLaunches
from ..records.result import Comparison, Result
from ..records.tree import Tree
from .testbed import Testbed

# Sizes this far below a sweep's own share their tile size and their alignment, so they should share their code.
_SIZE_OFFSETS = (1, 3, 5)
_SMALLEST_SIZE = 16


@dataclass(frozen=True)
class _Recompilation:
    """A constexpr argument of a kernel that takes another value for each size along an operator's sweep axis."""

    op: str
    kernel: str
    axis: str
    constexpr: str

    @property
    def difference(self) -> Difference:
        """The record that names the kernel and the constexpr, for a result of the operator."""
        text = f"{self.kernel} is compiled again for each new {self.axis}, since {self.constexpr} is a constexpr."
        return Difference(DifferenceKind.RECOMPILES, text, self.kernel, [self.constexpr])

    @property
    def remark(self) -> str:
        """The sentence that names the operator, the kernel and the constexpr, for the run's notes."""
        return f"{self.op}: {self.difference.text}"


def note_recompiling(testbed: Testbed, cases: list[Case]) -> None:
    """Add a note to the run for each kernel of the timed cases that is compiled again for every new size."""
    timed = {result.id for result in testbed.results.values() if result.measurement and result.measurement.kernels}
    probes = pick_recompilation_probes(case for case in cases if case.id in timed)
    for recompilations in testbed.pool.map_exclusive(
        lambda slot, case: _find_recompilations(testbed, slot, case), probes
    ):
        testbed.notes.remarks.extend(recompilation.remark for recompilation in recompilations or [])


def apply_recompilation_check(testbed: Testbed, result: Result, case: Case, at_base: Case | None, base: Tree) -> Result:
    """Return `result`, as a regression if the case has more constexprs that recompile for each size than at the base.

    Each such constexpr also gets a note in the run, whether or not it is new.
    """

    def probe_both_sides(slot: WorkerSlot, _: Case) -> tuple[list[_Recompilation], list[_Recompilation] | None]:
        """Return the head's recompilations, and the base's, which are None if they are not needed or not known."""
        in_head = _find_recompilations(testbed, slot, case) or []
        if not in_head or not at_base:
            return in_head, None
        return in_head, _find_recompilations(testbed, slot, at_base, base)

    [(now, before)] = testbed.pool.map_exclusive(probe_both_sides, [case])
    testbed.notes.remarks.extend(recompilation.remark for recompilation in now)
    if before is None or len(now) <= len(before) or not result.comparisons:
        return result
    comparison = Comparison("recompiles", Summary.exactly(len(before)), Summary.exactly(len(now)), "regressed", 0.0)
    differences = [recompilation.difference for recompilation in now if recompilation not in before]
    return apply_comparisons(
        replace(result, message=""), [*result.comparisons, comparison], differences + result.differences
    )


def pick_recompilation_probes(cases: Iterable[Case]) -> list[Case]:
    """Pick the one case of each operator's sweep at which to look for recompilation.

    It is the smallest case that leaves room for probes below its size, or if none does, the largest.
    """

    def preference(case: Case) -> tuple[bool, int, bool]:
        """Return a sort key that puts the best case to probe first. Of equal sizes, that is the full pass."""
        size = case.params[case.axis or ""]
        return size < _SMALLEST_SIZE, abs(size - _SMALLEST_SIZE), case.mode != "full"

    sized = [case for case in cases if type(case.params.get(case.axis or "")) is int]
    chosen: dict[tuple[str, str], Case] = {}
    for case in sorted(sized, key=preference):
        chosen.setdefault((case.operator.name, str(case.axis)), case)
    return list(chosen.values())


def _find_recompilations(
    testbed: Testbed, slot: WorkerSlot, case: Case, tree: Tree | None = None
) -> list[_Recompilation] | None:
    """Call a case at three neighbouring sizes, and return the constexprs that have another value in each call.

    Return None if one of the sizes cannot be run.
    """
    op, axis = case.operator.name, str(case.axis)
    constants_by_size = []
    for offset in _SIZE_OFFSETS:
        params = case.params | {axis: max(case.params.get(axis, 0), _SMALLEST_SIZE) - offset}
        neighbour = replace(case, params=params, id=case_id(op, params, case.mode))
        launches = slot.run(ListLaunches(neighbour, testbed.seed), tree).answer
        if launches is None:
            return None
        if not launches:
            return []
        constants_by_size.append({launch.name: launch.constants for launch in launches})
    recompilations = []
    for kernel, constants in constants_by_size[0].items():
        for constexpr in constants:
            values = {by_kernel[kernel].get(constexpr) for by_kernel in constants_by_size if kernel in by_kernel}
            if len(values) == len(_SIZE_OFFSETS):
                recompilations.append(_Recompilation(op, kernel, axis, constexpr))
    return recompilations
