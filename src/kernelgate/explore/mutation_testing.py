"""Runs cases against each mutant until one fails, and finds a small set of cases that kills the same mutants."""

import dataclasses
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from ..execution.worker_slot import WorkerSlot
from ..records.case import Case
from ..records.coverage import Mutant, Mutation, Outcome
from ..records.requests import Check, Compile, IdentifyCompiledCode, ListMutations
from ..records.result import Gap, Reason
from ..run.covering import measure_coverage
from ..run.testbed import Testbed

# Nearly every kill is by one of these checks.
_QUICK_CHECKS = ("accuracy", "side-effects", "memory")
# A mutant that passes the quick checks in every case gets all the checks in this many.
_CASES_FULLY_CHECKED = 3
# Put in a mutation's place, this undefined name makes a kernel raise if any case reaches that code.
_REACH_PROBE = "kernelgate_reached_this"
# A mutant hangs if one call takes this many times as long as all the unmutated case's checks did, plus the grace.
_TIMEOUT_FACTOR = 3
_TIMEOUT_GRACE_SECONDS = 5

# The names of some checks. None stands for all of them.
Checks = tuple[str, ...] | None


@dataclasses.dataclass(frozen=True)
class _Kill:
    """The case that killed a mutant, and the checks that were run on it."""

    case: Case
    checks: Checks


class _InvalidMutant(Exception):
    """The mutant does not compile."""


class MutationTester:
    """Mutates the Triton kernels that some passing cases launch, and runs those cases against each mutant.

    A function that several operators share is mutated once, and any of their cases may kill its mutants. `excuses` has
    the project's reasons for taking mutants to be equivalent, by the mutants' labels.
    """

    def __init__(self, testbed: Testbed, cases: Sequence[Case], excuses: Mapping[str, str]) -> None:
        self._testbed = testbed
        self._excuses = excuses
        self._cases = sorted(cases, key=lambda case: testbed.results[case.id].seconds)
        # The cases that launch each mutation's function, and those of them that may run its statement.
        self._launching_cases: defaultdict[Mutation, list[Case]] = defaultdict(list)
        self._reaching_cases: defaultdict[Mutation, list[Case]] = defaultdict(list)
        self._kills: dict[Mutation, _Kill] = {}
        # Each mutation with the id of a case, and the checks, that did not kill it.
        self._misses: set[tuple[Mutation, str, Checks]] = set()
        self._unmutated_hashes: dict[str, list[str] | None] = {}
        self._lock = threading.Lock()

    def test_mutants(self, is_wanted: Callable[[Mutation], bool]) -> list[Mutant]:
        """Run the test cases against each kernel mutation that `is_wanted` accepts, to see whether one of them fails.

        Return a list with a record of each mutant's outcome, such as killed or survived, sorted by file and line.
        """
        self._collect_mutations(is_wanted)
        mutants = self._testbed.map_on_workers("mutating", self._test_mutant, list(self._launching_cases))
        return sorted(mutants, key=lambda mutant: (mutant.file, mutant.line, mutant.change))

    def minimize_killing_cases(self) -> list[Case]:
        """Return a small subset of the test cases that still detects all the mutants that the whole set detected.

        Each case in turn is dropped if the remaining ones also fail on all its mutants.
        """
        kept = {kill.case.id: kill.case for kill in self._kills.values()}
        kill_counts = Counter(kill.case.id for kill in self._kills.values())
        self._testbed.progress.start_stage("choosing cases", len(kept))
        for candidate_id in sorted(kept, key=lambda case_id: (kill_counts[case_id], case_id)):
            replacements = self._find_replacement_kills(candidate_id, kept.keys() - {candidate_id})
            if replacements:
                self._kills |= replacements
                del kept[candidate_id]
            self._testbed.progress.advance()
        return sorted(kept.values(), key=lambda case: case.id)

    def _collect_mutations(self, is_wanted: Callable[[Mutation], bool]) -> None:
        """Ask the workers for the possible mutations of the kernels, and keep those that `is_wanted` accepts.

        For each mutation, remember which test cases launch its kernel, and which of them may run the mutated statement.
        """
        testbed = self._testbed
        replies = testbed.map_on_workers(
            "listing mutants", lambda slot, case: slot.run(ListMutations(case, testbed.seed)), self._cases
        )
        mutations_by_id = {}
        for reply in replies:
            mutations_by_id[reply.result.id] = reply.answer or []
            if reply.answer is None:
                what = f"the mutants that {reply.result.id} launches could not be listed"
                testbed.notes.gaps.append(Gap(what, Reason.NO_SCORE, reply.result.message))
        reach_by_id = {} if testbed.pool.kind.needs_gpu else measure_coverage(testbed, self._cases)
        for case in self._cases:
            reach = reach_by_id.get(case.id)
            for mutation in filter(is_wanted, mutations_by_id[case.id]):
                self._launching_cases[mutation].append(case)
                if reach is None or (mutation.file, mutation.statement, "line") in reach.reached:
                    self._reaching_cases[mutation].append(case)

    def _find_replacement_kills(self, case_id: str, other_ids: set[str]) -> dict[Mutation, _Kill]:
        """Find out whether the test case `case_id` is redundant, as the cases `other_ids` detect all its mutants.

        If so, return a dict that maps each of those mutations to the other case that fails on it and the checks that
        were run. Otherwise return an empty dict.
        """
        is_irreplaceable = threading.Event()

        def kill_with_other_case(slot: WorkerSlot, mutation: Mutation) -> tuple[Mutation, _Kill | None]:
            """Look for another test case that fails on a mutant, to replace the case that is to be dropped.

            Return the mutation with the record of that failure. If there is no such case, return it with None, and tell
            the other workers to give up. `slot` is the worker that runs the cases.
            """
            cases = (
                case for case in self._rank_cases(mutation) if case.id in other_ids and not is_irreplaceable.is_set()
            )
            try:
                kill = self._try_to_kill(slot, mutation, cases, self._kills[mutation].checks)
            except _InvalidMutant:
                kill = None
            if not kill:
                is_irreplaceable.set()
            return mutation, kill

        def count_other_reaching_cases(mutation: Mutation) -> int:
            """Count the other cases that may run a mutation's statement."""
            return sum(case.id in other_ids for case in self._reaching_cases[mutation])

        killed = [mutation for mutation, kill in self._kills.items() if kill.case.id == case_id]
        hardest_first = sorted(killed, key=count_other_reaching_cases)
        answers = self._testbed.pool.map_shared(kill_with_other_case, hardest_first)
        replacements = {mutation: kill for mutation, kill in answers if kill}
        return {} if is_irreplaceable.is_set() else replacements

    def _test_mutant(self, slot: WorkerSlot, mutation: Mutation) -> Mutant:
        """Run test cases against a kernel with one `mutation`, on the worker `slot`, and return the outcome's record.

        The mutant is "killed" if a case fails, and "invalid" if it does not compile. It is "equivalent" if a case runs
        the mutated code, and that compiles as before or the user has listed it as harmless. Otherwise it has
        "survived".
        """
        launching = self._launching_cases[mutation]
        reaching = self._rank_cases(mutation)
        requested_checks = self._testbed.options.checks
        excuse = self._excuses.get(mutation.label)
        try:
            kill = self._try_to_kill(slot, mutation, reaching, requested_checks or _QUICK_CHECKS)
            if not kill and not requested_checks and not excuse:
                kill = self._try_to_kill(slot, mutation, (reaching or launching)[:_CASES_FULLY_CHECKED], None)
        except _InvalidMutant:
            return _describe_mutant(mutation, "invalid", launching[0])
        if kill:
            with self._lock:
                self._kills[mutation] = kill
            return replace(_describe_mutant(mutation, "killed", kill.case), case=kill.case.id)
        if not self._is_reached(slot, mutation, reaching):
            return replace(_describe_mutant(mutation, "survived", launching[0]), is_unreached=True)
        if excuse:
            return replace(_describe_mutant(mutation, "equivalent", launching[0]), excuse=excuse)
        if all(self._compiles_identically(slot, case, mutation) for case in reaching):
            return _describe_mutant(mutation, "equivalent", launching[0])
        return _describe_mutant(mutation, "survived", launching[0])

    def _rank_cases(self, mutation: Mutation) -> list[Case]:
        """Return the test cases that may run a mutation's statement, those most likely to detect the mutation first.

        They are ordered by how many other mutants of that statement they have detected, and then of that function.
        """
        kills_in_statement: Counter[str] = Counter()
        kills_in_function: Counter[str] = Counter()
        with self._lock:
            for killed, kill in self._kills.items():
                if killed.function == mutation.function:
                    kills_in_function[kill.case.id] += 1
                    if killed.statement == mutation.statement:
                        kills_in_statement[kill.case.id] += 1
        cases = self._reaching_cases[mutation]
        return sorted(cases, key=lambda case: (-kills_in_statement[case.id], -kills_in_function[case.id]))

    def _try_to_kill(self, slot: WorkerSlot, mutation: Mutation, cases: Iterable[Case], checks: Checks) -> _Kill | None:
        """Run `checks` on each test case with `mutation` applied to its kernel, on the worker `slot`, until one fails.

        Return a record of the failing case and the checks, or None if no case fails. With None for `checks`, all of
        them run. Raise `_InvalidMutant` if the mutant does not compile.
        """
        for case in cases:
            if (mutation, case.id, checks) in self._misses:
                continue
            request = Check(case, self._testbed.seed, list(checks) if checks else None, mutation=mutation)
            result = self._with_short_timeout(slot, case).run(request).result
            if result.reason == Reason.INVALID_MUTANT:
                raise _InvalidMutant
            if result.verdict == "failed" and result.reason != Reason.OUT_OF_MEMORY:
                return _Kill(case, checks)
            self._misses.add((mutation, case.id, checks))
        return None

    def _with_short_timeout(self, slot: WorkerSlot, case: Case) -> WorkerSlot:
        """Return a copy of the worker handle `slot` with a shorter time limit, as a mutant may loop for ever.

        The limit is a few times what `case` took with the original kernel.
        """
        limits = slot.pool.limits
        seconds = self._testbed.results[case.id].seconds * _TIMEOUT_FACTOR + _TIMEOUT_GRACE_SECONDS
        pool = dataclasses.replace(slot.pool, limits=limits._replace(running=min(limits.running, seconds)))
        return dataclasses.replace(slot, pool=pool)

    def _is_reached(self, slot: WorkerSlot, mutation: Mutation, cases: Iterable[Case]) -> bool:
        """Return whether any of the cases reaches a mutation's code, by putting code that raises in its place."""
        probe = replace(mutation, text=_REACH_PROBE)
        return any(not slot.run(IdentifyCompiledCode(case, self._testbed.seed, probe)).answer for case in cases)

    def _compiles_identically(self, slot: WorkerSlot, case: Case, mutation: Mutation) -> bool:
        """Return whether the kernels that a case launches compile to the same code with and without a mutation."""
        if case.id not in self._unmutated_hashes:
            self._unmutated_hashes[case.id] = self._hash_compiled_code(slot, case, None)
        unmutated = self._unmutated_hashes[case.id]
        return bool(unmutated) and self._hash_compiled_code(slot, case, mutation) == unmutated

    def _hash_compiled_code(self, slot: WorkerSlot, case: Case, mutation: Mutation | None) -> list[str] | None:
        """Return the hashes of the compiled kernels that a case launches, or None if it fails to run or compile.

        Launches that the interpreter ran are compiled for sm_90.
        """
        launched = slot.run(IdentifyCompiledCode(case, self._testbed.seed, mutation)).answer
        if not launched:
            return None
        if not launched.records:
            return launched.hashes
        compiled = slot.run(Compile(case, self._testbed.seed, launched.records, "sm_90", mutation)).answer
        return sorted({kernel.code for kernel in compiled}) if compiled else None


def _describe_mutant(mutation: Mutation, outcome: Outcome, case: Case) -> Mutant:
    """Return the record for mutants.json of a mutation and its outcome, listed under the operator of `case`."""
    return Mutant(case.operator.name, mutation.file, mutation.line, mutation.change, outcome, mutation.function)
