"""Defines what running a project's tests and scripts shows: each test's outcome, and its calls of operators."""

import re
from typing import Literal

from msgspec import Struct

from .case import Caller, Params
from .result import Finding, Result

# The value of an operator's `reference` that means: whatever each case's test compares the kernel with.
REFERENCE_FROM_TEST = "test"
# Why a test is skipped that runs out of time in the interpreter. Its reference is as likely to be slow as its kernel.
TOO_SLOW_MESSAGE = "it is too slow without a GPU: it ran past --timeout"
_PYTEST_FILE = re.compile(r"(^|/)(test_[^/]*|[^/]*_test|conftest)\.py$")
_TEST_FOLDER = re.compile(r"(^|/)tests?/")

# The numbers of some lines, by the path of their file.
Lines = dict[str, set[int]]


def is_script_command(text: object) -> bool:
    """Return whether a value is a command line whose first word is a Python file."""
    try:
        return isinstance(text, str) and Caller(text, is_script=True).file.endswith(".py")
    except (ValueError, IndexError):  # an open quote, or no word
        return False


def is_pytest_file(path: str) -> bool:
    """Return whether a path has the name of a pytest test module or `conftest.py`."""
    return bool(_PYTEST_FILE.search(path))


def is_test_code(path: str) -> bool:
    """Return whether a path is in a `test` or `tests` folder, or is named like a pytest file or conftest.py."""
    return is_pytest_file(path) or bool(_TEST_FOLDER.search(path))


def is_test_helper(path: str) -> bool:
    """Return whether a path is test code that tests may share, such as a conftest, and not a `test_*.py` file."""
    return is_test_code(path) and not path.rpartition("/")[2].startswith("test_")


def shapes_and_dtype(params: Params) -> list[object]:
    """Return the values of a call's parameters that are shapes or the dtype, as a list without their names.

    This lets the sizes of two calls be compared, whatever their arguments are called.
    """
    return [value for name, value in params.items() if isinstance(value, list) or name == "dtype"]


def union_of_lines(*parts: Lines) -> Lines:
    """Return the union of several sets of line numbers, file by file."""
    joined: Lines = {}
    for part in parts:
        for path, numbers in part.items():
            joined.setdefault(path, set()).update(numbers)
    return joined


class SeenCall(Struct, frozen=True, omit_defaults=True):
    """One call of an operator that was recorded while a test or a script ran."""

    # The operator's import path.
    kernel: str
    caller: Caller
    # The call's shapes, dtypes and options.
    params: Params
    # Whether the operator is the project's, and not another library's.
    is_own: bool
    # The total size of the tensors that were passed.
    input_bytes: int
    # Whether a backward pass went through the call.
    is_differentiated: bool
    # The kernels and custom operators that the call launched.
    launched: list[str]
    # The call's flags and dtypes, such as `bias=None`.
    options: list[str]
    # The compiled variants of the call's kernels, and the ways in which its sizes met their tiles.
    specialisations: list[str]
    # The operator's optional parameters that the call leaves at their defaults.
    defaults: list[str] = []
    # The project's lines that the call ran, including those of its test's backward passes.
    lines: Lines = {}
    # Why the call cannot be repeated outside its test, as often as the checks would. Empty if it can.
    obstacle: str = ""

    @property
    def key(self) -> str:
        """Return a string that identifies this call among all the calls of a run."""
        return f"{self.caller.name} {self.kernel} {self.caller.call}"


class TestOutcome(Struct, frozen=True, omit_defaults=True):
    """How one test ended. A file that pytest cannot collect has one outcome, under its own name."""

    # The verdict and the message. The finding's `check` is the test's node id.
    finding: Finding
    # The test's parameters with their values, which stay as they are when pytest's ids shift.
    parameters: str = ""
    # Whether the test failed because the code no longer has the names or the signatures that the test uses.
    does_not_fit: bool = False
    # Whether the test ran and failed, as its `xfail` mark expects.
    has_failed_as_marked: bool = False
    # Of a skipped test: why, without the test's id.
    skipped_because: str = ""
    # The lines that the test ran outside test code, and the project's kernels that it launched.
    lines: Lines = {}
    launched: list[str] = []
    calls: list[SeenCall] = []
    # Whether the request made any operator's result wrong on purpose.
    was_falsified: bool = False

    __test__ = False

    @property
    def id(self) -> str:
        """Return the test's pytest node id."""
        return self.finding.check

    @property
    def function(self) -> str:
        """Return the test's node id without its parameters, which names the test function."""
        file, separator, name = self.id.partition("::")
        return file + separator + name.partition("[")[0]

    @property
    def has_passed(self) -> bool:
        """Return whether the test passed."""
        return self.finding.verdict == "passed"

    @property
    def has_failed(self) -> bool:
        """Return whether the test failed or ended in an error."""
        return self.finding.verdict in ("failed", "error")


class Falsification(Struct, frozen=True):
    """An instruction to make an operator's results wrong, to see whether a test notices."""

    # The operator's import path.
    kernel: str
    wrong: Literal["scaled", "zeros"]


class Collected(Struct, frozen=True):
    """What pytest collects for one command line."""

    # The files, folders and node ids that collection starts from: each as given, mapped to its path from the root.
    starts: dict[str, str]
    # The node ids of the collected tests.
    tests: list[str]
    # Whether some file could not be collected.
    has_errors: bool
    # pytest's error message, if it refused its arguments.
    complaint: str


class UsedCode(Struct, frozen=True):
    """What a run of tests or of a script used of the project, besides the lines that its tests ran."""

    # The modules that were imported, and the other files that were opened.
    files: set[str] = set()
    lines: Lines = {}


class FileRun(Struct, frozen=True):
    """The outcome of running one test file, or those of its tests that were asked for."""

    result: Result
    # The node ids of all the file's tests.
    collected: list[str] = []
    outcomes: list[TestOutcome] = []
    used: UsedCode = UsedCode()

    @property
    def calls(self) -> list[SeenCall]:
        """Return the calls of operators that the file's tests made."""
        return [call for outcome in self.outcomes for call in outcome.calls]

    @property
    def judged_lines(self) -> Lines:
        """Return the lines that the file's passing tests ran, by file."""
        return union_of_lines(*(outcome.lines for outcome in self.outcomes if outcome.has_passed))


class Rehearsal(Struct, frozen=True, omit_defaults=True):
    """What an adopted call did when it was repeated outside its test."""

    # As in `SeenCall`.
    params: Params
    uses_tf32: bool = False
    # Whether the test failed when it was run again for the rehearsal.
    has_failed_its_test: bool = False
    # The arguments that the call writes to, and those of them for which the reference gives a value too.
    written: list[str] = []
    compared: list[str] = []
    # What the call overwrites, in either pass, although its test never reads that again.
    overwritten: list[str] = []
    # Why no reference was found in the test. Empty if one was.
    no_reference_because: str = ""
