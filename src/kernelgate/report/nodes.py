"""What `doctor` prints."""

from collections import Counter
from collections.abc import Mapping

from ..compare.nodes import cautions, mismatches, problems
from ..records.node import Facts, Node
from .terminal import open_console, plain


def print_nodes(answers: Mapping[Node, Facts | str]) -> int:
    """Returns how many problems it printed. A text in place of a node's facts says why there are none."""
    console, count = open_console(), 0
    has_gpus = any(node.gpus for node in answers)
    serving = {node for node in answers if (node.gpus if has_gpus else node.cpus)}

    def say(text: str, style: str = "") -> None:
        console.print(plain(text, style), soft_wrap=True)

    for node, facts in answers.items():
        gpus = f"{node.gpus} × {node.model or 'GPU'}" if node.gpus else "no GPU"
        say(f"{node.name}: {gpus}, {node.cpus:g} cores", "bold")
        found = [facts] if isinstance(facts, str) else problems(facts, bool(node.gpus)) if node in serving else []
        if isinstance(facts, Facts):
            cards = [f"{n} × {name}" for name, n in Counter(facts.cards).items()]
            say("  " + ", ".join(cards + [f"{name} {version}" for name, version in facts.versions.items()]))
            for caution in cautions(facts) if node in serving else []:
                say(f"  caution: {caution}", "yellow")
        for problem in found:
            say(f"  problem: {problem}", "bold red")
        count += len(found)
    for model in sorted({node.model for node in serving}):
        alike = {n.name: it for n, it in answers.items() if n in serving and n.model == model and isinstance(it, Facts)}
        for mismatch in mismatches(alike):
            say(f"problem: the {model + ' ' if model else ''}nodes differ: {mismatch}", "bold red")
            count += 1
    say(f"kernelgate doctor: {count or 'no'} {'problem' if count == 1 else 'problems'}")
    return count
