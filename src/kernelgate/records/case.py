"""What a manifest declares."""

import re
import shlex
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from .metrics import MetricName

T = TypeVar("T")
Kind = Literal["correctness", "perf"]
Mode = Literal["forward", "backward", "full"]
# The name of a kind of device. `backends` has a folder for each.
Device = str
Tier = Literal["default", "nightly"]
Params = dict[str, Any]
# One of those below, or of the project's own.
CheckName = str
BUILT_IN_CHECKS = (
    *("accuracy", "side-effects", "repeatability", "memory", "state", "autotune"),
    *("autograd", "layout", "values", "unused", "dtypes", "batch", "streams", "leaks", "graph", "sanitizer"),
)
Weakness = Literal["cases", "inputs", "checks", "thresholds"]
# The operator that the project's own pytest files are listed under.
OWN_TESTS = "pytest"


class Callee(Struct, frozen=True):
    """An import path. With `setup`, it names a function that returns the callable."""

    path: str
    setup: bool = False


class Requirements(Struct, frozen=True, forbid_unknown_fields=True):
    capability: str | None = None
    memory_gb: float | None = None
    triton: str | None = None


class Range(Struct, frozen=True):
    """An axis such as `{ min = 1, max = 5000 }`."""

    least: int
    most: int
    count: int


class Allowance(Struct, frozen=True):
    """The manifest's reason for a known failure, a waived check or a looser limit."""

    reason: str
    check: CheckName | None = None
    factor: float = 1.0
    devices: list[Device] = []


class Acceptance(Struct, frozen=True):
    """An `[[accept]]` entry. It counts only in the change that adds it."""

    op: str
    reason: str
    where: Params
    up_to: dict[str, float]
    weakens: list[Weakness]
    # Patterns of files whose kernels may go unguarded. Such an entry has no `op`.
    paths: list[str] = []


class Unguarded(Struct, frozen=True):
    """An `[[unguarded]]` entry: patterns of files with kernels that no case here can run."""

    paths: list[str]
    reason: str


class Operator(Struct, frozen=True):
    name: str
    kernel: Callee
    reference: str | None
    # None: each case takes its inputs from a call that a test or a script makes.
    inputs: str | None
    truth: str | None = None
    comparer: str | None = None
    work: str | None = None
    peers: dict[str, Callee] = {}
    mutates: list[str] = []
    destroys: list[str] = []
    # The import paths of the project's own checks, by name.
    checks: dict[CheckName, str] = {}
    # The arguments that callers promise to pass dense, or True for all of them.
    contiguous: list[str] | bool = False
    # The arguments whose first axis is a batch of rows that must not affect each other's bits.
    batch_invariant: list[str] = []

    def is_promised_dense(self, argument: str) -> bool:
        return self.contiguous if isinstance(self.contiguous, bool) else argument in self.contiguous


class TestFile(Struct, frozen=True):
    """One of the project's pytest files, as an entry of the manifest's `tests` selects it."""

    path: str
    # The folder in which pytest is to find it, by its own rules. Empty: the entry names the file.
    folder: str = ""
    # More arguments for pytest, such as `-m gpu`.
    arguments: tuple[str, ...] = ()
    # Whether the calls that its tests make become cases.
    is_adopted: bool = False

    __test__ = False


class Caller(Struct, frozen=True):
    """The test or the script that makes an adopted case's call."""

    # A test's node id, or a script's command line. `bench.py::name` is one `perf_report` benchmark of a file.
    name: str
    is_script: bool = False
    # Of a test: which of its calls of the operator is meant, from 1. A script's call is known by its arguments.
    call: int = 1
    # Of a test: the file's entry in the manifest, if it has one.
    test_file: TestFile | None = None
    # Of a script: how many calls of `do_bench` end before this call, and so need not be made.
    earlier_benchmarks: int = 0
    # The project's folder from which the operator is imported, which only pytest's settings may name.
    import_folder: str = ""

    @property
    def file(self) -> str:
        if self.member:
            return self.name.partition("::")[0]
        return shlex.split(self.name)[0]

    @property
    def member(self) -> str:
        return self.name.partition(".py::")[2]


class Case(Struct, frozen=True):
    id: str
    kind: Kind
    operator: Operator
    params: Params
    mode: Mode | None = None
    # The manifest left `modes` out, so the case exists only if the operator has gradients.
    mode_is_implied: bool = False
    axis: str | None = None
    devices: list[Device] = []
    tier: Tier = "default"
    requires: list[Requirements] = []
    tf32: bool = False
    grad_output: Literal["random", "ones"] = "random"
    # The axes whose value was drawn from a range.
    ranges: dict[str, Range] = {}
    xfail: list[Allowance] = []
    waive: list[Allowance] = []
    loosen: list[Allowance] = []
    thresholds: dict[MetricName, float] = {}
    # Set if the case is one of the project's own pytest files.
    test_file: TestFile | None = None
    # Set if the case is a call that was found in an adopted file or a benchmark. Its `params` describe that call.
    found_in: Caller | None = None

    @property
    def is_adopted(self) -> bool:
        return self.operator.inputs is None

    @property
    def is_adopted_file(self) -> bool:
        return self.test_file is not None and self.test_file.is_adopted

    @property
    def caller(self) -> Caller:
        """Say who makes an adopted case's call. One that the manifest pins says so in its `params`."""
        if self.found_in:
            return self.found_in
        if "program" in self.params:
            return Caller(self.params["program"], is_script=True)
        return Caller(self.params["test"], call=self.params.get("call", 1))

    @property
    def has_reference(self) -> bool:
        """A script shows how the kernel is called, but not how the reference would be."""
        return self.operator.reference is not None and not (self.is_adopted and self.caller.is_script)


def without_reference(case: Case) -> Case:
    """Copy a case so that a kernel's own results stand in for its reference."""
    return replace(case, operator=replace(case.operator, reference=None, truth=None, comparer=None))


def matches(rule: Params, params: Params) -> bool:
    return all(name in params and (params[name] in values or params[name] == values) for name, values in rule.items())


def argument_of(name: str) -> str:
    """Give the argument that holds a tensor: `caches` for `caches[0].keys`."""
    return re.split(r"[.\[]", name)[0]


def renaming_arguments(values: Mapping[str, T], renamed: Mapping[str, str]) -> dict[str, T]:
    """Rename the arguments among some keys, also in the names of their parts and gradients."""
    result = {}
    for name, value in values.items():
        argument = argument_of(name)
        result[renamed.get(argument, argument) + name.removeprefix(argument)] = value
    return result


def is_dtype_key(key: str) -> bool:
    return key == "dtype" or key.endswith("_dtype")
