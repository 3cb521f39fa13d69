"""The leased devices, as the stages of a command use them: shared by several processes, or each held alone."""

import dataclasses
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from msgspec.structs import replace

from ..backends import DeviceKind
from ..errors import InfrastructureError, LeaseLost, WorkerKilled
from ..records.requests import Answer, Reply, Request, WorkerSpec
from ..records.result import Gap
from ..records.run import Environment
from ..records.tree import Tree
from .dispatch import Dispatch, Place
from .process.supervisor import DeviceLease, Limits
from .schedule import Hint, Schedule
from .timeline import Timeline

Item = TypeVar("Item")


class Fleet(Protocol):
    """Where a pool's leases come from."""

    # What went wrong with them, for the run's notes.
    incidents: list[str]

    def leases(self) -> list[DeviceLease]: ...
    def drop(self, lease: DeviceLease, why: LeaseLost) -> None: ...
    def set_aside(self, lease: DeviceLease) -> None: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class WorkerSlot:
    """A place on a leased device that runs one request at a time, in a process for each tree."""

    pool: "Pool"
    lease: DeviceLease
    number: int
    # Then a worker's death is the case's result. It is how the system answers a kernel that takes all memory.
    is_last_attempt: bool = True

    def start(self, tree: Tree | None = None) -> Environment:
        with self.pool.timeline.noting(self._name(tree), "starting"):
            return self.lease.start(self.number, self.pool.spec(tree))

    def run(self, request: Request[Answer], tree: Tree | None = None) -> Reply[Answer]:
        """Carry out a request in the work tree, or in another."""
        pool = self.pool
        activity = "timing a peer" if (request.purpose, request.activity) == ("peers", "timing") else request.activity
        with pool.timeline.noting(self._name(tree), activity, request.case.operator.name):
            reply = self.lease.run(self.number, replace(pool.spec(tree), purpose=request.purpose), request, pool.limits)
        if reply.was_killed and not self.is_last_attempt:
            raise WorkerKilled
        pool.remarks.update(dict.fromkeys(reply.remarks))
        pool.gaps.update(dict.fromkeys(reply.gaps))
        return reply

    def _name(self, tree: Tree | None) -> str:
        pool = self.pool
        lease = pool.numbers.setdefault(self.lease, len(pool.numbers))
        return f"{pool.model or pool.kind.name} {lease}.{self.number:02}{' base' if tree and tree != pool.tree else ''}"


@dataclass(frozen=True, eq=False)
class Pool:
    kind: DeviceKind
    fleet: Fleet
    tree: Tree
    limits: Limits
    timeline: Timeline
    # Of the GPUs that are leased, as Ray names it.
    model: str | None = None
    sanitize: bool = False
    in_process: bool = False
    # Where the workers share compiled kernels.
    store: str | None = None
    may_time: bool = True
    is_crowded: bool = False
    has_stand_in: bool = False
    # Workers of one edition never serve another.
    edition: int = 0
    # Called often while answers are awaited. What it raises ends the wait.
    on_poll: Callable[[], None] = field(default=lambda: None)
    # What the replies said, each once and in order.
    remarks: dict[str, None] = field(default_factory=dict)
    gaps: dict[Gap, None] = field(default_factory=dict)
    numbers: dict[DeviceLease, int] = field(default_factory=dict)
    _homes: dict[str, str] = field(default_factory=dict)

    def spec(self, tree: Tree | None) -> WorkerSpec:
        beside = None if self.kind.needs_gpu else self.model
        spec = WorkerSpec(tree or self.tree, self.kind.name, self.sanitize, beside, store=self.store)
        spec = replace(spec, has_stand_in=self.has_stand_in and not self.kind.needs_gpu)
        return replace(spec, edition=self.edition, may_time=self.may_time, is_crowded=self.is_crowded)

    @property
    def is_interpreted(self) -> bool:
        return not self.kind.needs_gpu

    @property
    def slots(self) -> int:
        return sum(lease.slots for lease in self.fleet.leases())

    def settle_environment(self) -> Environment:
        """Start the first workers and keep the commonest hardware. Ray takes a machine's GPUs to be of one model."""
        found: dict[DeviceLease, Environment] = {}
        if self.kind.needs_gpu and len(self.fleet.leases()) > 1:
            self._on_each_lease(lambda lease, _: found.setdefault(lease, WorkerSlot(self, lease, 0).start()))
        counts = Counter(sorted(environment.hardware for environment in found.values()))
        for lease, environment in found.items():
            if environment.hardware != counts.most_common(1)[0][0]:
                self.fleet.set_aside(lease)
                self.fleet.incidents.append(f"A GPU of another model was left out: {environment.hardware}")
        [environment] = self._map(lambda slot, _: slot.start(), [None], None, most_slots=1, slots_a_lease=1)
        return environment

    def shared(
        self,
        work: Callable[[WorkerSlot, Item], Answer],
        items: Sequence[Item],
        hint: Callable[[Item], Hint] | None = None,
        items_a_slot: int = 1,
        spare: Sequence[Callable[[WorkerSlot], object]] = (),
    ) -> Iterator[Answer]:
        """Work with several processes on each device, at most one for so many items. Answers come as they finish.

        `spare` work comes last, gives no answer, and may fail.
        """

        def do(slot: WorkerSlot, index: int) -> list[Answer]:
            if index < len(items):
                return [work(slot, items[index])]
            with suppress(InfrastructureError):
                spare[index - len(items)](dataclasses.replace(slot, is_last_attempt=True))
            return []

        def hint_at(index: int) -> Hint:
            return hint(items[index]) if hint and index < len(items) else Hint(f"spare {index}", -1.0)

        slots = max(len(items) // items_a_slot, 1) + len(spare)
        answers = self._map(do, range(len(items) + len(spare)), hint and hint_at, slots, slots_a_lease=None)
        return (answer for some in answers for answer in some)

    def alone(
        self,
        work: Callable[[WorkerSlot, Item], Answer],
        items: Sequence[Item],
        hint: Callable[[Item], Hint] | None = None,
    ) -> Iterator[Answer]:
        """Work with a whole device for each item."""
        self.stop(from_slot=1)
        return self._map(work, items, hint, len(items), slots_a_lease=1)

    def stop(self, from_slot: int = 0) -> None:
        """End worker processes. Later work gets fresh ones."""
        self._on_each_lease(lambda lease, _: lease.stop(from_slot))

    def start(self, *also: Tree, first: Callable[[WorkerSlot, Tree], object] = WorkerSlot.start) -> None:
        """Start the processes that `alone` uses side by side, so that none starts while another is timing."""
        if not self.in_process:
            self._on_each_lease(lambda lease, tree: first(WorkerSlot(self, lease, 0), tree), also)

    def start_in_the_background(self) -> None:
        """Start a worker in every slot. If one does not start, whoever needs it will learn why."""

        def start(lease: DeviceLease, slot: int) -> None:
            with suppress(InfrastructureError):
                lease.start(slot, self.spec(None))

        for lease in self.fleet.leases():
            for slot in range(lease.slots):
                threading.Thread(target=start, args=(lease, slot), daemon=True).start()

    def _on_each_lease(self, action: Callable[[DeviceLease, Tree], object], also: Sequence[Tree] = ()) -> None:
        def act(lease: DeviceLease, tree: Tree) -> None:
            try:
                action(lease, tree)
            except LeaseLost as why:
                self.fleet.drop(lease, why)

        calls = [(lease, tree) for lease in self.fleet.leases() for tree in (self.tree, *also)]
        threads = ThreadPoolExecutor(len(calls))
        try:
            list(threads.map(act, *zip(*calls, strict=True)))
        finally:
            threads.shutdown(wait=False)

    def _map(
        self,
        work: Callable[[WorkerSlot, Item], Answer],
        items: Sequence[Item],
        hint: Callable[[Item], Hint] | None,
        most_slots: int,
        slots_a_lease: int | None,
    ) -> Iterator[Answer]:
        if self.in_process or not items:
            return (work(WorkerSlot(self, self.fleet.leases()[0], 0), item) for item in items)

        def places() -> list[Place]:
            every = [(lease, slot) for lease in self.fleet.leases() for slot in range(slots_a_lease or lease.slots)]
            return sorted(every, key=lambda place: place[1])[:most_slots]

        hints = [hint(item) if hint else Hint("") for item in items]
        return Dispatch(
            lambda place, index, is_last: work(WorkerSlot(self, *place, is_last), items[index]),
            Schedule(hints, len(places()), self._homes if hint else {}),
            places,
            self.fleet.drop,
            lambda: self.fleet.incidents.append("Work was repeated, as a worker was killed from outside"),
            may_queue=slots_a_lease is None,
            on_poll=self.on_poll,
        ).answers()
