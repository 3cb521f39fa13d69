"""Imports torch once and forks a worker for each request, so that a fresh process costs a second and not seven."""

import contextlib
import gc
import importlib
import json
import os
import signal
import socket
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn

from ..interruption import end_with_parent

_LONGEST_REQUEST = 1 << 20
_PRELOADED = ("torch._dynamo", "kernelgate.worker.worker")


def _preload() -> None:
    """Import with the collector off: millions of objects are made that all stay, so it adds a third to the time."""
    gc.disable()
    try:
        for module in _PRELOADED:
            importlib.import_module(module)
        importlib.import_module("kernelgate.backends.triton.compiler").preload()
    finally:
        gc.freeze()
        gc.enable()


def serve(requests: socket.socket, work: Callable[[int, int], int]) -> int:
    """Fork a worker for each request.

    A request holds environment variables, and four descriptors: one for the worker's id and exit status, its output,
    and the two of `work`. Returning early makes the supervisor start each worker itself.
    """
    end_with_parent()
    _preload()
    if not _devices_survive_a_fork():
        return 0
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        variables, descriptors, *_ = socket.recv_fds(requests, _LONGEST_REQUEST, 4)
        if not descriptors:
            os._exit(0)  # unloading torch takes a second
        if os.fork() == 0:
            requests.close()
            os.environ.update(json.loads(variables))
            _watch(work, *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _watch(work: Callable[[int, int], int], status: int, output: int, pipe: int, page: int) -> NoReturn:
    """Start the worker and report how it ends, which only a parent can learn."""
    end_with_parent()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if (pid := os.fork()) == 0:
        os.close(status)
        os.setsid()
        for stream in (1, 2):
            os.dup2(output, stream)
        try:
            os._exit(work(pipe, page))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    os.close(pipe)
    with contextlib.suppress(OSError):
        supervisor = Connection(status)
        supervisor.send_bytes(b"%d" % pid)
        supervisor.send_bytes(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _devices_survive_a_fork() -> bool:
    from ..backends import kinds
    from ..backends.base import backend_class

    return all(backend_class(device).survives_fork() for device in kinds())
