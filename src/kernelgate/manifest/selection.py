"""Picks the cases that a command was asked for."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from ..errors import UsageError, suggest
from ..records.case import Case, Device, Kind


@dataclass(frozen=True)
class Selection:
    kinds: Collection[Kind]
    ops: Collection[str] = ()
    ids: Collection[str] = ()
    nightly: bool = False
    # An operator that has only nightly cases for a device gets the smallest of them.
    every_operator: bool = False

    def pick(self, cases: Iterable[Case]) -> list[Case]:
        wanted = [
            case for case in cases if case.kind in self.kinds and (not self.ops or case.operator.name in self.ops)
        ]
        if self.ids:
            return [case for case in wanted if case.id in self.ids]
        if self.nightly:
            return wanted
        usual = [case for case in wanted if case.tier != "nightly"]
        return usual + _smallest_nightly(wanted, usual) if self.every_operator else usual

    def require(self, cases: list[Case]) -> list[Case]:
        """Pick cases as `pick` does, but refuse a name that matches nothing."""
        names = {case.operator.name for case in cases}
        for op in self.ops:
            if op not in names:
                raise UsageError(f"--op: the manifest has no operator {op!r}; {suggest(op, names)}")
        picked = self.pick(cases)
        kinds = " or ".join(self.kinds)
        for wanted in sorted(set(self.ids) - {case.id for case in picked}):
            known = [case.id for case in Selection(self.kinds, self.ops, nightly=True).pick(cases)]
            raise UsageError(f"--case: no {kinds} case has the id {wanted!r}; {suggest(wanted, known)}")
        if not picked:
            only_nightly = Selection(self.kinds, self.ops, nightly=True).pick(cases)
            why = "all of them are nightly, so add --nightly" if only_nightly else "the manifest has none"
            raise UsageError(f"no {kinds} case is selected: {why}")
        return picked


def size_of(case: Case) -> tuple[bool, float]:
    """Order cases from the smallest. Those with an axis of one come last, as they hide whatever lies along it."""
    values = [item for value in case.params.values() for item in (value if isinstance(value, list) else [value])]
    sizes = [value for value in values if type(value) is int]
    return any(0 <= size <= 1 for size in sizes), math.prod(max(size, 1) for size in sizes)


def _smallest_nightly(cases: list[Case], usual: list[Case]) -> list[Case]:
    """Pick a case of each kind for each device on which an operator has no usual case."""
    covered = {(case.operator.name, device) for case in usual for device in case.devices}
    smallest: dict[tuple[str, Device, Kind], Case] = {}
    for case in sorted(cases, key=size_of):
        for device in case.devices:
            if (case.operator.name, device) not in covered:
                smallest.setdefault((case.operator.name, device, case.kind), replace(case, devices=[device]))
    return list(smallest.values())


def on_device(cases: Iterable[Case], device: Device) -> list[Case]:
    """Keep each case once: where tables overlap, the first that allows the device speaks for it."""
    first: dict[str, Case] = {}
    for case in cases:
        if device in case.devices:
            first.setdefault(case.id, case)
    return list(first.values())
