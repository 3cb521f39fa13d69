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

# Runs of these commands are of proposed changes, or of nothing new, and would show as steps that never happened.
_SIDE_COMMANDS = ("gate", "calibrate", "compare", "mutate", "bisect")
_USUAL_BRANCHES = ("main", "master")


class RunHeader(msgspec.Struct, frozen=True, eq=False):
    """The fields of a run that say when, where and how it was made, without its results."""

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
    scope: Scope = Scope()

    @property
    def is_imported(self) -> bool:
        """Return whether the run holds another tool's figures, which the `import` command added."""
        return self.command == "import"

    @property
    def may_invent_cases(self) -> bool:
        """Return whether the run may have cases that the manifest lacks, which `explore` and --set make."""
        return self.command == "explore" or self.has_flag("--set")

    def has_flag(self, name: str) -> bool:
        """Return whether the run was narrowed by a flag, such as --check."""
        return any(flag.partition(" ")[0] == name for flag in self.scope.flags)


@dataclass(frozen=True)
class Branch:
    """A git branch whose history is shown."""

    name: str = ""
    # The first-parent commits, the oldest first. Empty where git does not know the runs' commits.
    commits: Sequence[git.Commit] = ()
    # Whether the clone lacks the oldest commits.
    is_shallow: bool = False

    @cached_property
    def positions(self) -> dict[str, int]:
        """Return the index of each commit in `commits`, by its hash."""
        return {commit.hash: position for position, commit in enumerate(self.commits)}

    def has_run(self, run: RunHeader) -> bool:
        """Return whether a stored run tested code of this git branch, going by its commit or else its branch name."""
        if run.commit in self.positions:
            return True
        if not self.commits:
            return run.branch in ("", self.name)
        # A shallow clone may begin after the run's commit, and a stale one may end before it.
        if self.is_shallow and (run.committed or run.started) <= self.commits[0].time:
            return run.branch in ("", self.name)
        return run.branch == self.name and run.committed > self.commits[-1].time


def find_branch(folder: Path, wanted: str | None, runs: Sequence[RunHeader]) -> Branch:
    """Return the git branch whose history is to be shown, with its commits if the repository at `folder` has them.

    That is the branch named `wanted`. If none is named, it is the first usual main branch on which one of the stored
    `runs` was made.
    """
    recorded = Counter(run.branch for run in runs if run.branch)
    usual = [git.default_branch(folder), *_USUAL_BRANCHES, *(name for name, _ in recorded.most_common(1))]
    candidates = [wanted] if wanted else [*filter(None, usual), "HEAD"]
    run_commits = {run.commit for run in runs}
    for candidate in candidates:
        commits = _list_first_parents(folder, candidate)
        name = candidate.removeprefix("origin/")
        if any(commit.hash in run_commits for commit in commits):
            return Branch(name, commits, git.is_shallow(folder))
        if name in recorded:
            return Branch(name)
    if wanted:
        known = f"the runs are of {', '.join(recorded)}" if recorded else "no run records its branch"
        raise UsageError(f"--branch: no stored run is known to be of {wanted!r}; {known}")
    return Branch()


def _list_first_parents(folder: Path, branch_name: str) -> list[git.Commit]:
    """Return the first-parent commits of a local branch or of origin's, whichever has more, as either may be behind."""
    tips = [git.resolve_commit(folder, ref) for ref in (branch_name, f"origin/{branch_name}")]
    return max((git.log(folder, "--first-parent", tip) for tip in tips if tip), key=len, default=[])


def select_and_sort(runs: Sequence[RunHeader], branch: Branch, remarks: list[str]) -> list[RunHeader]:
    """Return the runs that belong in a branch's history, in the order of its commits.

    A kind of run is left out only if others remain. `remarks` gets a sentence on each kind that was left out.
    """
    own = [run for run in runs if not run.is_imported]
    side_commands = f"{', '.join(_SIDE_COMMANDS[:-1])} or {_SIDE_COMMANDS[-1]}"
    filters: dict[str, Callable[[RunHeader], bool]] = {
        f"of {side_commands}": lambda run: run.command not in _SIDE_COMMANDS,
        f"of commits that are not known to be on {branch.name}": branch.has_run,
        "with uncommitted changes": lambda run: not run.dirty,
    }
    for description, is_kept in filters.items():
        own = _narrow_runs(own, [run for run in own if is_kept(run)], description, remarks)
    own = _sort_by_commit(own, branch)
    own = _narrow_runs(own, _drop_late_reruns(own), "of old commits with newer software", remarks)
    # Imported runs have cases of their own, so their place among the others is of no account.
    imported = sorted((run for run in runs if run.is_imported), key=lambda run: run.started)
    return [*imported, *own]


def _narrow_runs(runs: list[RunHeader], kept: list[RunHeader], description: str, remarks: list[str]) -> list[RunHeader]:
    """Return `kept`, the `runs` that passed a filter, or all the runs if none passed it.

    If some are left out, append a sentence to `remarks` with their number and their `description`.
    """
    if not kept:
        return runs
    count = len(runs) - len(kept)
    if count:
        remarks.append(f"Left out: {count:,} {'run' if count == 1 else 'runs'} {description}.")
    return kept


def _sort_by_commit(runs: Sequence[RunHeader], branch: Branch) -> list[RunHeader]:
    """Sort runs by git's order where it knows the commit, else by the commit's time, or by when it was first run."""
    # Commit times need not rise along a branch.
    rising_times = list(itertools.accumulate((commit.time for commit in branch.commits), max))
    first_started = {run.commit: run.started for run in sorted(runs, key=lambda run: run.started, reverse=True)}
    commit_times = {run.commit: run.committed for run in runs if run.committed}

    def sort_key(run: RunHeader) -> tuple[str, int, str]:
        """Return a time for the run's commit, its position on the branch or -1, and a tie-breaker."""
        if not run.commit:
            return run.started, -1, run.started
        if run.commit in branch.positions:
            position = branch.positions[run.commit]
            return rising_times[position], position, run.started
        first = first_started[run.commit]
        return commit_times.get(run.commit, first), -1, f"{first} {run.started}"

    return sorted(runs, key=sort_key)


def _drop_late_reruns(runs: Sequence[RunHeader]) -> list[RunHeader]:
    """Return the runs without those that went back to an old commit with different package versions.

    Such a run was made after the run of a later commit on the same hardware, and with other versions than that had, so
    it would show a change at the wrong commit. `runs` must be in the order of their commits.
    """
    next_in_order: dict[str, RunHeader] = {}  # by hardware
    dropped = set()
    for run in reversed(runs):
        following = next_in_order.get(run.environment.hardware)
        if not following or run.started <= following.started:
            next_in_order[run.environment.hardware] = run
        elif run.environment.versions != following.environment.versions:
            dropped.add(run)
    return [run for run in runs if run not in dropped]
