"""List what a run's operators lack: a reference, an option, a check, or whatever else went unjudged."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

from ..records.case import OWN_TESTS
from ..records.notes import Note, Topic
from ..records.result import Finding, Reason, Result
from ..records.run import Run, Scope
from ..shortening import first_line
from . import overview
from .formatting import format_count
from .safe_sizes import describe_size_limits


class LackKind(Enum):
    """A way in which something is not guarded, from the most important down. Each value heads its line in a report."""

    UNGUARDED_LINES = "Kernel lines that no test runs"
    NO_REFERENCE = "No reference"
    SIZE_LIMITS = "Wrong above some size"
    SKIPPED_CASES = "Skipped cases"
    SKIPPED_TESTS = "Skipped tests"
    FAILED_TESTS = "Tests that did not pass"
    OPTIONS = "Options not fully guarded"
    DESTROYS = "May overwrite arguments"
    WEAK_TESTS = "Weak tests"
    WEAK_INPUTS = "Inputs that let a wrong result pass"
    ALLOWANCES = "Waived, loosened or expected to fail"
    UNTIMED = "Speed not compared"
    CHECKS = "Checks not run"
    LEFT_OUT = "Left out"
    SMALL_SIZES = "Timed only at small sizes"
    BENCHMARKS = "Benchmarks that stopped early"
    PASSED_OVER = "Passed over"


_KINDS_BY_TOPIC = {
    Topic.UNGUARDED_LINES: LackKind.UNGUARDED_LINES,
    Topic.NO_REFERENCE: LackKind.NO_REFERENCE,
    Topic.OPTIONS: LackKind.OPTIONS,
    Topic.DESTROYS: LackKind.DESTROYS,
    Topic.SMALL_SIZES: LackKind.SMALL_SIZES,
    Topic.WEAK_TEST: LackKind.WEAK_TESTS,
    Topic.SKIPPED_TESTS: LackKind.SKIPPED_TESTS,
    Topic.FAILED_TESTS: LackKind.FAILED_TESTS,
    Topic.BENCHMARKS: LackKind.BENCHMARKS,
    Topic.PASSED_OVER: LackKind.PASSED_OVER,
}
# The reasons with which a case passes although something is missing, and what follows the number of such cases.
_RESERVATIONS = {
    Reason.NO_REFERENCE: (LackKind.NO_REFERENCE, "with values not checked against a reference"),
    Reason.BASE_STOOD_IN: (LackKind.NO_REFERENCE, "checked against the base's kernel, and not against a reference"),
    Reason.UNVERIFIED: (LackKind.NO_REFERENCE, "that the reference could not check at the size that is timed"),
    Reason.STORED_BASELINE: (LackKind.UNTIMED, "compared with the stored baseline, as the base could not be run"),
    Reason.OPERATOR_FAILED: (LackKind.UNTIMED, "not timed, as the operator failed a correctness case"),
}
# A check with one of these reasons had nothing to judge, or an allowance of the manifest's already names it.
_UNREMARKABLE_SKIPS = (Reason.NOT_APPLICABLE, Reason.UNSTATED, Reason.WAIVED)
_MAX_WORDINGS = 3
_WRONG_RESULTS = {"zeros": "zeros", "scaled": "a result 5% too large"}


@dataclass(frozen=True)
class Lack:
    """One thing that is not guarded."""

    kind: LackKind
    # Empty if it concerns no single operator.
    op: str
    text: str
    # Whether `text` says by itself what it concerns.
    is_standalone: bool = False

    @property
    def line(self) -> str:
        """Return the report's line on this thing that went unchecked, after its operator's name if it needs that."""
        return self.text if self.is_standalone else f"{self.op}: {self.text}"


def collect_lacks(run: Run) -> list[Lack]:
    """Return everything that a run left unchecked, such as skipped cases, missing references and waived checks.

    It is gathered from the run's results, its record of what it left out, and its notes. The most important come first.
    """
    noted = list(_find_in_notes(run.notes_by_topic))
    found: list[Lack] = []
    for op, results in overview.group_by_operator(run.results).items():
        found += _find_in_results(op, results)
    affected = {result.op for result in run.results if not result.not_affected}
    unaffected = {result.op for result in run.results} - affected
    found += [lack for lack in _find_in_scope(run.scope or Scope()) if lack.op not in unaffected]
    # A note of `adopt` on an operator says the same as the rest, and also why.
    explained = {(lack.kind, lack.op) for lack in noted if lack.kind in (LackKind.NO_REFERENCE, LackKind.DESTROYS)}
    lacks = [lack for lack in found if (lack.kind, lack.op) not in explained] + noted
    return sorted(lacks, key=lambda lack: list(LackKind).index(lack.kind))


def _find_in_notes(notes: Sequence[Note]) -> Iterator[Lack]:
    """Yield a record of something left unchecked for each of a run's notes, or their details, that tells of one.

    A note's topic decides, such as a missing reference, a weak test or kernel lines that no test runs.
    """
    for note in notes:
        if note.topic in _KINDS_BY_TOPIC:
            yield Lack(_KINDS_BY_TOPIC[note.topic], note.op, note.text, is_standalone=True)
        for detail in note.details:
            if detail.topic in _KINDS_BY_TOPIC:
                yield Lack(_KINDS_BY_TOPIC[detail.topic], note.op, detail.text)


def _find_in_scope(scope: Scope) -> Iterator[Lack]:
    """Yield a record of each thing that a run's settings kept from being checked, as `scope` lists them by operator.

    These are cases left out, checks that the manifest waives or loosens, and arguments that may be overwritten.
    """
    for op, counts in scope.left_out.items():
        for reason, count in counts.items():
            yield Lack(LackKind.LEFT_OUT, op, f"{format_count(count, 'case')} left out {reason}")
    for op, allowances in scope.allowances.items():
        for allowance in allowances:
            yield Lack(LackKind.ALLOWANCES, op, allowance)
    for op, arguments in scope.destroys.items():
        yield Lack(LackKind.DESTROYS, op, f"`destroys` lets it overwrite {', '.join(arguments)}")


def _find_in_results(op: str, results: Sequence[Result]) -> Iterator[Lack]:
    """Yield a record of each thing that went unchecked in one operator's results, for the report to list.

    These are cases without a reference or a speed comparison, skipped cases and checks, and inputs so weak that a wrong
    result would pass.
    """
    reasons = Counter(result.reason for result in results if not overview.is_problem(result))
    for reason, (kind, words) in _RESERVATIONS.items():
        if reasons[reason]:
            yield Lack(kind, op, f"{format_count(reasons[reason], 'case')} {words}")

    for limit in describe_size_limits(results):
        yield Lack(LackKind.SIZE_LIMITS, op, limit)

    skipped = defaultdict(list)
    for result in results:
        is_told_elsewhere = result.not_affected or result.reason in (Reason.FAILS_AT_BASE, Reason.OPERATOR_FAILED)
        if result.verdict == "skipped" and not is_told_elsewhere:
            skipped[result.reason].append(result.message)
    for messages in skipped.values():
        yield Lack(
            LackKind.SKIPPED_CASES,
            op,
            _describe_skips(messages, "file" if op == OWN_TESTS else "case"),
            op == OWN_TESTS,
        )

    if uncompared := sum(
        bool(result.measurement and not (result.comparisons or result.speedups)) for result in results
    ):
        yield Lack(LackKind.UNTIMED, op, f"{format_count(uncompared, 'case')} measured, with nothing to compare with")
    findings = [finding for result in results if overview.has_run(result) for finding in result.findings]
    findings = [finding for finding in findings if not finding.target]  # the run's gaps tell of those
    yield from _find_skipped_tests(findings) if op == OWN_TESTS else _find_skipped_checks(op, findings)
    weak = Counter((finding.tensor, finding.weak) for finding in findings if finding.weak in _WRONG_RESULTS)
    for (tensor, weakness), count in weak.items():
        text = f"weak: for {tensor}, {_WRONG_RESULTS[str(weakness)]} would pass too ({format_count(count, 'case')})"
        yield Lack(LackKind.WEAK_INPUTS, op, text)


def _find_skipped_tests(findings: Sequence[Finding]) -> Iterator[Lack]:
    """Yield a report item for each reason why some of the project's own tests were skipped, with their number."""
    messages_by_reason = defaultdict(list)
    for finding in findings:
        if finding.verdict == "skipped":
            messages_by_reason[finding.reason].append(finding.message)
    for messages in messages_by_reason.values():
        yield Lack(LackKind.SKIPPED_TESTS, OWN_TESTS, _describe_skips(messages, "test"), is_standalone=True)


def _find_skipped_checks(op: str, findings: Sequence[Finding]) -> Iterator[Lack]:
    """Yield a report item for each reason why checks that apply to an operator did not run on some of its cases."""
    skips_by_reason = defaultdict(list)
    for finding in findings:
        if finding.verdict == "skipped" and finding.reason not in _UNREMARKABLE_SKIPS:
            skips_by_reason[finding.reason].append(finding)
    for reason, skips in skips_by_reason.items():
        checks = ", ".join(dict.fromkeys(skip.check for skip in skips))
        why = "an earlier check failed" if reason == Reason.AFTER_FAILURE else first_line(skips[0].message)
        yield Lack(LackKind.CHECKS, op, f"{checks} not run where {why}")


def _describe_skips(messages: Sequence[str], noun: str) -> str:
    """Count the cases or tests that were skipped for one reason, and give their messages, or of many only the first."""
    wordings = list(dict.fromkeys(map(first_line, messages)))
    if len(wordings) > _MAX_WORDINGS:
        return f"{format_count(len(messages), noun)} skipped, such as {wordings[0]}"
    return f"{format_count(len(messages), noun)} skipped: {'; '.join(wordings)}"
