"""One worker process, as its supervisor sees it. A crash or a hang comes back as a result."""

import contextlib
import os
import pickle
import signal
import subprocess
import tempfile
import time
from multiprocessing import Pipe
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ...backends import kinds
from ...errors import InfrastructureError, LeaseLost
from ...records.requests import Answer, Check, Reply, Request, RunTests, WorkerSpec
from ...records.result import CheckVerdict, Finding, Gap, Reason, Result
from ...records.run import Environment
from ...records.status_page import StatusPage
from .janitor import members
from .spawning import PLATFORM, STARTUP_SECONDS, Spawner

_POLL_SECONDS = 0.25
_OUTPUT_KEPT = 16_000
_NO_SANITIZER = "--sanitize had no effect: it needs a GPU, and compute-sanitizer on PATH or in CUDA_HOME"


class Limits(NamedTuple):
    """Seconds for one call of a kernel, or of another of the project's functions."""

    running: float
    compiling: float


class _Died(Exception):
    pass


class _StillCompiling(TimeoutError):
    pass


class WorkerProcess:
    def __init__(self, spec: WorkerSpec, spawner: Spawner) -> None:
        self._root = spec.tree.root
        if not Path(self._root).is_dir():
            raise InfrastructureError(f"{self._root} does not exist on the node {os.uname().nodename}")
        sanitizer = kinds()[spec.device].sanitizer
        wrapper = sanitizer.command() if sanitizer and spec.sanitize else []
        self._wants_sanitizer, self._sanitizer = spec.sanitize, sanitizer if wrapper else None
        spec = replace(spec, sanitize=bool(wrapper))
        self._connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        with theirs, tempfile.TemporaryFile() as page:
            self._status_page = StatusPage(page.fileno())
            descriptors = [theirs.fileno(), page.fileno()]
            self._process = spawner.spawn(spec, wrapper, self._output, descriptors)
        self._stopped, self._janitor = False, spawner.janitor
        self._janitor.end_later(self._process.pid)
        try:
            self._connection.send(spec)  # pickled, as a file's name need not be UTF-8
            self.environment: Environment = pickle.loads(self._receive(Limits(STARTUP_SECONDS, STARTUP_SECONDS)))
        except (_Died, OSError) as error:
            failure = LeaseLost if not isinstance(error, TimeoutError) and self._was_killed() else InfrastructureError
            self.stop()
            why = f"within {STARTUP_SECONDS} s" if isinstance(error, TimeoutError) else f"({self._ending()})"
            raise failure(f"a worker did not start {why}:\n{self._take_output()[-2000:]}") from None

    @property
    def alive(self) -> bool:
        return not self._stopped and self._process.poll() is None

    def run(self, request: Request[Answer], limits: Limits) -> Reply[Answer]:
        reply = self._run(request, limits)
        if not self._wants_sanitizer or reply.result.verdict == "skipped":
            return reply
        if self._sanitizer:
            result = self._sanitizer.with_its_finding(reply.result, reply.result.output or self._take_output())
            if result.verdict in ("failed", "error"):
                self.stop()  # it prints only so many reports
            return replace(reply, result=result)
        finding = Finding("sanitizer", "skipped", _NO_SANITIZER, reason=Reason.NOT_APPLICABLE)
        message = "\n".join(filter(None, [reply.result.message, finding.message]))
        result = replace(reply.result, message=message, findings=[*reply.result.findings, finding])
        return replace(reply, result=result, gaps=[*reply.gaps, Gap(_NO_SANITIZER, Reason.UNMEASURED)])

    def _run(self, request: Request[Answer], limits: Limits) -> Reply[Answer]:
        self._take_output()
        started = time.monotonic()
        try:
            self._connection.send(request)
            reply: Reply[Answer] = pickle.loads(self._receive(limits))
        except TimeoutError as error:
            self._process.send_signal(signal.SIGUSR1)  # makes it print its stack
            time.sleep(_POLL_SECONDS)
            self.stop()
            what = f"hung: timed out after {limits.running:g} s"
            if isinstance(error, _StillCompiling):
                what = f"was still compiling after {limits.compiling:g} s"
            return self._lost(request, what, started, Reason.TIMED_OUT)
        except (_Died, OSError):
            was_killed = self._was_killed()
            self.stop()
            reason = Reason.MACHINERY_FAILED if was_killed else None
            reply = self._lost(request, f"crashed its process ({self._ending()})", started, reason)
            return replace(reply, was_killed=was_killed, rules_out="" if was_killed else reply.rules_out)
        # A case that ran out of memory is tried again, and should then find all of it free.
        if reply.poisoned or (reply.result.reason == Reason.OUT_OF_MEMORY and isinstance(request, Check | RunTests)):
            self.stop()
        if reply.result.verdict in ("failed", "error"):
            return replace(reply, result=replace(reply.result, output=self._take_output()))
        return reply

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            self._process.send_signal(signal.SIGKILL)

    def stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            self.kill()  # a new fork may not lead a group yet
            self._janitor.end_now(self._process.pid)  # its compilers too
            self._process.wait()

    def _was_killed(self) -> bool:
        """Whether something outside it ended it, which says nothing about the case."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)  # the pipe closes just before the exit status is set
        return self._process.returncode in (-signal.SIGKILL, -signal.SIGTERM) and not self._status_page.is_signalling

    def _receive(self, limits: Limits) -> bytes:
        running, compiling, call = 0.0, 0.0, self._status_page.calls
        while running < limits.running:
            began = time.monotonic()
            if self._connection.poll(_POLL_SECONDS):
                try:
                    return self._connection.recv_bytes()
                except EOFError:
                    raise _Died from None
            if not self.alive:  # a child that it forked may hold the pipe open
                raise _Died
            if call != (call := self._status_page.calls):
                running = compiling = 0.0
            elif not (self._status_page.is_compiling or is_compiler_running(self._process.pid)):
                running += time.monotonic() - began
            elif (compiling := compiling + time.monotonic() - began) > limits.compiling:
                raise _StillCompiling
        raise TimeoutError

    def _lost(self, request: Request[Answer], what: str, started: float, reason: Reason | None) -> Reply[Answer]:
        output, acting = self._take_output(), self._status_page.read()
        frame = _innermost_project_frame(output, self._root)
        where = f"\n  {frame}" if frame else ""
        who = "worker" if acting.party == "kernelgate" else acting.party
        message = f"{acting.preamble}the {who} {what}{where}\n{acting.remedy}".rstrip()
        verdict: CheckVerdict = "failed" if acting.party == "kernel" else "error"
        result = Result.of(
            request.case,
            self.environment.hardware,
            verdict,
            message,
            reason=Reason.CANNOT_LOAD if acting.is_importing else reason,
            findings=[Finding(acting.check or "accuracy", verdict, message, kind="crash or hang", severity={what: 1})],
            seconds=round(time.monotonic() - started, 3),
            output=output,
        )
        return Reply(result, self.environment, poisoned=True, rules_out=acting.refusable)

    def _ending(self) -> str:
        code = self._process.returncode or 0
        return f"{signal.Signals(-code).name}, {signal.strsignal(-code)}" if -32 < code < 0 else f"exit status {code}"

    def _take_output(self) -> str:
        self._output.seek(max(self._output.seek(0, os.SEEK_END) - _OUTPUT_KEPT, 0))
        text = self._output.read().decode(errors="replace")
        self._output.truncate(0)
        return text.strip()


def is_compiler_running(session: int) -> bool:
    return any(name in kind.compilers for name in members([session]).values() for kind in kinds().values())


def _innermost_project_frame(output: str, root: str) -> str | None:
    """Find it in faulthandler's dump, which begins with the innermost frame and escapes all but ASCII."""
    root, platform = (f"{each}{os.sep}".encode("ascii", "backslashreplace").decode() for each in (root, PLATFORM))
    for line in output.splitlines():
        if f'File "{root}' in line and "site-packages" not in line and platform not in line:
            return line.strip().replace(root, "")
    return None
