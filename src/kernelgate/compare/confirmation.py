"""A shift counts only if fresh processes see it too. Each round is one process's, or one pair's, comparisons."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..records.metrics import Shift
from ..records.result import Comparison
from ..records.run import Environment
from .metrics import rules_for

Round = list[Comparison]


def needs_another_round(rounds: Sequence[Round], environment: Environment) -> bool:
    metrics = rules_for(environment)
    shifts = [each for each in agreed(rounds) if each.verdict != "unchanged"]
    confirmed = [each for each in shifts if len(rounds) > metrics[each.metric].confirmations + _is_in_doubt(each)]
    # One confirmed regression settles the case, and makes a slower wall time beside it believable.
    return len(confirmed) < len(shifts) and (len(rounds) == 1 or overall(confirmed) != "regressed")


def agreed(rounds: Sequence[Round]) -> list[Comparison]:
    return [_agreed([each for seen in rounds for each in seen if each.metric == first.metric]) for first in rounds[0]]


def overall(comparisons: Sequence[Comparison]) -> Shift:
    by_gravity: tuple[Shift, ...] = ("regressed", "undecided", "improved")
    verdicts = {comparison.verdict for comparison in comparisons}
    return next((verdict for verdict in by_gravity if verdict in verdicts), "unchanged")


def gravest(first: Round, second: Round) -> Round:
    """Take for each metric of the first round whichever comparison is worse news, and on a tie the first's."""
    gravity = {"regressed": 2, "undecided": 1}
    return [
        max(
            [one, *(other for other in second if other.metric == one.metric)], key=lambda it: gravity.get(it.verdict, 0)
        )
        for one in first
    ]


def _is_in_doubt(comparison: Comparison) -> bool:
    """Whether noise between processes may be the cause, which more turns cannot settle but a third pair may."""
    return comparison.verdict == "undecided" and comparison.interval is not None


def _agreed(seen: list[Comparison]) -> Comparison:
    """Pick the round that speaks for all: the one with the least change among those with the deciding verdict."""
    verdicts = {comparison.verdict for comparison in seen}
    if "unchanged" in verdicts or ("improved" in verdicts and len(verdicts) > 1):
        return replace(_mildest(seen), verdict="unchanged", note="")
    deciding = [comparison for comparison in seen if comparison.verdict == overall(seen)]
    if overall(seen) == "regressed" and len(deciding) == 1 < len(seen):
        return replace(deciding[0], verdict="undecided", note=f"seen in only one of {len(seen)} rounds")
    return _mildest(deciding)


def _mildest(comparisons: list[Comparison]) -> Comparison:
    return min(comparisons, key=lambda comparison: abs(comparison.ratio - 1))
