"""Runs tests with their own assertions, and records how each ended, what it ran and which operators it called."""

import ast
import re
import textwrap
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack
from typing import Any

import pytest
from msgspec.structs import replace

from ...backends.triton import interpreter
from ...backends.triton.interpreter import budget, overruns
from ...harness import blame
from ...harness.importing import Importer
from ...measure.recording import Recorder
from ...records.adoption import TOO_SLOW_MESSAGE, Lines, TestOutcome, is_test_code, union_of_lines
from ...records.case import Caller, TestFile
from ...records.faults import FaultKind
from ...records.requests import RunTests, TestsRun
from ...records.result import CheckVerdict, Finding, Reason
from ...shortening import keep_end
from .callees import CalleeIndex
from .calls import CallLog
from .falsifying import Falsifier
from .pytest_runs import PytestRunner, get_test_parameters, is_hypothesis_test, list_test_functions
from .usage import UsageLog
from .watcher import CallWatcher

_MAX_MESSAGE_LENGTH = 2000
# The checks make a call dozens of times, so its test may take only this fraction of the interpreter's time for a test.
_MAX_BUDGET_FRACTION_FOR_CHECKS = 0.1
_TOO_LARGE_TO_CHECK = "its tests are too large for Triton's interpreter to repeat"
# A test gets the worst verdict of its set-up, call and teardown.
_VERDICTS_FROM_BEST = ("passed", "skipped", "error", "failed")


def run_tests(
    request: RunTests, importer: Importer, recorder: Recorder, usage: UsageLog, reseed: Callable[[], None]
) -> TestsRun:
    """Run the requested tests of one file with pytest, and return each test's outcome and the files that they used.

    `importer` imports the project's code, `recorder` collects the lines and kernels that run, `usage` logs the files
    that are imported or read, and `reseed` resets the random generators before each test.
    """
    file = request.case.test_file
    assert file
    runner = _RecordingRunner(request, file, importer, recorder, reseed)
    with usage.record_opened_files(), blame.error_context(circumstance=f"in {file.path}"):
        try:
            with blame.running_code_of("kernel"):
                pytest_error = runner.run_file(file)
        except blame.ProjectError:
            # If a test left the device unusable, that test's outcome says so already.
            if blame.is_device_working() or not runner.outcomes:
                raise
            pytest_error = ""
    used = usage.summarise([module.__name__ for module in runner.modules], runner.lines_outside_tests)
    return TestsRun(runner.collected_ids, runner.outcomes, used, recorder.launches, pytest_error)


class _RecordingRunner(PytestRunner):
    """Runs a file's tests, and adds a `TestOutcome` for each to `outcomes`."""

    def __init__(
        self, request: RunTests, file: TestFile, importer: Importer, recorder: Recorder, reseed: Callable[[], None]
    ) -> None:
        super().__init__(importer, reseed, request.tests)
        self._request = request
        self._test_file = file
        self._recorder = recorder
        self._started = time.monotonic()
        self._callees = CalleeIndex(importer, request.known, file.path)
        self.outcomes: list[TestOutcome] = []
        # Mostly those that ran on import.
        self.lines_outside_tests: Lines = {}
        # For the test that is under way: what each of its phases raised, and pytest's report on each.
        self._exceptions_by_phase: dict[str | None, pytest.ExceptionInfo[BaseException]] = {}
        self._phase_reports: list[pytest.TestReport] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        """Add an outcome for the whole file if collecting it fails or is skipped."""
        report = yield
        if not report.passed:
            excinfo = getattr(getattr(report, "call", None), "excinfo", None)
            self.outcomes.append(self._judge_phase(collector, report, excinfo, self._test_file.path))
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Run one test, and add its outcome with the lines, kernels and operator calls that it ran."""
        request = self._request
        test_id = self.get_test_id(item)
        self._reset_for_next_test()
        roll_back_lines = self._recorder.checkpoint()
        blame.announce_kernel_call(f"in {test_id}")

        caller = Caller(test_id, test_file=self._test_file)
        log = CallLog(self._callees, lambda: caller, self._recorder.take_lines)
        falsifier = Falsifier(request.falsification) if request.falsification else None
        watcher = CallWatcher(self._callees, falsifier or log, keeps_behaviour=not falsifier)
        allowance = None
        with ExitStack() as stack:
            overrunning_kernels = stack.enter_context(overruns.contained())
            if request.interpreter_seconds and interpreter.is_installed():
                allowance = stack.enter_context(budget.limited_to(request.interpreter_seconds))
            if request.watches and not is_hypothesis_test(item):
                stack.enter_context(watcher.watch(list_test_functions(item)))
            hook_result = yield

        is_device_usable = blame.is_device_working()
        log.flush_lines()
        if allowance and allowance.refusal:
            outcome = _make_skipped_outcome(test_id, allowance.refusal, Reason.BEYOND_INTERPRETER)
        else:
            outcome = self._judge_test(item, test_id, is_device_usable)
        if outcome.has_passed and overrunning_kernels:
            message = f"{test_id}: its assertions hold, but {min(overrunning_kernels)} writes outside a tensor"
            outcome = TestOutcome(Finding(test_id, "failed", message, kind=FaultKind.WRITE_OUTSIDE))
        if not outcome.has_passed:
            roll_back_lines()
        calls = log.list_operator_calls(watcher.outermost_calls)
        if outcome.finding.verdict == "skipped":  # as when the project expects it to fail
            calls = []
        elif allowance and allowance.spent > allowance.seconds * _MAX_BUDGET_FRACTION_FOR_CHECKS:
            calls = [replace(call, obstacle=_TOO_LARGE_TO_CHECK) for call in calls]
        self.outcomes.append(
            replace(
                outcome,
                parameters=_format_parameters(get_test_parameters(item)),
                lines=log.all_lines,
                launched=sorted(self._recorder.take_kernels() or {name for call in calls for name in call.launched}),
                calls=calls,
                was_falsified=bool(falsifier and falsifier.has_changed_any_value),
            )
        )
        self._forget_phases()
        if not is_device_usable:
            item.session.shouldstop = "the device is unusable"
        limit = self._request.stop_after_seconds
        if limit is not None and time.monotonic() - self._started > limit:
            item.session.shouldstop = "its time is up"
        return hook_result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        """Store the exception that a test's set-up, call or teardown raised."""
        report = yield  # only now does `call` hold what a unittest's test raised
        if call.excinfo:
            self._exceptions_by_phase[call.when] = call.excinfo
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Store pytest's report on one phase of the current test."""
        self._phase_reports.append(report)

    def _reset_for_next_test(self) -> None:
        """Move the lines that ran since the last test to `lines_outside_tests`, and clear all state of that test."""
        self.lines_outside_tests = union_of_lines(self.lines_outside_tests, self._recorder.take_lines())
        self._recorder.take_kernels()
        self._forget_phases()
        interpreter.log.unsupported_reason = None

    def _forget_phases(self) -> None:
        """Drop the stored exceptions and reports of a test's phases, which keep its tensors alive."""
        self._exceptions_by_phase = {}
        self._phase_reports = []

    def _judge_test(self, item: pytest.Item, test_id: str, is_device_usable: bool) -> TestOutcome:
        """Return a test's outcome: the worst of its phases, or a failure if it left the device unusable."""
        outcomes = [
            self._judge_phase(item, report, self._exceptions_by_phase.get(report.when), test_id)
            for report in self._phase_reports
        ]
        worst = max(outcomes, key=lambda outcome: _VERDICTS_FROM_BEST.index(outcome.finding.verdict))
        if not is_device_usable and not worst.has_failed:
            message = f"{test_id}: it left the device unusable"
            return TestOutcome(Finding(test_id, "failed", message, kind=FaultKind.CRASH))
        return worst

    def _judge_phase(
        self,
        node: pytest.Item | pytest.Collector,
        report: pytest.TestReport | pytest.CollectReport,
        excinfo: pytest.ExceptionInfo[BaseException] | None,
        test_id: str,
    ) -> TestOutcome:
        """Return the outcome of one phase of a test, or of collecting its file, from pytest's report."""
        if reason := interpreter.log.unsupported_reason:
            return _make_skipped_outcome(test_id, reason, Reason.NEEDS_GPU)
        if report.skipped:
            return _judge_skip(report, excinfo, test_id)
        if not report.failed:
            return TestOutcome(Finding(test_id, "passed"))
        message = f"{test_id}: {keep_end(report.longreprtext, _MAX_MESSAGE_LENGTH)}"
        if not excinfo:  # as when a strict `xfail` passes
            return TestOutcome(Finding(test_id, "failed", message, severity={"it raised nothing": 1.0}))
        return self._judge_exception(node, excinfo, test_id, message)

    def _judge_exception(
        self,
        node: pytest.Item | pytest.Collector,
        excinfo: pytest.ExceptionInfo[BaseException],
        test_id: str,
        message: str,
    ) -> TestOutcome:
        """Return the outcome of a test that raised: a skip if the interpreter is to blame, else a failure or error."""
        error = excinfo.value
        if isinstance(error, pytest.Collector.CollectError):
            error = error.__cause__ or error
            message = f"{test_id} cannot be imported: {blame.describe_exception(error)}"
        else:  # Triton wraps an error in a kernel, so the end of pytest's text may hold only Triton's frames
            message = blame.add_project_line(message, error)
        for excuse in blame.skip_reason_finders:
            if reason := excuse(error):
                return _make_skipped_outcome(test_id, reason, Reason.NEEDS_GPU)
        if (
            isinstance(error, blame.TimeLimitExceeded)
            and self._request.interpreter_seconds
            and interpreter.is_installed()
        ):
            return _make_skipped_outcome(test_id, TOO_SLOW_MESSAGE, Reason.BEYOND_INTERPRETER)
        verdict: CheckVerdict = "error" if self._is_missing_dependency(error) else "failed"
        finding = Finding(test_id, verdict, message, severity={_build_failure_signature(node, excinfo): 1.0})
        finding = blame.add_exception(finding, error)
        if blame.is_out_of_memory(error):
            finding = replace(finding, reason=Reason.OUT_OF_MEMORY)
        return TestOutcome(finding, does_not_fit=self._is_interface_mismatch(error, excinfo))

    def _is_missing_dependency(self, error: BaseException) -> bool:
        """Return whether an exception only shows that a package which is not the project's is not installed."""
        if not isinstance(error, ModuleNotFoundError):
            return False
        package = (error.name or "").partition(".")[0]
        return not self._callees.is_project_module(package)

    def _is_interface_mismatch(self, error: BaseException, excinfo: pytest.ExceptionInfo[BaseException]) -> bool:
        """Return whether a test's exception suggests that the test does not fit the API of the code that it calls.

        That holds for an ImportError, AttributeError or TypeError, and for any error but a failed assertion whose
        traceback has none of the project's code except tests.
        """
        if isinstance(error, ImportError | AttributeError | TypeError):
            return True
        paths = [self.importer.side.path_of(str(entry.path)) for entry in excinfo.traceback]
        is_only_in_tests = all(is_test_code(path) for path in paths if path)
        return is_only_in_tests and not isinstance(error, AssertionError | pytest.fail.Exception | BaseExceptionGroup)


def _judge_skip(
    report: pytest.TestReport | pytest.CollectReport, excinfo: pytest.ExceptionInfo[BaseException] | None, test_id: str
) -> TestOutcome:
    """Return the outcome of a test that the project skips, or expects to fail."""
    if hasattr(report, "wasxfail"):
        why = f"it is expected to fail: {report.wasxfail}"
        has_called_xfail = bool(excinfo and excinfo.errisinstance(pytest.xfail.Exception))
        outcome = _make_skipped_outcome(test_id, why, Reason.SKIPPED_BY_PROJECT)
        return replace(outcome, has_failed_as_marked=not has_called_xfail)
    why = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return _make_skipped_outcome(test_id, why.removeprefix("Skipped: "), Reason.SKIPPED_BY_PROJECT)


def _make_skipped_outcome(test_id: str, why: str, reason: Reason) -> TestOutcome:
    """Return the outcome of a skipped test, with `why` in its message."""
    return TestOutcome(Finding(test_id, "skipped", f"{test_id}: {why}", reason=reason), skipped_because=why)


def _build_failure_signature(node: pytest.Item | pytest.Collector, excinfo: pytest.ExceptionInfo[Any]) -> str:
    """Return a text that identifies how a test failed: the statements of its file in the traceback, and the error."""
    statements = [_normalise_statement(entry) for entry in excinfo.traceback if entry.path == node.path]
    innermost = _normalise_statement(excinfo.traceback[-1])
    # The message of an `assert` depends on whether pytest has rewritten it, so the statement is used.
    error = innermost if innermost.startswith("assert ") else blame.exception_signature(excinfo.value)
    return "; ".join([*statements, error])


def _normalise_statement(entry: Any) -> str:
    """Return the source statement of a pytest traceback entry, independent of how the source is formatted."""
    statement = str(entry.statement) if entry.frame.code.fullsource else ""
    try:
        return ast.unparse(ast.parse(textwrap.dedent(statement)))
    except SyntaxError:  # the header of a block
        return " ".join(statement.split())


def _format_parameters(parameters: dict[str, Any]) -> str:
    """Return a test's parameters as `name=value, ...`, without addresses, so that every process gives the same text."""
    return ", ".join(re.sub(r" at 0x\w+", "", f"{name}={parameters[name]!r}")[:200] for name in sorted(parameters))
