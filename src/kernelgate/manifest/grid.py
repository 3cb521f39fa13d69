"""Expands one table of the manifest into the combinations of parameter values that it stands for."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from ..errors import suggest
from ..records.case import Params, Range, matches_pattern
from .ranges import draw_sizes, parse_range
from .schema import PerfTable, Table
from .validation import ManifestError, child_key
from .values import normalise_params, normalise_value


@dataclass(frozen=True)
class Grid:
    """The parameter sets of one table: each row with each combination of the axes, less the exclusions."""

    # The table's `cases`, `grid` and `exclude`.
    rows: list[Params]
    axes: dict[str, list[Any]]
    exclusions: list[Params]
    # The axes that were drawn from a range.
    ranges: dict[str, Range]

    @property
    def names(self) -> list[str]:
        """Return the names of all the parameters, in the order in which they first appear."""
        return list(dict.fromkeys(name for params in (*self.rows, self.axes) for name in params))

    @property
    def size(self) -> int:
        """Return the number of combinations, before any are excluded."""
        return len(self.rows) * math.prod(map(len, self.axes.values()))

    def with_axes(self, axes: dict[str, list[Any]]) -> Self:
        """Return a copy of the grid in which these axes are added, or replace those of the same names."""
        ranges = {name: span for name, span in self.ranges.items() if name not in axes}
        return type(self)(self.rows, self.axes | axes, self.exclusions, ranges)

    def __iter__(self) -> Iterator[Params]:
        """Yield the parameters of each combination that is not excluded."""
        for row, *values in itertools.product(self.rows, *self.axes.values()):
            params = row | dict(zip(self.axes, values, strict=True))
            if not any(matches_pattern(rule, params) for rule in self.exclusions):
                yield params

    def chart_axis(self) -> str | None:
        """Return the best parameter for a chart's x axis: the one with the most values, preferably numeric."""

        def rank(name: str) -> tuple[bool, int, bool]:
            """Return a sort key that prefers a numeric parameter that varies, and then more distinct values."""
            values = self.axes.get(name) or [row.get(name) for row in self.rows]
            length = len(set(map(str, values)))
            is_numeric = all(type(value) in (int, float) for value in values)
            return is_numeric and length > 1, length, is_numeric

        return max(self.names, key=rank, default=None)


def read_grid(table: Table, key: str, seed: int) -> Grid:
    """Read and check the `cases`, `grid` and `exclude` of the table at `key`. `seed` draws the sizes of any range."""
    rows = [normalise_params(row, f"{key}.cases[{index}]") for index, row in enumerate(table.cases or [{}])]
    axes = {}
    ranges = {}
    for name, values in table.grid.items():
        axis_key = child_key(f"{key}.grid", name)
        span = parse_range(values, axis_key)
        if span and isinstance(table, PerfTable):
            raise ManifestError(
                axis_key, "expected a list: a range draws other sizes for each seed, so no baseline fits it"
            )
        if span:
            ranges[name] = span
            values = draw_sizes(span, f"{seed} {name}")
        axes[name] = _parse_values(name, values, axis_key)
    row_names = {name for row in rows for name in row}
    if repeated := row_names & axes.keys():
        raise ManifestError(child_key(f"{key}.grid", min(repeated)), "also set in `cases`; give it in one place")
    names = row_names | axes.keys()
    if "device" in names:
        raise ManifestError(key, "`device` is passed by kernelgate; to limit a table, use `devices` beside `grid`")
    exclusions = [parse_pattern(rule, names, f"{key}.exclude[{index}]") for index, rule in enumerate(table.exclude)]
    return Grid(rows, axes, exclusions, ranges)


def parse_pattern(rule: Params, known: set[str], key: str) -> Params:
    """Validate a `where` or `exclude` table, which selects cases, and return the values that match, by parameter.

    `rule` may use only the `known` parameter names, and `key` is its dotted path in the manifest, for errors. A list in
    a pattern matches that list, or any one of its entries.
    """
    if not rule:
        raise ManifestError(key, "expected at least one key; an empty table matches every case")
    for name in rule:
        if name not in known:
            raise ManifestError(child_key(key, name), f"no case has this key; {suggest(name, known)}")
    return {name: _parse_values(name, values, child_key(key, name)) for name, values in rule.items()}


def _parse_values(name: str, values: Any, key: str) -> list[Any]:
    """Return one parameter's normalised values as a list, also if a single value is given.

    An empty list is an error.
    """
    if values == []:
        raise ManifestError(key, "expected at least one value, got an empty list")
    if not isinstance(values, list):
        values = [values]
    return [normalise_value(name, value, key) for value in values]
