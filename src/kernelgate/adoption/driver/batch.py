"""Runs a batch of one file's tests on one worker, and finds out which test is behind a crash or a failure."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...execution.worker_slot import WorkerSlot
from ...records.adoption import TOO_SLOW_MESSAGE, TestOutcome
from ...records.case import Case
from ...records.faults import FaultKind
from ...records.requests import Reply, RunTests, TestsRun, TryCompiling
from ...records.result import Finding, Reason, Result
from ...records.tree import Tree
from ...run.testbed import Testbed

# The fraction of --timeout that one test may take in Triton's interpreter.
_INTERPRETER_FRACTION = 0.05
# After this fraction of --timeout, a batch hands back the tests that it has not begun, for idle workers to share.
_BATCH_FRACTION = 1 / 15


@dataclass(frozen=True)
class Batch:
    """Tests of one file that are sent to a worker together."""

    case: Case
    # Their node ids. None runs the whole file, and an empty list only collects it.
    tests: list[str] | None
    # Whether a slow batch may hand some of its tests back, for other workers to take.
    is_divisible: bool = True


@dataclass
class BatchRun:
    """What came of running a batch."""

    case: Case
    # By node id.
    outcomes: dict[str, TestOutcome] = field(default_factory=dict)
    replies: list[Reply[TestsRun]] = field(default_factory=list)
    # Without a GPU, the replies to compiling the launches that the passing tests made.
    compilations: list[Reply[list[Finding]]] = field(default_factory=list)
    # A failure that concerns the whole file, and cannot be laid on one of its tests.
    file_failure: Result | None = None
    # The batch's tests that have no outcome yet, and must be sent again.
    leftovers: list[Batch] = field(default_factory=list)
    # Whether a test failed, and then passed when the same process ran it again.
    has_flaky_test: bool = False


def split_into_batches(case: Case, tests: Sequence[str], size: int) -> list[Batch]:
    """Cut a file's tests into batches of neighbours, which tend to share their compiled and tuned kernels."""
    return [Batch(case, list(tests[start : start + size])) for start in range(0, len(tests), size)]


def interpreter_seconds(testbed: Testbed) -> float:
    """Return how long one test or script may take in Triton's interpreter."""
    return testbed.options.timeout * _INTERPRETER_FRACTION


def make_request(testbed: Testbed, batch: Batch) -> RunTests:
    """Build the request that has a worker process run a batch of one file's tests.

    If the manifest adopts the file, meaning that cases are derived from its tests, the request also asks for the tests'
    calls of operators to be recorded.
    """
    if not batch.case.is_adopted_file:
        return RunTests(batch.case, testbed.seed, batch.tests)
    return RunTests(
        batch.case,
        testbed.seed,
        batch.tests,
        watches=batch.case.gpus == 1,  # a case is checked on one GPU
        known=list(testbed.project.contracts.entries),
        interpreter_seconds=interpreter_seconds(testbed),
    )


def run_batch(testbed: Testbed, slot: WorkerSlot, batch: Batch, tree: Tree | None) -> BatchRun:
    """Run a batch of one file's tests on the worker `slot`, and return their outcomes and the tests not yet run.

    `tree` is another checkout to run in, instead of the work tree. A test that fails while its calls of operators are
    recorded is run again without recording, to confirm the failure.
    """
    return _BatchRunner(testbed, slot, BatchRun(batch.case), tree, batch.is_divisible).run(batch.tests)


@dataclass(frozen=True)
class _BatchRunner:
    """Sends the requests for one batch, and gathers what they show in `ran`."""

    testbed: Testbed
    slot: WorkerSlot
    ran: BatchRun
    tree: Tree | None
    is_divisible: bool

    def run(self, tests: list[str] | None) -> BatchRun:
        """Run the batch's tests, and return their outcomes."""
        self.ran.outcomes = self._run_tests(tests, records_calls=True)
        if tests and self.ran.case.is_adopted_file:
            self._confirm_failures(tests)
        return self.ran

    def _confirm_failures(self, tests: list[str]) -> None:
        """Run failed tests again without recording their calls, so that a fault of the recorder is not blamed on them.

        If the first failed parametrisation of a test function fails again, the recorder is not the cause, and the
        function's other parametrisations are not run again.
        """
        failed_by_function = defaultdict(list)
        for test in tests:
            outcome = self.ran.outcomes.get(test)
            if outcome and outcome.has_failed and not outcome.finding.kind and not outcome.finding.reason:
                failed_by_function[outcome.function].append(test)
        for first, *others in failed_by_function.values():
            if not self._rerun_failed_test(first):
                for test in others:
                    self._rerun_failed_test(test)

    def _rerun_failed_test(self, test: str) -> bool:
        """Run a failed test again without recording its calls, update its outcome, and return whether it still fails.

        If it now passes, it is run once more with recording. Another failure shows the recorder to be at fault, so the
        test counts as passed. Otherwise it stays failed, and is marked as flaky.
        """
        recorded = self.ran.outcomes[test]
        plain = self._run_tests([test], records_calls=False).get(test, recorded)
        if plain.has_failed:
            # This outcome has pytest's fuller message.
            self.ran.outcomes[test] = replace(plain, calls=recorded.calls, launched=recorded.launched)
        elif self._run_tests([test], records_calls=True).get(test, recorded).has_failed:
            self.ran.outcomes[test] = plain
        else:
            message = f"{recorded.finding.message}\nit passed when it was run again, so it is flaky"
            self.ran.has_flaky_test = True
            self.ran.outcomes[test] = replace(recorded, finding=replace(recorded.finding, message=message))
        return plain.has_failed

    def _run_tests(self, tests: list[str] | None, records_calls: bool) -> dict[str, TestOutcome]:
        """Run tests with one request to the worker, and return their outcomes by test id.

        Tests that the worker did not reach are queued to be sent again. `records_calls` says whether to record the
        tests' calls of operators.
        """
        case = self.ran.case
        reply = self._send(tests, records_calls)
        if not reply.answer:
            return self._explain_lost_worker(tests, reply.result)
        if reply.answer.complaint:
            message = f"pytest could not run it: {reply.answer.complaint}"
            self.ran.file_failure = self.testbed.result(case, "error", message, reason=Reason.CANNOT_LOAD)
            return {}

        outcomes = {outcome.id: outcome for outcome in reply.answer.outcomes}
        wanted = reply.answer.collected if tests is None else tests
        not_run = [test for test in wanted if test not in outcomes]
        if len(not_run) == len(wanted):  # as after `pytest.exit`, or when a test's id is another in each process
            for test in not_run:
                outcomes[test] = TestOutcome(Finding(test, "error", f"{test}: pytest ended without running it"))
        elif case.is_adopted_file:
            # Tests that are slow, or that each leave the device unusable, are better spread over the workers.
            self.ran.leftovers += split_into_batches(case, not_run, size=len(wanted) - len(not_run))
        elif not_run:
            self.ran.leftovers.append(Batch(case, not_run))
        return outcomes

    def _send(self, tests: list[str] | None, records_calls: bool) -> Reply[TestsRun]:
        """Ask the worker to run some tests, and store and return its reply.

        `records_calls` says whether to record the tests' calls of operators. Without a GPU, the kernels that the tests
        launch are also compiled for the target GPU, to find compile errors.
        """
        testbed, case = self.testbed, self.ran.case
        target = testbed.options.target if testbed.pool.is_interpreted else None
        request = make_request(testbed, Batch(case, tests))
        request = replace(
            request,
            lines=testbed.lines_to_watch(self.tree),
            watches=records_calls and request.watches,
            records_launches=bool(target),
        )
        if self.is_divisible and case.is_adopted_file and testbed.pool.slots > 1:
            request = replace(request, stop_after_seconds=testbed.options.timeout * _BATCH_FRACTION)
        reply = self.slot.run(request, self.tree)
        self.ran.replies.append(reply)
        if target and reply.answer and reply.answer.launches:
            compiling = TryCompiling(case, testbed.seed, reply.answer.launches, target)
            self.ran.compilations.append(self.slot.run(compiling, self.tree))
        return reply

    def _explain_lost_worker(self, tests: list[str] | None, lost: Result) -> dict[str, TestOutcome]:
        """Return the outcomes of tests whose worker process crashed or hung. `lost` is the result that reports this.

        If only one test was sent, it takes the blame. Several tests get no outcome, and are queued to run again one by
        one. Any other loss of the worker is recorded as a failure of the whole file.
        """
        is_crash_or_hang = any(finding.kind == FaultKind.CRASH for finding in lost.findings)
        if not tests or not is_crash_or_hang or lost.reason == Reason.MACHINERY_FAILED:
            self.ran.file_failure = lost
            return {}
        if len(tests) > 1:
            self.ran.leftovers += split_into_batches(self.ran.case, tests, size=1)
            return {}
        [test] = tests
        if lost.reason == Reason.TIMED_OUT and self.testbed.pool.is_interpreted and self.ran.case.gpus == 1:
            finding = Finding(test, "skipped", f"{test}: {TOO_SLOW_MESSAGE}", reason=Reason.BEYOND_INTERPRETER)
        else:
            finding = replace(lost.findings[0], check=test, message=f"{test}: {lost.message}", reason=lost.reason)
        return {test: TestOutcome(finding)}
