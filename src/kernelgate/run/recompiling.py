"""Finds kernels that are compiled again for each new size, a cost that timing with warm caches never shows."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from ..execution.worker_slot import WorkerSlot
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
        """The finding, for a timing result, that a constexpr makes this kernel compile again for each new size."""
        text = f"{self.kernel} is compiled again for each new {self.axis}, since {self.constexpr} is a constexpr."
        return Difference(DifferenceKind.RECOMPILES, text, self.kernel, [self.constexpr])

    @property
    def remark(self) -> str:
        """The report's sentence that a constexpr makes this operator's kernel compile again for each new size."""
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
    """Return the timing `result`, as a regression if the change makes kernels compile again for each input size.

    That is so if more constexpr arguments vary with the size in `case` than in `at_base`, the same case in `base`, the
    checkout of the merge base. Each such constexpr also gets a note in the report, whether or not it is new.
    """

    def probe_both_sides(slot: WorkerSlot, _: Case) -> tuple[list[_Recompilation], list[_Recompilation] | None]:
        """Find the constexpr arguments that make a kernel recompile for each input size, after and before the change.

        Return one list for the work tree and one for the merge base, found on the worker `slot`. The second is None if
        the first is empty, or if the case cannot be run at the base.
        """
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
    """Pick the benchmark cases with which to test whether a kernel is compiled again for each new input size.

    Return one for each operator and size parameter that its cases vary. It is the smallest case that leaves room to try
    a few sizes below its own, or if none does, the largest.
    """

    def preference(case: Case) -> tuple[bool, int, bool]:
        """Return a sort key that puts first the best case for testing whether a kernel recompiles for each size.

        That is the smallest case above a minimum size, or else the largest. Of equal sizes, it is the one that runs
        both the forward and the backward pass.
        """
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
    """Return a record of each constexpr argument that makes one of a case's kernels compile again for each input size.

    The case is called at three neighbouring sizes, and such a constexpr has another value in each call. Return None if
    one of the sizes cannot be run. The worker `slot` runs the calls in `tree`, a copy of the project.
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
