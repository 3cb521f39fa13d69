"""What the driver, the supervisors and the worker processes say to each other."""

from typing import Literal

from msgspec import Struct

from .case import Case, CheckName, Device
from .measurement import Conditions, GpuKernel, Target
from .result import Result
from .run import Ceilings, Environment

Party = Literal["kernel", "reference", "input maker", "comparer", "work function", "kernelgate"]
Action = Literal[
    "check",  # run the checks
    "verify",  # check only the accuracy, of a perf case
    "measure",
    "turn",  # measure briefly; a gate takes many
    "warm",  # only compile
    "sample",  # take a few values of the output
    "fingerprint",  # only make the inputs
    "ceilings",  # measure the GPU itself; the case is not run
    "launches",  # describe the Triton kernels of one call
    "compile",  # compile recorded launches for a target, without a GPU
]


class Tree(Struct, frozen=True):
    """A copy of the project that a worker imports from."""

    root: str
    pythonpath: tuple[str, ...]
    # For a base revision: the work tree that it is a revision of, from which nothing may be imported.
    stands_in_for: str | None = None
    # None: the supervisor's own.
    python: str | None = None

    @property
    def needs_its_own_process(self) -> bool:
        return bool(self.stands_in_for or self.python)


class Launch(Struct, frozen=True):
    tree: Tree
    device: Device
    sanitize: bool = False
    # The model of a GPU that is leased although the cases run on its host's CPU.
    beside: str | None = None
    # On a CPU, Triton either interprets or compiles.
    interpreted: bool = True


class Task(Struct, frozen=True, tag=True):
    case: Case
    action: Action
    seed: int
    peer: str | None = None
    # None: all of them.
    checks: list[CheckName] | None = None
    # A folder for the tensors of a failure.
    dump: str | None = None
    # Autotune choices to keep, as in `Measurement.tuned`.
    tuned: dict[str, str] = {}
    launches: list[bytes] = []
    target: Target | None = None


class Ready(Struct, frozen=True, tag=True):
    environment: Environment


class Acting(Struct, frozen=True):
    """Noted before foreign code runs, so that a crash or a hang is laid at the right door."""

    party: Party
    check: CheckName | None = None
    circumstance: str = ""

    @property
    def preamble(self) -> str:
        """Begins a message about anything but an ordinary call."""
        unusual = self.circumstance or (self.check not in (None, "accuracy") and f"in the {self.check} check")
        return f"{unusual}, " if unusual else ""


class Reply(Struct, frozen=True, tag=True):
    result: Result
    environment: Environment
    trouble: Literal["out of memory", "bad manifest", "no gradients", "wrong tree", "killed"] | None = None
    # The process cannot be trusted with another case.
    poisoned: bool = False
    output_sample: dict[str, list[float]] = {}
    fingerprint: dict[str, str] = {}
    tuned: dict[str, str] = {}
    kernels: list[GpuKernel] = []
    conditions: Conditions | None = None
    ceilings: Ceilings | None = None
    # Recorded under the interpreter, for a task that compiles them.
    launches: list[bytes] = []
    # For the run's notes.
    remarks: list[str] = []
