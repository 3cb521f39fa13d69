"""Defines the records of kernel coverage and of mutation testing."""

from typing import Any, Literal

from msgspec import Struct

# The kinds of coverage site on a line, each with the message that is shown if no case reaches it.
MISSED_SITE_MESSAGES = {
    "line": "never ran",
    "true": "the condition was never true",
    "false": "the condition was never false",
    "where true": "`where` never took its first value",
    "where false": "`where` never took its second value",
    "mask false": "the mask was never false",
    "second turn": "the loop never turned twice",
    "launch": "the kernel never ran",
}
# Something that a call can cover: a file, a statement's first line, and a kind of site.
Site = tuple[str, int, str]
Outcome = Literal["killed", "survived", "equivalent", "invalid"]
MUTANTS_FORMAT = 1


class CallCoverage(Struct, frozen=True):
    """The coverage of one call in its kernels and wrappers, with hints for choosing further cases."""

    # All the sites in the functions that the call used, and those of them that it covered.
    sites: set[Site]
    reached: set[Site]
    # The source text of the functions that have sites, by file and line number.
    sources: dict[str, dict[int, str]]
    # The default values of the input maker's parameters, where a manifest could give such a value.
    defaults: dict[str, Any]
    # The tile sizes of the launches.
    tiles: set[int]
    # The other whole numbers in the code.
    numbers: set[int]
    # By a variable's name, the constants that it is compared with, here or in the reference or the input maker.
    tested: dict[str, list[int | float | str]]
    # The time that the call takes in Triton's interpreter, as estimated from its work. It is 0 on a GPU.
    interpreter_seconds: float


class Line(Struct, frozen=True, omit_defaults=True):
    """One source line in a run's coverage report."""

    number: int
    text: str
    # The kinds of site on this line that some case covered, and those that no case did.
    reached: list[str] = []
    missed: list[str] = []


class Mutation(Struct, frozen=True):
    """One edit that plants a fault in a Triton function."""

    module: str
    function: str
    # The range to replace, in bytes of the function's source from its `def`.
    start: int
    end: int
    # The replacement.
    text: str
    file: str
    line: int
    # The first line of the statement that is edited.
    statement: int
    # The edit in words, as reports show it.
    change: str

    @property
    def label(self) -> str:
        """Return "function: edit", which names this planted fault in reports and in equivalent-mutants.toml."""
        return f"{self.function}: {self.change}"


class CompiledCode(Struct, frozen=True):
    """What identifies the compiled code of one call's launches."""

    # On a GPU: the hashes of the compiled kernels.
    hashes: list[str]
    # Under the interpreter: the recorded launches, for a `Compile` request.
    records: list[bytes]


class Mutant(Struct, frozen=True, omit_defaults=True):
    """A mutation and its outcome, as mutants.json holds it."""

    op: str
    file: str
    line: int
    # The edit in words.
    change: str
    outcome: Outcome
    function: str
    # The id of a case that kills the mutant.
    case: str = ""
    # Whether no case runs the mutated code.
    is_unreached: bool = False
    # The project's reason for declaring the mutant equivalent.
    excuse: str = ""

    @property
    def label(self) -> str:
        """Return "function: edit", which names this planted fault in reports and in equivalent-mutants.toml."""
        return f"{self.function}: {self.change}"


class Mutants(Struct, frozen=True):
    """The contents of mutants.json."""

    format: int
    mutants: list[Mutant]
    # By operator, the ids of cases that together kill every mutant that the whole suite kills. None can be spared.
    enough_cases: dict[str, list[str]]
