"""Sort a run's problems by level, and gather the findings that share a cause into one entry."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

from msgspec.structs import replace

from ..records.case import OWN_TESTS
from ..records.faults import CHECKS_OF_UNUSUAL_USE, FaultKind
from ..records.metrics import metric
from ..records.result import BLOCKING, INCONCLUSIVE, Age, Finding, Reason, Result, Verdict
from ..records.run import Run
from ..shortening import first_line
from . import advice, overview
from .causes import summarise_differences
from .formatting import format_count, name_case
from .parameters import find_failure_conditions


class Level(Enum):
    """How serious a problem is, from the most serious down. Each value heads a section of a report."""

    ORDINARY = "Wrong in ordinary use"
    REGRESSED = "Regressed"
    UNUSUAL = "Wrong in unusual use"
    OTHER = "Failed for other reasons"
    UNDECIDED = "Undecided"


# A fault that one of these checks finds explains the same case's wrong values, which then are no entry of their own.
_CAUSES_OF_WRONG_VALUES = ("memory", "repeatability", "autotune")
_GOOD_VERDICTS: tuple[Verdict, ...] = ("passed", "unchanged", "improved", "new")
_AGES: tuple[Age, ...] = ("new", "worse", "old")
# The titles of the problems that a result's reason names better than its findings do.
_TITLES_BY_REASON = {
    Reason.CANNOT_LOAD: "cannot be loaded",
    Reason.BAD_MANIFEST: "the manifest does not fit the code",
    Reason.OUT_OF_MEMORY: "out of memory",
    Reason.TIMED_OUT: "timed out",
    Reason.MACHINERY_FAILED: "kernelgate's instruments failed",
    Reason.WRONG_CODE: "a side did not run its own code",
    Reason.NO_RESULT: "no result",
    Reason.DISTURBED: "the GPU was disturbed",
    Reason.UNVERIFIED: "the reference could not check it",
    Reason.BASE_UNUSABLE: "the base could not be run",
    Reason.NEWLY_SKIPPED: "no longer run",
    Reason.WEAKENED: "weakens the gate",
    Reason.STALE_BUILD: "the build is out of date",
    Reason.PINS_CHANGED: "dependency pins changed",
    Reason.FELL_BACK: "no longer launches the project's kernels",
    Reason.FAILS_AT_BASE: "wrong at the size that is timed",
}
_TITLES_BY_VERDICT = {"error": "could not be checked", "undecided": "not judged", "missing": "left the manifest"}


@dataclass(frozen=True)
class Cause:
    """What the findings of one entry have in common."""

    level: Level
    # In kernelgate's own words, such as "wrong values".
    title: str
    # Words that may be the user's, such as the name of an exception or a kernel.
    subject: str = ""

    @property
    def heading(self) -> str:
        """Return a problem's heading in a report: its title, followed by any detail such as an exception's name."""
        return f"{self.title}: {self.subject}" if self.subject else self.title


@dataclass(frozen=True)
class Occurrence:
    """One case that has a problem, with those of its findings that show that problem."""

    result: Result
    findings: list[Finding]
    # None outside a gate.
    age: Age | None

    @property
    def name(self) -> str:
        """Return the case's operator with its shapes and options, or the path of its test file."""
        return name_case(self.result)

    @property
    def summary(self) -> str:
        """Return one line on what is wrong."""
        if not self.findings:
            return first_line(self.result.message)
        finding = self.findings[0]
        if self.result.op == OWN_TESTS and finding.exception:
            return ": ".join(filter(None, [finding.check, finding.exception, finding.exception_text]))
        return first_line(finding.message).removeprefix(f"{finding.kind}: ")  # the entry's heading says that

    @property
    def example(self) -> list[str]:
        """Return a few lines that show the case as an example: its name, what is new in it, and what is wrong."""
        name = "" if self.result.op == OWN_TESTS else self.name  # the summary names the test
        return [line for line in (name, self.news, self.summary) if line]

    @property
    def text(self) -> str:
        """Return the full message on one problem of a failing case.

        It is the case's whole message, or if the case has other problems too, only the parts on this one.
        """
        faults = _list_faults(self.result)
        if not self.findings or (len(faults) == len(self.findings) and self.result.op != OWN_TESTS):
            return self.result.message
        return "\n".join([*(finding.message for finding in self.findings), *self.result.explanations])

    @property
    def news(self) -> str:
        """Return text naming the faults that are new or have grown in a case that already failed at the base commit.

        It is "" for any other case.
        """
        if self.age != "worse" or not self.findings:
            return ""
        faults_by_age = defaultdict(list)
        for finding in self.findings:
            what = finding.check if self.result.op == OWN_TESTS else _name_fault(finding)
            if finding.base_severity:
                what += f" ({_describe_growth(finding)})"
            # A run of an earlier release has not recorded which it is.
            faults_by_age[finding.age or "new or worse"].append(what)
        return "; ".join(
            f"{age} in this case: {', '.join(dict.fromkeys(faults))}" for age, faults in faults_by_age.items()
        )


@dataclass(frozen=True)
class OperatorProblem:
    """The cases of one operator, or of one test file, that have a problem."""

    name: str
    # The worst first.
    occurrences: list[Occurrence]
    # What sets these cases apart from the operator's good ones, such as "exactly where n ≥ 5". It may be empty.
    extent: str
    # Lines for the manifest that would let these cases pass, and when and where to paste them. Both may be empty.
    snippet: str = ""
    snippet_purpose: str = ""

    @property
    def size(self) -> str:
        """Say how many of an operator's cases have the problem, and which: "3 cases, exactly where n ≥ 5"."""
        return ", ".join(filter(None, [_count_occurrences(self.occurrences), self.extent]))


@dataclass(frozen=True)
class Problem:
    """One entry of a report: all the cases that have one cause, by operator."""

    cause: Cause
    parts: list[OperatorProblem]

    @property
    def occurrences(self) -> list[Occurrence]:
        """Return every case that has the problem."""
        return [occurrence for part in self.parts for occurrence in part.occurrences]

    @property
    def worst(self) -> Occurrence:
        """Return the most urgent case, which reports show as the example."""
        return self.parts[0].occurrences[0]

    @property
    def size(self) -> str:
        """Return the number of cases or tests, with how many are new, worse and old: "3 cases (2 new, 1 worse)"."""
        return _count_occurrences(self.occurrences)

    @property
    def names(self) -> list[str]:
        """Return the names of the operators or test files that have the problem."""
        return [part.name for part in self.parts]

    @property
    def check(self) -> str:
        """Return the name of the check that found the problem, or "" if no check did."""
        worst = self.worst
        return worst.findings[0].check if worst.findings and worst.result.op != OWN_TESTS else ""


def collect_problems(run: Run) -> tuple[list[Problem], list[Problem]]:
    """Return the problems that need attention, and the old failures that a gate lets pass. The worst come first."""
    current: defaultdict[Cause, list[Occurrence]] = defaultdict(list)
    old: defaultdict[Cause, list[Occurrence]] = defaultdict(list)
    for result in overview.sort_by_urgency(run.results):
        is_blocking = result.verdict in {*BLOCKING, *INCONCLUSIVE, "missing"}
        if not is_blocking and result.reason != Reason.FAILS_AT_BASE:
            continue
        age = _find_age(result, is_gate=run.command == "gate")
        faults = _list_faults(result)
        recent = [fault for fault in faults if fault.age != "old"]
        inherited = [fault for fault in faults if fault.age == "old"]
        if not recent:  # it has more faults of one kind than the base, so any of them may be the new one
            recent, inherited = [replace(fault, age=None) for fault in inherited], []
        for cause, findings in _split_by_cause(result, recent).items():
            (current if is_blocking else old)[cause].append(Occurrence(result, findings, age))
        if inherited:
            for cause, findings in _split_by_cause(result, inherited).items():
                old[cause].append(Occurrence(result, findings, "old"))
    return _build_problems(run, current), _build_problems(run, old)


def count_cases(problems: Sequence[Problem]) -> int:
    """Return how many different cases have any of these problems."""
    return len({occurrence.result.id for problem in problems for occurrence in problem.occurrences})


def _find_age(result: Result, is_gate: bool) -> Age | None:
    """Return "new", "worse" or "old" for how a failed case compares with the base commit, or else None.

    A failure is "new" only if `is_gate`, which says that the run compared a change with its base.
    """
    if result.reason == Reason.FAILS_AT_BASE:
        return "old"
    if result.reason == Reason.WORSE_THAN_BASE:
        return "worse"
    if result.reason == Reason.BASE_UNUSABLE:
        return None
    return "new" if is_gate and result.verdict == "failed" else None


def _list_faults(result: Result) -> list[Finding]:
    """Return the findings of a result's checks that failed or had an error, or none if it is regressed or undecided.

    Failures that the manifest marks as expected count only if the case fails worse than at the base commit.
    """
    if result.verdict in ("undecided", "regressed") or result.reason == Reason.FELL_BACK:
        return []
    faults = [finding for finding in result.findings if finding.verdict in ("failed", "error")]
    if result.reason == Reason.WORSE_THAN_BASE:
        return faults
    return [fault for fault in faults if not fault.excuse]


def _split_by_cause(result: Result, faults: Sequence[Finding]) -> dict[Cause, list[Finding]]:
    """Return a result's failed checks, `faults`, grouped by the severity and heading under which a report lists them.

    Wrong values go under a memory, repeatability or autotuning fault if there is one, since that explains them. Without
    faults there is one heading, for the result as a whole, with an empty list.
    """
    if not faults:
        return {_find_cause_of_result(result): []}
    root = next(
        (fault for fault in faults if fault.check in _CAUSES_OF_WRONG_VALUES and fault.verdict == "failed"), None
    )
    by_cause = defaultdict(list)
    for fault in sorted(faults, key=lambda fault: fault.check == "accuracy"):
        deciding = root if root and fault.check == "accuracy" else fault
        by_cause[_find_cause_of_fault(result, deciding)].append(fault)
    return by_cause


def _find_cause_of_fault(result: Result, fault: Finding) -> Cause:
    """Return the level and the heading under which a failed finding is reported."""
    level = Level.UNUSUAL if fault.check in CHECKS_OF_UNUSUAL_USE else Level.ORDINARY
    if result.verdict == "error" or (fault.verdict == "error" and result.reason != Reason.CANNOT_LOAD):
        return Cause(Level.UNDECIDED, _get_title_for_reason(result) or _TITLES_BY_VERDICT["error"], fault.exception)
    if result.op == OWN_TESTS:
        return Cause(
            level, "a test crashes or hangs" if fault.kind is FaultKind.CRASH else "a test fails", fault.exception
        )
    if fault.kind.is_abrupt:
        title = _get_title_for_reason(result) or fault.kind
        where = "" if fault.check == "accuracy" else f"in the {fault.check} check"
        return Cause(level, title, " ".join(filter(None, [fault.exception, where])))
    if fault.kind in (FaultKind.NONE, FaultKind.UNKNOWN):
        return Cause(level, "fails a check", fault.check)
    return Cause(level, fault.kind, fault.check if fault.kind is FaultKind.PROJECT_CHECK else "")


def _get_title_for_reason(result: Result) -> str:
    """Return the title for the reason why a case with faults ended, such as "timed out", or "" if there is none."""
    if result.reason in (None, Reason.FAILS_AT_BASE):
        return ""
    if result.reason == Reason.BASE_UNUSABLE and result.verdict == "failed":
        return ""
    return _TITLES_BY_REASON.get(result.reason, "")


def _find_cause_of_result(result: Result) -> Cause:
    """Return the severity and heading under which to report a bad result with no failed check, such as a slowdown."""
    deciding = [comparison.metric for comparison in result.comparisons if comparison.verdict == result.verdict]
    if deciding and result.verdict == "regressed":
        row = metric(deciding[0])
        title = "slower" if row.unit == "µs" else f"more {row.label}"
        return Cause(Level.REGRESSED, title, summarise_differences(result.differences))
    if deciding and result.verdict == "undecided":
        return Cause(Level.UNDECIDED, f"{metric(deciding[0]).label} in doubt")
    title = _TITLES_BY_VERDICT.get(result.verdict, result.verdict)
    if result.reason:
        title = _TITLES_BY_REASON.get(result.reason, title)
    if result.verdict in _TITLES_BY_VERDICT:
        return Cause(Level.UNDECIDED, title)
    return Cause(Level.ORDINARY if result.reason == Reason.FAILS_AT_BASE else Level.OTHER, title)


def _build_problems(run: Run, occurrences_by_cause: dict[Cause, list[Occurrence]]) -> list[Problem]:
    """Return a report's list of problems, one for each cause, with the affected cases grouped by operator.

    They are sorted by severity, then with crashes first, and then by how many cases they affect.
    """
    results_by_op = overview.group_by_operator(run.results)
    problems = []
    for cause, occurrences in occurrences_by_cause.items():
        parts = [_build_part(run, cause, name, own, results_by_op) for name, own in _group_by_owner(occurrences)]
        problems.append(Problem(cause, parts))

    def sort_key(problem: Problem) -> tuple[int, bool, int]:
        """Return a key that sorts problems by severity, then with crashes first, then with the most cases first."""
        is_crash = any(finding.kind is FaultKind.CRASH for finding in problem.worst.findings)
        # Regressions are in the order of their size already.
        count = 0 if problem.cause.level is Level.REGRESSED else len(problem.occurrences)
        return list(Level).index(problem.cause.level), not is_crash, -count

    return sorted(problems, key=sort_key)


def _group_by_owner(occurrences: Sequence[Occurrence]) -> Iterator[tuple[str, list[Occurrence]]]:
    """Group the cases that have a problem by operator or test file, and yield each name with its cases, in order."""
    by_name = defaultdict(list)
    for occurrence in occurrences:
        by_name[occurrence.name if occurrence.result.op == OWN_TESTS else occurrence.result.op].append(occurrence)
    yield from by_name.items()


def _build_part(
    run: Run, cause: Cause, name: str, occurrences: list[Occurrence], results_by_op: dict[str, list[Result]]
) -> OperatorProblem:
    """Return a record of how a problem affects the operator or test file `name`, whose bad cases are `occurrences`.

    It says which parameters set those cases apart from the operator's others in `results_by_op`. For a regression or a
    layout fault, it also has lines that the user could paste into the manifest to allow it.
    """
    results = [occurrence.result for occurrence in occurrences]
    of_operator = results_by_op[results[0].op]
    extent = _describe_extent(results, of_operator)
    if cause.level is Level.REGRESSED and run.command == "gate":
        purpose = "If it is intended, add to the manifest:"
        return OperatorProblem(name, occurrences, extent, advice.advise_on_regressions(name, of_operator), purpose)
    if cause.title == FaultKind.WRONG_WITH_LAYOUT:
        purpose = "If callers always pass these dense, add to the operator's entry in the manifest:"
        return OperatorProblem(name, occurrences, extent, advice.advise_on_layouts(of_operator), purpose)
    return OperatorProblem(name, occurrences, extent)


def _describe_extent(members: Sequence[Result], operator_results: Sequence[Result]) -> str:
    """Return a phrase on which of an operator's cases have a problem, such as "exactly where n ≥ 5", or else "".

    `members` are the results that have it, among all the `operator_results`. If no others ran, the phrase says so.
    """
    if len(members) == 1:
        return ""
    member_ids = {result.id for result in members}
    others = [
        result
        for result in operator_results
        if result.kind == members[0].kind and result.id not in member_ids and overview.has_run(result)
    ]
    if not others:
        return "which is all that ran"
    conditions = find_failure_conditions(members, [result for result in others if result.verdict in _GOOD_VERDICTS])
    return f"exactly where {conditions[0]}" if conditions else ""


def _count_occurrences(occurrences: Sequence[Occurrence]) -> str:
    """Return text such as "3 cases (2 new, 1 worse)" that counts the cases, or the failed tests, that have a problem.

    The part in brackets is there only if they were compared with a base commit.
    """
    is_of_tests = all(occurrence.result.op == OWN_TESTS and occurrence.findings for occurrence in occurrences)
    ages: list[Age | None] = []
    for occurrence in occurrences:
        if is_of_tests:
            # One new failure settles a file, so the base may never have run its other failing tests.
            file_age = None if occurrence.age == "new" else occurrence.age
            ages += [finding.age or file_age for finding in occurrence.findings]
        else:
            ages.append(occurrence.age)
    total = format_count(len(ages), "test" if is_of_tests else "case")
    counts = Counter(ages)
    if None in counts:
        return total
    if len(counts) == 1:
        return f"{total} ({ages[0]})"
    return f"{total} ({', '.join(f'{counts[age]} {age}' for age in _AGES if counts[age])})"


def _name_fault(finding: Finding) -> str:
    """Return a fault's kind with the tensor that has it, as in "wrong gradient in x.grad"."""
    kind = finding.kind or f"the {finding.check} check"
    return f"{kind} in {finding.tensor}" if finding.tensor else kind


def _describe_growth(finding: Finding) -> str:
    """Return each figure of a fault that has grown since the base, as in "x: largest error 0.1 → 0.5"."""
    figures = finding.base_severity.items()
    return ", ".join(f"{name} {before:,.4g} → {finding.severity[name]:,.4g}" for name, before in figures)
