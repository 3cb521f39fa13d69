"""The manifest as people write it."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ..records.case import CheckName, Device, Mode, Params, Requirements, Tier, Weakness


class _Strict(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Setup(_Strict):
    setup: str


class Thresholds(_Strict):
    device_time: float | None = None
    wall_time: float | None = None
    peak_memory: float | None = None


class Limits(Thresholds):
    work: float | None = None
    host_syncs: int | None = None
    spills: int | None = None
    slow_dots: int | None = None


class Accept(_Strict, kw_only=True):
    op: str
    reason: str
    where: Params = {}
    up_to: Limits | None = None
    weakens: list[Weakness] = []


class Table(_Strict):
    cases: Annotated[list[Params], Meta(min_length=1)] | None = None
    grid: dict[str, Any] = {}
    exclude: list[Params] = []
    devices: Annotated[list[Device], Meta(min_length=1)] | None = None
    tier: Tier = "default"
    requires: Requirements | None = None
    tf32: bool | None = None
    grad_output: Literal["random", "ones"] | None = None


class PerfTable(Table):
    x: str | None = None
    modes: Annotated[list[Mode], Meta(min_length=1)] | None = None
    peers: list[str] | None = None
    thresholds: Thresholds | None = None


class Excuse(_Strict, kw_only=True):
    reason: str
    where: Params = {}
    devices: Annotated[list[Device], Meta(min_length=1)] | None = None


class KnownFailure(Excuse, kw_only=True):
    check: CheckName | None = None


class Waiver(Excuse, kw_only=True):
    check: CheckName


class Loosening(Excuse, kw_only=True):
    factor: float


class OperatorEntry(_Strict):
    kernel: str | Setup
    reference: str
    inputs: str
    truth: str | None = None
    comparer: str | None = None
    work: str | None = None
    peers: dict[str, str | Setup] = {}
    mutates: list[str] = []
    destroys: list[str] = []
    requires: Requirements | None = None
    tf32: bool = False
    grad_output: Literal["random", "ones"] = "random"
    thresholds: Thresholds | None = None
    xfail: list[KnownFailure] = []
    waive: list[Waiver] = []
    loosen: list[Loosening] = []
    correctness: list[Table] = []
    perf: list[PerfTable] = []


class Document(_Strict):
    ops: dict[str, OperatorEntry] = {}
    tests: list[str] = []
    pythonpath: list[str] = []
    ship: list[str] = []
    thresholds: Thresholds | None = None
    accept: list[Accept] = []
