"""Summarise a run by operator: what was judged, by which checks and thresholds, and what was not."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..records.case import OWN_TESTS
from ..records.metrics import metric
from ..records.result import Reason, Result, Verdict
from ..records.run import Run, Scope
from . import overview
from .formatting import format_count

_MAX_SKIP_REASONS = 3


@dataclass(frozen=True)
class OperatorSummary:
    """One operator's row in a report."""

    op: str
    # The most urgent of its cases' verdicts.
    verdict: Verdict
    # Such as "1 failed, 20 passed".
    tally: str
    checks: list[str]
    thresholds: list[str]
    # What was left out, skipped, waived or loosened.
    gaps: list[str]


def summarise_operators(run: Run) -> list[OperatorSummary]:
    """Return a summary of each operator that ran, with the most urgent verdict first."""
    results = overview.sort_by_urgency(result for result in run.results if not result.not_affected)
    scope = run.scope or Scope()
    return [_summarise_operator(op, own, scope) for op, own in overview.group_by_operator(results).items()]


def _summarise_operator(op: str, results: Sequence[Result], scope: Scope) -> OperatorSummary:
    """Summarise one operator's results, which come most urgent first, and what the run left out of its cases."""
    tally = overview.tally_verdicts(results)
    checks = _names_of_checks_run(results)
    if op == OWN_TESTS:  # each of its results is a file, and each finding a test
        tally += f", with {format_count(len(checks), 'test')} run"
        checks = []
    gaps = [f"{format_count(count, 'case')} left out {reason}" for reason, count in scope.left_out.get(op, {}).items()]
    gaps += _describe_unjudged_cases(results)
    gaps += scope.allowances.get(op, [])
    return OperatorSummary(op, results[0].verdict, tally, checks, _describe_thresholds(results), gaps)


def describe_operators_not_run(run: Run) -> list[str]:
    """Return a line for each reason why operators did not run at all, with the names of those operators."""
    ran = {result.op for result in run.results if not result.not_affected}
    ops_by_reason: defaultdict[str, list[str]] = defaultdict(list)
    for result in run.results:
        if result.op not in ran:
            ops_by_reason[result.message.capitalize()].append(result.op)

    with_results = {result.op for result in run.results}
    for op, counts_by_reason in (run.scope or Scope()).left_out.items():
        if op not in with_results:
            # Any other reason says more than that some of its cases are for another device.
            reason = min(counts_by_reason, key=_is_for_another_device)
            ops_by_reason[f"Left out {reason}"].append(op)
    return [f"{reason}: {', '.join(dict.fromkeys(ops))}" for reason, ops in ops_by_reason.items()]


def _is_for_another_device(reason: str) -> bool:
    """Return whether a reason in `Scope.left_out` says that the cases are meant for another device."""
    return "device" in reason


def _names_of_checks_run(results: Sequence[Result]) -> list[str]:
    """Return the name of each check that ran on any of these cases, once. A skipped check did not run."""
    names = []
    for result in results:
        names += [finding.check for finding in result.findings if finding.verdict != "skipped"]
    return list(dict.fromkeys(names))


def _describe_unjudged_cases(results: Sequence[Result]) -> Iterator[str]:
    """Yield lines that count the cases that were skipped, compared only on the host, or not compared at all."""
    skip_reasons = Counter(result.message.partition("\n")[0] for result in results if result.verdict == "skipped")
    commonest_first = skip_reasons.most_common()
    for reason, count in commonest_first[:_MAX_SKIP_REASONS]:
        yield f"{format_count(count, 'case')} skipped: {reason}"
    if others := sum(count for _, count in commonest_first[_MAX_SKIP_REASONS:]):
        yield f"{format_count(others, 'case')} skipped for other reasons"
    if identical := sum(result.reason == Reason.IDENTICAL for result in results):
        yield f"{format_count(identical, 'case')} identical on the device, so only the host was compared"
    if uncompared := sum(bool(result.measurement and not result.comparisons) for result in results):
        yield f"{format_count(uncompared, 'case')} measured, with nothing to compare with"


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
