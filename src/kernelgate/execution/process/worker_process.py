"""Sends requests to one worker process and watches it. A crash or a hang comes back as a result."""

import contextlib
import os
import pickle
import signal
import subprocess
import tempfile
import time
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, NamedTuple, Self

import psutil
from msgspec.structs import replace

from ...backends import device_kinds
from ...errors import InfrastructureError, LeaseLost
from ...records.faults import FaultKind
from ...records.requests import Answer, Check, Reply, Request, RunTests, WorkerSpec
from ...records.result import CheckVerdict, Finding, Gap, Reason, Result
from ...records.run import Environment
from ...records.status_page import StatusPage
from ...shortening import keep_end
from .janitor import Janitor, find_session_processes
from .spawning import KERNELGATE_DIR, STARTUP_SECONDS, Process, Spawner

_POLL_SECONDS = 0.25
_MAX_OUTPUT_BYTES = 16_000
_NO_SANITIZER = "--sanitize had no effect: it needs a GPU, and compute-sanitizer on PATH or in CUDA_HOME"


class TimeLimits(NamedTuple):
    """The seconds that one call of a kernel, or of another of the project's functions, may run and may compile."""

    running: float
    compiling: float


class _WorkerDied(Exception):
    """The worker process exited before it replied."""


class _CompileTimeout(TimeoutError):
    """The worker was still compiling when its time for that ran out."""


class WorkerProcess:
    """The supervisor's handle on one worker process. `start` makes one."""

    # The hardware and software versions that the worker reported when it started.
    environment: Environment

    def __init__(
        self,
        spec: WorkerSpec,
        process: Process,
        connection: Connection,
        output: IO[bytes],
        status_page: StatusPage,
        janitor: Janitor,
        is_sanitized: bool,
    ) -> None:
        self._root = spec.tree.root
        self._wants_sanitizer = spec.sanitize
        self._sanitizer = device_kinds()[spec.device].sanitizer if is_sanitized else None
        self._process = process
        self._connection = connection
        self._output = output
        self._status_page = status_page
        self._janitor = janitor
        self._is_stopped = False
        self._was_told_to_end = False

    @classmethod
    def start(cls, spec: WorkerSpec, spawner: Spawner) -> Self:
        """Start a worker process, and wait until it is ready for requests."""
        if not Path(spec.tree.root).is_dir():
            raise InfrastructureError(f"{spec.tree.root} does not exist on the node {os.uname().nodename}")
        sanitizer = device_kinds()[spec.device].sanitizer
        wrapper = sanitizer.command() if sanitizer and spec.sanitize else []
        actual_spec = replace(spec, sanitize=bool(wrapper))  # the sanitizer may not be installed
        connection, worker_end = Pipe()
        output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        with worker_end, tempfile.TemporaryFile() as status_file:
            status_page = StatusPage(status_file.fileno())
            process = spawner.spawn(actual_spec, wrapper, output, [worker_end.fileno(), status_file.fileno()])
        spawner.janitor.kill_session_later(process.pid)
        worker = cls(spec, process, connection, output, status_page, spawner.janitor, is_sanitized=bool(wrapper))
        worker.environment = worker._handshake(actual_spec)
        return worker

    @property
    def is_alive(self) -> bool:
        return not self._is_stopped and self._process.poll() is None

    def run(self, request: Request[Answer], limits: TimeLimits) -> Reply[Answer]:
        """Run a request in the worker, and return its reply, with the sanitizer's finding if one was asked for."""
        reply = self._send_and_wait(request, limits)
        if not self._wants_sanitizer or reply.result.verdict == "skipped":
            return reply
        if not self._sanitizer:
            return _add_missing_sanitizer_gap(reply)
        result = self._sanitizer.add_finding(reply.result, reply.result.output or self._take_output())
        if result.verdict in ("failed", "error"):
            self.stop()  # the sanitizer prints only so many reports for one process
        return replace(reply, result=result)

    def kill(self) -> None:
        """Send the worker SIGKILL, without waiting for it to exit."""
        self._was_told_to_end = True
        with contextlib.suppress(ProcessLookupError, PermissionError):
            self._process.send_signal(signal.SIGKILL)

    def stop(self) -> None:
        """Kill the worker and the processes that it started, such as compilers, and wait for it to exit."""
        if not self._is_stopped:
            self._is_stopped = True
            self.kill()  # a new fork may not lead a session yet
            self._janitor.kill_session_now(self._process.pid)
            self._process.wait()

    def _handshake(self, spec: WorkerSpec) -> Environment:
        """Send a new worker its spec, and return the environment that it reports. Raise if it dies or hangs."""
        try:
            self._connection.send(spec)  # pickled, as a file's name need not be UTF-8
            return pickle.loads(self._receive(TimeLimits(STARTUP_SECONDS, STARTUP_SECONDS)))
        except TimeoutError:
            self.stop()
            raise InfrastructureError(self._describe_failed_start(f"within {STARTUP_SECONDS} s")) from None
        except (_WorkerDied, OSError):
            error_type = LeaseLost if self._was_killed_from_outside() else InfrastructureError
            self.stop()
            raise error_type(self._describe_failed_start(f"({self._describe_exit()})")) from None

    def _describe_failed_start(self, cause: str) -> str:
        """Return the message for a worker that did not start, with the end of its output."""
        return f"a worker did not start {cause}:\n{keep_end(self._take_output(), 2000)}"

    def _send_and_wait(self, request: Request[Answer], limits: TimeLimits) -> Reply[Answer]:
        """Send a request to the worker, and return its reply, or one that reports the worker's crash or hang."""
        self._take_output()
        started = time.monotonic()
        try:
            self._connection.send(request)
            reply: Reply[Answer] = pickle.loads(self._receive(limits))
        except _CompileTimeout:
            return self._handle_timeout(request, f"was still compiling after {limits.compiling:g} s", started)
        except TimeoutError:
            return self._handle_timeout(request, f"hung: timed out after {limits.running:g} s", started)
        except (_WorkerDied, OSError):
            return self._handle_crash(request, started)
        # A case that ran out of memory is tried again, and should then find all of it free.
        if reply.poisoned or (reply.result.reason == Reason.OUT_OF_MEMORY and isinstance(request, Check | RunTests)):
            self.stop()
        if reply.result.verdict in ("failed", "error"):
            return replace(reply, result=replace(reply.result, output=self._take_output()))
        return reply

    def _handle_timeout(self, request: Request[Answer], symptom: str, started: float) -> Reply[Answer]:
        """Have a hung worker print its stack, kill it, and return a reply that reports the timeout."""
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(_POLL_SECONDS)
        descendants = self._list_descendants()
        rank_stacks = self._collect_stacks(descendants) if request.case.gpus > 1 else []
        self.stop()
        for process in descendants:  # torchrun gives each rank a session of its own
            with contextlib.suppress(psutil.Error):
                process.kill()
        reply = self._build_failure_reply(request, symptom, started, Reason.TIMED_OUT)
        if not rank_stacks:
            return reply
        message = "\n".join([reply.result.message, *rank_stacks])
        findings = [replace(finding, message=message) for finding in reply.result.findings]
        return replace(reply, result=replace(reply.result, message=message, findings=findings))

    def _list_descendants(self) -> list[psutil.Process]:
        """Return the processes that the worker has started, and theirs, the oldest first."""
        with contextlib.suppress(psutil.Error):
            return sorted(psutil.Process(self._process.pid).children(recursive=True), key=lambda process: process.pid)
        return []

    def _collect_stacks(self, processes: list[psutil.Process]) -> list[str]:
        """Have each Python process among these print its stack, and return those that run the project's code."""
        stacks = []
        for process in processes:
            size_before = self._output.seek(0, os.SEEK_END)
            with contextlib.suppress(psutil.Error):
                if "python" in Path(process.exe()).name:  # the signal would end any other program
                    process.send_signal(signal.SIGUSR1)
                    time.sleep(_POLL_SECONDS)
            dump = os.pread(self._output.fileno(), _MAX_OUTPUT_BYTES, size_before).decode(errors="replace")
            self._output.truncate(size_before)
            if stack := _extract_project_stack(dump, self._root):
                stacks.append(f"its process {process.pid} was at, innermost first:\n{stack}")
        return stacks

    def _handle_crash(self, request: Request[Answer], started: float) -> Reply[Answer]:
        """Clean up after a worker that died, and return a reply that reports the crash or the kill from outside."""
        was_killed = self._was_killed_from_outside()
        # SIGKILL is how the system says that the host, or the cgroup, has run out of memory.
        is_out_of_memory = self._process.returncode == -signal.SIGKILL and not self._was_told_to_end
        self.stop()
        symptom = f"crashed its process ({self._describe_exit()})"
        if not was_killed:
            return self._build_failure_reply(request, symptom, started, None)
        reason = Reason.OUT_OF_MEMORY if is_out_of_memory else Reason.MACHINERY_FAILED
        reply = self._build_failure_reply(request, symptom, started, reason)
        return replace(reply, was_killed=True, rules_out="")

    def _was_killed_from_outside(self) -> bool:
        """Return whether another process killed the worker, which says nothing about the case."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)  # the pipe closes just before the exit status is set
        return self._process.returncode in (-signal.SIGKILL, -signal.SIGTERM) and not self._status_page.is_signalling

    def _receive(self, limits: TimeLimits) -> bytes:
        """Wait for the worker's next message. Raise if it dies, or if one call runs or compiles for too long."""
        running_seconds = compiling_seconds = 0.0
        calls_seen = self._status_page.call_counter
        while running_seconds < limits.running:
            poll_started = time.monotonic()
            if self._connection.poll(_POLL_SECONDS):
                try:
                    return self._connection.recv_bytes()
                except EOFError:
                    raise _WorkerDied from None
            if not self.is_alive:  # a child that it forked may hold the pipe open
                raise _WorkerDied
            calls = self._status_page.call_counter
            if calls != calls_seen:  # each call gets the whole limits
                calls_seen = calls
                running_seconds = compiling_seconds = 0.0
            elif self._status_page.is_compiling or is_compiler_running(self._process.pid):
                compiling_seconds += time.monotonic() - poll_started
                if compiling_seconds > limits.compiling:
                    raise _CompileTimeout
            else:
                running_seconds += time.monotonic() - poll_started
        raise TimeoutError

    def _build_failure_reply(
        self, request: Request[Answer], symptom: str, started: float, reason: Reason | None
    ) -> Reply[Answer]:
        """Return the reply for a request whose worker crashed or hung, blaming the code that was running then.

        `symptom` says in words what happened, and `started` is the monotonic time at which the request began.
        """
        output = self._take_output()
        acting = self._status_page.read()
        frame = _find_innermost_project_frame(output, self._root)
        location = f"\n  {frame}" if frame else ""
        culprit = "worker" if acting.party == "kernelgate" else acting.party
        message = f"{acting.message_prefix}the {culprit} {symptom}{location}\n{acting.remedy}".rstrip()
        verdict: CheckVerdict = "failed" if acting.party == "kernel" else "error"
        finding = Finding(acting.check or "accuracy", verdict, message, kind=FaultKind.CRASH, severity={symptom: 1})
        result = Result.of(
            request.case,
            self.environment.hardware,
            verdict,
            message,
            reason=Reason.CANNOT_LOAD if acting.is_importing else reason,
            findings=[finding],
            seconds=round(time.monotonic() - started, 3),
            output=output,
        )
        return Reply(result, self.environment, poisoned=True, rules_out=acting.variation_to_rule_out)

    def _describe_exit(self) -> str:
        """Return the signal that ended the worker, or its exit status, in words."""
        code = self._process.returncode or 0
        if -32 < code < 0:
            return f"{signal.Signals(-code).name}, {signal.strsignal(-code)}"
        return f"exit status {code}"

    def _take_output(self) -> str:
        """Return the end of what the worker has printed since the last call, and empty its output file."""
        size = self._output.seek(0, os.SEEK_END)
        self._output.seek(max(size - _MAX_OUTPUT_BYTES, 0))
        text = self._output.read().decode(errors="replace")
        self._output.truncate(0)
        return text.strip()


def is_compiler_running(session: int) -> bool:
    """Return whether a process of this session is a compiler, such as ptxas or cc1plus."""
    for process in find_session_processes([session]):
        with contextlib.suppress(OSError, psutil.Error):
            name = process.name()
            if any(name in kind.compilers for kind in device_kinds().values()):
                return True
    return False


def _add_missing_sanitizer_gap(reply: Reply[Answer]) -> Reply[Answer]:
    """Return a copy of a worker's reply which reports that `--sanitize` had no effect.

    It gains a skipped sanitizer check, and an item in its list of what the run could not judge.
    """
    finding = Finding("sanitizer", "skipped", _NO_SANITIZER, reason=Reason.NOT_APPLICABLE)
    message = "\n".join(filter(None, [reply.result.message, finding.message]))
    result = replace(reply.result, message=message, findings=[*reply.result.findings, finding])
    return replace(reply, result=result, gaps=[*reply.gaps, Gap(_NO_SANITIZER, Reason.UNMEASURED)])


def _find_innermost_project_frame(output: str, root: str) -> str | None:
    """Return the innermost frame of the project's code in a faulthandler dump, with its path relative to `root`."""
    project_prefix = _to_faulthandler_prefix(root)
    kernelgate_prefix = _to_faulthandler_prefix(KERNELGATE_DIR)
    for line in output.splitlines():  # the dump begins with the innermost frame
        if f'File "{project_prefix}' in line and "site-packages" not in line and kernelgate_prefix not in line:
            return line.strip().replace(project_prefix, "")
    return None


def _extract_project_stack(dump: str, root: str) -> str:
    """Return the frames of a faulthandler dump, from each thread's innermost to its outermost in the project's code."""
    project_prefix = _to_faulthandler_prefix(root)
    kept = []
    for thread in dump.split("\n\n"):
        frames = [line for line in thread.splitlines() if line.startswith("  File ")]
        own = [depth for depth, frame in enumerate(frames) if project_prefix in frame and "site-packages" not in frame]
        if own:
            kept += frames[: own[-1] + 1]
    return "\n".join(kept).replace(project_prefix, "")


def _to_faulthandler_prefix(folder: str | Path) -> str:
    """Return how paths under a folder begin in a faulthandler dump, which escapes all but ASCII."""
    return f"{folder}{os.sep}".encode("ascii", "backslashreplace").decode()
