"""pytest on the driver: it selects the cases, and each result passes through it as a test.

That gives -k, -x, --lf, JUnit and pytest-benchmark's JSON their usual meaning. The outcome is set here rather than
copied from the worker, because a perf verdict is known only once the driver has compared several measurements.
"""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from ..errors import InfrastructureError, UsageError
from ..records.result import BLOCKING, INCONCLUSIVE, Result
from . import benchmarks


class Stop(Exception):
    """-x has seen its failure."""


@dataclass(frozen=True)
class SessionOptions:
    out: Path
    cache: Path
    keyword: str = ""
    exit_first: bool = False
    last_failed: bool = False
    pdb: bool = False
    show_output: bool = False


class _Group(pytest.Collector):
    def collect(self) -> list[pytest.Item]:
        return []


class Session:
    """Also the pytest plugin. `job` is called with the session once `selected` is known."""

    def __init__(self, ops_by_id: dict[str, str], options: SessionOptions, job: Callable[["Session"], None]) -> None:
        self._ops_by_id, self._options, self._job = ops_by_id, options, job
        self._items: dict[str, pytest.Function] = {}
        self._groups: dict[str, _Group] = {}
        self._result: Result | None = None
        self._escaped: BaseException | None = None
        self._folder = Path.cwd()
        self.selected: set[str] = set()
        self.machine_info: dict[str, Any] = {}
        self.commit_info: dict[str, Any] = {}

    def run(self) -> None:
        # Left by an outer pytest. Under the second, pytest-benchmark would switch itself off.
        for name in ("PYTEST_ADDOPTS", "PYTEST_XDIST_WORKER"):
            os.environ.pop(name, None)
        warnings.filterwarnings("ignore", "Not saving anything")  # pytest-benchmark, when nothing was timed
        # As it loads, pytest-benchmark runs `git describe --dirty`, which rewrites its repository's index.
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            status = pytest.main(self._arguments(scratch), plugins=[self])
        if self._escaped:
            raise self._escaped
        if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            raise InfrastructureError(f"pytest ended with {status!r}")

    def record(self, result: Result) -> None:
        self._result = result
        item = self._items.get(result.id) or self._item(result.id, result.op)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        if self.pytest.shouldfail:
            raise Stop

    def _arguments(self, scratch: str) -> list[str]:
        options = self._options
        flags = {"-x": options.exit_first, "--lf": options.last_failed, "--pdb": options.pdb, "-s": options.show_output}
        return [
            *("-c", os.devnull, "--rootdir", scratch, "--noconftest", "--disable-plugin-autoload", "--assert=plain"),
            *("-p", "pytest_benchmark.plugin", "-pno:faulthandler", "-pno:logging", "-pno:warnings"),
            *("-o", f"cache_dir={options.cache}", "-o", "junit_suite_name=kernelgate"),
            *("-o", "junit_logging=system-out", "-o", "junit_log_passing_tests=false"),
            f"--junitxml={options.out / 'junit.xml'}",
            f"--benchmark-json={options.out / 'benchmark.json'}",
            f"--benchmark-storage={scratch}",
            "--benchmark-quiet",
            *("-k", f" {options.keyword}"),  # the space keeps it from being read as a flag
            # The debugger needs pytest's terminal; otherwise the console report takes its place.
            *(["-qq", "--no-summary", "--tb=short"] if options.pdb else ["-pno:terminal"]),
            *(flag for flag, wanted in flags.items() if wanted),
        ]

    def _item(self, case_id: str, op: str) -> pytest.Function:
        def test_case(request: pytest.FixtureRequest) -> None:
            if self._result and self._result.measurement:
                benchmarks.replay(request.getfixturevalue("benchmark"), self._result)

        if op not in self._groups:
            self._groups[op] = _Group.from_parent(self.pytest, name=op, nodeid=op)
        item = pytest.Function.from_parent(self._groups[op], name=case_id, callobj=test_case)
        item.add_marker(benchmarks.MARK)
        self._items[case_id] = item
        return item

    def pytest_collection(self, session: pytest.Session) -> bool:
        self.pytest = session
        items: list[pytest.Item] = [self._item(case_id, op) for case_id, op in self._ops_by_id.items()]
        try:
            session.ihook.pytest_collection_modifyitems(session=session, config=session.config, items=items)
        except pytest.UsageError as error:
            self._escaped = UsageError(str(error))
        session.items, session.testscollected = items, len(items)
        self.selected = {item.name for item in items}
        return True

    def pytest_runtestloop(self) -> bool:
        if not self._escaped:
            os.chdir(self._folder)
            try:
                self._job(self)
            except Stop:
                pass
            except BaseException as error:  # pytest would print it as its own internal error
                self._escaped = error
                if self._result:  # JUnit must not show the part that ran as a pass
                    with contextlib.suppress(Stop):
                        self.record(Result("run", "correctness", "kernelgate", {}, "", "error", "the run broke off"))
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._result and item is self._items.get(self._result.id):
            _show(self._result, report)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_benchmark_generate_machine_info(self) -> dict[str, Any]:
        return self.machine_info

    @pytest.hookimpl(tryfirst=True)
    def pytest_benchmark_generate_commit_info(self) -> dict[str, Any]:
        return self.commit_info


def _show(result: Result, report: pytest.TestReport) -> None:
    """JUnit calls a failure in set-up or teardown an error, and only one in the call a failure."""
    details = "\n".join(filter(None, [f"{result.verdict}: {result.message}", result.repeat]))
    if report.when == "call":
        report.duration = result.seconds
        if result.verdict in BLOCKING:
            report.outcome, report.longrepr = "failed", details
    if report.when == "setup" and result.verdict in ("skipped", "missing"):
        report.outcome, report.longrepr = "skipped", (result.op, 0, result.message)
    # The call of an undecided case has samples to replay, so its error comes after.
    if report.when == ("teardown" if result.measurement else "setup") and result.verdict in INCONCLUSIVE:
        report.outcome, report.longrepr = "failed", details
    if result.output:
        report.sections.append(("Captured stdout call", result.output))
