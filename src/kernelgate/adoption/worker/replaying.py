"""Runs a test or a script again, in order to capture one call that it makes."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch

from ...backends.triton import benchmarks
from ...backends.triton.interpreter import overruns
from ...harness import settings
from ...harness.importing import Importer
from ...patching import patched
from ...records.case import Caller, TestFile
from .pytest_runs import PytestRunner, is_hypothesis_test, list_test_functions
from .scripts import run_script
from .watcher import CallWatcher


class StopReplay(BaseException):
    """Raised by a listener to end the test or the script early. No `except Exception` catches it."""


@dataclass
class ReplayOutcome:
    """How a replayed test or script ended."""

    error: BaseException | None = None
    skip_reason: str = ""
    # Whether the test or the script still exists.
    was_found: bool = True

    @property
    def has_failed_assertion(self) -> bool:
        """Whether the error is a failed assertion or a `pytest.fail`, and not some other exception."""
        return isinstance(self.error, AssertionError | pytest.fail.Exception)


def replay(
    caller: Caller, watcher: CallWatcher, importer: Importer, reseed: Callable[[], None], seed: int
) -> ReplayOutcome:
    """Run the test or script `caller` again while `watcher` intercepts its calls, and return any error or skip.

    The process's global settings are restored afterwards. `reseed` resets the random generators first, and `seed` is
    added to any seed that the test or the script sets for torch.
    """
    with settings.preserved(), _offset_torch_seeds(seed), overruns.contained():
        reseed()
        if caller.is_script:
            return _replay_script(caller, watcher, importer)
        runner = _SingleTestRunner(caller, watcher, importer, reseed)
        runner.run_file(caller.test_file or TestFile(caller.file))
        if runner.startup_error and not runner.outcome.was_found:
            return ReplayOutcome(runner.startup_error)  # pytest never got to the test, which does not mean it is gone
        return runner.outcome


def _replay_script(script: Caller, watcher: CallWatcher, importer: Importer) -> ReplayOutcome:
    """Run a script again while `watcher` intercepts its calls, and return how it ended, with any error.

    The aim is to capture one operator call, so the script's benchmarks before the one that makes it are skipped.
    """
    if not Path(script.file).is_file():
        return ReplayOutcome(was_found=False)
    try:
        with benchmarks.calling_once(skipped=script.earlier_benchmarks) as tally:
            run_script(script, importer, watcher, tally)
    except StopReplay:
        pass
    except (Exception, SystemExit) as error:
        return ReplayOutcome(error)
    return ReplayOutcome()


class _SingleTestRunner(PytestRunner):
    """Runs one test under a watcher, and leaves how it ended in `outcome`."""

    def __init__(self, caller: Caller, watcher: CallWatcher, importer: Importer, reseed: Callable[[], None]) -> None:
        super().__init__(importer, reseed, [caller.name])
        self._watcher = watcher
        self.outcome = ReplayOutcome(was_found=False)

    def prepare_test(self, item: pytest.Item) -> None:
        """Note that the test exists, and prepare it as usual. Skip it if Hypothesis draws its inputs."""
        self.outcome.was_found = True
        if is_hypothesis_test(item):
            pytest.skip("Hypothesis draws its inputs, so two runs need not have the same ones")
        super().prepare_test(item)

    def pytest_exception_interact(self, call: pytest.CallInfo[Any], report: Any) -> None:
        """Make an error in collecting the test's file the outcome."""
        if isinstance(report, pytest.CollectReport) and call.excinfo:
            self.outcome = ReplayOutcome(call.excinfo.value.__cause__ or call.excinfo.value)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Make a skip of the test's whole file the outcome."""
        if report.skipped and isinstance(report.longrepr, tuple):
            self.outcome = ReplayOutcome(skip_reason=report.longrepr[2])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Intercept the calls that a test and its fixtures make while pytest runs it.

        Fixtures are included since one may make the inputs, the expected tensor or the operator's call.
        """
        with self._watcher.watch(list_test_functions(item)):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        """Restart the count of recorded torch operations while pytest runs the test's body.

        Tensors are fingerprinted only in a function's first operations, and fixtures must not use those up.
        """
        with self._watcher.function_scope():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        """Store in the outcome a skip or the first error of the test's set-up or body. `StopReplay` is no error."""
        if call.excinfo and isinstance(call.excinfo.value, StopReplay):
            call.excinfo = None  # pytest would take long to describe it
        report = yield  # only now does `call` hold what a unittest's test raised
        error = call.excinfo.value if call.excinfo and call.when != "teardown" else None
        if isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
            self.outcome.skip_reason = str(error) or "it is skipped"
        elif error and not isinstance(error, StopReplay):
            self.outcome.error = self.outcome.error or error
        return report


@contextmanager
def _offset_torch_seeds(offset: int) -> Iterator[None]:
    """Add `offset` to every seed given to torch inside the block, so that a self-seeding test gets other inputs."""

    def add_offset(set_seed: Callable[[int], Any]) -> Callable[[int], Any]:
        """Return a version of a seeding function that adds the offset to its seed."""
        return lambda seed: set_seed((int(seed) + offset) % 2**63)

    with (
        patched(torch, manual_seed=add_offset(torch.manual_seed)),
        patched(torch.cuda, manual_seed=add_offset(torch.cuda.manual_seed)),
        patched(torch.cuda, manual_seed_all=add_offset(torch.cuda.manual_seed_all)),
    ):
        yield
