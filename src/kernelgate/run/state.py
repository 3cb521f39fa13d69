"""Holds what a run has gathered so far. `running.py` fills it in, and `summary.py` turns it into a `Run` record."""

import datetime
from dataclasses import dataclass, field
from pathlib import Path

from .. import git
from ..execution.timeline import Timeline
from ..manifest.project import Project
from ..records.plan import Plan
from ..records.run import Shard
from .options import Options
from .selecting import SelectedCases
from .testbed import Notes, Testbed


@dataclass(frozen=True)
class HeadRevision:
    """The commit on which the work tree stands. Outside a repository, `commit` is None and the texts are empty."""

    commit: str | None
    is_dirty: bool
    branch: str = ""
    subject: str = ""
    time: str = ""


def read_head_revision(root: Path) -> HeadRevision:
    """Ask git for the commit and branch that are checked out at `root`, and whether there are uncommitted changes."""
    commit, is_dirty = git.head_commit_and_dirtiness(root)
    if not commit:
        return HeadRevision(commit, is_dirty)
    description = git.read_commit(root)
    return HeadRevision(commit, is_dirty, git.current_branch(root), description.subject, description.time)


@dataclass
class RunState:
    """Everything from which a run's report is made. The results are in its testbeds."""

    options: Options
    project: Project
    head: HeadRevision
    # The merge base's commit, if the run compares with one.
    base: str | None
    cases: SelectedCases
    plan: Plan
    started: datetime.datetime
    notes: Notes = field(default_factory=Notes)
    timeline: Timeline = field(default_factory=Timeline)
    # In the order in which they were opened, so that the last is the current one.
    testbeds: list[Testbed] = field(default_factory=list)
    # With --shard, set as the testbed opens.
    shard: Shard | None = None
    was_stopped_by_exit_first: bool = False
