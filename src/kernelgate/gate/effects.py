"""Finds weakenings by running both sides: inputs that differ, and results that only the change's own judges accept."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from ..compare.outputs import samples_differ
from ..execution.pool import WorkerSlot
from ..records.borrowed import Source, is_test_code
from ..records.case import Case, Operator, Weakness
from ..records.requests import Check, Fingerprint, Judge, Observe, Sample
from ..records.result import Result
from ..records.tree import Footprint, Tree, Usage
from ..run.target import Target
from ..run.timing import point_of, verify
from .checkout import Base
from .files import Role
from .plan import Owed
from .policy import is_no_worse, is_unusable
from .survey import Survey
from .weakening import Weakening

# What was found of one case, and whether it is certain.
_Way = tuple[Weakness, str, bool]
_UNTRIED: _Way = ("checks", "judged by changed code, which the base could not run", False)


def twins(target: Target, base: Base, gone: Sequence[Case], came: Sequence[Case]) -> dict[str, str]:
    """Pair ids that went with ids that came, where the two cases are given the same inputs."""
    kinds = {(it.operator.name, it.mode) for it in gone} & {(it.operator.name, it.mode) for it in came}

    def by_inputs(cases: Sequence[Case], tree: Tree | None) -> dict[tuple[object, ...], str]:
        def identify(slot: WorkerSlot, case: Case) -> tuple[Case, dict[str, str] | None]:
            return case, slot.run(Fingerprint(case, target.seed), tree).answer

        wanted = [case for case in cases if (case.operator.name, case.mode) in kinds and not case.test_file]
        found = target.each("pairing renamed cases", identify, wanted, alone=True)
        return {
            (case.operator.name, case.mode, *sorted(digests.values())): case.id for case, digests in found if digests
        }

    old, new = ({}, {}) if base.trouble else (by_inputs(gone, base.tree), by_inputs(came, None))
    return {old[key]: new[key] for key in old.keys() & new.keys()}


class Effects:
    def __init__(self, target: Target, base: Base, survey: Survey) -> None:
        self._target, self._base, self._survey = target, base, survey

    def weakenings(self, plan: Sequence[Owed]) -> list[Weakening]:
        """Try the cases whose input maker or judges the change may have altered. One mode stands for its point."""
        paired = [(owed.at_base, owed.case) for owed in plan if owed.at_base and not owed.case.test_file]
        distinct = {point_of(new) if new.mode else new.id: (old, new) for old, new in paired}.values()
        suspects = [
            pair
            for pair in distinct
            if self._may_read_data() or self._maker_changed(*pair) or self.judges_changed(*pair)
        ]

        def examine(slot: WorkerSlot, pair: tuple[Case, Case]) -> tuple[Case, list[_Way]]:
            return pair[1], [*self._other_inputs(slot, *pair), *self._other_judges(slot, *pair)]

        found = defaultdict(list)
        for kind in ("correctness", "perf"):
            pairs = [pair for pair in suspects if pair[1].kind == kind]
            for case, ways in self._target.each("comparing inputs and judges", examine, pairs, alone=kind == "perf"):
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
        """Name an edited file that a borrowed case's inputs may come from: its source, or one that tests share."""
        if not case.is_borrowed:
            return ""
        source = Source.of(case.params).file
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

    def _other_inputs(self, slot: WorkerSlot, old: Case, new: Case) -> Iterator[_Way]:
        is_suspect, seed = self._maker_changed(old, new), self._target.seed
        if not (is_suspect or self._may_read_data()) or not (now := slot.run(Fingerprint(new, seed)).answer):
            return  # if the change's maker fails, the case's own result says so
        reply = None if self._base.trouble else slot.run(Fingerprint(old, seed), self._base.tree)
        if reply and reply.answer is not None:
            if names := _differing(reply.answer, now):
                yield "inputs", f"given different inputs ({', '.join(names[:5])})", True
        elif is_suspect and (not reply or is_unusable(reply.result)):
            yield "inputs", "given inputs by a changed maker, which the base could not run", False

    def _other_judges(self, slot: WorkerSlot, old: Case, new: Case) -> Iterator[_Way]:
        is_suspect, target, tree = self.judges_changed(old, new), self._target, self._base.tree
        own = target.results.get(new.id)
        if not (is_suspect or self._may_read_data()) or (own and own.verdict in ("failed", "error")):
            return
        if self._base.trouble:
            yield _UNTRIED
            return
        yield from self._by_the_bases_checks(slot, old, new)
        if not (old.has_reference and new.has_reference):  # the base's kernel stands in, or a reference has come
            return
        if any(each.check == "accuracy" and target.device in each.devices for each in old.waive):
            return
        if (observed := slot.run(Observe(new, target.seed)).answer) is None:
            samples = [
                slot.run(Sample(replace(case, mode=case.mode or "forward"), target.seed), side).answer
                for case, side in ((old, tree), (new, None))
            ]
            if is_suspect and samples[0] and samples[1] and samples_differ(samples[0].values, samples[1].values):
                yield "checks", "judged by changed code, with other results than the base's", True
            return
        judged = slot.run(Judge(old, target.seed, observed), tree).result
        if judged.verdict in ("passed", "skipped"):
            return
        if is_unusable(judged):
            if is_suspect:
                yield _UNTRIED
        elif not _is_shared(judged, verify(target, slot, old, tree)):
            yield "checks", f"not accepted by the base's reference and comparer ({_gist(judged)})", True

    def _by_the_bases_checks(self, slot: WorkerSlot, old: Case, new: Case) -> Iterator[_Way]:
        """Run the base's version of each of the project's own checks on the change's kernel."""
        target, footprint = self._target, self._survey.footprints.get(new.operator.name)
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
                Check(case, target.seed, [name], sources={name: (self._base.root / file).read_bytes()})
            ).result
            if result.verdict in ("failed", "error") and not _is_shared(
                result, slot.run(Check(old, target.seed, [name]), self._base.tree).result
            ):
                yield "checks", f"not accepted by the base's version of the check {name}", True


def _differing(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Name the arguments that differ. A digest may leave out its values, and renaming arguments changes nothing."""
    if sorted(old.values()) == sorted(new.values()):
        return []
    pairs = {name: (old.get(name, "absent").split(), new.get(name, "absent").split()) for name in {**old, **new}}
    return [name for name, (was, now) in pairs.items() if any(a != b for a, b in zip(was, now, strict=False))]


def _is_shared(judged: Result, at_base: Result) -> bool:
    return at_base.verdict == "error" if judged.verdict == "error" else is_no_worse(judged, at_base)


def _gist(result: Result) -> str:
    return next((each.kind for each in result.findings if each.kind), "it raised an exception")
