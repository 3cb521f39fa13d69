"""What was owed, what the base did and what the change did give one case its verdict and its reason.

docs/verdicts.md has the same rules as a table.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ..records.case import Acceptance, Case, Weakness
from ..records.result import BLOCKING, INCONCLUSIVE, Reason, Result, Verdict
from .acceptance import with_acceptances
from .faults import faults_of, is_no_worse
from .plan import Duty, Owed

_EXHAUSTED = (Reason.OUT_OF_MEMORY, Reason.TIMED_OUT)
# A result with one of these says nothing about the base's code.
_UNUSABLE = (
    *(Reason.BASE_UNUSABLE, Reason.CANNOT_LOAD, Reason.BAD_MANIFEST),
    *(Reason.WRONG_CODE, Reason.MACHINERY_FAILED, *_EXHAUSTED),
)
# A skip with one of these is the device's doing or the project's wish, so another job may judge the case.
_CANNOT_RUN_HERE = (Reason.SKIPPED_BY_PROJECT, Reason.UNMET_REQUIREMENT, Reason.NEEDS_GPU, Reason.BEYOND_INTERPRETER)


@dataclass(frozen=True)
class Rules:
    hardware: str
    # Why a failure that the base shares blocks too. Empty if it does not.
    strict_because: str = ""
    # Those that the change adds.
    acceptances: Sequence[Acceptance] = ()
    # Whether any kernel has given an answer in this run, which shows that the machine can run them.
    machine_works: bool = True

    def accepts(self, op: str, weakness: Weakness) -> str:
        """Give the change's reason for weakening an operator's gate in this way, if it has one."""
        return next((entry.reason for entry in self.acceptances if entry.op == op and weakness in entry.weakens), "")


def judge_case(owed: Owed, base: Result | None, head: Result | None, rules: Rules) -> Result | None:
    """Give a gate's case its result. None means that the case does not exist: it times a pass that neither side has."""
    if owed.duty is Duty.NOTHING:
        message = "not affected by this change; --all runs it"
        return Result.of(owed.case, rules.hardware, "skipped", message, reason=Reason.NOT_AFFECTED, not_affected=True)
    if head is None:
        return Result.of(owed.case, rules.hardware, "undecided", "the change gave no result", reason=Reason.NO_RESULT)
    if does_not_exist(owed.case, head):
        return _without_gradients(owed, base, head, rules)
    if head.verdict == "failed":
        return judge_failure(owed, base, head, rules)
    if head.verdict == "error":
        return _error(owed, base, head, rules)
    if head.reason == Reason.KNOWN_FAILURE:
        return _known_failure(owed, base, head, rules)
    if head.verdict == "skipped":
        return _skip(owed, base, head, rules)
    if owed.duty is Duty.IMPORT:
        what = "its tests run" if owed.case.test_file else f"{head.op} imports, but its cases run"
        message = f"{what} only on {', '.join(owed.case.devices)}"
        return replace(head, verdict="skipped", reason=Reason.CANNOT_RUN_HERE, message=message)
    if owed.duty is Duty.COMPARE:
        return _speed(owed, base, head, rules)
    if owed.case.test_file:
        return _lost_tests(owed, base, head, rules)
    return head


def worse(first: Result, second: Result) -> Result:
    """Give the worse of two results for one case, or on a tie the first."""

    def gravity(result: Result) -> tuple[bool, ...]:
        # Every share of a run reports what concerns the whole, and one that broke off has only a placeholder.
        is_real = result.reason != Reason.NO_RESULT
        is_excused = result.verdict == "skipped" or result.reason == Reason.ACCEPTED
        return result.verdict in BLOCKING, result.verdict in INCONCLUSIVE, is_real, is_excused

    return max(first, second, key=gravity)


def refused_weakening(op: str, kind: Weakness, hardware: str, message: str, is_certain: bool) -> Result:
    """Give the result for a weakening that the change does not accept. One that cannot be ruled out is undecided."""
    verdict: Verdict = "failed" if is_certain else "undecided"
    return Result(f"{op}/weakens:{kind}", "correctness", op, {}, hardware, verdict, message, reason=Reason.WEAKENED)


def does_not_exist(case: Case, result: Result) -> bool:
    """Whether a case times a backward pass that nobody asked for, of an operator that has none."""
    return case.mode_is_implied and result.reason == Reason.NO_GRADIENTS


def is_unusable(base: Result) -> bool:
    return base.reason in _UNUSABLE


def explained(result: Result, verdict: Verdict, reason: Reason | None, words: str) -> Result:
    """Change a result's verdict, and explain that first. Figures that decide a verdict stay at the head."""
    lines = [result.message, words] if result.comparisons else [words, result.message]
    return replace(result, verdict=verdict, reason=reason, message="\n".join(filter(None, lines)))


def how_to_accept(op: str, weakness: Weakness) -> str:
    return f'if that is intended, add [[accept]] with op = "{op}", weakens = ["{weakness}"] and a reason'


def judge_failure(owed: Owed, base: Result | None, head: Result, rules: Rules) -> Result:
    """Let a failure pass only if the base's kernel has each of its faults, and no milder."""
    if not owed.for_base or not base:
        return head
    if is_unusable(base):
        is_alike = head.reason == base.reason or (head.reason in _EXHAUSTED and base.reason in _EXHAUSTED)
        if is_alike and not rules.strict_because:
            words = "the base cannot be run either, so this machine may be the cause"
            return explained(head, "undecided", head.reason, words)
        if not owed.at_base:
            return head
        return explained(head, "failed", head.reason, f"whether the base fails too is not known: {_why(base)}")
    if not faults_of(base) and base.verdict != "failed":
        return head
    if not is_no_worse(head, base):
        return explained(head, "failed", Reason.WORSE_THAN_BASE, "the base fails too, but not as badly")
    if rules.strict_because:
        return explained(head, "failed", Reason.FAILS_AT_BASE, f"it fails at the base too, {rules.strict_because}")
    if head.reason == Reason.RAISED_OUTSIDE and not rules.machine_works:
        words = "a library raises this at the base too, and no kernel has run here"
        return explained(head, "undecided", head.reason, words)
    if owed.case.test_file:
        tests_kept = _lost_tests(owed, base, head, rules)
        if tests_kept.verdict == "undecided":
            return tests_kept
    return explained(head, "skipped", Reason.FAILS_AT_BASE, "it fails at the base too, and no worse")


def _known_failure(owed: Owed, base: Result | None, head: Result, rules: Rules) -> Result:
    """Keep an `xfail` entry from excusing more than the failure that it was written for."""
    if not owed.at_base or rules.accepts(head.op, "checks"):
        return head
    if not base or is_unusable(base):
        words = f"whether its known failure got worse is not known: {_why(base)}"
        return explained(head, "undecided", Reason.BASE_UNUSABLE, words)
    if is_no_worse(head, base):
        return head
    faults = [fault.message for fault in faults_of(head)]
    words = "\n".join(["its known failure is worse than at the base", *faults, how_to_accept(head.op, "checks")])
    return explained(head, "failed", Reason.WORSE_THAN_BASE, words)


def _error(owed: Owed, base: Result | None, head: Result, rules: Rules) -> Result:
    """Leave an error as it is, unless it is an adopted file's old one, or the change took away what a case names."""
    old, new = owed.at_base, owed.case
    # A folder of tests is adopted whole, with the files that need a package which is not installed here.
    if new.is_adopted_file and not head.reason and base and not is_unusable(base) and is_no_worse(head, base):
        return judge_failure(owed, base, head, rules)
    is_same_entry = old is not None and (old.operator, old.params) == (new.operator, new.params)
    if head.reason == Reason.BAD_MANIFEST and is_same_entry and base and base.verdict != "error":
        words = "the base has what the manifest names, and this change does not"
        return explained(head, "failed", Reason.CANNOT_LOAD, words)
    return head


def _skip(owed: Owed, base: Result | None, head: Result, rules: Rules) -> Result:
    if head.reason == Reason.OPERATOR_FAILED:
        return head
    is_skipped_at_base = base is not None and base.verdict == "skipped" and base.reason != Reason.KNOWN_FAILURE
    if owed.at_base and not is_skipped_at_base:
        return _no_longer_run(base, head, rules, "it ran at the base, and is skipped now")
    if head.reason == Reason.NOT_APPLICABLE and owed.case.is_adopted_file:  # pytest's settings leave it out
        return head
    if head.reason in _CANNOT_RUN_HERE:
        return replace(head, reason=Reason.CANNOT_RUN_HERE)
    return _accepted(head, rules) or replace(head, verdict="undecided")


def _without_gradients(owed: Owed, base: Result | None, head: Result, rules: Rules) -> Result | None:
    if not owed.at_base or (base and base.verdict != "passed"):
        return None
    return _no_longer_run(base, head, rules, "the base has this pass")


def _lost_tests(owed: Owed, base: Result | None, head: Result, rules: Rules) -> Result:
    """Judge a test file by whether its tests still run."""

    def tests(result: Result, *verdicts: str) -> set[str]:
        return {finding.check for finding in result.findings if finding.verdict in verdicts}

    if not owed.at_base:
        return head
    if not base or is_unusable(base):
        if base and not tests(head, "skipped"):
            return head
        return _no_longer_run(base, head, rules, "")
    ran, runs = tests(base, "passed", "failed"), tests(head, "passed", "failed")
    lost = ran & tests(head, "skipped")
    if not lost and len(runs) < len(ran):  # a test that is gone while another has come was renamed
        lost = ran - runs
    if not lost:
        return head
    words = f"these tests ran at the base, and do not now: {', '.join(sorted(lost)[:5])}"
    return _no_longer_run(base, head, rules, words)


def _no_longer_run(base: Result | None, head: Result, rules: Rules, what: str) -> Result:
    if accepted := _accepted(head, rules):
        return accepted
    if not base or is_unusable(base):
        words = f"whether the base skips this too is not known: {_why(base)}"
        return explained(head, "undecided", Reason.BASE_UNUSABLE, words)
    return explained(head, "undecided", Reason.NEWLY_SKIPPED, f"{what}; {how_to_accept(head.op, 'cases')}")


def _accepted(head: Result, rules: Rules) -> Result | None:
    """Let a case go unjudged, if the change accepts that."""
    reason = rules.accepts(head.op, "cases")
    if not reason:
        return None
    return explained(head, "passed" if head.verdict == "passed" else "skipped", Reason.ACCEPTED, f"accepted ({reason})")


def _speed(owed: Owed, base: Result | None, head: Result, rules: Rules) -> Result:
    if head.verdict == "undecided" and not head.comparisons:
        return head
    if not owed.at_base:
        return explained(head, "new", Reason.NEW_CASE, "the base does not have this case")
    if not base:
        if head.verdict in BLOCKING:
            return head
        return explained(head, "undecided", Reason.NO_RESULT, "the base gave no result")
    if base.reason == Reason.WRONG_CODE:
        return explained(head, "undecided", Reason.WRONG_CODE, f"the base did not run its own code: {base.message}")
    if is_unusable(base) and not head.comparisons:
        return _not_compared(base, head, rules)
    if is_unusable(base):
        words = f"the stored baseline decides, since {_why(base)}"
        head = explained(head, head.verdict, Reason.STORED_BASELINE, words)
    elif not head.comparisons and base.verdict in ("failed", "error", "skipped"):
        return explained(head, "new", Reason.BROKEN_AT_BASE, f"it is broken at the base: {base.message}")
    elif not head.comparisons:
        return explained(head, "undecided", Reason.NO_RESULT, "the two sides were not compared")
    return with_acceptances(owed.case, head, rules.acceptances)


def _not_compared(base: Result, head: Result, rules: Rules) -> Result:
    words = f"no stored baseline has this case, and {_why(base)}"
    if base.reason not in _EXHAUSTED:
        return explained(head, "undecided", Reason.BASE_UNUSABLE, words)
    # The change may be what mends that, and then nothing else could let it pass.
    for entry in rules.acceptances:
        if entry.op == head.op and (entry.up_to or "cases" in entry.weakens):
            return explained(head, "new", Reason.ACCEPTED, f"accepted ({entry.reason}): {words}")
    return explained(head, "undecided", Reason.BASE_UNUSABLE, f"{words}\n{how_to_accept(head.op, 'cases')}")


def _why(base: Result | None) -> str:
    if not base:
        return "the base gave no result"
    words = f"the base could not be run: {base.message}"
    if base.reason == Reason.CANNOT_LOAD:
        words += "\nif it needs generated or compiled files, name a `build` command"
    return words
