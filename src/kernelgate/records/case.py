"""Defines what a manifest declares: operators, their cases, and the exceptions to checks and gates."""

import math
import re
import shlex
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from .metrics import MetricName
from .targets import Target

T = TypeVar("T")
Kind = Literal["correctness", "perf"]
Mode = Literal["forward", "backward", "full"]
# The name of a kind of device. `backends` has a folder for each.
Device = str
Tier = Literal["default", "nightly"]
Params = dict[str, Any]
# The name of a built-in check, or of one of the project's own.
CheckName = str
BUILT_IN_CHECKS = (
    *("accuracy", "side-effects", "repeatability", "memory", "state", "autotune"),
    *("autograd", "layout", "values", "unused", "dtypes", "batch", "streams", "leaks", "graph"),
    *("offsets", "targets", "sanitizer"),
)
# The check that only `verify` and timed calls get, and that cannot be chosen or waived.
SHORTCUTS_CHECK = "shortcuts"
# The types by whose limits `verify` can judge a float32 problem.
Precision = Literal["tf32", "float16", "bfloat16"]
# The ways in which a problem for `verify` can be written.
Form = Literal["KernelBench", "GPU MODE", "callables"]
# The ways in which a change can weaken the gate, as `weakens` names them in an `[[accept]]` entry.
Weakness = Literal["cases", "inputs", "checks", "thresholds"]
# The name of the operator under which the project's own pytest files are listed.
OWN_TESTS = "pytest"


class Callee(Struct, frozen=True):
    """The import path of a kernel or a peer."""

    path: str
    # Whether the path names a function that returns the callable, and not the callable itself.
    setup: bool = False


# What a case needs in order to run. A docstring here would become part of the manifest's JSON Schema.
class Requirements(Struct, frozen=True, forbid_unknown_fields=True):
    # Version specifiers, such as ">=8.9", are given for the compute capability and for Triton.
    capability: str | None = None
    memory_gb: float | None = None
    triton: str | None = None


class Range(Struct, frozen=True):
    """A grid axis such as `{ min = 1, max = 5000 }`, from which `count` sizes are drawn."""

    least: int
    most: int
    count: int


class Allowance(Struct, frozen=True):
    """An `xfail`, `waive` or `loosen` entry: a known failure, a waived check or a looser limit, with its reason."""

    reason: str
    # The check that it applies to, if it names one.
    check: CheckName | None = None
    # Of a `loosen` entry: what the error limit is multiplied by.
    factor: float = 1.0
    devices: list[Device] = []


class Acceptance(Struct, frozen=True):
    """An `[[accept]]` entry, which lets a slowdown or a weakening pass. It counts only in the change that adds it."""

    op: str
    reason: str
    # A pattern of the parameters of the cases that it covers. Empty means all of the operator's cases.
    where: Params
    # The largest accepted increase, by the metric's key in the manifest.
    up_to: dict[str, float]
    weakens: list[Weakness]
    # Patterns of files whose kernels may go unguarded. Such an entry has no `op`.
    paths: list[str] = []


class Unguarded(Struct, frozen=True):
    """An `[[unguarded]]` entry: patterns of files with kernels that no case here can run."""

    paths: list[str]
    reason: str


class Operator(Struct, frozen=True):
    """An `[ops.NAME]` entry: a kernel and the functions that test it, each by its import path."""

    name: str
    kernel: Callee
    reference: str | None
    # The input maker. None if each case takes its inputs from a call that a test or a script makes.
    inputs: str | None
    # A second reference, which is run in float64.
    truth: str | None = None
    # A function that judges tensors in place of the derived limits.
    comparer: str | None = None
    # A function that gives the FLOPs and the bytes of a call.
    work: str | None = None
    # Other implementations that are timed beside the kernel, by name.
    peers: dict[str, Callee] = {}
    # The arguments that the kernel is meant to write, and those that it may use as scratch, which are never compared.
    mutates: list[str] = []
    destroys: list[str] = []
    # The import paths of the project's own checks, by name.
    checks: dict[CheckName, str] = {}
    # The arguments that callers promise to pass dense, or True for all of them.
    contiguous: list[str] | bool = False
    # The arguments whose first axis is a batch of rows that must not affect each other's bits.
    batch_invariant: list[str] = []
    # The other GPUs for which every launch must compile and fit.
    targets: list[Target] = []
    # The largest tensor that callers may pass, up to which its offsets and its grid must be safe.
    max_elements: int | None = None

    def is_promised_dense(self, argument: str) -> bool:
        """Return whether the manifest promises that callers pass this argument as a contiguous tensor."""
        return self.contiguous if isinstance(self.contiguous, bool) else argument in self.contiguous


class TestFile(Struct, frozen=True):
    """One of the project's pytest files, as an entry of the manifest's `tests` selects it."""

    path: str
    # The folder in which pytest is to find the file, by its own rules. Empty if the entry names the file.
    folder: str = ""
    # More arguments for pytest, such as `-m gpu`.
    arguments: tuple[str, ...] = ()
    # Whether the calls that its tests make become cases.
    is_adopted: bool = False
    # How many GPUs of one node each of its tests gets.
    gpus: int = 1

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
        """Return the path of the test file or the script."""
        if self.member:
            return self.name.partition("::")[0]
        return shlex.split(self.name)[0]

    @property
    def member(self) -> str:
        """Return the part of the name after `FILE.py::`, which is a test or a benchmark, or "" for a whole script."""
        return self.name.partition(".py::")[2]


class Submission(Struct, frozen=True):
    """A problem's file and a candidate's, by their paths from the project's root, as `verify` puts them together."""

    reference: str
    # Empty if the reference is to take the candidate's place.
    candidate: str
    form: Form
    # The arguments of `generate_input`, or the constants to replace in KernelBench's files.
    parameters: Params = {}
    import_folders: tuple[str, ...] = ()
    allows_torch: bool = False
    # Whether the case is there to be timed, and not to be varied.
    is_benchmark: bool = False
    # How long one call may take in Triton's interpreter, by its estimate.
    interpreter_seconds: float = math.inf


class Case(Struct, frozen=True):
    """One operator with one set of parameter values, and for a perf case, one mode."""

    id: str
    kind: Kind
    operator: Operator
    params: Params
    mode: Mode | None = None
    # Whether the manifest left `modes` out, so that the case exists only if the operator has gradients.
    mode_is_implied: bool = False
    # The parameter that goes on the x axis of the case's chart.
    axis: str | None = None
    # The kinds of device on which the case may run.
    devices: list[Device] = []
    tier: Tier = "default"
    requires: list[Requirements] = []
    # Whether TF32 is allowed, in torch and in the limits.
    tf32: bool = False
    # What the gradients that are passed to the backward pass hold.
    grad_output: Literal["random", "ones"] = "random"
    # The axes whose value was drawn from a range.
    ranges: dict[str, Range] = {}
    # The entries of the operator's `xfail`, `waive` and `loosen` that match this case.
    xfail: list[Allowance] = []
    waive: list[Allowance] = []
    loosen: list[Allowance] = []
    # The manifest's relative thresholds, which replace the default ones.
    thresholds: dict[MetricName, float] = {}
    # Set if the case is one of the project's own pytest files.
    test_file: TestFile | None = None
    # Set if the case is a call that was found in an adopted file or a benchmark. Its `params` describe that call.
    found_in: Caller | None = None
    # Set if the case is one of `verify`.
    submission: Submission | None = None
    # A 16-bit type whose rounding the kernel is entitled to, although its inputs are wider.
    precision: Precision | None = None

    @property
    def is_adopted(self) -> bool:
        """Return whether the case's inputs are taken from a call in an existing test or script, not generated."""
        return self.operator.inputs is None

    @property
    def is_adopted_file(self) -> bool:
        """Return whether the case is a pytest file whose calls of operators become further cases."""
        return self.test_file is not None and self.test_file.is_adopted

    def find_waiver(self, check: CheckName, device: Device) -> Allowance | None:
        """Return the manifest's entry that waives a check of this case on a device, if there is one."""
        return next((waiver for waiver in self.waive if waiver.check == check and device in waiver.devices), None)

    @property
    def gpus(self) -> int:
        """Return how many GPUs of one node the case needs."""
        return self.test_file.gpus if self.test_file else 1

    @property
    def caller(self) -> Caller:
        """Return the existing test or script from whose call of the operator this case takes its inputs.

        It is where the call was found, or for a case that is written out in the manifest, the one that its `params`
        name.
        """
        if self.found_in:
            return self.found_in
        if "program" in self.params:
            return Caller(self.params["program"], is_script=True)
        return Caller(self.params["test"], call=self.params.get("call", 1))

    @property
    def has_reference(self) -> bool:
        """Return whether the case's values can be checked against a reference.

        A script's call never can: the script shows how the kernel is called, but not how the reference would be.
        """
        return self.operator.reference is not None and not (self.is_adopted and self.caller.is_script)


def without_reference(case: Case) -> Case:
    """Return a copy of a case whose operator has nothing to compare against, so that only a kernel's own results count.

    Its reference function, its `truth` (a second reference, run in float64) and its custom comparer are all removed.
    """
    return replace(case, operator=replace(case.operator, reference=None, truth=None, comparer=None))


def without_hardware_requirements(case: Case) -> Case:
    """Return a copy of a case that requires only its version of Triton, so that a CPU does not skip it."""
    return replace(case, requires=[Requirements(triton=needs.triton) for needs in case.requires])


def make_submitted_case(name: str, submission: Submission) -> Case:
    """Return the case of a candidate. Its operator's paths name the parts of its problem, and not modules."""
    operator = Operator(
        name,
        Callee("candidate"),
        "reference",
        "inputs",
        peers={"eager": Callee("eager"), "compiled": Callee("compiled")},
        # GPU MODE passes a buffer for the output among the data, and gives each call a copy.
        destroys=["data"] if submission.form == "GPU MODE" else [],
    )
    return Case(name, "correctness", operator, {}, submission=submission)


def with_precision(case: Case, precision: Precision | None) -> Case:
    """Return a copy of a case that is judged by the limits of a narrower type."""
    if precision == "tf32":
        return replace(case, tf32=True)
    return replace(case, precision=precision)


def matches_pattern(rule: Params, params: Params) -> bool:
    """Return whether a case's parameters match `rule`, a filter from the manifest's `where` or `exclude`.

    `rule` maps some parameter names to lists. Each such parameter must be an element of its list, or equal the whole
    list.
    """
    for name, values in rule.items():
        if name not in params or (params[name] not in values and params[name] != values):
            return False
    return True


def argument_of(name: str) -> str:
    """Return the name of the argument that holds a tensor: `caches` for `caches[0].keys`."""
    return re.split(r"[.\[]", name)[0]


def rename_arguments(values: Mapping[str, T], renamed: Mapping[str, str]) -> dict[str, T]:
    """Return a copy of `values`, a mapping by tensor name, with arguments renamed by the old-to-new map `renamed`.

    A key that only starts with an argument's name keeps its ending, as for a part (`caches[0].keys`) or a gradient.
    """
    result = {}
    for name, value in values.items():
        argument = argument_of(name)
        result[renamed.get(argument, argument) + name.removeprefix(argument)] = value
    return result


def is_dtype_key(key: str) -> bool:
    """Return whether a parameter's name says that its value is a dtype."""
    return key == "dtype" or key.endswith("_dtype")
