"""Select, sort and sum up a run's results, in the same way for every report."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from ..records.metrics import MetricName
from ..records.result import BLOCKING, INCONCLUSIVE, Comparison, Gap, Reason, Result, Verdict
from ..records.run import Run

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


def problem_results(run: Run) -> list[Result]:
    """Return the results that regressed, failed, had an error, or are undecided or missing, most urgent first."""
    return sort_by_urgency(result for result in run.results if result.verdict in {*BLOCKING, *INCONCLUSIVE, "missing"})


def failures_shared_with_base(run: Run) -> list[Result]:
    """Return the failures that a gate let pass because the base has them too."""
    return [
        result
        for result in run.results
        if result.reason == Reason.FAILS_AT_BASE and result.verdict not in BLOCKING | INCONCLUSIVE
    ]


def gaps_with_details(run: Run) -> list[Gap]:
    """Return those of a run's gaps (things it did not judge) that have details beyond their clause in the headline."""
    return [gap for gap in run.gaps if gap.detail]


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


def deciding_comparison(result: Result) -> Comparison | None:
    """Return the comparison that gave a result its verdict, or else its first one (the main time), or else None."""
    for comparison in result.comparisons:
        if comparison.verdict == result.verdict:
            return comparison
    return result.comparisons[0] if result.comparisons else None


def tally_verdicts(results: Iterable[Result]) -> str:
    """Count results by verdict, as text such as "1 failed, 20 passed"."""
    counts = Counter(result.verdict for result in results)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in _VERDICTS_BY_URGENCY if counts[verdict])


def group_by_operator(results: Iterable[Result]) -> dict[str, list[Result]]:
    """Group results by their operator's name, keeping their order."""
    groups = defaultdict(list)
    for result in results:
        groups[result.op].append(result)
    return dict(groups)


def collect_remarks(run: Run) -> list[str]:
    """Return a report's closing remarks: the run's notes, and messages of passed cases, new cases and skipped peers.

    A remark that several cases share is given once, with their number.
    """
    case_counts: Counter[str] = Counter()
    accepted = []
    for result in run.results:
        if result.verdict == "skipped" or result.reason == Reason.FAILS_AT_BASE:
            continue  # the operators' summaries and `failures_shared_with_base` have them
        if result.verdict == "passed":
            case_counts.update(f"{result.op}: {line}" for line in result.message.splitlines())
        elif result.verdict == "new" and result.comparisons:
            accepted.append(f"{result.id}: {result.message}")
        elif result.verdict == "new" and result.message:
            case_counts[f"{result.op} is new: {result.message.splitlines()[0]}"] += 1
        for name, peer in result.peers.items():
            if peer.skipped:
                # Later sentences differ from case to case, such as in how much memory was asked for.
                first_sentence = peer.skipped.partition(". ")[0]
                case_counts[f"{result.op}: the peer {name} was skipped: {first_sentence}"] += 1

    remarks = run.notes + accepted
    if not run.environment.has_device_time and measured_results(run):
        remarks.append(_INTERPRETER_CAVEAT)
    for text, count in case_counts.items():
        remarks.append(f"{text} ({count} {'case' if count == 1 else 'cases'})")
    return remarks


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
