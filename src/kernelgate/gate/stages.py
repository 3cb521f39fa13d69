"""Works out what a change owes for some cases, and runs the stages that show it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from ..judging.plan import Duty, Owed, assign_duties
from ..manifest.selection import on_device
from ..records.case import OWN_TESTS, Case
from ..records.result import Reason, Result
from ..run.testbed import Testbed
from .base_side import BaseSide
from .checkout import Base
from .context import Context
from .correctness import check_correctness
from .effects import twins
from .fallback import fallbacks
from .obligations import note_obligations
from .review import review
from .revisions import Revisions
from .speed import compare_speed
from .survey import Survey
from .weakening import replaced_cases


class Stages:
    """The gate for a testbed's cases. `affected` gives the units that are to run, if that is known already."""

    def __init__(
        self, testbed: Testbed, base: Base, strict_because: str, affected: Mapping[str, str] | None = None
    ) -> None:
        self._testbed, self._base = testbed, base
        # With a broken manifest, nobody knows what the base lacks, so no case may pass as new.
        self._revisions = Revisions((base.project or base.head).cases, base.head.cases)
        self._survey = Survey(testbed, base, self._revisions)
        self._affected = self._survey.affected() if affected is None else affected
        self._note_why_affected()
        self._pair_renamed_cases()
        self._plan = self._assign_duties()
        # The first of an operator is a correctness case if it has one, which is small.
        pairs = {owed.case.operator.name: (owed.at_base, owed.case) for owed in reversed(self._plan) if owed.at_base}
        machine_works = any(result.verdict == "passed" for result in testbed.results.values())
        base_side = BaseSide(testbed, base.tree, pairs)
        self.context = Context(testbed, base, self._survey, base_side, strict_because, machine_works)

    def results(self) -> Iterator[Result]:
        """Judge every case but the test files that are to run, which are left for `owed_files`."""
        context, plan = self.context, self._plan
        self._testbed.owed.update(owed.case.id for owed in plan if owed.case.id not in self._testbed.left_to_others)
        note_obligations(context, self._affected)
        yield from self._not_affected()
        for owed in context.pending(plan, Duty.IMPORT):
            yield from context.judge_import(owed)
        for owed in context.pending(plan, Duty.CHECK, Duty.COMPARE):
            if stale := self._survey.stale_build(owed.case.operator.name):
                yield self._testbed.result(owed.case, "undecided", stale.message, reason=stale.reason)
        yield from check_correctness(
            context, [owed for owed in context.pending(plan, Duty.CHECK) if not owed.case.test_file]
        )
        yield from fallbacks(context, plan, "correctness")
        yield from review(context, self._revisions, plan)
        yield from compare_speed(context, context.pending(plan, Duty.COMPARE), self._revisions)
        yield from fallbacks(context, plan, "perf")
        yield from self._dropped()

    @property
    def owed_files(self) -> list[Owed]:
        return [owed for owed in self._plan if owed.case.test_file and owed.duty is Duty.CHECK]

    def speeds(self) -> Iterator[Result]:
        yield from self._not_affected()
        yield from compare_speed(self.context, self.context.pending(self._plan, Duty.COMPARE), self._revisions)

    def _not_affected(self) -> Iterator[Result]:
        for owed in self.context.pending(self._plan, Duty.NOTHING):
            yield from self.context.judge(owed, None, None)

    def _note_why_affected(self) -> None:
        by_reason = defaultdict(list)
        for unit, why in self._affected.items():
            by_reason[why].append(unit.removeprefix(f"{OWN_TESTS}/"))
        remarks = (f"{', '.join(sorted(units))} ran: {why}." for why, units in by_reason.items() if why)
        self._testbed.notes.remarks.extend(remarks)

    def _pair_renamed_cases(self) -> None:
        testbed, at_base = self._testbed, self._cases_at_base()
        declared = {case.id for case in self._base.head.cases}
        gone = [case for case in at_base.values() if case.id not in declared and testbed.device in case.devices]
        came = [case for case in testbed.cases if case.id not in at_base]
        self._revisions.pair(twins(testbed, self._base, gone, came))

    def _assign_duties(self) -> list[Owed]:
        testbed, at_base = self._testbed, self._cases_at_base()
        old_operators = {case.operator.name for case in at_base.values() if not case.test_file}
        new_cases = [case for case in testbed.cases if case.id not in at_base and case.operator.name in old_operators]
        new_cases = [case for case in new_cases if not case.found_in]  # the base has failed to make such a call already
        backported = {case.id: self._revisions.for_the_base(case) for case in new_cases}
        cases = [*testbed.cases, *self._replaced_cases()]
        return assign_duties(cases, testbed.cases_elsewhere, self._affected, at_base, backported)

    def _replaced_cases(self) -> Iterator[Case]:
        """Give the change's kernels the base's cases that it has replaced by others, one last time."""
        testbed, revisions, options = self._testbed, self._revisions, self._testbed.options
        is_first_share = not options.shard or options.shard[0] == 1
        if not options.takes_whole_operators or not is_first_share:
            return
        accepted = {entry.op for entry in self._base.new_acceptances if "cases" in entry.weakens}
        for op in revisions.base.keys() & revisions.head.keys() - accepted:
            replaced = replaced_cases(
                revisions.base[op], revisions.head[op], revisions.renamed_axes[op], testbed.device
            )
            for case in replaced:
                if case.operator.name in (options.ops or [op]) and (options.nightly or case.tier != "nightly"):
                    yield revisions.for_the_change(case)

    def _cases_at_base(self) -> dict[str, Case]:
        """Give each id the base's case for this device, or failing that, for any."""
        cases = sorted(self._revisions.base_cases, key=lambda case: case.tier)
        if self._base.borrows_manifest:
            new = {op for op in self._revisions.base if self._survey.is_new(op)}
            cases = [case for case in cases if case.operator.name not in new]
            cases = [case for case in cases if not (case.test_file and case.test_file.path in self._base.added)]
        return {case.id: case for case in (*reversed(cases), *on_device(cases, self._testbed.device))}

    def _dropped(self) -> Iterator[Result]:
        testbed = self._testbed
        declared = {case.id for case in on_device(self._base.head.cases, testbed.device)}
        for case in on_device(testbed.options.selection.pick(self._revisions.base_cases), testbed.device):
            is_gone = case.id not in declared and case.id not in testbed.owed
            if is_gone and case.kind == "perf" and testbed.options.takes_whole_operators:
                message = "the base measures it, and this change does not"
                yield testbed.result(case, "missing", message, reason=Reason.DROPPED)
