"""Defines the history of a branch: each case's values and verdicts over many runs."""

from array import array
from dataclasses import dataclass, field

from .metrics import MetricName

# A metric's name, or "error": a correctness case's worst error, as a fraction of its limit.
Quantity = MetricName


@dataclass(frozen=True)
class RunPoint:
    """One run as a point on the history's time axis."""

    started: str
    commit: str | None
    # The subject line of the commit.
    subject: str
    # Whether the work tree had uncommitted changes.
    dirty: bool
    versions: dict[str, str]
    # The hash and subject of each commit of the branch since the previous run, on which nothing ran.
    passed_over: tuple[str, ...] = ()


@dataclass
class Series:
    """The values of one quantity over time, in two parallel arrays."""

    # Indices into `History.moments`, in rising order.
    moments: "array[int]" = field(default_factory=lambda: array("I"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


@dataclass
class CaseHistory:
    """The results of one case over time, for one hardware model and timing method."""

    id: str
    op: str
    hardware: str
    # The timing method. Empty for a correctness case.
    method: str
    kind: str
    # The name to show: the id, or the full name of a test that was imported from pytest-benchmark.
    name: str
    is_imported: bool = False
    series: dict[Quantity, Series] = field(default_factory=dict)
    # A value for each run that reached a verdict: 1 for a failure or a regression, and otherwise 0.
    outcomes: Series = field(default_factory=Series)
    # The values at which the case would fail, as last known.
    limits: dict[Quantity, float] = field(default_factory=dict)
    # The index of the latest run that had the case, judged or not. The next four fields are from that run.
    last_run: int = 0
    verdict: str = ""
    message: str = ""
    seed: int = 0
    is_known_to_fail: bool = False
    # The message and the failed checks of the latest failure, unless a later pass has cleared it.
    fault: str = ""
    failed_checks: frozenset[str] = frozenset()
    # Whether the case has left the manifest: later runs that should have had it did not.
    is_removed: bool = False


@dataclass
class History:
    """All the stored runs of one branch, arranged by case."""

    branch: str = ""
    moments: list[RunPoint] = field(default_factory=list)
    cases: list[CaseHistory] = field(default_factory=list)
    # Sentences that say which files and runs were left out, and why.
    remarks: list[str] = field(default_factory=list)
    # Why the latest runs judged nothing. Empty if they judged something.
    trouble: str = ""
