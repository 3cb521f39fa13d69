"""What calls reached of their kernels and wrappers, and the faults that can be planted there."""

from typing import Any, Literal

from msgspec import Struct

# What there is to reach on a line, and what to say where no case does.
GAPS = {
    "line": "never ran",
    "true": "the condition was never true",
    "false": "the condition was never false",
    "where true": "`where` never took its first value",
    "where false": "`where` never took its second value",
    "mask false": "the mask was never false",
    "second turn": "the loop never turned twice",
    "launch": "the kernel never ran",
}
# A file, a statement's first line, and a key of GAPS.
Site = tuple[str, int, str]
Outcome = Literal["killed", "survived", "equivalent", "invalid"]
MUTANTS_FORMAT = 1


class Reach(Struct, frozen=True):
    """What one call reached."""

    sites: set[Site]
    reached: set[Site]
    # The text of the functions that have sites, by file and line.
    sources: dict[str, dict[int, str]]
    # The input maker's defaults, where a manifest could give them.
    defaults: dict[str, Any]
    # The tile sizes of the launches, and the other whole numbers in the code.
    tiles: set[int]
    numbers: set[int]
    # The values that the code tests for, by the name that it compares with them.
    tested: dict[str, list[int | float | str]]


class Line(Struct, frozen=True, omit_defaults=True):
    number: int
    text: str
    reached: list[str] = []
    missed: list[str] = []


class Mutation(Struct, frozen=True):
    """One edit of a Triton function. `start` and `end` count bytes of its source, from its `def`."""

    module: str
    function: str
    start: int
    end: int
    text: str
    file: str
    line: int
    # The first line of its statement.
    statement: int
    change: str

    @property
    def label(self) -> str:
        return f"{self.function}: {self.change}"


class Launched(Struct, frozen=True):
    """One call's launches: their code's hashes on a GPU, and under the interpreter, their records for `Compile`."""

    hashes: list[str]
    records: list[bytes]


class Mutant(Struct, frozen=True, omit_defaults=True):
    op: str
    file: str
    line: int
    change: str
    outcome: Outcome
    function: str
    # A case that kills it.
    case: str = ""
    # No case reaches its code.
    is_unreached: bool = False
    # The project's reason for taking it to be equivalent.
    excuse: str = ""

    @property
    def label(self) -> str:
        return f"{self.function}: {self.change}"


class Mutants(Struct, frozen=True):
    format: int
    mutants: list[Mutant]
    # By operator, cases that together kill all that the whole suite does, and of which none can be spared.
    enough_cases: dict[str, list[str]]
