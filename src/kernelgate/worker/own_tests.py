"""Runs one of the project's own pytest files, with its configuration, conftest and plugins."""

from collections.abc import Generator

import pytest

from ..backends.triton import interpreter
from ..harness.blame import acting, announce_kernel, during
from ..records.case import Case
from ..records.result import CheckVerdict, Finding, Result

_LONGEST_MESSAGE = 2000


class _Witness:
    def __init__(self) -> None:
        self.findings: list[Finding] = []

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        announce_kernel(f"in {nodeid}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if reason := interpreter.log.unfaithful:
            interpreter.log.unfaithful = None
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
        text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext[-_LONGEST_MESSAGE:]
        self.findings.append(Finding(report.nodeid, verdict, f"{report.nodeid}: {text}" if text else ""))


def run_file(case: Case, hardware: str) -> Result:
    witness = _Witness()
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
        return Result.of(case, hardware, "skipped", findings[0].message, findings=findings)
    return Result.of(case, hardware, "error", f"pytest ended with {pytest.ExitCode(status).name}", findings=findings)
