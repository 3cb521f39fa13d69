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
    series: dict[Quantity, Series] = field(default_factory=dict)
    # Each run that reached a verdict, and 1 where that was a failure or a regression.
    outcomes: Series = field(default_factory=Series)
    # Of the latest run.
    verdict: str = ""
    message: str = ""


@dataclass
class History:
    moments: list[Moment] = field(default_factory=list)
    cases: list[CaseHistory] = field(default_factory=list)
    # What was passed over, and why.
    remarks: list[str] = field(default_factory=list)
