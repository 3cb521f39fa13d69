"""The lease of `--workers 0`: the work tree runs in the driver's own process, where a debugger can reach it."""

import os
import pdb
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from msgspec.structs import replace

from ..backends import kinds
from ..backends.base import available_device
from ..errors import LeaseLost
from ..harness import blame
from ..records.case import Device
from ..records.requests import Answer, Check, Measure, Reply, Request, RunScript, Sample, WorkerSpec, again_without
from ..records.result import Reason
from ..records.run import Environment
from ..worker.worker import Outcome, Worker
from .process.supervisor import DeviceLease, Limits, Supervisor
from .process.worker_process import is_compiler_running


class InProcessLease:
    """It is also its own fleet."""

    node, slots = "here", 1

    def __init__(self, device: Device | None, debugs: bool, shows_output: bool) -> None:
        self.kind = kinds()[device or available_device()]
        self._debugs, self._shows_output = debugs, shows_output or debugs
        self._worker: Worker | None = None
        self._is_spent = False
        # A base has modules of the same names, and peers must be kept away, so they get processes of their own.
        self._others = Supervisor({})
        self.incidents: list[str] = []

    def leases(self) -> list[DeviceLease]:
        return [self]

    def drop(self, lease: DeviceLease, why: LeaseLost) -> None:
        raise why

    def set_aside(self, lease: DeviceLease) -> None:
        """There is no other lease to prefer."""

    def start(self, slot: int, spec: WorkerSpec) -> Environment:
        return self._others.start(slot, spec) if spec.tree.needs_its_own_process else self._own(spec).environment

    def run(self, slot: int, spec: WorkerSpec, request: Request[Answer], limits: Limits) -> Reply[Answer]:
        if spec.tree.needs_its_own_process or spec.purpose != "kernels" or self._is_spent:
            return self._others.run(slot, spec, request, limits)
        worker = self._own(spec)
        with (
            nullcontext() if self._shows_output else _silenced(),
            _time_limit(Limits(0, 0) if self._debugs else limits),
        ):
            outcome = worker.carry_out(request)
        # Once this process cannot be trusted with another case, worker processes take over.
        self._is_spent = outcome.reply.poisoned
        if request.case.test_file or isinstance(request, RunScript):  # these only prefer a fresh process
            self._is_spent = not blame.context_works()
        if again := again_without(request, outcome.reply):
            return self.run(slot, spec, again, limits)
        if (
            self._debugs
            and isinstance(request, Check | Measure | Sample)
            and outcome.reply.result.reason != Reason.NO_GRADIENTS
        ):
            _debug(outcome)
        reply = outcome.reply
        del outcome
        worker.tidy()
        return reply

    def stop(self, from_slot: int) -> None:
        self._others.stop(from_slot)

    def close(self) -> None:
        self._others.close()

    def _own(self, spec: WorkerSpec) -> Worker:
        self._worker = self._worker or Worker(replace(spec, cores=len(os.sched_getaffinity(0))))
        return self._worker


def _debug(outcome: Outcome) -> None:
    try:
        outcome.raise_if_wrong()
    except (Exception, SystemExit) as error:
        print(f"{outcome.reply.result.id}: {''.join(traceback.format_exception_only(error))}", flush=True)
        pdb.post_mortem(error.__traceback__)


@contextmanager
def _silenced() -> Iterator[None]:
    """Discard what is printed inside, also by compiled code."""
    streams = {stream: os.dup(stream.fileno()) for stream in (sys.stdout, sys.stderr)}
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        for stream in streams:
            stream.flush()
            os.dup2(nowhere.fileno(), stream.fileno())
    try:
        yield
    finally:
        for stream, original in streams.items():
            stream.flush()
            os.dup2(original, stream.fileno())
            os.close(original)


@contextmanager
def _time_limit(limits: Limits) -> Iterator[None]:
    """End a hang in Python code. One inside a GPU kernel needs a worker process, which can be killed."""
    started = time.monotonic()

    def expire(*_: object) -> None:
        if not (time.monotonic() - started < limits.compiling and is_compiler_running(os.getsid(0))):
            raise blame.TimeLimit(f"hung: timed out after {limits.running:g} s")

    def start_afresh(*_: object) -> None:
        nonlocal started
        started = time.monotonic()
        signal.setitimer(signal.ITIMER_REAL, limits.running, limits.running)

    previous = signal.signal(signal.SIGALRM, expire)
    start_afresh()
    blame.listeners.append(start_afresh)
    try:
        yield
    finally:
        blame.listeners.remove(start_afresh)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
