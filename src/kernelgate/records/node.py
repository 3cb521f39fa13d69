"""Defines what is known of a cluster's nodes: what Ray lists, and what each node reports."""

from msgspec import Struct


class Node(Struct, frozen=True):
    """A node of a cluster, as Ray lists it."""

    id: str
    name: str
    cpus: float
    gpus: int
    # Ray's name for the node's GPUs, such as H100.
    model: str


class NodeFacts(Struct, frozen=True):
    """What a node reports about its own software and hardware."""

    versions: dict[str, str]
    # The names of the node's GPUs, as NVIDIA's driver gives them.
    cards: list[str]
    # The free space in the temporary folder.
    free_bytes: int
    # The scheduling priority that processes have there, as `nice` gives it.
    niceness: int
    # Whether there is a C compiler, which Triton needs.
    has_compiler: bool


class ClusterDiagnosis(Struct, frozen=True):
    """What the `doctor` command found out about a cluster."""

    nodes: list[Node]
    facts: dict[Node, NodeFacts]
    # Warnings, which do not keep a node from serving a run, and problems, which do.
    cautions: dict[Node, list[str]]
    problems: dict[Node, list[str]]
    # The mismatches between nodes that would serve one run.
    differences: list[str]

    @property
    def problem_count(self) -> int:
        """Return the number of problems on all nodes, plus the number of mismatches between nodes."""
        return sum(map(len, self.problems.values())) + len(self.differences)
