"""Lists what a change owes: for each case, what must be shown before the gate may pass."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ..records.case import Case


class Duty(Enum):
    # The change cannot affect the case.
    NOTHING = auto()
    # The operator runs only on another kind of device, so it must import, at least.
    IMPORT = auto()
    CHECK = auto()
    COMPARE = auto()


@dataclass(frozen=True)
class Owed:
    case: Case
    duty: Duty
    # The base's version of the case, if it has one.
    at_base: Case | None = None


def unit_of(case: Case) -> str:
    """Name what is selected as a whole: a case's operator, or its file of tests."""
    return case.id if case.test_file else case.operator.name


def make_plan(
    cases: Sequence[Case], elsewhere: Sequence[Case], at_base: Mapping[str, Case], affected: Collection[str]
) -> list[Owed]:
    """Give each case its duty. Those of `elsewhere` run only on another device, and `affected` names units."""

    def duty(case: Case) -> Duty:
        if unit_of(case) not in affected:
            return Duty.NOTHING
        return Duty.CHECK if case.kind == "correctness" else Duty.COMPARE

    here = set(map(unit_of, cases))
    absent = {unit_of(case): case for case in reversed(elsewhere) if unit_of(case) not in here}
    plan = [Owed(case, duty(case), at_base.get(case.id)) for case in cases]
    # Without any case here, those that are not affected are listed too, so that the run says why it is empty.
    absent = {unit: case for unit, case in absent.items() if unit in affected or not cases}
    return plan + [
        Owed(it, Duty.IMPORT if unit in affected else Duty.NOTHING, at_base.get(it.id)) for unit, it in absent.items()
    ]
