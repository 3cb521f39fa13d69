"""Records what Triton's interpreter has done in this process, and skips a case for what it cannot do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from ....harness.blame import Skip
from ....records.result import Reason


@dataclass
class InterpreterLog:
    """The state that the patched interpreter shares with the rest of the process."""

    launches: int = 0
    seconds: float = 0.0
    # Why the interpreter could not run a kernel as a GPU would. It is kept here as well as raised, because the
    # interpreter and some wrappers swallow or wrap exceptions.
    unsupported_reason: str | None = None
    # A float32 `tl.dot` left its precision to the GPU, so there is no one way to imitate it.
    default_precision_dot: bool = False
    # A `tl.dot` asked for TF32.
    tf32_dot: bool = False
    # The file, line and column of each statement that kernels have run. None while nobody collects them.
    statements: set[tuple[str, int, int]] | None = None
    # A mutation is applied, so the source files no longer say what the kernels do.
    is_mutant: bool = False


log = InterpreterLog()


def skip_as_unsupported(reason: str) -> NoReturn:
    """Raise Skip to skip the running test case or check, since Triton's interpreter cannot run it and it needs a GPU.

    The reason is also stored, in case the code in between swallows the exception.
    """
    log.unsupported_reason = f"{reason}; this needs a GPU"
    raise Skip(log.unsupported_reason, Reason.NEEDS_GPU)


def make_skipping_stub(reason: str) -> Callable[..., NoReturn]:
    """Return a function that takes any arguments, and skips the case as needing a GPU for this reason."""

    def skip_case(*_: Any, **__: Any) -> NoReturn:
        """Raise Skip, because the kernel used something that needs a GPU."""
        skip_as_unsupported(reason)

    return skip_case
