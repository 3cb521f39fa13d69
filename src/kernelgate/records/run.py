"""A whole run, as run.json holds it."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from .case import Device
from .coverage import Line
from .plan import Plan
from .result import Gap, Result

RUN_FORMAT = 2
# The timing method of a device that has no clock of its own.
HOST_CLOCK = "host-clock"

RunVerdict = Literal["pass", "fail", "undecided"]


class Environment(Struct, frozen=True):
    """Where a worker runs. Baselines are kept apart by `hardware` and `method`; the rest is shown."""

    device: Device
    hardware: str
    method: str
    card: str = ""
    versions: dict[str, str] = {}

    @property
    def has_device_time(self) -> bool:
        return self.method != HOST_CLOCK


class Ceilings(Struct, frozen=True):
    """Measured on the GPU, with a large elementwise pass and large matrix products."""

    bytes_a_second: float
    flops_a_second: dict[str, float]


class Span(Struct, frozen=True):
    """In seconds since the workers were leased."""

    worker: str
    activity: str
    op: str
    start: float
    end: float


class Shard(Struct, frozen=True):
    """What `merge` needs to know of a run that had only a share of the cases."""

    number: int
    count: int
    # Digests of what all the shares must have in common, by name.
    common: dict[str, str]
    # How many cases there are in all, and the place among them of each of this share's.
    total: int
    places: dict[str, int]
    # What this share owed.
    plan: Plan


class Scope(Struct, frozen=True):
    """What a run was asked to leave out or let pass, which its results do not show."""

    # The flags that narrowed it, each with its value.
    flags: list[str] = []
    # By operator: how many of the manifest's cases were left out, by reason.
    left_out: dict[str, dict[str, int]] = {}
    # By operator: its waivers, known failures and looser limits, in words.
    allowances: dict[str, list[str]] = {}
    is_nightly: bool = False
    # Its path from the root, unless it is the usual one.
    manifest: str = ""
    # Some of the chosen cases never ran, and have no result that says so.
    is_cut_short: bool = False


class Run(Struct, frozen=True, kw_only=True):
    format: int
    command: str
    verdict: RunVerdict
    reasons: list[str]
    notes: list[str]
    # What was not judged, besides the cases whose results say so.
    gaps: list[Gap] = []
    # In a gate: what the change does to the gate itself.
    review: list[str] = []
    commit: str | None
    subject: str = ""
    # Where they are known. `committed` is the commit's time.
    branch: str | UnsetType = UNSET
    committed: str | UnsetType = UNSET
    dirty: bool
    base: str | None
    started: str
    seconds: float
    seed: int
    environment: Environment
    # Of a run on several GPU models, those after the first.
    other_environments: list[Environment] = []
    results: list[Result]
    ceilings: Ceilings | None = None
    timeline: list[Span] = []
    # By file, if it was asked for.
    coverage: dict[str, list[Line]] | UnsetType = UNSET
    shard: Shard | UnsetType = UNSET
    scope: Scope | UnsetType = UNSET

    def by_hardware(self) -> list["Run"]:
        """Split the run by GPU model. Each part keeps the verdict of the whole."""
        if not self.other_environments:
            return [self]
        return [
            replace(
                self,
                environment=environment,
                other_environments=[],
                results=[result for result in self.results if result.hardware == environment.hardware],
                ceilings=self.ceilings if environment is self.environment else None,
            )
            for environment in (self.environment, *self.other_environments)
        ]
