"""A gate from start to end: plan what the change owes, run it, and put each case before the policy."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec

from ..errors import UsageError
from ..execution.pool import WorkerSlot
from ..manifest.selection import on_device
from ..records.baseline import Baseline
from ..records.case import OWN_TESTS, Case
from ..records.result import BLOCKING, Reason, Result
from ..run.checking import check, checked
from ..run.options import Options
from ..run.recompiling import probed, with_recompiling
from ..run.running import open_run
from ..run.target import Target
from ..run.timing import measure_ceilings, point_of
from . import policy
from .checkout import Base, checked_out, find_base
from .effects import twins
from .files import Role
from .pairing import OtherSide, Pairing
from .plan import Duty, Owed, make_plan
from .review import review
from .revisions import Revisions
from .stand_in import against_the_base, with_the_bases_word
from .survey import Survey


def gate(options: Options) -> int:
    commit = find_base(options)
    with open_run(options, commit) as run, checked_out(run, commit) as base:
        for target in run.targets(base.head_tree, base.tree):
            run.record(_Gate(target, base).results())
    return run.exit_code


def timed_against(target: Target, base: Base) -> Iterator[Result]:
    """Compare the speed of what a change affects, once its correctness cases have their results."""
    tree = msgspec.structs.replace(base.head_tree, python=target.pool.tree.python)
    return _Gate(replace(target, pool=replace(target.pool, tree=tree)), base).speeds()


class _Gate:
    """The gate on one GPU model."""

    def __init__(self, target: Target, base: Base) -> None:
        self._target, self._base = target, base
        # With a broken manifest, nobody knows what the base lacks, so no case may pass as new.
        self._revisions = Revisions((base.project or base.head).cases, base.head.cases)
        self._survey = Survey(target, base, self._revisions)
        self._plan = [owed for owed in self._make_plan() if owed.case.id not in target.left_to_others]
        self._judged = set(target.results)
        self._without_reference: list[tuple[Owed, Result]] = []
        self._machine_works = any(result.verdict == "passed" for result in target.results.values())

    def results(self) -> Iterator[Result]:
        for owed in self._open(Duty.NOTHING):
            yield from self._judge(owed, None, None)
        for owed in self._open(Duty.IMPORT):
            yield from self._judge_importing(owed)
        for owed in self._open(Duty.CHECK, Duty.COMPARE):
            if stale := self._survey.stale_build(owed.case.operator.name):
                yield from self._judge(
                    owed, None, self._target.result(owed.case, "undecided", stale.message, reason=stale.reason)
                )
        yield from self._check(self._open(Duty.CHECK))
        yield from self._let_the_base_stand_in()
        yield from review(self._target, self._base, self._revisions, self._survey, self._plan)
        yield from self._compare(self._open(Duty.COMPARE))
        yield from self._dropped()
        for owed in self._open(*Duty):
            yield from self._judge(owed, None, None)

    def speeds(self) -> Iterator[Result]:
        yield from self._compare(self._open(Duty.COMPARE))
        for owed in self._open(*Duty):
            yield from self._judge(owed, None, None)

    def _make_plan(self) -> list[Owed]:
        target, revisions = self._target, self._revisions
        affected = self._survey.affected()
        by_reason = defaultdict(list)
        for op, why in affected.items():
            by_reason[why].append(op.removeprefix(f"{OWN_TESTS}/"))
        target.notes.remarks.extend(f"{', '.join(sorted(ops))} ran: {why}." for why, ops in by_reason.items() if why)

        declared, at_base = {case.id for case in self._base.head.cases}, self._cases_at_base()
        gone = [case for case in at_base.values() if case.id not in declared and target.device in case.devices]
        revisions.pair(twins(target, self._base, gone, [case for case in target.cases if case.id not in at_base]))
        return make_plan(target.cases, target.cases_elsewhere, self._cases_at_base(), affected)

    def _cases_at_base(self) -> dict[str, Case]:
        """Give each id the base's case for this device, or failing that, for any."""
        cases = sorted(self._revisions.base_cases, key=lambda case: case.tier)
        if self._base.borrows_manifest:
            new = {op for op in self._revisions.base if self._survey.is_new(op)}
            cases = [it for it in cases if it.operator.name not in new and it.test_file not in self._base.added]
        return {case.id: case for case in (*reversed(cases), *on_device(cases, self._target.device))}

    def _open(self, *duties: Duty) -> list[Owed]:
        return [owed for owed in self._plan if owed.duty in duties and owed.case.id not in self._judged]

    def _judge(self, owed: Owed, base: Result | None, head: Result | None) -> Iterator[Result]:
        self._judged.add(owed.case.id)
        hardware, strict = self._target.environment.hardware, self._target.options.strict
        rules = policy.Rules(hardware, strict, self._base.new_acceptances, self._machine_works)
        if not (result := policy.judge(owed, base, head, rules)):
            return
        is_let_through = result.verdict == "passed" or result.reason in (Reason.FAILS_AT_BASE, Reason.KNOWN_FAILURE)
        lacks_a_judge = owed.duty is Duty.CHECK and owed.at_base and not owed.case.has_reference
        if is_let_through and result.verdict not in BLOCKING and lacks_a_judge:
            self._without_reference.append((owed, result))
        else:
            yield result

    def _let_the_base_stand_in(self) -> Iterator[Result]:
        target = self._target
        obstacles = {owed.case.id: self._obstacle(owed) for owed, _ in self._without_reference}

        def judge(slot: WorkerSlot, each: tuple[Owed, Result]) -> Result:
            owed, head = each
            assert owed.at_base
            judged = obstacles[head.id] or against_the_base(slot, owed.at_base, owed.case, target.seed, self._base.tree)
            return with_the_bases_word(head, judged, self._base.new_acceptances)

        yield from target.each("comparing values with the base's", judge, self._without_reference)

    def _judge_importing(self, owed: Owed) -> Iterator[Result]:
        """Judge a case that cannot run here by whether its operator imports."""
        if owed.case.test_file:  # a file of tests for a GPU need not import without one
            yield from self._judge(owed, None, self._target.result(owed.case, "passed", ""))
            return
        head, base = self._survey.loading(owed.case.operator.name), None
        if head.verdict != "passed" and owed.at_base:
            base = self._obstacle(owed) or self._survey.loading_at_base(owed.at_base).result
        details = {"reason": head.reason, "findings": head.findings, "output": head.output}
        yield from self._judge(
            replace(owed, duty=Duty.IMPORT), base, self._target.result(owed.case, head.verdict, head.message, **details)
        )

    def _obstacle(self, owed: Owed) -> Result | None:
        found = owed.at_base and self._survey.obstacle_at_base(owed.at_base)
        return self._target.result(owed.case, "error", found.message, reason=found.reason) if found else None

    def _does_not_import(self, owed: Owed, head: Result) -> bool:
        """Whether a case was skipped for its hardware, before its operator was imported, and that import fails."""
        is_skipped = head.verdict == "skipped" and bool(owed.case.requires)
        return is_skipped and self._survey.loading(owed.case.operator.name).verdict in ("failed", "error")

    def _check(self, plan: Sequence[Owed]) -> Iterator[Result]:
        by_id, waiting = {owed.case.id: owed for owed in plan}, dict[str, Result]()
        for head in check(self._target, [owed.case for owed in plan]):
            self._machine_works |= any(each.tensor for each in head.findings) or head.verdict == "passed"
            if policy.needs_the_base(by_id[head.id], head):
                waiting[head.id] = head
            else:
                yield from self._judge(by_id[head.id], None, head)
            if self._target.options.exit_first and head.verdict == "failed":
                yield from self._check_the_base(by_id, waiting)
        yield from self._check_the_base(by_id, waiting)

    def _check_the_base(self, plan: dict[str, Owed], waiting: dict[str, Result]) -> Iterator[Result]:
        to_run = []
        for owed in [plan[case_id] for case_id in waiting]:
            obstacle = self._obstacle(owed)
            if self._does_not_import(owed, waiting[owed.case.id]):
                yield from self._judge_importing(owed)
            # Without a generated file, the base may still show that it skips or fails the case.
            elif obstacle and obstacle.reason != Reason.CANNOT_LOAD:
                yield from self._judge(owed, obstacle, waiting[owed.case.id])
            elif owed.at_base:
                to_run.append(owed.at_base)
        for case, result in checked(self._target, to_run, "checking the base", self._base.tree):
            yield from self._judge(plan[case.id], result, waiting[case.id])
        waiting.clear()

    def _compare(self, plan: Sequence[Owed]) -> Iterator[Result]:
        target = self._target
        checks = {case.id for case in target.cases if case.kind == "correctness"}
        wrong = {it.op for it in target.results.values() if it.id in checks and it.verdict in BLOCKING}
        for owed in (owed for owed in plan if owed.case.operator.name in wrong):
            message = "its operator failed a correctness case"
            yield from self._judge(
                owed, None, target.result(owed.case, "skipped", message, reason=Reason.OPERATOR_FAILED)
            )
        if not (plan := self._open(Duty.COMPARE)):
            return
        obstacles = {owed.case.id: found for owed in plan if (found := self._obstacle(owed))}
        stored_decides = bool(self._base.having(Role.PINS)) and not self._base.python
        other = OtherSide(self._base.tree, self._stored(), stored_decides, obstacles, self._base.new_acceptances)
        pairing = Pairing(target, plan, other)
        points, with_kernels = {point_of(case) for case in probed(owed.case for owed in plan)}, {}
        for owed, base, head in pairing.evidence():
            self._machine_works |= head.measurement is not None
            if self._does_not_import(owed, head):
                yield from self._judge_importing(owed)
            elif head.measurement and any(it.code for it in head.measurement.kernels) and point_of(owed.case) in points:
                with_kernels[owed.case.id] = owed, base, head
            else:
                yield from self._judge(owed, base, head)
        pairing.note_discarded()
        # These waited, since probing while other cases are timed would disturb them.
        chosen = {case.id for case in probed(owed.case for owed, _, _ in with_kernels.values())}
        for owed, base, head in with_kernels.values():
            if owed.case.id in chosen:
                head = with_recompiling(target, head, owed.case, owed.at_base, self._base.tree)
            yield from self._judge(owed, base, head)
        measure_ceilings(target, [owed.case for owed in plan])

    def _stored(self) -> Baseline:
        """Load the base's baseline, since the change may have rewritten its own."""
        try:
            stored = self._target.baseline_files(self._base.root).load()
        except UsageError as error:
            self._target.notes.remarks.append(
                f"The base's baseline is not used: {str(error).replace(f'{self._base.root}/', '')}"
            )
            return {}
        return {new: stored[old] for new, old in self._revisions.stored_ids.items() if old in stored}

    def _dropped(self) -> Iterator[Result]:
        target, selection = self._target, self._target.options.selection
        declared = {case.id for case in on_device(selection.pick(self._base.head.cases), target.device)}
        for case in on_device(selection.pick(self._revisions.base_cases), target.device):
            if case.id not in declared and case.kind == "perf" and target.options.takes_whole_operators:
                yield target.result(
                    case, "missing", "the base measures it, and this change does not", reason=Reason.DROPPED
                )
