"""pytest on the driver: it selects the cases, and each result passes through it as a test.

That gives -k, -x, --lf, JUnit and pytest-benchmark's JSON their usual meaning. The outcome is set here rather than
copied from the worker, because a perf verdict is known only once the driver has compared several measurements.
"""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

import pytest
from _pytest.config import _prepareconfig

from ..errors import UsageError
from ..records.result import BLOCKING, INCONCLUSIVE, Result
from ..redaction import clean, escape
from . import benchmarks
from .options import Options


class _Group(pytest.Collector):
    def collect(self) -> list[pytest.Item]:
        return []


class Session:
    """Also the pytest plugin. It takes the steps of `pytest.main` one by one, so that the run keeps control."""

    def __init__(self, options: Options, cache: Path) -> None:
        self._items: dict[str, pytest.Function] = {}
        self._groups: dict[str, _Group] = {}
        self._result: Result | None = None
        self._has_samples = False
        self.machine_info: dict[str, Any] = {}
        self.commit_info: dict[str, Any] = {}
        # Left by an outer pytest. Under the second, pytest-benchmark would switch itself off.
        for name in ("PYTEST_ADDOPTS", "PYTEST_XDIST_WORKER"):
            os.environ.pop(name, None)
        warnings.filterwarnings("ignore", "Not saving anything")  # pytest-benchmark, when nothing was timed
        self._scratch = tempfile.TemporaryDirectory(prefix="kernelgate-pytest-")
        # As it loads, pytest-benchmark runs `git describe --dirty`, which rewrites its repository's index.
        with contextlib.chdir(self._scratch.name):
            self._config = _prepareconfig(_arguments(options, cache, self._scratch.name), plugins=[self])
            self._config._do_configure()
            self.pytest = pytest.Session.from_config(self._config)
            self._config.hook.pytest_sessionstart(session=self.pytest)

    @property
    def has_seen_enough(self) -> bool:
        """Whether -x has had its failure."""
        return bool(self.pytest.shouldfail)

    def select(self, ops_by_id: Mapping[str, str]) -> set[str]:
        """Keep the ids that -k and --lf leave."""
        items: list[pytest.Item] = [self._item(escape(case_id), escape(op)) for case_id, op in ops_by_id.items()]
        try:
            self._config.hook.pytest_collection_modifyitems(session=self.pytest, config=self._config, items=items)
        except pytest.UsageError as error:
            raise UsageError(str(error)) from None
        self.pytest.items, self.pytest.testscollected = items, len(items)
        names = {item.name for item in items}
        return {case_id for case_id in ops_by_id if escape(case_id) in names}

    def record(self, result: Result) -> None:
        result = clean(result)
        self._result, self._has_samples = result, self._has_samples or result.measurement is not None
        item = self._items.get(result.id) or self._item(result.id, result.op)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)

    def finish(self) -> dict[str, bytes]:
        """End the session, and return the files that it made by their names."""
        self._config.hook.pytest_sessionfinish(session=self.pytest, exitstatus=0)
        names = ["junit.xml", "benchmark.json"] if self._has_samples else ["junit.xml"]
        return {name: Path(self._scratch.name, name).read_bytes() for name in names}

    def close(self) -> None:
        self._config._ensure_unconfigure()
        self._scratch.cleanup()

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

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._result and item is self._items.get(self._result.id):
            _show(self._result, report)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_benchmark_generate_machine_info(self) -> dict[str, Any]:
        return clean(self.machine_info)

    @pytest.hookimpl(tryfirst=True)
    def pytest_benchmark_generate_commit_info(self) -> dict[str, Any]:
        return clean(self.commit_info)


def _arguments(options: Options, cache: Path, scratch: str) -> list[str]:
    return [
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
        *(["-x"] if options.exit_first else []),
        *(["--lf"] if options.last_failed else []),
    ]


def _show(result: Result, report: pytest.TestReport) -> None:
    """Give a report the result's outcome. JUnit calls a failure in set-up or teardown an error."""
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
