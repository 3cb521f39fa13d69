"""Runs tests with their own assertions, and notes how each ended, what it ran and which operators it called."""

import ast
import re
import textwrap
from collections.abc import Callable, Generator
from contextlib import ExitStack
from typing import Any

import pytest
from msgspec.structs import replace

from ...backends.triton import interpreter
from ...backends.triton.interpreter import budget
from ...harness import blame
from ...harness.importing import Importer
from ...measure.recording import Recorder
from ...records.adoption import TOO_SLOW, Lines, TestOutcome, is_test_code, joined_lines
from ...records.case import Caller, TestFile
from ...records.requests import RunTests, TestsRun
from ...records.result import CheckVerdict, Finding, Reason
from .callees import Directory
from .calls import CallLog
from .falsifying import Falsifier
from .pytest_runs import Plugin, functions_of, is_drawn_by_hypothesis, parameters_of
from .usage import UsageLog
from .watcher import Watcher

_LONGEST_MESSAGE = 2000
# The checks make a call dozens of times, so it may take only this share of what the interpreter is allowed for a test.
_SHARE_TO_BE_CHECKED = 0.1
_TOO_LARGE_TO_CHECK = "its tests are too large for Triton's interpreter to repeat"
# The worse of a test's set-up, call and teardown speaks for it.
_GRAVITY = ("passed", "skipped", "error", "failed")


def run_tests(
    request: RunTests, importer: Importer, recorder: Recorder, usage: UsageLog, reseed: Callable[[], None]
) -> TestsRun:
    file = request.case.test_file
    assert file
    witness = _Witness(request, file, importer, recorder, reseed)
    with usage.noting(), blame.during(circumstance=f"in {file.path}"):
        try:
            with blame.acting("kernel"):
                complaint = witness.run(file)
        except blame.Raised:
            if blame.context_works() or not witness.outcomes:  # otherwise the last test is known to have done that
                raise
            complaint = ""
    used = usage.of([module.__name__ for module in witness.modules], witness.lines_on_import)
    return TestsRun(witness.collected, witness.outcomes, used, recorder.launches, complaint)


class _Witness(Plugin):
    def __init__(
        self, request: RunTests, file: TestFile, importer: Importer, recorder: Recorder, reseed: Callable[[], None]
    ) -> None:
        super().__init__(importer, reseed, request.tests)
        self._request, self._test_file, self._recorder = request, file, recorder
        self._directory = Directory(importer, request.known, file.path)
        self.outcomes: list[TestOutcome] = []
        self.lines_on_import: Lines = {}
        # Of the test that is under way: what each of its phases raised, and what became of each.
        self._raised: dict[str | None, pytest.ExceptionInfo[BaseException]] = {}
        self._reports: list[pytest.TestReport] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if not report.passed:
            raised = getattr(getattr(report, "call", None), "excinfo", None)
            self.outcomes.append(self._outcome(collector, report, raised, self._test_file.path))
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        request, name = self._request, self.id_of(item)
        self.lines_on_import = joined_lines(self.lines_on_import, self._recorder.take_lines())
        self._recorder.take_kernels()
        self._raised, self._reports = {}, []
        interpreter.log.unfaithful = None
        forget_its_lines = self._recorder.checkpoint()
        blame.announce_kernel(f"in {name}")

        caller = Caller(name, test_file=self._test_file)
        log = CallLog(self._directory, lambda: caller, self._recorder.take_lines)
        falsifier = Falsifier(request.falsification) if request.falsification else None
        watcher, allowance = Watcher(self._directory, falsifier or log, as_it_is=not falsifier), None
        with ExitStack() as entered:
            if request.interpreter_seconds and interpreter.is_installed():
                allowance = entered.enter_context(budget.limited_to(request.interpreter_seconds))
            if request.watches and not is_drawn_by_hypothesis(item):
                entered.enter_context(watcher.watching(functions_of(item)))
            finished = yield

        is_usable = blame.context_works()
        log.gather_lines()
        outcome = self._ending(item, name, allowance.refusal if allowance else "", is_usable)
        if not outcome.has_passed:
            forget_its_lines()
        calls = log.seen(watcher.outermost)
        if outcome.finding.verdict == "skipped":  # as when the project expects it to fail
            calls = []
        elif allowance and allowance.spent > allowance.seconds * _SHARE_TO_BE_CHECKED:
            calls = [replace(call, obstacle=_TOO_LARGE_TO_CHECK) for call in calls]
        self.outcomes.append(
            replace(
                outcome,
                parameters=_spelled(parameters_of(item)),
                lines=log.lines,
                launched=sorted(self._recorder.take_kernels() or {name for call in calls for name in call.launched}),
                calls=calls,
                was_falsified=bool(falsifier and falsifier.has_changed_something),
            )
        )
        self._raised, self._reports = {}, []  # they hold the test's tensors
        if not is_usable:
            item.session.shouldstop = "the device is unusable"
        return finished

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield  # only now does `call` hold what a unittest's test raised
        if call.excinfo:
            self._raised[call.when] = call.excinfo
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def _ending(self, item: pytest.Item, name: str, refusal: str, is_usable: bool) -> TestOutcome:
        if refusal:
            return _skipped(name, refusal, Reason.BEYOND_INTERPRETER)
        outcomes = [self._outcome(item, report, self._raised.get(report.when), name) for report in self._reports]
        worst = max(outcomes, key=lambda outcome: _GRAVITY.index(outcome.finding.verdict))
        if not is_usable and not worst.has_failed:
            message = f"{name}: it left the device unusable"
            return TestOutcome(Finding(name, "failed", message, kind="crash or hang"))
        return worst

    def _outcome(
        self,
        node: pytest.Item | pytest.Collector,
        report: pytest.TestReport | pytest.CollectReport,
        raised: pytest.ExceptionInfo[BaseException] | None,
        name: str,
    ) -> TestOutcome:
        """Judge one phase of a test, or the collection of its file."""
        if reason := interpreter.log.unfaithful:
            return _skipped(name, reason, Reason.NEEDS_GPU)
        if report.skipped:
            if hasattr(report, "wasxfail"):
                outcome = _skipped(name, f"it is expected to fail: {report.wasxfail}", Reason.SKIPPED_BY_PROJECT)
                return replace(
                    outcome, has_failed_as_marked=not (raised and raised.errisinstance(pytest.xfail.Exception))
                )
            why = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
            return _skipped(name, why.removeprefix("Skipped: "), Reason.SKIPPED_BY_PROJECT)
        if not report.failed:
            return TestOutcome(Finding(name, "passed"))
        message = f"{name}: {report.longreprtext[-_LONGEST_MESSAGE:]}"
        if not raised:  # as when a strict `xfail` passes
            return TestOutcome(Finding(name, "failed", message, severity={"it raised nothing": 1.0}))
        error = raised.value
        if isinstance(error, pytest.Collector.CollectError):
            error = error.__cause__ or error
            message = f"{name} cannot be imported: {blame.describe(error)}"
        for excuse in blame.excuses:
            if reason := excuse(error):
                return _skipped(name, reason, Reason.NEEDS_GPU)
        if isinstance(error, blame.TimeLimit) and self._request.interpreter_seconds and interpreter.is_installed():
            return _skipped(name, TOO_SLOW, Reason.BEYOND_INTERPRETER)
        finding = Finding(name, self._verdict(error), message, severity={_way_of_failing(node, raised): 1.0})
        if blame.Raised("kernel", error).out_of_memory:
            finding = replace(finding, reason=Reason.OUT_OF_MEMORY)
        return TestOutcome(finding, does_not_fit=self._does_not_fit(error, raised))

    def _verdict(self, error: BaseException) -> CheckVerdict:
        """Blame the project for an exception, unless it only shows that somebody else's package is not installed."""
        if isinstance(error, ModuleNotFoundError) and not self._directory.is_own((error.name or "").partition(".")[0]):
            return "error"
        return "failed"

    def _does_not_fit(self, error: BaseException, raised: pytest.ExceptionInfo[BaseException]) -> bool:
        """Whether a test stumbled over a name or a signature, and not over a value or a refusal of the project's."""
        if isinstance(error, ImportError | AttributeError | TypeError):
            return True
        paths = [self.importer.side.path_of(str(entry.path)) for entry in raised.traceback]
        is_the_tests_own = all(is_test_code(path) for path in paths if path)
        return is_the_tests_own and not isinstance(error, AssertionError | pytest.fail.Exception | BaseExceptionGroup)


def _skipped(name: str, why: str, reason: Reason) -> TestOutcome:
    return TestOutcome(Finding(name, "skipped", f"{name}: {why}", reason=reason))


def _way_of_failing(node: pytest.Item | pytest.Collector, raised: pytest.ExceptionInfo[Any]) -> str:
    """Say with which exception, and at which statements of its own file, a test failed."""
    statements = [_without_layout(entry) for entry in raised.traceback if entry.path == node.path]
    last = _without_layout(raised.traceback[-1])
    # The message of an `assert` depends on whether pytest has rewritten it.
    return "; ".join([*statements, last if last.startswith("assert ") else blame.signature_of(raised.value)])


def _without_layout(entry: Any) -> str:
    statement = str(entry.statement) if entry.frame.code.fullsource else ""
    try:
        return ast.unparse(ast.parse(textwrap.dedent(statement)))
    except SyntaxError:  # the header of a block
        return " ".join(statement.split())


def _spelled(parameters: dict[str, Any]) -> str:
    """Tell a test's parametrisations apart, in the same way in every process."""
    return ", ".join(re.sub(r" at 0x\w+", "", f"{name}={parameters[name]!r}")[:200] for name in sorted(parameters))
