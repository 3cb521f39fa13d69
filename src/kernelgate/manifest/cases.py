"""A validated manifest → its operators and cases."""

import re
from collections.abc import Callable, Iterator
from typing import Any, get_args

from msgspec.structs import replace
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from ..errors import suggest
from ..records.adoption import THE_TESTS_OWN, is_a_command
from ..records.case import BUILT_IN_CHECKS, Callee, Case, Device, Kind, Mode, Operator, Params, Requirements
from ..records.metrics import THRESHOLD_NAMES
from .allowances import Allowances, fractions
from .contracts import Contract, Contracts
from .grid import Grid
from .schema import Document, OperatorEntry, PerfTable, Setup, Table
from .validation import Mistake, child
from .values import case_id

MOST_CASES = 1_000_000

_SOURCES: dict[str, dict[str, tuple[Callable[[Any], object], str]]] = {
    "test": {
        "test": (lambda it: isinstance(it, str) and ".py::" in it, "a node id such as 'tests/test_add.py::test_add'"),
        "call": (lambda it: type(it) is int and it > 0, "a whole number from 1"),
    },
    "program": {
        "program": (is_a_command, "a Python file with its arguments, such as 'train.py --steps 1'"),
        "shapes": (lambda it: isinstance(it, list) and all(isinstance(each, list) for each in it), "a list of shapes"),
        "dtype": (bool, "a dtype"),
    },
}

Overrides = dict[str, list[Any]]


def expand(document: Document, overrides: Overrides, seed: int, devices: list[Device]) -> list[Case]:
    """List every case, in the manifest's order. An id is repeated where tables overlap."""
    tables, checks = [], _own_checks(document)
    for name, entry in document.ops.items():
        key = child("ops", name)
        operator = replace(_operator(name, entry, key), checks=checks)
        is_adopted = document.adopts and entry.inputs is None
        if not entry.correctness and not entry.perf and not is_adopted:
            raise Mistake(key, f"expected at least one [[{key}.correctness]] or [[{key}.perf]] table")
        keyed: list[tuple[str, Table]] = [(f"{key}.correctness[{n}]", t) for n, t in enumerate(entry.correctness)]
        keyed += [(f"{key}.explored[{n}]", t) for n, t in enumerate(entry.explored)]
        keyed += [(f"{key}.perf[{n}]", t) for n, t in enumerate(entry.perf)]
        allowances = Allowances(entry, key, devices, is_adopted)
        for at, table in keyed:
            tables.append((operator, entry, allowances, table, Grid.of(table, at, seed).overridden(overrides), at))

    total = 0
    for _, _, _, table, grid, key in tables:
        total += grid.size * len(_modes(table))
        if total > MOST_CASES:
            raise Mistake(key, f"brings the manifest to {total:,} cases; the limit is {MOST_CASES:,}")

    thresholds = fractions(document.thresholds, "thresholds")
    cases = [case for table in tables for case in _cases(*table, thresholds, devices)]
    _reject_clashing_ids(cases)
    return cases


def contracts(document: Document, devices: list[Device]) -> Contracts:
    """Read the entries that have no input maker, for the cases that adopted tests will give their operators."""
    checks, thresholds = _own_checks(document), fractions(document.thresholds, "thresholds")

    def template(operator: Operator, entry: OperatorEntry, key: str) -> Case:
        limits = thresholds | fractions(entry.thresholds, f"{key}.thresholds")
        return Case(
            id=operator.name,
            kind="correctness",
            operator=replace(operator, checks=checks),
            params={},
            requires=[_requirements(entry.requires, f"{key}.requires")] if entry.requires else [],
            tf32=entry.tf32,
            grad_output=entry.grad_output,
            thresholds={THRESHOLD_NAMES[name]: value for name, value in limits.items()},
        )

    entries: dict[str, Contract] = {}
    for name, entry in document.ops.items():
        if document.adopts and entry.inputs is None:
            key = child("ops", name)
            operator = _operator(name, entry, key)
            allowances = Allowances(entry, key, devices, is_adopted=True)
            entries.setdefault(operator.kernel.path, Contract(template(operator, entry, key), allowances))
    blank = template(Operator("", Callee(""), None, None), OperatorEntry(kernel=""), "")
    return Contracts(entries, Contract(blank))


def _own_checks(document: Document) -> dict[str, str]:
    for name in document.checks:
        if name in BUILT_IN_CHECKS or not re.fullmatch(r"\w[\w-]*", name, re.ASCII):
            expected = "a name of letters, digits and hyphens that no built-in check has"
            raise Mistake(child("checks", name), f"expected {expected}")
    return {name: _import_path(path, child("checks", name)) for name, path in document.checks.items()}


def _operator(name: str, entry: OperatorEntry, key: str) -> Operator:
    def path(field: str) -> str | None:
        return None if (given := getattr(entry, field)) is None else _import_path(given, f"{key}.{field}")

    is_the_tests = entry.reference == THE_TESTS_OWN and entry.inputs is None
    for judge in ("truth", "comparer") if entry.reference is None else ():
        if getattr(entry, judge) is not None:
            raise Mistake(f"{key}.{judge}", "it needs a `reference` too")
    if entry.inputs is None and isinstance(entry.kernel, Setup):
        raise Mistake(f"{key}.inputs", "this key is required with a `setup`, and missing")
    return Operator(
        name=name,
        kernel=_callee(entry.kernel, f"{key}.kernel"),
        reference=THE_TESTS_OWN if is_the_tests else path("reference"),
        inputs=path("inputs"),
        truth=path("truth"),
        comparer=path("comparer"),
        work=path("work"),
        peers={peer: _callee(target, child(f"{key}.peers", peer)) for peer, target in entry.peers.items()},
        mutates=entry.mutates,
        destroys=entry.destroys,
        contiguous=entry.contiguous,
        batch_invariant=entry.batch_invariant,
    )


def _callee(target: str | Setup, key: str) -> Callee:
    if isinstance(target, Setup):
        return Callee(_import_path(target.setup, f"{key}.setup"), setup=True)
    return Callee(_import_path(target, key))


def _import_path(path: str, key: str) -> str:
    def well_formed(text: str) -> bool:
        return text.count(":") == 1 and all(part.isidentifier() for part in re.split("[.:]", text))

    if well_formed(path):
        return path
    dotted = re.sub(r"[/\\:]+", ".", re.sub(r"\.py\b", "", path.strip()))
    guess = ":".join(dotted.rsplit(".", 1))
    hint = f" Did you mean {guess!r}?" if well_formed(guess) else ""
    raise Mistake(key, f"expected an import path such as 'package.module:function', got {path!r}.{hint}")


def _modes(table: Table) -> list[Mode | None]:
    return list(table.modes or get_args(Mode)) if isinstance(table, PerfTable) else [None]


def _cases(
    operator: Operator,
    entry: OperatorEntry,
    allowances: Allowances,
    table: Table,
    grid: Grid,
    key: str,
    thresholds: dict[str, float],
    devices: list[Device],
) -> Iterator[Case]:
    kind: Kind = "correctness"
    axis, implied = None, False
    if isinstance(table, PerfTable):
        if table.x is not None and table.x not in grid.names:
            raise Mistake(f"{key}.x", f"{table.x!r} is not a key of this table; {suggest(table.x, grid.names)}")
        kind, axis, implied = "perf", table.x or grid.chart_axis(), table.modes is None
        axis = axis if operator.inputs else "shapes" if "shapes" in grid.names else None
        thresholds = thresholds | fractions(entry.thresholds, f"{child('ops', operator.name)}.thresholds")
        thresholds |= fractions(table.thresholds, f"{key}.thresholds")
        if table.peers is not None:
            for name in sorted(set(table.peers) - operator.peers.keys()):
                raise Mistake(f"{key}.peers", f"the operator has no peer {name!r}; {suggest(name, operator.peers)}")
            operator = replace(operator, peers={name: operator.peers[name] for name in table.peers})
    places = {child("ops", operator.name): entry.requires, key: table.requires}
    requires = [_requirements(needs, f"{at}.requires") for at, needs in places.items() if needs]
    for params in grid:
        if operator.inputs is None:
            _require_a_source(params, key)
        for mode in _modes(table):
            yield Case(
                id=case_id(operator.name, params, mode),
                kind=kind,
                operator=operator,
                params=params,
                mode=mode,
                mode_is_implied=implied,
                axis=axis,
                devices=table.devices or devices,
                tier=table.tier,
                requires=requires,
                tf32=entry.tf32 if table.tf32 is None else table.tf32,
                grad_output=table.grad_output or entry.grad_output,
                ranges=grid.ranges,
                xfail=allowances.of("xfail", params),
                waive=allowances.of("waive", params),
                loosen=allowances.of("loosen", params),
                thresholds={THRESHOLD_NAMES[name]: value for name, value in thresholds.items() if kind == "perf"},
            )


def _require_a_source(params: Params, key: str) -> None:
    """Refuse a case that has no input maker, and does not say whose call it is."""
    if not params.keys() & _SOURCES.keys():
        raise Mistake(
            f"{key.rpartition('.')[0]}.inputs", "this key is required, and missing, unless each case names a `test`"
        )
    source = "program" if "program" in params else "test"
    for name, value in params.items():
        if name not in _SOURCES[source]:
            raise Mistake(key, f"a case with a `{source}` has no key {name!r}; {suggest(name, _SOURCES[source])}")
        is_right, expected = _SOURCES[source][name]
        if not is_right(value):
            raise Mistake(key, f"expected `{name}` to be {expected}, got {value!r}")
    if source == "program" and len(params) < len(_SOURCES[source]):
        raise Mistake(key, "a case with a `program` needs `shapes` and `dtype` too")


def _requirements(needs: Requirements, key: str) -> Requirements:
    for name, example in (("capability", ">=8.9"), ("triton", ">=3.7")):
        try:
            SpecifierSet((wanted := getattr(needs, name)) or "")
        except InvalidSpecifier:
            raise Mistake(f"{key}.{name}", f"expected a comparison such as {example!r}, got {wanted!r}") from None
    return needs


def _reject_clashing_ids(cases: list[Case]) -> None:
    first: dict[str, Case] = {}
    for case in cases:
        other = first.setdefault(case.id, case)
        if other is not case and (other.params != case.params or other.tf32 != case.tf32):
            raise Mistake(
                child("ops", case.operator.name),
                f"two different cases would share the id {case.id}: they differ only in `tf32` or in a value's type",
            )
