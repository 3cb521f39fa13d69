"""Keeps track of whose code is running, so that a fault is reported as theirs."""

import re
import traceback
import unittest
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from ..records.requests import Acting, Party
from ..records.result import CheckVerdict, Reason

# The worker process adds one that tells its supervisor, who outlives a crash.
listeners: list[Callable[[Acting], None]] = []
# Each gives the reason for which an exception of the kernel's is this machine's doing, if it is.
excuses: list[Callable[[BaseException], str | None]] = []
# Each is told +1 when compiling begins, and -1 when it ends.
compile_listeners: list[Callable[[int], None]] = []
_under_way = Acting("kernelgate")
# Whose code has called whose, the outermost first.
_parties: list[Party] = []
# What differs between two raisings of one exception: folders, addresses and numbers.
_INCIDENTAL = re.compile(r"(/[^\s/'\"]+)+/|0x[0-9a-f]+|[-+]?\d[\d.,]*(e[-+]?\d+)?")

_PLATFORM = Path(__file__).parents[1]
# Waits for the device of the case at hand.
_synchronize: Callable[[], None] = lambda: None  # noqa: E731


class Skip(Exception):
    """The case cannot be run faithfully here."""

    def __init__(self, message: str, reason: Reason = Reason.UNSUPPORTED) -> None:
        super().__init__(message)
        self.reason = reason


class TooLarge(Skip):
    """A case that kernelgate made up or picked would take too much time or memory."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Reason.TOO_LARGE)


class TimeLimit(TimeoutError):
    """--timeout has run out in the driver's own process, which cannot be killed as a worker can."""


class Unmeasurable(Exception):
    """kernelgate's own instruments failed, which says nothing about the kernel."""


class BadManifest(Exception):
    """The manifest names something that the project's code does not have."""


class Opaque(Exception):
    """A result is of a type that kernelgate cannot look into, so it cannot be judged."""


class Raised(Exception):
    """A party's code raised the exception that is this one's cause."""

    def __init__(self, party: Party, error: BaseException) -> None:
        super().__init__(f"the {party} raised {describe(error)}")
        self.party, self.error = party, error
        self.during = replace(_under_way, party=party)

    @property
    def verdict(self) -> CheckVerdict:
        # A package that is not installed says nothing about the kernel.
        return "failed" if self.party == "kernel" and not isinstance(self.error, ModuleNotFoundError) else "error"

    @property
    def out_of_memory(self) -> bool:
        return isinstance(self.error, torch.OutOfMemoryError | MemoryError) or "error: out of memory" in str(self)

    @property
    def timed_out(self) -> bool:
        return isinstance(self.error, TimeoutError)

    @property
    def is_from_a_library(self) -> bool:
        """Whether an installed package raised it, as one does on a machine that lacks a compiler or a driver."""
        frames = traceback.extract_tb(self.error.__traceback__)
        return bool(frames) and "-packages/" in frames[-1].filename

    @property
    def rules_out(self) -> str:
        """The variation of the inputs that the reference refused, if it left the device unusable in doing so."""
        return "" if context_works() else self.during.refusable

    @property
    def ends_the_case(self) -> bool:
        """Whether no further call could be trusted, or would find memory."""
        return self.out_of_memory or not context_works()


@contextmanager
def acting(party: Party) -> Iterator[None]:
    """Run a party's code, and raise whatever goes wrong in it as that party's."""
    _parties.append(party)
    _announce(party)
    try:
        yield
        # A GPU reports a fault at the next synchronisation, which must not be in someone else's code.
        _synchronize()
    except (Skip, BadManifest, Opaque, Raised, Unmeasurable):
        raise
    except (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest) as skipped:  # lifted from a test file
        cause = Reason.REFERENCE_SKIPPED if party == "reference" else Reason.SKIPPED_BY_PROJECT
        raise Skip(f"the {party} skipped it: {skipped}", cause) from None
    except (Exception, SystemExit, pytest.fail.Exception) as error:
        for excuse in excuses if party == "kernel" and not _under_way.is_importing else []:
            if reason := excuse(error):
                raise Skip(reason, Reason.NEEDS_GPU) from error
        raise Raised(party, error) from error
    finally:
        _parties.pop()
        _announce("kernelgate")


def is_calling_the_kernel() -> bool:
    """Whether a call of the kernel is under way that is kernelgate's own, and not one of a test that gives inputs."""
    return _parties[-1:] == ["kernel"] and "input maker" not in _parties and not _under_way.is_importing


@contextmanager
def during(**context: str | bool) -> Iterator[None]:
    """Set the fields of `Acting` that an exception or a crash is reported with."""
    global _under_way
    before, _under_way = _under_way, replace(_under_way, **context)
    try:
        yield
    finally:
        _under_way = before


@contextmanager
def compiling() -> Iterator[None]:
    """Count the time inside against the limit for compiling, and not against that for a call."""
    for listener in compile_listeners:
        listener(+1)
    try:
        yield
    finally:
        for listener in compile_listeners:
            listener(-1)


def announce_kernel(circumstance: str) -> None:
    """Name a circumstance from inside the kernel's call. It holds until the enclosing `during` ends."""
    global _under_way
    _under_way = replace(_under_way, circumstance=circumstance)
    _announce("kernel")


def begin_another_call() -> None:
    """Say, inside `acting`, that the party's code is called again. The time limit is for one call."""
    _announce(_parties[-1] if _parties else "kernel")


def wait_with(synchronize: Callable[[], None]) -> None:
    global _synchronize
    _synchronize = synchronize


def synchronize() -> None:
    _synchronize()


def context_works() -> bool:
    """Whether the device still answers. After an illegal address, every later call in the process fails."""
    try:
        _synchronize()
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


def signature_of(error: BaseException) -> str:
    """Say which exception this is, in words that two revisions share if they fail in the same way."""
    for _ in range(100):  # a chain of causes can be a circle
        error = error.__cause__ or error
    words = str(error).strip().partition("\n")[0][:200]
    if not words and (frames := traceback.extract_tb(error.__traceback__)):  # as of a bare `assert`
        words = frames[-1].line or ""
    return f"{type(error).__name__}: {_INCIDENTAL.sub('', words)}"


def _announce(party: Party) -> None:
    for listener in listeners:
        listener(replace(_under_way, party=party))
