"""An operator's `xfail`, `waive` and `loosen` entries, and the cases that each applies to."""

from collections.abc import Sequence
from typing import get_args

from ..records.case import Allowance, Device, Params
from .grid import matches, pattern
from .schema import Excuse, Loosening, OperatorEntry
from .validation import Mistake

_LOOSEST = 1e6


class Allowances:
    def __init__(self, entry: OperatorEntry, key: str) -> None:
        known = {name for table in entry.correctness for row in [table.grid, *(table.cases or [])] for name in row}
        lists: dict[str, Sequence[Excuse]] = {"xfail": entry.xfail, "waive": entry.waive, "loosen": entry.loosen}
        self._rules = {
            name: [_rule(each, known, f"{key}.{name}[{index}]") for index, each in enumerate(entries)]
            for name, entries in lists.items()
        }

    def of(self, name: str, params: Params) -> list[Allowance]:
        return [allowance for where, allowance in self._rules[name] if matches(where, params)]


def _rule(entry: Excuse, known: set[str], key: str) -> tuple[Params, Allowance]:
    if not entry.reason.strip():
        raise Mistake(f"{key}.reason", "expected a reason, which reports will show; got an empty string")
    factor = entry.factor if isinstance(entry, Loosening) else 1.0
    if not 1 <= factor <= _LOOSEST:
        raise Mistake(f"{key}.factor", f"expected a number from 1 to {_LOOSEST:g}, got {factor}")
    where = pattern(entry.where, known, f"{key}.where") if entry.where else {}
    devices = entry.devices or list(get_args(Device))
    return where, Allowance(entry.reason.strip(), getattr(entry, "check", None), factor, devices)
