"""Select, sort and sum up a run's results, in the same way for every report."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator

from msgspec.structs import replace

from ..records.measurement import Summary
from ..records.metrics import MetricName
from ..records.notes import Topic
from ..records.result import BLOCKING, INCONCLUSIVE, Comparison, Reason, Result, Verdict
from ..records.run import Run
from ..shortening import first_line
from .formatting import format_count

TIME_AND_MEMORY_METRICS: tuple[MetricName, ...] = ("device_us", "wall_us", "host_us", "peak_bytes")

_VERDICTS_BY_URGENCY: tuple[Verdict, ...] = (
    "regressed",
    "failed",
    "error",
    "undecided",
    "missing",
    "improved",
    "new",
    "unchanged",
    "passed",
    "skipped",
)
_OUTCOMES_BY_URGENCY = (
    *_VERDICTS_BY_URGENCY[:2],
    "worse failure",
    "old failure",
    *_VERDICTS_BY_URGENCY[2:],
    "not timed",
    "not affected",
)
_INTERPRETER_CAVEAT = (
    "Without a GPU, times leave out Triton's interpreter: they show the wrapper, not the kernel. "
    "Work and compiled cost are counts, not times."
)


def distinguish_results_by_hardware(run: Run) -> Run:
    """Return the run with the GPU model added to each result's id and parameters, if it ran on several models."""
    if not run.other_environments:
        return run
    return replace(run, results=[add_hardware_to_result(result) for result in run.results])


def add_hardware_to_result(result: Result) -> Result:
    """Return a copy of a result whose id and parameters include the hardware that it ran on."""
    return replace(result, id=f"{result.id} on {result.hardware}", params=result.params | {"hardware": result.hardware})


def sort_by_urgency(results: Iterable[Result]) -> list[Result]:
    """Sort results by verdict, from regressions to skips, and then by the size of the change. Ties keep their order."""

    def sort_key(result: Result) -> tuple[int, float]:
        """Return the rank of the result's verdict, and the negated size of its change."""
        comparison = deciding_comparison(result)
        size = abs(comparison.ratio - 1) if comparison and comparison.verdict != "unchanged" else 0
        return _VERDICTS_BY_URGENCY.index(result.verdict), -size

    return sorted(results, key=sort_key)


def is_problem(result: Result) -> bool:
    """Return whether a case regressed, failed, had an error, or is undecided or missing."""
    return result.verdict in BLOCKING or result.verdict in INCONCLUSIVE or result.verdict == "missing"


def is_old_failure(result: Result) -> bool:
    """Return whether a gate let a failure pass because the base has it too."""
    return result.reason == Reason.FAILS_AT_BASE and not is_problem(result)


def has_run(result: Result) -> bool:
    """Return whether a case was run. A failure that is let pass was, although its verdict is "skipped"."""
    return result.verdict != "skipped" or result.reason in (Reason.FAILS_AT_BASE, Reason.KNOWN_FAILURE)


def measured_results(run: Run) -> list[Result]:
    """Return the results that have a measurement, most urgent first."""
    return sort_by_urgency(result for result in run.results if result.measurement)


def metrics_to_show(run: Run) -> list[MetricName]:
    """Return the time and memory metrics that any case of the run has, or wall time if there are none.

    Cases differ: one that is identical on the device has only host time.
    """
    present: set[MetricName] = set()
    for result in run.results:
        if result.measurement:
            present.update(result.measurement.metrics)
    return [name for name in TIME_AND_MEMORY_METRICS if name in present] or ["wall_us"]


def get_judged_summary(result: Result, name: MetricName) -> Summary | None:
    """Return the typical value and percentiles of the metric `name` to show for a result, or None if it has none.

    They are those that the verdict rests on, or else those that were measured. The two differ where host time was
    scaled by the CPU's speed, or where several repeats of the timing were combined.
    """
    for comparison in result.comparisons:
        if comparison.metric == name:
            return comparison.after
    return result.measurement.metrics.get(name) if result.measurement else None


def deciding_comparison(result: Result) -> Comparison | None:
    """Return the comparison that gave a result its verdict, or else its first one (the main time), or else None."""
    for comparison in result.comparisons:
        if comparison.verdict == result.verdict:
            return comparison
    return result.comparisons[0] if result.comparisons else None


def describe_outcome(result: Result) -> str:
    """Return a result's verdict as reports word it, which tells old and worse failures and unaffected cases apart."""
    if result.not_affected:
        return "not affected"
    if result.reason == Reason.OPERATOR_FAILED:
        return "not timed"
    if result.reason == Reason.FAILS_AT_BASE and result.verdict in ("failed", "skipped"):
        return "old failure"
    if result.reason == Reason.WORSE_THAN_BASE and result.verdict == "failed":
        return "worse failure"
    return result.verdict


def tally_verdicts(results: Iterable[Result], is_gate: bool = False) -> str:
    """Count results by outcome, as text such as "1 failed, 2 old failures, 20 passed".

    In a gate, the failures that are neither old nor worse are called new.
    """
    counts = Counter(map(describe_outcome, results))
    parts = []
    for outcome in _OUTCOMES_BY_URGENCY:
        if not counts[outcome]:
            continue
        if outcome == "failed" and is_gate:
            parts.append(format_count(counts[outcome], "new failure"))
        elif outcome in ("worse failure", "old failure"):
            parts.append(format_count(counts[outcome], outcome))
        else:
            parts.append(f"{counts[outcome]} {outcome}")
    return ", ".join(parts)


def group_by_operator(results: Iterable[Result]) -> dict[str, list[Result]]:
    """Group results by their operator's name, keeping their order."""
    groups = defaultdict(list)
    for result in results:
        groups[result.op].append(result)
    return dict(groups)


def collect_remarks(run: Run) -> list[str]:
    """Return a report's closing remarks: the run's notes that have no other place, and the remarks on its cases.

    A remark that several cases share is given once, with their number.
    """
    placed = {note.paragraph for note in run.notes_by_topic if note.topic is not Topic.OTHER}
    remarks = [note for note in run.notes if note not in placed]
    for result in run.results:
        if result.verdict == "new" and result.comparisons:  # a regression that was accepted
            remarks.append(f"{result.id}: {result.message}")
    if not run.environment.has_device_time and measured_results(run):
        remarks.append(_INTERPRETER_CAVEAT)

    # By what the remarks are about, each case's own wording of it.
    wordings: defaultdict[Hashable, list[str]] = defaultdict(list)
    for result in run.results:
        if result.verdict != "skipped" and not is_old_failure(result):
            for about, text in _list_remarks_on_case(result):
                wordings[result.op, about].append(text)
    return remarks + [f"{texts[0]} ({format_count(len(texts), 'case')})" for texts in wordings.values()]


def _list_remarks_on_case(result: Result) -> Iterator[tuple[Hashable, str]]:
    """Yield (key, sentence) for each side note on one case's result, such as that the case is new.

    The key is equal for like notes on other cases, so that a report can merge them.
    """
    if result.verdict == "passed":
        explanations = result.explanations if result.reason == Reason.ACCEPTED else []
        for remark in (*explanations, *result.remarks):
            yield remark, f"{result.op}: {remark}"
    elif result.verdict == "new" and result.message and not result.comparisons:
        yield result.reason, f"{result.op} is new: {first_line(result.message)}"
    elif result.reason == Reason.IDENTICAL:
        yield result.reason, f"{result.op}: identical on the device, so only the host was compared"
    for name, peer in result.peers.items():
        if peer.skipped:
            yield (name, peer.reason), f"{result.op}: the peer {name} was skipped: {peer.skipped}"


def describe_environment(run: Run) -> str:
    """Return one line with a run's hardware, commit, base commit, software versions and duration."""
    hardware = ", ".join(environment.hardware for environment in (run.environment, *run.other_environments))
    commits = (run.commit or "no commit")[:10]
    if run.dirty:
        commits += " with uncommitted changes"
    if run.base:
        commits += f" against {run.base[:10]}"
    versions = ", ".join(f"{name} {version}" for name, version in run.environment.versions.items())
    return f"{hardware} · {commits} · {versions} · {run.seconds:.0f} s"
