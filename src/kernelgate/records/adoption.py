"""What running a project's tests and scripts shows: how each test ended, and the calls of operators that it made."""

import re
from typing import Literal

from msgspec import Struct

from .case import Caller, Params
from .result import Finding, Result

# As an operator's `reference`: whatever each case's test compares the kernel with.
THE_TESTS_OWN = "test"
# Why a test is skipped that runs out of time in the interpreter. Its reference is as likely to be slow as its kernel.
TOO_SLOW = "it is too slow without a GPU: it ran past --timeout"
_TEST_CODE = re.compile(r"(^|/)(tests?/|(test_[^/]*|[^/]*_test|conftest)\.py$)")

# The numbers of some lines, by the path of their file.
Lines = dict[str, set[int]]


def is_a_command(text: object) -> bool:
    try:
        return isinstance(text, str) and Caller(text, is_script=True).file.endswith(".py")
    except (ValueError, IndexError):  # an open quote, or no word
        return False


def is_test_code(path: str) -> bool:
    return bool(_TEST_CODE.search(path))


def shapes_of(params: Params) -> list[object]:
    """Keep of a call's description what says how much work it is, whatever its arguments are called."""
    return [value for name, value in params.items() if isinstance(value, list) or name == "dtype"]


def joined_lines(*parts: Lines) -> Lines:
    joined: Lines = {}
    for part in parts:
        for path, numbers in part.items():
            joined.setdefault(path, set()).update(numbers)
    return joined


class SeenCall(Struct, frozen=True, omit_defaults=True):
    """One call of an operator."""

    # The operator's import path.
    kernel: str
    caller: Caller
    # Its shapes, dtypes and options.
    params: Params
    # Whether the operator is the project's, and not another library's.
    is_own: bool
    input_bytes: int
    is_differentiated: bool
    # The kernels and custom operators that it launched.
    launched: list[str]
    # Its flags and dtypes, such as `bias=None`.
    options: list[str]
    # The forms in which its kernels were compiled, and the ways in which its sizes met their tiles.
    specialisations: list[str]
    # The operator's optional parameters that it leaves at their defaults.
    defaults: list[str] = []
    # What it ran of the project, with the backward passes of its test.
    lines: Lines = {}
    # Why it cannot be made again outside its test, as often as the checks would.
    obstacle: str = ""

    @property
    def key(self) -> str:
        """Tell it from all the other calls of a run."""
        return f"{self.caller.name} {self.kernel} {self.caller.call}"


class TestOutcome(Struct, frozen=True, omit_defaults=True):
    """How one test ended. A file that pytest cannot collect has one outcome, under its own name."""

    # Its `check` is the test's node id.
    finding: Finding
    # Its parameters with their values, which stay as they are when pytest's ids shift.
    parameters: str = ""
    # Whether it failed because the code no longer has the names or the signatures that it uses.
    does_not_fit: bool = False
    # Whether it ran and failed, as its `xfail` mark expects.
    has_failed_as_marked: bool = False
    # What it ran of the project's code outside the tests, and which of the project's kernels it launched.
    lines: Lines = {}
    launched: list[str] = []
    calls: list[SeenCall] = []
    # Whether a `Falsification` changed any result.
    was_falsified: bool = False

    __test__ = False

    @property
    def id(self) -> str:
        return self.finding.check

    @property
    def function(self) -> str:
        """Its node id without its parameters."""
        file, separator, name = self.id.partition("::")
        return file + separator + name.partition("[")[0]

    @property
    def has_passed(self) -> bool:
        return self.finding.verdict == "passed"

    @property
    def has_failed(self) -> bool:
        return self.finding.verdict in ("failed", "error")


class Falsification(Struct, frozen=True):
    """Makes an operator's results wrong, to see whether a test notices."""

    kernel: str
    wrong: Literal["scaled", "zeros"]


class Collected(Struct, frozen=True):
    """What pytest makes of a command line."""

    # The files, folders and node ids that it starts from: as they were given, and from the project's root.
    starts: dict[str, str]
    tests: list[str]
    # Whether some file could not be collected.
    has_errors: bool
    # What pytest said, if it refused its arguments.
    complaint: str


class Used(Struct, frozen=True):
    """What a run of tests or of a script used of the project, besides the lines that its tests ran."""

    # The modules that it imported, and the other files that it opened.
    files: set[str] = set()
    lines: Lines = {}


class FileRun(Struct, frozen=True):
    """What became of one file's tests, or of those that were asked for."""

    result: Result
    # The node ids of all its tests.
    collected: list[str] = []
    outcomes: list[TestOutcome] = []
    used: Used = Used()

    @property
    def calls(self) -> list[SeenCall]:
        return [call for outcome in self.outcomes for call in outcome.calls]

    @property
    def judged_lines(self) -> Lines:
        """The lines that its passing tests ran."""
        return joined_lines(*(outcome.lines for outcome in self.outcomes if outcome.has_passed))


class Rehearsal(Struct, frozen=True, omit_defaults=True):
    """What a call did when it was made again outside its test."""

    # As in `SeenCall`.
    params: Params
    uses_tf32: bool = False
    has_failed_its_test: bool = False
    # The arguments that it writes. Of those, the ones that the reference gives too.
    written: list[str] = []
    compared: list[str] = []
    # What it overwrites, in either pass, although its test never looks at that again.
    overwritten: list[str] = []
    # Empty if the test has a reference for it.
    no_reference_because: str = ""
