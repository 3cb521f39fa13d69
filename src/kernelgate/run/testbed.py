"""Defines what the stages of a command work with: one GPU model's workers and cases."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..execution.pool import Item, Pool
from ..execution.schedule import SchedulingHint
from ..execution.worker_slot import WorkerSlot
from ..manifest.project import Project
from ..records.case import Case, Device
from ..records.coverage import Line
from ..records.notes import Note
from ..records.plan import ChangedLine, Plan
from ..records.requests import Answer, Reply, Request
from ..records.result import Gap, Reason, Result, Verdict
from ..records.run import Ceilings, Environment
from ..records.tree import Tree
from ..report.progress import Progress
from ..store.baselines import BaselineFiles
from ..store.cache import Cache
from .options import Options


@dataclass(frozen=True)
class Notes:
    """What a run's report says besides its results. The stages add to it."""

    remarks: list[str | Note] = field(default_factory=list)
    # What a change does to the gate itself, for a reviewer to look at.
    review: list[str] = field(default_factory=list)
    # What was not judged, where no case's result says so. No other field here bears on the verdict.
    gaps: list[Gap] = field(default_factory=list)
    # By file.
    coverage: dict[str, list[Line]] = field(default_factory=dict)
    # By hardware.
    ceilings: dict[str, Ceilings | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Testbed:
    """One GPU model's workers and cases in a run, with the run's options, plan and notes."""

    options: Options
    project: Project
    pool: Pool
    environment: Environment
    # The selected cases that this kind of device runs, and those that only another kind does.
    cases: list[Case]
    cases_elsewhere: list[Case]
    # The results that have been recorded on this hardware so far, by id.
    results: Mapping[str, Result]
    plan: Plan
    notes: Notes
    progress: Progress
    # How many seconds each case took the last time, by id.
    durations: Mapping[str, float]
    cache: Cache
    out: Path
    # The ids of the cases that --shard leaves to other shards.
    ids_of_other_shards: Collection[str] = ()
    # By id, for cases that are to start in a given order, the highest first. Other cases start the longest first.
    priorities: Mapping[str, int] = field(default_factory=dict)

    @property
    def device(self) -> Device:
        """The kind of device that the workers use, such as "cuda" or "cpu"."""
        return self.pool.kind.name

    @property
    def seed(self) -> int:
        """The run's random seed."""
        return self.options.seed

    @property
    def owed(self) -> set[str]:
        """The mutable set of the ids of the test cases that must get a result on this hardware for the run to pass."""
        return self.plan.cases.setdefault(self.environment.hardware, set())

    def lines_to_watch(self, tree: Tree | None = None) -> list[ChangedLine] | None:
        """Return the changed kernel statements for which a worker is to record whether a test case runs them.

        They are tracked only in the work tree, so for another copy of the project, given as `tree`, the list is empty.
        With an empty list the worker records only its kernel launches, and with None it records nothing.
        """
        if not self.options.always_records_launches and not self.plan.lines:
            return None
        return [] if tree else self.plan.lines

    def pending(self, cases: Iterable[Case]) -> list[Case]:
        """Return those of `cases` that have no result yet, and that --shard has not given to another job."""
        return [case for case in cases if case.id not in self.results and case.id not in self.ids_of_other_shards]

    def map_on_workers(
        self,
        stage: str,
        work: Callable[[WorkerSlot, Item], Answer],
        items: Sequence[Item],
        hint: Callable[[Item], SchedulingHint] | None = None,
        alone: bool = False,
        items_a_slot: int = 1,
        spare: Sequence[Callable[[WorkerSlot], object]] = (),
        follow_up: Callable[[Answer], Sequence[Item]] = lambda _: (),
        keeps_idle_workers: bool = False,
    ) -> Iterator[Answer]:
        """Call `work(slot, item)` for each item in parallel, `slot` being a worker, and yield each answer when ready.

        `stage` labels the progress bar, and `hint(item)` tells the scheduler how to order and place an item. With
        `alone`, each item has a device to itself, whose other workers are ended unless it `keeps_idle_workers`.
        Otherwise several workers share a device, at most one worker for every `items_a_slot` items, and idle workers
        call the optional functions in `spare`. `follow_up` is given each answer, and returns further items.
        """

        def count_follow_ups(answer: Answer) -> Sequence[Item]:
            """Return the further work items that the caller's `follow_up` derives from a finished item's `answer`.

            Their number is added to the progress bar's total.
            """
            further = follow_up(answer)
            self.progress.add_to_total(len(further))
            return further

        if not items:
            return
        self.progress.start_stage(stage, len(items))
        if alone:
            answers = self.pool.map_exclusive(work, items, hint, count_follow_ups, keeps_idle_workers)
        else:
            answers = self.pool.map_shared(work, items, hint, items_a_slot, spare, count_follow_ups)
        for answer in answers:
            self.progress.advance()
            yield answer

    def send_requests(
        self,
        stage: str,
        ask: Callable[[Item], Request[Answer]],
        items: Sequence[Item],
        hint: Callable[[Item], SchedulingHint],
        tree: Tree | None = None,
    ) -> Iterator[tuple[Item, Reply[Answer]]]:
        """Send the request `ask(item)` to a worker for each item, in parallel, and yield each item with its reply.

        A request that runs out of memory is sent again, with a device to itself. `stage` labels the progress bar, and
        `hint(item)` tells the scheduler how to order and place an item. `tree` is the copy of the project to run, by
        default the work tree.
        """

        def send(slot: WorkerSlot, item: Item) -> tuple[Item, Reply[Answer]]:
            """Send an item's request, and return the item with the reply."""
            return item, slot.run(ask(item), tree)

        out_of_memory = []
        for item, reply in self.map_on_workers(stage, send, items, hint):
            if reply.result.reason == Reason.OUT_OF_MEMORY:
                out_of_memory.append(item)
            else:
                yield item, reply
        yield from self.map_on_workers(f"{stage} alone", send, out_of_memory, hint, alone=True)

    def hint(self, case: Case) -> SchedulingHint:
        """Return a `SchedulingHint`, from which the scheduler decides when and on which node to run a test case.

        It has a key that is equal for cases which share compiled code, and the case's last duration, parameters and
        priority.
        """
        group = f"{case.operator.name} {case.params.get('dtype')}"
        traits = frozenset(f"{key}={value}" for key, value in case.params.items())
        return SchedulingHint(group, self.durations.get(case.id), traits, self.priorities.get(case.id, 0))

    def result(self, case: Case, verdict: Verdict, message: str, **details: Any) -> Result:
        """Create a result for `case` on this testbed's hardware. `details` are further fields of `Result`."""
        return Result.of(case, self.environment.hardware, verdict, message, **details)

    def baseline_files(self, root: Path) -> BaselineFiles:
        """Return the reader and writer of this hardware's stored baseline, in the copy of the project at `root`."""
        return BaselineFiles(root, self.environment, self.project.manifest_name)
