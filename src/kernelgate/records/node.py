"""A cluster's node: what Ray knows of it, and what it says of itself."""

from msgspec import Struct


class Node(Struct, frozen=True):
    id: str
    name: str
    cpus: float
    gpus: int
    # Ray's name for its GPUs, such as H100.
    model: str


class Facts(Struct, frozen=True):
    versions: dict[str, str]
    # The names of its GPUs, as the driver gives them.
    cards: list[str]
    free_bytes: int
    niceness: int
    has_compiler: bool


class Checkup(Struct, frozen=True):
    """What `doctor` found."""

    nodes: list[Node]
    facts: dict[Node, Facts]
    cautions: dict[Node, list[str]]
    problems: dict[Node, list[str]]
    # Between nodes that would serve one run.
    differences: list[str]

    @property
    def problem_count(self) -> int:
        return sum(map(len, self.problems.values())) + len(self.differences)
