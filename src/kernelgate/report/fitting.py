"""Fit a report into a number of lines, by giving each of its blocks as much detail as there is room for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Block(Generic[T]):
    """A part of a report, in its shortest form and in longer ones."""

    shortest: Sequence[T]
    # Each longer form, from the shortest up, after its priority. Forms with a lower number get room first.
    longer: Sequence[tuple[int, Sequence[T]]] = field(default_factory=list)
    # The form that leaves nothing out, where that is none of the others. It is shown only on request.
    whole: Sequence[T] | None = None

    @property
    def longest(self) -> Sequence[T]:
        """Return the lines of this report section in its most detailed form."""
        if self.whole is not None:
            return self.whole
        return self.longer[-1][1] if self.longer else self.shortest


def fit_blocks(blocks: Sequence[Block[T]], budget: int, measure: Callable[[T], int]) -> list[T]:
    """Fit a report into `budget` rows by choosing a shorter or longer form of each section, and return all the lines.

    Each of `blocks` starts in its shortest form. Longer forms then replace those, in order of priority, wherever they
    still fit. `measure` gives the rows that a line takes.
    """
    chosen = [block.shortest for block in blocks]
    heights = [sum(map(measure, form)) for form in chosen]
    offers = [(priority, index, form) for index, block in enumerate(blocks) for priority, form in block.longer]
    for _, index, form in sorted(offers, key=lambda offer: offer[:2]):
        if len(form) > budget * 2:  # not worth measuring, even if half of its lines are blank
            continue
        height = sum(map(measure, form))
        if sum(heights) - heights[index] + height <= budget:
            chosen[index], heights[index] = form, height
    return [line for form in chosen for line in form]
