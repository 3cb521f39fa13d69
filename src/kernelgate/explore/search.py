"""Explores one operator: tries other arguments for its input maker, and follows those that reach new code."""

import random
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from ..execution.pool import WorkerSlot
from ..judging.known_failures import apply_known_failures
from ..manifest.selection import size_sort_key
from ..manifest.values import case_id
from ..records.case import Case, Params, Range
from ..records.coverage import CallCoverage, Site
from ..records.faults import FaultKind
from ..records.requests import Check, MeasureCoverage
from ..records.result import Gap, Reason, Result
from ..run.repeating import build_repeat_command
from ..run.shrinking import find_failed_checks, shrink
from ..run.testbed import Testbed
from . import candidates

# These find what depends on sizes and options. A case that reaches new code gets every check.
_QUICK_CHECKS = ["accuracy", "side-effects", "memory", "autotune"]
_MAX_FAILURES = 2
_MAX_SIMPLIFICATIONS = 40
# The search gives up on filling a batch after so many draws for each place in it.
_MAX_DRAWS_PER_CASE = 50
_MIN_CALL_LIMIT_SECONDS = 1.5


@dataclass(frozen=True)
class _Attempt:
    """What came of trying one candidate case."""

    case: Case
    reach: CallCoverage | None
    # None if the input maker, the reference or the kernel refused the case, or if it was too large or too slow.
    result: Result | None
    is_too_large: bool = False


class CaseSearch:
    """A coverage-guided search for failing cases of one operator, starting from its cases in the manifest."""

    def __init__(self, testbed: Testbed, cases: list[Case], reach_by_id: Mapping[str, CallCoverage]) -> None:
        self._testbed = testbed
        self._rng = random.Random(f"{testbed.seed} {cases[0].operator.name}")
        covered = [case for case in cases if case.id in reach_by_id]
        # The manifest's cases from which the search may start, the smallest first.
        self._seeds = sorted(covered, key=size_sort_key) or cases[:1]
        self._start = self._seeds[0]
        self._legal_cases = list(self._seeds)
        self._queue: deque[Case] = deque()
        self._seen_ids = {case.id for case in cases}
        # Of each failure that was reported: its failed checks, and the arguments in which it differs from the start.
        self._failure_signatures: set[tuple[str, ...]] = set()
        # How long a call may take in the interpreter, and the least value of each argument that was too large.
        self._call_limit_seconds = _MIN_CALL_LIMIT_SECONDS
        self._too_large_from: dict[str, int] = {}
        # What the manifest's cases reached, and each further case that reached new code.
        self.reaches = [reach_by_id[case.id] for case in covered]
        self._reached_sites: set[Site] = set().union(*(reach.reached for reach in self.reaches))
        self.checked_count = 0
        self.refused_count = 0
        # The cases that the manifest should have: the failures, and those that reach new code.
        self.worth_keeping: list[Case] = []

    def run(self, budget: float) -> Iterator[Result]:
        """Vary an operator's test case parameters for `budget` seconds, in search of inputs on which it fails.

        Yield the result of the case that the search starts from, of each case that reaches new code, and of new
        failures.
        """
        testbed = self._testbed
        testbed.owed.add(self._start.id)
        [first] = testbed.pool.map_shared(lambda slot, case: self._check(slot, case, _QUICK_CHECKS), [self._start])
        yield first
        if first.verdict != "passed":
            return
        if not self.reaches:
            what = f"{first.op} was not explored, as none of its cases could be followed through its code"
            testbed.notes.gaps.append(Gap(what, Reason.NOT_JUDGED))
            return
        self._call_limit_seconds = max(_MIN_CALL_LIMIT_SECONDS, first.seconds)
        self._queue.extend(self._list_neighbours(self._start))
        batch_size = 1 if testbed.pool.in_process else 2 * testbed.pool.slots
        deadline = time.monotonic() + budget
        while time.monotonic() < deadline and len(self._failure_signatures) < _MAX_FAILURES:
            batch = self._take_batch(batch_size)
            if not batch:
                return
            attempts = {attempt.case.id: attempt for attempt in testbed.pool.map_shared(self._try_case, batch)}
            for case in batch:  # in their own order, so that a seed always leads the same way
                yield from self._learn_from(attempts[case.id])

    def _take_batch(self, size: int) -> list[Case]:
        """Remove and return up to `size` untried test cases from the queue of candidates.

        An empty queue is refilled by changing one parameter of a random case that is known to be valid.
        """
        batch: list[Case] = []
        for _ in range(_MAX_DRAWS_PER_CASE * size):
            if not self._queue:
                neighbours = self._list_neighbours(self._rng.choice(self._legal_cases))
                if not neighbours:
                    continue
                self._queue.append(self._rng.choice(neighbours))
            case = self._queue.popleft()
            if case.id in self._seen_ids:
                continue
            self._seen_ids.add(case.id)
            if not self._is_known_too_large(case):
                batch.append(case)
            if len(batch) == size:
                break
        return batch

    def _is_known_too_large(self, case: Case) -> bool:
        """Return whether a test case has a parameter at or above a value that has proved too large to run."""
        sizes = _extract_sizes(case.params)
        return any(sizes.get(name, 0) >= limit for name, limit in self._too_large_from.items())

    def _list_neighbours(self, case: Case) -> list[Case]:
        """Return candidate cases that differ from `case` in one argument, the most promising first."""
        params = self.reaches[0].defaults | case.params
        changes = candidates.propose_changes(params, self.reaches, self._rng)
        return [_with_params(case, case.params | change) for change in changes]

    def _try_case(self, slot: WorkerSlot, case: Case) -> _Attempt:
        """Run a candidate test case on the worker `slot`, and return a record of the case, its coverage and its result.

        A first call measures the coverage. A case that reaches new code then gets all checks, and any other only the
        quick ones. The record has no result if the operator rejects the parameters, or the case is too large or too
        slow.
        """
        covered = slot.run(MeasureCoverage(case, self._testbed.seed, self._call_limit_seconds))
        has_crashed = covered.poisoned and covered.result.verdict == "failed" and not covered.result.reason
        if not covered.answer and not has_crashed:
            return _Attempt(case, None, None, is_too_large=covered.result.reason == Reason.TOO_LARGE)
        reaches_new_code = covered.answer and not covered.answer.reached <= self._reached_sites
        result = self._check(slot, case, None if reaches_new_code else _QUICK_CHECKS)
        if result.verdict not in ("passed", "failed") or result.reason in (Reason.OUT_OF_MEMORY, Reason.TIMED_OUT):
            return _Attempt(case, covered.answer, None)
        return _Attempt(case, covered.answer, result)

    def _check(self, slot: WorkerSlot, case: Case, checks: list[str] | None) -> Result:
        """Run the correctness checks named in `checks` on a test case, on the worker `slot`, and return the result.

        None means all checks, and the --check flag overrides the choice. A case that the search made up is reported as
        skipped if it asks for more elements than the reference function can give, as `x[:k]` does for too large a `k`.
        """
        testbed = self._testbed
        if testbed.options.checks:
            checks = list(testbed.options.checks)
        dump = str(testbed.out / "dumps") if testbed.options.dump else None
        result = slot.run(Check(case, testbed.seed, checks, dump)).result
        is_made_up = all(case.id != seed.id for seed in self._seeds)
        if is_made_up and self._is_clamped_by_reference(slot, case, result):
            return replace(result, verdict="skipped", findings=[])
        return apply_known_failures(case, result, testbed.device, False)

    def _is_clamped_by_reference(self, slot: WorkerSlot, case: Case, result: Result) -> bool:
        """Return whether a shape mismatch in `result` arises only as the case asks for more elements than there are.

        A reference function that slices, as `x[:k]` does, clamps `k` instead of refusing it, which is no bug of the
        kernel. That is taken to be so if the kernel gives as many elements as an argument asks for, the reference gives
        fewer, and the two agree on the shape once that argument is lowered below the reference's size. The last part
        takes one more check, on the worker `slot`. It tells clamping from a kernel that takes its size from the wrong
        argument.
        """
        mismatches = [finding.shapes for finding in result.findings if finding.shapes]
        for kernel_shape, reference_shape in mismatches:
            if len(kernel_shape) != len(reference_shape):
                continue
            lowered = _lower_below_reference(case.params, kernel_shape, reference_shape)
            if not lowered:
                return False
            probe = slot.run(Check(_with_params(case, case.params | lowered), self._testbed.seed, ["accuracy"])).result
            return not any(finding.shapes for finding in probe.findings)
        return False

    def _learn_from(self, attempt: _Attempt) -> Iterator[Result]:
        """Update the search with the outcome of one candidate test case. Yield its result if it is worth reporting.

        That is so for a new kind of failure, and for a passing case that reaches new code. Variations of the latter are
        queued to be tried too.
        """
        case, result, reach = attempt.case, attempt.result, attempt.reach
        if not result:
            self.refused_count += 1
            if attempt.is_too_large:
                self._remember_too_large(case)
            return
        self.checked_count += 1
        if result.verdict == "failed":
            yield from self._report_failure(case, result)
            return
        self._legal_cases.append(case)
        if reach and not reach.reached <= self._reached_sites:
            self._reached_sites |= reach.reached
            self.reaches.append(reach)
            self.worth_keeping.append(case)
            neighbours = self._list_neighbours(case)
            if self._queue:  # one find may at most double it
                neighbours = neighbours[: len(self._queue)]
            self._queue.extend(neighbours)
            message = "it reaches new code"
            if result.message:
                message += f"\n{result.message}"
            yield replace(result, message=message)

    def _remember_too_large(self, case: Case) -> None:
        """Learn a size limit from a test case that was too large to run, so that the search skips such sizes.

        This happens only if exactly one parameter is larger than in the case from which the search started.
        """
        start_sizes = _extract_sizes(self.reaches[0].defaults | self._start.params)
        grown = {name: size for name, size in _extract_sizes(case.params).items() if size > start_sizes.get(name, 0)}
        if len(grown) == 1:
            self._too_large_from |= grown

    def _report_failure(self, case: Case, failure: Result) -> Iterator[Result]:
        """Reduce a failing test case to the simplest one that still fails, keep that case, and yield its result.

        Yield nothing if a case with the same failed checks and changed parameters was reported, or if enough others
        were.
        """
        testbed = self._testbed
        signature = (*sorted(find_failed_checks(failure)), *self._list_changed_arguments(case))
        if signature in self._failure_signatures or len(self._failure_signatures) >= _MAX_FAILURES:
            return
        self._failure_signatures.add(signature)
        [(smallest, result)] = testbed.pool.map_shared(
            lambda slot, _: self._shrink_failure(slot, case, failure), [case]
        )
        if all(smallest.id != known.id for known in (*self.worth_keeping, *self._seeds)):
            self.worth_keeping.append(smallest)
        yield replace(result, repeat=build_repeat_command(testbed.options, testbed.pool, result, smallest.params))

    def _shrink_failure(self, slot: WorkerSlot, case: Case, failure: Result) -> tuple[Case, Result]:
        """Return the simplest case that fails like `case`, and its result: undo needless changes, then lower sizes."""
        checks = sorted(find_failed_checks(failure))
        fails_by_raising = _has_exception(failure)

        def check_smaller(smaller: Case) -> Result:
            """Run the checks that the original test case failed on its `smaller` version, and return the result.

            If it raises an exception and the original did not, the findings are dropped, since the input was merely
            rejected.
            """
            result = self._check(slot, smaller, checks)
            if _has_exception(result) and not fails_by_raising:
                return replace(result, findings=[])
            return result

        simplifications = candidates.propose_simplifications(case.params, self._start.params)
        for _ in range(_MAX_SIMPLIFICATIONS):
            params = next(simplifications, None)
            if params is None:
                break
            simpler = _with_params(case, params)
            result = check_smaller(simpler)
            if find_failed_checks(result):
                case, failure = simpler, result
                simplifications = candidates.propose_simplifications(params, self._start.params)

        ranges = {}
        for name in self._list_changed_arguments(case):
            value = case.params[name]
            if type(value) is int and value > 1:
                ranges[name] = Range(1, value, 2)
        case, failure = shrink(replace(case, ranges=ranges), failure, check_smaller)
        return replace(case, ranges={}), failure

    def _list_changed_arguments(self, case: Case) -> list[str]:
        """Return the names of the arguments in which a case differs from the one that the search started with."""
        return [name for name, value in case.params.items() if value != self._start.params.get(name)]


def _with_params(case: Case, params: Params) -> Case:
    """Return a copy of a case with other parameters, and with the id that belongs to them."""
    return replace(case, params=params, id=case_id(case.operator.name, params), ranges={})


def _extract_sizes(params: Params) -> dict[str, int]:
    """Return the value of each integer argument, and the largest element of each list of integers."""
    sizes = {}
    for name, value in params.items():
        elements = value if isinstance(value, list) else [value]
        if elements and all(type(element) is int for element in elements):
            sizes[name] = max(elements)
    return sizes


def _has_exception(result: Result) -> bool:
    """Return whether one of a result's findings is an exception."""
    return any(finding.kind == FaultKind.EXCEPTION for finding in result.findings)


def _lower_below_reference(params: Params, kernel_shape: list[int], reference_shape: list[int]) -> Params:
    """Return new values for those `params` that made the kernel's output larger than the reference's, to test again.

    On each axis where `kernel_shape` is the larger, each parameter that equals its size is mapped to the size in
    `reference_shape` less 1. Return an empty dict if on some axis the kernel's size is the smaller, or is the larger
    but equals no parameter.
    """
    lowered: Params = {}
    for kernel_size, reference_size in zip(kernel_shape, reference_shape, strict=True):
        if kernel_size == reference_size:
            continue
        names = [name for name, value in params.items() if type(value) is int and value == kernel_size]
        if kernel_size < reference_size or not names:
            return {}
        lowered |= dict.fromkeys(names, max(reference_size - 1, 0))
    return lowered
