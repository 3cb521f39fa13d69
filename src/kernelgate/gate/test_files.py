"""Runs the test files that a change reaches, and where it edits them, also the base's version of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from ..adoption.driver.discovery import Discovery
from ..adoption.driver.floor import run_files
from ..judging.plan import Duty, PlannedCase
from ..judging.tests import judge_base_tests, judge_edited_file, judge_file, list_tests_to_run_at_base
from ..manifest.selection import on_device
from ..records.adoption import FileRun
from ..records.case import Case
from ..records.result import Reason, Result
from ..run.running import OpenRun
from .context import GateContext
from .hybrids import Hybrids


@dataclass(frozen=True)
class BaseVersion:
    """The base's version of an adopted test file that the change edits or removes, and how its tests ended."""

    case: Case
    # With the head's code.
    on_head: FileRun
    # With the base's code. Only the tests whose verdict depends on that are run.
    on_base: FileRun


@dataclass
class TestFileStage:
    """The stage of a gate that runs and judges the project's own test files."""

    run: OpenRun
    context: GateContext
    hybrids: Hybrids
    discovery: Discovery
    # The paths of the adopted files that are new, or whose tests are not what they were.
    edited: set[str] = field(default_factory=set)
    base_versions: list[BaseVersion] = field(default_factory=list)

    __test__ = False

    def run_and_judge(self, plan: Sequence[PlannedCase]) -> Iterator[Result]:
        """Run the planned test files and the base's version of edited or removed ones, and yield their results."""
        context, testbed = self.context, self.context.testbed
        plan_by_id = {planned.case.id: planned for planned in plan}
        owed = [planned.case for planned in plan_by_id.values() if planned.case.id in testbed.owed]
        head_runs = self._run_at_head(owed)
        context.machine_works |= any(ran.result.verdict == "passed" for ran in head_runs.values())
        # After --resume, a file may have its result while the base's version of it has none.
        edited = [
            planned
            for case_id, planned in plan_by_id.items()
            if case_id not in testbed.ids_of_other_shards and self._is_edited(planned, head_runs.get(case_id))
        ]
        self.edited = {_get_path(planned.case) for planned in edited}

        unjudged = [plan_by_id[case_id] for case_id in head_runs if case_id not in testbed.results]
        yield from self._judge_unedited([one for one in unjudged if _get_path(one.case) not in self.edited], head_runs)

        self._run_base_versions([planned.at_base for planned in edited if planned.at_base])
        base_failures = [test for file in self.base_versions for test in file.on_base.outcomes if test.has_failed]
        for planned in unjudged:
            if _get_path(planned.case) in self.edited:
                yield judge_edited_file(planned.case, base_failures, head_runs[planned.case.id], context.rules)
        yield from self._judge_base_versions()
        if head_runs or self.base_versions:
            testbed.pool.stop()

    def _run_at_head(self, cases: Sequence[Case]) -> dict[str, FileRun]:
        """Run those of the test files that have no result yet, and return how each ended, by case id.

        With --resume, the runs from before are returned too, and are not repeated. The gate's later stages need every
        file's run, also where the file has its result.
        """
        earlier = self.run.restore_file_runs()
        head_runs = {}
        for case in cases:
            if case.id in earlier:
                head_runs[case.id] = earlier[case.id]
                self.discovery.add_run(case, earlier[case.id])
        pending = self.context.testbed.pending(case for case in cases if case.id not in earlier)
        for case, ran in self.discovery.run_files(pending):
            self.run.save_file_run(ran)
            head_runs[case.id] = ran
        return head_runs

    def _is_edited(self, planned: PlannedCase, head_run: FileRun | None) -> bool:
        """Return whether the change alters the tests in one of the project's own pytest files.

        It may edit the file, a helper or a setting. `head_run` is the file's run at the head, which shows its helpers.
        """
        file, edited_paths = planned.case.test_file, self.hybrids.edited
        assert file
        if not file.is_adopted:
            return False
        if not planned.at_base or planned.at_base.test_file != file:
            return True
        if not head_run or not head_run.collected:  # nothing says what it uses
            return bool(edited_paths)
        folders = Path(file.path).parents
        for path in edited_paths:
            is_found_by_pytest = Path(path).name in ("conftest.py", "__init__.py") and Path(path).parent in folders
            if path == file.path or path in head_run.used.files or is_found_by_pytest or not path.endswith(".py"):
                return True
        return False

    def _judge_unedited(self, plan: Sequence[PlannedCase], head_runs: Mapping[str, FileRun]) -> Iterator[Result]:
        """Yield the final result of each test file in `plan`, none of whose tests the change edits.

        `head_runs` has their outcomes at the head, by case id. The base runs only the tests on which a verdict depends,
        and each result is yielded as soon as it has.
        """
        rules = self.context.rules
        head_cases = {planned.case.id: planned.case for planned in plan}
        for planned in plan:
            if not planned.at_base:
                yield judge_file(planned.case, None, head_runs[planned.case.id], rules)
        base_cases = [planned.at_base for planned in plan if planned.at_base]
        for case, base_run in self._run_deciding_tests_at_base(base_cases, head_runs):
            yield judge_file(head_cases[case.id], base_run, head_runs[case.id], rules)

    def _run_deciding_tests_at_base(
        self, cases: Sequence[Case], head_runs: Mapping[str, FileRun]
    ) -> Iterator[tuple[Case, FileRun]]:
        """Run at the base only the tests on which each file's verdict depends, and yield each file's outcome.

        One new failure settles a file, so its first failed test is tried before the others.
        """
        needed = {case.id: list_tests_to_run_at_base(head_runs[case.id]) for case in cases}
        first_try = dict(needed)
        for case in cases:
            failed = [test.id for test in head_runs[case.id].outcomes if test.finding.verdict == "failed"]
            if failed and needed[case.id] is not None and case.is_adopted_file:
                first_try[case.id] = failed[:1]
        unsettled = []
        for case, ran in self._run_at_base(cases, first_try):
            if ran.result.verdict == "passed" or first_try[case.id] == needed[case.id]:
                yield case, ran
            else:
                unsettled.append(case)
        yield from self._run_at_base(unsettled, needed)

    def _run_at_base(
        self, cases: Sequence[Case], only: Mapping[str, list[str] | None]
    ) -> Iterator[tuple[Case, FileRun]]:
        """Run files in the base's tree, limited to the tests that `only` lists for each, and yield their outcomes."""
        context = self.context
        runnable = []
        for case in cases:
            obstacle = context.find_base_obstacle(PlannedCase(case, Duty.CHECK, case))
            # Without a generated file, the base may still show that it skips or fails a test.
            if obstacle and obstacle.reason != Reason.CANNOT_LOAD:
                yield case, FileRun(obstacle)
            else:
                runnable.append(case)
        yield from run_files(context.testbed, runnable, "testing the base", context.base.tree, only)

    def _run_base_versions(self, edited: Sequence[Case]) -> None:
        """Run the base's version of the pytest files that the change edits or removes, in case that hides a failure.

        They run with the head's code, and where the verdict needs it, with the base's. The outcomes are stored in
        `base_versions`.
        """
        testbed, base = self.context.testbed, self.context.base
        if not base.project or not testbed.options.takes_whole_operators or testbed.options.ops:
            return
        kept_ids = {case.id for case in base.head.cases}
        removed = [case for case in on_device(base.project.adopted_files, testbed.device) if case.id not in kept_ids]
        cases = [*(case for case in edited if case.is_adopted_file), *removed]
        with_base_tests = self.hybrids.switch_to_base_tests(testbed)
        on_head = {case.id: ran for case, ran in run_files(with_base_tests, cases, "running the base's tests")}
        needed = {case_id: list_tests_to_run_at_base(ran) for case_id, ran in on_head.items()}
        on_base = {case.id: ran for case, ran in self._run_at_base(cases, needed)}
        self.base_versions = [BaseVersion(case, on_head[case.id], on_base[case.id]) for case in cases]

    def _judge_base_versions(self) -> Iterator[Result]:
        """Yield a result for each edited or removed test file, on whether the head's code passes its old version."""
        for file in self.base_versions:
            failed_calls = [call for test in file.on_head.outcomes if test.has_failed for call in test.calls]
            ops = {self.discovery.get_operator_name(call) for call in failed_calls}
            result = judge_base_tests(file.case, file.on_base, file.on_head, self.context.rules, ops)
            if result:
                yield replace(result, id=f"{result.id}/tests:base", repeat=self.context.repeat_command)


def _get_path(case: Case) -> str:
    """Return the path of the test file that a case runs."""
    assert case.test_file
    return case.test_file.path
