"""Finds a run's adopted cases: in the tests that it runs anyway, in the cache, or by running more."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from ...manifest.selection import on_device
from ...manifest.values import call_id
from ...records.adoption import FileRun, Rehearsal, SeenCall, union_of_lines
from ...records.case import Caller, Case, TestFile
from ...records.notes import Note, Topic
from ...records.result import Gap, Reason, Result
from ...records.tree import Tree
from ...report.formatting import format_count
from ...run.checking import check_cases_in_tree, check_pending_cases
from ...run.running import OpenRun
from ...run.testbed import Testbed
from . import benchmarks, cases, floor
from .cache import CachedCalls, CallCache, Origin
from .cases import Rehearsals, SelectedCall


def check_all(run: OpenRun, testbed: Testbed) -> None:
    """Check a run's declared cases, its test files, and the calls that those tests make, and record the results."""
    run.record(check_pending_cases(testbed, [case for case in testbed.cases if not case.test_file]))
    discovery = Discovery(testbed)
    files = testbed.pending(case for case in testbed.cases if case.test_file)
    run.record(ran.result for _, ran in discovery.run_files(files))
    run.record(check_pending_cases(testbed, add_adopted_cases(run, discovery)))


def add_adopted_cases(run: OpenRun, discovery: "Discovery") -> list[Case]:
    """Derive cases from the operator calls of the project's tests and benchmarks, and add them to a run.

    `discovery` finds those calls. Return the cases that were added, which are those that the run's flags select.
    """
    testbed = discovery.testbed
    if not testbed.project.adopts:
        return []
    scripts = discovery.list_scripts()
    if "perf" not in testbed.options.kinds:  # the scripts of a folder give only sizes to time
        scripts = [script for script in scripts if script in testbed.project.benchmarks]
    calls = discovery.get_calls([*discovery.list_test_files(), *scripts])
    return run.add_cases(discovery.make_cases(calls), {discovery.get_operator_name(call) for call in calls})


def check_cases_and_files(
    testbed: Testbed, any_cases: Sequence[Case], stage: str, tree: Tree | None = None
) -> Iterator[tuple[Case, Result]]:
    """Run the correctness checks of these cases, or pytest for those that are test files, and yield (case, result).

    `stage` names this work in progress messages. `tree` is another checkout to run in, instead of the work tree.
    """
    yield from check_cases_in_tree(testbed, [case for case in any_cases if not case.test_file], stage, tree)
    files = [case for case in any_cases if case.test_file]
    for case, ran in floor.run_files(testbed, files, stage, tree):
        yield case, ran.result


class Discovery:
    """Finds and remembers the calls of operators that the work tree's tests and scripts make on one testbed."""

    def __init__(self, testbed: Testbed) -> None:
        self.testbed = testbed
        # The test files that have been run whole, by path.
        self.runs: dict[str, FileRun] = {}
        self._cache = CallCache(testbed)
        self._calls_by_origin: dict[Origin, CachedCalls] = {}

    def switch_testbed(self, testbed: Testbed) -> None:
        """Use a new testbed (worker pool and cases) after the manifest has gained entries, keeping the recorded calls.

        The calls are saved to the cache again, as valid for the new manifest.
        """
        self.testbed = testbed
        self._cache = CallCache(testbed)
        for origin, cached in self._calls_by_origin.items():
            self._cache.save(origin, cached)

    def run_files(
        self, files: Sequence[Case], stage: str = "testing", priorities: Mapping[str, int] | None = None
    ) -> Iterator[tuple[Case, FileRun]]:
        """Run all tests of these files, yield each file with its outcome, and cache any recorded operator calls.

        `stage` names this work in progress messages. `priorities` says, by file id, which files start first.
        """
        testbed = dataclasses.replace(self.testbed, priorities=priorities or {})
        for case, ran in floor.run_files(testbed, files, stage):
            self.add_run(case, ran)
            yield case, ran
        if files:
            self.testbed.pool.stop()  # nothing that the tests have patched may reach a check or a timing

    def add_run(self, case: Case, ran: FileRun) -> None:
        """Remember a run of all the tests of a file, and cache any operator calls that it recorded."""
        assert case.test_file
        self.runs[case.test_file.path] = ran
        if case.test_file.is_adopted:
            lines = union_of_lines(ran.used.lines, *(outcome.lines for outcome in ran.outcomes))
            cached = self._cache.make_entry(case.test_file, ran.calls, replace(ran.used, lines=lines))
            self._calls_by_origin[case.test_file] = cached
            if ran.result.verdict != "error":  # which the machine may have caused
                self._cache.save(case.test_file, cached)

    def list_test_files(self) -> list[TestFile]:
        """List the adopted test files whose calls this run needs, given its shard and its filters."""
        testbed = self.testbed
        selected_ids = {case.id for case in testbed.cases if case.test_file}
        files = []
        for index, case in enumerate(on_device(testbed.project.adopted_files, testbed.device)):
            # A file that the run runs anyway has been dealt to a shard already.
            is_ours = (
                case.id not in testbed.ids_of_other_shards if case.id in selected_ids else self._is_in_shard(index)
            )
            if is_ours and case.test_file and self._may_have_selected_calls(case.test_file, case.test_file.path):
                files.append(case.test_file)
        return files

    def list_scripts(self) -> list[str]:
        """List the command lines of the benchmark scripts whose calls this run needs, given its shard and filters."""
        project = self.testbed.project
        return [
            script
            for index, script in enumerate(benchmarks.list_scripts(project.root, project.benchmarks))
            if self._is_in_shard(index) and self._may_have_selected_calls(script, Caller(script, is_script=True).file)
        ]

    def has_calls(self, origin: Origin) -> bool:
        """Return whether the calls of a test file or a script are known, or cached, so that it need not be run."""
        if origin not in self._calls_by_origin:
            cached = self._cache.load(origin)
            if cached and self._cache.is_up_to_date(cached):
                self._calls_by_origin[origin] = cached
        return origin in self._calls_by_origin

    def get_calls(self, origins: Sequence[Origin]) -> list[SeenCall]:
        """Return the calls that some test files and scripts make, first running those whose calls are not known."""
        testbed = self.testbed
        unknown = [origin for origin in origins if not self.has_calls(origin)]
        files = [case for case in testbed.project.adopted_files if case.test_file in unknown]
        for case, ran in self.run_files(files, "watching tests"):
            if ran.result.verdict == "error":
                what = f"{case.id} could not be run, so any cases that it has are missing"
                testbed.notes.gaps.append(Gap(what, Reason.CALLS_UNKNOWN, ran.result.message))

        scripts = [origin for origin in unknown if isinstance(origin, str)]
        for script, script_run in benchmarks.run_scripts(testbed, scripts):
            self._calls_by_origin[script] = self._cache.make_entry(script, script_run.calls, script_run.used)
            if script_run.trouble:
                why = script_run.trouble.splitlines()[0]
                testbed.notes.remarks.append(Note(Topic.BENCHMARKS, f"The benchmark {script} stopped early: {why}"))
            if script_run.used.files:
                self._cache.save(script, self._calls_by_origin[script])
        return [call for origin in origins for call in self._calls_by_origin[origin].calls]

    def get_operator_name(self, call: SeenCall) -> str:
        """Return the name of a call's operator: that of its manifest entry, or else its import path."""
        return self.testbed.project.contracts.name_of(call.kernel)

    def filter_calls(self, calls: Sequence[SeenCall]) -> list[SeenCall]:
        """Return those of the recorded operator calls from which this run may derive cases.

        The operator must be selected by --op and --case, and must not have an input-generating function in the
        manifest. Another library's operator is kept only if the manifest lists it.
        """
        project = self.testbed.project
        with_input_maker = {case.operator.kernel.path for case in project.cases if not case.is_adopted}
        return [
            call
            for call in calls
            if (call.is_own or call.kernel in project.contracts.entries)
            and call.kernel not in with_input_maker
            and self._is_operator_selected(self.get_operator_name(call))
        ]

    def select_and_rehearse(self, calls: Sequence[SeenCall]) -> tuple[list[SelectedCall], Rehearsals]:
        """Choose which recorded operator calls become cases to check or time, and try each outside its test.

        Return the chosen calls, and by call key, which arguments each writes and whether its test has a reference.
        """
        return cases.select_and_rehearse(self.testbed, calls, self._rehearse_uncached)

    def make_cases(self, calls: Sequence[SeenCall]) -> list[Case]:
        """Turn a few of each operator's calls into cases, and note the operators that get none."""
        calls = self.filter_calls(calls)
        selection, rehearsals = self.select_and_rehearse(calls)
        found = []
        for selected in selection:
            rehearsal = rehearsals[selected.call.key]
            if isinstance(rehearsal, Rehearsal):
                contract = self.testbed.project.contracts.of(selected.call.kernel)
                op = self.get_operator_name(selected.call)
                found += cases.make_cases(selected, rehearsal, contract, op, self.testbed.device)
        self.note_operators_without_cases(calls, found, rehearsals)
        return cases.deduplicate(found)

    def note_operators_without_cases(
        self, calls: Sequence[SeenCall], found: Sequence[Case], rehearsals: Rehearsals
    ) -> None:
        """Add to the run's report each operator that tests call but from which no case was derived, with the reason.

        `found` are the cases that were derived. `rehearsals` holds what repeating each call outside its test showed,
        including any failure.
        """
        reasons = {}
        for call in calls:
            failure = rehearsals.get(call.key)
            if isinstance(failure, Result):
                reasons[call.kernel] = f"it cannot be called outside its test: {failure.message.splitlines()[0]}"
            elif call.obstacle:
                reasons.setdefault(call.kernel, call.obstacle)
        with_cases = {case.operator.kernel.path for case in found}
        contracts = self.testbed.project.contracts
        lines = [f"{contracts.name_of(kernel)}: {why}" for kernel, why in reasons.items() if kernel not in with_cases]
        if lines:
            what = f"{format_count(len(lines), 'operator')} guarded by the project's tests alone"
            self.testbed.notes.gaps.append(Gap(what, Reason.TESTS_ALONE, "\n".join(lines)))

    def _rehearse_uncached(self, calls: list[SeenCall]) -> Rehearsals:
        """Repeat operator calls outside their tests, unless the result is cached, and return all results by call key.

        A result says which arguments the call writes and whether its test has a reference, or why the call failed.
        """
        origins = {call.key: call.caller.test_file or call.caller.name for call in calls}
        cached: Rehearsals = {}
        for key, origin in origins.items():
            if key in self._calls_by_origin[origin].rehearsals:
                cached[key] = self._calls_by_origin[origin].rehearsals[key]
        new = cases.rehearse_calls(self.testbed, [call for call in calls if call.key not in cached])
        for key, rehearsal in new.items():
            if isinstance(rehearsal, Rehearsal):
                self._calls_by_origin[origins[key]].rehearsals[key] = rehearsal
        for origin in {origins[key] for key in new}:
            self._cache.save(origin, self._calls_by_origin[origin])
        return cached | new

    def _is_in_shard(self, index: int) -> bool:
        """Return whether --shard deals the file or script with this index to this run."""
        number, count = self.testbed.options.shard or (1, 1)
        return index % count == number - 1

    def _is_operator_selected(self, op: str) -> bool:
        """Return whether --op and --case select any case of an operator."""
        options = self.testbed.options
        if options.ops and op not in options.ops:
            return False
        prefix = f"{call_id(op, {})}/"
        return not options.case_ids or any(wanted.startswith(prefix) for wanted in options.case_ids)

    def _may_have_selected_calls(self, origin: Origin, path: str) -> bool:
        """Return whether a test file or a script may call an operator that --op or --case selects.

        It may not if it called only other operators the last time, and has not been edited since.
        """
        project, options = self.testbed.project, self.testbed.options
        if not options.ops and not options.case_ids:
            return True
        with_input_maker = {case.operator.name for case in project.cases if not case.is_adopted}
        if options.ops and with_input_maker.issuperset(options.ops):
            return False
        if options.case_ids and {case.id for case in project.cases}.issuperset(options.case_ids):
            return False
        cached = self._calls_by_origin.get(origin) or self._cache.load(origin)
        if not cached or not self._cache.is_file_unchanged(cached, path):
            return True
        return any(self._is_operator_selected(self.get_operator_name(call)) for call in cached.calls)
