"""Runs one of the project's own pytest files, with its configuration, conftest and plugins."""

import ast
import textwrap
from collections.abc import Callable, Generator
from typing import Any

import pytest

from ..backends.triton import interpreter
from ..harness.blame import acting, announce_kernel, during, signature_of
from ..records.case import Case
from ..records.result import CheckVerdict, Finding, Reason, Result
from .recording import Recorder

_LONGEST_MESSAGE = 2000


class _Witness:
    """The pytest plugin that turns each test's outcome into a finding."""

    def __init__(self, recorder: Recorder) -> None:
        self.findings: list[Finding] = []
        self._recorder = recorder
        self._forget_its_lines: Callable[[], None] = lambda: None
        # Of the phase that is being reported.
        self._skip_reason = Reason.SKIPPED_BY_PROJECT
        self._severity: dict[str, float] = {}

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        announce_kernel(f"in {nodeid}")
        self._forget_its_lines = self._recorder.checkpoint()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._skip_reason = Reason.SKIPPED_BY_PROJECT
        self._severity = {_way_of_failing(item, call.excinfo): 1.0} if call.excinfo and report.failed else {}
        if reason := interpreter.log.unfaithful:
            interpreter.log.unfaithful, self._skip_reason = None, Reason.NEEDS_GPU
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, reason)
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._note(report, "skipped" if report.skipped else "error")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._note(report, "failed" if report.when == "call" else "error")
        elif report.skipped or report.when == "call":
            self._note(report, "skipped" if report.skipped else "passed")

    def _note(self, report: pytest.TestReport | pytest.CollectReport, verdict: CheckVerdict) -> None:
        if verdict != "passed":
            self._forget_its_lines()
        text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext[-_LONGEST_MESSAGE:]
        message = f"{report.nodeid}: {text}" if text else ""
        reason = self._skip_reason if verdict == "skipped" else None
        self.findings.append(Finding(report.nodeid, verdict, message, severity=self._severity, reason=reason))


def _way_of_failing(item: pytest.Item, raised: pytest.ExceptionInfo[Any]) -> str:
    """Say with which exception, and at which statements of its own file, a test failed."""
    statements = [_without_layout(str(entry.statement)) for entry in raised.traceback if entry.path == item.path]
    last = _without_layout(str(raised.traceback[-1].statement))
    # The message of an `assert` depends on whether pytest has rewritten it.
    return "; ".join([*statements, last if last.startswith("assert ") else signature_of(raised.value)])


def _without_layout(statement: str) -> str:
    try:
        return ast.unparse(ast.parse(textwrap.dedent(statement)))
    except SyntaxError:  # the header of a block
        return " ".join(statement.split())


def run_file(case: Case, hardware: str, recorder: Recorder) -> Result:
    witness = _Witness(recorder)
    # Other processes share the GPU, so a benchmark is called once and not timed.
    with during(circumstance=f"in {case.test_file}"), acting("kernel"):
        status = pytest.main([f"./{case.test_file}", "--benchmark-disable", "--tb=short", "-q"], plugins=[witness])
    findings = witness.findings
    for verdict in ("failed", "error"):
        if problems := [finding.message for finding in findings if finding.verdict == verdict]:
            return Result.of(case, hardware, verdict, "\n".join(problems[:10]), findings=findings)
    if any(finding.verdict == "passed" for finding in findings) and status == pytest.ExitCode.OK:
        return Result.of(case, hardware, "passed", findings=findings)
    if findings and all(finding.verdict == "skipped" for finding in findings):
        return Result.of(case, hardware, "skipped", findings[0].message, reason=findings[0].reason, findings=findings)
    return Result.of(case, hardware, "error", f"pytest ended with {pytest.ExitCode(status).name}", findings=findings)
