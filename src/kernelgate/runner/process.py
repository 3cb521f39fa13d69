"""One worker process, as its supervisor sees it. A crash or a hang comes back as a result."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from multiprocessing import Pipe
from pathlib import Path
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from ..errors import InfrastructureError
from ..records.result import CheckVerdict, Finding, Result
from ..records.task import Launch, Ready, Reply, Task
from ..records.whereabouts import Whereabouts
from . import sanitizer
from .spawning import PLATFORM, STARTUP_SECONDS, Spawner

_POLL_SECONDS = 0.25
_OUTPUT_KEPT = 16_000
_MESSAGES: msgpack.Decoder[Ready | Reply] = msgpack.Decoder(Ready | Reply)


class Limits(NamedTuple):
    """Seconds for one task."""

    running: float
    compiling: float


class KilledAtStart(InfrastructureError):
    pass


class _Died(Exception):
    pass


class _StillCompiling(TimeoutError):
    pass


class WorkerProcess:
    def __init__(self, launch: Launch, spawner: Spawner) -> None:
        self._root = launch.tree.root
        if not Path(self._root).is_dir():
            raise InfrastructureError(f"{self._root} does not exist on the node {os.uname().nodename}")
        wrapper = sanitizer.command(launch.device) if launch.sanitize else []
        self._wants_sanitizer, self._has_sanitizer = launch.sanitize, bool(wrapper)
        launch = replace(launch, sanitize=self._has_sanitizer)
        self._connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        with theirs, tempfile.TemporaryFile() as page:
            self._whereabouts = Whereabouts(page.fileno())
            descriptors = [theirs.fileno(), page.fileno()]
            self._process = spawner.spawn(launch, wrapper, self._output, descriptors)
        self._stopped, self._janitor = False, spawner.janitor
        self._janitor.end_later(self._process.pid)
        try:
            self._connection.send_bytes(msgpack.encode(launch))
            ready = self._receive(Limits(STARTUP_SECONDS, STARTUP_SECONDS))
        except (_Died, OSError) as error:
            failure = (
                KilledAtStart if not isinstance(error, TimeoutError) and self._was_killed() else InfrastructureError
            )
            self.stop()
            why = f"within {STARTUP_SECONDS} s" if isinstance(error, TimeoutError) else f"({self._ending()})"
            raise failure(f"a worker did not start {why}:\n{self._take_output()[-2000:]}") from None
        assert isinstance(ready, Ready)
        self.environment = ready.environment

    @property
    def alive(self) -> bool:
        return not self._stopped and self._process.poll() is None

    def run(self, task: Task, limits: Limits) -> Reply:
        reply = self._run(task, limits)
        if self._wants_sanitizer and reply.result.verdict != "skipped":
            output = (reply.result.output or self._take_output()) if self._has_sanitizer else None
            reply = replace(reply, result=sanitizer.with_its_finding(reply.result, output))
            if reply.result.verdict == "failed":
                self.stop()  # it prints only so many reports
        return reply

    def _run(self, task: Task, limits: Limits) -> Reply:
        self._take_output()
        started = time.monotonic()
        try:
            self._connection.send_bytes(msgpack.encode(task))
            message = self._receive(limits)
        except TimeoutError as error:
            self._process.send_signal(signal.SIGUSR1)  # makes it print its stack
            time.sleep(_POLL_SECONDS)
            self.stop()
            if isinstance(error, _StillCompiling):
                return self._lost(task, f"was still compiling after {limits.compiling:g} s", started)
            return self._lost(task, f"hung: timed out after {limits.running:g} s", started)
        except (_Died, OSError):
            was_killed = self._was_killed()
            self.stop()
            reply = self._lost(task, f"crashed its process ({self._ending()})", started)
            return replace(reply, trouble="killed") if was_killed else reply
        assert isinstance(message, Reply)
        # A case that ran out of memory is tried again, and should then find all of it free.
        if message.poisoned or (message.trouble == "out of memory" and task.action == "check"):
            self.stop()
        if message.result.verdict in ("failed", "error"):
            return replace(message, result=replace(message.result, output=self._take_output()))
        return message

    def stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                self._process.send_signal(signal.SIGKILL)  # a new fork may not lead a group yet
            self._janitor.end_now(self._process.pid)  # its compilers too
            self._process.wait()

    def _was_killed(self) -> bool:
        """By something outside it, which says nothing about the case."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)  # the pipe closes just before the exit status is set
        return self._process.returncode in (-signal.SIGKILL, -signal.SIGTERM) and not self._whereabouts.is_signalling

    def _receive(self, limits: Limits) -> Ready | Reply:
        running = compiling = 0.0
        while running < limits.running:
            began = time.monotonic()
            if self._connection.poll(_POLL_SECONDS):
                try:
                    return _MESSAGES.decode(self._connection.recv_bytes())
                except EOFError:
                    raise _Died from None
            if not self.alive:  # a child that it forked may hold the pipe open
                raise _Died
            if not self._whereabouts.is_compiling:
                running += time.monotonic() - began
            elif (compiling := compiling + time.monotonic() - began) > limits.compiling:
                raise _StillCompiling
        raise TimeoutError

    def _lost(self, task: Task, what: str, started: float) -> Reply:
        output, acting = self._take_output(), self._whereabouts.read()
        frame = _innermost_project_frame(output, self._root)
        where = f"\n  {frame}" if frame else ""
        who = "worker" if acting.party == "kernelgate" else acting.party
        message = f"{acting.preamble}the {who} {what}{where}"
        verdict: CheckVerdict = "failed" if acting.party == "kernel" else "error"
        result = Result.of(
            task.case,
            self.environment.hardware,
            verdict,
            message,
            findings=[Finding(acting.check, verdict, message, kind="crash or hang")] if acting.check else [],
            seconds=round(time.monotonic() - started, 3),
            output=output,
        )
        return Reply(result, self.environment, poisoned=True)

    def _ending(self) -> str:
        code = self._process.returncode or 0
        return f"{signal.Signals(-code).name}, {signal.strsignal(-code)}" if -32 < code < 0 else f"exit status {code}"

    def _take_output(self) -> str:
        self._output.seek(max(self._output.seek(0, os.SEEK_END) - _OUTPUT_KEPT, 0))
        text = self._output.read().decode(errors="replace")
        self._output.truncate(0)
        return text.strip()


def _innermost_project_frame(output: str, root: str) -> str | None:
    """From faulthandler's dump, which begins with the innermost frame and escapes all but ASCII."""
    root, platform = (f"{each}{os.sep}".encode("ascii", "backslashreplace").decode() for each in (root, PLATFORM))
    for line in output.splitlines():
        if f'File "{root}' in line and "site-packages" not in line and platform not in line:
            return line.strip().replace(root, "")
    return None
