"""One run of a command. It selects the cases, opens the workers, gathers the results and has them reported.

with open_run(options) as run:
    for testbed in run.testbeds():
        run.record(check(testbed, testbed.cases))
return run.exit_code
"""

import dataclasses
import datetime
import platform
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from .. import backends, git, interruption
from ..errors import Superseded, UsageError, suggest
from ..execution import opening
from ..execution.pool import Pool
from ..execution.ray import bundle
from ..execution.timeline import Timeline
from ..judging.case import worse
from ..judging.run import EXIT_CODES, exit_code, judge_run, undecided_as_results
from ..manifest import project as projects
from ..manifest.overrides import parse_overrides
from ..manifest.selection import on_device
from ..records.case import BUILT_IN_CHECKS, Case
from ..records.plan import Plan
from ..records.result import BLOCKING, INCONCLUSIVE, Gap, Reason, Result
from ..records.run import RUN_FORMAT, Environment, Run, Shard
from ..records.tree import Tree
from ..report import coverage
from ..report.overview import naming_its_hardware
from ..report.progress import Progress
from . import sharding, sources
from .options import Options, demand_of, repeat_command
from .outputs import Outputs
from .result_log import ResultLog
from .scope import gaps_of, scope_of
from .session import Session
from .testbed import Notes, Testbed

_NO_RESULT = "the run broke off before it had a result"


class _SeenEnough(Exception):
    """-x has had its failure."""


@contextmanager
def open_run(options: Options, base: str | None = None, begins_empty: bool = False) -> Iterator["OpenRun"]:
    """Refuse bad options before anything is touched. Once the block has begun, a report is written however it ends.

    `base` is a gate's merge base. A run that `begins_empty` needs no manifest yet, and gets its cases by `take_up`.
    """
    with ExitStack() as resources:
        run = OpenRun(options, base, begins_empty, resources)
        try:
            with run.workers:
                yield run
        except _SeenEnough:
            pass
        except Superseded:
            run.abandon()
            raise
        except BaseException as error:
            run.report_breaking_off(error)
            raise
        run.report()


class OpenRun:
    def __init__(self, options: Options, base: str | None, begins_empty: bool, resources: ExitStack) -> None:
        self.options, self._base, self._demand = options, base, demand_of(options)
        located = (projects.locate_or_choose if begins_empty else projects.locate)(Path.cwd(), options.manifest)
        overrides = parse_overrides(options.settings)
        self.project = projects.load(*located, backends.kinds(), overrides, options.seed, may_be_empty=begins_empty)
        _require_checks(options, self.project)
        # The flags may name operators and cases that only running the adopted tests will show.
        self._finds_cases = begins_empty or self.project.adopts
        self._demand = dataclasses.replace(self._demand, has_stand_in=begins_empty or bool(self.project.adopted_files))
        self._known_operators = {case.operator.name for case in self.project.cases}
        select = options.selection.pick if self._finds_cases else options.selection.require
        candidates = [] if begins_empty else select(self.project.cases)
        self.commit, self._is_dirty = git.head(self.project.root)
        self._described = git.describe(self.project.root) if self.commit else git.Commit("", "", "")
        self._branch = git.branch(self.project.root) if self.commit else ""
        self.outputs = Outputs(self.project.root, options)
        self._session = resources.enter_context(closing(Session(options, self.outputs.cache)))
        self._session.commit_info = {"id": self.commit, "dirty": self._is_dirty, "project": self.project.root.name}
        ids = self._session.select({case.id: case.operator.name for case in candidates})
        if candidates and not ids and not self._finds_cases:
            raise UsageError(f"no case is selected: -k {options.keyword!r} matches no id")
        self._selected = [case for case in candidates if case.id in ids]
        self._found: list[Case] = []
        self.tree = Tree(str(self.project.root), self.project.pythonpath)
        self._files = sources.source_files(self.tree, self.project.ship, self.outputs.own_paths)
        self._code = sources.digests(self.project.root, [*self._files, *filter(Path.exists, [self.project.manifest])])
        self.log = ResultLog(self.outputs.journal, options, self._code | {"the merge base": base or ""})
        self._shard: Shard | None = None
        self.plan = Plan(options.command, options.partial, options.require_baseline)
        self.outputs.clear()

        self.started = datetime.datetime.now(datetime.UTC)
        self.notes, self.progress = Notes(), Progress(animated=self._demand.workers != 0)
        self.workers = ExitStack()
        self.exit_code = EXIT_CODES["undecided"]
        self._testbeds: list[Testbed] = []
        self._timeline = Timeline()

    def testbeds(
        self,
        head: Tree | None = None,
        others: Sequence[Tree] = (),
        pools: Callable[..., Generator[Pool, None, None]] = opening.pools,
    ) -> Iterator[Testbed]:
        """Lease the devices of each GPU model in turn. A gate gives all its trees, and a watch its kept pools."""
        tree = head or self.tree
        self.workers.enter_context(self.progress)
        each_pool = pools(self._demand, tree, self._timeline, lambda: self._pack(tree, *others))
        for pool in self.workers.enter_context(closing(each_pool)):
            yield self._open_testbed(pool)
        if self._finds_cases and not self._shard:
            self._require_what_the_flags_name({case_id for each in self.log.results.values() for case_id in each})
        elif not self._shard and not any(self.log.results.values()):
            raise UsageError("no case is selected: those chosen time a backward pass, and their operator has none")

    @contextmanager
    def lease(self, head: Tree, base: Tree, pools: Callable[..., Generator[Pool, None, None]]) -> Iterator[Testbed]:
        """Give a testbed for one pair of trees, in place of any earlier one."""
        with self.progress, closing(pools(self._demand, head, self._timeline, lambda: self._pack(head, base))) as each:
            pool = next(each)
            self._testbeds.clear()
            yield self._open_testbed(pool)

    def settle_cases(self, find: Callable[[Testbed], list[Case]]) -> None:
        """Find adopted cases in the work tree, and keep them for every later `lease`."""
        with self.lease(self.tree, self.tree, opening.pools) as testbed:
            self._selected += find(testbed)
        self._found.clear()
        self._require_what_the_flags_name({case.id for case in self._selected})

    def take_up(self, project: projects.Project) -> Testbed:
        """Go on with a manifest that has been written meanwhile."""
        self.project, last = project, self._testbeds[-1]
        self.log.add_written(sources.digests(project.root, [*filter(Path.exists, [project.manifest])]))
        pool = dataclasses.replace(last.pool, tree=Tree(str(project.root), project.pythonpath))
        self._testbeds[-1] = dataclasses.replace(last, project=project, pool=pool)
        return self._testbeds[-1]

    def extend(self, found: Sequence[Case], operators: Iterable[str]) -> list[Case]:
        """Add to the current testbed those of some adopted cases that the flags select, and give them.

        `operators` names all that the adopted tests were seen to call.
        """
        testbed = self._testbeds[-1]
        self._known_operators.update(operators)
        taken = {case.id for case in testbed.cases}
        picked = [case for case in self.options.selection.pick(found) if case.id not in taken]
        ids = self._session.select({case.id: case.operator.name for case in picked}) if picked else set()
        cases = [case for case in picked if case.id in ids]
        self._found += cases
        testbed.cases.extend(cases)
        testbed.owed.update(ids)
        self.plan.adopted.update(case.operator.name for case in cases if case.found_in)
        return cases

    def record(self, results: Iterable[Result]) -> None:
        """Keep each result of the current testbed as it comes. Of two for one case, the worse stays."""
        testbed = self._testbeds[-1]
        for result in results:
            if result.reason == Reason.BAD_MANIFEST:  # an import path or a keyword can be found wrong only on a worker
                raise UsageError(f"{self.project.manifest}: {result.message}")
            if (
                result.verdict in BLOCKING | INCONCLUSIVE or result.reason == Reason.FAILS_AT_BASE
            ) and not result.repeat:
                result = replace(result, repeat=repeat_command(self.options, testbed.pool, result, {}))
            testbed.owed.add(result.id)
            earlier = testbed.results.get(result.id)
            if earlier is None or worse(earlier, result) is not earlier:
                self.log.results[testbed.environment.hardware].pop(result.id, None)
                self.log.add(result, testbed.environment)
                self._show(result)

    def report(self) -> None:
        run = self._as_run()
        with interruption.deferred():
            for result in undecided_as_results(self.plan, run.gaps):
                self._session.record(result)
            is_stored = self.outputs.publish(run, self._session.finish())
        self.log.close()
        self.exit_code = exit_code(run.command, run.verdict, is_stored)

    def report_breaking_off(self, error: BaseException) -> None:
        """Report what was learnt, which is never a pass."""
        unfinished, cases = self._unfinished(_NO_RESULT)
        when = f"after {cases - len(unfinished)} of {cases} cases" if cases else "before it had any case"
        run = self._as_run(unfinished=f"the run broke off {when}")
        advice = [f"It broke off with: {error}"] if isinstance(error, Exception) else []
        if self.log.can_be_resumed and not isinstance(error, UsageError):
            advice += ["The same command with --resume runs the rest."]
        advice += ["The baseline is as it was."] if self.options.accept else []
        run = replace(run, notes=run.notes + advice, results=run.results + unfinished)
        with interruption.deferred():
            # JUnit must not show the part that ran as a pass.
            self._session.record(Result("run", "correctness", "kernelgate", {}, "", "error", "the run broke off"))
            self.outputs.publish(run, self._session.finish())

    @property
    def result_count(self) -> int:
        return sum(map(len, self.log.results.values()))

    def so_far(self) -> Run:
        """Sum up a run that goes on, which is never a pass."""
        unfinished, cases = self._unfinished("it is yet to run")
        run = self._as_run(unfinished=f"it is still running, with {cases - len(unfinished)} of {cases} cases done")
        return replace(run, results=run.results + unfinished)

    def abandon(self) -> None:
        self.log.close()

    def _unfinished(self, why: str) -> tuple[list[Result], int]:
        """Give a result for each case that has none, and how many cases there are."""
        environment = self._environments()[-1]
        cases = [
            it for it in on_device(self._selected, environment.device) if not self._shard or it.id in self._shard.places
        ]
        cases += on_device(self._found, environment.device)
        return [
            Result.of(case, environment.hardware, "skipped", why, reason=Reason.NO_RESULT)
            for case in cases
            if case.id not in self.log.results[environment.hardware]
        ], len(cases)

    def _require_what_the_flags_name(self, ids: set[str]) -> None:
        """Refuse a name that has matched nothing, now that the adopted tests have shown what there is."""
        options = self.options
        for op in sorted(set(options.ops) - self._known_operators):
            raise UsageError(f"--op: the project has no operator {op!r}; {suggest(op, self._known_operators)}")
        for case_id in sorted(set(options.case_ids) - ids):
            kinds = " or ".join(options.kinds)
            raise UsageError(f"--case: no {kinds} case has the id {case_id!r}; its test may have changed")
        if options.keyword and not ids:
            raise UsageError(f"no case is selected: -k {options.keyword!r} matches no id")

    def _environments(self) -> list[Environment]:
        unknown = Environment(self.options.device or backends.host().name, "unknown hardware", "none")
        return [testbed.environment for testbed in self._testbeds] or [unknown]

    def _open_testbed(self, pool: Pool) -> Testbed:
        cases = on_device(self._selected, pool.kind.name)
        if not self._finds_cases and not cases and not self._base:  # a gate can still see that they import
            raise UsageError(f"no case is selected: `devices` allows none of them on {pool.kind.name}")
        here = {case.id for case in cases}
        elsewhere = [case for case in self._selected if case.id not in here]
        environment = pool.settle_environment()
        results = self.log.results[environment.hardware]
        if self.options.shard:
            self._shard = sharding.share_of(self.options, cases, self._code, self.plan)
        left_to_others = here - self._shard.places.keys() if self._shard else set()
        self.plan.cases[environment.hardware] = here - left_to_others
        shared = self.plan, self.notes, self.progress, self.outputs.durations, self.outputs.folder, left_to_others
        self._testbeds.append(
            Testbed(self.options, self.project, pool, environment, cases, elsewhere, results, *shared)
        )
        self._session.machine_info = {"node": platform.node(), **msgspec.to_builtins(self._testbeds[0].environment)}
        for result in (earlier := self.log.resume(environment)):
            self._show(result)
        if earlier:
            self.notes.remarks.append(f"Resumed: {len(earlier)} results on {environment.hardware} are from before.")
        return self._testbeds[-1]

    def _show(self, result: Result) -> None:
        shown = naming_its_hardware(result) if self.options.takes_several_models else result
        self.progress.show(shown)
        self._session.record(shown)
        if self._session.has_seen_enough:
            raise _SeenEnough

    def _pack(self, *trees: Tree) -> bundle.Bundle:
        sources.require_matches(self.project.root, self.project.ship)
        return bundle.pack({it: sources.source_files(it) if it.stands_in_for else self._files for it in trees})

    def _as_run(self, unfinished: str = "") -> Run:
        """Judge the run. `unfinished` says why it has not come to its end."""
        first, *others = self._environments()
        chosen = [*self._selected, *self._found]
        results = [result for testbed in self._testbeds for result in _in_order(testbed.results.values(), chosen)]
        used = [testbed.pool for testbed in self._testbeds]
        incidents = Counter(incident for pool in used for incident in pool.fleet.incidents)
        remarks = [*self.notes.remarks, *(remark for pool in used for remark in list(pool.remarks))]
        scope = scope_of(self.options, self.project, chosen, first.device, self._session.has_seen_enough)
        gaps = [*self.notes.gaps, *(gap for pool in used for gap in list(pool.gaps)), *gaps_of(scope)]
        plan = self.plan
        if unfinished:  # which says how many cases are still owed
            gaps.insert(0, Gap(unfinished, Reason.NO_RESULT))
            plan = replace(plan, cases={})
        is_whole = not (unfinished or self._shard or scope.is_cut_short)
        judgement = judge_run(plan, results, gaps, is_whole)
        reasons = judgement.reasons
        if shard := self._shard:
            reasons = [*reasons, f"only share {shard.number} of {shard.count}; `kernelgate merge` judges the whole"]
        return Run(
            format=RUN_FORMAT,
            command=self.options.command,
            verdict=judgement.verdict,
            reasons=reasons,
            gaps=judgement.gaps,
            notes=[
                *dict.fromkeys(remarks),
                *coverage.summary(self.notes.coverage),
                *(f"{what} ({n}×)." for what, n in incidents.items()),
            ],
            review=list(dict.fromkeys(self.notes.review)),
            commit=self.commit,
            subject=self._described.subject,
            branch=self._branch,
            committed=self._described.time,
            scope=scope,
            dirty=self._is_dirty,
            ceilings=self.notes.ceilings.get(first.hardware),
            timeline=self._timeline.spans,
            coverage=self.notes.coverage or msgspec.UNSET,
            shard=self._shard or msgspec.UNSET,
            base=self._base,
            started=self.started.strftime("%Y-%m-%dT%H:%M:%SZ"),
            seconds=round((datetime.datetime.now(datetime.UTC) - self.started).total_seconds(), 1),
            seed=self.options.seed,
            environment=first,
            other_environments=others,
            results=results,
        )


def _require_checks(options: Options, project: projects.Project) -> None:
    known = [name for name in (*BUILT_IN_CHECKS, *project.own_checks) if name != "sanitizer"]
    for name in options.checks or ():
        if name not in known:
            raise UsageError(f"--check: there is no check {name!r}; {suggest(name, known)}")


def _in_order(results: Iterable[Result], cases: list[Case]) -> list[Result]:
    order = {case.id: index for index, case in reversed(list(enumerate(cases)))}
    return sorted(results, key=lambda result: order.get(result.id, len(cases)))
