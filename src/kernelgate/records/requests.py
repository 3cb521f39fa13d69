"""Defines the requests that the driver sends to a worker process, and the replies.

`worker/handlers.py` has a handler for each request. Neither requests nor replies are stored.
"""

from enum import IntEnum
from typing import ClassVar, Generic, Literal, TypeVar, cast

from msgspec import Struct
from msgspec.structs import replace

from .adoption import Collected, Falsification, Rehearsal, SeenCall, TestOutcome, UsedCode
from .case import Case, CheckName, Device
from .coverage import CallCoverage, CompiledCode, Mutation
from .measurement import Conditions, GpuKernel, Measurement
from .plan import ChangedLine
from .result import Finding, Gap, Reason, Result
from .run import Ceilings, Environment
from .safe_sizes import SafeSize
from .targets import DEFAULT_TARGET, Target
from .tree import Footprint, Tree

Answer = TypeVar("Answer")
# Whose code is running, in the words that messages use.
Party = Literal["kernel", "reference", "input maker", "comparer", "work function", "project's check", "kernelgate"]


class WorkerSpec(Struct, frozen=True):
    """The kind of worker process that a request needs. Requests with equal specs can share a process."""

    tree: Tree
    device: Device
    # Whether the worker runs under compute-sanitizer.
    sanitize: bool = False
    # The model of a GPU that is leased although the cases run on its host's CPU.
    leased_gpu_model: str | None = None
    # Peers are kept away from the kernels that are judged. Compiling is apart too, since Triton cannot both interpret
    # and compile in one process.
    purpose: Literal["kernels", "peers", "compiling"] = "kernels"
    # The number of cores of the worker's machine, all of which may compile.
    cores: int = 1
    # The folder or URL through which compiled kernels are shared.
    store: str | None = None
    # The number of saves that `watch` has seen. Each needs new workers, since a process cannot forget imported code.
    edition: int = 0
    # Whether the command times anything.
    may_time: bool = True
    # Whether there are more workers than cores, so that each gives its core up while it waits for the device.
    is_crowded: bool = False
    # Without a GPU: whether the project's code always sees an emulated GPU.
    emulates_gpu: bool = False
    # Without a GPU: the card whose properties the project's code is told.
    card: Target = DEFAULT_TARGET
    # The GPUs that it may use, by their index or UUID on its node. Empty if Ray has leased it none.
    gpu_ids: tuple[str, ...] = ()
    # Whether its tree is a copy that was sent to a cluster's node, which may lack files.
    is_tree_sent: bool = False
    # The id of the only case that it may run. A candidate of `verify` must not meet what another has left.
    only_case: str = ""
    # A folder on its node for the files that the workers of one lease share. Empty in the driver's own process.
    node_folder: str = ""


class BlameContext(Struct, frozen=True):
    """Whose code a worker is running, and for which check.

    It is recorded before each call, so that a crash or a hang can be blamed on the right party.
    """

    party: Party
    check: CheckName | None = None
    # A phrase that says what is unusual about the call, with which a failure's message begins.
    circumstance: str = ""
    is_importing: bool = False
    # Advice for the user, to be shown if this call crashes.
    remedy: str = ""
    # The name of the variation, if kernelgate has varied the inputs. The reference may refuse those in any way.
    variation: str = ""

    @property
    def variation_to_rule_out(self) -> str:
        """Return the name of the change made to this call's inputs, if a crash should only lead to a retry without it.

        Return "" if a crash would count as a failure. Only the reference function may refuse inputs that kernelgate
        varied.
        """
        return self.variation if self.party == "reference" else ""

    @property
    def message_prefix(self) -> str:
        """Return the start of a failure's message, such as "in the layout check, ", or "" for an ordinary call."""
        if self.circumstance:
            return f"{self.circumstance}, "
        if self.check not in (None, "accuracy"):
            return f"in the {self.check} check, "
        return ""


class StoreUse(IntEnum):
    """The most notable thing that has happened between a worker and the store of compiled kernels."""

    NONE = 0
    WROTE = 1
    WAS_REFUSED = 2
    GOT_NO_ANSWER = 3


class Reply(Struct, Generic[Answer], frozen=True):
    """A worker's response to one request."""

    result: Result
    # Where the worker runs.
    environment: Environment
    # The value that the request asked for. None unless the request was carried out.
    answer: Answer | None = None
    # Whether the process is unfit for another case, and must be replaced.
    poisoned: bool = False
    # Whether something outside the process ended it, which says nothing about the case.
    was_killed: bool = False
    # Whether the worker's machine had little memory left when it replied.
    is_host_nearly_full: bool = False
    # Sentences for the run's notes.
    remarks: list[str] = []
    gaps: list[Gap] = []
    # A variation of the inputs on which the reference ended the process. The request is to be repeated without it.
    rules_out: str = ""
    # Whether the project's own code ended the request on purpose, with a `raise`, an `assert` or a skip.
    is_refusal: bool = False
    # The card that the worker passed for. None on a GPU.
    card: Target | None = None
    # On a cluster's node: the files that the project's code tried to read in vain, by their paths from its root.
    missing_files: list[str] = []
    store_use: StoreUse = StoreUse.NONE

    @property
    def ran_out_of_memory(self) -> bool:
        """Return whether the request, or one of the tests that it ran, ran out of memory."""
        outcomes = self.answer.outcomes if isinstance(self.answer, TestsRun) else []
        return Reason.OUT_OF_MEMORY in (self.result.reason, *(outcome.finding.reason for outcome in outcomes))


class Request(Struct, Generic[Answer], frozen=True, tag=True):
    """The base class of what a worker can be asked to do. `Answer` is the type of the reply's answer."""

    case: Case
    seed: int

    # The label of this kind of request in the timeline of the workers.
    activity: ClassVar[str] = "checking"

    @property
    def purpose(self) -> Literal["kernels", "peers", "compiling"]:
        """Return the kind of worker process this request needs: by default "kernels", for the code under test."""
        return "kernels"


class TensorFile(Struct, frozen=True):
    """A file of tensors on a worker's node, for another tree's worker in the same slot, which deletes the file."""

    path: str
    # The receiver's name for each argument that has another name in the sender's tree.
    renamed: dict[str, str] = {}


class RecordedLaunch(Struct, frozen=True):
    """A kernel launch that was recorded in Triton's interpreter, so that it can be compiled for a GPU later."""

    kernel: str
    # The first check that made the launch.
    check: CheckName
    # The pickled launch. None if an argument cannot be pickled.
    record: bytes | None
    # Of an autotuner's launch: the record with each config that it can choose. `record` is the first of them.
    configs: tuple[bytes, ...] = ()
    # Whether an autotuner chose this launch's config, and could choose another.
    is_one_config: bool = False
    # Whether a caller names Triton's `OutOfResources`, and so may catch it and launch something smaller.
    may_be_retried: bool = False


class Check(Request[list[RecordedLaunch]], frozen=True):
    """Run the correctness checks on a case. The answer lists its launches if `records_launches` is set."""

    # The checks to run. None means all of them.
    checks: list[CheckName] | None = None
    # A folder in which to save the tensors of a failure.
    dump: str | None = None
    # For some of the project's own checks, source code to use in place of the module that defines the check.
    sources: dict[CheckName, bytes] = {}
    # Variations of the inputs that are not to be tried again.
    ruled_out: list[str] = []
    # A fault to plant in the kernel first.
    mutation: Mutation | None = None
    records_launches: bool = False
    # Unless this is None, the result says which of these lines ran, and which kernels were launched.
    lines: list[ChangedLine] | None = None
    # Whether to compare every slice of a huge case with the reference, and not a sample of the slices.
    is_whole: bool = False
    # Whether to go on after a check fails. Where the values are wrong, the kernel is then compared with itself.
    ignores_failures: bool = False
    # Inputs from another tree's `MakeInputs`, to use in place of the case's own.
    inputs: TensorFile | None = None


def request_without_variation(request: Request[Answer], reply: Reply[Answer]) -> Request[Answer] | None:
    """Return a copy of a `Check` request that skips the input variation on which the reference crashed.

    Return None if the reply names no new variation, so that there is nothing to repeat.
    """
    if isinstance(request, Check) and reply.rules_out and reply.rules_out not in request.ruled_out:
        return cast(Request[Answer], replace(request, ruled_out=[*request.ruled_out, reply.rules_out]))
    return None


class MakeLaunches(Request[list[RecordedLaunch]], frozen=True):
    """Call the kernel only to record its launches. The answer has those that were made, however the call ends."""

    # For how long kernels may be interpreted, if the wrapper needs their results.
    seconds: float
    records_launches: ClassVar[bool] = True
    activity = "compiling"


class FindSafeSizes(Request[list[SafeSize]], frozen=True):
    """Grow a case along each of its dimensions, until its offsets overflow or its grid is too large."""


class FindWeakness(Request[str], frozen=True):
    """Say why a wrong candidate could pass one of a problem's cases. The answer is empty if none could."""


class ShareAnswers(Request[None], frozen=True):
    """Run the reference of one of a problem's cases as these checks will, and store its results for the candidates."""

    checks: list[CheckName]


class CompileAhead(Request[None], frozen=True):
    """Run one check only to compile the kernels that it launches, for another worker that is checking the case."""

    check: CheckName
    activity = "compiling"


class MeasureCoverage(Request[CallCoverage], frozen=True):
    """Call the reference and the kernel once, and record the coverage of the kernel's call."""

    # While exploring: how long the interpreter may take before the case is given up.
    seconds: float | None = None


class ListMutations(Request[list[Mutation]], frozen=True):
    """Call the kernel once, and list the possible mutations of the Triton functions that it launches."""


class IdentifyCompiledCode(Request[CompiledCode], frozen=True):
    """Call the kernel once and identify its compiled code, to tell whether a mutation changes that code."""

    mutation: Mutation | None = None


class CollectTests(Request[Collected], frozen=True):
    """List the tests that pytest would run with these arguments, from a folder of the project. The case is not run."""

    arguments: list[str]
    folder: str
    activity = "testing"


class TestsRun(Struct, frozen=True):
    """The answer to `RunTests`."""

    # The node ids of all the file's tests, and the outcomes of those that were run.
    collected: list[str]
    outcomes: list[TestOutcome]
    used: UsedCode = UsedCode()
    # The launches that were recorded under the interpreter, for `TryCompiling`.
    launches: list[RecordedLaunch] = []
    # pytest's error message, if it stopped before it got to the file.
    complaint: str = ""

    __test__ = False


class RunTests(Request[TestsRun], frozen=True):
    """Run tests of the case's file with their own assertions. Stop after a test that leaves the device unusable."""

    # The node ids of the tests to run. None means all of them.
    tests: list[str] | None = None
    # Whether to record the tests' calls of operators.
    watches: bool = False
    # The import paths of the operators that have an entry in the manifest.
    known: list[str] = []
    # An operator whose results are to be made wrong on purpose.
    falsification: Falsification | None = None
    # A test that would take longer than this in Triton's interpreter is skipped.
    interpreter_seconds: float | None = None
    # No further test is begun once the request has taken this long.
    stop_after_seconds: float | None = None
    # As in `Check`.
    records_launches: bool = False
    lines: list[ChangedLine] | None = None
    activity = "testing"


class ScriptRun(Struct, frozen=True):
    """The answer to `RunScript`."""

    calls: list[SeenCall]
    used: UsedCode = UsedCode()
    # Why the script did not run to its end. Empty if it did.
    trouble: str = ""


class RunScript(Request[ScriptRun], frozen=True):
    """Run the script that is the case's caller, and record its calls of operators. Nothing is timed."""

    # As in `RunTests`.
    known: list[str]
    interpreter_seconds: float
    activity = "testing"


class Rehearse(Request[Rehearsal], frozen=True):
    """Repeat an adopted call outside its test, to learn what it writes and whether the test has a reference for it."""

    activity = "testing"


class TraceFootprint(Request[Footprint], frozen=True):
    """Import the operator's functions, and find which of the project's files and functions the case uses."""

    # Whether to call the functions once, or only to follow the names that they refer to.
    runs: bool = True
    activity = "tracing"


class DigestInputs(Request[dict[str, str]], frozen=True):
    """Make the case's inputs, and return a digest of each by its name."""


class DigestOutputs(Request[str], frozen=True):
    """Call the kernel, and return a digest of every bit of its outputs and gradients."""

    # As in `Check`.
    lines: list[ChangedLine] | None = None


class MakeInputs(Request[TensorFile], frozen=True):
    """Make the case's inputs, and save them in a file for another tree's kernel."""


class CaptureResults(Request[TensorFile], frozen=True):
    """Call the kernel, and save its inputs and results in a file for another tree to judge."""

    # As in `Check`.
    inputs: TensorFile | None = None


class JudgeResults(Request[None], frozen=True):
    """Judge the results that `CaptureResults` saved, by this tree's reference and comparer, or else by its kernel."""

    observed: TensorFile


class CallDigests(Struct, frozen=True):
    """The digests of one call, which show whether two trees compute and launch the same."""

    # A digest of the outputs and gradients, as from `DigestOutputs`.
    outputs: str
    # Autotune choices, as in `Measurement.tuned`.
    tuned: dict[str, str] = {}
    # A digest of the compiled code, launches and arguments. Empty if some of them are not known.
    device_work: str = ""


class DigestTimedCall(Request[CallDigests], frozen=True):
    """Call the kernel as it will be timed, and return digests of its results and of its work on the device."""

    # Autotune choices to pin, as in `Measurement.tuned`.
    tuned: dict[str, str] = {}
    # As in `Check`.
    lines: list[ChangedLine] | None = None
    activity = "timing"


class WarmUp(Request[bool], frozen=True):
    """Call the kernel or a peer once, only so that it is compiled.

    The answer is whether it has made a choice, such as an autotuner's, that a shared GPU may have spoilt.
    """

    # The name of the peer to call. None means the kernel.
    peer: str | None = None
    # Whether it goes to a process of the peers, where no kernel of the project is timed.
    is_among_peers: bool = False
    activity = "compiling"

    @property
    def purpose(self) -> Literal["kernels", "peers"]:
        """Return the kind of worker process that must run this request."""
        return "peers" if self.is_among_peers else "kernels"


class TimingDetails(Struct, frozen=True):
    """The answer to `Measure`. The measurement itself is in the reply's result."""

    conditions: Conditions | None = None
    # The launches that were recorded under the interpreter, for `Compile`.
    launches: list[bytes] = []


class Measure(Request[TimingDetails], frozen=True):
    """Time the kernel or a peer."""

    # The name of the peer to time. None means the kernel.
    peer: str | None = None
    # Autotune choices to pin, as in `Measurement.tuned`.
    tuned: dict[str, str] = {}
    # Whether this is one of a gate's many brief turns.
    is_turn: bool = False
    activity = "timing"

    @property
    def purpose(self) -> Literal["kernels", "peers"]:
        """Return the kind of worker process that must run this request: "peers" if it is for a peer, or else "kernels".

        A peer is another implementation of the operator, timed for comparison, and is kept away from the code under
        test.
        """
        return "peers" if self.peer else "kernels"


class MeasureHostCosts(Request[Measurement], frozen=True):
    """Measure host time, memory and syncs, which need no exclusive GPU. Device time is the least of a few samples."""

    # Autotune choices to pin, as in `Measurement.tuned`.
    tuned: dict[str, str] = {}
    activity = "timing"


class ListLaunches(Request[list[GpuKernel]], frozen=True):
    """Call the kernel once, and describe the Triton kernels that it launches."""

    activity = "timing"


class Compile(Request[list[GpuKernel]], frozen=True):
    """Compile recorded launches for a target without its GPU, and describe the compiled kernels."""

    launches: list[bytes]
    target: Target
    mutation: Mutation | None = None
    activity = "compiling"

    @property
    def purpose(self) -> Literal["compiling"]:
        """Return "compiling", the kind of worker process this request needs: one with Triton's interpreter off."""
        return "compiling"


class TryCompiling(Request[list[Finding]], frozen=True):
    """Compile a correctness case's launches for a target without its GPU, and return a finding for each that fails."""

    launches: list[RecordedLaunch]
    target: Target
    activity = "compiling"

    @property
    def purpose(self) -> Literal["compiling"]:
        """Return "compiling", the kind of worker process this request needs: one with Triton's interpreter off."""
        return "compiling"


class MeasureCeilings(Request[Ceilings], frozen=True):
    """Measure the device's peak bandwidth and FLOP/s. The case is not run."""

    activity = "timing"
