"""Runs a command's work on the leased devices, either with several workers on each or with each held exclusively."""

import dataclasses
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from ..backends import DeviceKind
from ..errors import InfrastructureError, LeaseLost
from ..records.requests import (
    Answer,
    StoreUse,
    WorkerSpec,
)
from ..records.result import Gap
from ..records.run import Environment
from ..records.targets import DEFAULT_TARGET, Target, TargetChoice
from ..records.tree import Tree
from .dispatch import Dispatcher, SlotAddress
from .gpu_groups import GpuGroups
from .process.supervisor import DeviceLease, TimeLimits
from .schedule import SchedulingHint, WorkQueue
from .throttle import MemoryThrottle
from .timeline import Timeline
from .worker_slot import WorkerSlot

Item = TypeVar("Item")


class Fleet(Protocol):
    """The source of a pool's device leases."""

    # What went wrong with the leases, for the run's notes.
    incidents: list[str]

    def leases(self) -> list[DeviceLease]:
        """Return the leased devices that are ready for work, after waiting for the first."""

    def find_group(self, count: int, preferred: DeviceLease) -> list[DeviceLease]:
        """Return all leases of a node on which the run holds `count` GPUs or more, or none if there is no such node."""

    def drop(self, lease: DeviceLease, why: LeaseLost) -> None:
        """Forget a leased device that was lost, so that it can be leased again."""

    def set_aside(self, lease: DeviceLease) -> None:
        """Give a leased device no more work, but keep holding it."""

    def close(self) -> None:
        """Release all leased devices."""


@dataclass(frozen=True)
class _SpareJob:
    """Optional work for a slot that would otherwise be idle."""

    run: Callable[[WorkerSlot], object]


@dataclass(frozen=True, eq=False)
class Pool:
    """The leased devices of one GPU model, and the settings that their workers get."""

    kind: DeviceKind
    fleet: Fleet
    tree: Tree
    limits: TimeLimits
    timeline: Timeline
    # The model of the leased GPUs, as Ray names it.
    model: str | None = None
    sanitize: bool = False
    in_process: bool = False
    # These three are passed on in `WorkerSpec`, which describes them.
    store: str | None = None
    may_time: bool = True
    is_crowded: bool = False
    # Without a GPU: whether the project's code always sees an emulated one.
    emulates_gpu: bool = False
    # What the command line says about targets, and whether the manifest lists any.
    targets: TargetChoice = field(default_factory=TargetChoice)
    has_listed_targets: bool = False
    # Without a GPU: the card of the workers that are started before they have a case.
    first_card: Target = DEFAULT_TARGET
    # By case id: the card that a case ran as, after the project refused the usual one.
    accepted_cards: dict[str, Target] = field(default_factory=dict)
    # Counts the restarts of reused workers. A request of one generation never reaches a worker of another.
    generation: int = 0
    # Called often while answers are awaited. What it raises ends the wait.
    on_poll: Callable[[], None] = field(default=lambda: None)
    # The remarks and gaps of all replies, each once and in order.
    remarks: dict[str, None] = field(default_factory=dict)
    gaps: dict[Gap, None] = field(default_factory=dict)
    store_uses: set[StoreUse] = field(default_factory=set)
    groups: GpuGroups = field(default_factory=GpuGroups)
    # Each lease's number on the timeline.
    lease_numbers: dict[DeviceLease, int] = field(default_factory=dict)
    throttle: MemoryThrottle = field(default_factory=MemoryThrottle)
    # The node that has compiled the code of each group of items.
    _node_of_group: dict[str, str] = field(default_factory=dict)

    def with_targets(self, choice: TargetChoice, listed: Sequence[Sequence[Target]]) -> "Pool":
        """Return this pool for a run that makes a `choice` of targets. `listed` has those of each of its cases."""
        first_card = choice.cards_to_emulate(listed[0])[0] if self.is_interpreted else DEFAULT_TARGET
        return dataclasses.replace(
            self, targets=choice, has_listed_targets=any(listed), first_card=first_card, accepted_cards={}
        )

    def make_worker_spec(self, tree: Tree | None, card: Target | None = None) -> WorkerSpec:
        """Return the settings for a worker that imports the project from the copy `tree`, or from the work tree.

        `card` is what it passes for if it has no GPU. Any but the default comes with the emulated GPU.
        """
        card = card or self.first_card
        return WorkerSpec(
            tree or self.tree,
            self.kind.name,
            sanitize=self.sanitize,
            leased_gpu_model=None if self.kind.needs_gpu else self.model,
            store=self.store,
            edition=self.generation,
            may_time=self.may_time,
            is_crowded=self.is_crowded,
            emulates_gpu=(self.emulates_gpu or card != DEFAULT_TARGET) and not self.kind.needs_gpu,
            card=card,
        )

    @property
    def is_interpreted(self) -> bool:
        """Whether kernels run in Triton's interpreter, and not on a GPU."""
        return not self.kind.needs_gpu

    @property
    def slots(self) -> int:
        """The number of worker slots on all leased devices together."""
        return sum(lease.slots for lease in self.fleet.leases())

    def choose_environment(self) -> Environment:
        """Start a worker, and return its hardware and software versions, which stand for the whole pool.

        If the pool's GPUs turn out to differ, first stop using all but those of the commonest model.
        """
        if self.kind.needs_gpu and len(self.fleet.leases()) > 1:
            self._set_aside_other_models()
        [environment] = self._map(lambda slot, _: slot.start(), [None], None, max_slots=1, slots_per_lease=1)
        return environment

    def map_shared(
        self,
        work: Callable[[WorkerSlot, Item], Answer],
        items: Sequence[Item],
        hint: Callable[[Item], SchedulingHint] | None = None,
        items_a_slot: int = 1,
        spare: Sequence[Callable[[WorkerSlot], object]] = (),
        follow_up: Callable[[Answer], Sequence[Item]] = lambda _: (),
    ) -> Iterator[Answer]:
        """Call `work` for each item, with several workers sharing each device, and yield the answers as they finish.

        `work` is given a worker's slot and the item. `hint` gives what decides an item's order and node, such as its
        expected time. At most one worker is used for every `items_a_slot` items. The `spare` functions are optional
        work for idle workers: they run last, give no answer, and may fail. `follow_up` is given each answer, and
        returns further items, which run next.
        """

        def run_job(slot: WorkerSlot, job: Item | _SpareJob) -> list[Answer]:
            """Run `work` on an item and return [its answer], or run an optional background job and return [].

            An infrastructure error in an optional job is ignored.
            """
            if not isinstance(job, _SpareJob):
                return [work(slot, job)]
            with suppress(InfrastructureError):
                job.run(dataclasses.replace(slot, is_last_attempt=True))
            return []

        def get_hint(job: Item | _SpareJob) -> SchedulingHint:
            """Return what a job is scheduled by, such as its expected time. An optional background job goes last."""
            if hint and not isinstance(job, _SpareJob):
                return hint(job)
            return SchedulingHint(f"spare {id(job)}", seconds=-1.0)

        jobs: list[Item | _SpareJob] = [*items, *map(_SpareJob, spare)]
        lists = self._map(
            run_job,
            jobs,
            get_hint if hint else None,
            max_slots=max(len(items) // items_a_slot, 1) + len(spare),
            slots_per_lease=None,
            follow_up=lambda answers: [item for answer in answers for item in follow_up(answer)],
        )
        return (answer for answers in lists for answer in answers)

    def map_exclusive(
        self,
        work: Callable[[WorkerSlot, Item], Answer],
        items: Sequence[Item],
        hint: Callable[[Item], SchedulingHint] | None = None,
        follow_up: Callable[[Answer], Sequence[Item]] = lambda _: (),
        keeps_idle_workers: bool = False,
    ) -> Iterator[Answer]:
        """Call `work` for each item, with a whole device for each, and yield the answers as they finish.

        `work` is given a worker's slot and the item. `hint` gives what decides an item's order and node, such as its
        expected time. `follow_up` is given each answer, and returns further items, which run next. The workers of the
        other slots are ended for their memory, unless it `keeps_idle_workers`.
        """
        if not keeps_idle_workers:
            self.stop(from_slot=1)
        return self._map(work, items, hint, len(items), slots_per_lease=1, follow_up=follow_up)

    def stop(self, from_slot: int = 0) -> None:
        """Kill the workers of the slots numbered `from_slot` and higher, on every device. Later work gets new ones."""
        self._call_on_each_lease(lambda lease, _: lease.stop(from_slot))

    def start(self, *also: Tree, first: Callable[[WorkerSlot, Tree], object] = WorkerSlot.start) -> None:
        """Start the workers that will time kernels, all at once, so that none starts while another is timing.

        Each device gets one for the user's work tree, and one for each other copy of the project in `also`. Each is
        started by calling `first` with its slot and its copy.
        """
        if not self.in_process:
            self._call_on_each_lease(lambda lease, tree: first(WorkerSlot(self, lease, 0), tree), also)

    def start_in_background(self) -> None:
        """Start a worker in every slot, without waiting for them."""

        def start_worker(lease: DeviceLease, slot: int) -> None:
            """Start one slot's worker, and ignore a failure: the first request to that slot will report it."""
            with suppress(InfrastructureError):
                lease.start(slot, self.make_worker_spec(None))

        for lease in self.fleet.leases():
            for slot in range(lease.slots):
                threading.Thread(target=start_worker, args=(lease, slot), daemon=True).start()

    def _set_aside_other_models(self) -> None:
        """Stop using the leases whose GPU is not of the commonest model. Ray takes a machine's GPUs to be all alike."""
        hardware_by_lease: dict[DeviceLease, str] = {}

        def record_hardware(lease: DeviceLease, _: Tree) -> None:
            """Start a lease's first worker, and note the hardware that it reports."""
            hardware_by_lease[lease] = WorkerSlot(self, lease, 0).start().hardware

        self._call_on_each_lease(record_hardware)
        if not hardware_by_lease:
            return
        [(commonest, _)] = Counter(sorted(hardware_by_lease.values())).most_common(1)
        for lease, hardware in hardware_by_lease.items():
            if hardware != commonest:
                self.fleet.set_aside(lease)
                self.fleet.incidents.append(f"A GPU of another model was left out: {hardware}")

    def _call_on_each_lease(
        self, action: Callable[[DeviceLease, Tree], object], other_trees: Sequence[Tree] = ()
    ) -> None:
        """Call `action(lease, tree)` in parallel for every leased device and copy of the project, and wait for all.

        The copies are the user's work tree and `other_trees`. A device that turns out to be lost is dropped from the
        pool.
        """

        def call_or_drop_lease(lease: DeviceLease, tree: Tree) -> None:
            """Call the action, and drop the lease from the fleet if it turns out to be lost."""
            try:
                action(lease, tree)
            except LeaseLost as why:
                self.fleet.drop(lease, why)

        calls = [(lease, tree) for lease in self.fleet.leases() for tree in (self.tree, *other_trees)]
        threads = ThreadPoolExecutor(len(calls))
        try:
            list(threads.map(lambda call: call_or_drop_lease(*call), calls))
        finally:
            threads.shutdown(wait=False)

    def _map(
        self,
        work: Callable[[WorkerSlot, Item], Answer],
        items: Sequence[Item],
        hint: Callable[[Item], SchedulingHint] | None,
        max_slots: int,
        slots_per_lease: int | None,
        follow_up: Callable[[Answer], Sequence[Item]] = lambda _: (),
    ) -> Iterator[Answer]:
        """Call `work(slot, item)` for each item on at most `max_slots` workers, and yield the answers as they finish.

        `slots_per_lease` limits the workers on each device, unless it is None. `hint` gives what decides an item's
        order and node, such as its expected time. `follow_up` is given each answer and returns further items, each of
        which may take one more worker.
        """
        queue = list(items)
        if self.in_process or not items:
            for item in queue:
                answer = work(WorkerSlot(self, self.fleet.leases()[0], 0), item)
                queue += follow_up(answer)
                yield answer
            return

        def list_slots() -> list[SlotAddress]:
            """Return the workers to use now, up to the allowed number, spread over as many devices as possible."""
            slots: list[SlotAddress] = []
            for lease in self.fleet.leases():
                slots += [SlotAddress(lease, number) for number in range(slots_per_lease or lease.slots)]
            return sorted(slots, key=lambda slot: slot.number)[: max_slots + len(queue) - len(items)]

        def run_item(slot: SlotAddress, index: int, is_last_attempt: bool) -> Answer:
            """Call `work` for the item at `index` on a slot."""
            is_shared = slots_per_lease is None and len(queue) > 1
            return work(WorkerSlot(self, slot.lease, slot.number, is_last_attempt, is_shared), queue[index])

        hints = [hint(item) if hint else SchedulingHint("") for item in items]
        dispatcher = Dispatcher(
            run_item,
            WorkQueue(hints, len(list_slots()), self._node_of_group if hint else {}),
            list_slots=list_slots,
            on_lease_lost=self.fleet.drop,
            on_worker_killed=self._note_killed_worker,
            on_poll=self.on_poll,
            may_prefetch=slots_per_lease is None,
        )
        with closing(dispatcher.run()) as answers:
            for answer in answers:
                for item in follow_up(answer):
                    queue.append(item)
                    dispatcher.add(len(queue) - 1)
                yield answer

    def _note_killed_worker(self) -> None:
        """Add to the run's notes that work was repeated because a worker was killed."""
        self.fleet.incidents.append("Work was repeated, as a worker was killed from outside")
