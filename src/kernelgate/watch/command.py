"""Runs the loop of a watch. Each round is an ordinary run, which reuses the results that the saves cannot affect."""

import dataclasses
import itertools
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from ..adoption.driver.discovery import Discovery, add_adopted_cases
from ..errors import Superseded, UsageError
from ..execution.pool_reuse import ReusablePool
from ..gate.change import Change
from ..gate.checkout import check_out_commit, find_merge_base
from ..gate.command import time_against_base
from ..gate.files import classify_files
from ..gate.revisions import Revisions
from ..gate.survey import Survey
from ..judging.plan import unit_of
from ..manifest import project as projects
from ..records.case import Case
from ..records.result import BLOCKING, INCONCLUSIVE, Reason, Result
from ..records.tree import Footprint
from ..report.terminal import open_console, safe_text
from ..run import edits, sources
from ..run.checking import check_cases_in_tree
from ..run.command_options import WatchOptions
from ..run.covering import measure_coverage, report_coverage
from ..run.outputs import write_reports
from ..run.running import OpenRun, open_run
from ..run.testbed import Testbed
from ..shortening import join_some
from ..store import baselines
from .installation import start_software_monitor
from .saves import SaveMonitor, Snapshot
from .volatile import VolatileFiles

_SECONDS_BETWEEN_REPORTS = 0.5
_MAX_FILES_ANNOUNCED = 5


@dataclass(frozen=True)
class _Checkpoint:
    """Results, with the state of the files and of the manifest for which they hold."""

    files: Snapshot
    project: projects.Project
    # By hardware, and then by id.
    results: Mapping[str, Mapping[str, Result]] = field(default_factory=dict)


def watch(options: WatchOptions) -> int:
    """Check the cases, and again after each save, until interrupted. Restart this process if software is installed."""
    if options.resume or options.pdb or options.show_output:
        raise UsageError("--resume, --pdb and -s are for a single run; use `kernelgate correctness`")
    root, manifest = projects.locate(Path.cwd(), options.manifest)
    with ExitStack() as resources, closing(_WatchLoop(options, root, manifest, resources)) as loop:
        loop.run_until_software_changes()
    print("The installed software has changed, so the watch starts again.", flush=True)
    os.execv(sys.executable, sys.orig_argv)


class _WatchLoop:
    """Runs a round of checks after each save, and remembers between rounds which results still hold."""

    def __init__(self, options: WatchOptions, root: Path, manifest: Path, resources: ExitStack) -> None:
        self._options = options
        self._root = root
        self._manifest = manifest
        self._workers = ReusablePool(resources, self._poll)
        self._saves = SaveMonitor(self._list_watched_files)
        self._volatile_files = VolatileFiles(manifest)
        # The current round's run, or between rounds the last one's.
        self._run: OpenRun | None = None
        # The latest results that are known to hold for their snapshot.
        self._checkpoint: _Checkpoint | None = None
        # This round's results, once it knows which earlier ones still hold. Each poll copies them to the checkpoint.
        self._next_checkpoint: _Checkpoint | None = None
        # By operator.
        self._footprints: dict[str, Footprint] = {}
        self._failed_ids: set[str] = set()
        self._is_repeating_round = False
        # How many results this round had at the last poll, and when the reports were last written.
        self._polled_count = 0
        self._reported_count: int | None = None
        self._reported_at = 0.0

    def close(self) -> None:
        """Stop watching the project's files."""
        self._saves.close()

    def run_until_software_changes(self) -> None:
        """Check what has changed, wait for a save, and repeat, until kernelgate, a package or a program changes."""
        software = start_software_monitor(self._root)
        while True:
            self._run_until_a_round_ends()
            self._workers.restart_workers()
            open_console().print("Watching for changes; Ctrl-C ends it.", style="dim")
            saved = self._saves.wait()
            while not saved and not software.has_changed(may_skip=True):
                saved = self._saves.wait()
            self._announce_change(saved)
            if not saved or software.has_changed(may_skip=False):
                return

    def _run_until_a_round_ends(self) -> None:
        """Check the test cases that saved files affect, starting again after each save, until one pass finishes.

        A UsageError is raised if no run has started yet. Later it is only printed, so that the watch goes on.
        """
        while True:
            try:
                self._run_round()
                self._volatile_files.reset_interruptions()
            except Superseded:
                continue
            except UsageError as error:
                if not self._run:
                    raise
                self._withdraw_verdicts(str(error))
                print(f"kernelgate: {error}", file=sys.stderr, flush=True)
            return

    def _run_round(self) -> None:
        """Make one pass of `kernelgate watch`: check the test cases that saved files affect, and write the reports.

        With --perf, also time the work tree against HEAD. Raise Superseded if a file is saved meanwhile.
        """
        self._next_checkpoint = None
        self._polled_count = 0
        self._reported_count = None
        self._volatile_files.begin_round()
        commit = find_merge_base(self._options.manifest, "HEAD") if "perf" in self._options.kinds else None
        with open_run(self._options, commit) as run:
            is_first_round = self._run is None
            self._run = run
            if is_first_round:
                self._saves.scan()
            write_reports(run.outputs.folder, run.summarize_so_far())
            with check_out_commit(run, commit) if commit else nullcontext() as base:
                for testbed in run.testbeds(others=[base.tree] if base else [], pools=self._workers.open_pools):
                    self._check_affected_cases(run, testbed)
                    if base and not base.is_identical:
                        run.record(time_against_base(testbed, base))
                    else:  # there is no edit to time
                        testbed.owed.difference_update(case.id for case in testbed.cases if case.kind == "perf")
            self._abort_or_checkpoint(self._saves.scan())
            self._require_volatile_files_unchanged()

    def _check_affected_cases(self, run: OpenRun, testbed: Testbed) -> None:
        """Record a result for each correctness case: a new one if saved files may affect it, else the earlier one.

        The last failures and the likely affected cases run first, since finding the others takes a call of each case.
        """
        cases = [case for case in testbed.cases if case.kind == "correctness"]
        testbed = dataclasses.replace(testbed, cases=cases, cases_elsewhere=[])
        hardware = testbed.environment.hardware
        snapshot = self._saves.snapshot
        checkpoint = self._checkpoint or _Checkpoint(snapshot, testbed.project)
        earlier = checkpoint.results.get(hardware, {})
        change = _describe_saves(checkpoint, snapshot, testbed.project, runs_everything=bool(self._options.case_ids))
        discovery = Discovery(testbed)
        run.record(self._check_cases(discovery, self._select_likely_affected(cases, change)))

        remaining = dataclasses.replace(testbed, cases=testbed.pending(cases))
        survey = Survey(remaining, change, Revisions(checkpoint.project.cases, testbed.project.cases))
        self._footprints |= survey.footprints
        self._saves.add_files(self._list_loaded_files())
        affected = survey.find_affected_units() if earlier else {}
        run.record(earlier[case.id] for case in remaining.cases if case.id in earlier and unit_of(case) not in affected)
        other_hardware = self._next_checkpoint.results if self._next_checkpoint else {}
        self._next_checkpoint = _Checkpoint(snapshot, testbed.project, {**other_hardware, hardware: testbed.results})
        run.record(self._check_cases(discovery, testbed.pending(cases)))

        # An adopted call's result holds for as long as that of its file does.
        calls = [case for case in add_adopted_cases(run, discovery) if case.kind == "correctness"]
        run.record(earlier[case.id] for case in calls if case.id in earlier and case.caller.file not in discovery.runs)
        run.record(self._check_cases(discovery, testbed.pending(calls)))
        cases += calls
        if self._options.coverage:
            report_coverage(testbed, measure_coverage(testbed, cases).values())

    def _select_likely_affected(self, cases: Sequence[Case], change: Change) -> list[Case]:
        """Return the cases that failed last time, and those whose kernel was last seen to use a changed file."""
        edited_operators = {
            op
            for op, footprint in self._footprints.items()
            if not change.files.keys().isdisjoint(footprint.kernel.functions)
        }
        return [case for case in cases if case.id in self._failed_ids or case.operator.name in edited_operators]

    def _check_cases(self, discovery: Discovery, cases: Sequence[Case]) -> Iterator[Result]:
        """Run the correctness checks on `cases`, the last failures first, then the quickest, and yield the results.

        After each result, raise Superseded if a file has been saved. `discovery` has the workers, and runs the cases
        that are whole test files.
        """
        durations = discovery.testbed.durations
        cases = sorted(cases, key=lambda case: (case.id not in self._failed_ids, durations.get(case.id, 0)))
        priorities = {case.id: len(cases) - place for place, case in enumerate(cases)}
        testbed = dataclasses.replace(discovery.testbed, priorities=priorities)
        calls = [case for case in cases if not case.test_file]
        test_files = [case for case in cases if case.test_file]
        call_results = (result for _, result in check_cases_in_tree(testbed, calls, "checking"))
        file_results = (file_run.result for _, file_run in discovery.run_files(test_files, priorities=priorities))
        for result in itertools.chain(call_results, file_results):
            has_failed = result.verdict in BLOCKING | INCONCLUSIVE
            if has_failed:
                self._failed_ids.add(result.id)
            else:
                self._failed_ids.discard(result.id)
            yield result
            if has_failed:
                testbed.progress.print_line(f"  {result.message.splitlines()[0]}")
            self._poll()

    def _poll(self) -> None:
        """Raise Superseded, which restarts the checks, if a file was saved while they ran.

        Otherwise keep the results so far for reuse after the next save, and rewrite the reports if that is due.
        """
        assert self._run
        count = self._run.result_count
        # A new result may be of a save whose notification has not arrived yet.
        self._abort_or_checkpoint(self._saves.poll(must_be_current=count != self._polled_count))
        self._polled_count = count
        is_due = not self._reported_count or time.monotonic() - self._reported_at > _SECONDS_BETWEEN_REPORTS
        if is_due and count != self._reported_count:
            write_reports(self._run.outputs.folder, self._run.summarize_so_far())
            self._reported_count = count
            self._reported_at = time.monotonic()

    def _abort_or_checkpoint(self, saved: set[Path]) -> None:
        """Raise Superseded, which restarts the checks, if any file was `saved` besides ever-changing ones like logs.

        Otherwise copy the results so far, so that the next pass can reuse those that later saves do not affect.
        """
        interrupting = self._volatile_files.select_interrupting(saved)
        if interrupting:
            self._announce_change(interrupting)
            raise Superseded
        if self._next_checkpoint:
            # Copied, since later results are added to these, and may be of a later save.
            results = {hardware: dict(by_id) for hardware, by_id in self._next_checkpoint.results.items()}
            self._checkpoint = dataclasses.replace(self._next_checkpoint, results=results)

    def _require_volatile_files_unchanged(self) -> None:
        """Raise Superseded, to repeat the checks once, if an often rewritten file, like a log, changed during them.

        Such files do not interrupt a pass as other saves do. If one that the test cases load changes during the repeat
        as well, raise UsageError, since no result can be trusted.
        """
        changed = self._volatile_files.find_changed()
        self._is_repeating_round = bool(changed) and not self._is_repeating_round
        if self._is_repeating_round:
            self._announce_change(changed)
            raise Superseded
        changed_inputs = changed & self._list_loaded_files()
        if changed_inputs:
            name = os.path.relpath(min(changed_inputs), self._root)
            raise UsageError(f"{name} changed while the cases that open it ran, twice in a row, so no result holds")

    def _announce_change(self, changed: set[Path]) -> None:
        """Print the names of the `changed` files, and rewrite the reports as undecided, since they are now out of date.

        If `changed` is empty, print that the installed software has changed.
        """
        self._withdraw_verdicts("a file has changed, and the cases are yet to run")
        names = sorted(os.path.relpath(path, self._root) for path in changed)
        what = join_some(names, _MAX_FILES_ANNOUNCED) or "the installation"
        open_console().print(safe_text(f"\nChanged: {what}", "bold"), soft_wrap=True)

    def _withdraw_verdicts(self, why: str) -> None:
        """Rewrite the reports in the output folder as undecided, with every case skipped for the reason `why`."""
        assert self._run
        self._run.outputs.clear()
        last_run = self._run.summarize_so_far()
        skipped = [
            Result(
                old.id, old.kind, old.op, old.params, old.hardware, "skipped", why, old.mode, reason=Reason.NO_RESULT
            )
            for old in last_run.results
        ]
        undecided = replace(last_run, verdict="undecided", reasons=[why], notes=[], results=skipped)
        write_reports(self._run.outputs.folder, undecided)

    def _list_watched_files(self) -> list[Path]:
        """Return the manifest, the project's source files, and the modules and libraries that git ignores."""
        assert self._run
        files = sources.source_files(self._run.tree, self._run.project.ship, self._run.outputs.own_paths)
        ignored = sources.find_ignored_inputs(self._root, files)
        return [self._manifest, *files, *(path for path in ignored if sources.LOADABLE.fullmatch(path.name))]

    def _list_loaded_files(self) -> set[Path]:
        """Return the files that the operators' kernels, input makers and references were seen to import or read."""
        names: set[str] = set()
        for footprint in self._footprints.values():
            for usage in (footprint.kernel, footprint.inputs, footprint.judges):
                names.update(usage.imported.values(), usage.read, usage.binaries)
        return {self._root / name for name in names}


def _describe_saves(
    checkpoint: _Checkpoint, snapshot: Snapshot, project: projects.Project, runs_everything: bool
) -> Change:
    """Return a `Change` that says which files and functions were edited since the watch last kept its results.

    `checkpoint` has the files and the loaded manifest as they were then, and `snapshot` and `project` have them as they
    are now. With `runs_everything`, the change says that every case must run, whatever it affects.
    """
    root = project.root
    paths = snapshot.find_changed_since(checkpoint.files) - {project.manifest}
    path_by_name = {os.path.relpath(path, root): path for path in paths}
    python_edits = {
        name: edits.compare_versions(checkpoint.files.texts.get(path, b""), snapshot.texts[path])
        for name, path in path_by_name.items()
        if path in snapshot.texts
    }
    return Change(
        head=project,
        project=checkpoint.project,
        repository=root.resolve(),
        # The earlier files exist only in memory, so no folder holds them.
        files=classify_files(path_by_name, root, Path(os.devnull), root, root / baselines.FOLDER),
        edits=python_edits,
        added={name for name, path in path_by_name.items() if not checkpoint.files.stamps.get(path)},
        # A pin changes nothing until it is installed, and then the watch starts again.
        pin_changes={},
        runs_everything=runs_everything,
    )
