"""Cases that borrow their inputs from a project's test or program, and what watching those shows."""

import re
import shlex
from typing import Literal, NamedTuple

from msgspec import Struct

from .case import Params
from .coverage import Site

# As an operator's `reference`: whatever each case's test compares the kernel with.
THE_TESTS_OWN = "test"
_TEST_CODE = re.compile(r"(^|/)(tests?/|(test_[^/]*|[^/]*_test|conftest)\.py$)")


class Source(NamedTuple):
    """A test's node id; or a program's command line, or its file and one of its benchmarks."""

    text: str
    is_a_program: bool

    @classmethod
    def of(cls, params: Params) -> "Source":
        return cls(params["program"], True) if "program" in params else cls(params["test"], False)

    @property
    def file(self) -> str:
        return self.text.partition("::")[0] if self.member else shlex.split(self.text)[0]

    @property
    def member(self) -> str:
        return self.text.partition(".py::")[2]


def is_a_command(text: object) -> bool:
    try:
        return isinstance(text, str) and Source(text, True).file.endswith(".py")
    except (ValueError, IndexError):  # an open quote, or no word
        return False


def is_test_code(path: str) -> bool:
    return bool(_TEST_CODE.search(path))


class Collected(Struct, frozen=True):
    # Each test's parameters, as `name=value`.
    tests: dict[str, list[str]]
    benchmarks: list[str]
    # Why each file gave no tests.
    broken: dict[str, str]
    # What pytest said, if it refused its arguments.
    complaint: str


class SeenCall(Struct, frozen=True):
    """One call of an operator. `params` make it a case."""

    kernel: str
    params: Params
    is_own: bool
    input_bytes: int
    launched: list[str]
    # What sets it apart from the operator's other calls, besides its size.
    traits: list[str]
    is_differentiated: bool
    uses_tf32: bool
    # The arguments that it writes, and those of them that the test compares.
    written: list[str] = []
    compared: list[str] = []
    reference: str | None = None
    no_reference_because: str = ""
    # The project's folders from which its kernel and its reference are imported.
    folders: list[str] = []
    is_from_a_failing_test: bool = False


class Watched(Struct, frozen=True):
    calls: list[SeenCall]
    # Why the test or the program did not pass.
    trouble: str = ""
    is_skipped: bool = False
    # Why calls were passed over, by operator.
    left_out: dict[str, str] = {}
    # Kernels that it launches outside any operator.
    strays: list[str] = []
    # The wrong result of each operator with which the test still passes.
    tolerated: dict[str, Literal["zeros", "scaled"]] = {}


class Rehearsed(Struct, frozen=True):
    """What a borrowed call did when it was made again outside its test."""

    # Arguments, and the incoming gradient, that it overwrote in either pass.
    written: list[str]
    reached: set[Site]
    # Whether its test's reference, run again, still gives about what the kernel does.
    agrees: bool
