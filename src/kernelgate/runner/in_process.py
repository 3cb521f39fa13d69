"""The seat of `--workers 0`: the work tree runs in the driver's own process, where a debugger can reach it."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from ..errors import SeatLost
from ..records.case import Device
from ..records.run import Environment
from ..records.task import Launch, Reply, Task
from ..worker.bench import Bench, available_device
from ..worker.item import run_as_item
from .supervisor import Limits, Seat, Supervisor


class InProcessSeat:
    """It is also its own fleet."""

    node, slots = "here", 1

    def __init__(self, session: pytest.Session, device: Device | None) -> None:
        self.device = device or available_device()
        self._session = session
        self._bench: Bench | None = None
        # A base revision has modules of the same names, so it needs a process of its own.
        self._bases = Supervisor({})
        self.incidents: list[str] = []

    def seats(self) -> list[Seat]:
        return [self]

    def drop(self, seat: Seat, why: SeatLost) -> None:
        raise why

    def start(self, slot: int, launch: Launch) -> Environment:
        return self._bases.start(slot, launch) if launch.tree.needs_its_own_process else self._own(launch).environment

    def run(self, slot: int, launch: Launch, task: Task, limits: Limits) -> Reply:
        if launch.tree.needs_its_own_process or not launch.interpreted:
            return self._bases.run(slot, launch, task, limits)
        bench = self._own(launch)
        with _time_limit(0 if self._session.config.getoption("usepdb") else limits.running):
            return run_as_item(self._session, bench, task)

    def stop(self, from_slot: int) -> None:
        self._bases.stop(from_slot)

    def close(self) -> None:
        self._bases.close()

    def _own(self, launch: Launch) -> Bench:
        self._bench = self._bench or Bench(launch)
        return self._bench


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Ends a hang in Python code. One inside a GPU kernel needs a worker process, which can be killed."""

    def expire(*_: object) -> None:
        raise TimeoutError(f"hung: timed out after {seconds:g} s")

    previous = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
