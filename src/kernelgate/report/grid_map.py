"""A correctness grid's failures, axis by axis, so that the value at fault stands out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..records.result import Result

_MOST_VALUES = 6


@dataclass
class Cell:
    failed: int = 0
    passed: int = 0
    others: int = 0

    @property
    def tone(self) -> str:
        return ("mixed" if self.passed else "failed") if self.failed else "passed" if self.passed else "skipped"


def grid_map(results: Sequence[Result]) -> dict[str, dict[str, Cell]]:
    """Tally the results by value, for each axis that has several."""
    axes: defaultdict[str, defaultdict[str, Cell]] = defaultdict(lambda: defaultdict(Cell))
    for result in results:
        for name, value in result.params.items():
            cell = axes[name][str(value)]
            cell.failed += result.verdict == "failed"
            cell.passed += result.verdict == "passed"
            cell.others += result.verdict not in ("failed", "passed")
    return {name: dict(sorted(cells.items(), key=_by_value)) for name, cells in axes.items() if len(cells) > 1}


def culprits(bad: Sequence[Result], sound: Sequence[Result]) -> list[str]:
    """Describe each axis whose value alone tells the bad cases from the sound ones, the simplest first."""
    if not bad or not sound:
        return []
    found = []
    for name in [*bad[0].params, *(["mode"] if bad[0].mode else [])]:
        ours, theirs = ([({"mode": it.mode} | it.params).get(name) for it in side] for side in (bad, sound))
        values = dict.fromkeys(map(str, ours))
        if None in ours or not values.keys().isdisjoint(map(str, theirs)) or all(it is None for it in theirs):
            continue
        sizes, others = ([it for it in side if type(it) is int] for side in (ours, theirs))
        is_ordered = len(values) > 1 and len(sizes) == len(ours) and len(others) == len(theirs)
        if is_ordered and min(sizes) > max(others):
            found.append((1, f"{name} ≥ {min(sizes)}"))
        elif is_ordered and max(sizes) < min(others):
            found.append((1, f"{name} ≤ {max(sizes)}"))
        elif len(values) <= _MOST_VALUES:
            found.append((len(values), f"{name} = {', '.join(values)}"))
    return [words for _, words in sorted(found, key=lambda each: each[0])]


def _by_value(item: tuple[str, Cell]) -> tuple[bool, int, str]:
    is_whole = item[0].isdecimal()
    return not is_whole, int(item[0]) if is_whole else 0, item[0]
