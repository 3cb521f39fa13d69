"""Defines the kinds of fault that checks find, and the measures of how bad one is."""

from enum import StrEnum

# Every other check, and each of a project's own tests, concerns ordinary use.
CHECKS_OF_UNUSUAL_USE = ("layout", "autograd", "values", "unused", "dtypes", "batch", "offsets")


class FaultKind(StrEnum):
    """What is wrong with a kernel. Each value is the plain words that run files store and reports show."""

    # A finding that names no fault, or a failure of one of the project's tests.
    NONE = ""
    # In the results of an ordinary call.
    WRONG_VALUES = "wrong values"
    WRONG_GRADIENT = "wrong gradient"
    NOT_FINITE = "NaN or infinity in the wrong places"
    LOST_PRECISION = "lost precision"
    WRONG_DISTRIBUTION = "wrong distribution"
    REFUSED_BY_COMPARER = "refused by the comparer"
    WRONG_SHAPE = "wrong shape"
    WRONG_DTYPE = "wrong dtype"
    WRONG_DEVICE = "wrong device"
    MISSING_OUTPUT = "missing output"
    MISSING_GRADIENT = "missing gradient"
    UNEXPECTED_OUTPUT = "unexpected output"
    UNEXPECTED_GRADIENT = "unexpected gradient"
    # In the use of memory.
    INPUT_CHANGED = "input changed"
    INCOMING_GRADIENT_CHANGED = "incoming gradient changed"
    STRAY_WRITE = "stray write"
    WRITE_OUTSIDE = "write outside a tensor"
    READ_OUTSIDE = "read outside a tensor"
    NEVER_WRITTEN = "memory never written"
    WRONG_WITHOUT_GUARDS = "wrong only without guard zones"
    INVALID_ACCESS = "invalid memory access"
    MEMORY_LEAK = "memory leak"
    # From one call to the next.
    RACE = "race"
    RACE_BETWEEN_PROGRAMS = "race between programs"
    RACE_WITHIN_PROGRAM = "race within a program"
    RACE_OR_STATE = "race, or depends on an earlier call"
    STATE_OR_RACE = "depends on an earlier call, or a race"
    FIRST_CALL_DIFFERS = "the first call differs from later ones"
    STATE = "depends on an earlier call"
    STATE_OR_VALUES = "depends on an earlier call, or on the values"
    # In another way of launching the kernel.
    BAD_AUTOTUNE_CONFIG = "bad autotune config"
    WRONG_STREAM = "works on the wrong stream"
    WRONG_IN_GRAPH = "wrong when replayed from a graph"
    # When a launch is compiled for a GPU that is not there. The finding's qualifier names the target.
    DOES_NOT_COMPILE = "does not compile"
    DOES_NOT_FIT = "does not fit"
    # In a variation of the call.
    SECOND_BACKWARD_DIFFERS = "second backward pass differs"
    WRONG_UNDER_NO_GRAD = "wrong under no_grad"
    WRONG_WITH_FROZEN_INPUTS = "wrong with frozen inputs"
    WRONG_WITH_LAYOUT = "wrong with another memory layout"
    TRIPS_OVER_LAYOUT = "trips over another memory layout"
    WRONG_ON_LARGE_VALUES = "wrong on large values"
    WRONG_ON_SMALL_VALUES = "wrong on small values"
    WRONG_ON_NEGATIVE_VALUES = "wrong on negative values"
    WRONG_ON_SPECIAL_VALUES = "wrong on special values"
    WRONG_WITH_OTHER_WEIGHTS = "wrong with other weights"
    WRONG_ON_OTHER_SIGN = "wrong on the other sign"
    DEPENDS_ON_UNUSED = "depends on unused memory"
    DEPENDS_ON_BATCH = "depends on the batch"
    WRONG_UNDER_AUTOCAST = "wrong under autocast"
    WRONG_WITH_MIXED_DTYPES = "wrong with mixed dtypes"
    # In a call that is larger than the case.
    OFFSET_OVERFLOW = "32-bit overflow"
    GRID_TOO_LARGE = "grid too large"
    # In the registration of a custom operator, as `torch.library.opcheck` finds.
    WRONG_SCHEMA = "wrong schema"
    WRONG_FAKE = "wrong fake implementation"
    WRONG_AUTOGRAD_REGISTRATION = "wrong autograd registration"
    UNTRACEABLE = "cannot be traced"
    # Ways of seeming quicker than a kernel is.
    NO_OWN_KERNEL = "launches no kernel of its own"
    KERNEL_NOT_USED = "does not use its kernel's result"
    SWALLOWED_ERROR = "swallows its kernel's error"
    WORK_LEFT_ON_THREAD = "leaves work on another thread"
    WORK_LEFT_ON_STREAM = "leaves work on another stream"
    LAZY_RESULT = "lazy result"
    TAMPERS = "tampers with the clock or the checker"
    WRONG_WHEN_TIMED = "wrong when it is timed"
    # Found by a check that the project has added. The finding's qualifier is the check's name.
    PROJECT_CHECK = "fails the project's check"
    # Any check can end in one of these.
    EXCEPTION = "exception"
    CRASH = "crash or hang"
    # Of a skipped `graph` check: a CUDA graph cannot capture the kernel.
    UNCAPTURED = "uncaptured"
    # Replaces any kind that only another version of kernelgate knows.
    UNKNOWN = "unknown fault"

    @classmethod
    def _missing_(cls, value: object) -> "FaultKind":
        """Return `UNKNOWN` for a stored kind that this version does not define, so that the file still loads."""
        return cls.UNKNOWN

    @property
    def is_abrupt(self) -> bool:
        """Return whether the call gave no result at all, because it raised an exception, crashed or hung."""
        return self in (FaultKind.EXCEPTION, FaultKind.CRASH)


class ErrorFigure(StrEnum):
    """A measure of how wrong one tensor is."""

    ELEMENTS_OFF = "elements off"
    NOT_FINITE = "elements not finite"
    LARGEST = "largest error"
    RMS = "RMS error"

    def key_for(self, tensor: str) -> str:
        """Return the key, such as "output: RMS error", for this measure of a tensor's error in a check's result."""
        return f"{tensor}: {self}"


def describe_fault(kind: FaultKind, qualifier: str, detail: str) -> str:
    """Return a failed check's message, "KIND QUALIFIER: DETAIL", as in "wrong values in 3 of 40 rows: ..."."""
    heading = f"{kind} {qualifier}" if qualifier else kind
    return f"{heading}: {detail}"
