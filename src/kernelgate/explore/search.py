"""Explores one operator: tries other arguments for its input maker, and follows those that reach new code."""

import random
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from ..execution.pool import WorkerSlot
from ..judging.known_failures import allowing_for_known_failures
from ..manifest.selection import size_of
from ..manifest.values import case_id
from ..records.case import Case, Params, Range
from ..records.coverage import Reach, Site
from ..records.requests import Check, Cover
from ..records.result import Gap, Reason, Result
from ..run.options import repeat_command
from ..run.shrinking import failed_checks, shrink
from ..run.testbed import Testbed
from . import candidates

# These find what depends on sizes and options. A case that reaches new code gets every check.
_QUICK_CHECKS = ["accuracy", "side-effects", "memory", "autotune"]
_MOST_FAILURES, _MOST_SIMPLIFICATIONS = 2, 40
_LEAST_PATIENCE_SECONDS = 1.5


@dataclass(frozen=True)
class Tried:
    case: Case
    reach: Reach | None
    # None: the input maker, the reference or the kernel refused it.
    result: Result | None
    is_too_large: bool = False


class Search:
    def __init__(self, testbed: Testbed, cases: list[Case], reaches: Mapping[str, Reach]) -> None:
        self._testbed, self._rng = testbed, random.Random(f"{testbed.seed} {cases[0].operator.name}")
        self._starts = sorted((case for case in cases if case.id in reaches), key=size_of) or cases[:1]
        self.reaches = [reaches[case.id] for case in cases if case.id in reaches]
        self._reached: set[Site] = set().union(*(each.reached for each in self.reaches))
        self._seen = {case.id for case in cases}
        self._queue: deque[Case] = deque()
        self._legal = list(self._starts)
        self._failures: set[tuple[str, ...]] = set()
        # How long a call may take in the interpreter, and the least value of each argument that took longer.
        self._patience = _LEAST_PATIENCE_SECONDS
        self._too_large: dict[str, int] = {}
        self.counts: Counter[str] = Counter()
        # The cases that the manifest should have.
        self.worth_keeping: list[Case] = []

    def results(self) -> Iterator[Result]:
        """Yield the result of the case that it starts from, of those that reach new code, and of shrunk failures."""
        testbed, start = self._testbed, self._starts[0]
        testbed.owed.add(start.id)
        [first] = testbed.pool.shared(lambda slot, it: self._check(slot, it, _QUICK_CHECKS), [start])
        yield first
        if first.verdict != "passed":
            return
        if not self.reaches:
            what = f"{first.op} was not explored, as none of its cases could be followed through its code"
            testbed.notes.gaps.append(Gap(what, Reason.NOT_JUDGED))
            return
        self._patience = max(_LEAST_PATIENCE_SECONDS, first.seconds)
        self._queue.extend(self._around(start))
        deadline, width = time.monotonic() + testbed.options.budget, sum(it.slots for it in testbed.pool.fleet.leases())
        while time.monotonic() < deadline and len(self._failures) < _MOST_FAILURES:
            if not (batch := self._next(1 if testbed.pool.in_process else 2 * width)):
                return
            tried = {each.case.id: each for each in testbed.pool.shared(self._try, batch)}
            for case in batch:  # in their own order, so that a seed always leads the same way
                yield from self._learn(tried[case.id])

    def _next(self, count: int) -> list[Case]:
        """Take cases from the queue. When it is empty, change one more argument of a case that was legal."""
        batch: list[Case] = []
        for _ in range(50 * count):
            if not self._queue and (around := self._around(self._rng.choice(self._legal))):
                self._queue.append(self._rng.choice(around))
            if self._queue and (case := self._queue.popleft()).id not in self._seen:
                self._seen.add(case.id)
                sizes = _sizes_in(case.params)
                batch += [case] * all(sizes.get(name, 0) < least for name, least in self._too_large.items())
            if len(batch) == count:
                break
        return batch

    def _around(self, case: Case) -> list[Case]:
        params = self.reaches[0].defaults | case.params
        return [_with(case, case.params | change) for change in candidates.changes(params, self.reaches, self._rng)]

    def _try(self, slot: WorkerSlot, case: Case) -> Tried:
        covered = slot.run(Cover(case, self._testbed.seed, self._patience))
        has_crashed = covered.poisoned and covered.result.verdict == "failed" and not covered.result.reason
        if not covered.answer and not has_crashed:
            return Tried(case, None, None, covered.result.reason == Reason.TOO_LARGE)
        is_new = covered.answer and not covered.answer.reached <= self._reached
        result = self._check(slot, case, None if is_new else _QUICK_CHECKS)
        is_judged = result.verdict in ("passed", "failed") and result.reason not in (
            Reason.OUT_OF_MEMORY,
            Reason.TIMED_OUT,
        )
        return Tried(case, covered.answer, result if is_judged else None)

    def _check(self, slot: WorkerSlot, case: Case, checks: list[str] | None) -> Result:
        testbed = self._testbed
        checks = list(testbed.options.checks) if testbed.options.checks else checks
        dump = str(testbed.out / "dumps") if testbed.options.dump else None
        result = slot.run(Check(case, testbed.seed, checks, dump)).result
        if case.id not in {it.id for it in self._starts} and _is_clipped_by_the_reference(case, result):
            return replace(result, verdict="skipped", findings=[])
        return allowing_for_known_failures(case, result, testbed.device, False)

    def _learn(self, tried: Tried) -> Iterator[Result]:
        self.counts["tried" if tried.result else "refused"] += 1
        if tried.is_too_large:
            usual = _sizes_in(self.reaches[0].defaults | self._starts[0].params)
            grown = {name: it for name, it in _sizes_in(tried.case.params).items() if it > usual.get(name, 0)}
            self._too_large |= grown if len(grown) == 1 else {}
        if not tried.result:
            return
        if tried.result.verdict == "failed":
            yield from self._report(tried.case, tried.result)
            return
        self._legal.append(tried.case)
        if tried.reach and not tried.reach.reached <= self._reached:
            self._reached |= tried.reach.reached
            self.reaches.append(tried.reach)
            self.worth_keeping.append(tried.case)
            self._queue.extend(self._around(tried.case)[: len(self._queue) or None])
            yield replace(tried.result, message="\n".join(filter(None, ["it reaches new code", tried.result.message])))

    def _report(self, case: Case, failure: Result) -> Iterator[Result]:
        testbed, start = self._testbed, self._starts[0]
        kind = (
            *sorted(failed_checks(failure)),
            *(name for name, it in case.params.items() if it != start.params.get(name)),
        )
        if kind in self._failures or len(self._failures) >= _MOST_FAILURES:
            return
        self._failures.add(kind)
        [(case, failure)] = testbed.pool.shared(lambda slot, it: self._shrunk(slot, *it), [(case, failure)])
        if case.id not in {each.id for each in (*self.worth_keeping, *self._starts)}:
            self.worth_keeping.append(case)
        yield replace(failure, repeat=repeat_command(testbed.options, testbed.pool, failure, case.params))

    def _shrunk(self, slot: WorkerSlot, case: Case, failure: Result) -> tuple[Case, Result]:
        start, checks = self._starts[0], sorted(failed_checks(failure))

        def check(smaller: Case) -> Result:
            result = self._check(slot, smaller, checks)
            is_a_refusal = any(each.kind == "exception" for each in result.findings) and not is_an_exception
            return replace(result, findings=[]) if is_a_refusal else result

        is_an_exception = any(each.kind == "exception" for each in failure.findings)
        steps = candidates.simpler(case.params, start.params)
        for _ in range(_MOST_SIMPLIFICATIONS):
            if (params := next(steps, None)) is None:
                break
            if failed_checks(result := check(smaller := _with(case, params))):
                case, failure, steps = smaller, result, candidates.simpler(params, start.params)
        grown = [
            name for name, it in case.params.items() if type(it) is int and it > 1 and it != start.params.get(name)
        ]
        case, failure = shrink(
            replace(case, ranges={name: Range(1, case.params[name], 2) for name in grown}), failure, check
        )
        return replace(case, ranges={}), failure


def _with(case: Case, params: Params) -> Case:
    return replace(case, params=params, id=case_id(case.operator.name, params), ranges={})


def _sizes_in(params: Params) -> dict[str, int]:
    """Give each argument's whole number, or the largest of its list."""
    lists = {name: value if isinstance(value, list) else [value] for name, value in params.items()}
    return {name: max(values) for name, values in lists.items() if values and all(type(it) is int for it in values)}


def _is_clipped_by_the_reference(case: Case, result: Result) -> bool:
    """Whether the kernel gives as many as an argument asks for, and the reference silently fewer, as a slice does."""
    asked = {it for it in case.params.values() if type(it) is int}
    for kernels, references in (it.shapes for it in result.findings if it.shapes):
        if len(kernels) == len(references):
            sizes = zip(kernels, references, strict=True)
            return all(ours == theirs or (ours > theirs and ours in asked) for ours, theirs in sizes)
    return False
