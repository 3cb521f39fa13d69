"""The gate's one judgement: what was owed, what the base did and what the change did give a verdict and a reason.

Everything here is pure. docs/gate.md has the same rules as a table.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ..compare.acceptance import with_acceptances
from ..records.case import Acceptance
from ..records.result import BLOCKING, Finding, Reason, Result, Verdict
from ..run.timing import does_not_exist
from .plan import Duty, Owed

# A result with one of these says nothing about the base's code.
_UNUSABLE = (
    *(Reason.BASE_UNUSABLE, Reason.CANNOT_LOAD, Reason.BAD_MANIFEST),
    *(Reason.WRONG_CODE, Reason.MACHINERY_FAILED, Reason.OUT_OF_MEMORY),
)
# Rounding alone moves the size of an error a little.
_NO_WORSE_WITHIN = 1.05


@dataclass(frozen=True)
class Rules:
    hardware: str
    strict: bool = False
    # Those that the change adds.
    acceptances: Sequence[Acceptance] = ()
    # Whether any kernel has given an answer in this run, which shows that the machine can run them.
    machine_works: bool = True


def judge(owed: Owed, base: Result | None, head: Result | None, rules: Rules) -> Result | None:
    """Give a case its final result. None means that the case does not exist: it times a pass that neither side has."""
    if owed.duty is Duty.NOTHING:
        message = "not affected by this change; --all runs it"
        return Result.of(owed.case, rules.hardware, "skipped", message, reason=Reason.NOT_AFFECTED, not_affected=True)
    if head is None:
        return Result.of(owed.case, rules.hardware, "undecided", "the change gave no result", reason=Reason.NO_RESULT)
    if does_not_exist(owed.case, head):
        return _without_gradients(owed, base, head, rules)
    if head.verdict == "failed":
        return _failure(owed, base, head, rules)
    if head.verdict == "error":
        return _error(owed, base, head)
    if head.verdict == "skipped":
        return _skip(owed, base, head, rules)
    if owed.duty is Duty.IMPORT:
        message = f"{head.op} imports, but its cases run only on {', '.join(owed.case.devices)}"
        message = f"its tests run only on {', '.join(owed.case.devices)}" if owed.case.test_file else message
        return replace(head, verdict="skipped", reason=Reason.CANNOT_RUN_HERE, message=message)
    if owed.duty is Duty.CHECK:
        return _lost_tests(owed, base, head, rules) if owed.case.test_file else head
    return _speed(owed, base, head, rules)


def needs_the_base(owed: Owed, head: Result) -> bool:
    """Whether the verdict on a checked case depends on what the base does with it."""
    is_settled = head.verdict == "passed" and not owed.case.test_file
    return bool(owed.at_base) and not is_settled and head.reason != Reason.KNOWN_FAILURE


def is_unusable(base: Result) -> bool:
    return base.reason in _UNUSABLE


def is_no_worse(head: Result, base: Result) -> bool:
    """Whether the base has every fault that the change has, and to the same degree."""
    old, new = _faults(base), [each for each in _faults(head) if not each.excuse]
    if not new:  # only an `xfail` entry is out of date
        return base.verdict == "failed" and not [each for each in old if not each.excuse]
    if Counter(map(_identity, new)) - Counter(map(_identity, old)):
        return False
    if any(each.check == "repeatability" for each in old):  # a race is never the same twice
        return True
    return all(any(_is_within(each, other) for other in old if _identity(other) == _identity(each)) for each in new)


def _faults(result: Result) -> list[Finding]:
    return [each for each in result.findings if each.verdict in ("failed", "error")]


def _identity(fault: Finding) -> tuple[str, str | None, str]:
    """Say which fault this is. Wrong values go by their tensor alone, as their `kind` describes how they look."""
    is_measured = fault.check == "repeatability" or (fault.tensor is not None and fault.severity)
    return fault.check, fault.tensor, "" if is_measured else fault.kind


def _is_within(fault: Finding, other: Finding) -> bool:
    return all(figure <= other.severity.get(name, 0) * _NO_WORSE_WITHIN for name, figure in fault.severity.items())


def _failure(owed: Owed, base: Result | None, head: Result, rules: Rules) -> Result:
    if not owed.at_base or not base:
        return head
    if is_unusable(base):
        if head.reason == base.reason and not rules.strict:
            return _as(
                head, "undecided", head.reason, "the base cannot be run either, so this machine may be the cause"
            )
        return _as(head, "failed", head.reason, f"whether the base fails too is not known: {_why(base)}")
    if not is_no_worse(head, base):
        return (
            _as(head, "failed", Reason.WORSE_THAN_BASE, "the base fails too, but not as badly")
            if _faults(base)
            else head
        )
    if rules.strict:
        return _as(head, "failed", Reason.FAILS_AT_BASE, "it fails at the base too, which --strict blocks")
    if head.reason == Reason.RAISED_OUTSIDE and not rules.machine_works:
        return _as(head, "undecided", head.reason, "a library raises this at the base too, and no kernel has run here")
    if owed.case.test_file and (kept := _lost_tests(owed, base, head, rules)).verdict == "undecided":
        return kept
    return _as(head, "skipped", Reason.FAILS_AT_BASE, "it fails at the base too, and no worse")


def _error(owed: Owed, base: Result | None, head: Result) -> Result:
    """Leave an error as it is, unless the manifest is unchanged and the change took away what it names."""
    is_same_entry = owed.at_base and (owed.at_base.operator, owed.at_base.params) == (
        owed.case.operator,
        owed.case.params,
    )
    if head.reason == Reason.BAD_MANIFEST and is_same_entry and base and base.verdict != "error":
        return _as(head, "failed", Reason.CANNOT_LOAD, "the base has what the manifest names, and this change does not")
    return head


def _skip(owed: Owed, base: Result | None, head: Result, rules: Rules) -> Result:
    if head.reason in (Reason.KNOWN_FAILURE, Reason.OPERATOR_FAILED):
        return head
    if not owed.at_base:
        return replace(head, reason=Reason.CANNOT_RUN_HERE)
    if base and base.verdict == "skipped" and base.reason != Reason.KNOWN_FAILURE:
        return replace(head, reason=Reason.CANNOT_RUN_HERE)
    return _no_longer_run(base, head, rules, "it ran at the base, and is skipped now")


def _without_gradients(owed: Owed, base: Result | None, head: Result, rules: Rules) -> Result | None:
    if not owed.at_base or (base and base.verdict != "passed"):
        return None
    return _no_longer_run(base, head, rules, "the base has this pass")


def _lost_tests(owed: Owed, base: Result | None, head: Result, rules: Rules) -> Result:
    """Judge a test file by whether its tests still run."""

    def tests(result: Result, *verdicts: str) -> set[str]:
        return {each.check for each in result.findings if each.verdict in verdicts}

    if not owed.at_base:
        return head
    if not base or is_unusable(base):
        return head if base and not tests(head, "skipped") else _no_longer_run(base, head, rules, "")
    ran, runs = tests(base, "passed", "failed"), tests(head, "passed", "failed")
    # A test that is gone while another has come was renamed.
    lost = ran & tests(head, "skipped") or (ran - runs if len(runs) < len(ran) else set())
    if not lost:
        return head
    return _no_longer_run(
        base, head, rules, f"these tests ran at the base, and do not now: {', '.join(sorted(lost)[:5])}"
    )


def _no_longer_run(base: Result | None, head: Result, rules: Rules, what: str) -> Result:
    if reasons := [each.reason for each in rules.acceptances if each.op == head.op and "cases" in each.weakens]:
        return _as(
            head, "passed" if head.verdict == "passed" else "skipped", Reason.ACCEPTED, f"accepted ({reasons[0]})"
        )
    if not base or is_unusable(base):
        return _as(
            head, "undecided", Reason.BASE_UNUSABLE, f"whether the base skips this too is not known: {_why(base)}"
        )
    advice = f'if that is intended, add [[accept]] with op = "{head.op}", weakens = ["cases"] and a reason'
    return _as(head, "undecided", Reason.NEWLY_SKIPPED, f"{what}; {advice}")


def _speed(owed: Owed, base: Result | None, head: Result, rules: Rules) -> Result:
    if head.verdict == "undecided" and not head.comparisons:
        return head
    if not owed.at_base:
        return _as(head, "new", Reason.NEW_CASE, "the base does not have this case")
    if not base:
        return head if head.verdict in BLOCKING else _as(head, "undecided", Reason.NO_RESULT, "the base gave no result")
    if base.reason == Reason.WRONG_CODE:
        return _as(head, "undecided", Reason.WRONG_CODE, f"the base did not run its own code: {base.message}")
    if is_unusable(base) and not head.comparisons:
        return _as(head, "undecided", Reason.BASE_UNUSABLE, f"no stored baseline has this case, and {_why(base)}")
    if is_unusable(base):
        head = _as(head, head.verdict, Reason.STORED_BASELINE, f"the stored baseline decides, since {_why(base)}")
    elif not head.comparisons and base.verdict in ("failed", "error", "skipped"):
        return _as(head, "new", Reason.BROKEN_AT_BASE, f"it is broken at the base: {base.message}")
    elif not head.comparisons:
        return _as(head, "undecided", Reason.NO_RESULT, "the two sides were not compared")
    return with_acceptances(owed.case, head, rules.acceptances)


def _why(base: Result | None) -> str:
    if not base:
        return "the base gave no result"
    advice = (
        "\nif it needs generated or compiled files, name a `build` command" if base.reason == Reason.CANNOT_LOAD else ""
    )
    return f"the base could not be run: {base.message}{advice}"


def _as(result: Result, verdict: Verdict, reason: Reason | None, words: str) -> Result:
    """Change a result's verdict, and explain that first. Figures that decide a verdict stay at the head."""
    lines = [result.message, words] if result.comparisons else [words, result.message]
    return replace(result, verdict=verdict, reason=reason, message="\n".join(filter(None, lines)))
