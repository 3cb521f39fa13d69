"""Says what each cause of "not judged" does to a run's verdict. docs/verdicts.md has the same table."""

from dataclasses import dataclass
from enum import Enum, auto

from ..records.plan import Plan
from ..records.result import Gap, Reason
from .commands import get_command_rules

__all__ = ["Gap", "GapOutcome", "outcome_of", "words_for"]


class GapOutcome(Enum):
    """What a gap does to the verdict of its run."""

    # It passes, and only the report's details show it.
    QUIET = auto()
    # It passes, and the headline names it.
    LISTED = auto()
    # This device cannot judge it. It is undecided, or listed if another job judges it.
    UNLESS_PARTIAL = auto()
    UNDECIDED = auto()
    FAILS = auto()


@dataclass(frozen=True)
class _GapRule:
    """One row of the table: the outcome of a cause, and the words that report it."""

    in_a_gate: GapOutcome
    # None: the same as in a gate.
    in_other_commands: GapOutcome | None = None
    # What the headline says after a number of cases or checks.
    words: str = ""


_RULES = {
    # Nothing was owed, or all that was owed was judged.
    Reason.NOT_AFFECTED: _GapRule(GapOutcome.QUIET),
    Reason.NOT_APPLICABLE: _GapRule(GapOutcome.QUIET),
    Reason.NEW_CASE: _GapRule(GapOutcome.QUIET),
    Reason.BROKEN_AT_BASE: _GapRule(GapOutcome.QUIET),
    Reason.IDENTICAL: _GapRule(GapOutcome.QUIET),
    Reason.PINS_CHANGED: _GapRule(GapOutcome.QUIET),
    Reason.DROPPED: _GapRule(GapOutcome.QUIET),
    Reason.UNSTATED: _GapRule(GapOutcome.QUIET),
    # Another result or finding holds the failure that is behind these.
    Reason.AFTER_FAILURE: _GapRule(GapOutcome.QUIET),
    Reason.OPERATOR_FAILED: _GapRule(GapOutcome.QUIET),
    # The project or the command line asked for these.
    Reason.WAIVED: _GapRule(GapOutcome.QUIET),
    Reason.FILTERED: _GapRule(GapOutcome.LISTED),
    Reason.UNGUARDED: _GapRule(GapOutcome.LISTED),
    Reason.ACCEPTED: _GapRule(GapOutcome.LISTED, words="accepted"),
    Reason.KNOWN_FAILURE: _GapRule(GapOutcome.LISTED, words="failing as the manifest expects"),
    Reason.SKIPPED_BY_PROJECT: _GapRule(GapOutcome.LISTED, words="skipped by the project"),
    Reason.TARGET_REFUSED: _GapRule(GapOutcome.LISTED, words="skipped on a target that the project refuses"),
    Reason.REFERENCE_SKIPPED: _GapRule(GapOutcome.UNDECIDED, GapOutcome.LISTED, "skipped by the reference"),
    # Each of these leaves out one case or check. If that leaves an operator with none, NOT_JUDGED says so.
    Reason.UNMET_REQUIREMENT: _GapRule(GapOutcome.LISTED, words="skipped for what the manifest requires"),
    Reason.NEEDS_GPU: _GapRule(GapOutcome.LISTED, words="skipped for want of a GPU"),
    Reason.BEYOND_INTERPRETER: _GapRule(GapOutcome.LISTED, words="skipped as beyond Triton's interpreter"),
    Reason.CANNOT_RUN_HERE: _GapRule(GapOutcome.LISTED, words="not judged, as neither side can run here"),
    Reason.NO_REFERENCE: _GapRule(GapOutcome.LISTED, words="with values not checked against a reference"),
    Reason.EMPTY: _GapRule(GapOutcome.QUIET),
    # These were judged by something else than usual.
    Reason.FAILS_AT_BASE: _GapRule(GapOutcome.LISTED, words="failing at the base too"),
    Reason.STORED_BASELINE: _GapRule(
        GapOutcome.LISTED, words="compared with the stored baseline, as the base could not be run"
    ),
    Reason.BASE_STOOD_IN: _GapRule(
        GapOutcome.LISTED, words="with values checked against the base's kernel, and not against a reference"
    ),
    # These decide nothing, and a reader should know of them.
    Reason.ONLY_COMPILED: _GapRule(GapOutcome.LISTED),
    Reason.SIZE_UNKNOWN: _GapRule(GapOutcome.LISTED, words="could not work out a safe size"),
    Reason.DRIFTED: _GapRule(GapOutcome.LISTED),
    Reason.UNMONITORED: _GapRule(GapOutcome.LISTED),
    Reason.WRAPPER_NOT_RUN: _GapRule(GapOutcome.LISTED),
    Reason.TESTS_ALONE: _GapRule(GapOutcome.LISTED),
    Reason.CALLS_UNKNOWN: _GapRule(GapOutcome.LISTED),
    Reason.NOT_SENT: _GapRule(GapOutcome.LISTED),
    Reason.NOT_VARIED: _GapRule(GapOutcome.LISTED),
    # These were owed.
    Reason.NOT_JUDGED: _GapRule(GapOutcome.UNLESS_PARTIAL),
    Reason.KERNEL_NOT_RUN: _GapRule(GapOutcome.UNLESS_PARTIAL),
    Reason.NO_LONGER_TESTED: _GapRule(GapOutcome.UNLESS_PARTIAL),
    Reason.NOT_COMPILED: _GapRule(GapOutcome.UNLESS_PARTIAL, GapOutcome.LISTED),
    Reason.TOO_FEW_GPUS: _GapRule(GapOutcome.UNLESS_PARTIAL, GapOutcome.LISTED, "skipped for want of several GPUs"),
    Reason.UNVERIFIED: _GapRule(GapOutcome.UNDECIDED, GapOutcome.LISTED, "not checked against the reference"),
    Reason.UNMEASURED: _GapRule(GapOutcome.UNDECIDED, words="not measured"),
    Reason.UNSUPPORTED: _GapRule(GapOutcome.UNDECIDED, words="skipped for a limit of kernelgate's"),
    Reason.NO_RESULT: _GapRule(GapOutcome.UNDECIDED, words="without a result"),
    Reason.WEAK_INPUTS: _GapRule(GapOutcome.UNDECIDED),
    Reason.TOO_FEW_CASES: _GapRule(GapOutcome.UNDECIDED),
    Reason.NO_SCORE: _GapRule(GapOutcome.UNDECIDED),
    # These concern no single case.
    Reason.LOW_SCORE: _GapRule(GapOutcome.FAILS),
    Reason.FIRST_BAD_COMMIT: _GapRule(GapOutcome.FAILS),
}
_DEFAULT_RULE = _GapRule(GapOutcome.UNDECIDED)


def outcome_of(cause: Reason | None, plan: Plan) -> GapOutcome:
    """Return the effect on a run's verdict of something that was skipped or left unjudged for the reason `cause`.

    It passes quietly, passes and is named in the headline, leaves the run undecided, or fails it. `plan` gives the
    command and whether --partial was passed, so the answer is never UNLESS_PARTIAL.
    """
    rule = _look_up_rule(cause)
    outcome = rule.in_a_gate
    if rule.in_other_commands and not get_command_rules(plan.command).judges_a_change:
        outcome = rule.in_other_commands
    if outcome is GapOutcome.UNLESS_PARTIAL:
        return GapOutcome.LISTED if plan.is_partial else GapOutcome.UNDECIDED
    return outcome


def words_for(cause: Reason | None) -> str:
    """Return the headline's words for a cause, as "not measured" in "3 cases not measured"."""
    return _look_up_rule(cause).words or f"not judged ({cause or 'no cause is given'})"


def _look_up_rule(cause: Reason | None) -> _GapRule:
    """Return the rule for a reason why something went unjudged: its effect on the run's verdict, and its wording.

    A reason that the table lacks leaves the run undecided.
    """
    return _RULES.get(cause or Reason.UNKNOWN, _DEFAULT_RULE)
