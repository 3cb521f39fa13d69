"""Turns SIGINT, SIGTERM and SIGHUP into one KeyboardInterrupt, so that a cancelled run can write its report."""

import ctypes
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1
_REPEAT_SECONDS = 0.5
_was_signalled = False
_is_deferred = False
# `signal.signal` is switched off while Ray starts, so the real function is kept here.
_set_handler = signal.signal


def install_handlers() -> None:
    """Make SIGINT, SIGTERM and SIGHUP raise KeyboardInterrupt. An ignored SIGHUP stays ignored, as `nohup` asks."""
    for number in _SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _raise_interrupt)


def was_signalled() -> bool:
    """Return whether this process has received SIGINT, SIGTERM or SIGHUP."""
    return _was_signalled


@contextmanager
def deferred() -> Iterator[None]:
    """Let the block finish without interruption, then raise KeyboardInterrupt if a signal arrived during the block."""
    global _is_deferred
    was_signalled_before = _was_signalled
    _is_deferred = True
    try:
        yield
    finally:
        _is_deferred = False
    if _was_signalled and not was_signalled_before:
        raise KeyboardInterrupt


def _raise_interrupt(*_: object) -> None:
    """Handle a signal by raising KeyboardInterrupt, unless one is already being handled or interrupts are deferred.

    CI and nox send several signals, and a second exception would cut the report short.
    """
    global _was_signalled
    _was_signalled = True
    # Python drops an exception that is raised in a finaliser or a fork's hook, so a timer calls this handler again.
    _set_handler(signal.SIGALRM, _raise_interrupt)
    signal.setitimer(signal.ITIMER_REAL, _REPEAT_SECONDS)
    error = sys.exception()
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    if not error and not _is_deferred:
        raise KeyboardInterrupt


def end_with_parent() -> None:
    """Ask Linux to kill this process when its parent dies, which a process in a hanging kernel would never notice."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
