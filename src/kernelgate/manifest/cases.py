"""Expands a validated manifest into its operators and cases."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from msgspec.structs import replace
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from ..errors import suggest
from ..records.adoption import REFERENCE_FROM_TEST, is_script_command
from ..records.case import BUILT_IN_CHECKS, Callee, Case, Device, Kind, Mode, Operator, Params, Requirements
from ..records.metrics import THRESHOLD_NAMES
from .allowances import Allowances, read_allowances, read_thresholds
from .contracts import Contract, Contracts
from .grid import Grid, read_grid
from .schema import Document, OperatorEntry, PerfTable, Setup, Table
from .validation import ManifestError, child_key
from .values import case_id

MOST_CASES = 1_000_000

Overrides = dict[str, list[Any]]


class _Expectation(NamedTuple):
    """What the value of one key must be: a test, and the same in words."""

    is_met: Callable[[Any], bool]
    description: str


# The keys of a pinned case, by the key that says whether a test or a program makes the call.
_PINNED_CASE_KEYS = {
    "test": {
        "test": _Expectation(
            lambda value: isinstance(value, str) and ".py::" in value, "a node id such as 'tests/test_add.py::test_add'"
        ),
        "call": _Expectation(lambda value: type(value) is int and value > 0, "a whole number from 1"),
    },
    "program": {
        "program": _Expectation(is_script_command, "a Python file with its arguments, such as 'train.py --steps 1'"),
        "shapes": _Expectation(
            lambda value: isinstance(value, list) and all(isinstance(shape, list) for shape in value),
            "a list of shapes",
        ),
        "dtype": _Expectation(bool, "a dtype"),
    },
}


@dataclass(frozen=True)
class _CaseTable:
    """One correctness or perf table of the manifest, with what it inherits from its operator."""

    # Its place in the manifest, such as `ops.softmax.perf[0]`.
    key: str
    table: Table
    grid: Grid
    entry: OperatorEntry
    operator: Operator
    allowances: Allowances

    @property
    def operator_key(self) -> str:
        """Return the operator's place in the manifest, such as `ops.softmax`."""
        return child_key("ops", self.operator.name)

    @property
    def modes(self) -> list[Mode | None]:
        """Return the passes, "forward" or "backward", that a perf table times, or [None] for a correctness table."""
        if isinstance(self.table, PerfTable):
            return list(self.table.modes or get_args(Mode))
        return [None]


def expand_cases(document: Document, overrides: Overrides, seed: int, devices: list[Device]) -> list[Case]:
    """Expand the parameter grids of a parsed manifest into a list of all its cases, in the manifest's order.

    `overrides` are the parameter values from --set, `seed` draws the sizes of ranges, and `devices` apply to a table
    that names none. An id is repeated where tables overlap.
    """
    tables = _read_tables(document, overrides, seed, devices)
    _limit_case_count(tables)
    thresholds = read_thresholds(document.thresholds, "thresholds")
    cases = [case for table in tables for case in _expand_table(table, thresholds, devices)]
    _reject_clashing_ids(cases)
    return cases


def _read_tables(document: Document, overrides: Overrides, seed: int, devices: list[Device]) -> list[_CaseTable]:
    """Validate and return every operator's tables of cases in a parsed manifest, without expanding their grids.

    They are its `correctness`, `explored` and `perf` tables. `overrides` are the parameter values from --set, `seed`
    draws the sizes of ranges, and `devices` are all the kinds of device.
    """
    checks = _read_own_checks(document)
    found = []
    for name, entry in document.ops.items():
        key = child_key("ops", name)
        operator = _with_shared_settings(_read_operator(name, entry, key), checks, document, entry)
        is_adopted = document.adopts and entry.inputs is None
        if not entry.correctness and not entry.perf and not is_adopted:
            raise ManifestError(key, f"expected at least one [[{key}.correctness]] or [[{key}.perf]] table")
        allowances = read_allowances(entry, key, devices, is_adopted)
        for section in ("correctness", "explored", "perf"):
            for index, table in enumerate(getattr(entry, section)):
                table_key = f"{key}.{section}[{index}]"
                grid = read_grid(table, table_key, seed)
                axes = overrides
                if operator.inputs is None:  # a pinned case has no input maker to take further arguments
                    axes = {name: values for name, values in overrides.items() if name in grid.names}
                grid = grid.with_axes(axes)
                found.append(_CaseTable(table_key, table, grid, entry, operator, allowances))
    return found


def _limit_case_count(tables: list[_CaseTable]) -> None:
    """Raise a manifest error at the table that takes the number of cases over the limit, before any is created."""
    total = 0
    for table in tables:
        total += table.grid.size * len(table.modes)
        if total > MOST_CASES:
            raise ManifestError(table.key, f"brings the manifest to {total:,} cases; the limit is {MOST_CASES:,}")


def read_contracts(document: Document, devices: list[Device]) -> Contracts:
    """Return the manifest's settings for the operators whose cases are derived from the project's tests and scripts.

    Those are the operators without an `inputs` function. Their settings are keyed by the kernel's import path, and come
    with defaults for any operator that the manifest does not list.
    """
    checks = _read_own_checks(document)
    thresholds = read_thresholds(document.thresholds, "thresholds")

    def make_template(operator: Operator, entry: OperatorEntry, key: str) -> Case:
        """Return a case that has all the settings of an operator's entry, and no parameters."""
        limits = thresholds | read_thresholds(entry.thresholds, f"{key}.thresholds")
        return Case(
            id=operator.name,
            kind="correctness",
            operator=_with_shared_settings(operator, checks, document, entry),
            params={},
            requires=[_check_requirements(entry.requires, f"{key}.requires")] if entry.requires else [],
            tf32=entry.tf32,
            grad_output=entry.grad_output,
            thresholds={THRESHOLD_NAMES[name]: value for name, value in limits.items()},
        )

    entries: dict[str, Contract] = {}
    for name, entry in document.ops.items():
        if document.adopts and entry.inputs is None:
            key = child_key("ops", name)
            operator = _read_operator(name, entry, key)
            allowances = read_allowances(entry, key, devices, is_adopted=True)
            entries.setdefault(operator.kernel.path, Contract(make_template(operator, entry, key), allowances))
    blank = make_template(Operator("", Callee(""), reference=None, inputs=None), OperatorEntry(kernel=""), key="")
    return Contracts(entries, default=Contract(blank))


def _read_own_checks(document: Document) -> dict[str, str]:
    """Return the import paths of the project's own checks by name, after checking both names and paths."""
    for name in document.checks:
        if name in BUILT_IN_CHECKS or not re.fullmatch(r"\w[\w-]*", name, re.ASCII):
            expected = "a name of letters, digits and hyphens that no built-in check has"
            raise ManifestError(child_key("checks", name), f"expected {expected}")
    return {name: _require_import_path(path, child_key("checks", name)) for name, path in document.checks.items()}


def _with_shared_settings(
    operator: Operator, checks: dict[str, str], document: Document, entry: OperatorEntry
) -> Operator:
    """Return an operator with the project's own checks, and its own `targets` and `max_elements` or the manifest's."""
    targets = document.targets if entry.targets is None else entry.targets
    max_elements = entry.max_elements or document.max_elements
    return replace(operator, checks=checks, targets=list(dict.fromkeys(targets)), max_elements=max_elements)


def _read_operator(name: str, entry: OperatorEntry, key: str) -> Operator:
    """Convert the manifest's entry for an operator to an `Operator`, checking its import paths and required keys."""

    def optional_path(field: str) -> str | None:
        """Return the checked import path under one key of the operator's entry, or None if the key is absent."""
        path = getattr(entry, field)
        return None if path is None else _require_import_path(path, f"{key}.{field}")

    takes_reference_from_test = entry.reference == REFERENCE_FROM_TEST and entry.inputs is None
    for field in ("truth", "comparer"):
        if entry.reference is None and getattr(entry, field) is not None:
            raise ManifestError(f"{key}.{field}", "it needs a `reference` too")
    if entry.inputs is None and isinstance(entry.kernel, Setup):
        raise ManifestError(f"{key}.inputs", "this key is required with a `setup`, and missing")
    return Operator(
        name=name,
        kernel=_read_callee(entry.kernel, f"{key}.kernel"),
        reference=REFERENCE_FROM_TEST if takes_reference_from_test else optional_path("reference"),
        inputs=optional_path("inputs"),
        truth=optional_path("truth"),
        comparer=optional_path("comparer"),
        work=optional_path("work"),
        peers={peer: _read_callee(target, child_key(f"{key}.peers", peer)) for peer, target in entry.peers.items()},
        mutates=entry.mutates,
        destroys=entry.destroys,
        contiguous=entry.contiguous,
        batch_invariant=entry.batch_invariant,
    )


def _read_callee(target: str | Setup, key: str) -> Callee:
    """Validate the manifest's value for a kernel or a rival implementation, and return it as a `Callee`.

    `target` is an import path or `{ setup = PATH }`, and `key` is its dotted path in the manifest, for errors.
    """
    if isinstance(target, Setup):
        return Callee(_require_import_path(target.setup, f"{key}.setup"), setup=True)
    return Callee(_require_import_path(target, key))


def _is_import_path(text: str) -> bool:
    """Return whether a text has the form `package.module:attribute`."""
    return text.count(":") == 1 and all(part.isidentifier() for part in re.split("[.:]", text))


def _require_import_path(path: str, key: str) -> str:
    """Return a well-formed import path unchanged. Otherwise raise a manifest error that suggests a spelling."""
    if _is_import_path(path):
        return path
    dotted = re.sub(r"[/\\:]+", ".", re.sub(r"\.py\b", "", path.strip()))
    guess = ":".join(dotted.rsplit(".", 1))
    hint = f" Did you mean {guess!r}?" if _is_import_path(guess) else ""
    raise ManifestError(key, f"expected an import path such as 'package.module:function', got {path!r}.{hint}")


def _expand_table(source: _CaseTable, thresholds: dict[str, float], devices: list[Device]) -> Iterator[Case]:
    """Yield a case for each combination of parameters in the manifest's table `source`, and for each pass if timed.

    `thresholds` are the manifest's top-level regression limits, which the operator and the table may override.
    `devices` apply if the table names none.
    """
    table, entry, operator = source.table, source.entry, source.operator
    kind: Kind = "correctness"
    axis = None
    case_thresholds = {}
    if isinstance(table, PerfTable):
        kind = "perf"
        axis = _choose_chart_axis(table, source)
        thresholds = thresholds | read_thresholds(entry.thresholds, f"{source.operator_key}.thresholds")
        thresholds |= read_thresholds(table.thresholds, f"{source.key}.thresholds")
        case_thresholds = {THRESHOLD_NAMES[name]: value for name, value in thresholds.items()}
        if table.peers is not None:
            operator = _keep_peers(operator, table.peers, f"{source.key}.peers")
    requirements_by_key = {source.operator_key: entry.requires, source.key: table.requires}
    requires = [_check_requirements(needs, f"{key}.requires") for key, needs in requirements_by_key.items() if needs]
    modes = source.modes
    for params in source.grid:
        if operator.inputs is None:
            _check_pinned_case(params, source.key)
        allowances = source.allowances.select(params)
        for mode in modes:
            yield Case(
                id=case_id(operator.name, params, mode),
                kind=kind,
                operator=operator,
                params=params,
                mode=mode,
                mode_is_implied=isinstance(table, PerfTable) and table.modes is None,
                axis=axis,
                devices=table.devices or devices,
                tier=table.tier,
                requires=requires,
                tf32=entry.tf32 if table.tf32 is None else table.tf32,
                grad_output=table.grad_output or entry.grad_output,
                ranges=source.grid.ranges,
                thresholds=case_thresholds,
                **allowances,
            )


def _choose_chart_axis(table: PerfTable, source: _CaseTable) -> str | None:
    """Return the parameter for the x axis of a perf table's chart: its `x`, or else the one that varies most.

    `source` holds the table's grid and operator. Cases that take their inputs from a call in a test or a script are
    charted by their `shapes`, if they have any.
    """
    names = source.grid.names
    if table.x is not None and table.x not in names:
        raise ManifestError(f"{source.key}.x", f"{table.x!r} is not a key of this table; {suggest(table.x, names)}")
    if source.operator.inputs:
        return table.x or source.grid.chart_axis()
    return "shapes" if "shapes" in names else None


def _keep_peers(operator: Operator, names: list[str], key: str) -> Operator:
    """Return a copy of an operator that keeps only the named peers, the rival implementations it is timed against.

    Raise a manifest error at the dotted path `key` if it lacks one of them.
    """
    if unknown := sorted(set(names) - operator.peers.keys()):
        raise ManifestError(key, f"the operator has no peer {unknown[0]!r}; {suggest(unknown[0], operator.peers)}")
    return replace(operator, peers={name: operator.peers[name] for name in names})


def _check_pinned_case(params: Params, key: str) -> None:
    """Raise a manifest error at `key` unless a case's parameters identify the call that is to supply its inputs.

    This is for an operator without an `inputs` function. The parameters must be a pytest `test` with an optional `call`
    number, or a `program` with `shapes` and `dtype`.
    """
    if not params.keys() & _PINNED_CASE_KEYS.keys():
        operator_key = key.rpartition(".")[0]
        raise ManifestError(
            f"{operator_key}.inputs", "this key is required, and missing, unless each case names a `test`"
        )
    caller = "program" if "program" in params else "test"
    expectations = _PINNED_CASE_KEYS[caller]
    for name, value in params.items():
        if name not in expectations:
            raise ManifestError(key, f"a case with a `{caller}` has no key {name!r}; {suggest(name, expectations)}")
        if not expectations[name].is_met(value):
            raise ManifestError(key, f"expected `{name}` to be {expectations[name].description}, got {value!r}")
    if caller == "program" and len(params) < len(expectations):
        raise ManifestError(key, "a case with a `program` needs `shapes` and `dtype` too")


def _check_requirements(needs: Requirements, key: str) -> Requirements:
    """Return a `requires` table unchanged, after checking that its version specifiers are valid."""
    for name, example in (("capability", ">=8.9"), ("triton", ">=3.7")):
        wanted = getattr(needs, name)
        try:
            SpecifierSet(wanted or "")
        except InvalidSpecifier:
            raise ManifestError(f"{key}.{name}", f"expected a comparison such as {example!r}, got {wanted!r}") from None
    return needs


def _reject_clashing_ids(cases: list[Case]) -> None:
    """Raise a manifest error if two cases have the same id, but different parameters or `tf32`."""
    first: dict[str, Case] = {}
    for case in cases:
        other = first.setdefault(case.id, case)
        if other is not case and (other.params != case.params or other.tf32 != case.tf32):
            raise ManifestError(
                child_key("ops", case.operator.name),
                f"two different cases would share the id {case.id}: they differ only in `tf32` or in a value's type",
            )
