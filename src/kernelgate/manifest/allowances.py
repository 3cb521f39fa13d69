"""The manifest's exceptions, each with its reason: `xfail`, `waive`, `loosen`, `[[accept]]` and `[[unguarded]]`."""

from collections.abc import Sequence

from msgspec.structs import asdict

from ..records.case import Acceptance, Allowance, Device, Params, Unguarded, matches
from .grid import pattern
from .schema import Document, Excuse, Loosening, OperatorEntry, Thresholds
from .validation import Mistake

_LOOSEST = 1e6


class Allowances:
    def __init__(self, entry: OperatorEntry, key: str, devices: list[Device], is_adopted: bool = False) -> None:
        """Read an entry's exceptions. The keys of an adopted operator's cases are not known until its tests run."""
        known = {
            name
            for table in (*entry.correctness, *entry.explored, *entry.perf)
            for row in [table.grid, *(table.cases or [])]
            for name in row
        }
        lists: dict[str, Sequence[Excuse]] = {"xfail": entry.xfail, "waive": entry.waive, "loosen": entry.loosen}
        if is_adopted:
            known |= {name for entries in lists.values() for excuse in entries for name in excuse.where}
        self._rules = {
            name: [_rule(each, known, f"{key}.{name}[{index}]", devices) for index, each in enumerate(entries)]
            for name, entries in lists.items()
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Allowances) and self._rules == other._rules

    def of(self, name: str, params: Params) -> list[Allowance]:
        return [allowance for where, allowance in self._rules[name] if matches(where, params)]


def acceptances(document: Document) -> list[Acceptance]:
    """Read the `[[accept]]` entries. A spent one may outlive its operator and its keys, so neither is looked up."""
    found = []
    for index, entry in enumerate(document.accept):
        key = f"accept[{index}]"
        up_to = fractions(entry.up_to, f"{key}.up_to")
        if bool(entry.op) == bool(entry.paths):
            raise Mistake(key, "expected either `op`, an operator's name, or `paths`, files with kernels")
        if entry.paths and (up_to or entry.where):
            raise Mistake(key, "`up_to` and `where` belong to an entry with `op`, and not to one with `paths`")
        if entry.op and not up_to and not entry.weakens:
            raise Mistake(key, "expected `up_to`, such as { device_time = 0.1 }, or `weakens`")
        where = pattern(entry.where, set(entry.where), f"{key}.where") if entry.where else {}
        found.append(Acceptance(entry.op, _reason(entry.reason, key), where, up_to, entry.weakens, entry.paths))
    return found


def unguarded(document: Document) -> list[Unguarded]:
    return [
        Unguarded(entry.paths, _reason(entry.reason, f"unguarded[{index}]"))
        for index, entry in enumerate(document.unguarded)
    ]


def fractions(table: Thresholds | None, key: str) -> dict[str, float]:
    given = {name: value for name, value in asdict(table).items() if value is not None} if table else {}
    for name, value in given.items():
        if not 0 <= value <= _LOOSEST:
            raise Mistake(
                f"{key}.{name}", f"expected a fraction from 0 to {_LOOSEST:g}, such as 0.05 for 5%; got {value}"
            )
    return given


def _reason(text: str, key: str) -> str:
    if not text.strip():
        raise Mistake(f"{key}.reason", "expected a reason, which reports will show; got an empty string")
    return text.strip()


def _rule(entry: Excuse, known: set[str], key: str, devices: list[Device]) -> tuple[Params, Allowance]:
    factor = entry.factor if isinstance(entry, Loosening) else 1.0
    if not 1 <= factor <= _LOOSEST:
        raise Mistake(f"{key}.factor", f"expected a number from 1 to {_LOOSEST:g}, got {factor}")
    where = pattern(entry.where, known, f"{key}.where") if entry.where else {}
    return where, Allowance(_reason(entry.reason, key), getattr(entry, "check", None), factor, entry.devices or devices)
