"""Defines the structure of the manifest, as people write it. docs/manifest.md explains each key.

The names and docstrings of these classes appear in the JSON Schema that users get.
"""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, Struct, defstruct

from ..records.case import BUILT_IN_CHECKS, Mode, Params, Requirements, Tier, Weakness
from ..records.metrics import METRICS, Metric
from ..records.targets import Target


class _Strict(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Setup(_Strict):
    setup: str


if TYPE_CHECKING:
    Thresholds = _Strict
    Limits = _Strict
else:  # their keys come from the table of metrics

    def _define_metric_table(name: str, rows: list[Metric]) -> type:
        """Return a new msgspec struct type called `name`, with an optional numeric field for each metric in `rows`.

        It is the schema of a table of limits in the manifest, and each field is named by its metric's key there.
        """
        fields = {}  # by key, since several metrics may share one
        for row in rows:
            number_type = int if row.is_accepted_by_count else float
            fields[row.key] = (row.key, number_type | None, None)
        return defstruct(name, list(fields.values()), bases=(_Strict,))

    Thresholds = _define_metric_table("Thresholds", [row for row in METRICS.values() if row.has_threshold])
    Limits = _define_metric_table("Limits", [row for row in METRICS.values() if row.key])

# The valid values of these two depend on the backends and on the project's checks, so validation is told them.
Device = Annotated[str, Meta(extra={"one of": "devices"})]
ElementCount = Annotated[int, Meta(ge=1, le=2**40)]
CheckName = Annotated[str, Meta(extra={"one of": "checks"}, extra_json_schema={"examples": list(BUILT_IN_CHECKS)})]


class Accept(_Strict, kw_only=True):
    op: str = ""
    paths: list[str] = []
    reason: str
    where: Params = {}
    up_to: Limits | None = None
    weakens: list[Weakness] = []


class UnguardedFiles(_Strict):
    paths: Annotated[list[str], Meta(min_length=1)]
    reason: str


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


# What `xfail`, `waive` and `loosen` entries have in common.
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
    reference: str | None = None
    inputs: str | None = None
    truth: str | None = None
    comparer: str | None = None
    work: str | None = None
    peers: dict[str, str | Setup] = {}
    mutates: list[str] = []
    destroys: list[str] = []
    contiguous: bool | list[str] = False
    batch_invariant: list[str] = []
    targets: list[Target] | None = None
    max_elements: ElementCount | None = None
    requires: Requirements | None = None
    tf32: bool = False
    grad_output: Literal["random", "ones"] = "random"
    thresholds: Thresholds | None = None
    xfail: list[KnownFailure] = []
    waive: list[Waiver] = []
    loosen: list[Loosening] = []
    correctness: list[Table] = []
    explored: list[Table] = []
    perf: list[PerfTable] = []


class TestFiles(_Strict):
    path: str
    adopt: bool = False
    args: list[str] = []
    gpus: Annotated[int, Meta(ge=1, le=64)] = 1
    devices: Annotated[list[Device], Meta(min_length=1)] | None = None


class Document(_Strict):
    ops: dict[str, OperatorEntry] = {}
    tests: list[str | TestFiles] = []
    benchmarks: list[str] = []
    pythonpath: list[str] = []
    ship: list[str] = []
    build: str | None = None
    targets: list[Target] = []
    max_elements: ElementCount | None = None
    checks: dict[str, str] = {}
    thresholds: Thresholds | None = None
    accept: list[Accept] = []
    unguarded: list[UnguardedFiles] = []

    @property
    def adopts(self) -> bool:
        """Return whether operators and cases are to be found by running the project's tests or benchmarks."""
        return bool(self.benchmarks) or any(isinstance(entry, TestFiles) and entry.adopt for entry in self.tests)


class EquivalentMutants(_Strict):
    reason: str
    mutants: list[str]


class Equivalents(_Strict):
    """The whole of equivalent-mutants.toml."""

    equivalent: list[EquivalentMutants] = []
