"""Picks the cases that a command was asked for."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ..errors import UsageError, suggest
from ..records.case import Case, Device, Kind


@dataclass(frozen=True)
class Selection:
    kinds: Collection[Kind]
    ops: Collection[str] = ()
    ids: Collection[str] = ()
    nightly: bool = False

    def pick(self, cases: Iterable[Case]) -> list[Case]:
        return [
            case
            for case in cases
            if case.kind in self.kinds
            and (not self.ops or case.operator.name in self.ops)
            and (case.id in self.ids if self.ids else self.nightly or case.tier != "nightly")
        ]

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


def on_device(cases: Iterable[Case], device: Device) -> list[Case]:
    """Keep each case once: where tables overlap, the first that allows the device speaks for it."""
    first: dict[str, Case] = {}
    for case in cases:
        if device in case.devices:
            first.setdefault(case.id, case)
    return list(first.values())
