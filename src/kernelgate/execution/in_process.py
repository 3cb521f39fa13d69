"""Runs the work tree's requests in the driver's own process, where a debugger can reach them: `--workers 0`."""

import os
import pdb
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from msgspec.structs import replace

from ..backends import device_kinds
from ..backends.base import available_device
from ..errors import LeaseLost
from ..harness import blame
from ..records.case import Device
from ..records.requests import (
    Answer,
    Check,
    DigestTimedCall,
    Measure,
    Reply,
    Request,
    RunScript,
    WorkerSpec,
    request_without_variation,
)
from ..records.result import Reason
from ..records.run import Environment
from ..worker.worker import RequestOutcome, Worker
from .capacity import count_cores
from .process.supervisor import DeviceLease, Supervisor, TimeLimits
from .process.worker_process import is_compiler_running

_NO_LIMITS = TimeLimits(running=0, compiling=0)


class InProcessLease:
    """A `DeviceLease` whose one slot is this process. It is also the `Fleet` that holds only that lease."""

    node = "here"
    slots = 1
    gpu_ids: tuple[str, ...] = ()

    def __init__(self, device: Device | None, debugs: bool, shows_output: bool) -> None:
        """Prepare to run requests on a device, by default the best there is. `debugs` opens pdb on a failure."""
        self.kind = device_kinds()[device or available_device()]
        self._debugs = debugs
        self._shows_output = shows_output or debugs
        self._worker: Worker | None = None
        self._spec: WorkerSpec | None = None
        # Once this process cannot be trusted with another case, worker processes take over.
        self._is_poisoned = False
        self._is_known_to_be_shareable = False
        self._has_imported_a_candidate = False
        # A base has modules of the same names, and peers must be kept away, so they get processes of their own.
        self._supervisor = Supervisor({})
        self.incidents: list[str] = []

    def leases(self) -> list[DeviceLease]:
        """Return a list of this one device, since a run without Ray has no other."""
        return [self]

    def find_group(self, count: int, preferred: DeviceLease) -> list[DeviceLease]:
        """Return no leases, since only Ray leases several GPUs."""
        return []

    def drop(self, lease: DeviceLease, why: LeaseLost) -> None:
        """Raise `why`, since no other device can take the place of this one."""
        raise why

    def set_aside(self, lease: DeviceLease) -> None:
        """Do nothing, since there is no other device to prefer."""

    def start(self, slot: int, spec: WorkerSpec) -> Environment:
        """Start a worker with the settings `spec`, in this process if possible, and return its environment.

        That is its hardware and software versions.
        """
        if spec.tree.needs_its_own_process:
            self._require_room_for_a_process(spec)
            return self._supervisor.start(slot, spec)
        return self._get_or_create_worker(spec).environment

    def run(self, slot: int, spec: WorkerSpec, request: Request[Answer], limits: TimeLimits) -> Reply[Answer]:
        """Run a request in this process if possible, or else in a worker process, and return the reply."""
        if (
            spec.tree.needs_its_own_process
            or spec.purpose != "kernels"
            or self._is_poisoned
            or (spec.only_case and not self._is_free_for_a_candidate(request))
            or self._is_set_up_otherwise(spec)
        ):
            self._require_room_for_a_process(spec)
            return self._supervisor.run(slot, spec, request, limits)
        worker = self._get_or_create_worker(spec)
        output_context = nullcontext() if self._shows_output else _discard_output()
        with output_context, _enforce_time_limit(_NO_LIMITS if self._debugs else limits):
            outcome = worker.carry_out(request)
        reply = outcome.reply
        if request.case.test_file or isinstance(request, RunScript):  # these only prefer a fresh process
            self._is_poisoned = not blame.is_device_working()
        else:
            self._is_poisoned = reply.poisoned
        if retry := request_without_variation(request, reply):
            return self.run(slot, spec, retry, limits)
        is_debuggable = (
            isinstance(request, Check | Measure | DigestTimedCall) and reply.result.reason != Reason.NO_GRADIENTS
        )
        if self._debugs and is_debuggable:
            _debug_failure(outcome)
        del outcome  # its traceback would keep the case's tensors alive
        worker.free_memory()
        return reply

    def stop(self, from_slot: int) -> None:
        """Kill the separate worker processes of the slots numbered `from_slot` and higher."""
        self._supervisor.stop(from_slot)

    def retire(self, slot: int) -> None:
        """Kill one slot's separate worker processes, once they have answered."""
        self._supervisor.retire(slot)

    def close(self) -> None:
        """Kill all separate worker processes."""
        self._supervisor.close()

    def _is_free_for_a_candidate(self, request: Request[Answer]) -> bool:
        """Return whether this process may import a candidate: only the first, and only for --pdb or -s."""
        if not self._shows_output or not isinstance(request, Check) or self._has_imported_a_candidate:
            return False
        self._has_imported_a_candidate = True
        return True

    def _require_room_for_a_process(self, spec: WorkerSpec) -> None:
        """Raise InfrastructureError if the GPU admits only one process. It is asked once."""
        if spec.device == self.kind.name and not self._is_known_to_be_shareable:
            self.kind.measure_free_bytes(os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0])
            self._is_known_to_be_shareable = True

    def _is_set_up_otherwise(self, spec: WorkerSpec) -> bool:
        """Return whether this process has a worker already, for another device or card than `spec` asks for."""
        own = self._spec or spec
        return (own.device, own.card, own.emulates_gpu) != (spec.device, spec.card, spec.emulates_gpu)

    def _get_or_create_worker(self, spec: WorkerSpec) -> Worker:
        """Return the worker that runs inside this process, creating it from `spec` on first use."""
        if self._worker is None:
            self._spec = spec
            self._worker = Worker(replace(spec, cores=count_cores()))
        return self._worker


def _debug_failure(outcome: RequestOutcome) -> None:
    """Print a failed case's error and open pdb on its traceback. Do nothing if the case did not fail."""
    try:
        outcome.raise_if_wrong()
    except (Exception, SystemExit) as error:
        print(f"{outcome.reply.result.id}: {''.join(traceback.format_exception_only(error))}", flush=True)
        pdb.post_mortem(error.__traceback__)


@contextmanager
def _discard_output() -> Iterator[None]:
    """Discard what is written to stdout and stderr inside the block, also by compiled code."""
    originals = {stream: os.dup(stream.fileno()) for stream in (sys.stdout, sys.stderr)}
    with open(os.devnull, "wb") as devnull:  # noqa: PTH123
        for stream in originals:
            stream.flush()
            os.dup2(devnull.fileno(), stream.fileno())
    try:
        yield
    finally:
        for stream, original in originals.items():
            stream.flush()
            os.dup2(original, stream.fileno())
            os.close(original)


@contextmanager
def _enforce_time_limit(limits: TimeLimits) -> Iterator[None]:
    """Raise a timeout inside the block, by SIGALRM, when one call of the project's code takes too long.

    This ends a hang in Python code. One inside a GPU kernel needs a worker process, which can be killed.
    """
    started = time.monotonic()

    def on_alarm(*_: object) -> None:
        """Raise the timeout, unless a compiler is running and the limit for compiling is not reached yet."""
        if not (time.monotonic() - started < limits.compiling and is_compiler_running(os.getsid(0))):
            raise blame.TimeLimitExceeded(f"hung: timed out after {limits.running:g} s")

    def restart_timer(*_: object) -> None:
        """Restart the alarm, so that the next call gets the whole time limit."""
        nonlocal started
        started = time.monotonic()
        signal.setitimer(signal.ITIMER_REAL, limits.running, limits.running)

    previous_handler = signal.signal(signal.SIGALRM, on_alarm)
    restart_timer()
    blame.party_listeners.append(restart_timer)
    try:
        yield
    finally:
        blame.party_listeners.remove(restart_timer)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
