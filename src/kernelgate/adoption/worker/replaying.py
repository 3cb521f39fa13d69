"""Runs a test or a script again, for the sake of one call that it makes."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pytest
import torch

from ...backends.triton import benchmarks
from ...harness import settings
from ...harness.importing import Importer
from ...records.case import Caller, TestFile
from .pytest_runs import Plugin, functions_of, is_drawn_by_hypothesis
from .scripts import run_script
from .watcher import Watcher


class Enough(BaseException):
    """A listener ends the test or the script with it. No `except Exception` stops it."""


@dataclass
class Ending:
    """How a test or a script ended."""

    error: BaseException | None = None
    skipped_because: str = ""
    is_found: bool = True

    @property
    def has_failed_a_comparison(self) -> bool:
        return isinstance(self.error, AssertionError | pytest.fail.Exception)


def replay(caller: Caller, watcher: Watcher, importer: Importer, reseed: Callable[[], None], seed: int) -> Ending:
    """Run a caller, and put the process's settings back. `seed` is added to any that it sets for torch."""
    with settings.preserved(), _seeds_moved_by(seed):
        reseed()
        if caller.is_script:
            return _replay_script(caller, watcher, importer)
        plugin = _OneTest(caller, watcher, importer, reseed)
        plugin.run(caller.test_file or TestFile(caller.file))
        # What stopped pytest is kept, so that the test is not taken to be gone.
        return Ending(plugin.error) if plugin.error and not plugin.ending.is_found else plugin.ending


def _replay_script(script: Caller, watcher: Watcher, importer: Importer) -> Ending:
    if not Path(script.file).is_file():
        return Ending(is_found=False)
    try:
        with benchmarks.calling_once(skipped=script.earlier_benchmarks) as tally:
            run_script(script, importer, watcher, tally)
    except Enough:
        pass
    except (Exception, SystemExit) as error:
        return Ending(error)
    return Ending()


class _OneTest(Plugin):
    def __init__(self, caller: Caller, watcher: Watcher, importer: Importer, reseed: Callable[[], None]) -> None:
        super().__init__(importer, reseed, [caller.name])
        self._watcher = watcher
        self.ending = Ending(is_found=False)

    def before_test(self, item: pytest.Item) -> None:
        self.ending.is_found = True
        if is_drawn_by_hypothesis(item):
            pytest.skip("Hypothesis draws its inputs, so two runs need not have the same ones")
        super().before_test(item)

    def pytest_exception_interact(self, call: pytest.CallInfo[Any], report: Any) -> None:
        if isinstance(report, pytest.CollectReport) and call.excinfo:
            self.ending = Ending(call.excinfo.value.__cause__ or call.excinfo.value)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped and isinstance(report.longrepr, tuple):
            self.ending = Ending(skipped_because=report.longrepr[2])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        # A fixture may make the inputs, the expected tensor, or the call itself.
        with self._watcher.watching(functions_of(item)):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        with self._watcher.in_a_function():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        if call.excinfo and isinstance(call.excinfo.value, Enough):
            call.excinfo = None  # pytest would take long to describe it
        report = yield  # only now does `call` hold what a unittest's test raised
        error = call.excinfo.value if call.excinfo and call.when != "teardown" else None
        if isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
            self.ending.skipped_because = str(error) or "it is skipped"
        elif error and not isinstance(error, Enough):
            self.ending.error = self.ending.error or error
        return report


@contextmanager
def _seeds_moved_by(offset: int) -> Iterator[None]:
    """Let another seed give other inputs, although the test sets its own."""

    def moved(set_seed: Callable[[int], Any]) -> Callable[[int], Any]:
        return lambda seed: set_seed((int(seed) + offset) % 2**63)

    with ExitStack() as entered:
        for owner, name in ((torch, "manual_seed"), (torch.cuda, "manual_seed"), (torch.cuda, "manual_seed_all")):
            entered.enter_context(patch.object(owner, name, moved(getattr(owner, name))))
        yield
