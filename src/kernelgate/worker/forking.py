"""Runs the fork server, which imports torch once and forks each worker, so that one starts in 1 s and not 7."""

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

# Takes the file descriptors of a worker's pipe and status page, and returns its exit code.
WorkerMain = Callable[[int, int], int]

_MAX_REQUEST_BYTES = 1 << 20


def serve(requests: socket.socket, worker_main: WorkerMain) -> int:
    """Fork a worker for each request on the socket, until the socket is closed.

    A request holds environment variables, and four file descriptors: one for the worker's id and exit status, its
    output, and the two of `worker_main`. If a fork could not use the devices, return at once, which makes the
    supervisor start each worker itself.
    """
    end_with_parent()
    _preload_modules()
    if not _can_forks_use_devices():
        return 0
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        variables, descriptors, *_ = socket.recv_fds(requests, _MAX_REQUEST_BYTES, 4)
        if not descriptors:
            os._exit(0)  # unloading torch takes a second
        if os.fork() == 0:
            requests.close()
            os.environ.update(json.loads(variables))
            _start_and_report_worker(worker_main, *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _preload_modules() -> None:
    """Import torch, Triton and the worker's modules, so that every fork inherits them.

    The garbage collector is off meanwhile: millions of objects are made that all stay, so it adds a third to the time.
    """
    gc.disable()
    try:
        from ..harness.torch_internals import import_dynamo

        import_dynamo()
        importlib.import_module("kernelgate.worker.worker")
        from ..backends.triton import compiler

        compiler.preload()
    finally:
        gc.freeze()
        gc.enable()


def _can_forks_use_devices() -> bool:
    """Return whether every kind of device can still be used in a fork of this process."""
    from ..backends import device_kinds
    from ..backends.base import backend_class

    return all(backend_class(device).survives_fork() for device in device_kinds())


def _start_and_report_worker(worker_main: WorkerMain, status: int, output: int, pipe: int, page: int) -> NoReturn:
    """Fork a worker, send its process id and later its exit code to the descriptor `status`, and then exit.

    This takes a process of its own, since only a parent can learn how a process ended.
    """
    end_with_parent()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    pid = os.fork()
    if pid == 0:
        os.close(status)
        _run_worker(worker_main, output, pipe, page)
    os.close(pipe)
    with contextlib.suppress(OSError):
        supervisor = Connection(status)
        supervisor.send_bytes(b"%d" % pid)
        _, wait_status = os.waitpid(pid, 0)
        supervisor.send_bytes(b"%d" % os.waitstatus_to_exitcode(wait_status))
    os._exit(0)


def _run_worker(worker_main: WorkerMain, output: int, pipe: int, page: int) -> NoReturn:
    """Run `worker_main` in a new session, with stdout and stderr sent to `output`, and exit with its code."""
    os.setsid()
    for stream in (1, 2):
        os.dup2(output, stream)
    try:
        os._exit(worker_main(pipe, page))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
