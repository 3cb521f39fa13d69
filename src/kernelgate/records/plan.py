"""Defines the plan: what a command must show before it may pass."""

from collections.abc import Mapping, Set

from msgspec import Struct

from .result import Reason


class ChangedLine(Struct, frozen=True, omit_defaults=True):
    """A statement that a change adds or edits. Of an `if` or a loop, it is the header alone."""

    path: str
    # The numbers of the statement's first and last lines.
    first: int
    last: int
    # The column at which the statement begins, if it follows its parent's header on one line.
    column: int = 0
    text: str = ""
    # The cause of the gap that is reported if no case runs the statement.
    cause: Reason = Reason.KERNEL_NOT_RUN

    def is_among(self, lines: Mapping[str, Set[int]]) -> bool:
        """Return whether any line of this statement is among the given line numbers, which are keyed by file."""
        return not lines.get(self.path, frozenset()).isdisjoint(range(self.first, self.last + 1))


class Plan(Struct, omit_defaults=True):
    """The cases, operators and lines that a command must judge. Its stages add to the plan as they find them."""

    command: str
    # Whether another job judges what this device cannot.
    is_partial: bool = False
    # Whether each perf case must have a baseline to be compared with.
    requires_baseline: bool = False
    # By hardware, the ids of the cases that must each get a result.
    cases: dict[str, set[str]] = {}
    # The operators and test files for which some case must judge values.
    values: set[str] = set()
    # The operators for which some case must judge speed.
    speeds: set[str] = set()
    # The changed statements that some case must run.
    lines: list[ChangedLine] = []
    # Changed sources whose lines cannot be seen, such as CUDA C++, each with the operators that may load its code.
    native_sources: dict[str, list[str]] = {}
    # The operators whose cases were found in adopted tests. Those tests judge their values even if no case can.
    adopted: set[str] = set()
