"""Carries one run of a command from its start to its report: opens its testbeds, and records their results.

with open_run(options) as run:
    for testbed in run.testbeds():
        run.record(check(testbed, testbed.cases))
return run.exit_code
"""

import dataclasses
import datetime
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from .. import interruption
from ..errors import Superseded, UsageError
from ..execution import leasing
from ..execution.pool import Pool
from ..execution.pool_options import PoolOptions
from ..execution.ray import bundle
from ..judging.case import excuse_lack_of_memory, pick_worse_result
from ..judging.commands import get_command_rules
from ..judging.run import EXIT_CODES, blocking_gaps_as_results, exit_code
from ..manifest.project import Project
from ..manifest.selection import on_device
from ..records.adoption import FileRun
from ..records.case import Case
from ..records.plan import Plan
from ..records.requests import StoreUse
from ..records.result import BLOCKING, INCONCLUSIVE, Reason, Result
from ..records.run import Run
from ..records.tree import Tree
from ..report.overview import add_hardware_to_result
from ..report.progress import Progress
from ..shortening import join_some
from ..store import compiled
from . import sharding, sources, summary
from .options import Options, describe_workers
from .outputs import Outputs, open_outputs
from .repeating import build_repeat_command
from .result_log import ResultLog, open_result_log
from .selecting import SelectedCases, load_project, pick_manifest_cases, require_known_checks
from .session import PytestSession, open_pytest_session
from .state import RunState, read_head_revision
from .testbed import Notes, Testbed

# Called like `opening.pools`. It yields a pool of workers for each GPU model.
PoolSource = Callable[..., Generator[Pool, None, None]]


class _StopAtFirstFailure(Exception):
    """Raised to end a run with -x once a case has failed."""


@contextmanager
def open_run(
    options: Options, base: str | None = None, begins_empty: bool = False, project: Project | None = None
) -> Iterator["OpenRun"]:
    """Start a run of a kernelgate command, yield the object that records its results, and write its reports at the end.

    The reports are written even if the block raises. Bad options are refused before any earlier report is touched.
    `base` is the commit with which the work tree is compared, if any. A run that `begins_empty` needs no manifest yet,
    and is given one later through `switch_project`. A given `project` takes the manifest's place.
    """
    with ExitStack() as resources:
        run = _start_run(options, base, begins_empty, project, resources)
        try:
            with run.workers:
                yield run
        except _StopAtFirstFailure:
            pass
        except Superseded:
            run.abandon()
            raise
        except BaseException as error:
            run.report_abort(error)
            raise
        run.report()


def _start_run(
    options: Options, base: str | None, begins_empty: bool, project: Project | None, resources: ExitStack
) -> "OpenRun":
    """Prepare a run of a kernelgate command, and return the `OpenRun` that will record its results.

    It validates the options, loads the project, selects its cases, opens the file from which the run can be resumed,
    and deletes the old reports. `base` is the commit to compare with, if any. A run that `begins_empty` needs no
    manifest yet. What must be closed afterwards is entered into the exit stack `resources`.
    """
    demand = describe_workers(options)
    project = project or load_project(options, may_be_empty=begins_empty)
    require_known_checks(options, project)
    listed = project.contracts.default.template.operator.targets  # those at the top of the manifest
    options = dataclasses.replace(options, target=options.targets.for_tests(listed))
    demand = dataclasses.replace(
        demand,
        emulates_gpu=begins_empty or bool(project.adopted_files or project.files),
        most_gpus=max((case.gpus for case in project.cases), default=1),
    )
    candidates = [] if begins_empty else pick_manifest_cases(options, project)
    head = read_head_revision(project.root)

    outputs = open_outputs(project.root, options)
    if outputs.store_silence:
        demand = dataclasses.replace(demand, store=None)
    session = resources.enter_context(open_pytest_session(options, outputs.pytest_cache))
    session.describe_commit(head.commit, head.is_dirty, project.root)
    cases = SelectedCases(options, project, session, may_grow=begins_empty or project.adopts)
    cases.select_initial(candidates)

    tree = project.tree
    if project.files:
        files, code_digests = project.files, sources.digest_files(project.root, project.files)
    else:
        files = sources.source_files(tree, project.ship, outputs.own_paths)
        code_digests = sources.digest_project_files(project.root, [*files, *_existing_manifest(project)])
    log = open_result_log(outputs.journal, options, code_digests | {"the merge base": base or ""})
    outputs.clear()

    state = RunState(options, project, head, base, cases, options.new_plan(), datetime.datetime.now(datetime.UTC))
    if outputs.store_silence:
        state.notes.remarks.append(f"{outputs.store_silence}, so the run went without it.")
    return OpenRun(
        tree=tree,
        code_digests=code_digests,
        outputs=outputs,
        progress=Progress(animated=demand.workers != 0),
        _state=state,
        _demand=demand,
        _session=session,
        _log=log,
        _source_files=files,
    )


def _existing_manifest(project: Project) -> list[Path]:
    """Return a list with the manifest's path, or an empty list if that file is yet to be written."""
    return [project.manifest] if project.manifest.exists() else []


@dataclass(kw_only=True, eq=False)
class OpenRun:
    """A run in progress. A command takes testbeds from it, and gives it their results."""

    # The work tree.
    tree: Tree
    # The digest of each of its files as the run began, by path.
    code_digests: dict[str, str]
    outputs: Outputs
    progress: Progress
    # Closed before the report is written. It holds the workers, and whatever must last as long as they do.
    workers: ExitStack = field(default_factory=ExitStack)
    # Set as the report is written.
    exit_code: int = EXIT_CODES["undecided"]

    _state: RunState
    _demand: PoolOptions
    _session: PytestSession
    _log: ResultLog
    _source_files: list[Path]

    @property
    def options(self) -> Options:
        """The options with which the run was started."""
        return self._state.options

    @property
    def project(self) -> Project:
        """The project, as the work tree's manifest describes it."""
        return self._state.project

    @property
    def plan(self) -> Plan:
        """The record of the cases, operators and changed lines that this run must judge before it may pass."""
        return self._state.plan

    @property
    def notes(self) -> Notes:
        """What the report gives beside the results, such as remarks and a list of what could not be judged."""
        return self._state.notes

    @property
    def commit(self) -> str | None:
        """The commit that the work tree has checked out, or None outside a repository."""
        return self._state.head.commit

    @property
    def started(self) -> datetime.datetime:
        """When the run started, in UTC."""
        return self._state.started

    @property
    def result_count(self) -> int:
        """The number of results that have been recorded so far, on all hardware."""
        return sum(map(len, self._log.results.values()))

    def testbeds(
        self, head: Tree | None = None, others: Sequence[Tree] = (), pools: PoolSource = leasing.open_pools
    ) -> Iterator[Testbed]:
        """Yield a testbed, which is running workers with the cases to run, for each requested GPU model in turn.

        Workers import the project from the copy `head`, by default the work tree. `others` has further copies that they
        must be able to run, such as the merge base. `pools` is the function that leases the devices and gives their
        workers, which `kernelgate watch` replaces to keep them between saves.
        """
        tree = head or self.tree
        self.workers.enter_context(self.progress)
        leased_pools = pools(self._demand, tree, self._state.timeline, lambda: self._pack_for_cluster(tree, *others))
        for pool in self.workers.enter_context(closing(leased_pools)):
            yield self._open_testbed(pool)
        if not self._state.shard:
            self._require_cases_were_selected()

    @contextmanager
    def lease_testbed(self, head: Tree, base: Tree, pools: PoolSource) -> Iterator[Testbed]:
        """Lease devices for a `with` block, and yield a testbed: their workers, and the cases for them to run.

        The workers can run two copies of the project, `head` and `base`. `pools` is the function that leases the
        devices. The testbed replaces the run's earlier ones.
        """
        timeline = self._state.timeline
        with (
            self.progress,
            closing(pools(self._demand, head, timeline, lambda: self._pack_for_cluster(head, base))) as leased_pools,
        ):
            pool = next(leased_pools)
            self._state.testbeds.clear()
            yield self._open_testbed(pool)

    def discover_cases_once(self, find: Callable[[Testbed], list[Case]]) -> None:
        """Call `find(testbed)` on temporary workers to get test cases from the kernel calls of the project's tests.

        The cases are found in the work tree and added to the run's selection, so that all later workers get the same
        ones. Raise UsageError if --op, --case or -k then matches nothing.
        """
        cases = self._state.cases
        with self.lease_testbed(self.tree, self.tree, leasing.open_pools) as testbed:
            cases.initial += find(testbed)
        cases.discovered.clear()
        cases.require_flags_matched({case.id for case in cases.initial})

    def switch_project(self, project: Project) -> Testbed:
        """Make the run use `project` from now on, after the run itself has written that project's manifest.

        Return the current testbed, which holds the workers and their cases, updated to the new project.
        """
        self._state.project = project
        self._log.add_written_files(sources.digest_project_files(project.root, _existing_manifest(project)))
        testbeds = self._state.testbeds
        pool = dataclasses.replace(testbeds[-1].pool, tree=project.tree)
        testbeds[-1] = dataclasses.replace(testbeds[-1], project=project, pool=pool)
        return testbeds[-1]

    def add_cases(self, found: Sequence[Case], operators: Iterable[str]) -> list[Case]:
        """Add test cases, `found` by running the project's own tests, to those that the current workers must run.

        Return those added, which are the new ones that the command line selects. `operators` names all the operators
        that the tests were seen to call, against which --op is validated.
        """
        testbed = self._state.testbeds[-1]
        cases = self._state.cases.add_discovered(found, operators, taken_ids={case.id for case in testbed.cases})
        testbed.cases.extend(cases)
        testbed.owed.update(case.id for case in cases)
        self.plan.adopted.update(case.operator.name for case in cases if case.found_in)
        return cases

    def record(self, results: Iterable[Result]) -> None:
        """Add each of `results` to the run as it arrives: save it for --resume, and show it on the console.

        A failed or undecided one gets a command line that reproduces it. If a case already has a result on the current
        hardware, the worse of the two stays.
        """
        testbed = self._state.testbeds[-1]
        for result in results:
            if result.reason == Reason.BAD_MANIFEST:  # an import path or a keyword can be found wrong only on a worker
                raise UsageError(f"{self.project.manifest}: {result.message}")
            if not get_command_rules(self.plan.command).judges_a_change:
                result = excuse_lack_of_memory(result)
            is_worth_repeating = result.verdict in BLOCKING | INCONCLUSIVE or result.reason == Reason.FAILS_AT_BASE
            if is_worth_repeating and not result.repeat:
                result = replace(result, repeat=build_repeat_command(self.options, testbed.pool, result, {}))
            testbed.owed.add(result.id)
            earlier = testbed.results.get(result.id)
            if earlier is None or pick_worse_result(earlier, result, testbed.plan) is not earlier:
                self._log.add(result, testbed)
                self._show(result)

    def save_file_run(self, ran: FileRun) -> None:
        """Save for --resume how a test file ended on the current hardware, before the file is judged."""
        self._log.add_file_run(ran, self._state.testbeds[-1])

    def restore_file_runs(self) -> dict[str, FileRun]:
        """With --resume, return what `save_file_run` saved for the current hardware, by case id."""
        return self._log.restore_file_runs(self._state.testbeds[-1].environment)

    def summarize_so_far(self) -> Run:
        """Return the record of this run while it is still going, which is never a pass."""
        return summary.summarize_running_run(self._state)

    def report(self) -> None:
        """Judge the finished run, write and print its reports, delete its journal and set `exit_code`."""
        if self.outputs.cache.silence:
            self.notes.remarks.append(f"{self.outputs.cache.silence}, so no more traces were shared through it.")
        run = summary.summarize_finished_run(self._state)
        with interruption.deferred():
            for result in blocking_gaps_as_results(self.plan, run.gaps):
                self._session.record(result)
            is_stored = self.outputs.publish(run, self._session.finish())
        if any(StoreUse.WROTE in testbed.pool.store_uses for testbed in self._state.testbeds):
            compiled.remove_oldest_kernels(self.outputs.store)
        self.outputs.cache.remove_oldest()
        self._log.delete_journal()
        self.exit_code = exit_code(run.command, run.verdict, is_stored)

    def report_abort(self, error: BaseException) -> None:
        """Write and print the reports of a run that `error` ended early. The journal stays, for --resume."""
        run = summary.summarize_aborted_run(self._state, error, self._log.can_be_resumed)
        with interruption.deferred():
            # JUnit must not show the part that ran as a pass.
            self._session.record(Result("run", "correctness", "kernelgate", {}, "", "error", "the run broke off"))
            self.outputs.publish(run, self._session.finish())

    def abandon(self) -> None:
        """End the run without a report, and delete its journal."""
        self._log.delete_journal()

    def _list_declared(self, selected: Sequence[Case]) -> list[Case]:
        """List the `selected` cases, and after them a case with the settings of each adopted operator."""
        contracts = self.project.contracts
        return [*selected, *(contract.template for contract in (*contracts.entries.values(), contracts.default))]

    def _open_testbed(self, pool: Pool) -> Testbed:
        """Start the first workers of `pool`, and return a `Testbed` of them and the cases that their device can run.

        It becomes the run's current testbed. Its cases are noted as needing a result, and with --resume the results
        and gaps saved for its hardware are restored.
        """
        state = self._state
        cases = on_device(state.cases.initial, pool.kind.name)
        # A gate goes on without cases, since it can still see whether the operators import.
        if not cases and not state.cases.may_grow and not state.base:
            raise UsageError(f"no case is selected: `devices` allows none of them on {pool.kind.name}")
        case_ids = {case.id for case in cases}
        pool = pool.with_targets(self.options.targets, [case.operator.targets for case in self._list_declared(cases)])
        environment = pool.choose_environment()
        left_to_others: set[str] = set()
        if self.options.shard:
            state.shard = sharding.assign_shard(self.options, cases, self.code_digests, self.plan)
            left_to_others = case_ids - state.shard.places.keys()
        self.plan.cases[environment.hardware] = case_ids - left_to_others
        testbed = Testbed(
            options=self.options,
            project=self.project,
            pool=pool,
            environment=environment,
            cases=cases,
            cases_elsewhere=[case for case in state.cases.initial if case.id not in case_ids],
            results=self._log.results[environment.hardware],
            plan=self.plan,
            notes=self.notes,
            progress=self.progress,
            durations=self.outputs.durations,
            cache=self.outputs.cache,
            out=self.outputs.folder,
            ids_of_other_shards=left_to_others,
        )
        state.testbeds.append(testbed)
        self._session.describe_machine(state.testbeds[0].environment)
        self._restore_resumed_results(testbed)
        return testbed

    def _restore_resumed_results(self, testbed: Testbed) -> None:
        """With --resume, take over the results and gaps that the journal holds for a testbed, and show the results."""
        environment = testbed.environment
        testbed.pool.gaps.update(dict.fromkeys(self._log.restore_gaps(environment)))
        results = self._log.restore_results(environment)
        for result in results:
            self._show(result)
        if results:
            self.notes.remarks.append(f"Resumed: {len(results)} results on {environment.hardware} are from before.")

    def _require_cases_were_selected(self) -> None:
        """Raise UsageError if, at the end of the run, the command line's filters have matched no test case."""
        result_ids = set().union(*self._log.results.values())
        if self._state.cases.may_grow:
            self._state.cases.require_flags_matched(result_ids)
        elif not result_ids:
            raise UsageError("no case is selected: those chosen time a backward pass, and their operator has none")

    def _show(self, result: Result) -> None:
        """Show a result on the console and pass it to pytest. With -x, end the run if it is a failure."""
        if self.options.takes_several_models:
            result = add_hardware_to_result(result)
        self.progress.print_if_problem(result)
        self._session.record(result)
        if self._session.should_stop:
            self._state.was_stopped_by_exit_first = True
            raise _StopAtFirstFailure

    def _pack_for_cluster(self, *trees: Tree) -> bundle.Bundle:
        """Pack the source files of these trees into the bundle that is sent to a cluster's nodes."""
        if self.project.files:
            return bundle.pack({self.tree: self.project.files}, withheld=[])
        sources.require_ship_patterns_match(self.project.root, self.project.ship)
        sent, withheld = sources.split_for_sending(self.tree, self.project.ship, self._source_files)
        files = {tree: sources.source_files(tree) if tree.work_tree_root else sent for tree in trees}
        if withheld:
            names = join_some([os.path.relpath(path, self.project.root) for path in withheld], 5)
            self.notes.remarks.append(f"Not sent to the cluster, as git does not track them: {names}.")
        return bundle.pack(files, withheld)
