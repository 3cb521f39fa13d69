"""Spreads work over the seats' slots."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeVar

import pytest

from ..errors import InfrastructureError
from ..records.case import Device
from ..records.run import Environment
from ..records.task import Launch, Reply, Task, Tree
from .ray_start import connected
from .supervisor import Seat
from .timeline import Timeline

Item = TypeVar("Item")
Answer = TypeVar("Answer")
_ACTIVITIES = {"check": "checking", "verify": "checking", "fingerprint": "checking", "warm": "compiling"}


@dataclass(frozen=True)
class Lane:
    """One slot of one seat: it runs a task at a time."""

    pool: "Pool"
    seat: Seat
    slot: int

    def start(self, tree: Tree | None = None) -> Environment:
        with self.pool.timeline.noting(self._name(tree), "starting"):
            return self.seat.start(self.slot, self._launch(tree))

    def run(self, task: Task, tree: Tree | None = None) -> Reply:
        """In the work tree, unless another is given."""
        activity = "timing a peer" if task.peer and task.action == "measure" else _ACTIVITIES.get(task.action, "timing")
        with self.pool.timeline.noting(self._name(tree), activity, task.case.operator.name):
            return self.seat.run(self.slot, self._launch(tree), task, self.pool.timeout)

    def _name(self, tree: Tree | None) -> str:
        device = [seat for seat, _ in self.pool.seats].index(self.seat)
        return f"{self.pool.device} {device}.{self.slot:02}{' base' if tree and tree != self.pool.tree else ''}"

    def _launch(self, tree: Tree | None) -> Launch:
        return Launch(tree or self.pool.tree, self.pool.device, self.pool.sanitize)


@dataclass(frozen=True)
class Pool:
    device: Device
    seats: Sequence[tuple[Seat, int]]
    tree: Tree
    timeout: float
    sanitize: bool = False
    in_process: bool = False
    timeline: Timeline = field(default_factory=Timeline)

    def environment(self) -> Environment:
        return Lane(self, self.seats[0][0], 0).start()

    def shared(
        self, work: Callable[[Lane, Item], Answer], items: Sequence[Item], items_a_lane: int = 1
    ) -> Iterator[Answer]:
        """Several processes on each device, but no more than one for so many items. Answers come as they finish."""
        lanes = sorted(
            (Lane(self, seat, n) for seat, slots in self.seats for n in range(slots)), key=lambda it: it.slot
        )
        lanes = lanes[: max(len(items) // items_a_lane, 1)]
        # Neighbours share compiled code. Kept apart, it is compiled once instead of by every lane at the same time.
        stride = -(-len(items) // len(lanes))
        return self._map(work, [item for start in range(stride) for item in items[start::stride]], lanes)

    def alone(self, work: Callable[[Lane, Item], Answer], items: Sequence[Item]) -> Iterator[Answer]:
        """Each item has a device to itself."""
        for seat, _ in self.seats:
            seat.stop(from_slot=1)
        return self._map(work, items, [Lane(self, seat, 0) for seat, _ in self.seats])

    def renew(self, *also: Tree) -> None:
        """Replace every process with a fresh one, for the work tree and these others."""
        for seat, _ in self.seats:
            seat.stop(from_slot=0)
        self.start(*also)

    def start(self, *also: Tree) -> None:
        """Start the processes that `alone` uses side by side, so that none starts while another is timing."""
        if not self.in_process:
            starts = [(Lane(self, seat, 0), tree) for seat, _ in self.seats for tree in (self.tree, *also)]
            with ThreadPoolExecutor(len(starts)) as threads:
                list(threads.map(lambda start: start[0].start(start[1]), starts))

    def _map(self, work: Callable[[Lane, Item], Answer], items: Sequence[Item], lanes: list[Lane]) -> Iterator[Answer]:
        if self.in_process:
            yield from (work(lanes[0], item) for item in items)
            return
        pending = deque(items)
        answers: queue.SimpleQueue[tuple[Answer] | BaseException] = queue.SimpleQueue()

        def serve(lane: Lane) -> None:
            while True:
                try:
                    item = pending.popleft()
                except IndexError:
                    return
                try:
                    answers.put((work(lane, item),))
                except BaseException as error:
                    answers.put(error)
                    return

        for lane in lanes:
            # Daemons, so that Ctrl-C need not wait for a hanging kernel.
            threading.Thread(target=serve, args=(lane,), daemon=True).start()
        try:
            for _ in items:
                answer = answers.get()
                if isinstance(answer, BaseException):
                    raise answer
                yield answer[0]
        finally:
            pending.clear()


@contextmanager
def open_pool(
    session: pytest.Session,
    tree: Tree,
    device: Device | None,
    workers: int | None,
    address: str | None,
    timeout: float,
    sanitize: bool,
) -> Iterator[Pool]:
    """`device` None takes a GPU if there is one; `workers` None takes a process for each core."""
    if workers == 0:
        from .in_process import InProcessSeat  # imports torch

        seat = InProcessSeat(session, device)
        with _stopped_after(Pool(seat.device, [(seat, 1)], tree, timeout, in_process=True)) as pool:
            yield pool
        return
    with connected(address) as variables:
        from .ray_seats import lease  # imports Ray, which `connected` must do first

        with _stopped_after(Pool(*lease(device, workers, variables), tree, timeout, sanitize)) as pool:
            yield pool


@contextmanager
def _stopped_after(pool: Pool) -> Iterator[Pool]:
    try:
        yield pool
    finally:
        for seat, _ in pool.seats:
            with suppress(InfrastructureError):  # a lost actor has taken its processes with it
                seat.close()
