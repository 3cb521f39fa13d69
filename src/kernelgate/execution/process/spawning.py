"""Starts worker processes: as forks of one that has imported torch, or where that cannot be, from scratch."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, TypeAlias

from ...backends import kinds, triton
from ...records.requests import WorkerSpec
from ...records.tree import Tree
from .janitor import Janitor

PLATFORM = Path(__file__).parents[2]
STARTUP_SECONDS = 300
# Tells a spawner of a fork server that is there already: `DEVICE:PATH`.
_HEAD_START = "KERNELGATE_FORK_SERVER"


class Fork:
    """As much of `Popen` as a supervisor needs, for a process that is not its own child."""

    def __init__(self, status: Connection) -> None:
        if not status.poll(STARTUP_SECONDS):
            raise TimeoutError
        self._status, self._lock = status, threading.Lock()
        self.pid = int(status.recv_bytes())
        self.returncode: int | None = None

    def poll(self) -> int | None:
        with self._lock:
            if self.returncode is None and self._status.poll():
                try:
                    self.returncode = int(self._status.recv_bytes())
                except (EOFError, OSError):  # its parent is gone, which kills it
                    self.returncode = -signal.SIGKILL
        return self.returncode

    def wait(self, timeout: float | None = None) -> None:
        if self.returncode is None:
            self._status.poll(timeout)
            self.poll()

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)


Process: TypeAlias = "Fork | subprocess.Popen[bytes]"


def head_start(device: str, folder: str, janitor: Janitor) -> dict[str, str]:
    """Start a fork server, to import torch while Ray starts. Give the variables that lead spawners to it."""
    spec, path = WorkerSpec(Tree("", ()), device), str(Path(folder, "forks"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as served:
        served.bind(path)
        variables = {"OMP_NUM_THREADS": "1", **os.environ}  # as Ray has it for an actor
        janitor.end_later(_start(spec, variables, [], subprocess.DEVNULL, [served.fileno()]).pid)
    return {_HEAD_START: f"{device}:{path}"}


class Spawner:
    def __init__(self, variables: Mapping[str, str]) -> None:
        """Prepare to start workers with this process's environment and these `variables`."""
        self._variables = {**os.environ, **variables}
        self.janitor = Janitor()
        self._lock = threading.Lock()
        # The fork servers, each with its process if that is this spawner's own.
        self._parents: dict[tuple[str, str, bool], tuple[subprocess.Popen[bytes] | None, socket.socket]] = {}
        device, _, path = self._variables.pop(_HEAD_START, "").partition(":")
        if path and not (requests := socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)).connect_ex(path):
            self._parents[sys.executable, device, False] = None, requests

    def spawn(self, spec: WorkerSpec, wrapper: Sequence[str], output: IO[bytes], descriptors: list[int]) -> Process:
        if not wrapper:
            try:
                return self._fork(spec, [output.fileno(), *descriptors])
            except (EOFError, OSError):
                pass  # a worker that cannot start either will say why
        return _start(spec, self._variables, wrapper, output, descriptors)

    def close(self) -> None:
        with self._lock:
            while self._parents:
                parent, requests = self._parents.popitem()[1]
                requests.close()
                if parent:
                    parent.kill()
                    parent.wait()
        self.janitor.close()

    def _fork(self, spec: WorkerSpec, descriptors: list[int]) -> Fork:
        key = (spec.tree.python or sys.executable, spec.device, spec.purpose == "compiling")
        status, theirs = Pipe()
        with self._lock, theirs:
            parent, requests = self._parents.get(key, (None, None))
            if not requests or (parent and (parent.poll() or 0) < 0):  # or it was killed
                requests, served = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                with served:
                    parent = _start(spec, self._variables, [], subprocess.DEVNULL, [served.fileno()])
                self._parents[key] = parent, requests
            # A server that began before the lease does not know which device Ray has granted.
            variables = json.dumps({} if parent else _environment(spec, self._variables)).encode()
            try:
                socket.send_fds(requests, [variables], [theirs.fileno(), *descriptors])
            except OSError:
                if not parent:
                    del self._parents[key]
                raise
        return Fork(status)


def _start(
    spec: WorkerSpec,
    variables: Mapping[str, str],
    wrapper: Sequence[str],
    output: IO[bytes] | int,
    descriptors: list[int],
) -> subprocess.Popen[bytes]:
    python = spec.tree.python or sys.executable
    return subprocess.Popen(
        [*wrapper, python, "-P", "-u", "-m", "kernelgate.worker", *map(str, descriptors)],
        env=_environment(spec, variables),
        pass_fds=descriptors,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )


def _environment(spec: WorkerSpec, variables: Mapping[str, str]) -> dict[str, str]:
    kind = kinds()[spec.device]
    environment = {**variables, **kind.variables, **triton.variables(spec)}
    environment |= kind.sanitizer.VARIABLES if kind.sanitizer and spec.sanitize else {}
    packages = PLATFORM.parent
    if packages.name not in ("site-packages", "dist-packages"):  # run from a checkout
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(packages), environment.get("PYTHONPATH")]))
    return environment
