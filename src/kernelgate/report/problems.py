"""Gathers a run's problems, so that one cause is one entry."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..records.result import Result, Verdict
from ..records.run import Run
from . import grid_map, overview
from .causes import gist
from .wording import counted, label

_LONGEST_KIND = 100
_SOUND: tuple[Verdict, ...] = ("passed", "unchanged", "improved", "new")


@dataclass(frozen=True)
class Entry:
    op: str
    kind: str
    # The worst first.
    results: list[Result]
    # What sets these cases apart from the operator's sound ones, if anything does.
    where: str

    @property
    def first(self) -> Result:
        return self.results[0]

    @property
    def title(self) -> str:
        if len(self.results) == 1:
            return self.first.id
        return f"{self.op}: {self.kind}, in {counted(len(self.results), 'case')}{self.where}"


def entries(run: Run, results: Sequence[Result]) -> list[Entry]:
    """Group some of a run's results by operator, verdict and kind of fault, in the order of each group's first."""
    groups: defaultdict[tuple[str, str, str, str], list[Result]] = defaultdict(list)
    for result in results:
        groups[result.op, result.kind, result.verdict, _kind_of(result)].append(result)
    by_operator = overview.by_operator(run.results)
    return [Entry(op, kind, own, _where(own, by_operator[op])) for (op, _, _, kind), own in groups.items()]


def _kind_of(result: Result) -> str:
    shifted = [it.metric for it in result.comparisons if it.verdict == result.verdict]
    if shifted:
        return (result.verdict == "regressed" and gist(result.causes)) or label(shifted[0])
    # Another check's finding is the cause of a wrong answer.
    faults = sorted(
        (it for it in result.findings if it.verdict == result.verdict), key=lambda it: it.check == "accuracy"
    )
    if faults and faults[0].kind not in ("", "exception", "crash or hang"):
        return faults[0].kind.partition(" (")[0]
    return re.sub(r"\b\d[\d,.]*", "N", result.message.partition("\n")[0])[:_LONGEST_KIND]


def _where(own: Sequence[Result], operators: Sequence[Result]) -> str:
    ids, alike = {it.id for it in own}, [it for it in operators if it.kind == own[0].kind and it.verdict != "skipped"]
    if len(alike) == len(own):
        return ", which is all that ran"
    sound = [it for it in alike if it.verdict in _SOUND and it.id not in ids]
    return "".join(f", exactly where {it}" for it in grid_map.culprits(own, sound)[:1])
