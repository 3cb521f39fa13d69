"""Runs `kernelgate bisect`: a binary search of commits, each judged against the good one as a gate would judge it."""

import shlex
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from msgspec.structs import replace

from .. import git
from ..adoption.driver.discovery import Discovery, add_adopted_cases, check_cases_and_files
from ..errors import UsageError
from ..execution.pool_reuse import ReusablePool
from ..execution.worker_slot import WorkerSlot
from ..judging.case import Rules
from ..judging.faults import is_no_worse
from ..judging.plan import Duty, PlannedCase
from ..judging.values import apply_base_comparison
from ..manifest import project as projects
from ..records.result import Gap, Reason, Result
from ..report.formatting import format_count
from ..report.terminal import open_console, safe_text
from ..run.command_options import BisectOptions
from ..run.running import OpenRun, open_run
from ..run.testbed import Testbed
from ..shortening import first_line, shorten
from .base_side import BaseSide
from .checkout import Base, check_out_commit
from .pairing import OtherSide, prepare_pairing
from .perf_values import PerfValues, check_perf_values

# Given a bad commit and the good ones, lists the commits that may be the first bad one, with the best midpoints first.
ListCandidates = Callable[[str, Collection[str]], list[str]]

_MAX_COMMITS_LISTED = 20
# A failure with one of these reasons says nothing about the kernel.
_UNRELATED_FAILURES = (Reason.OUT_OF_MEMORY, Reason.MACHINERY_FAILED, Reason.WRONG_CODE, Reason.BAD_MANIFEST)


class Standing(StrEnum):
    """Whether a commit has the fault that is sought, in the terms of `git bisect`."""

    GOOD = "good"
    BAD = "bad"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class _Conclusion:
    """How a bisection ended."""

    result: Result
    headline: str
    details: list[str]
    # None if no single commit was found.
    first_bad: str | None = None


def bisect(options: BisectOptions) -> int:
    """Find and print the first commit at which one case fails or is slower, and return the exit code."""
    good, bad = _resolve_range(options)
    with open_run(options) as run:
        if run.project.adopts:
            run.discover_cases_once(lambda testbed: add_adopted_cases(run, Discovery(testbed)))
        base = run.workers.enter_context(check_out_commit(run, good, with_todays_suite=True))
        conclusion = _Bisection(run, base, ReusablePool(run.workers)).search(bad)
        run.record([conclusion.result])
        cause = Reason.FIRST_BAD_COMMIT if conclusion.first_bad else Reason.NO_RESULT
        run.notes.gaps.append(Gap(conclusion.headline, cause))
        run.notes.remarks.extend(conclusion.details)
    if conclusion.first_bad:
        lines = [conclusion.result.message, f"First bad commit: {conclusion.first_bad}"]
    else:
        lines = [*conclusion.details, "No single commit was found."]
    open_console().print(safe_text("\n".join(["", conclusion.headline, *lines])), soft_wrap=True)
    return run.exit_code


def find_first_bad_commits(
    list_candidates: ListCandidates, judge: Callable[[str], Standing], good: str, bad: str
) -> list[str]:
    """Bisect between two commits, and return the first bad one, or several candidates if some had to be skipped."""
    good_commits, skipped = {good}, set[str]()
    while True:
        earlier = [commit for commit in list_candidates(bad, good_commits) if commit != bad]
        untried = [commit for commit in earlier if commit not in skipped]
        if not untried:
            return [*earlier, bad]
        # Commits that cannot run tend to lie together, so each skip moves further from the middle.
        skips = len(earlier) - len(untried)
        commit = untried[min(2**skips - 1, len(untried) - 1)]
        standing = judge(commit)
        if standing == Standing.BAD:
            bad = commit
        elif standing == Standing.GOOD:
            good_commits.add(commit)
        else:
            skipped.add(commit)


def _resolve_range(options: BisectOptions) -> tuple[str, str]:
    """Return the hashes of `--good` and `--bad`, or raise UsageError if the options allow no bisection."""
    if options.takes_several_models:
        raise UsageError("bisect takes one GPU model")
    root, _ = projects.locate(Path.cwd(), options.manifest)
    git.top_level(root)  # raises outside a repository
    good, bad = git.require_commit(root, options.good, "--good"), git.require_commit(root, options.bad, "--bad")
    if good == bad or not git.is_ancestor(root, good, of=bad):
        message = f"--good: {options.good} is not an earlier commit of {options.bad}"
        if git.is_shallow(root):
            message += "; this clone is shallow, so `git fetch --unshallow` may help"
        raise UsageError(message)
    return good, bad


class _Bisection:
    """One search for the commit that broke or slowed the run's only case."""

    def __init__(self, run: OpenRun, good: Base, workers: ReusablePool) -> None:
        self._run, self._good, self._workers = run, good, workers
        self._root = run.project.root
        # By commit, its result against the good commit.
        self._results: dict[str, Result] = {}
        # By commit, its own result where it served as the base.
        self._base_results: dict[str, Result | None] = {}
        # The result at --bad, which shows the fault that is sought.
        self._sought: Result | None = None

    def search(self, bad: str) -> _Conclusion:
        """Confirm that `bad` is worse than the good commit, and then look for the first commit that is."""
        if self._judge_commit(bad) is not Standing.BAD:
            return _inconclusive(self._results[bad], self._explain_not_bad(bad), [])
        self._sought = self._results[bad]
        found, against_parent = self._narrow_and_confirm(self._list_candidates, bad)
        is_unconfirmed = against_parent and self._standing(against_parent) is not Standing.BAD
        if is_unconfirmed and not git.is_ancestor(self._root, self._good.commit, found[0]):
            # A branch that began before the good commit may only lack what made that one good.
            found, against_parent = self._narrow_and_confirm(self._list_descendants_of_good, bad)
        if against_parent:
            return self._blame(found[0], against_parent)
        headline = f"The first bad commit is one of {len(found)}, as the others of them could not be judged."
        listed = [f"  {self._describe_commit(commit, 40)}" for commit in found[-_MAX_COMMITS_LISTED:]]
        return _inconclusive(self._results[found[-1]], headline, listed)

    def _blame(self, commit: str, against_parent: Result) -> _Conclusion:
        """Build the conclusion that names a commit as the first bad one, with a command that repeats the search."""
        good = self._good.commit[:10]
        result, details = against_parent, []
        if self._standing(against_parent) is not Standing.BAD:
            result = self._results[commit]
            details.append(f"It is not measurably worse than its parent, so this built up since {good}.")
        command = ["kernelgate", "bisect", "--good", good, "--bad", commit[:10], "--case", result.id]
        repeat = shlex.join([*command, "--seed", str(self._run.options.seed)])
        result = replace(result, repeat=repeat, reason=None, message="\n".join([result.message, *details]))
        return _Conclusion(result, f"The case is first bad at {self._describe_commit(commit)}", details, commit)

    def _narrow_and_confirm(self, list_candidates: ListCandidates, bad: str) -> tuple[list[str], Result | None]:
        """Bisect up to `bad`, and return the commits that may be the first bad one, with a confirming result.

        That result compares the commit with its parent, and is None if several commits are left. `list_candidates`
        lists the commits still in question at each step.
        """
        found = find_first_bad_commits(list_candidates, self._judge_commit, self._good.commit, bad)
        if len(found) > 1:
            return found, None
        return found, self._run_against_parent(found[0])

    def _explain_not_bad(self, bad: str) -> str:
        """Return a sentence that says why the commit given as `--bad` was not found worse than the good one."""
        result, base = self._results[bad], self._base_results.get(self._good.commit)
        if base and base.verdict in ("failed", "error"):
            return f"The case does not pass at --good either: {_first_line(base)}"
        if self._standing(result) is Standing.SKIPPED:
            return f"The case cannot be judged at --bad: {_first_line(result)}"
        sentence = f"The case is no worse at {bad[:10]} than at {self._good.commit[:10]}"
        _, is_dirty = git.head_commit_and_dirtiness(self._root)
        if is_dirty:
            sentence += "; uncommitted changes play no part"
        return f"{sentence}."

    def _list_candidates(self, bad: str, good_commits: Collection[str]) -> list[str]:
        """List the commits that may be the first bad one, and tell the user how many are left."""
        candidates = git.bisect_candidates(self._root, bad, good_commits)
        self._run.progress.print_line(f"{format_count(len(candidates), 'commit')} left")
        return candidates

    def _list_descendants_of_good(self, bad: str, good_commits: Collection[str]) -> list[str]:
        """List the commits that may be the first bad one, keeping only those that descend from `--good`."""
        descendants = {commit.hash for commit in git.log(self._root, "--ancestry-path", f"{self._good.commit}..{bad}")}
        return [commit for commit in self._list_candidates(bad, good_commits) if commit in descendants]

    def _judge_commit(self, commit: str) -> Standing:
        """Run the case at a commit against the good one, and print and return whether it is good, bad or skipped.

        Each commit's result is cached.
        """
        if commit not in self._results:
            self._results[commit] = self._run_case(commit, self._good)
        result = self._results[commit]
        standing = self._standing(result)
        line = f"{standing}: {self._describe_commit(commit)}"
        if standing is Standing.SKIPPED:
            line += f" ({_first_line(result)})"
        self._run.progress.print_line(line)
        return standing

    def _standing(self, result: Result) -> Standing:
        """Return whether a commit's result counts as good, bad or skipped, in the terms of `git bisect`.

        It is bad if it shows the failure or slowdown seen at `--bad`. Until that is known, any of its own counts.
        """
        return _classify(result, self._sought or result)

    def _run_against_parent(self, commit: str) -> Result:
        """Return the case's result at a commit against its first parent, to confirm that this commit is to blame.

        The stored result against the good commit is reused if the parent is that commit, does not exist, or has had its
        correctness checked already.
        """
        parent = git.resolve_commit(self._root, f"{commit}^")
        is_parent_checked = parent in self._results and self._results[parent].kind == "correctness"
        if not parent or parent == self._good.commit or is_parent_checked:
            return self._results[commit]
        with check_out_commit(self._run, parent, with_todays_suite=True) as base:
            return self._run_case(commit, base)

    def _run_case(self, commit: str, base: Base) -> Result:
        """Check a commit out, and check or time the case there against `base`."""
        with (
            check_out_commit(self._run, commit, with_todays_suite=True) as head,
            self._run.lease_testbed(head.tree, base.tree, self._workers.open_pools) as testbed,
        ):
            if not testbed.cases:
                raise UsageError(f"--case: this case does not run on the device {testbed.device}")
            [case] = testbed.cases
            if base.trouble:
                self._base_results[base.commit] = testbed.result(case, "error", base.trouble)
            if head.trouble or (base.trouble and case.kind == "perf"):
                return testbed.result(case, "error", head.trouble or base.trouble)
            if case.kind == "correctness":
                return self._check_case(testbed, base)
            return self._time_case(testbed, base)

    def _time_case(self, testbed: Testbed, base: Base) -> Result:
        """Time the one case being bisected against the base, and judge its values if the two sides' outputs differ."""
        [case] = testbed.cases
        planned = PlannedCase(case, Duty.COMPARE, case)
        [paired] = prepare_pairing(testbed, [planned], OtherSide(base.tree)).time_cases()
        self._base_results[base.commit] = paired.base
        if paired.has_same_outputs or not paired.head.measurement:
            return paired.head
        base_side = BaseSide(testbed, base.tree, {})

        def check_values(slot: WorkerSlot, planned: PlannedCase) -> PerfValues:
            """Check the timed case's outputs against the reference, or the base's kernel, and return the outcome."""
            return check_perf_values(testbed, base_side, slot, planned, obstacle=None, has_same_outputs=False)

        [values] = testbed.pool.map_exclusive(check_values, [planned])
        return values.apply_to(planned, paired.head, Rules(testbed.environment.hardware))

    def _check_case(self, testbed: Testbed, base: Base) -> Result:
        """Check the one case being bisected, and count it as passed if the base fails it as badly."""
        [(case, result)] = check_cases_and_files(testbed, testbed.cases, "checking")
        if result.verdict == "failed":
            if base.commit not in self._base_results:
                [(_, checked)] = check_cases_and_files(testbed, [case], "checking the base", base.tree)
                self._base_results[base.commit] = checked
            at_base = self._base_results[base.commit]
            if at_base and at_base.verdict == "failed" and is_no_worse(result, at_base):
                result = replace(result, verdict="passed")
        if result.verdict != "passed" or case.has_reference or case.test_file:
            return result
        base_side = BaseSide(testbed, base.tree, {})
        [compared] = testbed.pool.map_shared(
            lambda slot, case: base_side.judge_on_head_inputs(slot, case, case), [case]
        )
        return apply_base_comparison(PlannedCase(case, Duty.CHECK, case), result, compared, Rules(result.hardware))

    def _describe_commit(self, commit: str, digits: int = 10) -> str:
        """Return a commit's abbreviated hash and its subject."""
        return f"{commit[:digits]} {git.read_commit(self._root, commit).subject}"


def _classify(result: Result, sought: Result) -> Standing:
    """Return whether a commit is good, bad or skipped in a bisection, given its result.

    It is bad if it shows the same failure or slowdown as `sought`, the result at the known bad commit. It is skipped if
    another failure, or an undecided timing, keeps that from being seen.
    """
    if result.verdict == "failed":
        is_other_fault = sought.verdict != "failed" or not _fatal_errors(result) <= _fatal_errors(sought)
        if is_other_fault or result.reason in _UNRELATED_FAILURES:
            return Standing.SKIPPED
        return Standing.BAD
    if result.verdict == "passed" or result.reason == Reason.IDENTICAL:
        return Standing.GOOD
    if result.comparisons and sought.verdict == "failed":
        return Standing.GOOD

    regressed = {comparison.metric for comparison in sought.comparisons if comparison.verdict == "regressed"}
    # Noise on the host must not lead the search away from what the device shows.
    metrics = (regressed - {"wall_us", "host_us"}) or regressed
    verdicts = {comparison.verdict for comparison in result.comparisons if comparison.metric in metrics or not metrics}
    if "regressed" in verdicts:
        return Standing.BAD
    if not verdicts or "undecided" in verdicts:
        return Standing.SKIPPED
    return Standing.GOOD


def _fatal_errors(result: Result) -> set[str]:
    """Name the exceptions, crashes and import failure that kept a kernel from giving any output in a result."""
    errors: set[str] = set()
    for finding in result.findings:
        if finding.check == "accuracy" and finding.kind.is_abrupt:
            errors.update(finding.severity)
    if result.reason == Reason.CANNOT_LOAD:
        errors.add("import")
    return errors


def _inconclusive(result: Result, headline: str, details: list[str]) -> _Conclusion:
    """Build the conclusion of a bisection that blames no single commit, with an undecided result."""
    return _Conclusion(replace(result, verdict="undecided", reason=None), headline, details)


def _first_line(result: Result) -> str:
    """Return the first line of a result's message, cut to 200 characters, or its verdict if it has no message."""
    return shorten(first_line(result.message), 200) or result.verdict
