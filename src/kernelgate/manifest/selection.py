"""Picks the cases that a command was asked for."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from ..errors import UsageError, suggest
from ..records.case import Case, Device, Kind


@dataclass(frozen=True)
class Selection:
    """The filters by which a command chooses cases. An empty `ops` or `ids` does not filter."""

    kinds: Collection[Kind]
    ops: Collection[str] = ()
    ids: Collection[str] = ()
    # Whether nightly cases are included.
    nightly: bool = False
    # Whether an operator that has only nightly cases for a device gets the smallest of them.
    every_operator: bool = False

    def pick(self, cases: Iterable[Case]) -> list[Case]:
        """Return the cases that pass the filters. A case that is named by its id passes even if it is nightly."""
        wanted = [
            case for case in cases if case.kind in self.kinds and (not self.ops or case.operator.name in self.ops)
        ]
        if self.ids:
            return [case for case in wanted if case.id in self.ids]
        if self.nightly:
            return wanted
        usual = [case for case in wanted if case.tier != "nightly"]
        if self.every_operator:
            return usual + _pick_smallest_nightly(wanted, usual)
        return usual

    def require(self, cases: list[Case]) -> list[Case]:
        """Return the cases that pass the filters.

        Raise UsageError if none does, or if a name or an id matches nothing.
        """
        names = {case.operator.name for case in cases}
        for op in self.ops:
            if op not in names:
                raise UsageError(f"--op: the manifest has no operator {op!r}; {suggest(op, names)}")
        picked = self.pick(cases)
        kinds = " or ".join(self.kinds)
        with_nightly = Selection(self.kinds, self.ops, nightly=True)
        if unknown := sorted(set(self.ids) - {case.id for case in picked}):
            known = [case.id for case in with_nightly.pick(cases)]
            raise UsageError(f"--case: no {kinds} case has the id {unknown[0]!r}; {suggest(unknown[0], known)}")
        if not picked:
            why = "all of them are nightly, so add --nightly" if with_nightly.pick(cases) else "the manifest has none"
            raise UsageError(f"no {kinds} case is selected: {why}")
        return picked


def size_sort_key(case: Case) -> tuple[bool, float]:
    """Return a sort key that orders cases by the product of their integer parameters, the smallest first.

    Cases with a size of 0 or 1 come last, since they hide any fault along that axis.
    """
    sizes = []
    for value in case.params.values():
        items = value if isinstance(value, list) else [value]
        sizes += [item for item in items if type(item) is int]
    return any(0 <= size <= 1 for size in sizes), math.prod(max(size, 1) for size in sizes)


def _pick_smallest_nightly(cases: list[Case], usual: list[Case]) -> list[Case]:
    """Return the nightly cases to add so that an operator which has only nightly cases on a device still runs there.

    `usual` are the `cases` that are not nightly. For each operator and device without one, the smallest correctness
    case and the smallest perf case are taken.
    """
    covered = {(case.operator.name, device) for case in usual for device in case.devices}
    smallest: dict[tuple[str, Device, Kind], Case] = {}
    for case in sorted(cases, key=size_sort_key):
        for device in case.devices:
            if (case.operator.name, device) not in covered:
                smallest.setdefault((case.operator.name, device, case.kind), replace(case, devices=[device]))
    return list(smallest.values())


def on_device(cases: Iterable[Case], device: Device) -> list[Case]:
    """Return the cases that may run on a device. Of several with the same id, only the first is kept."""
    first: dict[str, Case] = {}
    for case in cases:
        if device in case.devices:
            first.setdefault(case.id, case)
    return list(first.values())
