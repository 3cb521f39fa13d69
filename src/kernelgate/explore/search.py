"""Explores one operator: tries other arguments for its input maker, and follows those that reach new code."""

import random
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from ..execution.worker_slot import WorkerSlot
from ..judging.search import SearchTally
from ..records.case import Case, Params
from ..records.coverage import CallCoverage, Site
from ..records.result import Reason, Result
from ..run.repeating import build_repeat_command
from ..run.testbed import Testbed
from . import candidates
from .attempts import QUICK_CHECKS, Attempt, CaseRunner, Outcome, with_params
from .failures import KnownFailures

# The essential cases may take so many times the budget. That leaves room for a slow or busy machine.
_MAX_OVERRUN = 10
# The search gives up on filling a batch after so many draws for each place in it.
_MAX_DRAWS_PER_CASE = 50
# In the interpreter, a call may do so many times the work of the first case's, or else an estimated 1.5 s of work.
_MAX_GROWTH = 5
_MIN_CALL_LIMIT_SECONDS = 1.5


class CaseSearch:
    """A coverage-guided search for failing cases of one operator, from `start`, which is one of its `cases`."""

    def __init__(
        self, testbed: Testbed, start: Attempt, cases: list[Case], reach_by_id: Mapping[str, CallCoverage]
    ) -> None:
        assert start.reach
        self._testbed = testbed
        self._start = start.case
        self._defaults = start.reach.defaults
        self._rng = random.Random(f"{testbed.seed} {start.case.operator.name}")
        self._runner = CaseRunner(testbed, max(_MIN_CALL_LIMIT_SECONDS, _MAX_GROWTH * start.reach.interpreter_seconds))
        self._failures = KnownFailures(self._runner, start.case.params, self._defaults)
        self._failures.add(start)

        self._legal_cases = [case for case in cases if case.id in reach_by_id]
        # What the manifest's cases reached, and each further case that reached new code.
        self.reaches = [reach_by_id[case.id] for case in self._legal_cases]
        self._reached_sites: set[Site] = set().union(*(reach.reached for reach in self.reaches))
        # The cases that the search owes, and those that it tries afterwards while the budget lasts.
        self._essential: deque[Case] = deque()
        self._optional: deque[Case] = deque()
        self._manifest_ids = {case.id for case in cases}
        self._seen_ids = set(self._manifest_ids)
        # The least value of each argument that was too large.
        self._too_large_from: dict[str, int] = {}
        self._shrinking_seconds = 0.0

        self.outcomes: Counter[Outcome] = Counter()
        self._essential_count = 0
        self._cut_short: list[Result] = []
        # The cases that the manifest should have: the failures, and those that reach new code.
        self.worth_keeping: list[Case] = []

    @property
    def tally(self) -> SearchTally:
        """How much of what it owes the search has done, for the judge."""
        return SearchTally(
            self._start.operator.name,
            checked=self.outcomes[Outcome.CHECKED],
            beyond_limits=self.outcomes[Outcome.TOO_LARGE] + self.outcomes[Outcome.CANNOT_RUN_HERE],
            essential=self._essential_count,
            untried=len(self._essential),
            cut_short=self._cut_short,
        )

    def run(self, budget: float) -> Iterator[Result]:
        """Try the essential cases, and then others until `budget` seconds have passed, not counting shrinking.

        Yield the result of each case that reaches new code, and of each new failure.
        """
        pool = self._testbed.pool
        params = self._defaults | self._start.params
        self._owe(self._start, candidates.propose_essential_changes(params, self.reaches))
        self._optional.extend(self._list_neighbours(self._start))
        batch_size = 1 if pool.in_process else 2 * pool.slots
        started = time.monotonic()
        while True:
            elapsed = time.monotonic() - started - self._shrinking_seconds
            is_essential = bool(self._essential)
            if is_essential and elapsed < _MAX_OVERRUN * budget:
                batch = [self._essential.popleft() for _ in range(min(batch_size, len(self._essential)))]
            elif elapsed < budget:
                batch = self._draw_optional(batch_size)
            else:
                return
            if not batch:
                return
            runnable = [case for case in batch if not self._is_known_too_large(case)]
            self.outcomes[Outcome.TOO_LARGE] += len(batch) - len(runnable)
            if not runnable:
                continue
            attempts = {attempt.case.id: attempt for attempt in pool.map_shared(self._try_case, runnable)}
            for case in runnable:  # in their own order, so that a seed always leads the same way
                yield from self._learn_from(attempts[case.id], is_essential)

    def _owe(self, case: Case, changes: list[Params]) -> None:
        """Add to the essential cases those that differ from `case` by one of `changes`."""
        for change in changes:
            variation = with_params(case, case.params | change)
            if variation.id not in self._seen_ids:
                self._seen_ids.add(variation.id)
                self._essential.append(variation)
                self._essential_count += 1

    def _draw_optional(self, size: int) -> list[Case]:
        """Remove and return up to `size` untried cases from the queue of optional ones.

        An empty queue is refilled by changing one parameter of a random case that is known to be valid.
        """
        batch: list[Case] = []
        for _ in range(_MAX_DRAWS_PER_CASE * size):
            if not self._optional:
                neighbours = self._list_neighbours(self._rng.choice(self._legal_cases))
                if not neighbours:
                    continue
                self._optional.append(self._rng.choice(neighbours))
            case = self._optional.popleft()
            if case.id in self._seen_ids or self._is_known_too_large(case):
                continue
            self._seen_ids.add(case.id)
            batch.append(case)
            if len(batch) == size:
                break
        return batch

    def _list_neighbours(self, case: Case) -> list[Case]:
        """Return candidate cases that differ from `case` in one argument, the most promising first."""
        changes = candidates.propose_changes(self._defaults | case.params, self.reaches, self._rng)
        return [with_params(case, case.params | change) for change in changes]

    def _try_case(self, slot: WorkerSlot, case: Case) -> Attempt:
        """Try a candidate case on the worker `slot`, with every check if it reaches new code."""
        return self._runner.try_case(slot, case, QUICK_CHECKS, self._reached_sites)

    def _learn_from(self, attempt: Attempt, is_essential: bool) -> Iterator[Result]:
        """Update the search with what came of one case. Yield its result if it is a new failure or reaches new code."""
        case, result = attempt.case, attempt.result
        self.outcomes[attempt.outcome] += 1
        if attempt.outcome is Outcome.CUT_SHORT and is_essential:
            self._cut_short.append(result)
        if attempt.outcome is Outcome.TOO_LARGE or result.reason == Reason.TIMED_OUT:
            self._remember_too_large(case)
        if attempt.outcome is not Outcome.CHECKED:
            return

        if self._failures.is_new(attempt, self._reached_sites):
            yield self._report_failure(attempt)
        new_sites = attempt.reached - self._reached_sites
        if attempt.can_be_varied:
            self._legal_cases.append(case)
        elif result.verdict != "passed":
            return
        if not attempt.reach or not new_sites:
            return
        self._reached_sites |= new_sites
        self.reaches.append(attempt.reach)
        if attempt.can_be_varied:
            self._follow(case, attempt.reach, is_essential and any(kind == "line" for _, _, kind in new_sites))
        if result.verdict == "passed":
            self.worth_keeping.append(case)
            yield replace(result, message=f"it reaches new code\n{result.message}".rstrip())

    def _follow(self, case: Case, reach: CallCoverage, is_owed: bool) -> None:
        """Queue variations of a case that reached new code. With `is_owed`, those of several tiles are essential."""
        if is_owed:
            self._owe(case, candidates.propose_larger_sizes(self._defaults | case.params, [reach]))
        neighbours = self._list_neighbours(case)
        if self._optional:  # one find may at most double the queue
            neighbours = neighbours[: len(self._optional)]
        self._optional.extend(neighbours)

    def _report_failure(self, failure: Attempt) -> Result:
        """Reduce a new failure to the simplest case that has it, keep that case, and return its result."""
        testbed = self._testbed
        started = time.monotonic()
        [smallest] = testbed.pool.map_shared(
            lambda slot, attempt: self._failures.shrink(slot, attempt, self._reached_sites), [failure]
        )
        self._shrinking_seconds += time.monotonic() - started
        self._failures.add(smallest)
        self._failures.add(failure)
        case, result = smallest.case, smallest.result
        if case.id not in self._manifest_ids and all(case.id != kept.id for kept in self.worth_keeping):
            self.worth_keeping.append(case)
        return replace(result, repeat=build_repeat_command(testbed.options, testbed.pool, result, case.params))

    def _is_known_too_large(self, case: Case) -> bool:
        """Return whether a case has a parameter at or above a value that has proved too large to run."""
        sizes = _extract_sizes(case.params)
        return any(sizes.get(name, 0) >= limit for name, limit in self._too_large_from.items())

    def _remember_too_large(self, case: Case) -> None:
        """Learn a size limit from a case that was too large to run, so that the search skips such sizes.

        This happens only if that size is all in which the case differs from the start.
        """
        start = self._defaults | self._start.params
        changed = {name: value for name, value in case.params.items() if value != start.get(name)}
        if len(changed) != 1:
            return
        for name, size in _extract_sizes(changed).items():
            if size > _extract_sizes(start).get(name, 0):
                self._too_large_from[name] = min(size, self._too_large_from.get(name, size))


def _extract_sizes(params: Params) -> dict[str, int]:
    """Return the value of each integer argument, and the largest element of each list of integers."""
    sizes = {}
    for name, value in params.items():
        elements = value if isinstance(value, list) else [value]
        if elements and all(type(element) is int for element in elements):
            sizes[name] = max(elements)
    return sizes
