"""Print the output of `kernelgate doctor`."""

from collections import Counter

from ..records.node import ClusterDiagnosis
from .terminal import open_console, print_unwrapped


def print_checkup(checkup: ClusterDiagnosis) -> None:
    """Print each node's hardware, software versions, cautions and problems, and then the number of problems."""
    console = open_console()
    for node in checkup.nodes:
        gpus = f"{node.gpus} × {node.model or 'GPU'}" if node.gpus else "no GPU"
        print_unwrapped(console, f"{node.name}: {gpus}, {node.cpus:g} cores", "bold")
        if facts := checkup.facts.get(node):
            cards = [f"{count} × {name}" for name, count in Counter(facts.cards).items()]
            versions = [f"{name} {version}" for name, version in facts.versions.items()]
            print_unwrapped(console, "  " + ", ".join(cards + versions))
        for caution in checkup.cautions.get(node, []):
            print_unwrapped(console, f"  caution: {caution}", "yellow")
        for problem in checkup.problems.get(node, []):
            print_unwrapped(console, f"  problem: {problem}", "bold red")
    for difference in checkup.differences:
        print_unwrapped(console, f"problem: {difference}", "bold red")
    noun = "problem" if checkup.problem_count == 1 else "problems"
    print_unwrapped(console, f"kernelgate doctor: {checkup.problem_count or 'no'} {noun}")
