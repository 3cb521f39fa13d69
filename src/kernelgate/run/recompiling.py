"""Flags a kernel that is compiled again for each new size, which a sweep over warm caches never feels."""

from msgspec.structs import replace

from ..execution.pool import WorkerSlot
from ..manifest.values import case_id
from ..records.case import Case
from ..records.requests import ListLaunches
from .target import Target

# Sizes this far below a sweep's own share their tile size and their alignment, so they should share their code.
_STEPS = (1, 3, 5)
_SMALLEST_SIZE = 16


def note_recompiling(target: Target, cases: list[Case]) -> None:
    timed = {result.id for result in target.results.values() if result.measurement and result.measurement.kernels}
    smallest: dict[tuple[str, str], Case] = {}
    sized = [
        (size, case) for case in cases if type(size := case.params.get(case.axis or "")) is int and case.id in timed
    ]
    for size, case in sorted(sized, key=lambda pair: (pair[0], pair[1].mode != "full")):
        if size >= _SMALLEST_SIZE:
            smallest.setdefault((case.operator.name, str(case.axis)), case)

    def probe(slot: WorkerSlot, case: Case) -> list[str]:
        axis, seen = str(case.axis), []
        for step in _STEPS:
            params = case.params | {axis: case.params[axis] - step}
            neighbour = replace(case, params=params, id=case_id(case.operator.name, params, case.mode))
            seen.append(
                {each.name: each.constants for each in slot.run(ListLaunches(neighbour, target.seed)).answer or []}
            )
        return [
            f"{case.operator.name}: {name} is compiled again for each new {axis}, since {key} is a constexpr."
            for name, constants in seen[0].items()
            for key in constants
            if len({each[name].get(key) for each in seen if name in each}) == len(_STEPS)
        ]

    for notes in target.pool.alone(probe, list(smallest.values())):
        target.notes.remarks.extend(notes)
