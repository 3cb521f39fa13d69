"""Gives one case of a gate its verdict, from its duty, the base's result and the head's result.

docs/verdicts.md has the same rules as a table.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ..records.case import Acceptance, Case, Weakness
from ..records.plan import Plan
from ..records.result import BLOCKING, INCONCLUSIVE, Finding, Reason, Result, Verdict
from ..report.advice import format_accept_entry
from ..shortening import join_some
from .acceptance import apply_acceptances
from .faults import get_faults, is_no_worse, mark_fault_ages
from .gaps import GapOutcome, outcome_of
from .plan import Duty, PlannedCase
from .targets import get_refused_targets

_OUT_OF_RESOURCES = (Reason.OUT_OF_MEMORY, Reason.TIMED_OUT)
# A result with one of these says nothing about the base's code.
_UNUSABLE = (
    Reason.BASE_UNUSABLE,
    Reason.CANNOT_LOAD,
    Reason.BAD_MANIFEST,
    Reason.WRONG_CODE,
    Reason.MACHINERY_FAILED,
    Reason.NOT_SENT,
    *_OUT_OF_RESOURCES,
)
# A skip with one of these is the device's doing or the project's wish, so another job may judge the case.
_CANNOT_RUN_HERE = (Reason.SKIPPED_BY_PROJECT, Reason.UNMET_REQUIREMENT, Reason.NEEDS_GPU, Reason.BEYOND_INTERPRETER)


@dataclass(frozen=True)
class Rules:
    """The facts about a whole run that bear on the verdict of each case."""

    hardware: str
    # Why a failure that the base shares blocks too. Empty if it does not.
    strict_because: str = ""
    # The `[[accept]]` entries that the change adds.
    acceptances: Sequence[Acceptance] = ()
    # Whether any kernel has given an answer in this run, which shows that the machine can run them.
    machine_works: bool = True

    def acceptance_reason(self, op: str, weakness: Weakness) -> str:
        """Return the reason that the change's author gives for relaxing an operator's checks, or "" if there is none.

        It comes from an `[[accept]]` entry that the change adds to the manifest. `weakness` is what is relaxed:
        "cases", "checks", "inputs" or "thresholds".
        """
        return next((entry.reason for entry in self.acceptances if entry.op == op and weakness in entry.weakens), "")


def judge_case(planned: PlannedCase, base: Result | None, head: Result | None, rules: Rules) -> Result | None:
    """Return the final result of a gate's case, given what the base and the head did with it.

    Returns None if the case does not exist, because it times a backward pass that neither side has.
    """
    if planned.duty is Duty.NOTHING:
        message = "not affected by this change; --all runs it"
        return Result.of(
            planned.case, rules.hardware, "skipped", message, reason=Reason.NOT_AFFECTED, not_affected=True
        )
    if head is None:
        return Result.of(
            planned.case, rules.hardware, "undecided", "the change gave no result", reason=Reason.NO_RESULT
        )
    if is_missing_backward_pass(planned.case, head):
        return _judge_missing_backward(planned, base, head, rules)
    if head.verdict == "failed":
        return judge_failure(planned, base, head, rules)
    if head.verdict == "error":
        return _judge_error(planned, base, head, rules)
    if head.reason == Reason.KNOWN_FAILURE:
        return _judge_known_failure(planned, base, head, rules)
    if head.verdict == "skipped":
        return _judge_skip(planned, base, head, rules)
    if planned.duty is Duty.IMPORT:
        what = "its tests run" if planned.case.test_file else f"{head.op} imports, but its cases run"
        message = f"{what} only on {', '.join(planned.case.devices)}"
        return replace(head, verdict="skipped", reason=Reason.CANNOT_RUN_HERE, message=message)
    if planned.duty is Duty.COMPARE:
        return _judge_speed(planned, base, head, rules)
    if planned.case.test_file:
        return _judge_lost_tests(planned, base, head, rules)
    return _judge_refused_targets(planned, base, head, rules)


def pick_worse_result(first: Result, second: Result, plan: Plan) -> Result:
    """Return the worse of two results for one case, or the first on a tie."""

    def severity(result: Result) -> tuple[bool, ...]:
        """Return a sort key that is larger for a worse result."""
        # Every shard of a run reports what concerns the whole, and one that broke off has only a placeholder.
        is_real = result.reason != Reason.NO_RESULT
        is_excused = result.verdict == "skipped" or result.reason == Reason.ACCEPTED
        outcome = outcome_of(result.reason, plan) if result.verdict == "skipped" else None
        fails = result.verdict in BLOCKING or outcome is GapOutcome.FAILS
        is_undecided = result.verdict in INCONCLUSIVE or (is_real and outcome is GapOutcome.UNDECIDED)
        return fails, is_undecided, is_real, is_excused

    return max(first, second, key=severity)


def refused_weakening(op: str, kind: Weakness, hardware: str, message: str, is_certain: bool) -> Result:
    """Build the result that blocks a change for relaxing an operator's checks without an `[[accept]]` entry.

    `kind` says what was relaxed, such as "cases" or "thresholds". The result is failed if `is_certain`, and undecided
    if the relaxation merely could not be ruled out.
    """
    verdict: Verdict = "failed" if is_certain else "undecided"
    return Result(f"{op}/weakens:{kind}", "correctness", op, {}, hardware, verdict, message, reason=Reason.WEAKENED)


def is_missing_backward_pass(case: Case, result: Result) -> bool:
    """Return whether a case that times a backward pass found no gradients, and was only there by default.

    A backward pass that the manifest asks for explicitly does not count.
    """
    return case.mode_is_implied and result.reason == Reason.NO_GRADIENTS


def is_unusable(base: Result) -> bool:
    """Return whether a result says nothing about the code, as after a failed import or a timeout."""
    return base.reason in _UNUSABLE


def with_new_verdict(result: Result, verdict: Verdict, reason: Reason | None, explanation: str) -> Result:
    """Return a copy of a result with a new verdict and reason, and with an explanation added to its message.

    The explanation comes first, unless the result has comparisons, whose figures stay at the top.
    """
    lines = [result.message, explanation] if result.comparisons else [explanation, result.message]
    message = "\n".join(filter(None, lines))
    explanations = [explanation, *result.explanations]
    return replace(result, verdict=verdict, reason=reason, message=message, explanations=explanations)


def fail_with_faults(result: Result, reason: Reason | None, faults: Sequence[Finding]) -> Result:
    """Return a copy of a result marked as failed for `reason`, with the messages of `faults` put before its own."""
    lines = [*(fault.message for fault in faults), result.message]
    return replace(result, verdict="failed", reason=reason, message="\n".join(filter(None, lines)))


def how_to_accept(op: str, weakness: Weakness) -> str:
    """Return advice with the `[[accept]]` entry to paste into the manifest to allow relaxing an operator's checks.

    `weakness` is what is relaxed: "cases", "checks", "inputs" or "thresholds".
    """
    return f"if that is intended, add to the manifest:\n{format_accept_entry(op=op, weakens=[weakness])}"


def excuse_lack_of_memory(result: Result) -> Result:
    """Make a case undecided that failed only for lack of memory. That is the machine's fault, unless a base fits."""
    if result.verdict != "failed" or result.reason != Reason.OUT_OF_MEMORY:
        return result
    explanation = "it does not fit this machine's memory, even alone; make it smaller, or give it `requires.memory_gb`"
    return with_new_verdict(result, "undecided", Reason.OUT_OF_MEMORY, explanation)


def judge_failure(planned: PlannedCase, base: Result | None, head: Result, rules: Rules) -> Result:
    """Judge a case that fails at the head, letting it pass only if the base has each fault at least as badly."""
    if not planned.for_base or not base:
        return excuse_lack_of_memory(head)
    if is_unusable(base):
        is_alike = head.reason == base.reason or (head.reason in _OUT_OF_RESOURCES and base.reason in _OUT_OF_RESOURCES)
        if is_alike and not rules.strict_because:
            explanation = "the base cannot be run either, so this machine may be the cause"
            return with_new_verdict(head, "undecided", head.reason, explanation)
        if not planned.at_base:
            return excuse_lack_of_memory(head)
        explanation = f"whether the base fails too is not known: {_describe_unusable_base(base)}"
        return with_new_verdict(head, "failed", head.reason or Reason.BASE_UNUSABLE, explanation)
    if not get_faults(base) and base.verdict != "failed":
        return head
    if not is_no_worse(head, base):
        marked = mark_fault_ages(head, base)
        return with_new_verdict(marked, "failed", Reason.WORSE_THAN_BASE, "the base fails too, but not as badly")
    if rules.strict_because:
        return with_new_verdict(
            head, "failed", Reason.FAILS_AT_BASE, f"it fails at the base too, {rules.strict_because}"
        )
    if head.reason == Reason.RAISED_OUTSIDE and not rules.machine_works:
        explanation = "a library raises this at the base too, and no kernel has run here"
        return with_new_verdict(head, "undecided", head.reason, explanation)
    if planned.case.test_file:
        with_lost_tests = _judge_lost_tests(planned, base, head, rules)
        if with_lost_tests.verdict == "undecided":
            return with_lost_tests
    return with_new_verdict(head, "skipped", Reason.FAILS_AT_BASE, "it fails at the base too, and no worse")


def _judge_known_failure(planned: PlannedCase, base: Result | None, head: Result, rules: Rules) -> Result:
    """Judge a case that fails as its `xfail` entry expects, and fail it if it is worse than at the base."""
    if not planned.at_base or rules.acceptance_reason(head.op, "checks"):
        return head
    if not base or is_unusable(base):
        explanation = f"whether its known failure got worse is not known: {_describe_unusable_base(base)}"
        return with_new_verdict(head, "undecided", Reason.BASE_UNUSABLE, explanation)
    if is_no_worse(head, base):
        return head
    faults = [fault.message for fault in get_faults(head)]
    explanation = "\n".join(["its known failure is worse than at the base", *faults, how_to_accept(head.op, "checks")])
    return with_new_verdict(mark_fault_ages(head, base), "failed", Reason.WORSE_THAN_BASE, explanation)


def _judge_error(planned: PlannedCase, base: Result | None, head: Result, rules: Rules) -> Result:
    """Return the final result of a case that ended in an error at the head, which usually stays an error.

    An error in one of the project's own pytest files passes if the base has it too. An error becomes a failure if the
    change removed something that the manifest still names.
    """
    old, new = planned.at_base, planned.case
    # A folder of tests is adopted whole, with the files that need a package which is not installed here.
    if new.is_adopted_file and not head.reason and base and not is_unusable(base) and is_no_worse(head, base):
        return judge_failure(planned, base, head, rules)
    is_same_entry = old is not None and (old.operator, old.params) == (new.operator, new.params)
    if head.reason == Reason.BAD_MANIFEST and is_same_entry and base and base.verdict != "error":
        explanation = "the base has what the manifest names, and this change does not"
        return with_new_verdict(head, "failed", Reason.CANNOT_LOAD, explanation)
    return head


def _judge_skip(planned: PlannedCase, base: Result | None, head: Result, rules: Rules) -> Result:
    """Judge a case that the head skipped. A new or unexplained skip is undecided, unless it is accepted."""
    if head.reason in (Reason.OPERATOR_FAILED, Reason.TOO_FEW_GPUS):
        return head
    is_skipped_at_base = base is not None and base.verdict == "skipped" and base.reason != Reason.KNOWN_FAILURE
    if planned.at_base and not is_skipped_at_base:
        return _judge_newly_skipped(base, head, rules, "it ran at the base, and is skipped now")
    if head.reason == Reason.NOT_APPLICABLE and planned.case.is_adopted_file:  # pytest's settings leave it out
        return head
    if head.reason in _CANNOT_RUN_HERE:
        return replace(head, reason=Reason.CANNOT_RUN_HERE)
    return _accept_skip(head, rules) or replace(head, verdict="undecided")


def _judge_missing_backward(planned: PlannedCase, base: Result | None, head: Result, rules: Rules) -> Result | None:
    """Judge a perf case whose backward pass the head lacks. Return None if the base did not run it either."""
    if not planned.at_base or (base and base.verdict != "passed"):
        return None
    return _judge_newly_skipped(base, head, rules, "the base has this pass")


def _judge_lost_tests(planned: PlannedCase, base: Result | None, head: Result, rules: Rules) -> Result:
    """Make a test file's result undecided if tests that ran at the base no longer run, unless that is accepted."""

    def tests_with(result: Result, *verdicts: str) -> set[str]:
        """Return the ids of a file's tests that have one of these verdicts."""
        return {finding.check for finding in result.findings if finding.verdict in verdicts}

    if not planned.at_base:
        return head
    if not base or is_unusable(base):
        if base and not tests_with(head, "skipped"):
            return head
        return _judge_newly_skipped(base, head, rules, "")
    ran, runs = tests_with(base, "passed", "failed"), tests_with(head, "passed", "failed")
    lost = ran & tests_with(head, "skipped")
    if not lost and len(runs) < len(ran):  # a test that is gone while another has come was renamed
        lost = ran - runs
    if not lost:
        return head
    explanation = f"these tests ran at the base, and do not now: {join_some(sorted(lost), 5)}"
    return _judge_newly_skipped(base, head, rules, explanation)


def _judge_refused_targets(planned: PlannedCase, base: Result | None, head: Result, rules: Rules) -> Result:
    """Make a case undecided if the change refuses a target for which the base compiled it, unless that is accepted."""
    refused = get_refused_targets(head)
    if not refused or not planned.at_base or rules.acceptance_reason(head.op, "checks"):
        return head
    if not base or is_unusable(base):
        return _judge_newly_skipped(base, head, rules, "")
    lost = refused & {finding.target for finding in base.findings if finding.verdict == "passed"}
    if not lost:
        return head
    explanation = f"it compiled for {', '.join(sorted(lost))} at the base, and is refused there now"
    return _judge_newly_skipped(base, head, rules, explanation)


def _judge_newly_skipped(base: Result | None, head: Result, rules: Rules, what: str) -> Result:
    """Make a case undecided because the head skips what the base may have run, unless that is accepted.

    `what` tells the user what is no longer run.
    """
    accepted = _accept_skip(head, rules)
    if accepted:
        return accepted
    if not base or is_unusable(base):
        explanation = f"whether the base skips this too is not known: {_describe_unusable_base(base)}"
        return with_new_verdict(head, "undecided", Reason.BASE_UNUSABLE, explanation)
    return with_new_verdict(head, "undecided", Reason.NEWLY_SKIPPED, f"{what}; {how_to_accept(head.op, 'cases')}")


def _accept_skip(head: Result, rules: Rules) -> Result | None:
    """Return the result of a case with skipped work marked as approved, or None if the change does not approve it.

    It does by adding an `[[accept]]` entry to the manifest that lets the operator have fewer cases.
    """
    reason = rules.acceptance_reason(head.op, "cases")
    if not reason:
        return None
    return with_new_verdict(
        head, "passed" if head.verdict == "passed" else "skipped", Reason.ACCEPTED, f"accepted ({reason})"
    )


def _judge_speed(planned: PlannedCase, base: Result | None, head: Result, rules: Rules) -> Result:
    """Return the final result of a perf case that the head measured, given both sides' results.

    A case that the base lacks or fails counts as new. If the base cannot be run, the stored baseline decides, or else
    the case is undecided. A slowdown passes if an `[[accept]]` entry allows it.
    """
    if head.verdict == "undecided" and not head.comparisons:
        return head
    if not planned.at_base:
        return with_new_verdict(head, "new", Reason.NEW_CASE, "the base does not have this case")
    if not base:
        if head.verdict in BLOCKING:
            return head
        return with_new_verdict(head, "undecided", Reason.NO_RESULT, "the base gave no result")
    if base.reason == Reason.WRONG_CODE:
        return with_new_verdict(
            head, "undecided", Reason.WRONG_CODE, f"the base did not run its own code: {base.message}"
        )
    if is_unusable(base) and not head.comparisons:
        return _judge_uncompared(base, head, rules)
    if is_unusable(base):
        explanation = f"the stored baseline decides, since {_describe_unusable_base(base)}"
        head = with_new_verdict(head, head.verdict, Reason.STORED_BASELINE, explanation)
    elif not head.comparisons and base.verdict in ("failed", "error", "skipped"):
        return with_new_verdict(head, "new", Reason.BROKEN_AT_BASE, f"it is broken at the base: {base.message}")
    elif not head.comparisons:
        return with_new_verdict(head, "undecided", Reason.NO_RESULT, "the two sides were not compared")
    return apply_acceptances(planned.case, head, rules.acceptances)


def _judge_uncompared(base: Result, head: Result, rules: Rules) -> Result:
    """Judge a perf case that the base cannot run and no stored baseline has. It is undecided unless accepted."""
    explanation = f"no stored baseline has this case, and {_describe_unusable_base(base)}"
    if base.reason not in _OUT_OF_RESOURCES:
        return with_new_verdict(head, "undecided", Reason.BASE_UNUSABLE, explanation)
    # The change may be what mends that, and then nothing else could let it pass.
    for entry in rules.acceptances:
        if entry.op == head.op and (entry.up_to or "cases" in entry.weakens):
            return with_new_verdict(head, "new", Reason.ACCEPTED, f"accepted ({entry.reason}): {explanation}")
    return with_new_verdict(
        head, "undecided", Reason.BASE_UNUSABLE, f"{explanation}\n{how_to_accept(head.op, 'cases')}"
    )


def _describe_unusable_base(base: Result | None) -> str:
    """Return a clause that tells the user why the base gave no usable result."""
    if not base:
        return "the base gave no result"
    explanation = f"the base could not be run: {base.message}"
    if base.reason == Reason.CANNOT_LOAD:
        explanation += "\nif it needs generated or compiled files, name a `build` command"
    return explanation
