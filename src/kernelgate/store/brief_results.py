"""Defines the parts of a stored run that a history needs, so that the rest of the run is never decoded."""

import msgspec

from ..records.case import Mode
from ..records.faults import FaultKind
from ..records.result import Reason, Verdict


class BriefSummary(msgspec.Struct, gc=False):
    """The typical value of a `Summary`."""

    typical: float


class BriefMeasurement(msgspec.Struct, gc=False):
    """The metrics of a `Measurement`."""

    metrics: dict[str, BriefSummary]


class BriefFinding(msgspec.Struct, gc=False):
    """The fields of a `Finding` that say what is wrong, and how badly."""

    check: str
    verdict: str
    message: str = ""
    kind: FaultKind = FaultKind.NONE
    exception: str = ""
    excuse: str = ""
    error: float | None = None
    limit: float | None = None


class BriefComparison(msgspec.Struct, gc=False):
    """The fields of a `Comparison` that give a metric's limit, and whether it was kept."""

    metric: str
    before: BriefSummary
    after: BriefSummary
    verdict: str
    threshold: float


class BriefResult(msgspec.Struct, gc=False):
    """The fields of a `Result` that a history shows."""

    id: str
    op: str
    verdict: Verdict
    kind: str
    # Parsed only where it is needed.
    params: msgspec.Raw
    hardware: str
    message: str
    mode: Mode | None = None
    reason: Reason | None = None
    measurement: BriefMeasurement | None = None
    findings: list[BriefFinding] = []
    comparisons: list[BriefComparison] = []


class BriefRun(msgspec.Struct):
    """The results of a `Run`."""

    results: list[BriefResult]
