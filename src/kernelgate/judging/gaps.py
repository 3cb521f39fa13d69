"""The table that says what each cause of "not judged" does to a run. docs/verdicts.md has the same table."""

from dataclasses import dataclass
from enum import Enum, auto

from ..records.plan import Plan
from ..records.result import Gap, Reason

__all__ = ["Gap", "Outcome", "outcome_of", "words_for"]


class Outcome(Enum):
    # It passes, and only the report's details show it.
    QUIET = auto()
    # It passes, and the headline names it.
    LISTED = auto()
    # This device cannot judge it. It is undecided, or listed if another job judges it.
    UNLESS_PARTIAL = auto()
    UNDECIDED = auto()
    FAILS = auto()


@dataclass(frozen=True)
class _Rule:
    in_a_gate: Outcome
    # Where the other commands differ.
    elsewhere: Outcome | None = None
    # What the headline says after a number of cases or checks.
    words: str = ""


_TABLE = {
    # Nothing was owed, or all that was owed was judged.
    Reason.NOT_AFFECTED: _Rule(Outcome.QUIET),
    Reason.NOT_APPLICABLE: _Rule(Outcome.QUIET),
    Reason.NEW_CASE: _Rule(Outcome.QUIET),
    Reason.BROKEN_AT_BASE: _Rule(Outcome.QUIET),
    Reason.IDENTICAL: _Rule(Outcome.QUIET),
    Reason.PINS_CHANGED: _Rule(Outcome.QUIET),
    Reason.DROPPED: _Rule(Outcome.QUIET),
    Reason.UNSTATED: _Rule(Outcome.QUIET),
    # Another result or finding holds the failure that is behind these.
    Reason.AFTER_FAILURE: _Rule(Outcome.QUIET),
    Reason.OPERATOR_FAILED: _Rule(Outcome.QUIET),
    # The project or the command line asked for these.
    Reason.WAIVED: _Rule(Outcome.QUIET),
    Reason.FILTERED: _Rule(Outcome.LISTED),
    Reason.UNGUARDED: _Rule(Outcome.LISTED),
    Reason.ACCEPTED: _Rule(Outcome.LISTED, words="accepted"),
    Reason.KNOWN_FAILURE: _Rule(Outcome.LISTED, words="failing as the manifest expects"),
    Reason.SKIPPED_BY_PROJECT: _Rule(Outcome.LISTED, words="skipped by the project"),
    Reason.REFERENCE_SKIPPED: _Rule(Outcome.UNDECIDED, Outcome.LISTED, "skipped by the reference"),
    # Each of these leaves out one case or check. If that leaves an operator with none, NOT_JUDGED says so.
    Reason.UNMET_REQUIREMENT: _Rule(Outcome.LISTED, words="skipped for what the manifest requires"),
    Reason.NEEDS_GPU: _Rule(Outcome.LISTED, words="skipped for want of a GPU"),
    Reason.BEYOND_INTERPRETER: _Rule(Outcome.LISTED, words="skipped as beyond Triton's interpreter"),
    Reason.CANNOT_RUN_HERE: _Rule(Outcome.LISTED, words="not judged, as neither side can run here"),
    Reason.NO_REFERENCE: _Rule(Outcome.LISTED, words="with values not checked against a reference"),
    Reason.EMPTY: _Rule(Outcome.QUIET),
    # These were judged by something else than usual.
    Reason.FAILS_AT_BASE: _Rule(Outcome.LISTED, words="failing at the base too"),
    Reason.STORED_BASELINE: _Rule(
        Outcome.LISTED, words="compared with the stored baseline, as the base could not be run"
    ),
    Reason.BASE_STOOD_IN: _Rule(
        Outcome.LISTED, words="with values checked against the base's kernel, and not against a reference"
    ),
    # These decide nothing, and a reader should know of them.
    Reason.DRIFTED: _Rule(Outcome.LISTED),
    Reason.UNMONITORED: _Rule(Outcome.LISTED),
    Reason.WRAPPER_NOT_RUN: _Rule(Outcome.LISTED),
    Reason.TESTS_ALONE: _Rule(Outcome.LISTED),
    Reason.CALLS_UNKNOWN: _Rule(Outcome.LISTED),
    Reason.NOT_VARIED: _Rule(Outcome.LISTED),
    # These were owed.
    Reason.NOT_JUDGED: _Rule(Outcome.UNLESS_PARTIAL),
    Reason.KERNEL_NOT_RUN: _Rule(Outcome.UNLESS_PARTIAL),
    Reason.NO_LONGER_TESTED: _Rule(Outcome.UNLESS_PARTIAL),
    Reason.NOT_COMPILED: _Rule(Outcome.UNLESS_PARTIAL, Outcome.LISTED),
    Reason.UNVERIFIED: _Rule(Outcome.UNDECIDED, Outcome.LISTED, "not checked against the reference"),
    Reason.UNMEASURED: _Rule(Outcome.UNDECIDED, words="not measured"),
    Reason.UNSUPPORTED: _Rule(Outcome.UNDECIDED, words="skipped for a limit of kernelgate's"),
    Reason.NO_RESULT: _Rule(Outcome.UNDECIDED, words="without a result"),
    Reason.WEAK_INPUTS: _Rule(Outcome.UNDECIDED),
    Reason.NO_SCORE: _Rule(Outcome.UNDECIDED),
    # These concern no single case.
    Reason.LOW_SCORE: _Rule(Outcome.FAILS),
    Reason.FIRST_BAD_COMMIT: _Rule(Outcome.FAILS),
}
_FOR_ANY_OTHER_CAUSE = _Rule(Outcome.UNDECIDED)


def outcome_of(cause: Reason | None, plan: Plan) -> Outcome:
    """Look up what a cause does in this run, which is never UNLESS_PARTIAL."""
    rule = _rule_for(cause)
    outcome = rule.in_a_gate
    if plan.command != "gate" and rule.elsewhere:
        outcome = rule.elsewhere
    if outcome is Outcome.UNLESS_PARTIAL:
        return Outcome.LISTED if plan.is_partial else Outcome.UNDECIDED
    return outcome


def words_for(cause: Reason | None) -> str:
    """Give the words that follow a number of cases or checks with this cause."""
    return _rule_for(cause).words or f"not judged ({cause or 'no cause is given'})"


def _rule_for(cause: Reason | None) -> _Rule:
    return _TABLE.get(cause or Reason.UNKNOWN, _FOR_ANY_OTHER_CAUSE)
