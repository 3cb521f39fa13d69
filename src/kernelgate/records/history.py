"""Defines the history of a branch: each case's values and verdicts over many runs."""

from array import array
from dataclasses import dataclass, field

from .case import CheckName, Device, Params
from .faults import FaultKind
from .metrics import MetricName
from .result import Reason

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
    # Whether the run holds another tool's figures.
    is_imported: bool = False


@dataclass
class Series:
    """The values of one quantity over time, in two parallel arrays."""

    # Indices into `History.moments`, in rising order.
    moments: "array[int]" = field(default_factory=lambda: array("I"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


@dataclass(frozen=True)
class FaultType:
    """What two failures share if they are the same kind of fault."""

    # Empty where no check found the fault. All of a project's own tests count as the one check `OWN_TESTS`.
    check: CheckName
    kind: FaultKind = FaultKind.NONE
    # The name of the exception's type, if one was raised.
    exception: str = ""
    # Why the case failed, where no check found the fault.
    reason: Reason | None = None


@dataclass(frozen=True)
class StandingFault:
    """A fault that a case still has."""

    # The last run that was without the fault, and the first that had it. They are one if the case always had it.
    between: tuple[int, int]
    # These two are from the latest run that had the fault. The second is its error as a multiple of its limit, or 0.
    message: str
    error: float


@dataclass(frozen=True)
class StandingRegression:
    """A metric in which a case is still over the limit that its baseline sets."""

    # The last run that was within the limit, and the first that was over it. They are one if the case always was.
    between: tuple[int, int]
    # The ratio to the baseline in the first run that was over the limit.
    first_ratio: float
    # These two are from the latest run.
    baseline: float
    threshold: float


@dataclass(frozen=True)
class Invocation:
    """What a command needs, besides the id, to run a case as it was last run."""

    device: Device = ""
    seed: int = 0
    # The manifest's path, or "" for the usual one.
    manifest: str = ""
    # The values to give with --set, for a case that the manifest lacks.
    settings: Params = field(default_factory=dict)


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
    # By metric, the runs in which that metric was over its limit.
    regressed_runs: dict[MetricName, list[int]] = field(default_factory=dict)
    # The values at which the case would fail, as last known.
    limits: dict[Quantity, float] = field(default_factory=dict)
    # The index of the latest run that had the case, judged or not. The next four fields are from that run.
    last_run: int = 0
    verdict: str = ""
    reason: Reason | None = None
    message: str = ""
    invocation: Invocation = field(default_factory=Invocation)
    faults: dict[FaultType, StandingFault] = field(default_factory=dict)
    regressions: dict[MetricName, StandingRegression] = field(default_factory=dict)
    # Whether only `explore` and runs with --set have had the case, so that no later run is expected to have it.
    is_only_tried: bool = True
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
