"""Runs some tests of one file on one worker, and finds out which of them is behind a crash or a failure."""

from msgspec.structs import replace

from ...execution.pool import WorkerSlot
from ...records.adoption import TOO_SLOW, TestOutcome
from ...records.case import Case
from ...records.requests import Reply, RunTests, TestsRun, TryCompiling
from ...records.result import Finding, Reason, Result
from ...records.tree import Tree
from ...run.testbed import Testbed

# The share of --timeout that one test may take in Triton's interpreter.
_SHARE_FOR_THE_INTERPRETER = 0.05


def interpreter_seconds(testbed: Testbed) -> float:
    return testbed.options.timeout * _SHARE_FOR_THE_INTERPRETER


def request_for(testbed: Testbed, case: Case, tests: list[str] | None) -> RunTests:
    """Ask for some of a file's tests, and of an adopted file, for their calls too."""
    if not case.is_adopted_file:
        return RunTests(case, testbed.seed, tests)
    known = list(testbed.project.contracts.entries)
    return RunTests(case, testbed.seed, tests, True, known, interpreter_seconds=interpreter_seconds(testbed))


class Batch:
    """Runs its tests as it is made. None stands for the whole file, and an empty list only collects it."""

    def __init__(
        self, testbed: Testbed, slot: WorkerSlot, case: Case, tests: list[str] | None, tree: Tree | None
    ) -> None:
        self.case, self._testbed, self._slot, self._tree = case, testbed, slot, tree
        self.replies: list[Reply[TestsRun]] = []
        # Without a GPU: what became of compiling the launches of the tests that passed.
        self.compilations: list[Reply[list[Finding]]] = []
        # A result that concerns the whole file, and none of its tests.
        self.broken: Result | None = None
        self.outcomes = self._run(tests, watches=True)
        if tests and case.is_adopted_file:
            self._confirm_failures(tests)

    def _confirm_failures(self, tests: list[str]) -> None:
        """Run failed tests again without watching them, so that the watcher's own faults are not laid on them.

        If the first of a function's fails again, the watcher is not the cause, and the others are spared.
        """
        by_function: dict[str, list[str]] = {}
        for test in tests:
            outcome = self.outcomes.get(test)
            if outcome and outcome.has_failed and not outcome.finding.kind and not outcome.finding.reason:
                by_function.setdefault(outcome.function, []).append(test)
        for failed in by_function.values():
            if not self._fails_unwatched(failed[0]):
                for test in failed[1:]:
                    self._fails_unwatched(test)

    def _fails_unwatched(self, test: str) -> bool:
        """Settle the outcome of a test that has failed while it was watched."""
        first = self.outcomes[test]
        unwatched = self._run([test], watches=False).get(test, first)
        if unwatched.has_failed:  # with pytest's fuller message
            self.outcomes[test] = replace(unwatched, calls=first.calls, launched=first.launched)
        elif self._run([test], watches=True).get(test, first).has_failed:
            self.outcomes[test] = unwatched
        else:
            message = f"{first.finding.message}\nit passed when it was run again, so it is flaky"
            self.outcomes[test] = replace(first, finding=replace(first.finding, message=message))
        return unwatched.has_failed

    def _run(self, tests: list[str] | None, watches: bool) -> dict[str, TestOutcome]:
        reply = self._send(tests, watches)
        if not reply.answer:
            return self._after_losing(tests, watches, reply.result)
        if reply.answer.complaint:
            message = f"pytest could not run it: {reply.answer.complaint}"
            self.broken = self._testbed.result(self.case, "error", message, reason=Reason.CANNOT_LOAD)
            return {}
        outcomes = {outcome.id: outcome for outcome in reply.answer.outcomes}
        owed = reply.answer.collected if tests is None else tests
        left = [test for test in owed if test not in outcomes]
        if left and len(left) < len(owed):  # as after a test that left the device unusable
            return outcomes | self._run(left, watches)
        for test in left:  # as after `pytest.exit`, or when a test's id is another in each process
            outcomes[test] = TestOutcome(Finding(test, "error", f"{test}: pytest ended without running it"))
        return outcomes

    def _send(self, tests: list[str] | None, watches: bool) -> Reply[TestsRun]:
        testbed = self._testbed
        gpu = testbed.options.target if testbed.pool.is_interpreted else None
        request = replace(request_for(testbed, self.case, tests), lines=testbed.lines_to_watch(self._tree))
        request = replace(request, watches=watches and request.watches, records_launches=bool(gpu))
        reply = self._slot.run(request, self._tree)
        self.replies.append(reply)
        if gpu and reply.answer and reply.answer.launches:
            compiling = TryCompiling(self.case, testbed.seed, reply.answer.launches, gpu)
            self.compilations.append(self._slot.run(compiling, self._tree))
        return reply

    def _after_losing(self, tests: list[str] | None, watches: bool, lost: Result) -> dict[str, TestOutcome]:
        """Find the test that crashed or hung its process, by running each on its own."""
        is_a_tests_doing = any(finding.kind == "crash or hang" for finding in lost.findings)
        if not tests or not is_a_tests_doing or lost.reason == Reason.MACHINERY_FAILED:
            self.broken = lost
            return {}
        if len(tests) > 1:
            return {name: outcome for test in tests for name, outcome in self._run([test], watches).items()}
        [test] = tests
        if lost.reason == Reason.TIMED_OUT and self._testbed.pool.is_interpreted:
            return {
                test: TestOutcome(Finding(test, "skipped", f"{test}: {TOO_SLOW}", reason=Reason.BEYOND_INTERPRETER))
            }
        finding = replace(lost.findings[0], check=test, message=f"{test}: {lost.message}", reason=lost.reason)
        return {test: TestOutcome(finding)}
