"""Says whether `explore` has tried enough cases of an operator for the lack of a failure to mean something."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..records.result import Gap, Reason, Result
from ..report.formatting import format_count
from ..shortening import first_line

_MAX_CASES_SHOWN = 5


@dataclass(frozen=True)
class SearchTally:
    """How much the search of one operator has done."""

    op: str
    # The cases that were checked, and those that are too large or need another device.
    checked: int
    beyond_limits: int
    # The cases that the search owes however slow the machine is, and how many of them it did not come to.
    essential: int
    untried: int
    # The results of the essential cases that ran out of time or memory, or lost their worker.
    cut_short: Sequence[Result]


def find_search_gaps(tally: SearchTally) -> Iterator[Gap]:
    """Yield a gap if a search has left an essential case unjudged, or has checked no case at all."""
    if tally.untried or tally.cut_short:
        done = tally.essential - tally.untried - len(tally.cut_short)
        what = (
            f"the search of {tally.op} got through only {done} of its {format_count(tally.essential, 'essential case')}"
        )
        yield Gap(what, Reason.TOO_FEW_CASES, "\n".join(_list_remedies(tally)))
    elif not tally.checked and tally.beyond_limits:
        what = f"no variation of {tally.op} could be checked here"
        yield Gap(what, Reason.TOO_FEW_CASES, "Give it a smaller case to start from, or explore it on a GPU.")
    elif not tally.checked:
        yield Gap(f"{tally.op} was not varied, as no other value of an argument was accepted", Reason.NOT_VARIED)


def _list_remedies(tally: SearchTally) -> Iterator[str]:
    """Yield lines that say what kept a search from its essential cases, and what to do about it."""
    if tally.untried:
        yield f"Time ran out with {tally.untried} to go. Give it a larger --budget."
    for result in tally.cut_short[:_MAX_CASES_SHOWN]:
        yield f"{result.id}: {first_line(result.message)}"
    if tally.cut_short:
        yield "Raise --timeout or --compile-timeout, or have the input maker refuse what callers never pass."
