"""A whole run, as run.json holds it."""

from typing import Literal

from msgspec import Struct

from .case import Device
from .result import Result

RUN_FORMAT = 1

RunVerdict = Literal["pass", "fail", "undecided"]


class Environment(Struct, frozen=True):
    """Where a worker runs. Baselines are kept apart by `hardware` and `method`; the rest is shown."""

    device: Device
    hardware: str
    method: str
    card: str = ""
    versions: dict[str, str] = {}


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


class Run(Struct, frozen=True, kw_only=True):
    format: int
    command: str
    verdict: RunVerdict
    reasons: list[str]
    notes: list[str]
    # In a gate: what the change does to the gate itself.
    review: list[str] = []
    commit: str | None
    subject: str = ""
    dirty: bool
    base: str | None
    started: str
    seconds: float
    seed: int
    environment: Environment
    results: list[Result]
    ceilings: Ceilings | None = None
    timeline: list[Span] = []
