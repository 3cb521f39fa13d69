"""Runs the project's test files on the workers. The tests of an adopted file are spread over all of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec.structs import replace

from ...execution.pool import WorkerSlot
from ...execution.schedule import Hint
from ...judging.tests import summed_up
from ...judging.values import with_compilation
from ...records.adoption import TOO_SLOW, FileRun, TestOutcome, Used, joined_lines
from ...records.case import Case
from ...records.requests import Reply, RunTests, TestsRun, TryCompiling
from ...records.result import Finding, Reason, Result
from ...records.tree import Tree
from ...run.target import Target

# Each batch has its file collected anew, and the last ones keep the other workers waiting.
_BATCHES_A_WORKER, _LARGEST_BATCH = 4, 32
# The share of --timeout that one test may take in Triton's interpreter.
_SHARE_FOR_THE_INTERPRETER = 0.05


class _Attempt(Enum):
    """A test that fails while it is watched is run again, so that the watcher's own faults are not laid on it."""

    FIRST = auto()
    UNWATCHED = auto()
    # It passed unwatched. If it passes now too, it is flaky, and its first failure stands.
    WATCHED_AGAIN = auto()


@dataclass(frozen=True)
class _Batch:
    file: "_File"
    # None: the whole file. None of its tests: it is only collected.
    tests: list[str] | None
    attempt: _Attempt = _Attempt.FIRST
    # It ran out of memory beside others, and gets a device to itself.
    is_alone: bool = False


def interpreter_seconds(target: Target) -> float:
    return target.options.timeout * _SHARE_FOR_THE_INTERPRETER


def request_for(target: Target, case: Case, tests: list[str] | None) -> RunTests:
    """Ask for some of a file's tests, and of an adopted file, for their calls too."""
    assert case.test_file
    if not case.test_file.is_adopted:
        return RunTests(case, target.seed, tests)
    known = list(target.project.contracts.entries)
    return RunTests(case, target.seed, tests, True, known, interpreter_seconds=interpreter_seconds(target))


def run_files(
    target: Target,
    cases: Sequence[Case],
    stage: str = "testing",
    tree: Tree | None = None,
    only: Mapping[str, list[str] | None] | None = None,
) -> Iterator[tuple[Case, FileRun]]:
    """Run files in the work tree or another. `only` has, by a file's id, the tests to which it is limited."""
    files = [_File(target, case, (only or {}).get(case.id)) for case in cases]
    collecting = [_Batch(file, []) for file in files if file.is_adopted]
    for batch, reply, _ in _carry_out(target, "collecting", collecting, tree):
        batch.file.learn(batch, reply)

    size = _LARGEST_BATCH
    if target.pool.slots > 1:
        size = min(size, 1 + sum(len(file.owed) for file in files) // (_BATCHES_A_WORKER * target.pool.slots))
    pending = [batch for file in files for batch in file.first_batches(size)]
    yield from ((file.case, file.summed_up()) for file in files if not file.open_batches)
    while pending:
        batches, pending = pending, []
        for batch, reply, compiled in _carry_out(target, stage, batches, tree):
            file = batch.file
            further = file.learn(batch, reply)
            file.compilations += [compiled] if compiled else []
            file.open_batches += len(further) - 1
            pending += further
            if not file.open_batches:
                yield file.case, file.summed_up()


def _carry_out(
    target: Target, stage: str, batches: Sequence[_Batch], tree: Tree | None
) -> Iterator[tuple[_Batch, Reply[TestsRun], Reply[list[Finding]] | None]]:
    """Run batches, and without a GPU, compile what their passing tests launched."""
    gpu = None if target.pool.kind.needs_gpu else target.options.target

    def run(slot: WorkerSlot, batch: _Batch) -> tuple[_Batch, Reply[TestsRun], Reply[list[Finding]] | None]:
        case = batch.file.case
        request = replace(request_for(target, case, batch.tests), lines=target.lines_to_watch(tree))
        watches = request.watches and batch.attempt is not _Attempt.UNWATCHED
        reply = slot.run(replace(request, watches=watches, records_launches=bool(gpu)), tree)
        if gpu and reply.answer and reply.answer.launches:
            return batch, reply, slot.run(TryCompiling(case, target.seed, reply.answer.launches, gpu), tree)
        return batch, reply, None

    def hint(batch: _Batch) -> Hint:
        return Hint(batch.file.case.id, target.durations.get(batch.file.case.id))

    yield from target.each(stage, run, [batch for batch in batches if not batch.is_alone], hint)
    yield from target.each(f"{stage} alone", run, [batch for batch in batches if batch.is_alone], hint, alone=True)


@dataclass(eq=False)
class _File:
    """Gathers what becomes of one file's batches."""

    target: Target
    case: Case
    only: list[str] | None
    open_batches: int = 0
    collected: list[str] = field(default_factory=list)
    outcomes: dict[str, TestOutcome] = field(default_factory=dict)
    # Of the tests that failed while they were watched, and then passed.
    unwatched: dict[str, TestOutcome] = field(default_factory=dict)
    replies: list[Reply[TestsRun]] = field(default_factory=list)
    compilations: list[Reply[list[Finding]]] = field(default_factory=list)
    # A result that concerns the whole file, and none of its tests.
    broken: Result | None = None

    @property
    def is_adopted(self) -> bool:
        return bool(self.case.test_file and self.case.test_file.is_adopted)

    @property
    def owed(self) -> list[str]:
        if self.only is None:
            return self.collected
        wanted = set(self.only)
        return [test for test in self.collected if test in wanted]

    def first_batches(self, size: int) -> list[_Batch]:
        batches = [_Batch(self, None)]
        if self.is_adopted:
            owed = self.owed
            batches = [_Batch(self, owed[start : start + size]) for start in range(0, len(owed), size)]
        self.open_batches = len(batches)
        return batches

    def learn(self, batch: _Batch, reply: Reply[TestsRun]) -> list[_Batch]:
        """Note a reply, and give the batches that it calls for."""
        self.replies.append(reply)
        if not reply.answer:
            return self._after_losing(batch, reply.result)
        if reply.answer.complaint:
            message = f"pytest could not run it: {reply.answer.complaint}"
            self.broken = self.target.result(self.case, "error", message, reason=Reason.CANNOT_LOAD)
            return []
        self.collected = self.collected or reply.answer.collected
        further = self._after_outcomes(batch, reply.answer.outcomes)

        ended = {outcome.id for outcome in reply.answer.outcomes}
        left = [test for test in (self.owed if batch.tests is None else batch.tests) if test not in ended]
        if left and len(left) < len(self.owed if batch.tests is None else batch.tests):
            return [*further, _Batch(self, left, batch.attempt, batch.is_alone)]
        for test in left:  # as after `pytest.exit`, or when a test's id is another in each process
            self.outcomes[test] = TestOutcome(Finding(test, "error", f"{test}: pytest ended without running it"))
        return further

    def _after_outcomes(self, batch: _Batch, outcomes: Sequence[TestOutcome]) -> list[_Batch]:
        crowded_out, again = [], []
        for outcome in outcomes:
            first = self.outcomes.get(outcome.id, outcome)
            if outcome.finding.reason == Reason.OUT_OF_MEMORY and not batch.is_alone and outcome.id in self.collected:
                crowded_out.append(outcome.id)
            elif batch.attempt is _Attempt.FIRST:
                self.outcomes[outcome.id] = outcome
                if outcome.has_failed and self.is_adopted and outcome.id in self.collected:
                    again.append(outcome.id)
            elif batch.attempt is _Attempt.UNWATCHED and outcome.has_failed:  # with pytest's fuller message
                self.outcomes[outcome.id] = replace(outcome, calls=first.calls, launched=first.launched)
            elif batch.attempt is _Attempt.UNWATCHED:
                self.unwatched[outcome.id] = outcome
                again.append(outcome.id)
            elif outcome.has_failed:
                self.outcomes[outcome.id] = self.unwatched[outcome.id]
            else:
                message = f"{first.finding.message}\nit passed when it was run again, so it is flaky"
                self.outcomes[outcome.id] = replace(first, finding=replace(first.finding, message=message))
        following = _Attempt.UNWATCHED if batch.attempt is _Attempt.FIRST else _Attempt.WATCHED_AGAIN
        further = [_Batch(self, again, following, batch.is_alone)] if again else []
        if crowded_out:
            further.append(_Batch(self, crowded_out, batch.attempt, is_alone=True))
        return further

    def _after_losing(self, batch: _Batch, lost: Result) -> list[_Batch]:
        """Find the test that crashed or hung a batch, by running each on its own."""
        is_a_tests_doing = any(finding.kind == "crash or hang" for finding in lost.findings)
        if not batch.tests or not is_a_tests_doing or lost.reason == Reason.MACHINERY_FAILED:
            self.broken = lost
            return []
        if len(batch.tests) > 1:
            return [_Batch(self, [test], batch.attempt, batch.is_alone) for test in batch.tests]
        [test] = batch.tests
        finding = replace(lost.findings[0], check=test, message=f"{test}: {lost.message}")
        if lost.reason == Reason.TIMED_OUT and self.target.pool.is_interpreted:
            finding = Finding(test, "skipped", f"{test}: {TOO_SLOW}", reason=Reason.BEYOND_INTERPRETER)
        self.outcomes[test] = TestOutcome(finding)
        return []

    def summed_up(self) -> FileRun:
        order = {test: place for place, test in enumerate(self.collected)}
        outcomes = sorted(self.outcomes.values(), key=lambda outcome: order.get(outcome.id, -1))
        hardware, results = self.target.environment.hardware, [reply.result for reply in self.replies]
        result = self.broken or summed_up(self.case, hardware, [outcome.finding for outcome in outcomes])
        reached = joined_lines(*({path: set(lines) for path, lines in each.reached.items()} for each in results))
        result = replace(
            result,
            seconds=round(sum(each.seconds for each in results), 3),
            launched=sorted({name for each in results for name in each.launched}),
            reached={path: sorted(lines) for path, lines in reached.items()},
        )
        for compiled in self.compilations:
            rejections = compiled.answer and [each for each in compiled.answer if each not in result.findings]
            result = with_compilation(self.case, result, compiled.result, rejections, self.target.device)
        used = [reply.answer.used for reply in self.replies if reply.answer]
        files = {path for each in used for path in each.files}
        return FileRun(result, self.collected, outcomes, Used(files, joined_lines(*(each.lines for each in used))))
