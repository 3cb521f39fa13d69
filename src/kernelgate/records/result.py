"""What became of a case."""

from enum import StrEnum, auto
from typing import Any, Literal, Self

from msgspec import Struct

from .case import Case, Kind, Mode, Params
from .measurement import Measurement, Summary
from .metrics import MetricName, Shift

CheckVerdict = Literal["passed", "failed", "skipped", "error"]
Verdict = CheckVerdict | Shift | Literal["new", "missing"]

BLOCKING: frozenset[Verdict] = frozenset({"failed", "regressed"})
INCONCLUSIVE: frozenset[Verdict] = frozenset({"error", "undecided"})
NOT_CHECKED = "its values were not checked against a reference"


class Reason(StrEnum):
    """Why a case has its verdict, or why something was not judged. docs/formats.md explains each."""

    # Said by a worker.
    CANNOT_LOAD = auto()
    BAD_MANIFEST = auto()
    NO_GRADIENTS = auto()
    OUT_OF_MEMORY = auto()
    RAISED_OUTSIDE = auto()
    WRONG_CODE = auto()
    MACHINERY_FAILED = auto()
    TIMED_OUT = auto()
    EMPTY = auto()
    TOO_LARGE = auto()
    INVALID_MUTANT = auto()
    NO_REFERENCE = auto()
    SKIPPED_BY_PROJECT = auto()
    REFERENCE_SKIPPED = auto()
    UNMET_REQUIREMENT = auto()
    NEEDS_GPU = auto()
    BEYOND_INTERPRETER = auto()
    UNSUPPORTED = auto()
    UNMEASURED = auto()
    UNMONITORED = auto()
    NOT_COMPILED = auto()
    # Said of one check.
    NOT_APPLICABLE = auto()
    WAIVED = auto()
    AFTER_FAILURE = auto()
    # Said by any run.
    KNOWN_FAILURE = auto()
    NO_RESULT = auto()
    DISTURBED = auto()
    UNVERIFIED = auto()
    ACCEPTED = auto()
    DROPPED = auto()
    FILTERED = auto()
    NOT_JUDGED = auto()
    WEAK_INPUTS = auto()
    TESTS_ALONE = auto()
    CALLS_UNKNOWN = auto()
    # Said by `explore`, `mutate` and `bisect`.
    NOT_VARIED = auto()
    NO_SCORE = auto()
    LOW_SCORE = auto()
    FIRST_BAD_COMMIT = auto()
    # Said by a gate.
    NOT_AFFECTED = auto()
    NEW_CASE = auto()
    BROKEN_AT_BASE = auto()
    FAILS_AT_BASE = auto()
    WORSE_THAN_BASE = auto()
    BASE_UNUSABLE = auto()
    STORED_BASELINE = auto()
    PINS_CHANGED = auto()
    NEWLY_SKIPPED = auto()
    CANNOT_RUN_HERE = auto()
    OPERATOR_FAILED = auto()
    WEAKENED = auto()
    STALE_BUILD = auto()
    BASE_STOOD_IN = auto()
    DIFFERS_FROM_BASE = auto()
    IDENTICAL = auto()
    FELL_BACK = auto()
    DRIFTED = auto()
    KERNEL_NOT_RUN = auto()
    WRAPPER_NOT_RUN = auto()
    UNGUARDED = auto()
    NO_LONGER_TESTED = auto()
    # Stands for the cause of a skip in a run of format 1, which did not record it.
    UNSTATED = auto()
    # Stands for any that a later kernelgate stored.
    UNKNOWN = auto()

    @classmethod
    def _missing_(cls, value: object) -> "Reason":
        return cls.UNKNOWN


class Gap(Struct, frozen=True, omit_defaults=True):
    """Something that a run did not judge. The table in `judging/gaps.py` says what its cause does to the verdict."""

    # A clause for the run's headline.
    what: str
    cause: Reason
    # What a reader needs in order to close it.
    detail: str = ""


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
    # How bad a failure is, by named figures in which more is worse. A gate sets them beside the base's.
    severity: dict[str, float] = {}
    # Of a wrong shape: the kernel's, and the reference's.
    shapes: list[list[int]] = []
    # Why the check was skipped.
    reason: Reason | None = None
    # Of a race: the least and the most of each figure of severity, over several ordinary calls.
    spread: dict[str, tuple[float, float]] = {}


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
    reason: Reason | None = None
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
    # A hash of the card that made the measurement.
    card: str = ""
    # From `calibrate`: the fraction that a gate finds 19 times in 20.
    smallest_slowdown: float | None = None
    # In a gate: the project's Triton kernels that it launched, and by file, the changed lines that it ran.
    launched: list[str] = []
    reached: dict[str, list[int]] = {}

    @classmethod
    def of(cls, case: Case, hardware: str, verdict: Verdict, message: str = "", **details: Any) -> Self:
        name = case.operator.name
        return cls(case.id, case.kind, name, case.params, hardware, verdict, message, case.mode, case.axis, **details)
