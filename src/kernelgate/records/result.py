"""What became of a case."""

from typing import Any, Literal, Self

from msgspec import Struct

from .case import Case, Kind, Mode, Params
from .measurement import Measurement, MetricName, Summary

CheckVerdict = Literal["passed", "failed", "skipped", "error"]
Shift = Literal["unchanged", "regressed", "improved", "undecided"]
Verdict = CheckVerdict | Shift | Literal["new", "missing"]

BLOCKING: frozenset[Verdict] = frozenset({"failed", "regressed"})
INCONCLUSIVE: frozenset[Verdict] = frozenset({"error", "undecided"})


class Finding(Struct, frozen=True, omit_defaults=True):
    """One check's word on a case, or on one tensor of it."""

    check: str
    verdict: CheckVerdict
    message: str = ""
    tensor: str | None = None
    error: float | None = None
    limit: float | None = None
    # Which wrong answer would have passed too. "exempt": the right answer is zero.
    weak: Literal["zeros", "scaled", "exempt"] | None = None
    # The kind of fault in plain words, such as "read outside a tensor". The message begins with it.
    kind: str = ""
    # The manifest's reason, where it waives the check or knows of the failure.
    excuse: str = ""


class Comparison(Struct, frozen=True, omit_defaults=True):
    """One metric, before and after."""

    metric: MetricName
    before: Summary
    after: Summary
    verdict: Shift
    threshold: float
    interval: tuple[float, float] | None = None
    note: str = ""

    @property
    def ratio(self) -> float:
        if self.before.typical == 0:
            return float("inf") if self.after.typical else 1.0
        return self.after.typical / self.before.typical


class Peer(Struct, frozen=True, omit_defaults=True):
    measurement: Measurement | None = None
    skipped: str = ""


class Result(Struct, frozen=True, omit_defaults=True):
    id: str
    kind: Kind
    op: str
    params: Params
    hardware: str
    verdict: Verdict
    message: str
    mode: Mode | None = None
    axis: str | None = None
    seconds: float = 0.0
    repeat: str = ""
    output: str = ""
    findings: list[Finding] = []
    measurement: Measurement | None = None
    peers: dict[str, Peer] = {}
    comparisons: list[Comparison] = []
    # In a gate: the same measurement against the stored baseline.
    drift: list[Comparison] = []
    # What differs from the measurement that it is compared with.
    causes: list[str] = []
    # A gate skipped it because the change cannot affect it.
    not_affected: bool = False
    # From `calibrate`: the fraction that a gate finds 19 times in 20.
    smallest_slowdown: float | None = None

    @classmethod
    def of(cls, case: Case, hardware: str, verdict: Verdict, message: str = "", **details: Any) -> Self:
        name = case.operator.name
        return cls(case.id, case.kind, name, case.params, hardware, verdict, message, case.mode, case.axis, **details)
