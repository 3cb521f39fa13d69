"""Group a run's problems, so that a report shows the cases that share one cause together."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..records.result import Result, Verdict
from ..records.run import Run
from . import overview
from .causes import summarise_causes
from .formatting import format_count, metric_label
from .parameters import find_failure_conditions

_MAX_FAULT_LENGTH = 100
_GOOD_VERDICTS: tuple[Verdict, ...] = ("passed", "unchanged", "improved", "new")


@dataclass(frozen=True)
class ProblemGroup:
    """The cases of one operator that have the same verdict and the same kind of fault."""

    op: str
    # Such as "wrong values".
    fault: str
    # The worst first.
    results: list[Result]
    # What sets these cases apart from the operator's good ones, such as "exactly where n ≥ 5". It may be empty.
    extent: str

    @property
    def worst(self) -> Result:
        """Return the group's most urgent result, which reports show as its example."""
        return self.results[0]

    @property
    def title(self) -> str:
        """Return the group's heading: a lone case's id, or else the operator, the fault and the cases it affects."""
        if len(self.results) == 1:
            return self.worst.id
        title = f"{self.op}: {self.fault}, in {format_count(len(self.results), 'case')}"
        return f"{title}, {self.extent}" if self.extent else title


def group_problems(run: Run, results: Sequence[Result]) -> list[ProblemGroup]:
    """Group some of a run's results by operator, verdict and kind of fault, keeping their order."""
    members_by_key: defaultdict[tuple[str, str, str, str], list[Result]] = defaultdict(list)
    for result in results:
        members_by_key[result.op, result.kind, result.verdict, _name_fault(result)].append(result)
    by_operator = overview.group_by_operator(run.results)
    return [
        ProblemGroup(op, fault, members, _describe_extent(members, by_operator[op]))
        for (op, _, _, fault), members in members_by_key.items()
    ]


def _name_fault(result: Result) -> str:
    """Return a short phrase for what is wrong with a case, without figures, so that like faults get the same phrase."""
    deciding_metrics = [comparison.metric for comparison in result.comparisons if comparison.verdict == result.verdict]
    if deciding_metrics:
        cause = summarise_causes(result.causes) if result.verdict == "regressed" else ""
        return cause or metric_label(deciding_metrics[0])

    findings = [finding for finding in result.findings if finding.verdict == result.verdict]
    # Accuracy goes last, since another check's finding is the cause of a wrong answer.
    findings.sort(key=lambda finding: finding.check == "accuracy")
    if findings and findings[0].kind and not findings[0].kind.is_abrupt:
        return findings[0].kind

    first_line = result.message.partition("\n")[0]
    return re.sub(r"\b\d[\d,.]*", "N", first_line)[:_MAX_FAULT_LENGTH]


def _describe_extent(members: Sequence[Result], operator_results: Sequence[Result]) -> str:
    """Say which of an operator's cases a group holds: all that ran, or those with certain parameters, or else ""."""
    ran = [result for result in operator_results if result.kind == members[0].kind and result.verdict != "skipped"]
    if len(ran) == len(members):
        return "which is all that ran"
    member_ids = {result.id for result in members}
    good = [result for result in ran if result.verdict in _GOOD_VERDICTS and result.id not in member_ids]
    conditions = find_failure_conditions(members, good)
    return f"exactly where {conditions[0]}" if conditions else ""
