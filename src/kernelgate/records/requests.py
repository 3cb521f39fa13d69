"""What the driver asks of a worker process, and what comes back. `worker/handlers.py` has a handler for each."""

from typing import ClassVar, Generic, Literal, TypeVar, cast

from msgspec import Struct
from msgspec.structs import replace

from .adoption import Collected, Falsification, Rehearsal, SeenCall, TestOutcome, Used
from .case import Case, CheckName, Device
from .coverage import Launched, Mutation, Reach
from .measurement import Conditions, GpuKernel, Measurement, Target
from .plan import ChangedLine
from .result import Finding, Gap, Result
from .run import Ceilings, Environment
from .tree import Footprint, Tree

Answer = TypeVar("Answer")
Party = Literal["kernel", "reference", "input maker", "comparer", "work function", "project's check", "kernelgate"]


class WorkerSpec(Struct, frozen=True):
    """What kind of worker process is wanted. Requests with equal specs can share one."""

    tree: Tree
    device: Device
    sanitize: bool = False
    # The model of a GPU that is leased although the cases run on its host's CPU.
    beside: str | None = None
    # Peers are kept away from the kernels that are judged. Triton cannot both interpret and compile in one process.
    purpose: Literal["kernels", "peers", "compiling"] = "kernels"
    # Of its machine, all of which may compile.
    cores: int = 1
    # Where compiled kernels are shared.
    store: str | None = None
    # Counts the saves of a watch, since a process cannot forget the code that it has imported.
    edition: int = 0
    # Whether the command times anything.
    may_time: bool = True
    # There are more workers than cores, so each gives its core up while it waits for the device.
    is_crowded: bool = False
    # Without a GPU: whether the project's code is always told that there is one.
    has_stand_in: bool = False


class Acting(Struct, frozen=True):
    """Whose code a worker is running. It is noted beforehand, so that a crash or a hang is laid at the right door."""

    party: Party
    check: CheckName | None = None
    circumstance: str = ""
    is_importing: bool = False
    # What to do about a crash here.
    remedy: str = ""
    # Names the inputs, if kernelgate has varied them. The reference may refuse those in any way.
    variation: str = ""

    @property
    def refusable(self) -> str:
        """The variation that a fatal error here would only rule out."""
        return self.variation if self.party == "reference" else ""

    @property
    def preamble(self) -> str:
        """The start of a message about anything but an ordinary call."""
        unusual = self.circumstance or (self.check not in (None, "accuracy") and f"in the {self.check} check")
        return f"{unusual}, " if unusual else ""


class Reply(Struct, Generic[Answer], frozen=True):
    result: Result
    environment: Environment
    # None unless the request was carried out.
    answer: Answer | None = None
    # The process cannot be trusted with another case.
    poisoned: bool = False
    # Something outside the process ended it, which says nothing about the case.
    was_killed: bool = False
    # For the run's notes.
    remarks: list[str] = []
    gaps: list[Gap] = []
    # A variation of the inputs on which the reference ended the process. The request is to be repeated without it.
    rules_out: str = ""


class Request(Struct, Generic[Answer], frozen=True, tag=True):
    case: Case
    seed: int

    # For the timeline of the workers.
    activity: ClassVar[str] = "checking"

    @property
    def purpose(self) -> Literal["kernels", "peers", "compiling"]:
        return "kernels"


class Parcel(Struct, frozen=True):
    """A file of tensors on a worker's node, for another tree's worker in the same slot, which deletes it."""

    path: str
    # The receiver's name for each argument that the sender calls otherwise.
    renamed: dict[str, str] = {}


class RecordedLaunch(Struct, frozen=True):
    """A launch in Triton's interpreter, for `Compile`."""

    kernel: str
    # The first check that made it.
    check: CheckName
    # None: an argument cannot be pickled.
    record: bytes | None


class Check(Request[list[RecordedLaunch]], frozen=True):
    """Run the checks. The answer has launches only if it `records_launches`."""

    # None: all of them.
    checks: list[CheckName] | None = None
    # A folder for the tensors of a failure.
    dump: str | None = None
    # For some of the project's own checks, other source code for the module that defines each.
    sources: dict[CheckName, bytes] = {}
    # Variations of the inputs that are not to be tried again.
    ruled_out: list[str] = []
    mutation: Mutation | None = None
    records_launches: bool = False
    # Unless this is None, the result says which of these lines ran, and which kernels were launched.
    lines: list[ChangedLine] | None = None
    # Put every slice of a huge case to the reference, and not a sample of them.
    is_whole: bool = False
    # Run the checks although an earlier one fails. Where the values are wrong, compare the kernel with itself.
    ignores_failures: bool = False
    # From another tree's `MakeInputs`, in place of the case's own.
    inputs: Parcel | None = None


def again_without(request: Request[Answer], reply: Reply[Answer]) -> Request[Answer] | None:
    """Give the request to repeat, if the reply only rules a variation out."""
    if isinstance(request, Check) and reply.rules_out and reply.rules_out not in request.ruled_out:
        return cast(Request[Answer], replace(request, ruled_out=[*request.ruled_out, reply.rules_out]))
    return None


class CompileAhead(Request[None], frozen=True):
    """Run one check only so that what it launches is compiled, for another worker that is checking the case."""

    check: CheckName
    activity = "compiling"


class Cover(Request[Reach], frozen=True):
    """Call the reference and the kernel once, and note what the kernel's call reaches."""

    # While exploring: how long the interpreter may take before the case is given up.
    seconds: float | None = None


class ListMutations(Request[list[Mutation]], frozen=True):
    """Call the kernel once, and list the faults that can be planted in the Triton functions that it launches."""


class ListCode(Request[Launched], frozen=True):
    """Call the kernel once, and give what tells whether a mutation changes its compiled code."""

    mutation: Mutation | None = None


class Collect(Request[Collected], frozen=True):
    """List the tests that pytest would run with these arguments, from a folder of the project. The case is not run."""

    arguments: list[str]
    folder: str
    activity = "testing"


class TestsRun(Struct, frozen=True):
    # The node ids of all the file's tests, and the outcomes of those that were run.
    collected: list[str]
    outcomes: list[TestOutcome]
    used: Used = Used()
    # Recorded under the interpreter, for `TryCompiling`.
    launches: list[RecordedLaunch] = []
    # What kept pytest from getting as far as the file.
    complaint: str = ""

    __test__ = False


class RunTests(Request[TestsRun], frozen=True):
    """Run tests of the case's file with their own assertions. It stops after one that leaves the device unusable."""

    # None: all of them.
    tests: list[str] | None = None
    # Whether to note their calls of operators. `known` are the import paths that the manifest has for some.
    watches: bool = False
    known: list[str] = []
    falsification: Falsification | None = None
    # A test that would take Triton's interpreter longer is skipped.
    interpreter_seconds: float | None = None
    # As in `Check`.
    records_launches: bool = False
    lines: list[ChangedLine] | None = None
    activity = "testing"


class ScriptRun(Struct, frozen=True):
    calls: list[SeenCall]
    used: Used = Used()
    # Why it did not come to its end.
    trouble: str = ""


class RunScript(Request[ScriptRun], frozen=True):
    """Run the script that is the case's caller, and note its calls of operators. Nothing is timed."""

    # As in `RunTests`.
    known: list[str]
    interpreter_seconds: float
    activity = "testing"


class Rehearse(Request[Rehearsal], frozen=True):
    """Make an adopted call outside its test."""

    activity = "testing"


class Trace(Request[Footprint], frozen=True):
    """Import the operator's functions, and find what the case uses of the project."""

    # Whether to call them once, or only to follow what they refer to.
    runs: bool = True
    activity = "tracing"


class Fingerprint(Request[dict[str, str]], frozen=True):
    """Make the inputs, and give a digest of each."""


class DigestOutputs(Request[str], frozen=True):
    """Call the kernel, and give a digest of every bit of its outputs and gradients."""

    # As in `Check`.
    lines: list[ChangedLine] | None = None


class MakeInputs(Request[Parcel], frozen=True):
    """Make the inputs, for another tree's kernel."""


class Observe(Request[Parcel], frozen=True):
    """Call the kernel, and give its inputs and results for another tree to judge."""

    # As in `Check`.
    inputs: Parcel | None = None


class Judge(Request[None], frozen=True):
    """Judge what `Observe` gave by this tree's reference and comparer, or without a reference, by its kernel."""

    observed: Parcel


class OutputSample(Struct, frozen=True):
    # As from `DigestOutputs`.
    outputs: str
    # Autotune choices, as in `Measurement.tuned`.
    tuned: dict[str, str] = {}
    # A digest of the compiled code, launches and arguments. Empty if some of them are not known.
    device_work: str = ""


class Sample(Request[OutputSample], frozen=True):
    """Call the kernel as it will be timed, and give what tells whether two trees compute and launch the same."""

    # Autotune choices to keep.
    tuned: dict[str, str] = {}
    # As in `Check`.
    lines: list[ChangedLine] | None = None
    activity = "timing"


class Warm(Request[None], frozen=True):
    """Call the kernel or a peer, only so that it is compiled."""

    peer: str | None = None
    activity = "compiling"

    @property
    def purpose(self) -> Literal["kernels", "peers"]:
        return "peers" if self.peer else "kernels"


class Timing(Struct, frozen=True):
    """What comes with a measurement, which is itself in the result."""

    conditions: Conditions | None = None
    # Recorded under the interpreter, for `Compile`.
    launches: list[bytes] = []


class Measure(Request[Timing], frozen=True):
    """Time the kernel or a peer."""

    peer: str | None = None
    # Autotune choices to keep.
    tuned: dict[str, str] = {}
    # One of a gate's many brief turns.
    is_turn: bool = False
    activity = "timing"

    @property
    def purpose(self) -> Literal["kernels", "peers"]:
        return "peers" if self.peer else "kernels"


class Glance(Request[Measurement], frozen=True):
    """Measure what a shared device does not spoil: host time, memory and syncs. Device time is the least of a few."""

    tuned: dict[str, str] = {}
    activity = "timing"


class ListLaunches(Request[list[GpuKernel]], frozen=True):
    """Describe the Triton kernels of one call."""

    activity = "timing"


class Compile(Request[list[GpuKernel]], frozen=True):
    """Compile recorded launches for a GPU that is not there."""

    launches: list[bytes]
    target: Target
    mutation: Mutation | None = None
    activity = "compiling"

    @property
    def purpose(self) -> Literal["compiling"]:
        return "compiling"


class TryCompiling(Request[list[Finding]], frozen=True):
    """Compile a correctness case's launches for a GPU that is not there, and give a finding for each that fails."""

    launches: list[RecordedLaunch]
    target: Target
    activity = "compiling"

    @property
    def purpose(self) -> Literal["compiling"]:
        return "compiling"


class MeasureCeilings(Request[Ceilings], frozen=True):
    """Measure the device itself. The case is not run."""

    activity = "timing"
