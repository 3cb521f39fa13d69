"""One run of a command: it selects the cases, opens the workers, gathers the results and has them reported."""

import argparse
import datetime
import platform
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ... import interruption
from ...compare.verdict import EXIT_CODES, conclude
from ...errors import InfrastructureError, UsageError
from ...manifest import project as projects
from ...manifest.overrides import parse_overrides
from ...manifest.selection import Selection, on_device
from ...records.case import Case, Kind
from ...records.result import BLOCKING, INCONCLUSIVE, Result, Verdict
from ...records.run import RUN_FORMAT, Ceilings, Environment, Run
from ...records.task import Action, Reply, Task, Tree
from ...report.overview import naming_its_hardware
from ...report.progress import Progress
from ...runner import cargo
from ...runner.pool import Pool
from ...runner.pools import pools
from ...runner.schedule import Hint
from ...runner.session import Session, SessionOptions
from ...runner.timeline import Timeline
from .. import git
from . import sources
from .invocation import demand_of, repeat_command
from .ledger import Ledger
from .outputs import Outputs


class Job:
    # Of the GPU model whose turn it is. Known once its workers are up, which is before any stage runs.
    pool: Pool
    cases: list[Case]
    environment: Environment
    results: list[Result]

    def __init__(self, arguments: argparse.Namespace, kinds: list[Kind], sanitize: bool = False) -> None:
        self.arguments, self._demand = arguments, demand_of(arguments, sanitize)
        self.overrides = parse_overrides(arguments.set)
        self.project = projects.load(*projects.locate(Path.cwd(), arguments.manifest), self.overrides, arguments.seed)
        self.tree = Tree(str(self.project.root), self.project.pythonpath)
        self.selection = Selection(kinds, arguments.op, arguments.case, arguments.nightly)
        self._candidates = self.selection.require(self.project.cases)
        self.commit, self._dirty = git.head(self.project.root)
        self.outputs = Outputs(self.project.root, arguments.command, arguments.out, arguments.store)
        self.progress = Progress(animated=self._demand.workers != 0)
        self.started = datetime.datetime.now(datetime.UTC)
        self.notes: list[str] = []
        self.review: list[str] = []
        self.ceilings: dict[str, Ceilings | None] = {}
        self._environments: list[Environment] = []
        self._timeline = Timeline()

    @property
    def takes_whole_operators(self) -> bool:
        return not any(getattr(self.arguments, name) for name in ("case", "keyword", "set", "last_failed"))

    def run(
        self,
        stages: Callable[[], None],
        also_inconclusive: Collection[Verdict] = (),
        base: tuple[str, Tree] | None = None,
    ) -> int:
        """`stages` is called once for each GPU model. `base` is a gate's merge base, and its files."""
        arguments, self._base = self.arguments, base
        self._files = sources.source_files(self.tree, self.project.ship, self.outputs.own_folders)
        code = sources.digests(self.project.root, [*self._files, self.project.manifest])
        self._ledger = Ledger(self.outputs.folder, arguments, code | {"the merge base": base[0] if base else ""})
        self.outputs.clear()
        flags = {
            name: getattr(arguments, name) for name in ("keyword", "exit_first", "last_failed", "pdb", "show_output")
        }
        options = SessionOptions(self.outputs.folder, self.outputs.cache, **flags)
        ops_by_id = {case.id: case.operator.name for case in self._candidates}
        try:
            Session(ops_by_id, options, lambda session: self._in_session(session, stages)).run()
        except (KeyboardInterrupt, InfrastructureError):
            if not self._environments:  # no worker came up
                self.environment = Environment(self._demand.device or "cpu", "unknown hardware", "none")
                self._environments, self.cases = (
                    [self.environment],
                    on_device(self._candidates, self.environment.device),
                )
            with interruption.held_back():  # what was learnt is kept, but is never a pass
                self.outputs.publish(self._broken_off(self._as_run(also_inconclusive)))
            raise
        if not self._ledger.results:
            raise UsageError("no case is selected: those chosen time a backward pass, and their operator has none")
        run = self._as_run(also_inconclusive)
        with interruption.held_back():
            is_stored = self.outputs.publish(run)
        self._ledger.close()
        return EXIT_CODES["undecided" if run.verdict == "pass" and not is_stored else run.verdict]

    def task(self, case: Case, action: Action, peer: str | None = None) -> Task:
        return Task(case, action, self.arguments.seed, peer)

    def hint(self, case: Case) -> Hint:
        return Hint(f"{case.operator.name} {case.params.get('dtype')}", self.outputs.durations.get(case.id))

    def missing(self, cases: Sequence[Case]) -> list[Case]:
        """Those that have no result yet, which is all of them unless the run was resumed."""
        return [case for case in cases if (self.environment.hardware, case.id) not in self._ledger.results]

    def result_of(self, reply: Reply) -> Result:
        """Of a reply from the work tree. An import path or a keyword can be found wrong only on a worker."""
        if reply.trouble == "bad manifest":
            raise UsageError(f"{self.project.manifest}: {reply.result.message}")
        return reply.result

    def record(self, result: Result, is_from_journal: bool = False) -> None:
        if result.verdict in BLOCKING | INCONCLUSIVE and not result.repeat:
            result = replace(result, repeat=self.repeat_command(result, {}))
        if self._ledger.add(result, None if is_from_journal else self.environment):
            self.results.append(result)
            is_one_of_many = len(self._demand.models) > 1 or "all" in self._demand.models
            self.progress.show(shown := naming_its_hardware(result) if is_one_of_many else result)
            self._session.record(shown)

    def repeat_command(self, result: Result, sizes: dict[str, int]) -> str:
        return repeat_command(self.arguments, self.pool, result, sizes)

    def _in_session(self, session: Session, stages: Callable[[], None]) -> None:
        self._session = session
        selected = [case for case in self._candidates if case.id in session.selected]
        if not selected:
            raise UsageError(f"no case is selected: -k {self.arguments.keyword!r} matches no id")
        session.commit_info = {"id": self.commit, "dirty": self._dirty, "project": self.project.root.name}
        each_pool = pools(self._demand, self.tree, session.pytest, self._timeline, self._pack)
        with self.progress, closing(each_pool):
            for self.pool in each_pool:
                self.cases, self.results = on_device(selected, self.pool.device), []
                if not self.cases:
                    raise UsageError(f"no case is selected: `devices` allows none of them on {self.pool.device}")
                try:
                    self._on_this_pool(stages)
                finally:
                    self.notes += [f"{what} ({n}×)." for what, n in Counter(self.pool.fleet.incidents).items()]

    def _on_this_pool(self, stages: Callable[[], None]) -> None:
        self.environment = self.pool.environment()
        self._environments.append(self.environment)
        self._session.machine_info = {"node": platform.node(), **msgspec.to_builtins(self._environments[0])}
        for result in (earlier := self._ledger.earlier(self.environment)):
            self.record(result, is_from_journal=True)
        if earlier:
            self.notes.append(f"Resumed: {len(earlier)} results on {self.environment.hardware} are from before.")
        stages()

    def _pack(self) -> cargo.Cargo:
        sources.require_matches(self.project.root, self.project.ship)
        files = {self.tree.root: self._files}
        if self._base and Path(self._base[1].root).is_dir():
            files[self._base[1].root] = sources.source_files(self._base[1])
        return cargo.pack(files)

    def _as_run(self, also_inconclusive: Collection[Verdict]) -> Run:
        order = {case.id: index for index, case in enumerate(self.cases)}
        hardware = [each.hardware for each in self._environments]
        results = sorted(
            self._ledger.results.values(), key=lambda it: (hardware.index(it.hardware), order.get(it.id, len(order)))
        )
        verdict, reasons = conclude(results, also_inconclusive)
        return Run(
            format=RUN_FORMAT,
            command=self.arguments.command,
            verdict=verdict,
            reasons=reasons,
            notes=list(dict.fromkeys(self.notes)),
            review=list(dict.fromkeys(self.review)),
            commit=self.commit,
            subject=git.subject(self.project.root) if self.commit else "",
            dirty=self._dirty,
            ceilings=self.ceilings.get(hardware[0]),
            timeline=self._timeline.spans,
            base=self._base[0] if self._base else None,
            started=self.started.strftime("%Y-%m-%dT%H:%M:%SZ"),
            seconds=round((datetime.datetime.now(datetime.UTC) - self.started).total_seconds(), 1),
            seed=self.arguments.seed,
            environment=self._environments[0],
            other_environments=self._environments[1:],
            results=results,
        )

    def _broken_off(self, run: Run) -> Run:
        unfinished = [
            Result.of(case, self.environment.hardware, "skipped", "the run broke off before it had a result")
            for case in self.missing(self.cases)
        ]
        reason = f"the run broke off after {len(self.cases) - len(unfinished)} of {len(self.cases)} cases"
        advice = ["The same command with --resume runs the rest."] if self._ledger.can_be_resumed else []
        advice += ["The baseline is as it was."] if getattr(self.arguments, "accept", False) else []
        return replace(
            run,
            verdict="fail" if run.verdict == "fail" else "undecided",
            reasons=[*run.reasons, reason],
            notes=run.notes + advice,
            results=run.results + unfinished,
        )
