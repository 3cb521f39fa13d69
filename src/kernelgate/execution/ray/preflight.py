"""Checks whether a node can run cases, and whether nodes agree enough to share a baseline."""

from collections import defaultdict
from collections.abc import Mapping

from packaging.version import Version

from ...records.node import ClusterDiagnosis, Node, NodeFacts
from ...shortening import join_some

_MIN_VERSIONS = {
    "torch": "2.11",
    "triton": "3.6",
    "numpy": "1.26",
    "msgspec": "0.19",
    "pytest": "8.4",
    "packaging": "23",
}
_MIN_FREE_BYTES = 2 << 30


def check_cluster(answers: Mapping[Node, NodeFacts | str]) -> ClusterDiagnosis:
    """Return the problems, warnings and differences of a cluster's nodes, for `doctor`.

    In `answers`, a text in place of a node's facts says why the node gave none.
    """
    has_gpus = any(node.gpus for node in answers)
    answered = {node: facts for node, facts in answers.items() if isinstance(facts, NodeFacts)}
    # Only the nodes that would run cases are checked.
    workers = {node: facts for node, facts in answered.items() if (node.gpus if has_gpus else node.cpus)}
    problems = {node: [why] for node, why in answers.items() if isinstance(why, str)}
    problems |= {node: find_problems(facts, bool(node.gpus)) for node, facts in workers.items()}
    warnings = {node: _find_warnings(facts) for node, facts in workers.items()}
    differences = []
    for model in sorted({node.model for node in workers}):
        facts_by_node = {node.name: facts for node, facts in workers.items() if node.model == model}
        subject = f"the {model} nodes" if model else "the nodes"
        differences += [f"{subject} differ: {mismatch}" for mismatch in find_mismatches(facts_by_node)]
    return ClusterDiagnosis(list(answers), answered, warnings, problems, differences)


def find_problems(facts: NodeFacts, needs_gpu: bool) -> list[str]:
    """Return a message for each thing that keeps a node from running cases: a missing or old package, or no GPU."""
    problems = [f"{name} is not installed" for name in _MIN_VERSIONS if name not in facts.versions]
    for name, oldest in _MIN_VERSIONS.items():
        if name in facts.versions and Version(facts.versions[name]).release < Version(oldest).release:
            problems.append(f"{name} {facts.versions[name]} is older than {oldest}")
    if needs_gpu and not facts.cards:
        problems.append("Ray lists GPUs on it, but their driver finds none")
    return problems


def find_mismatches(facts_by_node: Mapping[str, NodeFacts]) -> list[str]:
    """Return a message for each of torch's version, Triton's version and the GPU's name that differs between nodes.

    GPU drivers may differ, as they do during any rolling upgrade.
    """
    mismatches = []
    for component in ("torch", "triton", "GPU"):
        nodes_by_value = defaultdict(list)
        for node, facts in facts_by_node.items():
            if component == "GPU":
                for card in set(facts.cards):
                    nodes_by_value[card].append(node)
            elif component in facts.versions:
                nodes_by_value[facts.versions[component]].append(node)
        if len(nodes_by_value) > 1:
            parts = [f"{component} {value} on {join_some(nodes, 3)}" for value, nodes in nodes_by_value.items()]
            mismatches.append("; ".join(parts))
    return mismatches


def _find_warnings(facts: NodeFacts) -> list[str]:
    """Return a message for each thing that may hinder a node: a low priority, no C compiler, or little disk space."""
    warnings = []
    if facts.niceness > 0:
        warnings.append("its workers have a low priority and stall on busy cores; start Ray with RAY_worker_niceness=0")
    if facts.cards and not facts.has_compiler:
        warnings.append("it has no C compiler, which Triton needs")
    if facts.free_bytes < _MIN_FREE_BYTES:
        warnings.append(f"its temporary folder has only {facts.free_bytes >> 20} MiB free")
    return warnings
