"""Reads the manifest's exceptions: `xfail`, `waive`, `loosen`, `[[accept]]` and `[[unguarded]]`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import asdict

from ..records.case import Acceptance, Allowance, Device, Params, Unguarded, matches_pattern
from .grid import parse_pattern
from .schema import Document, Excuse, Loosening, OperatorEntry, Thresholds
from .validation import ManifestError

_LOOSEST = 1e6


class _AllowanceRule(NamedTuple):
    """An allowance, and the pattern of the parameters of the cases that it applies to."""

    where: Params
    allowance: Allowance


@dataclass(frozen=True)
class Allowances:
    """The `xfail`, `waive` and `loosen` entries of one operator."""

    xfail: list[_AllowanceRule]
    waive: list[_AllowanceRule]
    loosen: list[_AllowanceRule]

    def select(self, params: Params) -> dict[str, Any]:
        """Return the operator's exceptions that apply to a case with these parameters, as keyword arguments for `Case`.

        They are the lists `xfail` (expected failures), `waive` (waived checks) and `loosen` (wider tolerances).
        """
        lists = {"xfail": self.xfail, "waive": self.waive, "loosen": self.loosen}
        return {
            name: [rule.allowance for rule in rules if matches_pattern(rule.where, params)]
            for name, rules in lists.items()
        }


def read_allowances(entry: OperatorEntry, key: str, devices: list[Device], is_adopted: bool) -> Allowances:
    """Validate and return an operator's expected failures (`xfail`), waived checks and loosened tolerances.

    `entry` is the operator's table in the manifest, and `key` its dotted path, for errors. `devices` apply to a rule
    that names none. If the operator `is_adopted`, its cases come from tests, so a rule may name any parameter.
    """
    param_names: set[str] = set()
    for table in (*entry.correctness, *entry.explored, *entry.perf):
        param_names.update(table.grid, *(table.cases or []))
    if is_adopted:  # the parameters of its cases are not known until its tests run, so any name will do
        for excuse in (*entry.xfail, *entry.waive, *entry.loosen):
            param_names.update(excuse.where)

    def read_list(name: str, excuses: Sequence[Excuse]) -> list[_AllowanceRule]:
        """Read the entries of the operator's `xfail`, `waive` or `loosen` list."""
        return [
            _read_rule(excuse, param_names, f"{key}.{name}[{index}]", devices) for index, excuse in enumerate(excuses)
        ]

    return Allowances(
        read_list("xfail", entry.xfail), read_list("waive", entry.waive), read_list("loosen", entry.loosen)
    )


def read_acceptances(document: Document) -> list[Acceptance]:
    """Validate and return the manifest's `[[accept]]` entries, which declare regressions that are to be tolerated.

    An entry may outlive its operator and that operator's parameters, so neither is looked up.
    """
    found = []
    for index, entry in enumerate(document.accept):
        key = f"accept[{index}]"
        up_to = read_thresholds(entry.up_to, f"{key}.up_to")
        if bool(entry.op) == bool(entry.paths):
            raise ManifestError(key, "expected either `op`, an operator's name, or `paths`, files with kernels")
        if entry.paths and (up_to or entry.where):
            raise ManifestError(key, "`up_to` and `where` belong to an entry with `op`, and not to one with `paths`")
        if entry.op and not up_to and not entry.weakens:
            raise ManifestError(key, "expected `up_to`, such as { device_time = 0.1 }, or `weakens`")
        where = parse_pattern(entry.where, set(entry.where), f"{key}.where") if entry.where else {}
        found.append(Acceptance(entry.op, _require_reason(entry.reason, key), where, up_to, entry.weakens, entry.paths))
    return found


def read_unguarded(document: Document) -> list[Unguarded]:
    """Return the manifest's `[[unguarded]]` entries, which list files whose kernels are knowingly left unchecked.

    Raise a manifest error if one gives no reason.
    """
    return [
        Unguarded(entry.paths, _require_reason(entry.reason, f"unguarded[{index}]"))
        for index, entry in enumerate(document.unguarded)
    ]


def read_thresholds(table: Thresholds | None, key: str) -> dict[str, float]:
    """Return the values that a `thresholds` or `up_to` table sets, by key, after checking that each is in range."""
    if table is None:
        return {}
    given = {name: value for name, value in asdict(table).items() if value is not None}
    for name, value in given.items():
        if not 0 <= value <= _LOOSEST:
            raise ManifestError(
                f"{key}.{name}", f"expected a fraction from 0 to {_LOOSEST:g}, such as 0.05 for 5%; got {value}"
            )
    return given


def _require_reason(text: str, key: str) -> str:
    """Return the stripped `reason` of the entry at `key`. Raise a manifest error if it is blank."""
    if not text.strip():
        raise ManifestError(f"{key}.reason", "expected a reason, which reports will show; got an empty string")
    return text.strip()


def _read_rule(entry: Excuse, param_names: set[str], key: str, devices: list[Device]) -> _AllowanceRule:
    """Validate one `xfail`, `waive` or `loosen` entry, and return it with the pattern of the cases that it is for.

    That pattern, `where`, may use only `param_names`. `key` is the entry's dotted path in the manifest, for errors.
    `devices` apply if the entry names none.
    """
    factor = entry.factor if isinstance(entry, Loosening) else 1.0
    if not 1 <= factor <= _LOOSEST:
        raise ManifestError(f"{key}.factor", f"expected a number from 1 to {_LOOSEST:g}, got {factor}")
    where = parse_pattern(entry.where, param_names, f"{key}.where") if entry.where else {}
    check = getattr(entry, "check", None)
    return _AllowanceRule(where, Allowance(_require_reason(entry.reason, key), check, factor, entry.devices or devices))
