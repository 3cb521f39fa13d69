"""One table of the manifest → the combinations of values that it stands for."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from ..errors import suggest
from ..records.case import Params, Range, matches
from .ranges import draw, range_of
from .schema import PerfTable, Table
from .validation import Mistake, child
from .values import canonical, canonical_params


@dataclass(frozen=True)
class Grid:
    rows: list[Params]
    axes: dict[str, list[Any]]
    exclusions: list[Params]
    # The axes that were drawn from a range.
    ranges: dict[str, Range]

    @classmethod
    def of(cls, table: Table, key: str, seed: int) -> Self:
        rows = [canonical_params(row, f"{key}.cases[{index}]") for index, row in enumerate(table.cases or [{}])]
        axes, ranges = {}, {}
        for name, values in table.grid.items():
            at = child(f"{key}.grid", name)
            if span := range_of(values, at):
                if isinstance(table, PerfTable):
                    raise Mistake(
                        at, "expected a list: a range draws other sizes for each seed, so no baseline fits it"
                    )
                values, ranges[name] = draw(span, f"{seed} {name}"), span
            axes[name] = _axis(name, values, at)
        in_rows = {name for row in rows for name in row}
        for name in sorted(in_rows & axes.keys()):
            raise Mistake(child(f"{key}.grid", name), "also set in `cases`; give it in one place")
        if "device" in in_rows | axes.keys():
            raise Mistake(key, "`device` is passed by kernelgate; to limit a table, use `devices` beside `grid`")
        exclusions = [
            pattern(rule, in_rows | axes.keys(), f"{key}.exclude[{index}]") for index, rule in enumerate(table.exclude)
        ]
        return cls(rows, axes, exclusions, ranges)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for params in (*self.rows, self.axes) for name in params))

    @property
    def size(self) -> int:
        return len(self.rows) * math.prod(map(len, self.axes.values()))

    def overridden(self, axes: dict[str, list[Any]]) -> Self:
        ranges = {name: span for name, span in self.ranges.items() if name not in axes}
        return type(self)(self.rows, self.axes | axes, self.exclusions, ranges)

    def __iter__(self) -> Iterator[Params]:
        for row, *values in itertools.product(self.rows, *self.axes.values()):
            params = row | dict(zip(self.axes, values, strict=True))
            if not any(matches(rule, params) for rule in self.exclusions):
                yield params

    def chart_axis(self) -> str | None:
        """The longest numeric axis, or failing one that varies, the longest of any kind."""

        def merit(name: str) -> tuple[bool, int, bool]:
            values = self.axes.get(name) or [row.get(name) for row in self.rows]
            length, is_numeric = len(set(map(str, values))), all(type(value) in (int, float) for value in values)
            return is_numeric and length > 1, length, is_numeric

        return max(self.names, key=merit, default=None)


def pattern(rule: Params, known: set[str], key: str) -> Params:
    """Read a rule that picks cases by their values. A list in it matches that list, or any one of its entries."""
    if not rule:
        raise Mistake(key, "expected at least one key; an empty table matches every case")
    for name in rule:
        if name not in known:
            raise Mistake(child(key, name), f"no case has this key; {suggest(name, known)}")
    return {name: _axis(name, values, child(key, name)) for name, values in rule.items()}


def _axis(name: str, values: Any, key: str) -> list[Any]:
    if values == []:
        raise Mistake(key, "expected at least one value, got an empty list")
    return [canonical(name, value, key) for value in (values if isinstance(values, list) else [values])]
