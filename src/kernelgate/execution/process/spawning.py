"""Starts worker processes: as forks of one that has imported torch, or where that cannot be, from scratch."""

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
from .janitor import Janitor

PLATFORM = Path(__file__).parents[2]
STARTUP_SECONDS = 300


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


class Spawner:
    def __init__(self, variables: Mapping[str, str]) -> None:
        """Prepare to start workers with this process's environment and these `variables`."""
        self._variables = {**os.environ, **variables}
        self.janitor = Janitor()
        self._lock = threading.Lock()
        self._parents: dict[tuple[str, str, bool], tuple[subprocess.Popen[bytes], socket.socket]] = {}

    def spawn(self, spec: WorkerSpec, wrapper: Sequence[str], output: IO[bytes], descriptors: list[int]) -> Process:
        if not wrapper:
            try:
                return self._fork(spec, [output.fileno(), *descriptors])
            except (EOFError, OSError):
                pass  # a worker that cannot start either will say why
        return self._start(spec, wrapper, output, descriptors)

    def close(self) -> None:
        with self._lock:
            while self._parents:
                parent, requests = self._parents.popitem()[1]
                requests.close()
                parent.kill()
                parent.wait()
        self.janitor.close()

    def _fork(self, spec: WorkerSpec, descriptors: list[int]) -> Fork:
        key = (spec.tree.python or sys.executable, spec.device, spec.purpose == "compiling")
        status, theirs = Pipe()
        with self._lock, theirs:
            if key not in self._parents or (self._parents[key][0].poll() or 0) < 0:  # or it was killed
                requests, served = socket.socketpair()
                with served:
                    self._parents[key] = self._start(spec, [], subprocess.DEVNULL, [served.fileno()]), requests
            socket.send_fds(self._parents[key][1], [b"!"], [theirs.fileno(), *descriptors])
        return Fork(status)

    def _start(
        self, spec: WorkerSpec, wrapper: Sequence[str], output: IO[bytes] | int, descriptors: list[int]
    ) -> subprocess.Popen[bytes]:
        python = spec.tree.python or sys.executable
        return subprocess.Popen(
            [*wrapper, python, "-P", "-u", "-m", "kernelgate.worker", *map(str, descriptors)],
            env=self._environment(spec),
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def _environment(self, spec: WorkerSpec) -> dict[str, str]:
        kind = kinds()[spec.device]
        environment = {**self._variables, **kind.variables, **triton.variables(spec)}
        environment |= kind.sanitizer.VARIABLES if kind.sanitizer and spec.sanitize else {}
        packages = PLATFORM.parent
        if packages.name not in ("site-packages", "dist-packages"):  # run from a checkout
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(packages), environment.get("PYTHONPATH")]))
        return environment
