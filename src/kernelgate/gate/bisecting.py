"""`kernelgate bisect`: halves a range of commits, each judged against the good one as a gate would judge it."""

import shlex
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from .. import git
from ..adoption.driver.discovery import Discovery, add_adopted_cases, checked_anywhere
from ..errors import UsageError
from ..execution.kept import KeptWorkers
from ..judging.case import Rules
from ..judging.faults import is_no_worse
from ..judging.plan import Duty, Owed
from ..judging.values import apply_base_comparison
from ..manifest import project as projects
from ..records.result import Gap, Reason, Result
from ..report.terminal import open_console, plain
from ..report.wording import counted
from ..run.options import Options
from ..run.running import OpenRun, open_run
from ..run.testbed import Testbed
from .base_side import BaseSide
from .checkout import Base, checked_out
from .pairing import OtherSide, Pairing
from .perf_values import perf_values

Standing = Literal["good", "bad", "skipped"]
# Lists the commits that lie between a bad one and the good ones.
Suspects = Callable[[str, Collection[str]], list[str]]

_MOST_LISTED = 20
_NOT_THE_KERNELS = (Reason.OUT_OF_MEMORY, Reason.MACHINERY_FAILED, Reason.WRONG_CODE, Reason.BAD_MANIFEST)


def bisect(options: Options) -> int:
    if options.takes_several_models:
        raise UsageError("bisect takes one GPU model")
    root, _ = projects.locate(Path.cwd(), options.manifest)
    git.top_level(root)
    good, bad = git.require_commit(root, options.good, "--good"), git.require_commit(root, options.bad, "--bad")
    if good == bad or not git.is_ancestor(root, good, of=bad):
        advice = "; this clone is shallow, so `git fetch --unshallow` may help" * git.is_shallow(root)
        raise UsageError(f"--good: {options.good} is not an earlier commit of {options.bad}{advice}")
    with open_run(options) as run:
        if run.project.adopts:
            run.settle_cases(lambda testbed: add_adopted_cases(run, Discovery(testbed)))
        base = run.workers.enter_context(checked_out(run, good, with_todays_suite=True))
        ending = _Bisection(run, base).ending(bad)
        run.record([ending.result])
        run.notes.gaps.append(Gap(ending.lines[0], Reason.FIRST_BAD_COMMIT if ending.commit else Reason.NO_RESULT))
        run.notes.remarks.extend(ending.lines[1:])
    last = [f"First bad commit: {ending.commit}"] if ending.commit else ["No single commit was found."]
    cause = [ending.lines[0], ending.result.message] if ending.commit else ending.lines
    open_console().print(plain("\n".join(["", *cause, *last])), soft_wrap=True)
    return run.exit_code


def narrow(suspects_of: Suspects, judge: Callable[[str], Standing], good: str, bad: str) -> list[str]:
    """Give the commits that may be the first bad one. They are several only where some had to be skipped."""
    goods, skipped = {good}, set[str]()
    while True:
        suspects = suspects_of(bad, goods)
        if not (untried := [it for it in suspects if it != bad and it not in skipped]):
            return [*(it for it in suspects if it != bad), bad]
        # What cannot run tends to lie together, so each skip moves further from the middle.
        commit = untried[min(2 ** len(skipped.intersection(suspects)) - 1, len(untried) - 1)]
        if (standing := judge(commit)) == "bad":
            bad = commit
        else:
            (goods if standing == "good" else skipped).add(commit)


@dataclass(frozen=True)
class _Ending:
    result: Result
    lines: list[str]
    commit: str | None = None


class _Bisection:
    def __init__(self, run: OpenRun, good: Base) -> None:
        self._run, self._good, self._workers = run, good, KeptWorkers(run.workers)
        self._root = run.project.root
        # Each commit's result against the good one, and each base's own.
        self._results: dict[str, Result] = {}
        self._at_base: dict[str, Result | None] = {}
        self._sought: Result | None = None

    def ending(self, bad: str) -> _Ending:
        good = self._good.commit
        if self._judge(bad) != "bad":
            return self._nothing_found(self._results[bad], [self._why_not(bad)])
        self._sought = self._results[bad]
        found, against_parent = self._narrowed(self._suspects, bad)
        if (
            against_parent
            and self._standing(against_parent) != "bad"
            and not git.is_ancestor(self._root, good, found[0])
        ):
            # A branch that began before the good commit may only lack what made that one good.
            found, against_parent = self._narrowed(self._descendants, bad)
        if not against_parent:
            listed = [f"  {self._named(it, 40)}" for it in found[-_MOST_LISTED:]]
            why = f"The first bad commit is one of {len(found)}, as the others of them could not be judged."
            return self._nothing_found(self._results[found[-1]], [why, *listed])
        commit, lines = found[0], [f"The case is first bad at {self._named(found[0])}"]
        if self._standing(result := against_parent) != "bad":
            result = self._results[commit]
            lines += [f"It is not measurably worse than its parent, so this built up since {good[:10]}."]
        words = ["kernelgate", "bisect", "--good", good[:10], "--bad", commit[:10], "--case", result.id]
        repeat = shlex.join([*words, "--seed", str(self._run.options.seed)])
        return _Ending(
            replace(result, repeat=repeat, reason=None, message="\n".join([result.message, *lines[1:]])), lines, commit
        )

    def _narrowed(self, suspects_of: Suspects, bad: str) -> tuple[list[str], Result | None]:
        """Give the commits that are left, and if that is one, its result against its parent."""
        found = narrow(suspects_of, self._judge, self._good.commit, bad)
        return found, self._against_its_parent(found[0]) if len(found) == 1 else None

    def _nothing_found(self, result: Result, lines: list[str]) -> _Ending:
        return _Ending(replace(result, verdict="undecided", reason=None), lines)

    def _why_not(self, bad: str) -> str:
        result, base = self._results[bad], self._at_base.get(self._good.commit)
        if base and base.verdict in ("failed", "error"):
            return f"The case does not pass at --good either: {_first_line(base)}"
        if self._standing(result) == "skipped":
            return f"The case cannot be judged at --bad: {_first_line(result)}"
        uncommitted = "; uncommitted changes play no part" * git.head(self._root)[1]
        return f"The case is no worse at {bad[:10]} than at {self._good.commit[:10]}{uncommitted}."

    def _suspects(self, bad: str, goods: Collection[str]) -> list[str]:
        suspects = git.bisect_candidates(self._root, bad, goods)
        self._run.progress.say(f"{counted(len(suspects), 'commit')} left")
        return suspects

    def _descendants(self, bad: str, goods: Collection[str]) -> list[str]:
        later = {it.hash for it in git.log(self._root, "--ancestry-path", f"{self._good.commit}..{bad}")}
        return [it for it in self._suspects(bad, goods) if it in later]

    def _judge(self, commit: str) -> Standing:
        if commit not in self._results:
            self._results[commit] = self._tried(commit, self._good)
        standing = self._standing(result := self._results[commit])
        why = f" ({_first_line(result)})" * (standing == "skipped")
        self._run.progress.say(f"{standing}: {self._named(commit)}{why}")
        return standing

    def _standing(self, result: Result) -> Standing:
        """Say whether a result shows the fault that is sought. One that another fault hides is skipped."""
        sought = self._sought or result
        if result.verdict == "failed":
            is_hidden = sought.verdict != "failed" or not _exceptions(result) <= _exceptions(sought)
            return "skipped" if is_hidden or result.reason in _NOT_THE_KERNELS else "bad"
        is_cleared = result.verdict == "passed" or result.reason == Reason.IDENTICAL
        if is_cleared or (result.comparisons and sought.verdict == "failed"):
            return "good"
        metrics = {it.metric for it in sought.comparisons if it.verdict == "regressed"}
        # Noise on the host must not lead the search away from what the device shows.
        metrics = metrics - {"wall_us", "host_us"} or metrics
        verdicts = {it.verdict for it in result.comparisons if it.metric in metrics or not metrics}
        return "bad" if "regressed" in verdicts else "skipped" if not verdicts or "undecided" in verdicts else "good"

    def _against_its_parent(self, commit: str) -> Result:
        parent = git.resolve(self._root, f"{commit}^")
        is_cleared = parent in self._results and self._results[parent].kind == "correctness"
        if not parent or parent == self._good.commit or is_cleared:
            return self._results[commit]
        with checked_out(self._run, parent, with_todays_suite=True) as base:
            return self._tried(commit, base)

    def _tried(self, commit: str, base: Base) -> Result:
        with (
            checked_out(self._run, commit, with_todays_suite=True) as head,
            self._run.lease(head.tree, base.tree, self._workers.pools) as testbed,
        ):
            if not testbed.cases:
                raise UsageError(f"--case: this case does not run on the device {testbed.device}")
            [case] = testbed.cases
            if base.trouble:
                self._at_base[base.commit] = testbed.result(case, "error", base.trouble)
            if head.trouble or (base.trouble and case.kind == "perf"):
                return testbed.result(case, "error", head.trouble or base.trouble)
            if case.kind == "correctness":
                return self._checked(testbed, base)
            return self._timed(testbed, base)

    def _timed(self, testbed: Testbed, base: Base) -> Result:
        """Time the case beside the base's, and judge its values if they differ."""
        owed = Owed(testbed.cases[0], Duty.COMPARE, testbed.cases[0])
        [paired] = Pairing(testbed, [owed], OtherSide(base.tree)).evidence()
        self._at_base[base.commit] = paired.base
        if paired.is_same or not paired.head.measurement:
            return paired.head
        base_side = BaseSide(testbed, base.tree, {})
        [values] = testbed.pool.alone(lambda slot, it: perf_values(testbed, base_side, slot, it, None, False), [owed])
        return values.applied_to(owed, paired.head, Rules(testbed.environment.hardware))

    def _checked(self, testbed: Testbed, base: Base) -> Result:
        """Check the case, and let pass what the base fails as badly."""
        [(case, result)] = checked_anywhere(testbed, testbed.cases, "checking")
        if result.verdict == "failed" and base.commit not in self._at_base:
            [(_, self._at_base[base.commit])] = checked_anywhere(testbed, [case], "checking the base", base.tree)
        theirs = self._at_base.get(base.commit)
        if result.verdict == "failed" and theirs and theirs.verdict == "failed" and is_no_worse(result, theirs):
            result = replace(result, verdict="passed")
        if result.verdict == "passed" and not case.has_reference and not case.test_file:
            base_side = BaseSide(testbed, base.tree, {})
            [compared] = testbed.pool.shared(lambda slot, it: base_side.compare_kernels(slot, it, it), [case])
            return apply_base_comparison(Owed(case, Duty.CHECK, case), result, compared, Rules(result.hardware))
        return result

    def _named(self, commit: str, digits: int = 10) -> str:
        return f"{commit[:digits]} {git.describe(self._root, commit).subject}"


def _exceptions(result: Result) -> set[str]:
    """Name the ways in which a kernel failed to give an ordinary answer at all."""
    stopped = (it for it in result.findings if it.check == "accuracy" and it.kind in ("exception", "crash or hang"))
    return {name for it in stopped for name in it.severity} | (
        {"import"} if result.reason == Reason.CANNOT_LOAD else set()
    )


def _first_line(result: Result) -> str:
    return result.message.partition("\n")[0][:200] or result.verdict
