"""Imports torch once and forks a worker for each request, so that a fresh process costs a second and not seven."""

import contextlib
import ctypes
import gc
import importlib
import os
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn

_PR_SET_PDEATHSIG = 1
_CUDA_NOT_INITIALIZED = 3
_PRELOADED = ("torch._dynamo", "kernelgate.worker.item")


def end_with_parent() -> None:
    """A hanging kernel would never notice that its supervisor is gone."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _preload() -> None:
    """Imports make millions of objects that all stay, and collecting among them would add a third to the time."""
    gc.disable()
    try:
        for module in _PRELOADED:
            importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def serve(requests: socket.socket, work: Callable[[int, int], int]) -> int:
    """A request holds four descriptors: one for the worker's id and exit status, its output, and the two of `work`.

    Returning early makes the supervisor start each worker itself.
    """
    end_with_parent()
    _preload()
    if _cuda_has_started():  # it does not survive a fork
        return 0
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if os.fork() == 0:
            requests.close()
            _watch(work, *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)  # unloading torch takes a second


def _watch(work: Callable[[int, int], int], status: int, output: int, pipe: int, page: int) -> NoReturn:
    """Only a parent can learn how a process ended."""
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


def _cuda_has_started() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED)
