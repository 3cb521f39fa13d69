"""What `doctor` prints."""

from collections import Counter

from ..records.node import Checkup
from .terminal import open_console, plain


def print_checkup(checkup: Checkup) -> None:
    console, count = open_console(), checkup.problem_count

    def say(text: str, style: str = "") -> None:
        console.print(plain(text, style), soft_wrap=True)

    for node in checkup.nodes:
        gpus = f"{node.gpus} × {node.model or 'GPU'}" if node.gpus else "no GPU"
        say(f"{node.name}: {gpus}, {node.cpus:g} cores", "bold")
        if facts := checkup.facts.get(node):
            cards = [f"{n} × {name}" for name, n in Counter(facts.cards).items()]
            say("  " + ", ".join(cards + [f"{name} {version}" for name, version in facts.versions.items()]))
        for caution in checkup.cautions.get(node, []):
            say(f"  caution: {caution}", "yellow")
        for problem in checkup.problems.get(node, []):
            say(f"  problem: {problem}", "bold red")
    for difference in checkup.differences:
        say(f"problem: {difference}", "bold red")
    say(f"kernelgate doctor: {count or 'no'} {'problem' if count == 1 else 'problems'}")
