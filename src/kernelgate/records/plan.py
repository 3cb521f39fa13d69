"""What a command must show before it may pass."""

from collections.abc import Mapping, Set

from msgspec import Struct

from .result import Reason


class ChangedLine(Struct, frozen=True, omit_defaults=True):
    """A statement that a change adds or edits. Of an `if` or a loop, it is the header alone."""

    path: str
    first: int
    last: int
    # Where it begins, if it follows its parent's header on one line.
    column: int = 0
    text: str = ""
    # The cause of the gap that it leaves if no case runs it.
    cause: Reason = Reason.KERNEL_NOT_RUN

    def is_among(self, lines: Mapping[str, Set[int]]) -> bool:
        """Whether any of its lines is among these, which are given by file."""
        return not lines.get(self.path, frozenset()).isdisjoint(range(self.first, self.last + 1))


class Plan(Struct, omit_defaults=True):
    """The stages of a command add to it as they learn what is owed."""

    command: str
    # Another job judges what this device cannot.
    is_partial: bool = False
    requires_baseline: bool = False
    # By hardware, the ids that must each get a result.
    cases: dict[str, set[str]] = {}
    # The operators and files of tests of which some case must judge values, and those of which one must judge speed.
    values: set[str] = set()
    speeds: set[str] = set()
    lines: list[ChangedLine] = []
    # Changed sources whose lines cannot be seen, such as CUDA C++, each with the operators that may load its code.
    native_sources: dict[str, list[str]] = {}
    # The operators whose cases were found in adopted tests. Those tests judge their values even if no case can.
    adopted: set[str] = set()
