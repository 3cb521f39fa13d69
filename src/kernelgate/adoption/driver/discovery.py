"""Finds a run's adopted cases: in the tests that it runs anyway, in the cache, or by running more."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ...manifest.selection import on_device
from ...manifest.values import case_id
from ...records.adoption import FileRun, Rehearsal, SeenCall, joined_lines
from ...records.case import Caller, Case, TestFile
from ...records.result import Gap, Reason, Result
from ...records.tree import Tree
from ...report.wording import counted
from ...run.checking import check, checked
from ...run.running import OpenRun
from ...run.testbed import Testbed
from . import benchmarks, cases, floor
from .cache import Cache, Learnt, Origin
from .cases import Choice, Rehearsed


def check_all(run: OpenRun, testbed: Testbed) -> None:
    """Check a run's declared cases, its test files, and the calls that those make."""
    run.record(check(testbed, [case for case in testbed.cases if not case.test_file]))
    discovery = Discovery(testbed)
    run.record(
        ran.result for _, ran in discovery.run_files(testbed.pending(case for case in testbed.cases if case.test_file))
    )
    run.record(check(testbed, add_adopted_cases(run, discovery)))


def add_adopted_cases(run: OpenRun, discovery: "Discovery") -> list[Case]:
    """Give a run the cases of its adopted tests and its benchmarks, as far as its flags select them."""
    testbed = discovery.testbed
    if not testbed.project.adopts:
        return []
    scripts = discovery.scripts()
    if "perf" not in testbed.options.kinds:  # those of a folder give only sizes to time
        scripts = [script for script in scripts if script in testbed.project.benchmarks]
    calls = discovery.calls_of([*discovery.files(), *scripts])
    return run.extend(discovery.cases(calls), {discovery.name_of(call) for call in calls})


def checked_anywhere(
    testbed: Testbed, any_cases: Sequence[Case], stage: str, tree: Tree | None = None
) -> Iterator[tuple[Case, Result]]:
    """Check cases of which some may be test files, in the work tree or another."""
    yield from checked(testbed, [case for case in any_cases if not case.test_file], stage, tree)
    files = [case for case in any_cases if case.test_file]
    yield from ((case, ran.result) for case, ran in floor.run_files(testbed, files, stage, tree))


class Discovery:
    """What is known of the calls that the work tree's tests and scripts make on one GPU model."""

    def __init__(self, testbed: Testbed) -> None:
        self.testbed, self._cache = testbed, Cache(testbed)
        self._learnt: dict[Origin, Learnt] = {}
        # The files that have been run whole, by path.
        self.runs: dict[str, FileRun] = {}

    def move_to(self, testbed: Testbed) -> None:
        """Go on with a manifest that now has entries for the operators which were found."""
        self.testbed, self._cache = testbed, Cache(testbed)
        for origin, learnt in self._learnt.items():
            self._cache.save(origin, learnt)

    def run_files(self, files: Sequence[Case], stage: str = "testing") -> Iterator[tuple[Case, FileRun]]:
        for case, ran in floor.run_files(self.testbed, files, stage):
            assert case.test_file
            self.runs[case.test_file.path] = ran
            if case.test_file.is_adopted:
                lines = joined_lines(ran.used.lines, *(outcome.lines for outcome in ran.outcomes))
                learnt = self._cache.learn(case.test_file, ran.calls, replace(ran.used, lines=lines))
                self._learnt[case.test_file] = learnt
                if ran.result.verdict != "error":  # which the machine may have caused
                    self._cache.save(case.test_file, learnt)
            yield case, ran
        if files:
            self.testbed.pool.stop()  # nothing that the tests have patched may reach a check or a timing

    def files(self) -> list[TestFile]:
        """List the adopted files whose calls this run is to have."""
        testbed = self.testbed
        every = on_device(testbed.project.adopted_files, testbed.device)
        dealt = {case.id for case in testbed.cases if case.test_file}
        own = [
            case.test_file
            for place, case in enumerate(every)
            if case.test_file and (case.id not in testbed.left_to_others if case.id in dealt else self._is_ours(place))
        ]
        return [file for file in own if self._may_be_wanted(file, file.path)]

    def scripts(self) -> list[str]:
        every = benchmarks.scripts_of(self.testbed.project.root, self.testbed.project.benchmarks)
        own = [script for place, script in enumerate(every) if self._is_ours(place)]
        return [script for script in own if self._may_be_wanted(script, Caller(script, is_script=True).file)]

    def is_known(self, origin: Origin) -> bool:
        """Whether a file's or a script's calls can be had without running it."""
        if origin not in self._learnt:
            learnt = self._cache.load(origin)
            if learnt and self._cache.is_fresh(learnt):
                self._learnt[origin] = learnt
        return origin in self._learnt

    def calls_of(self, origins: Sequence[Origin]) -> list[SeenCall]:
        """Give the calls of some files and scripts, and run those that are not known yet."""
        testbed = self.testbed
        unknown = [origin for origin in origins if not self.is_known(origin)]
        files = [case for case in testbed.project.adopted_files if case.test_file in unknown]
        for case, ran in self.run_files(files, "watching tests"):
            if ran.result.verdict == "error":
                what = f"{case.id} could not be run, so any cases that it has are missing"
                testbed.notes.gaps.append(Gap(what, Reason.CALLS_UNKNOWN, ran.result.message))
        for script, listed in benchmarks.run_scripts(
            testbed, [origin for origin in unknown if isinstance(origin, str)]
        ):
            self._learnt[script] = self._cache.learn(script, listed.calls, listed.used)
            if listed.trouble:
                testbed.notes.remarks.append(f"The benchmark {script} stopped early: {listed.trouble.splitlines()[0]}")
            if listed.used.files:
                self._cache.save(script, self._learnt[script])
        return [call for origin in origins for call in self._learnt[origin].calls]

    def name_of(self, call: SeenCall) -> str:
        return self.testbed.project.contracts.name_of(call.kernel)

    def wanted(self, calls: Sequence[SeenCall]) -> list[SeenCall]:
        """Keep the calls of the operators that the flags select, and that have no input maker already.

        Another library's operator is taken only if it has an entry.
        """
        project = self.testbed.project
        by_hand = {case.operator.kernel.path for case in project.cases if not case.is_adopted}
        calls = [call for call in calls if call.is_own or call.kernel in project.contracts.entries]
        return [call for call in calls if call.kernel not in by_hand and self._is_selected(self.name_of(call))]

    def choose(self, calls: Sequence[SeenCall]) -> tuple[list[Choice], dict[str, Rehearsed]]:
        return cases.choose(self.testbed, calls, self._rehearse)

    def cases(self, calls: Sequence[SeenCall]) -> list[Case]:
        choices, rehearsed = self.choose(self.wanted(calls))
        found, contracts = [], self.testbed.project.contracts
        for choice in choices:
            rehearsal = rehearsed[choice.call.key]
            if isinstance(rehearsal, Rehearsal):
                contract = contracts.of(choice.call.kernel)
                found += cases.cases_of(choice, rehearsal, contract, self.name_of(choice.call), self.testbed.device)
        self.note_left_out(self.wanted(calls), found, rehearsed)
        return cases.distinct(found)

    def note_left_out(self, calls: Sequence[SeenCall], found: Sequence[Case], rehearsed: dict[str, Rehearsed]) -> None:
        """Name the operators that have calls and no case."""
        with_cases, reasons = {case.operator.kernel.path for case in found}, {}
        for call in calls:
            failure = rehearsed.get(call.key)
            if isinstance(failure, Result):
                reasons[call.kernel] = f"it cannot be called outside its test: {failure.message.splitlines()[0]}"
            elif call.obstacle:
                reasons.setdefault(call.kernel, call.obstacle)
        lines = [
            f"{self.testbed.project.contracts.name_of(kernel)}: {why}"
            for kernel, why in reasons.items()
            if kernel not in with_cases
        ]
        if lines:
            what = f"{counted(len(lines), 'operator')} guarded by the project's tests alone"
            self.testbed.notes.gaps.append(Gap(what, Reason.TESTS_ALONE, "\n".join(lines)))

    def _rehearse(self, calls: list[SeenCall]) -> dict[str, Rehearsed]:
        origins = {call.key: call.caller.test_file or call.caller.name for call in calls}
        rehearsed: dict[str, Rehearsed] = {}
        for key, origin in origins.items():
            if key in self._learnt[origin].rehearsals:
                rehearsed[key] = self._learnt[origin].rehearsals[key]
        new = cases.rehearse(self.testbed, [call for call in calls if call.key not in rehearsed])
        for key, rehearsal in new.items():
            if isinstance(rehearsal, Rehearsal):
                self._learnt[origins[key]].rehearsals[key] = rehearsal
        for origin in {origins[key] for key in new}:
            self._cache.save(origin, self._learnt[origin])
        return rehearsed | new

    def _is_ours(self, place: int) -> bool:
        """Whether --shard leaves a file or a script to this share."""
        number, count = self.testbed.options.shard or (1, 1)
        return place % count == number - 1

    def _is_selected(self, op: str) -> bool:
        options = self.testbed.options
        is_named = any(each.startswith(f"{case_id(op, {})}/") for each in options.case_ids)
        return (not options.ops or op in options.ops) and (not options.case_ids or is_named)

    def _may_be_wanted(self, origin: Origin, path: str) -> bool:
        """Spare a run with --op or --case the files that called other operators, and have not been edited since."""
        project, options = self.testbed.project, self.testbed.options
        if not options.ops and not options.case_ids:
            return True
        made_by_hand = {case.operator.name for case in project.cases if not case.is_adopted}
        declared = {case.id for case in project.cases}
        if (options.ops and made_by_hand.issuperset(options.ops)) or (
            options.case_ids and declared.issuperset(options.case_ids)
        ):
            return False
        learnt = self._learnt.get(origin) or self._cache.load(origin)
        if not learnt or not self._cache.is_unchanged(learnt, path):
            return True
        return any(self._is_selected(self.name_of(call)) for call in learnt.calls)
