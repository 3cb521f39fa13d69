"""A row for each operator: what was judged of it, by what, and what was not."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..records.case import OWN_TESTS
from ..records.metrics import metric
from ..records.result import Reason, Result, Verdict
from ..records.run import Run, Scope
from . import overview
from .wording import counted

_MOST_SKIP_REASONS = 3


@dataclass(frozen=True)
class Row:
    op: str
    verdict: Verdict
    tally: str
    checks: list[str]
    thresholds: list[str]
    # What was left out, skipped, waived or loosened.
    gaps: list[str]


def rows(run: Run) -> list[Row]:
    """Give a row for each operator that ran, the worst first."""
    scope, found = run.scope or Scope(), []
    for op, results in overview.by_operator(overview.ranked(it for it in run.results if not it.not_affected)).items():
        gaps = [*_left_out(scope.left_out.get(op, {})), *_skipped(results), *scope.allowances.get(op, [])]
        checks = dict.fromkeys(it.check for result in results for it in result.findings if it.verdict != "skipped")
        tally = overview.tally(results)
        if op == OWN_TESTS:  # each of its results is a file, and each finding a test
            tally, checks = f"{tally}, with {counted(len(checks), 'test')} run", {}
        found.append(Row(op, results[0].verdict, tally, list(checks), _thresholds(results), gaps))
    return found


def absent(run: Run) -> list[str]:
    """Name the operators that did not run at all, in a line for each reason."""
    ran = {it.op for it in run.results if not it.not_affected}
    by_reason: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for result in (it for it in run.results if it.op not in ran):
        by_reason[result.message.capitalize()][result.op] = None
    listed = {it.op for it in run.results}
    for op, counts in (run.scope or Scope()).left_out.items():
        if op not in listed:
            by_reason[f"Left out {min(counts, key=_is_for_another_device)}"][op] = None
    return [f"{why}: {', '.join(ops)}" for why, ops in by_reason.items()]


def _is_for_another_device(why: str) -> bool:
    return "device" in why


def _left_out(counts: dict[str, int]) -> list[str]:
    return [f"{counted(count, 'case')} left out {why}" for why, count in counts.items()]


def _skipped(results: Sequence[Result]) -> Iterator[str]:
    whys = Counter(it.message.partition("\n")[0] for it in results if it.verdict == "skipped")
    yield from (f"{counted(n, 'case')} skipped: {why}" for why, n in whys.most_common(_MOST_SKIP_REASONS))
    if others := sum(n for _, n in whys.most_common()[_MOST_SKIP_REASONS:]):
        yield f"{counted(others, 'case')} skipped for other reasons"
    if identical := sum(it.reason == Reason.IDENTICAL for it in results):
        yield f"{counted(identical, 'case')} identical on the device, so only the host was compared"
    if uncompared := sum(bool(it.measurement and not it.comparisons) for it in results):
        yield f"{counted(uncompared, 'case')} measured, with nothing to compare with"


def _thresholds(results: Sequence[Result]) -> list[str]:
    """Word the threshold of each measured metric that was compared. Counts have fixed ones, and are only named."""
    limits: defaultdict[str, set[float]] = defaultdict(set)
    for comparison in (it for result in results for it in result.comparisons):
        limits[comparison.metric].add(comparison.threshold)
    words = [
        f"{metric(name).label} {' or '.join(f'+{100 * it:g}%' for it in sorted(own))}"
        for name, own in limits.items()
        if metric(name).source == "measured"
    ]
    sources = {metric(name).source for name in limits}
    return words + ["counted work"] * ("work" in sources) + ["compiled costs"] * ("compiled" in sources)
