"""Work out what a run's reports say, and in which order. The console, the comment and the page all render this."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..records.case import OWN_TESTS
from ..records.notes import Topic
from ..records.result import BLOCKING, Reason, Result
from ..records.run import Run
from . import overview
from .formatting import describe_changed_metrics, name_case
from .lacks import Lack, collect_lacks
from .operators import OperatorSummary, list_operators_not_run, summarise_operators
from .problems import Level, Problem, collect_problems, count_cases

# A gap with one of these causes is what the command has found, and not something that it left unjudged.
_CONCLUSIONS = (Reason.FIRST_BAD_COMMIT, Reason.LOW_SCORE)
_ADVICE_ON_DRIFT = (
    "`kernelgate bisect` finds where the drift began, and `kernelgate perf --accept` stores a new baseline."
)
_ADVICE_ON_ADOPTING = "Commit the manifest, and run `kernelgate gate --base BRANCH` on each change."


@dataclass(frozen=True)
class Section:
    """The problems of one level."""

    level: Level
    problems: list[Problem]

    @property
    def case_count(self) -> int:
        """Return how many different test cases have a problem in this report section, which is of one severity."""
        return count_cases(self.problems)


@dataclass(frozen=True)
class Omission:
    """One line on something that was not judged, with the lines that give its details."""

    # In kernelgate's own words. It is empty for a gap of the run, which `text` describes.
    title: str
    # One of these two is set: a sentence that may hold the user's words, or the operators concerned.
    text: str
    ops: list[str]
    details: list[str]

    @property
    def lead(self) -> str:
        """Return the label that begins a report's line on something left unchecked, such as "Weak tests (1 of 9): "."""
        if not self.title:
            return ""
        return f"{self.title} (1 of {len(self.details):,}): " if self.text and self.details else f"{self.title}: "


@dataclass(frozen=True)
class NextStep:
    """What the reader should do now."""

    # In kernelgate's own words, with any command in backticks.
    text: str
    # What `text` refers to. It may hold the user's words.
    subject: str = ""
    command: str = ""
    # Lines for the manifest, and when and where to paste them.
    snippet: str = ""
    snippet_purpose: str = ""


@dataclass(frozen=True)
class Outline:
    """What a run says. The fields are in the order in which a reader meets them."""

    run: Run
    # Such as "2 new failures, 20 passed".
    tally: str
    # What `bisect` or `mutate` has found, and what `adopt` guards in all.
    conclusions: list[str]
    sections: list[Section]
    # The failures that a gate lets pass, since the base has them too.
    old_problems: list[Problem]
    # A line for each case that passes, but has regressed against the stored baseline.
    drifts: list[str]
    improvements: list[str]
    # From `adopt`: a line on what it guards of each operator.
    guarded: list[str]
    omissions: list[Omission]
    next_step: NextStep | None
    operators: list[OperatorSummary]
    # By the reason, such as "not affected".
    operators_not_run: dict[str, list[str]]
    remarks: list[str]

    @property
    def problems(self) -> list[Problem]:
        """Return the problems of every level, the most serious first."""
        return [problem for section in self.sections for problem in section.problems]

    @property
    def omissions_title(self) -> str:
        """Return the heading of the list of what went unchecked: "Not judged", or for `adopt`, "Not guarded"."""
        return "Not guarded" if self.run.command == "adopt" else "Not judged"

    @property
    def old_summary(self) -> str:
        """Return a sentence that counts the cases whose failures the base commit has too, or "" if there are none.

        It also says how many of them fail in ordinary use.
        """
        if not self.old_problems:
            return ""
        total = count_cases(self.old_problems)
        ordinary = count_cases([problem for problem in self.old_problems if problem.cause.level is Level.ORDINARY])
        subject = "1 case has" if total == 1 else f"{total:,} cases have"
        return f"{subject} faults that are at the base too, {ordinary or 'none'} in ordinary use"

    @property
    def quiet_operators(self) -> dict[str, list[str]]:
        """Return the operators that need no attention, by the reason: "passed", "not affected" and the like."""
        passed = [summary.op for summary in self.operators if summary.has_passed]
        return {reason: ops for reason, ops in {"passed": passed, **self.operators_not_run}.items() if ops}


def outline_run(run: Run) -> Outline:
    """Gather the content that a run's console, Markdown and HTML reports share, and return it as an `Outline`.

    It holds the counts, the problems by severity, what went unchecked, what to do next, and a summary of each operator.
    """
    problems, old_problems = collect_problems(run)
    sections = [Section(level, [problem for problem in problems if problem.cause.level is level]) for level in Level]
    lacks = collect_lacks(run)
    drifts = _describe_drifts(run.results)
    conclusions = [gap.what for gap in run.gaps if gap.cause in _CONCLUSIONS]
    conclusions += [note.text for note in run.notes_by_topic if note.topic is Topic.SUMMARY]
    improved = [result for result in overview.measured_results(run) if result.verdict == "improved"]
    return Outline(
        run=run,
        tally=overview.tally_verdicts(run.results, is_gate=run.command == "gate"),
        conclusions=conclusions,
        sections=[section for section in sections if section.problems],
        old_problems=old_problems,
        drifts=drifts,
        improvements=[f"{name_case(result)}: {describe_changed_metrics(result.comparisons)}" for result in improved],
        guarded=[note.text for note in run.notes_by_topic if note.topic is Topic.GUARDED],
        omissions=_list_gaps(run) + _group_lacks(lacks),
        next_step=_choose_next_step(run, problems, has_drifted=bool(drifts)),
        operators=summarise_operators(run, lacks),
        operators_not_run=list_operators_not_run(run),
        remarks=overview.collect_remarks(run),
    )


def _describe_drifts(results: Sequence[Result]) -> list[str]:
    """Return a line for each case that a gate lets pass, but that has regressed against the stored baseline."""
    lines = []
    for result in results:
        worse = [comparison for comparison in result.drift if comparison.verdict == "regressed"]
        if worse and result.verdict not in BLOCKING and result.reason != Reason.ACCEPTED:
            lines.append(f"{name_case(result)}: {describe_changed_metrics(worse)}")
    return lines


def _list_gaps(run: Run) -> list[Omission]:
    """Return a report item for each thing that kept a whole run from being complete, such as a filter or an early stop.

    They are in the order of the reasons for the run's verdict, so those that block come first. A run that is one shard
    of several gets an item that says so.
    """
    ranks = {reason: rank for rank, reason in enumerate(run.reasons)}
    gaps = [gap for gap in run.gaps if gap.cause not in (*_CONCLUSIONS, Reason.DRIFTED)]
    gaps.sort(key=lambda gap: ranks.get(gap.what, len(ranks)))
    omissions = [Omission("", gap.what, [], gap.detail.splitlines()) for gap in gaps]
    if run.shard:
        omissions.append(Omission("Other shards", f"this is {run.shard.number} of {run.shard.count}", [], []))
    return omissions


def _group_lacks(lacks: Sequence[Lack]) -> list[Omission]:
    """Merge the things that a run left unchecked into one report item for each kind, such as "No reference".

    An item names the operators concerned, or else gives an example.
    """
    by_kind = defaultdict(list)
    for lack in lacks:
        by_kind[lack.kind].append(lack)
    omissions = []
    for kind, alike in by_kind.items():
        lines = [lack.line for lack in alike]
        ops = list(dict.fromkeys(lack.op for lack in alike))
        if len(alike) == 1:
            omissions.append(Omission(kind.value, lines[0], [], []))
        elif "" in ops or ops == [OWN_TESTS]:
            omissions.append(Omission(kind.value, lines[0], [], lines))
        else:
            omissions.append(Omission(kind.value, "", ops, lines))
    return omissions


def _choose_next_step(run: Run, problems: Sequence[Problem], has_drifted: bool) -> NextStep | None:
    """Return a report's advice on what to do next, about the most serious thing in a run, or None if it has none.

    `problems` come worst first. `has_drifted` says that some passing case has regressed against the stored baseline.
    """
    if run.command == "bisect":
        return None
    if problems and run.verdict != "pass":
        return _advise_on_problem(problems[0])
    if run.verdict != "pass" and run.reasons:
        return NextStep("Settle this, and run the command again:", run.reasons[0])
    if has_drifted:
        return NextStep(_ADVICE_ON_DRIFT)
    return NextStep(_ADVICE_ON_ADOPTING) if run.command == "adopt" else None


def _advise_on_problem(problem: Problem) -> NextStep:
    """Return a report's advice to reproduce and fix a problem, with the command that reruns its worst case.

    It includes any lines that the user could paste into the manifest to allow the problem instead.
    """
    part, command = problem.parts[0], problem.worst.result.repeat
    subject = f"{part.name} ({problem.cause.title})"
    verb = "settle" if problem.cause.level is Level.UNDECIDED else "fix"
    text = f"Reproduce and {verb}" if command else f"First {verb}"
    return NextStep(text, subject, command, part.snippet, part.snippet_purpose)
