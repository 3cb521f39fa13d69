"""The leased devices, as the stages of a command use them: shared by several processes, or each held alone."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from msgspec.structs import replace

from ..errors import SeatLost
from ..records.case import Device
from ..records.run import Environment
from ..records.task import Launch, Reply, Task, Tree
from .dispatch import Dispatch, Place
from .schedule import Hint, Schedule
from .supervisor import Limits, Seat
from .timeline import Timeline

Item = TypeVar("Item")
Answer = TypeVar("Answer")
_ACTIVITIES = {
    "check": "checking",
    "verify": "checking",
    "fingerprint": "checking",
    "warm": "compiling",
    "compile": "compiling",
}
_ATTEMPTS = 4


class Fleet(Protocol):
    incidents: list[str]

    def seats(self) -> list[Seat]: ...

    def drop(self, seat: Seat, why: SeatLost) -> None: ...

    def close(self) -> None: ...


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
        launch = replace(self._launch(tree), interpreted=task.action != "compile")
        with self.pool.timeline.noting(self._name(tree), activity, task.case.operator.name):
            for _ in range(_ATTEMPTS - 1):
                reply = self.seat.run(self.slot, launch, task, self.pool.limits)
                if reply.trouble != "killed":
                    return reply
                self.pool.fleet.incidents.append("Work was repeated, as a worker was killed from outside")
            reply = self.seat.run(self.slot, launch, task, self.pool.limits)
        # So often is no accident: it is, for one, how the system answers a kernel that takes all memory.
        return replace(reply, trouble=None) if reply.trouble == "killed" else reply

    def _name(self, tree: Tree | None) -> str:
        number = self.pool.numbers.setdefault(self.seat, len(self.pool.numbers))
        return f"{self.pool.label} {number}.{self.slot:02}{' base' if tree and tree != self.pool.tree else ''}"

    def _launch(self, tree: Tree | None) -> Launch:
        pool = self.pool
        return Launch(tree or pool.tree, pool.device, pool.sanitize, pool.model if pool.device == "cpu" else None)


@dataclass(frozen=True, eq=False)
class Pool:
    device: Device
    fleet: Fleet
    tree: Tree
    limits: Limits
    timeline: Timeline
    # Of the GPUs that are leased, as Ray names it.
    model: str | None = None
    sanitize: bool = False
    in_process: bool = False
    numbers: dict[Seat, int] = field(default_factory=dict)
    _homes: dict[str, str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.model or self.device

    def environment(self) -> Environment:
        [environment] = self._map(lambda lane, _: lane.start(), [None], None, most_lanes=1, slots_a_seat=1)
        return environment

    def shared(
        self,
        work: Callable[[Lane, Item], Answer],
        items: Sequence[Item],
        hint: Callable[[Item], Hint] | None = None,
        items_a_lane: int = 1,
    ) -> Iterator[Answer]:
        """Several processes on each device, but no more than one for so many items. Answers come as they finish."""
        return self._map(work, items, hint, max(len(items) // items_a_lane, 1), slots_a_seat=None)

    def alone(
        self, work: Callable[[Lane, Item], Answer], items: Sequence[Item], hint: Callable[[Item], Hint] | None = None
    ) -> Iterator[Answer]:
        """Each item has a device to itself."""
        self._on_each_seat(lambda seat, _: seat.stop(from_slot=1))
        return self._map(work, items, hint, len(items), slots_a_seat=1)

    def renew(self, *also: Tree) -> None:
        """Replace every process with a fresh one, for the work tree and these others."""
        self._on_each_seat(lambda seat, _: seat.stop(from_slot=0))
        self.start(*also)

    def start(self, *also: Tree) -> None:
        """Start the processes that `alone` uses side by side, so that none starts while another is timing."""
        if not self.in_process:
            self._on_each_seat(lambda seat, tree: Lane(self, seat, 0).start(tree), also)

    def _on_each_seat(self, action: Callable[[Seat, Tree], object], also: Sequence[Tree] = ()) -> None:
        def act(seat: Seat, tree: Tree) -> None:
            try:
                action(seat, tree)
            except SeatLost as why:
                self.fleet.drop(seat, why)

        calls = [(seat, tree) for seat in self.fleet.seats() for tree in (self.tree, *also)]
        threads = ThreadPoolExecutor(len(calls))
        try:
            list(threads.map(act, *zip(*calls, strict=True)))
        finally:
            threads.shutdown(wait=False)

    def _map(
        self,
        work: Callable[[Lane, Item], Answer],
        items: Sequence[Item],
        hint: Callable[[Item], Hint] | None,
        most_lanes: int,
        slots_a_seat: int | None,
    ) -> Iterator[Answer]:
        if self.in_process or not items:
            return (work(Lane(self, self.fleet.seats()[0], 0), item) for item in items)

        def places() -> list[Place]:
            every = [(seat, slot) for seat in self.fleet.seats() for slot in range(slots_a_seat or seat.slots)]
            return sorted(every, key=lambda place: place[1])[:most_lanes]

        hints = [hint(item) if hint else Hint("") for item in items]
        schedule = Schedule(hints, len(places()), self._homes if hint else {})
        return Dispatch(
            lambda place, index: work(Lane(self, *place), items[index]),
            schedule,
            places,
            self.fleet.drop,
            may_queue=slots_a_seat is None,
        ).answers()
