"""One run of a command: it selects the cases, opens the workers, gathers the results and writes the reports."""

import argparse
import datetime
import os
import platform
import shlex
from collections.abc import Callable, Collection
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ...compare.verdict import EXIT_CODES, conclude
from ...errors import InfrastructureError, UsageError
from ...manifest import project as projects
from ...manifest.overrides import parse_overrides
from ...manifest.selection import Selection, on_device
from ...records.case import Case, Kind
from ...records.result import BLOCKING, INCONCLUSIVE, Result, Verdict
from ...records.run import RUN_FORMAT, Ceilings, Environment, Run, RunVerdict
from ...records.task import Action, Reply, Task, Tree
from ...report.progress import Progress
from ...runner.pool import Pool, open_pool
from ...runner.session import Session, SessionOptions
from .. import git
from .outputs import Outputs


class Job:
    # Known once the workers are up, which is before any stage runs.
    pool: Pool
    cases: list[Case]

    def __init__(self, arguments: argparse.Namespace, kinds: list[Kind], sanitize: bool = False) -> None:
        self.arguments, self._sanitize = arguments, sanitize
        self.overrides = parse_overrides(arguments.set)
        self.project = projects.load(*projects.locate(Path.cwd(), arguments.manifest), self.overrides, arguments.seed)
        self.selection = Selection(kinds, arguments.op, arguments.case, arguments.nightly)
        self._candidates = self.selection.require(self.project.cases)
        debugging = arguments.pdb or arguments.show_output
        if debugging and arguments.workers:
            raise UsageError("--pdb and -s work only in this process; use --workers 0")
        self._workers = 0 if debugging else arguments.workers
        if self._workers == 0 and arguments.address:
            raise UsageError("--workers 0 runs without Ray, so it cannot be used with --address")
        if self._workers == 0 and sanitize:
            raise UsageError("--sanitize wraps worker processes, so it cannot be used with --workers 0, --pdb or -s")
        self.address: str | None = arguments.address or os.environ.get("RAY_ADDRESS") or None
        self.commit, self._dirty = git.head(self.project.root)
        self.outputs = Outputs(self.project.root, arguments.command, arguments.out)
        self.progress = Progress(animated=self._workers != 0)
        self.started = datetime.datetime.now(datetime.UTC)
        self.results: list[Result] = []
        self.notes: list[str] = []
        self.review: list[str] = []
        self.ceilings: Ceilings | None = None
        self._environment: Environment | None = None

    @property
    def environment(self) -> Environment:
        self._environment = self._environment or self.pool.environment()
        return self._environment

    @property
    def takes_whole_operators(self) -> bool:
        return not any(getattr(self.arguments, name) for name in ("case", "keyword", "set", "last_failed"))

    def run(
        self, stages: Callable[[], None], also_inconclusive: Collection[Verdict] = (), base: str | None = None
    ) -> int:
        arguments = self.arguments
        self.outputs.clear()
        flags = {
            name: getattr(arguments, name) for name in ("keyword", "exit_first", "last_failed", "pdb", "show_output")
        }
        options = SessionOptions(self.outputs.folder, self.outputs.cache, **flags)
        ops_by_id = {case.id: case.operator.name for case in self._candidates}
        try:
            Session(ops_by_id, options, lambda session: self._in_session(session, stages)).run()
        except (KeyboardInterrupt, InfrastructureError):
            if self.results and self._environment:  # what was learnt is kept, but is never a pass
                verdict, reasons = conclude(self.results, also_inconclusive)
                reasons.append(f"the run broke off after {len(self.results)} of {len(self.cases)} cases")
                self._publish("fail" if verdict == "fail" else "undecided", reasons, base)
            raise
        if not self.results:
            raise UsageError("no case is selected: those chosen time a backward pass, and their operator has none")

        verdict, reasons = conclude(self.results, also_inconclusive)
        self._publish(verdict, reasons, base)
        return EXIT_CODES[verdict]

    def _publish(self, verdict: RunVerdict, reasons: list[str], base: str | None) -> None:
        arguments = self.arguments
        order = {case.id: index for index, case in enumerate(self.cases)}
        run = Run(
            format=RUN_FORMAT,
            command=arguments.command,
            verdict=verdict,
            reasons=reasons,
            notes=self.notes,
            review=self.review,
            commit=self.commit,
            subject=git.subject(self.project.root) if self.commit else "",
            dirty=self._dirty,
            ceilings=self.ceilings,
            timeline=self.pool.timeline.spans,
            base=base,
            started=self.started.strftime("%Y-%m-%dT%H:%M:%SZ"),
            seconds=round((datetime.datetime.now(datetime.UTC) - self.started).total_seconds(), 1),
            seed=arguments.seed,
            environment=self.environment,
            results=sorted(self.results, key=lambda result: order.get(result.id, len(order))),
        )
        self.outputs.publish(run)

    def task(self, case: Case, action: Action, peer: str | None = None) -> Task:
        return Task(case, action, self.arguments.seed, peer)

    def result_of(self, reply: Reply) -> Result:
        """Of a reply from the work tree. An import path or a keyword can be found wrong only on a worker."""
        self._environment = self._environment or reply.environment
        if reply.trouble == "bad manifest":
            raise UsageError(f"{self.project.manifest}: {reply.result.message}")
        return reply.result

    def record(self, result: Result) -> None:
        if result.verdict in BLOCKING | INCONCLUSIVE and not result.repeat:
            result = replace(result, repeat=self.repeat_command(result, {}))
        self.results.append(result)
        self.progress.show(result)
        self._session.record(result)

    def _in_session(self, session: Session, stages: Callable[[], None]) -> None:
        self._session, arguments = session, self.arguments
        selected = [case for case in self._candidates if case.id in session.selected]
        if not selected:
            raise UsageError(f"no case is selected: -k {arguments.keyword!r} matches no id")
        tree = Tree(str(self.project.root), self.project.pythonpath)
        device = None if arguments.device == "auto" else arguments.device
        with (
            self.progress,
            open_pool(
                session.pytest, tree, device, self._workers, self.address, arguments.timeout, self._sanitize
            ) as pool,
        ):
            self.pool, self.cases = pool, on_device(selected, pool.device)
            if not self.cases:
                raise UsageError(f"no case is selected: `devices` allows none of them on {pool.device}")
            try:
                stages()
            finally:
                if self._environment:
                    session.machine_info = {"node": platform.node(), **msgspec.to_builtins(self._environment)}
                session.commit_info = {"id": self.commit, "dirty": self._dirty, "project": self.project.root.name}

    def repeat_command(self, result: Result, sizes: dict[str, int]) -> str:
        arguments = self.arguments
        words = ["kernelgate", result.kind]
        if result.kind == "perf" and arguments.command == "gate":
            words = ["kernelgate", "gate", "--base", arguments.base]
            words += ["--base-python", arguments.base_python] if arguments.base_python else []
        elif arguments.command == "calibrate":
            words = ["kernelgate", "calibrate"]
        words += ["--case", result.id, "--seed", str(arguments.seed), "--device", self.pool.device]
        settings = [*arguments.set, *(f"{name}={size}" for name, size in sizes.items())]
        words += [word for setting in settings for word in ("--set", setting)]
        words += ["--sanitize"] if self._sanitize else []
        for name in ("manifest", "address"):
            words += [f"--{name}", str(getattr(arguments, name))] if getattr(arguments, name) else []
        words += ["--timeout", f"{arguments.timeout:g}"] if "timed out" in result.message else []
        return shlex.join(words)
