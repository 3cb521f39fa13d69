"""Whether a node can run cases, and whether nodes agree enough to share a baseline."""

from collections import defaultdict
from collections.abc import Mapping

from packaging.version import Version

from ...records.node import Checkup, Facts, Node

_OLDEST = {"torch": "2.7", "triton": "3.3", "numpy": "1.26", "msgspec": "0.19", "pytest": "8.4", "packaging": "23"}
_LEAST_FREE_BYTES = 2 << 30


def examine(answers: Mapping[Node, Facts | str]) -> Checkup:
    """Judge a whole cluster, for `doctor`. A text in place of a node's facts says why there are none."""
    has_gpus = any(node.gpus for node in answers)
    known = {node: facts for node, facts in answers.items() if isinstance(facts, Facts)}
    serving = {node: facts for node, facts in known.items() if (node.gpus if has_gpus else node.cpus)}
    found = {node: [why] for node, why in answers.items() if isinstance(why, str)}
    found |= {node: problems(facts, bool(node.gpus)) for node, facts in serving.items()}
    differences = [
        f"the {model + ' ' if model else ''}nodes differ: {mismatch}"
        for model in sorted({node.model for node in serving})
        for mismatch in mismatches({node.name: facts for node, facts in serving.items() if node.model == model})
    ]
    return Checkup(list(answers), known, {node: cautions(facts) for node, facts in serving.items()}, found, differences)


def problems(facts: Facts, needs_gpu: bool) -> list[str]:
    found = [f"{name} is not installed" for name in _OLDEST if name not in facts.versions]
    found += [
        f"{name} {facts.versions[name]} is older than {oldest}"
        for name, oldest in _OLDEST.items()
        if name in facts.versions and Version(facts.versions[name]).release < Version(oldest).release
    ]
    if needs_gpu and not facts.cards:
        found.append("Ray lists GPUs on it, but their driver finds none")
    return found


def cautions(facts: Facts) -> list[str]:
    found = []
    if facts.niceness > 0:
        found.append("its workers have a low priority and stall on busy cores; start Ray with RAY_worker_niceness=0")
    if facts.cards and not facts.has_compiler:
        found.append("it has no C compiler, which Triton needs")
    if facts.free_bytes < _LEAST_FREE_BYTES:
        found.append(f"its temporary folder has only {facts.free_bytes >> 20} MiB free")
    return found


def mismatches(facts_by_node: Mapping[str, Facts]) -> list[str]:
    """Say how nodes that would serve one run differ. Drivers may, as they do during any rolling upgrade."""
    found = []
    for subject in ("torch", "triton", "GPU"):
        nodes = defaultdict(list)
        for node, facts in facts_by_node.items():
            for value in set(facts.cards) if subject == "GPU" else {facts.versions.get(subject)} - {None}:
                nodes[value].append(node)
        if len(nodes) > 1:
            found.append("; ".join(f"{subject} {value} on {', '.join(names[:3])}" for value, names in nodes.items()))
    return found
