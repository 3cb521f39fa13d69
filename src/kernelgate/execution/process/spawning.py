"""Starts worker processes: as forks of a fork server that has imported torch, or, failing that, from scratch.

The server's side is `worker/forking.py`. `multiprocessing`'s fork server cannot do this job:

- It is one server for each process, with one Python and the environment of its first use. A gate's base may have its
  own Python, and Triton chooses between interpreting and compiling when it is imported, so several servers are needed.
- It serves only the process that started it and that process's children. Here the driver starts a server while Ray
  is starting, and Ray's actors use it.
- It forks whatever its imports have done. This server declines if they have initialised a GPU, which a fork cannot use.
"""

import contextlib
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
from typing import IO, NamedTuple, TypeAlias

from ...backends import device_kinds, triton
from ...records.requests import WorkerSpec
from ...records.tree import Tree
from .janitor import Janitor

# The folder of the kernelgate package.
KERNELGATE_DIR = Path(__file__).parents[2]
STARTUP_SECONDS = 300
# Tells a spawner of a fork server that is running already. Its value is `DEVICE:SOCKET_PATH`.
_SHARED_SERVER_VARIABLE = "KERNELGATE_FORK_SERVER"


class ForkedProcess:
    """A worker that a fork server started, with the part of `Popen`'s interface that a supervisor uses.

    The worker is not a child of this process, so its id and its exit status arrive through the `status` pipe.
    """

    def __init__(self, status: Connection) -> None:
        """Wait for the worker's process id. Raise TimeoutError if it does not arrive."""
        if not status.poll(STARTUP_SECONDS):
            raise TimeoutError
        self._status = status
        self._lock = threading.Lock()
        self.pid = int(status.recv_bytes())
        self.returncode: int | None = None

    def poll(self) -> int | None:
        """Return the process's exit status, or None if it is still running."""
        with self._lock:
            if self.returncode is None and self._status.poll():
                try:
                    self.returncode = int(self._status.recv_bytes())
                except (EOFError, OSError):  # its parent is gone, which kills it
                    self.returncode = -signal.SIGKILL
        return self.returncode

    def wait(self, timeout: float | None = None) -> None:
        """Wait until the process exits or `timeout` seconds pass. Unlike `Popen.wait`, a timeout raises nothing."""
        if self.returncode is None:
            self._status.poll(timeout)
            self.poll()

    def send_signal(self, number: int) -> None:
        """Send a signal to the process, unless it has exited."""
        if self.poll() is None:
            os.kill(self.pid, number)


Process: TypeAlias = "ForkedProcess | subprocess.Popen[bytes]"


class _ForkServerKey(NamedTuple):
    """What workers must have in common to be forked from one server."""

    python: str
    device: str
    is_for_compiling: bool


class _ForkServer(NamedTuple):
    """A running fork server, and the socket that takes its requests."""

    # None for the shared server, which the driver owns.
    process: subprocess.Popen[bytes] | None
    requests: socket.socket

    @property
    def was_killed(self) -> bool:
        """Whether a signal has ended the server. One that exited by itself has declined to fork."""
        return self.process is not None and (self.process.poll() or 0) < 0


def start_shared_fork_server(device: str, folder: str, janitor: Janitor) -> dict[str, str]:
    """Start a process that imports torch while Ray starts, from which workers for `device` are later forked.

    Return the environment variables that give the address of its socket, which is in `folder`. `janitor` kills the
    process at clean-up.
    """
    spec = WorkerSpec(Tree("", ()), device)
    socket_path = str(Path(folder, "forks"))
    variables = {"OMP_NUM_THREADS": "1", **os.environ}  # as Ray sets it for an actor
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server_end:
        server_end.bind(socket_path)
        process = _start_worker_module(spec, variables, [], subprocess.DEVNULL, [server_end.fileno()])
        janitor.kill_session_later(process.pid)
    return {_SHARED_SERVER_VARIABLE: f"{device}:{socket_path}"}


class Spawner:
    """Starts the worker processes of one device, and owns their fork servers and their janitor."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        """Prepare to start workers with this process's environment and these `variables`."""
        self._variables = {**os.environ, **variables}
        self.janitor = Janitor()
        self._lock = threading.Lock()
        self._servers: dict[_ForkServerKey, _ForkServer] = {}
        self._connect_to_shared_server(self._variables.pop(_SHARED_SERVER_VARIABLE, ""))

    def spawn(self, spec: WorkerSpec, wrapper: Sequence[str], output: IO[bytes], descriptors: list[int]) -> Process:
        """Start a worker process that writes to `output` and inherits `descriptors`.

        The worker is forked if possible. It starts from scratch under a `wrapper` command, such as a sanitizer.
        """
        if not wrapper:
            with contextlib.suppress(EOFError, OSError):  # if the worker cannot start from scratch either, it says why
                return self._fork(spec, [output.fileno(), *descriptors])
        return _start_worker_module(spec, self._variables, wrapper, output, descriptors)

    def close(self) -> None:
        """Kill the fork servers that this spawner started, and have whatever they left behind cleaned up."""
        with self._lock:
            while self._servers:
                _, server = self._servers.popitem()
                server.requests.close()
                if server.process:
                    server.process.kill()
                    server.process.wait()
        self.janitor.close()

    def _connect_to_shared_server(self, address: str) -> None:
        """Connect to the main process's server that forks workers, at `address` (`DEVICE:SOCKET_PATH`).

        Do nothing if the address is empty or the connection is refused.
        """
        device, _, socket_path = address.partition(":")
        if not socket_path:
            return
        requests = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        if requests.connect_ex(socket_path) == 0:
            self._servers[_ForkServerKey(sys.executable, device, False)] = _ForkServer(None, requests)

    def _fork(self, spec: WorkerSpec, descriptors: list[int]) -> ForkedProcess:
        """Have the fork server for `spec` fork a worker, after starting that server if need be."""
        key = _ForkServerKey(spec.tree.python or sys.executable, spec.device, spec.purpose == "compiling")
        status, status_writer = Pipe()
        with self._lock, status_writer:
            server = self._servers.get(key)
            if server is None or server.was_killed:
                server = self._servers[key] = self._start_fork_server(spec)
            is_shared = server.process is None
            # The shared server started before the lease, so it does not know which device Ray has granted.
            variables = _build_environment(spec, self._variables) if is_shared else {}
            request = json.dumps(variables).encode()
            try:
                socket.send_fds(server.requests, [request], [status_writer.fileno(), *descriptors])
            except OSError:
                if is_shared:
                    del self._servers[key]
                raise
        return ForkedProcess(status)

    def _start_fork_server(self, spec: WorkerSpec) -> _ForkServer:
        """Start a fork server with the Python and the environment that `spec` needs."""
        requests, server_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with server_end:
            process = _start_worker_module(spec, self._variables, [], subprocess.DEVNULL, [server_end.fileno()])
        return _ForkServer(process, requests)


def _start_worker_module(
    spec: WorkerSpec,
    variables: Mapping[str, str],
    wrapper: Sequence[str],
    output: IO[bytes] | int,
    descriptors: list[int],
) -> subprocess.Popen[bytes]:
    """Start `python -m kernelgate.worker` in a new session, with the settings `spec`, and return its `Popen`.

    Given one file descriptor, it acts as a server that forks workers, and given two, as a worker. `variables` is the
    base of its environment, `wrapper` is a command to run it under, and `output` gets its stdout and stderr.
    """
    python = spec.tree.python or sys.executable
    return subprocess.Popen(
        [*wrapper, python, "-P", "-u", "-m", "kernelgate.worker", *map(str, descriptors)],
        env=_build_environment(spec, variables),
        pass_fds=descriptors,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )


def _build_environment(spec: WorkerSpec, variables: Mapping[str, str]) -> dict[str, str]:
    """Return a worker's environment: `variables`, and those that its device, Triton and the sanitizer need."""
    kind = device_kinds()[spec.device]
    environment = {**variables, **kind.variables, **triton.environment_variables(spec)}
    if kind.sanitizer and spec.sanitize:
        environment |= kind.sanitizer.VARIABLES
    packages = KERNELGATE_DIR.parent
    if packages.name not in ("site-packages", "dist-packages"):  # run from a checkout
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(packages), environment.get("PYTHONPATH")]))
    return environment
