"""Many runs, turned on their side: each case's values over time."""

from array import array
from dataclasses import dataclass, field

from .metrics import MetricName

# "error" is a correctness case's worst error, as a share of its limit.
Quantity = MetricName


@dataclass(frozen=True)
class Moment:
    """One run."""

    started: str
    commit: str | None
    subject: str
    dirty: bool
    versions: dict[str, str]
    # The branch's commits since the moment before, on which nothing ran.
    passed_over: tuple[str, ...] = ()


@dataclass
class Series:
    # Indices into the history's moments, rising.
    moments: "array[int]" = field(default_factory=lambda: array("I"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


@dataclass
class CaseHistory:
    id: str
    op: str
    hardware: str
    method: str
    kind: str
    # As a reader knows it, which for an imported test is not its id.
    name: str
    is_imported: bool = False
    series: dict[Quantity, Series] = field(default_factory=dict)
    # Each run that reached a verdict, and 1 where that was a failure or a regression.
    outcomes: Series = field(default_factory=Series)
    # The values at which it would fail, as last known.
    limits: dict[Quantity, float] = field(default_factory=dict)
    # Of the latest run that had it, judged or not.
    last_run: int = 0
    verdict: str = ""
    message: str = ""
    seed: int = 0
    is_known_to_fail: bool = False
    # Of its latest failure, if nothing has cleared that.
    fault: str = ""
    failed_checks: frozenset[str] = frozenset()
    # Later runs that should have had it did not.
    is_gone: bool = False


@dataclass
class History:
    branch: str = ""
    moments: list[Moment] = field(default_factory=list)
    cases: list[CaseHistory] = field(default_factory=list)
    # What was passed over, and why.
    remarks: list[str] = field(default_factory=list)
    # Why the latest runs judged nothing, if they did not.
    trouble: str = ""
