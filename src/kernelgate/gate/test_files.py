"""Runs the test files that a change reaches, and where it edits them, also the base's version of them."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from ..adoption.driver.discovery import Discovery
from ..adoption.driver.floor import run_files
from ..judging.plan import Duty, Owed
from ..judging.tests import judge_earlier_tests, judge_edited_file, judge_file, to_ask_the_base
from ..manifest.selection import on_device
from ..records.adoption import FileRun
from ..records.case import Case
from ..records.result import Reason, Result
from ..run.options import gate_command
from .context import Context
from .hybrids import Hybrids


@dataclass(frozen=True)
class EarlierFile:
    """The base's version of an adopted file that the change edits or removes."""

    case: Case
    # With the change's code, and for the tests whose verdict depends on it, with the base's.
    changed: FileRun
    base: FileRun


@dataclass
class TestFiles:
    context: Context
    hybrids: Hybrids
    discovery: Discovery
    # The paths of the adopted files that are new, or whose tests are not what they were.
    edited: set[str] = field(default_factory=set)
    earlier: list[EarlierFile] = field(default_factory=list)

    __test__ = False

    def results(self, plan: Sequence[Owed]) -> Iterator[Result]:
        """Judge the files that are owed, and the base's adopted files that the change has edited or removed."""
        context = self.context
        owed = {each.case.id: each for each in plan}
        pending = context.testbed.pending(each.case for each in owed.values() if each.case.id in context.testbed.owed)
        heads = {case.id: ran for case, ran in self.discovery.run_files(pending)}
        context.machine_works |= any(ran.result.verdict == "passed" for ran in heads.values())
        # After --resume, a file may have its result while its earlier version has none.
        own = [each for each in owed.values() if each.case.id not in context.testbed.left_to_others]
        edited = [each for each in own if self._is_edited(each, heads.get(each.case.id))]
        self.edited = {_path(each.case) for each in edited}

        same = [owed[case_id] for case_id in heads if _path(owed[case_id].case) not in self.edited]
        bases = self._beside_unedited([each.at_base for each in same if each.at_base], heads)
        self._run_earlier([each.at_base for each in edited if each.at_base and each.at_base.test_file])
        old_failures = [outcome for file in self.earlier for outcome in file.base.outcomes if outcome.has_failed]
        for case_id, head in heads.items():
            case = owed[case_id].case
            if _path(case) in self.edited:
                yield judge_edited_file(case, old_failures, head, context.rules)
            else:
                yield judge_file(case, bases.get(case_id), head, context.rules)
        for file in self.earlier:
            ops = {
                self.discovery.name_of(call) for each in file.changed.outcomes if each.has_failed for call in each.calls
            }
            result = judge_earlier_tests(file.case, file.base, file.changed, context.rules, ops)
            if result:
                yield replace(result, id=f"{result.id}/tests:base", repeat=gate_command(context.testbed.options))
        if heads or self.earlier:
            context.testbed.pool.stop()

    def _is_edited(self, owed: Owed, head: FileRun | None) -> bool:
        file, edited = owed.case.test_file, self.hybrids.edited
        assert file
        if not file.is_adopted:
            return False
        if not owed.at_base or owed.at_base.test_file != file:
            return True
        if not head or not head.collected:  # nothing says what it uses
            return bool(edited)
        folders = Path(file.path).parents
        for path in edited:
            is_found_by_pytest = Path(path).name in ("conftest.py", "__init__.py") and Path(path).parent in folders
            if path == file.path or path in head.used.files or is_found_by_pytest or not path.endswith(".py"):
                return True
        return False

    def _beside_unedited(self, cases: Sequence[Case], heads: Mapping[str, FileRun]) -> dict[str, FileRun]:
        """Run files at the base, as far as their verdicts depend on it. One new failure settles a file."""
        only = {case.id: to_ask_the_base(heads[case.id]) for case in cases}
        first_failures: dict[str, list[str] | None] = {}
        for case in cases:
            failed = [outcome.id for outcome in heads[case.id].outcomes if outcome.finding.verdict == "failed"]
            if failed and only[case.id] is not None and case.is_adopted_file:
                first_failures[case.id] = failed[:1]
        runs = self._at_the_base(cases, only | first_failures)
        unsettled = [case for case in cases if case.id in first_failures and runs[case.id].result.verdict != "passed"]
        return runs | self._at_the_base([case for case in unsettled if only[case.id] != first_failures[case.id]], only)

    def _at_the_base(self, cases: Sequence[Case], only: Mapping[str, list[str] | None]) -> dict[str, FileRun]:
        context, runs, runnable = self.context, {}, []
        for case in cases:
            obstacle = context.obstacle(Owed(case, Duty.CHECK, case))
            # Without a generated file, the base may still show that it skips or fails a test.
            if obstacle and obstacle.reason != Reason.CANNOT_LOAD:
                runs[case.id] = FileRun(obstacle)
            else:
                runnable.append(case)
        tested = run_files(context.testbed, runnable, "testing the base", context.base.tree, only)
        return runs | {case.id: ran for case, ran in tested}

    def _run_earlier(self, edited: Sequence[Case]) -> None:
        testbed, base = self.context.testbed, self.context.base
        if not base.project or not testbed.options.takes_whole_operators or testbed.options.ops:
            return
        kept = {case.id for case in base.head.cases}
        removed = [case for case in on_device(base.project.adopted_files, testbed.device) if case.id not in kept]
        cases = [*(case for case in edited if case.is_adopted_file), *removed]
        tree = self.hybrids.change_with_old_tests
        in_the_hybrid = dataclasses.replace(testbed, pool=dataclasses.replace(testbed.pool, tree=tree))
        changed = {case.id: ran for case, ran in run_files(in_the_hybrid, cases, "running the base's tests")}
        bases = self._at_the_base(cases, {case_id: to_ask_the_base(ran) for case_id, ran in changed.items()})
        self.earlier = [EarlierFile(case, changed[case.id], bases[case.id]) for case in cases]


def _path(case: Case) -> str:
    assert case.test_file
    return case.test_file.path
