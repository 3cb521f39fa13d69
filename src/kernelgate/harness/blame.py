"""Tracks whose code is running, so that an exception, a crash or a hang is blamed on the right party.

A party is the kernel, the reference, the input maker, another of the project's functions, or kernelgate itself.
"""

import re
import traceback
import unittest
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from msgspec import structs
from msgspec.structs import replace

from ..records.case import SHORTCUTS_CHECK
from ..records.faults import FaultKind, describe_fault
from ..records.requests import BlameContext, Party
from ..records.result import CheckVerdict, Finding, Reason
from ..shortening import shorten
from .refusal import is_deliberate_rejection

# Each is called whenever a party's code begins or ends. A worker process adds one that tells its supervisor, which
# outlives a crash.
party_listeners: list[Callable[[BlameContext], None]] = []
# Each takes an exception of the kernel's, and returns a reason to skip the case if this machine is what caused it.
skip_reason_finders: list[Callable[[BaseException], str | None]] = []
# Each is called with +1 when compiling begins, and with -1 when it ends.
compile_listeners: list[Callable[[int], None]] = []

_KERNELGATE_FOLDER = Path(__file__).parents[1]
# What differs between two raisings of one exception: folders, addresses and numbers.
_INCIDENTAL_DETAILS = re.compile(r"(/[^\s/'\"]+)+/|0x[0-9a-f]+|[-+]?\d[\d.,]*(e[-+]?\d+)?")
# Only torch's allocator raises an exception of a type of its own. Other libraries have these words or status codes.
_OUT_OF_MEMORY = re.compile(
    r"out[ _]of[ _]memory|OutOfMemory|cudaErrorMemoryAllocation|_ALLOC(ATION)?_FAILED|bad_alloc"
    r"|can(no|')t allocate memory|not enough memory",
    re.IGNORECASE,
)
_MAX_EXCEPTION_TEXT = 300
_MAX_DESCRIPTION = 2000
# Limits on following a chain of causes, which can be a circle.
_MAX_CAUSES, _MAX_FRAMES = 100, 2000

# What an exception or a crash would be reported with at present.
_context = BlameContext("kernelgate")
# Whose code has called whose, the outermost first.
_party_stack: list[Party] = []
# Waits for the device of the current case.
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


class Shortcut(Exception):
    """The kernel has been caught at a way of seeming quicker than it is. This is raised as the kernel's own error."""

    def __init__(self, kind: FaultKind, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind

    def as_finding(self) -> Finding:
        """Return the failed finding that reports this shortcut."""
        message = describe_fault(self.kind, "", str(self))
        return Finding(SHORTCUTS_CHECK, "failed", message, kind=self.kind, severity={self.kind: 1})


class TimeLimitExceeded(TimeoutError):
    """--timeout has run out in the driver's own process, which cannot be killed as a worker can."""


class Unmeasurable(Exception):
    """kernelgate's own instruments failed, which says nothing about the kernel."""


class BadManifest(Exception):
    """The manifest names something that the project's code does not have."""


class OpaqueResult(Exception):
    """A result is of a type that kernelgate cannot look into, so it cannot be judged."""


class ProjectError(Exception):
    """Wraps `error`, an exception from the project's code, with the party that raised it and what was under way."""

    def __init__(self, party: Party, error: BaseException) -> None:
        super().__init__(f"the {party} raised {describe_exception(error)}")
        self.party = party
        self.error = error
        self.context = replace(_context, party=party)

    @property
    def verdict(self) -> CheckVerdict:
        """Return "failed" if the exception is the kernel's fault, and "error" if it says nothing about the kernel."""
        is_missing_package = isinstance(self.error, ModuleNotFoundError)
        return "failed" if self.party == "kernel" and not is_missing_package else "error"

    @property
    def is_out_of_memory(self) -> bool:
        """Return whether the exception means that the device or the host ran out of memory."""
        return is_out_of_memory(self.error)

    @property
    def is_timeout(self) -> bool:
        """Return whether the exception means that a time limit ran out."""
        return isinstance(self.error, TimeoutError)

    @property
    def is_from_a_library(self) -> bool:
        """Return whether an installed package raised the exception, as one does without a compiler or driver."""
        frames = traceback.extract_tb(self.error.__traceback__)
        return bool(frames) and "-packages/" in frames[-1].filename

    @property
    def fatal_variation(self) -> str:
        """Return the name of the altered inputs on which the reference left the device unusable, or else "".

        Checks call the reference on altered inputs, and give each alteration a name. A retry can then leave that one
        out.
        """
        return "" if is_device_working() else self.context.variation_to_rule_out

    @property
    def is_fatal(self) -> bool:
        """Return whether the case cannot go on after the exception, as memory ran out or the device is unusable."""
        return self.is_out_of_memory or not is_device_working()


@contextmanager
def running_code_of(party: Party) -> Iterator[None]:
    """Run the block as the code of `party`, such as "kernel" or "reference", so that its failures are blamed on it.

    An exception from the block is wrapped in a ProjectError that names the party. A skip by pytest or unittest becomes
    a Skip, as does an exception of the kernel's that only this machine caused.
    """
    _party_stack.append(party)
    _notify_listeners(party)
    try:
        yield
        # A GPU reports a fault at the next synchronisation, which must not be in someone else's code.
        _synchronize()
    except (Skip, BadManifest, OpaqueResult, ProjectError, Unmeasurable):
        raise
    except (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest) as skipped:  # lifted from a test file
        cause = Reason.REFERENCE_SKIPPED if party == "reference" else Reason.SKIPPED_BY_PROJECT
        raise Skip(f"the {party} skipped it: {skipped}", cause) from None
    except (Exception, SystemExit, pytest.fail.Exception) as error:
        if party == "kernel" and not _context.is_importing:
            for find_skip_reason in skip_reason_finders:
                if reason := find_skip_reason(error):
                    raise Skip(reason, Reason.NEEDS_GPU) from error
        raise ProjectError(party, error) from error
    finally:
        _party_stack.pop()
        _notify_listeners("kernelgate")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an exception, or one that caused it, says that the device or the host ran out of memory."""
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSES):
        if cause is None or isinstance(cause, AssertionError):  # a test's message may quote anything
            break
        if isinstance(cause, torch.OutOfMemoryError | MemoryError) or _OUT_OF_MEMORY.search(str(cause)):
            return True
        cause = cause.__cause__
    return False


def is_calling_the_kernel() -> bool:
    """Return whether the code that runs now is the kernel under test, in a call that kernelgate itself made.

    That excludes the import of the kernel, and a call by one of the project's tests that is run to supply inputs.
    """
    return _party_stack[-1:] == ["kernel"] and "input maker" not in _party_stack and not _context.is_importing


@contextmanager
def error_context(**context: str | bool) -> Iterator[None]:
    """Attach these details to the report of any exception or crash that happens inside the block.

    For example, `check` names the check that is running, and `circumstance` says what is being tried.
    """
    global _context
    previous = _context
    _context = replace(_context, **context)
    try:
        yield
    finally:
        _context = previous


@contextmanager
def marked_as_compiling() -> Iterator[None]:
    """Count the time inside the block against the time limit for compiling, and not against that for a call."""
    for listener in compile_listeners:
        listener(+1)
    try:
        yield
    finally:
        for listener in compile_listeners:
            listener(-1)


def announce_kernel_call(circumstance: str) -> None:
    """Blame a crash from now on on the kernel, and report it with `circumstance`, such as the config that is tried.

    Call this from inside the kernel's call. The circumstance holds until the enclosing `error_context` ends.
    """
    global _context
    _context = replace(_context, circumstance=circumstance)
    _notify_listeners("kernel")


def restart_time_limit() -> None:
    """Restart the time limit, which is for one call, since a kernel, reference or input maker is called again."""
    _notify_listeners(_party_stack[-1] if _party_stack else "kernel")


def set_synchronizer(synchronize: Callable[[], None]) -> None:
    """Set the function with which this module waits for the device."""
    global _synchronize
    _synchronize = synchronize


def synchronize() -> None:
    """Wait until the current case's device has finished its queued work."""
    _synchronize()


def is_device_working() -> bool:
    """Return whether the device still answers. After an illegal address, every later call in the process fails."""
    try:
        _synchronize()
    except RuntimeError:
        return False
    return True


def describe_exception(error: BaseException) -> str:
    """Return an exception's type and message, with the innermost line of the project's code that it passed through."""
    text = shorten(_describe_reason_first(error), _MAX_DESCRIPTION)
    text = text.encode(errors="backslashreplace").decode()  # a lone surrogate cannot be sent or stored
    return add_project_line(text, error)


def add_project_line(text: str, error: BaseException) -> str:
    """Append to a text the innermost line of the project's code that an exception or its causes passed through."""
    root = Path.cwd()
    for frame in reversed(_extract_frames_with_causes(error)):
        file = Path(frame.filename)
        is_third_party = file.is_relative_to(_KERNELGATE_FOLDER) or "site-packages" in file.parts
        if file.is_relative_to(root) and not is_third_party:
            return f"{text}\n  at {file.relative_to(root)}:{frame.lineno}, in {frame.name}"
    return text


def _describe_reason_first(error: BaseException) -> str:
    """Return an exception's type and message, with the reason on the first line, which is all that a summary shows.

    Triton wraps an error in a kernel once for each function that it passes, and its compiler quotes the source first.
    """
    cause = error
    for _ in range(_MAX_CAUSES):
        if hasattr(cause, "error_message") and cause.__cause__:
            cause = cause.__cause__
    reason = str(getattr(cause, "error_message", None) or cause).strip()
    text = f"{type(cause).__name__}: {reason}".removesuffix(": ")
    if hasattr(error, "error_message") and hasattr(error, "src"):
        return f"{text}\n{str(error).removesuffix(reason).strip()}"
    return text


def add_exception(finding: Finding, error: BaseException) -> Finding:
    """Return a copy of a finding that records an exception's type, its first line, and whether it is a refusal."""
    first_line = str(error).strip().partition("\n")[0]
    text = shorten(first_line.encode(errors="backslashreplace").decode(), _MAX_EXCEPTION_TEXT)
    is_refusal = is_deliberate_rejection(error)
    return structs.replace(finding, exception=type(error).__name__, exception_text=text, is_refusal=is_refusal)


def exception_signature(error: BaseException) -> str:
    """Return the type and first line of an exception's root cause, without paths, addresses or numbers.

    Two revisions that fail in the same way give the same signature.
    """
    for _ in range(_MAX_CAUSES):
        error = error.__cause__ or error
    first_line = str(error).strip().partition("\n")[0][:200]
    if not first_line:  # as with a bare `assert`
        frames = traceback.extract_tb(error.__traceback__)
        if frames:
            first_line = frames[-1].line or ""
    return f"{type(error).__name__}: {_INCIDENTAL_DETAILS.sub('', first_line)}"


def _extract_frames_with_causes(error: BaseException) -> list[traceback.FrameSummary]:
    """Return the frames of an exception's traceback, followed by those of each of its causes."""
    frames: list[traceback.FrameSummary] = []
    cause: BaseException | None = error
    while cause is not None and len(frames) < _MAX_FRAMES:
        frames += traceback.extract_tb(cause.__traceback__)
        cause = cause.__cause__
    return frames


def _notify_listeners(party: Party) -> None:
    """Call each registered callback with `party`, whose code is now running, and the details to report if it crashes.

    The party is a name such as "kernel" or "reference". The details include the check that is running.
    """
    for listener in party_listeners:
        listener(replace(_context, party=party))
