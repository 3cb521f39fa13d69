"""What the interpreter has done in this process, and what it could not do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from ....harness.blame import Skip
from ....records.result import Reason


@dataclass
class Log:
    launches: int = 0
    seconds: float = 0.0
    # Kept here as well as raised, because the interpreter and some wrappers swallow or wrap exceptions.
    unfaithful: str | None = None
    # A float32 `tl.dot` left its precision to the GPU, so there is no one way to imitate it.
    default_precision_dot: bool = False
    # A `tl.dot` asked for TF32.
    tf32_dot: bool = False
    # While somebody asks for them: the file, line and column of each statement that kernels have run.
    statements: set[tuple[str, int, int]] | None = None
    # A fault is planted, so that the files no longer say what the kernels do.
    is_mutant: bool = False


log = Log()


def give_up(reason: str) -> NoReturn:
    """Skip the case, or the check, that is under way."""
    log.unfaithful = f"{reason}; this needs a GPU"
    raise Skip(log.unfaithful, Reason.NEEDS_GPU)


def refusal(reason: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        give_up(reason)

    return refuse
