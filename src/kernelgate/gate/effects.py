"""Judges edited input makers and references by what they do: the base's cases are put to the change's kernel."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from ..execution.pool import WorkerSlot
from ..judging.case import is_unusable
from ..judging.faults import is_no_worse
from ..judging.plan import Owed
from ..records.adoption import is_test_code
from ..records.case import Case, Operator, Weakness, renaming_arguments
from ..records.requests import Check, DigestOutputs, Fingerprint
from ..records.result import Reason, Result
from ..records.tree import Footprint, Tree, Usage
from ..run.testbed import Testbed
from ..run.timing import point_of, verify
from .base_side import Digests
from .checkout import Base
from .context import Context
from .files import Role
from .weakening import Weakening

# What was found of one case, and whether it is certain.
_Way = tuple[Weakness, str, bool]
_UNTRIED: _Way = ("checks", "judged by changed code, which the base could not run", False)
_UNMADE: _Way = ("inputs", "given inputs by a changed maker, which the base could not run", False)


def twins(testbed: Testbed, base: Base, gone: Sequence[Case], came: Sequence[Case]) -> dict[str, str]:
    """Pair ids that went with ids that came, where the two cases are given the same inputs."""
    kinds = {(it.operator.name, it.mode) for it in gone} & {(it.operator.name, it.mode) for it in came}

    def by_inputs(cases: Sequence[Case], tree: Tree | None) -> dict[tuple[object, ...], str]:
        def identify(slot: WorkerSlot, case: Case) -> tuple[Case, dict[str, str] | None]:
            return case, slot.run(Fingerprint(case, testbed.seed), tree).answer

        wanted = [case for case in cases if (case.operator.name, case.mode) in kinds and not case.test_file]
        found = testbed.each("pairing renamed cases", identify, wanted, alone=True)
        return {
            (case.operator.name, case.mode, *sorted(digests.values())): case.id for case, digests in found if digests
        }

    old, new = ({}, {}) if base.trouble else (by_inputs(gone, base.tree), by_inputs(came, None))
    return {old[key]: new[key] for key in old.keys() & new.keys()}


class Effects:
    def __init__(self, context: Context) -> None:
        self._testbed, self._base, self._survey = context.testbed, context.base, context.survey
        self._base_side = context.base_side

    def weakenings(self, plan: Sequence[Owed]) -> list[Weakening]:
        """Try the cases whose input maker or judges the change may have altered. One mode stands for its point."""
        own = [owed for owed in plan if owed.case.id in self._testbed.owed and not owed.case.test_file]
        paired = [(owed.at_base, owed.case) for owed in own if owed.at_base]
        distinct = {(new.kind, point_of(new) if new.mode else new.id): (old, new) for old, new in paired}.values()
        suspects = [
            pair
            for pair in distinct
            # Any function that a test calls may make its inputs or its answers.
            if pair[1].found_in or self._may_read_data() or self._maker_changed(*pair) or self.judges_changed(*pair)
        ]

        def examine(slot: WorkerSlot, pair: tuple[Case, Case]) -> tuple[Case, list[_Way]]:
            return pair[1], list(self._examine(slot, *pair))

        found = defaultdict(list)
        for kind in ("correctness", "perf"):
            pairs = [pair for pair in suspects if pair[1].kind == kind]
            for case, ways in self._testbed.each("comparing inputs and judges", examine, pairs, alone=kind == "perf"):
                for way in ways:
                    found[case.operator.name, way].append(case.id)
        return [
            Weakening(op, kind, what, sorted(ids), is_certain) for (op, (kind, what, is_certain)), ids in found.items()
        ]

    def judges_changed(self, old: Case, new: Case) -> str:
        """Name what makes the change's reference, comparer or checks other than the base's, if anything does."""

        def paths(operator: Operator) -> tuple[object, ...]:
            return (
                operator.reference,
                operator.truth,
                operator.comparer,
                [operator.checks.get(it) for it in old.operator.checks],
            )

        if paths(old.operator) != paths(new.operator):
            return "the manifest"
        return (
            self._changed_file(new, lambda footprint: footprint.judges)
            or self._changed_test_code(new) * new.has_reference
        )

    def _maker_changed(self, old: Case, new: Case) -> bool:
        is_other = (old.operator.inputs, old.params) != (new.operator.inputs, new.params)
        return is_other or bool(
            self._changed_file(new, lambda footprint: footprint.inputs) or self._changed_test_code(new)
        )

    def _changed_test_code(self, case: Case) -> str:
        """Name an edited file that a pinned case's inputs may come from: its source, or one that tests share."""
        if not case.is_adopted:
            return ""
        source = case.caller.file
        edited = (
            path for path, edit in self._base.edits.items() if not edit.is_cosmetic and path not in self._base.added
        )
        shared = lambda path: is_test_code(path) and not Path(path).name.startswith("test_")  # noqa: E731
        return next((path for path in edited if path == source or shared(path)), "")

    def _changed_file(self, case: Case, role: Callable[[Footprint], Usage]) -> str:
        if not (footprint := self._survey.footprints.get(case.operator.name)):  # it could be any
            return next(iter(self._base.edits), "")
        cause = self._survey.impact.cause(role(footprint), counts_comments=False)
        return cause.file if cause else ""

    def _may_read_data(self) -> bool:
        """Whether the change edits a file that a maker or a judge might read when it is called."""
        return (
            any(not Path(path).parts[0].startswith(".git") for path in self._base.having(Role.OTHER))
            and not self._base.trouble
        )

    def _examine(self, slot: WorkerSlot, old: Case, new: Case) -> Iterator[_Way]:
        own = self._testbed.results.get(new.id)
        if own and own.verdict in ("failed", "error"):  # which blocks the change anyway
            return
        maker_changed, judges_changed = self._maker_changed(old, new), bool(self.judges_changed(old, new))
        if self._base.trouble:
            if not new.found_in:
                yield _UNTRIED if judges_changed else _UNMADE
            return
        yield from self._by_the_bases_checks(slot, old, new)
        if new.found_in:
            if new.kind == "correctness":
                yield from self._by_the_bases_case(slot, old, new, differing=[], is_suspect=False)
            return

        before, after = self._base_side.fingerprints(slot, old, new)
        if after.answer is None:  # the case's own result says why
            return
        if before.answer is None:
            if is_unusable(before.result) and (maker_changed or judges_changed):
                yield _UNMADE if maker_changed else _UNTRIED
            return
        digests = renaming_arguments(before.answer, self._base_side.renamed_arguments(slot, new.operator.name))
        differing = _differing(digests, after.answer, words=2)
        if new.kind == "perf" and (other_forms := _differing(digests, after.answer, words=1, only_lost=True)):
            # The two sides would then be timed on other work.
            yield "inputs", f"given different inputs ({', '.join(other_forms[:5])})", True
        elif differing or (
            (judges_changed or self._may_read_data()) and not self._has_the_same_outputs(slot, old, new)
        ):
            yield from self._by_the_bases_case(slot, old, new, differing, maker_changed or judges_changed)

    def _has_the_same_outputs(self, slot: WorkerSlot, old: Case, new: Case) -> bool:
        """Whether the base's judges would be shown the very bits that they are shown at the base."""
        seed = self._testbed.seed
        before, after = slot.run(DigestOutputs(old, seed), self._base.tree), slot.run(DigestOutputs(new, seed))
        return before.answer is not None and before.answer == after.answer

    def _by_the_bases_case(
        self, slot: WorkerSlot, old: Case, new: Case, differing: list[str], is_suspect: bool
    ) -> Iterator[_Way]:
        """Put the base's case to the change's kernel. `differing` names the arguments that have changed."""
        testbed = self._testbed
        if not (differing or new.found_in or old.has_reference or new.has_reference):  # the base's kernel has stood in
            return
        if any(waiver.check == "accuracy" and testbed.device in waiver.devices for waiver in old.waive):
            return
        judged = self._base_side.put_to_the_change(slot, old, new)
        own = testbed.results.get(new.id)
        if judged.verdict == "passed" and differing and own and _tensors_tested(own) < _tensors_tested(judged):
            yield "inputs", f"given different inputs ({', '.join(differing[:5])}), which test less", True
        if judged.verdict in ("passed", "skipped") or judged.reason == Reason.BROKEN_AT_BASE:
            return
        if is_unusable(judged):
            if is_suspect:
                yield _UNTRIED
        elif not _is_shared(judged, verify(testbed, slot, old, self._base.tree)):
            judge = "reference and comparer" if old.has_reference else "kernel"
            if differing:
                yield "inputs", f"given different inputs, and wrong on the base's ({_gist(judged)})", True
            else:
                yield "checks", f"not accepted by the base's {judge} ({_gist(judged)})", True

    def _by_the_bases_checks(self, slot: WorkerSlot, old: Case, new: Case) -> Iterator[_Way]:
        """Run the base's version of each of the project's own checks on the change's kernel."""
        testbed, footprint = self._testbed, self._survey.footprints.get(new.operator.name)
        modules = footprint.judges.imported if footprint else {}
        for name, path in old.operator.checks.items() if new.kind == "correctness" else ():
            file = modules.get(path.partition(":")[0])
            if name not in new.operator.checks or (path == new.operator.checks[name] and file not in self._base.edits):
                continue
            if not file or not (self._base.root / file).is_file():
                yield "checks", f"given another check as {name}", True
                continue
            case = replace(new, operator=replace(new.operator, checks={name: path}), waive=old.waive)
            result = slot.run(
                Check(case, testbed.seed, [name], sources={name: (self._base.root / file).read_bytes()})
            ).result
            if result.verdict in ("failed", "error") and not _is_shared(
                result, slot.run(Check(old, testbed.seed, [name]), self._base.tree).result
            ):
                yield "checks", f"not accepted by the base's version of the check {name}", True


def _differing(old: Digests, new: Digests, words: int, only_lost: bool = False) -> list[str]:
    """Name the arguments that differ in their form, or with two `words`, in their values where those are known."""
    names = old if only_lost else {**old, **new}
    pairs = {name: (old.get(name, "absent").split()[:words], new.get(name, "absent").split()) for name in names}
    return [name for name, (was, now) in pairs.items() if any(a != b for a, b in zip(was, now, strict=False))]


def _tensors_tested(result: Result) -> float:
    """Count the tensors for which zeros would not pass. A result that judged no tensor gives no count to go by."""
    findings = [finding for finding in result.findings if finding.check == "accuracy" and finding.tensor]
    if not findings:
        return math.nan
    return sum(finding.weak not in ("zeros", "exempt") for finding in findings)


def _is_shared(judged: Result, at_base: Result) -> bool:
    return at_base.verdict == "error" if judged.verdict == "error" else is_no_worse(judged, at_base)


def _gist(result: Result) -> str:
    return next((each.kind for each in result.findings if each.kind), "it raised an exception")
