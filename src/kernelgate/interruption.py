"""Turns SIGINT, SIGTERM and SIGHUP into one KeyboardInterrupt, so that a cancelled run can write its report."""

import ctypes
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1
_REPEAT_SECONDS = 0.5
_has_come = _is_held_back = False
_set_handler = signal.signal  # which is switched off while Ray starts


def listen() -> None:
    """Take over the three signals. A SIGHUP that is ignored stays so, as `nohup` asks."""
    for number in _SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)


def has_come() -> bool:
    return _has_come


@contextmanager
def held_back() -> Iterator[None]:
    """Let a block finish, and only then raise for a signal that came during it."""
    global _is_held_back
    had_come, _is_held_back = _has_come, True
    try:
        yield
    finally:
        _is_held_back = False
    if _has_come and not had_come:
        raise KeyboardInterrupt


def _interrupt(*_: object) -> None:
    """Raise unless that is under way: CI and nox send several signals, which would cut the report short."""
    global _has_come
    _has_come = True
    # Python drops an exception that is raised in a finaliser or a fork's hook, so it is raised until it takes.
    _set_handler(signal.SIGALRM, _interrupt)
    signal.setitimer(signal.ITIMER_REAL, _REPEAT_SECONDS)
    error = sys.exception()
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    if not error and not _is_held_back:
        raise KeyboardInterrupt


def end_with_parent() -> None:
    """Have the system end this process with its parent, since a hanging kernel would never notice."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
