"""What a reader should see first, and what can be summed up."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from ..records.metrics import MetricName
from ..records.result import BLOCKING, INCONCLUSIVE, Comparison, Gap, Reason, Result, Verdict
from ..records.run import Run

_BY_URGENCY: tuple[Verdict, ...] = (
    *("regressed", "failed", "error", "undecided", "missing"),
    *("improved", "new", "unchanged", "passed", "skipped"),
)
INTERPRETER_CAVEAT = (
    "Without a GPU, times leave out Triton's interpreter: they show the wrapper, not the kernel. "
    "Work and compiled cost are counts, not times."
)


def for_display(run: Run) -> Run:
    """Make the GPU model part of each case's name and one of its axes, if the run had several."""
    return replace(run, results=[naming_its_hardware(it) for it in run.results]) if run.other_environments else run


def naming_its_hardware(result: Result) -> Result:
    return replace(result, id=f"{result.id} on {result.hardware}", params=result.params | {"hardware": result.hardware})


def ranked(results: Iterable[Result]) -> list[Result]:
    """Sort regressions first, the largest at the top. Otherwise the manifest's order is kept."""

    def urgency(result: Result) -> tuple[int, float]:
        comparison = headline(result)
        size = abs(comparison.ratio - 1) if comparison and comparison.verdict != "unchanged" else 0
        return _BY_URGENCY.index(result.verdict), -size

    return sorted(results, key=urgency)


def problems(run: Run) -> list[Result]:
    return ranked(result for result in run.results if result.verdict in {*BLOCKING, *INCONCLUSIVE, "missing"})


def shared_failures(run: Run) -> list[Result]:
    """List the failures that a gate let pass because the base has them too."""
    return [it for it in run.results if it.reason == Reason.FAILS_AT_BASE and it.verdict not in BLOCKING | INCONCLUSIVE]


def explained_gaps(run: Run) -> list[Gap]:
    """List the gaps that have more to say than the headline does."""
    return [gap for gap in run.gaps if gap.detail]


def timed(run: Run) -> list[Result]:
    return ranked(result for result in run.results if result.measurement)


def measured(run: Run) -> list[MetricName]:
    """List the times and the memory that any case has. A case that is identical on the device has only host time."""
    present = {name for result in run.results if result.measurement for name in result.measurement.metrics}
    shown: tuple[MetricName, ...] = ("device_us", "wall_us", "host_us", "peak_bytes")
    return [name for name in shown if name in present] or ["wall_us"]


def headline(result: Result) -> Comparison | None:
    """The comparison that decided the verdict; the main time if none did."""
    deciding = (comparison for comparison in result.comparisons if comparison.verdict == result.verdict)
    return next(deciding, result.comparisons[0] if result.comparisons else None)


def tally(results: Iterable[Result]) -> str:
    counts = Counter(result.verdict for result in results)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in _BY_URGENCY if counts[verdict])


def by_operator(results: Iterable[Result]) -> dict[str, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[result.op].append(result)
    return dict(groups)


def remarks(run: Run) -> list[str]:
    """The run's notes, then each remark on a passed case or a peer once, with how often it was made."""
    counted: Counter[str] = Counter()
    accepted = []
    for result in run.results:
        if result.verdict == "skipped" or result.reason == Reason.FAILS_AT_BASE:
            continue  # the operators' rows and `shared_failures` have them
        if result.verdict == "passed":
            counted.update(f"{result.op}: {line}" for line in result.message.splitlines())
        elif result.verdict == "new" and result.comparisons:
            accepted.append(f"{result.id}: {result.message}")
        elif result.verdict == "new" and result.message:
            counted[f"{result.op} is new: {result.message.splitlines()[0]}"] += 1
        # Reasons differ in their details, such as how much memory was asked for.
        skipped = {name: peer.skipped.partition(". ")[0] for name, peer in result.peers.items() if peer.skipped}
        counted.update(f"{result.op}: the peer {name} was skipped: {why}" for name, why in skipped.items())
    caveats = [INTERPRETER_CAVEAT] if not run.environment.has_device_time and timed(run) else []
    repeated = [f"{text} ({n} {'case' if n == 1 else 'cases'})" for text, n in counted.items()]
    return run.notes + accepted + caveats + repeated


def setting(run: Run) -> str:
    """Say in a line where and on what the run was made."""
    commit = (run.commit or "no commit")[:10] + (" with uncommitted changes" if run.dirty else "")
    versions = ", ".join(f"{name} {version}" for name, version in run.environment.versions.items())
    against = f" against {run.base[:10]}" if run.base else ""
    hardware = ", ".join(each.hardware for each in (run.environment, *run.other_environments))
    return f"{hardware} · {commit}{against} · {versions} · {run.seconds:.0f} s"
