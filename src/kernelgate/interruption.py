"""Turns SIGINT, SIGTERM and SIGHUP into one KeyboardInterrupt, so that a cancelled run can write its report."""

import ctypes
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1
_has_come = _is_held_back = False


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
    """Raise for the first signal only: CI and nox send several, which would cut the report short."""
    global _has_come
    is_first, _has_come = not _has_come, True
    if is_first and not _is_held_back:
        raise KeyboardInterrupt


def end_with_parent() -> None:
    """Have the system end this process with its parent, since a hanging kernel would never notice."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
