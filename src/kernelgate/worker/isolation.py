"""Runs a function in a fork of the worker, with limits on its memory and time, and returns its result.

Whatever the function breaks, caches or patches ends with the fork. A worker that has opened a GPU must not use this.
"""

import multiprocessing
import resource
import signal
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import TypeVar

import psutil

from ..harness import blame
from ..interruption import end_with_parent

T = TypeVar("T")

_POLL_SECONDS = 1
# A fork that takes this many times its limit by the clock is stuck, however busy the machine is.
_MOST_SLOWDOWN = 10


class ForkDied(Exception):
    """The fork crashed, or ran out of time."""


def call_in_fork(function: Callable[[], T], cpu_seconds: int, extra_bytes: int) -> T:
    """Return `function()`, computed in a fork that may use so much processor time, and so much more memory.

    Raise `ForkDied` if it ends without a result, and RuntimeError with the traceback if the function raises.
    """
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    fork = context.Process(target=_run_fork, args=(function, sender, cpu_seconds, extra_bytes))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # that there are other threads
        fork.start()
    sender.close()
    try:
        for _ in range(cpu_seconds * _MOST_SLOWDOWN // _POLL_SECONDS):
            if receiver.poll(_POLL_SECONDS):
                has_returned, value = receiver.recv()
                break
            blame.restart_time_limit()
        else:
            raise ForkDied("it hung")
    except EOFError:
        fork.join()
        is_out_of_time = fork.exitcode in (-signal.SIGXCPU, -signal.SIGKILL)
        raise ForkDied(f"it took over {cpu_seconds} s" if is_out_of_time else "it crashed") from None
    finally:
        fork.kill()
        fork.join()
        receiver.close()
    if not has_returned:
        raise RuntimeError(value)
    result: T = value
    return result


@contextmanager
def limiting_cpu_time(seconds: float) -> Iterator[None]:
    """Raise TimeoutError inside the block once it has used so much processor time. Only a fork should use this."""

    def raise_timeout(*_: object) -> None:
        """Interrupt the block."""
        raise TimeoutError(f"a call took over {seconds:g} s")

    signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _run_fork(function: Callable[[], object], sender: Connection, cpu_seconds: int, extra_bytes: int) -> None:
    """Set the fork's limits, call the function, and send back whether it returned, with its result or traceback."""
    end_with_parent()
    blame.party_listeners.clear()  # they speak for the worker
    limits = {
        resource.RLIMIT_CPU: cpu_seconds,
        resource.RLIMIT_DATA: psutil.Process().memory_info().data + extra_bytes,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        _, ceiling = resource.getrlimit(kind)
        resource.setrlimit(kind, (limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling), ceiling))
    try:
        sender.send((True, function()))
    except Exception:
        sender.send((False, traceback.format_exc()))
