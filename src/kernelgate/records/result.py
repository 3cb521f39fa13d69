"""Defines the result of a case, with its verdict, findings and comparisons."""

from enum import StrEnum, auto
from typing import Any, Literal, Self

from msgspec import Struct

from .case import Case, Kind, Mode, Params
from .differences import Difference
from .faults import FaultKind
from .measurement import Measurement, Summary
from .metrics import MetricName, Shift
from .safe_sizes import SafeSize

CheckVerdict = Literal["passed", "failed", "skipped", "error"]
Verdict = CheckVerdict | Shift | Literal["new", "missing"]
# How a failure stands to the base: the base lacks it, has it less badly, or has it as badly.
Age = Literal["new", "worse", "old"]

# The verdicts that show a fault or a slowdown, and those that show neither that nor its absence.
BLOCKING: frozenset[Verdict] = frozenset({"failed", "regressed"})
INCONCLUSIVE: frozenset[Verdict] = frozenset({"error", "undecided"})


class Reason(StrEnum):
    """Why a case has its verdict, or why something was not judged. docs/formats.md explains each."""

    # Given by a worker.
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
    ONLY_COMPILED = auto()
    TOO_FEW_GPUS = auto()
    NOT_SENT = auto()
    # Given to one check of a case.
    NOT_APPLICABLE = auto()
    WAIVED = auto()
    AFTER_FAILURE = auto()
    TARGET_REFUSED = auto()
    SIZE_UNKNOWN = auto()
    # Given by any command.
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
    # Given by `explore`, `mutate` and `bisect`.
    NOT_VARIED = auto()
    TOO_FEW_CASES = auto()
    NO_SCORE = auto()
    LOW_SCORE = auto()
    FIRST_BAD_COMMIT = auto()
    # Given by a gate.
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
    # Given by the migration to a skip in a run of format 1, which did not record the cause.
    UNSTATED = auto()
    # Replaces any reason that only a later kernelgate knows.
    UNKNOWN = auto()

    @classmethod
    def _missing_(cls, value: object) -> "Reason":
        """Return `UNKNOWN` for a stored reason that this version does not define, so that the file still loads."""
        return cls.UNKNOWN


class Gap(Struct, frozen=True, omit_defaults=True):
    """Something that a run did not judge. The table in `judging/gaps.py` says what its cause does to the verdict."""

    # What was not judged, as a clause for the run's headline.
    what: str
    cause: Reason
    # What a reader needs to know in order to close the gap.
    detail: str = ""


class Finding(Struct, frozen=True, omit_defaults=True):
    """The verdict of one check on a case, or on one tensor of the case."""

    check: str
    verdict: CheckVerdict
    message: str = ""
    tensor: str | None = None
    # The tensor's numerical error, and the largest error that would pass.
    error: float | None = None
    limit: float | None = None
    # Which wrong answer would have passed too. "exempt" means that the right answer is zero.
    weak: Literal["zeros", "scaled", "exempt"] | None = None
    kind: FaultKind = FaultKind.NONE
    # The words that follow the kind in the message, such as "in 3 of 40 rows" after "wrong values".
    qualifier: str = ""
    # Where the project's code raised an exception: the name of its type, and the first line of its text.
    exception: str = ""
    exception_text: str = ""
    # Whether the project raised that exception on purpose, to refuse the call.
    is_refusal: bool = False
    # The manifest's reason, where it waives the check or knows of the failure.
    excuse: str = ""
    # How bad a failure is, by named figures in which more is worse. A gate compares them with the base's figures.
    severity: dict[str, float] = {}
    # The tensors whose `ErrorFigure`s are in `severity`, where a check has varied the call.
    measured_tensors: list[str] = []
    # Of a wrong layout: the arguments that `contiguous` would have to name in the manifest.
    contiguous: list[str] = []
    # In a gate, of a case that fails worse than at the base: whether the base has this fault, and as badly.
    age: Age | None = None
    # Of a fault that is worse: the base's value of each figure of `severity` that has grown.
    base_severity: dict[str, float] = {}
    # Of a wrong shape: the kernel's shape, and the reference's shape.
    shapes: list[list[int]] = []
    # Of a launch that was compiled for another GPU: that target.
    target: str = ""
    # Why the check was skipped.
    reason: Reason | None = None
    # Of a race: the least and the most of each figure of severity, over several ordinary calls.
    spread: dict[str, tuple[float, float]] = {}


class Comparison(Struct, frozen=True, omit_defaults=True):
    """One metric's values before and after a change, and the verdict on the difference."""

    metric: MetricName
    before: Summary
    after: Summary
    verdict: Shift
    # The relative threshold that was applied.
    threshold: float
    # The confidence interval of the ratio, where a gate has estimated one from its turns.
    interval: tuple[float, float] | None = None
    # Why the verdict is undecided.
    note: str = ""

    @property
    def ratio(self) -> float:
        """Return the typical value after, divided by the typical value before. It is 1 if both are zero."""
        if self.before.typical == 0:
            return float("inf") if self.after.typical else 1.0
        return self.after.typical / self.before.typical


class Peer(Struct, frozen=True, omit_defaults=True):
    """The measurement of another implementation of the operator."""

    measurement: Measurement | None = None
    # Why there is no measurement.
    skipped: str = ""
    reason: Reason | None = None


class Result(Struct, frozen=True, omit_defaults=True):
    """The outcome of one case on one kind of hardware."""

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
    # How long the case took to run.
    seconds: float = 0.0
    # The command that reproduces a problem.
    repeat: str = ""
    # What the case printed.
    output: str = ""
    findings: list[Finding] = []
    measurement: Measurement | None = None
    peers: dict[str, Peer] = {}
    comparisons: list[Comparison] = []
    # In a gate: the comparisons of the same measurement with the stored baseline.
    drift: list[Comparison] = []
    # Sentences on what differs between this measurement and the one that it is compared with.
    causes: list[str] = []
    # The same, each with its kind and its facts.
    differences: list[Difference] = []
    # What a reader should know of how the case was checked, such as that a wrong result would have passed too.
    remarks: list[str] = []
    # Of a case that fails: the lines of `message` in which a gate explains its verdict, apart from the faults.
    explanations: list[str] = []
    # Of an adopted case: the test or the script that makes its call.
    found_in: str = ""
    # Whether a gate skipped the case because the change cannot affect it.
    not_affected: bool = False
    # A hash of the card that made the measurement.
    card: str = ""
    # From `calibrate`: the smallest slowdown, as a fraction, that a gate finds 19 times in 20.
    smallest_slowdown: float | None = None
    # In a gate: the project's Triton kernels that the case launched, and by file, the changed lines that it ran.
    launched: list[str] = []
    reached: dict[str, list[int]] = {}
    # From the `offsets` check: how far each of the case's dimensions can grow.
    safe_sizes: list[SafeSize] = []
    # From `verify`, if the candidate is right: the wall time of each peer, divided by the candidate's.
    speedups: dict[str, float] = {}

    @property
    def has_raised(self) -> bool:
        """Return whether the case's ordinary call raised, crashed or hung."""
        return any(finding.check == "accuracy" and finding.kind.is_abrupt for finding in self.findings)

    @classmethod
    def of(cls, case: Case, hardware: str, verdict: Verdict, message: str = "", **details: Any) -> Self:
        """Create a result for a case.

        The id, operator and parameters come from the case, and `details` sets the rest.
        """
        return cls(
            id=case.id,
            kind=case.kind,
            op=case.operator.name,
            params=case.params,
            hardware=hardware,
            verdict=verdict,
            message=message,
            mode=case.mode,
            axis=case.axis,
            found_in=case.found_in.name if case.found_in else "",
            **details,
        )
