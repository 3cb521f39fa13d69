"""Runs cases against each mutant until one fails, and finds the few cases that do all the killing."""

import dataclasses
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from ..execution.pool import WorkerSlot
from ..records.case import Case
from ..records.coverage import Mutant, Mutation, Outcome
from ..records.requests import Check, Compile, ListCode, ListMutations
from ..records.result import Gap, Reason
from ..run.covering import cover
from ..run.testbed import Testbed

# Nearly every kill is by one of these. A mutant that passes them in every case gets all the checks in a few.
_QUICK_CHECKS, _CASES_FULLY_CHECKED = ("accuracy", "side-effects", "memory"), 3
# Put in a fault's place, it makes a kernel raise if any case reaches that code.
_PROBE = "kernelgate_reached_this"
# A mutant hangs if one call takes so many times as long as all the sound case's checks did, and so many seconds more.
_PATIENCE, _GRACE_SECONDS = 3, 5

# None stands for all of them.
Checks = tuple[str, ...] | None


@dataclasses.dataclass(frozen=True)
class _Kill:
    case: Case
    checks: Checks


class _Invalid(Exception):
    """The mutant does not compile."""


class Hunt:
    """A function that several operators share is mutated once, and any of their cases may kill its mutants.

    `excuses` has the project's reasons for taking mutants to be equivalent, by their labels.
    """

    def __init__(self, testbed: Testbed, cases: Sequence[Case], excuses: Mapping[str, str]) -> None:
        self._testbed, self._excuses = testbed, excuses
        self._cases = sorted(cases, key=lambda case: testbed.results[case.id].seconds)
        # The cases that launch each mutation's function, and those of them that may run its statement.
        self._launching: defaultdict[Mutation, list[Case]] = defaultdict(list)
        self._reaching: defaultdict[Mutation, list[Case]] = defaultdict(list)
        self._kills: dict[Mutation, _Kill] = {}
        self._misses: set[tuple[Mutation, str, Checks]] = set()
        self._sound_code: dict[str, list[str] | None] = {}
        self._lock = threading.Lock()

    def mutants(self, is_wanted: Callable[[Mutation], bool]) -> list[Mutant]:
        testbed = self._testbed
        replies = testbed.each(
            "listing mutants", lambda slot, it: slot.run(ListMutations(it, testbed.seed)), self._cases
        )
        listed = {}
        for reply in replies:
            listed[reply.result.id] = reply.answer or []
            if reply.answer is None:
                what = f"the mutants that {reply.result.id} launches could not be listed"
                testbed.notes.gaps.append(Gap(what, Reason.NO_SCORE, reply.result.message))
        reaches = {} if testbed.pool.kind.needs_gpu else cover(testbed, self._cases)
        for case in self._cases:
            for mutation in filter(is_wanted, listed[case.id]):
                self._launching[mutation].append(case)
                if case.id not in reaches or (mutation.file, mutation.statement, "line") in reaches[case.id].reached:
                    self._reaching[mutation].append(case)
        found = testbed.each("mutating", self._hunt, list(self._launching))
        return sorted(found, key=lambda mutant: (mutant.file, mutant.line, mutant.change))

    def enough_cases(self) -> list[Case]:
        """Leave out, one by one, each killing case whose kills the others can take over."""
        kept = {kill.case.id: kill.case for kill in self._kills.values()}
        counts = Counter(kill.case.id for kill in self._kills.values())
        self._testbed.progress.begin("choosing cases", len(kept))
        for spare in sorted(kept, key=lambda it: (counts[it], it)):
            if heirs := self._heirs(spare, kept.keys() - {spare}):
                self._kills |= heirs
                del kept[spare]
            self._testbed.progress.advance()
        return sorted(kept.values(), key=lambda case: case.id)

    def _heirs(self, spare: str, others: set[str]) -> dict[Mutation, _Kill]:
        """Find another killer for each of a case's kills, or give nothing as soon as one has none."""
        is_needed = threading.Event()

        def heir(slot: WorkerSlot, mutation: Mutation) -> tuple[Mutation, _Kill | None]:
            cases = (it for it in self._likeliest_first(mutation) if it.id in others and not is_needed.is_set())
            try:
                kill = self._kill(slot, mutation, cases, self._kills[mutation].checks)
            except _Invalid:
                kill = None
            if not kill:
                is_needed.set()
            return mutation, kill

        own = [mutation for mutation, kill in self._kills.items() if kill.case.id == spare]
        hardest_first = sorted(own, key=lambda it: sum(case.id in others for case in self._reaching[it]))
        heirs = {mutation: kill for mutation, kill in self._testbed.pool.shared(heir, hardest_first) if kill}
        return {} if is_needed.is_set() else heirs

    def _hunt(self, slot: WorkerSlot, mutation: Mutation) -> Mutant:
        def ending(outcome: Outcome, case: Case = self._launching[mutation][0]) -> Mutant:
            return Mutant(case.operator.name, mutation.file, mutation.line, mutation.change, outcome, mutation.function)

        cases, asked_for = self._likeliest_first(mutation), self._testbed.options.checks
        excuse = self._excuses.get(mutation.label)
        try:
            kill = self._kill(slot, mutation, cases, asked_for or _QUICK_CHECKS)
            if not kill and not asked_for and not excuse:
                kill = self._kill(slot, mutation, (cases or self._launching[mutation])[:_CASES_FULLY_CHECKED], None)
        except _Invalid:
            return ending("invalid")
        if kill:
            with self._lock:
                self._kills[mutation] = kill
            return replace(ending("killed", kill.case), case=kill.case.id)
        probe = replace(mutation, text=_PROBE)
        if all(slot.run(ListCode(case, self._testbed.seed, probe)).answer for case in cases):
            return replace(ending("survived"), is_unreached=True)
        if excuse:
            return replace(ending("equivalent"), excuse=excuse)
        return ending("equivalent" if all(self._has_the_same_code(slot, it, mutation) for it in cases) else "survived")

    def _likeliest_first(self, mutation: Mutation) -> list[Case]:
        """Order a mutation's cases by their kills in its statement, and then in its function."""
        with self._lock:
            near = [(it, kill.case.id) for it, kill in self._kills.items() if it.function == mutation.function]
        in_statement = Counter(case for it, case in near if it.statement == mutation.statement)
        in_function = Counter(case for _, case in near)
        return sorted(self._reaching[mutation], key=lambda case: (-in_statement[case.id], -in_function[case.id]))

    def _kill(self, slot: WorkerSlot, mutation: Mutation, cases: Iterable[Case], checks: Checks) -> _Kill | None:
        for case in (case for case in cases if (mutation, case.id, checks) not in self._misses):
            request = Check(case, self._testbed.seed, list(checks) if checks else None, mutation=mutation)
            result = self._impatient(slot, case).run(request).result
            if result.reason == Reason.INVALID_MUTANT:
                raise _Invalid
            if result.verdict == "failed" and result.reason != Reason.OUT_OF_MEMORY:
                return _Kill(case, checks)
            self._misses.add((mutation, case.id, checks))
        return None

    def _impatient(self, slot: WorkerSlot, case: Case) -> WorkerSlot:
        """Give up early on a loop that a mutant has made endless."""
        limits, seconds = slot.pool.limits, self._testbed.results[case.id].seconds * _PATIENCE + _GRACE_SECONDS
        pool = dataclasses.replace(slot.pool, limits=limits._replace(running=min(limits.running, seconds)))
        return dataclasses.replace(slot, pool=pool)

    def _has_the_same_code(self, slot: WorkerSlot, case: Case, mutation: Mutation) -> bool:
        if case.id not in self._sound_code:
            self._sound_code[case.id] = self._code(slot, case, None)
        return bool(sound := self._sound_code[case.id]) and self._code(slot, case, mutation) == sound

    def _code(self, slot: WorkerSlot, case: Case, mutation: Mutation | None) -> list[str] | None:
        launched = slot.run(ListCode(case, self._testbed.seed, mutation)).answer
        if not launched or not launched.records:
            return launched.hashes if launched else None
        compiled = slot.run(Compile(case, self._testbed.seed, launched.records, "sm_90", mutation)).answer
        return sorted({kernel.code for kernel in compiled}) if compiled else None
