"""Summarise a run by operator: what was judged, by which checks and thresholds, and what each operator lacks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..records.case import OWN_TESTS
from ..records.metrics import metric
from ..records.notes import Topic
from ..records.result import Reason, Result, Verdict
from ..records.run import LeftOut, Run, Scope
from . import overview
from .formatting import format_count
from .lacks import Lack
from .safe_sizes import describe_safe_size


@dataclass(frozen=True)
class OperatorSummary:
    """One operator's row in a report."""

    op: str
    # The most urgent of its cases' verdicts.
    verdict: Verdict
    # Such as "1 failed, 20 passed".
    tally: str
    # Whether some of its cases were judged, none has a problem, old or new, and none is still without a result.
    has_passed: bool
    checks: list[str]
    # The checks that ran on none of its cases, each with why the first case skipped it.
    missing_checks: dict[str, str]
    thresholds: list[str]
    # Up to which size its offsets and grids are safe. Empty if that is not known.
    safe_size: str
    lacks: list[str]
    # What `adopt` says that it guards of the operator. Empty in other commands.
    guarded: str
    # The tests and scripts that make its calls.
    found_in: list[str]


def summarise_operators(run: Run, lacks: Sequence[Lack]) -> list[OperatorSummary]:
    """Return a report row for each operator that ran, with its verdict, checks and thresholds, the most urgent first.

    `lacks` lists the things that the run left unchecked. Each row gets those of its operator.
    """
    results = overview.sort_by_urgency(result for result in run.results if not result.not_affected)
    lacks_by_op = defaultdict(list)
    for lack in lacks:
        lacks_by_op[lack.op].append(lack.text)
    guarded = {note.op: note.text for note in run.notes_by_topic if note.topic is Topic.GUARDED}
    return [
        _summarise_operator(op, own, lacks_by_op[op], guarded.get(op, ""))
        for op, own in overview.group_by_operator(results).items()
    ]


def _summarise_operator(op: str, results: Sequence[Result], lacks: list[str], guarded: str) -> OperatorSummary:
    """Return one operator's row in a report: its worst verdict, counts by outcome, checks and thresholds.

    `results` must come most urgent first. `lacks` are sentences on what went unchecked, and `guarded` is the `adopt`
    command's sentence on what is now checked. Both are copied into the row.
    """
    tally = overview.tally_verdicts(results)
    findings = [finding for result in results for finding in result.findings]
    checks = dict.fromkeys(finding.check for finding in findings if finding.verdict != "skipped")
    missing_checks: dict[str, str] = {}
    if op == OWN_TESTS:  # each of its results is a file, and each finding a test
        tally += f", with {format_count(len(checks), 'test')} run"
        checks = {}
    else:
        for finding in findings:
            if finding.check not in checks:
                missing_checks.setdefault(finding.check, finding.message)
    has_failure = any(overview.is_problem(result) or overview.is_old_failure(result) for result in results)
    is_unfinished = any(result.reason == Reason.NO_RESULT for result in results)
    return OperatorSummary(
        op=op,
        verdict=results[0].verdict,
        tally=tally,
        has_passed=not has_failure and not is_unfinished and any(map(overview.has_run, results)),
        checks=list(checks),
        missing_checks=missing_checks,
        thresholds=_describe_thresholds(results),
        safe_size=describe_safe_size(results),
        lacks=lacks,
        guarded=guarded,
        found_in=list(dict.fromkeys(result.found_in for result in results if result.found_in)),
    )


def list_operators_not_run(run: Run) -> dict[str, list[str]]:
    """Return the names of the operators that did not run at all, by the reason, such as "not affected"."""
    ran = {result.op for result in run.results if not result.not_affected}
    with_results = dict.fromkeys(result.op for result in run.results)
    ops_by_reason = defaultdict(list)
    for op in with_results:
        if op not in ran:
            ops_by_reason["not affected"].append(op)
    for op, counts_by_reason in (run.scope or Scope()).left_out.items():
        if op not in with_results:
            # Any other reason says more than that some of its cases are for another device.
            reason = min(counts_by_reason, key=lambda reason: reason == LeftOut.FOR_ANOTHER_DEVICE)
            ops_by_reason[f"left out {reason}"].append(op)
    return dict(ops_by_reason)


def _describe_thresholds(results: Sequence[Result]) -> list[str]:
    """Describe the regression threshold of each metric that was compared, such as "device time +3%".

    Counted work and compiled costs have fixed thresholds, and are only named.
    """
    thresholds_by_metric: defaultdict[str, set[float]] = defaultdict(set)
    for result in results:
        for comparison in result.comparisons:
            thresholds_by_metric[comparison.metric].add(comparison.threshold)

    descriptions = []
    for name, thresholds in thresholds_by_metric.items():
        if metric(name).source == "measured":
            percentages = " or ".join(f"+{100 * threshold:g}%" for threshold in sorted(thresholds))
            descriptions.append(f"{metric(name).label} {percentages}")
    sources = {metric(name).source for name in thresholds_by_metric}
    if "work" in sources:
        descriptions.append("counted work")
    if "compiled" in sources:
        descriptions.append("compiled costs")
    return descriptions
