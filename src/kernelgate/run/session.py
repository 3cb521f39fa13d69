"""Runs a pytest session on the driver, which selects the cases and receives each result as a test.

That gives -k, -x, --lf, JUnit and pytest-benchmark's JSON their usual meaning. The outcome is set here rather than
copied from the worker, because a perf verdict is known only once the driver has compared several measurements.
"""

import contextlib
import os
import platform
import tempfile
import warnings
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import pytest

from ..errors import UsageError
from ..harness import pytest_internals
from ..records.case import Case
from ..records.result import BLOCKING, INCONCLUSIVE, Result
from ..records.run import Environment
from ..redaction import escape_surrogates, redact_and_escape
from . import benchmarks
from .options import Options


@contextlib.contextmanager
def open_pytest_session(options: Options, cache: Path) -> Iterator["PytestSession"]:
    """Start a pytest session in this process, yield a wrapper for it, and shut it down afterwards.

    It runs no kernels, but provides -k, --lf and the JUnit and benchmark reports. pytest keeps what --lf needs in the
    folder `cache`. The steps of `pytest.main` are taken one by one, so that the run keeps control between them.
    """
    # An outer pytest may have left these. Under the second, pytest-benchmark would switch itself off.
    for name in ("PYTEST_ADDOPTS", "PYTEST_XDIST_WORKER"):
        os.environ.pop(name, None)
    warnings.filterwarnings("ignore", "Not saving anything")  # pytest-benchmark, when nothing was timed
    with tempfile.TemporaryDirectory(prefix="kernelgate-pytest-") as scratch:
        plugin = _ResultPlugin()
        # As it loads, pytest-benchmark runs `git describe --dirty`, which rewrites its repository's index.
        with contextlib.chdir(scratch):
            config = pytest_internals.configure(_build_pytest_arguments(options, cache, scratch), [plugin])
            session = pytest.Session.from_config(config)
            config.hook.pytest_sessionstart(session=session)
        try:
            yield PytestSession(session, plugin, Path(scratch))
        finally:
            pytest_internals.unconfigure(config)


class _OperatorCollector(pytest.Collector):
    """The pytest node that groups one operator's cases, as a module groups its tests."""

    def collect(self) -> list[pytest.Item]:
        """Return no items, since `PytestSession` creates them itself."""
        return []


class _ResultPlugin:
    """A pytest plugin that gives each test the outcome of its result, and pytest-benchmark the run's description."""

    def __init__(self) -> None:
        # The test that is running, and the result that it stands for.
        self.item: pytest.Item | None = None
        self.result: Result | None = None
        self.machine_info: dict[str, Any] = {}
        self.commit_info: dict[str, Any] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Make pytest's report on the placeholder test `item` show the outcome of the kernel result it stands for."""
        report = yield
        if self.result and item is self.item:
            _set_outcome(report, self.result)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_benchmark_generate_machine_info(self) -> dict[str, Any]:
        """Return the workers' hardware and software for benchmark.json, with secrets removed."""
        return redact_and_escape(self.machine_info)

    @pytest.hookimpl(tryfirst=True)
    def pytest_benchmark_generate_commit_info(self) -> dict[str, Any]:
        """Return the project's commit for benchmark.json, with secrets removed."""
        return redact_and_escape(self.commit_info)


class PytestSession:
    """A started pytest session, in which each case is a test that does nothing but replay its result."""

    def __init__(self, session: pytest.Session, plugin: _ResultPlugin, scratch: Path) -> None:
        self._session = session
        self._plugin = plugin
        self._scratch = scratch
        self._items: dict[str, pytest.Function] = {}
        self._collectors: dict[str, _OperatorCollector] = {}
        self._has_samples = False

    @property
    def should_stop(self) -> bool:
        """Whether -x was given and a failure has been recorded."""
        return bool(self._session.shouldfail)

    def describe_commit(self, commit: str | None, is_dirty: bool, root: Path) -> None:
        """Store the commit, its dirty flag and the project folder's name, to be written into benchmark.json."""
        self._plugin.commit_info = {"id": commit, "dirty": is_dirty, "project": root.name}

    def describe_machine(self, environment: Environment) -> None:
        """Set the host, hardware and software that benchmark.json gives."""
        self._plugin.machine_info = {"node": platform.node(), **msgspec.to_builtins(environment)}

    def select(self, cases: Sequence[Case]) -> list[Case]:
        """Return the cases that -k and --lf keep."""
        session = self._session
        operators = {case.id: case.operator.name for case in cases}
        items: list[pytest.Item] = [
            self._create_item(escape_surrogates(case_id), escape_surrogates(op)) for case_id, op in operators.items()
        ]
        try:
            session.config.hook.pytest_collection_modifyitems(session=session, config=session.config, items=items)
        except pytest.UsageError as error:
            raise UsageError(str(error)) from None
        session.items = items
        session.testscollected = len(items)
        kept = {item.name for item in items}
        return [case for case in cases if escape_surrogates(case.id) in kept]

    def record(self, result: Result) -> None:
        """Run a result through pytest as a test, so that JUnit, pytest-benchmark, -x and --lf all see it."""
        result = redact_and_escape(result)
        if result.measurement is not None:
            self._has_samples = True
        item = self._items.get(result.id) or self._create_item(result.id, result.op)
        self._plugin.item = item
        self._plugin.result = result
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)

    def finish(self) -> dict[str, bytes]:
        """End the session, and return the contents of junit.xml, and of benchmark.json if anything was timed."""
        self._session.config.hook.pytest_sessionfinish(session=self._session, exitstatus=0)
        names = ["junit.xml", "benchmark.json"] if self._has_samples else ["junit.xml"]
        return {name: (self._scratch / name).read_bytes() for name in names}

    def _create_item(self, case_id: str, op: str) -> pytest.Function:
        """Create the pytest test for a case, under the collector of its operator."""

        def test_case(request: pytest.FixtureRequest) -> None:
            """Give pytest-benchmark the timings, if any, of the result that this placeholder test stands for."""
            result = self._plugin.result
            if result and result.measurement:
                benchmarks.replay_result(request.getfixturevalue("benchmark"), result)

        if op not in self._collectors:
            self._collectors[op] = _OperatorCollector.from_parent(self._session, name=op, nodeid=op)
        item = pytest.Function.from_parent(self._collectors[op], name=case_id, callobj=test_case)
        item.add_marker(benchmarks.MARK)
        self._items[case_id] = item
        return item


def _build_pytest_arguments(options: Options, cache: Path, scratch: str) -> list[str]:
    """Return the command line of a silent pytest that ignores the project's settings and writes into `scratch`."""
    arguments = [
        *("-c", os.devnull, "--rootdir", scratch, "--noconftest", "--disable-plugin-autoload", "--assert=plain"),
        *("-p", "pytest_benchmark.plugin", "--capture=no"),
        *(f"-pno:{plugin}" for plugin in ("terminal", "faulthandler", "logging", "warnings", "debugging")),
        *("-o", f"cache_dir={cache}", "-o", "junit_suite_name=kernelgate"),
        *("-o", "junit_logging=system-out", "-o", "junit_log_passing_tests=false"),
        f"--junitxml={scratch}/junit.xml",
        f"--benchmark-json={scratch}/benchmark.json",
        f"--benchmark-storage={scratch}",
        "--benchmark-quiet",
        *("-k", f" {options.keyword}"),  # the space keeps it from being read as a flag
    ]
    if options.exit_first:
        arguments.append("-x")
    if options.last_failed:
        arguments.append("--lf")
    return arguments


def _set_outcome(report: pytest.TestReport, result: Result) -> None:
    """Give pytest's report of one test phase the outcome, duration and output of `result`.

    An inconclusive result fails in set-up or teardown, which JUnit calls an error.
    """
    details = f"{result.verdict}: {result.message}"
    if result.repeat:
        details += f"\n{result.repeat}"
    if report.when == "call":
        report.duration = result.seconds
        if result.verdict in BLOCKING:
            report.outcome, report.longrepr = "failed", details
    if report.when == "setup" and result.verdict in ("skipped", "missing"):
        report.outcome, report.longrepr = "skipped", (result.op, 0, result.message)
    # The call of an undecided case has samples to replay, so its error comes after.
    error_phase = "teardown" if result.measurement else "setup"
    if report.when == error_phase and result.verdict in INCONCLUSIVE:
        report.outcome, report.longrepr = "failed", details
    if result.output:
        report.sections.append(("Captured stdout call", result.output))
