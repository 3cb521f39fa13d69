"""What the stages of a command work with: one GPU model's workers and cases."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..execution.pool import Item, Pool, WorkerSlot
from ..execution.schedule import Hint
from ..manifest.project import Project
from ..records.case import Case, Device
from ..records.coverage import Line
from ..records.plan import ChangedLine, Plan
from ..records.requests import Answer, Reply, Request
from ..records.result import Gap, Reason, Result, Verdict
from ..records.run import Ceilings, Environment
from ..records.tree import Tree
from ..report.progress import Progress
from ..store.baselines import BaselineFiles
from .options import Options


@dataclass(frozen=True)
class Notes:
    """What a run has to say besides its results. Stages add to it."""

    remarks: list[str] = field(default_factory=list)
    # What a change does to the gate itself.
    review: list[str] = field(default_factory=list)
    # What was not judged, where no case's result says so. Nothing else here bears on the verdict.
    gaps: list[Gap] = field(default_factory=list)
    coverage: dict[str, list[Line]] = field(default_factory=dict)
    ceilings: dict[str, Ceilings | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Testbed:
    options: Options
    project: Project
    pool: Pool
    environment: Environment
    # The selected cases that this kind of device runs, and those that only another kind does.
    cases: list[Case]
    cases_elsewhere: list[Case]
    # What has been recorded on this hardware so far, by id.
    results: Mapping[str, Result]
    plan: Plan
    notes: Notes
    progress: Progress
    # How long each case took the last time.
    durations: Mapping[str, float]
    out: Path
    # The ids that --shard leaves to other shares.
    left_to_others: Collection[str] = ()

    @property
    def device(self) -> Device:
        return self.pool.kind.name

    @property
    def seed(self) -> int:
        return self.options.seed

    @property
    def owed(self) -> set[str]:
        """The ids that must get a result on this hardware. They are those of `cases`, until a stage knows better."""
        return self.plan.cases.setdefault(self.environment.hardware, set())

    def lines_to_watch(self, tree: Tree | None = None) -> list[ChangedLine] | None:
        """Say what a request is to record. A gate sets launches beside the base's, even where no line changed."""
        if self.plan.command != "gate" and not self.plan.lines:
            return None
        return [] if tree else self.plan.lines

    def pending(self, cases: Iterable[Case]) -> list[Case]:
        """Keep the cases that have no result yet, which is all of them unless the run is resumed or a share."""
        return [case for case in cases if case.id not in self.results and case.id not in self.left_to_others]

    def each(
        self,
        stage: str,
        work: Callable[[WorkerSlot, Item], Answer],
        items: Sequence[Item],
        hint: Callable[[Item], Hint] | None = None,
        alone: bool = False,
        items_a_slot: int = 1,
        spare: Sequence[Callable[[WorkerSlot], object]] = (),
    ) -> Iterator[Answer]:
        """Work through items under a progress bar: with a device to each if `alone`, and else side by side."""
        if not items:
            return
        self.progress.begin(stage, len(items))
        pool = self.pool
        for answer in pool.alone(work, items, hint) if alone else pool.shared(work, items, hint, items_a_slot, spare):
            self.progress.advance()
            yield answer

    def replies(
        self,
        stage: str,
        ask: Callable[[Item], Request[Answer]],
        items: Sequence[Item],
        hint: Callable[[Item], Hint],
        tree: Tree | None = None,
    ) -> Iterator[tuple[Item, Reply[Answer]]]:
        """Send a request for each item. One that runs out of memory is sent again, with a device to itself."""

        def send(slot: WorkerSlot, item: Item) -> tuple[Item, Reply[Answer]]:
            return item, slot.run(ask(item), tree)

        crowded_out = []
        for item, reply in self.each(stage, send, items, hint):
            if reply.result.reason == Reason.OUT_OF_MEMORY:
                crowded_out.append(item)
            else:
                yield item, reply
        yield from self.each(f"{stage} alone", send, crowded_out, hint, alone=True)

    def hint(self, case: Case) -> Hint:
        traits = frozenset(f"{key}={value}" for key, value in case.params.items())
        return Hint(f"{case.operator.name} {case.params.get('dtype')}", self.durations.get(case.id), traits)

    def result(self, case: Case, verdict: Verdict, message: str, **details: Any) -> Result:
        return Result.of(case, self.environment.hardware, verdict, message, **details)

    def baseline_files(self, root: Path) -> BaselineFiles:
        return BaselineFiles(root, self.environment, self.project.manifest_name)
