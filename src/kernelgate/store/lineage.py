"""Chooses the runs of one branch, and puts them in the order of its commits."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec

from .. import git
from ..errors import UsageError
from ..records.run import Environment, Scope

# Their runs are of proposed changes, or of nothing new, and would show as steps that never were.
_SIDE_COMMANDS = ("gate", "calibrate", "compare", "mutate", "bisect")
_USUAL_BRANCHES = ("main", "master")


class Heading(msgspec.Struct, frozen=True, eq=False):
    """A run without its results."""

    started: str
    environment: Environment
    command: str
    commit: str | None = None
    subject: str = ""
    dirty: bool = False
    branch: str = ""
    committed: str = ""
    seed: int = 0
    verdict: str = ""
    reasons: list[str] = []
    scope: Scope | None = None

    @property
    def is_imported(self) -> bool:
        return self.command == "import"


@dataclass(frozen=True)
class Branch:
    name: str = ""
    # Its first parents, the oldest first. Empty where git does not know the runs' commits.
    commits: Sequence[git.Commit] = ()
    is_shallow: bool = False

    @cached_property
    def places(self) -> dict[str, int]:
        return {commit.hash: place for place, commit in enumerate(self.commits)}

    def has(self, run: Heading) -> bool:
        if run.commit in self.places:
            return True
        if not self.commits:
            return run.branch in ("", self.name)
        # The clone may end before the run's commit, or begin after it.
        is_older = self.is_shallow and (run.committed or run.started) <= self.commits[0].time
        return (is_older and not run.branch) or (run.branch == self.name and (is_older or self._is_newer(run)))

    def _is_newer(self, run: Heading) -> bool:
        return run.committed > self.commits[-1].time


def find_branch(folder: Path, wanted: str | None, runs: Sequence[Heading]) -> Branch:
    """Take the branch that is asked for, or else the main one, with its commits if the repository here has them."""
    recorded = Counter(run.branch for run in runs if run.branch)
    usual = [git.default_branch(folder), *_USUAL_BRANCHES, *(name for name, _ in recorded.most_common(1))]
    commits = {run.commit for run in runs}
    for name in [wanted] if wanted else [*filter(None, usual), "HEAD"]:
        # Of the local branch and the remote's, either may be behind.
        tips = filter(None, (git.resolve(folder, ref) for ref in (name, f"origin/{name}")))
        line = max((git.log(folder, "--first-parent", tip) for tip in tips), key=len, default=[])
        name = name.removeprefix("origin/")
        if any(commit.hash in commits for commit in line):
            return Branch(name, line, git.is_shallow(folder))
        if name in recorded:
            return Branch(name)
    if wanted:
        known = f"the runs are of {', '.join(recorded)}" if recorded else "no run records its branch"
        raise UsageError(f"--branch: no stored run is known to be of {wanted!r}; {known}")
    return Branch()


def in_order(runs: Sequence[Heading], branch: Branch, remarks: list[str]) -> list[Heading]:
    """Keep the branch's runs, and sort them. A kind of run is left out only if there are others."""
    own = [run for run in runs if not run.is_imported]
    filters: dict[str, Callable[[Heading], bool]] = {
        f"of {', '.join(_SIDE_COMMANDS[:-1])} or {_SIDE_COMMANDS[-1]}": lambda run: run.command not in _SIDE_COMMANDS,
        f"of commits that are not known to be on {branch.name}": branch.has,
        "with uncommitted changes": lambda run: not run.dirty,
    }
    for which, keeps in filters.items():
        own = _without(own, [run for run in own if keeps(run)], which, remarks)
    own.sort(key=_order(own, branch))
    own = _without(own, _in_their_own_time(own), "of old commits with newer software", remarks)
    # Imported runs have cases of their own, so their place among the others is of no account.
    return [*sorted((run for run in runs if run.is_imported), key=lambda run: run.started), *own]


def _without(runs: list[Heading], kept: list[Heading], which: str, remarks: list[str]) -> list[Heading]:
    if kept and (count := len(runs) - len(kept)):
        remarks.append(f"Left out: {count:,} {'run' if count == 1 else 'runs'} {which}.")
    return kept or runs


def _order(runs: Sequence[Heading], branch: Branch) -> Callable[[Heading], tuple[str, int, str]]:
    """Sort by git where it knows the commit, and else by the commit's time, or by when it was first run."""
    # Commit times need not rise along a branch.
    times = list(itertools.accumulate((commit.time for commit in branch.commits), max))
    first_run = {run.commit: run.started for run in sorted(runs, key=lambda run: run.started, reverse=True)}
    recorded = {run.commit: run.committed for run in runs if run.committed}

    def key(run: Heading) -> tuple[str, int, str]:
        if (place := branch.places.get(run.commit or "")) is not None:
            return times[place], place, run.started
        if not run.commit:
            return run.started, -1, run.started
        return recorded.get(run.commit) or first_run[run.commit], -1, f"{first_run[run.commit]} {run.started}"

    return key


def _in_their_own_time(runs: Sequence[Heading]) -> list[Heading]:
    """Drop each run that was made after a later commit's, and with software that its neighbours did not have."""
    next_punctual: dict[str, Heading] = {}
    late: dict[Heading, Heading] = {}
    for run in reversed(runs):
        following = next_punctual.get(run.environment.hardware)
        if following and run.started > following.started:
            late[run] = following
        else:
            next_punctual[run.environment.hardware] = run
    return [run for run in runs if run not in late or run.environment.versions == late[run].environment.versions]
