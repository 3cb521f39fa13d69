"""A correctness grid's failures, axis by axis, so that the value at fault stands out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..records.result import Result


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


def culprits(axes: dict[str, dict[str, Cell]], results: Sequence[Result]) -> list[str]:
    """Axes along which the verdict is wholly decided, each with the values that fail."""
    failures = sum(result.verdict == "failed" for result in results)
    return [
        f"{name} = {', '.join(value for value, cell in cells.items() if cell.failed)}"
        for name, cells in axes.items()
        if {"failed", "passed"} <= (tones := {cell.tone for cell in cells.values()})
        and "mixed" not in tones
        and sum(cell.failed for cell in cells.values()) == failures
    ]


def _by_value(item: tuple[str, Cell]) -> tuple[bool, int, str]:
    is_whole = item[0].isdecimal()
    return not is_whole, int(item[0]) if is_whole else 0, item[0]
