"""Combines the rounds of a timing, since a shift counts only if fresh processes see it too."""

import itertools
from collections.abc import Sequence

from msgspec.structs import replace

from ..records.metrics import Shift
from ..records.result import Comparison
from ..records.run import Environment
from .metrics import rules_for

# The comparisons of one process, or of one pair of processes.
Round = list[Comparison]

_VERDICTS_WORST_FIRST: tuple[Shift, ...] = ("regressed", "undecided", "improved")


def needs_another_round(rounds: Sequence[Round], environment: Environment) -> bool:
    """Return whether a benchmark case must be timed again in fresh processes, to confirm a change in some metric.

    `rounds` holds the before-and-after comparisons from each repeat of the timing so far. `environment` is the hardware
    and timing method, which decide how many repeats each metric needs.
    """
    rules = rules_for(environment)
    shifts = [comparison for comparison in combine_rounds(rounds) if comparison.verdict != "unchanged"]
    confirmed = []
    for shift in shifts:
        confirmations = rules[shift.metric].confirmations
        if _may_be_process_noise(shift):
            confirmations += 1
        if len(rounds) > confirmations:
            confirmed.append(shift)
    # One confirmed regression settles the case, and makes a slower wall time beside it believable.
    if len(rounds) > 1 and overall_verdict(confirmed) == "regressed":
        return False
    return len(confirmed) < len(shifts)


def combine_rounds(rounds: Sequence[Round]) -> list[Comparison]:
    """Combine the comparisons from several repeats of a timing into one for each metric that the first repeat has."""
    comparisons = list(itertools.chain.from_iterable(rounds))
    return [
        _combine_metric([comparison for comparison in comparisons if comparison.metric == first.metric])
        for first in rounds[0]
    ]


def overall_verdict(comparisons: Sequence[Comparison]) -> Shift:
    """Return the first of regressed, undecided and improved that any comparison has, or else unchanged."""
    verdicts = {comparison.verdict for comparison in comparisons}
    for verdict in _VERDICTS_WORST_FIRST:
        if verdict in verdicts:
            return verdict
    return "unchanged"


def worse_of_rounds(first: Round, second: Round) -> Round:
    """Return for each metric the comparison with the worse verdict of two repeated timings, or on a tie the first."""
    severity = {"regressed": 2, "undecided": 1}
    worst = []
    for comparison in first:
        candidates = [comparison, *(other for other in second if other.metric == comparison.metric)]
        worst.append(max(candidates, key=lambda candidate: severity.get(candidate.verdict, 0)))
    return worst


def _may_be_process_noise(comparison: Comparison) -> bool:
    """Return whether a timing comparison is undecided with a confidence interval, and so may be process noise.

    More timings in the same two processes cannot settle that, but a third pair of processes may.
    """
    return comparison.verdict == "undecided" and comparison.interval is not None


def _combine_metric(comparisons: list[Comparison]) -> Comparison:
    """Combine one metric's before-and-after comparisons from several repeats of a timing into one comparison.

    The metric is unchanged if any repeat says so, or if only some repeats saw it improve. It is undecided if only one
    of several saw it regress. Otherwise the repeat with the least change among those with the worst verdict is taken.
    """
    verdicts = {comparison.verdict for comparison in comparisons}
    if "unchanged" in verdicts or ("improved" in verdicts and len(verdicts) > 1):
        return replace(_least_changed(comparisons), verdict="unchanged", note="")
    verdict = overall_verdict(comparisons)
    deciding = [comparison for comparison in comparisons if comparison.verdict == verdict]
    if verdict == "regressed" and len(deciding) == 1 and len(comparisons) > 1:
        return replace(deciding[0], verdict="undecided", note=f"seen in only one of {len(comparisons)} rounds")
    return _least_changed(deciding)


def _least_changed(comparisons: list[Comparison]) -> Comparison:
    """Return the comparison whose ratio of after to before is closest to 1."""
    return min(comparisons, key=lambda comparison: abs(comparison.ratio - 1))
