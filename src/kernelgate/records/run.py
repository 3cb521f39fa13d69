"""Defines a whole run, as run.json holds it."""

from enum import StrEnum
from typing import Literal

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from .case import Device
from .coverage import Line
from .notes import Note
from .plan import Plan
from .result import Gap, Result

RUN_FORMAT = 2
# The timing method of a device that has no clock of its own.
HOST_CLOCK = "host-clock"

RunVerdict = Literal["pass", "fail", "undecided"]


class Environment(Struct, frozen=True):
    """Where a worker runs. Baselines are kept apart by `hardware` and `method`; the other fields are only shown."""

    device: Device
    # The model of the GPU or the CPU.
    hardware: str
    # The timing method, such as "cupti".
    method: str
    # A hash that tells this card from others of its model.
    card: str = ""
    # The versions of torch, Triton and other software, by name.
    versions: dict[str, str] = {}

    @property
    def has_device_time(self) -> bool:
        """Return whether kernels are timed by the device's own clock, and not by the host's clock."""
        return self.method != HOST_CLOCK


class Ceilings(Struct, frozen=True):
    """A GPU's peak bandwidth and FLOP/s, measured with a large elementwise pass and large matrix products."""

    bytes_a_second: float
    # By dtype.
    flops_a_second: dict[str, float]


class Span(Struct, frozen=True):
    """A stretch of time that one worker spent on one activity, for the run's timeline."""

    worker: str
    activity: str
    op: str
    # In seconds since the workers were leased.
    start: float
    end: float


class Shard(Struct, frozen=True):
    """What `merge` needs to know of a run that had only one shard of the cases."""

    # This is shard `number` of `count`, counted from 1.
    number: int
    count: int
    # Digests of what all the shards must have in common, by name.
    common: dict[str, str]
    # The number of cases in all the shards together.
    total: int
    # By id, the position of each of this shard's cases among all the cases.
    places: dict[str, int]
    # What this shard had to judge.
    plan: Plan


class LeftOut(StrEnum):
    """Why a run left out one of the manifest's cases. Each value completes "left out ..."."""

    BY_THE_FILTER = "by the filter"
    AS_NIGHTLY = "as nightly"
    FOR_ANOTHER_DEVICE = "for another device"


class Scope(Struct, frozen=True):
    """What a run was asked to leave out or let pass, which its results do not show."""

    # The command-line flags that narrowed the run, each with its value.
    flags: list[str] = []
    # By operator: how many of the manifest's cases were left out, by `LeftOut` reason.
    left_out: dict[str, dict[str, int]] = {}
    # By operator: its waivers, known failures and looser limits, in words.
    allowances: dict[str, list[str]] = {}
    # Whether the nightly cases were included.
    is_nightly: bool = False
    # The manifest's path from the project's root. Empty for the usual manifest.
    manifest: str = ""
    # Whether some of the chosen cases may never have run, with no result that says so.
    is_cut_short: bool = False
    # By operator: the arguments that its `destroys` lets it overwrite.
    destroys: dict[str, list[str]] = {}


class Run(Struct, frozen=True, kw_only=True):
    """One command's verdict and results, with the commit and the environment that they came from."""

    format: int
    command: str
    verdict: RunVerdict
    # The clauses of the headline, which say why the run has its verdict.
    reasons: list[str]
    notes: list[str]
    # Those of the notes whose topic is known, each with that topic.
    notes_by_topic: list[Note] = []
    # What was not judged, besides the cases whose results say so.
    gaps: list[Gap] = []
    # In a gate: what the change does to the gate itself.
    review: list[str] = []
    commit: str | None
    # The subject line of the commit.
    subject: str = ""
    # These two are set where they are known. `committed` is the commit's time.
    branch: str | UnsetType = UNSET
    committed: str | UnsetType = UNSET
    # Whether the work tree had uncommitted changes.
    dirty: bool
    # The commit that a gate compared with.
    base: str | None
    started: str
    seconds: float
    seed: int
    environment: Environment
    # Of a run on several GPU models, the environments after the first.
    other_environments: list[Environment] = []
    results: list[Result]
    ceilings: Ceilings | None = None
    timeline: list[Span] = []
    # The coverage by file, if it was asked for.
    coverage: dict[str, list[Line]] | UnsetType = UNSET
    shard: Shard | UnsetType = UNSET
    # Unset where no manifest was run, as in an import of another tool's figures.
    scope: Scope | UnsetType = UNSET

    def by_hardware(self) -> list["Run"]:
        """Split the run into one run for each GPU model. Each part keeps the verdict of the whole."""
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
