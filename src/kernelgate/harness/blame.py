"""Keeps track of whose code is running, so that a fault is reported as theirs."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from msgspec.structs import replace

from ..records.case import CheckName
from ..records.result import CheckVerdict
from ..records.task import Acting, Party

# The worker process adds one that tells its supervisor, who outlives a crash.
listeners: list[Callable[[Acting], None]] = []
_under_way = Acting("kernelgate")

_PLATFORM = Path(__file__).parents[1]


class Skip(Exception):
    """The case cannot be run faithfully here."""


class BadManifest(Exception):
    """The manifest names something that the project's code does not have."""


class Raised(Exception):
    """A party's code raised the exception that is this one's cause."""

    def __init__(self, party: Party, error: BaseException) -> None:
        super().__init__(f"the {party} raised {describe(error)}")
        self.party, self.error = party, error
        self.during = _under_way

    @property
    def verdict(self) -> CheckVerdict:
        # A package that is not installed says nothing about the kernel.
        return "failed" if self.party == "kernel" and not isinstance(self.error, ModuleNotFoundError) else "error"

    @property
    def out_of_memory(self) -> bool:
        return isinstance(self.error, torch.OutOfMemoryError | MemoryError) or "CUDA error: out of memory" in str(self)

    @property
    def ends_the_case(self) -> bool:
        """No further call could be trusted, or would find memory."""
        return self.out_of_memory or not context_works()


@contextmanager
def acting(party: Party) -> Iterator[None]:
    _announce(party)
    try:
        yield
        # CUDA reports a fault at the next synchronisation, which must not be in someone else's code.
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except (Skip, BadManifest, Raised):
        raise
    except (Exception, SystemExit) as error:
        raise Raised(party, error) from error
    finally:
        _announce("kernelgate")


@contextmanager
def during(**context: CheckName | str) -> Iterator[None]:
    """Sets the `check` or the `circumstance` that a crash is reported with."""
    global _under_way
    before, _under_way = _under_way, replace(_under_way, **context)
    try:
        yield
    finally:
        _under_way = before


def announce_kernel(circumstance: str) -> None:
    """From inside the kernel's call. It holds until the enclosing `during` ends."""
    global _under_way
    _under_way = replace(_under_way, circumstance=circumstance)
    _announce("kernel")


def context_works() -> bool:
    """After an illegal address or a device-side assertion, every later CUDA call in the process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def describe(error: BaseException) -> str:
    """The exception, and the innermost line of the project's own code that it passed through."""
    text = f"{type(error).__name__}: {str(error).strip()[:2000]}".removesuffix(": ")
    text = text.encode(errors="backslashreplace").decode()  # a lone surrogate cannot be sent or stored
    root = Path.cwd()
    cause: BaseException | None = error
    frames: list[traceback.FrameSummary] = []
    while cause is not None and len(frames) < 2000:
        frames += traceback.extract_tb(cause.__traceback__)
        cause = cause.__cause__
    for frame in reversed(frames):
        file = Path(frame.filename)
        if file.is_relative_to(root) and not file.is_relative_to(_PLATFORM) and "site-packages" not in file.parts:
            return f"{text}\n  at {file.relative_to(root)}:{frame.lineno}, in {frame.name}"
    return text


def _announce(party: Party) -> None:
    for listener in listeners:
        listener(replace(_under_way, party=party))
