"""Runs one of the project's tests or programs in this process, under a watcher."""

import os
import re
import shlex
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import pytest
import torch

from ..backends.triton import benchmarks
from ..harness import settings
from ..harness.importing import Importer
from ..records.borrowed import Collected, Source
from .rewriting import rewritten_module
from .watcher import Watcher


class Enough(BaseException):
    """A listener ends the test or the program with it. No `except Exception` stops it."""


@dataclass
class Ending:
    """How a test or a program ended."""

    error: BaseException | None = None
    skipped_because: str = ""
    is_found: bool = False

    @property
    def has_failed_a_comparison(self) -> bool:
        return isinstance(self.error, AssertionError | pytest.fail.Exception)


def run(source: Source, watcher: Watcher, importer: Importer, reseed: Callable[[], None], seed: int) -> Ending:
    """Run a source, and put the process's settings back. `seed` is added to any that it sets for torch."""
    with settings.preserved(), _seeds_moved_by(seed):
        reseed()
        if source.is_a_program:
            return _run_program(source, watcher)
        plugin = _OneTest(source, watcher, importer, reseed)
        _pytest([f"./{source.file}"], plugin)
        return plugin.ending


def collect(arguments: Sequence[str], folder: str) -> Collected:
    """List the tests that pytest would run with these arguments, from a folder of the project."""
    plugin = _Collecting(Path.cwd())
    with settings.preserved(), tempfile.TemporaryFile("w+") as complaints, patch.object(sys, "stderr", complaints):
        os.chdir(folder)
        status = _pytest(["--collect-only", *arguments], plugin)
        complaints.seek(0)
        is_refused = status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR)
        return Collected(plugin.tests, plugin.benchmarks, plugin.broken, complaints.read().strip() * is_refused)


def roots_of(file: str) -> tuple[list[str], list[object]]:
    """Give the modules of a file's tests and conftests, and all that pytest would start them from."""
    plugin = _Rooting()
    if (status := _pytest(["--collect-only", f"./{file}"], plugin)) != pytest.ExitCode.OK:
        raise LookupError(f"pytest ended with {pytest.ExitCode(status).name}")
    return [each.__name__ for each in plugin.modules], plugin.roots


class _Plugin:
    """Keeps pytest in this process."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        vars(config.option).update(numprocesses=0, dist="no", reruns=0, no_cov=True, timeout=0)
        return (yield)


@dataclass
class _Collecting(_Plugin):
    root: Path
    tests: dict[str, list[str]] = field(default_factory=dict)
    benchmarks: list[str] = field(default_factory=list)
    broken: dict[str, str] = field(default_factory=dict)

    __hash__ = object.__hash__

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report, file = (yield), os.path.relpath(collector.path, self.root)
        if not report.passed:
            self.broken[file] = _reason(report)
        elif isinstance(collector, pytest.Module):
            self.benchmarks += [f"{file}::{name}" for name in benchmarks.among(vars(collector.obj))]
        return report

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            parameters = getattr(getattr(item, "callspec", None), "params", {})
            self.tests[_name_of(item, self.root)] = [f"{name}={_spelled(it)}" for name, it in parameters.items()]


class _Rooting(_Plugin):
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        conftests = [it for it in session.config.pluginmanager.get_plugins() if isinstance(it, ModuleType)]
        self.modules = {*(it for it in conftests if it.__name__.endswith("conftest"))}
        self.modules |= {item.module for item in session.items if isinstance(item, pytest.Function)}
        # Hooks, `setup_module` and the like are called by their names alone.
        named = (each for module in self.modules for each in vars(module).items())
        self.roots: list[object] = [
            it for name, it in named if name.lower().startswith(("pytest_", "setup", "teardown"))
        ]
        for item in session.items:
            self.roots += [getattr(item, "obj", None), getattr(item, "cls", None)]
            self.roots += [*getattr(getattr(item, "callspec", None), "params", {}).values()]
            self.roots += _fixtures_of(item)


class _OneTest(_Plugin):
    def __init__(self, source: Source, watcher: Watcher, importer: Importer, reseed: Callable[[], None]) -> None:
        self._source, self._watcher, self._importer, self._reseed = source, watcher, importer, reseed
        self._root = Path.cwd()
        self.ending = Ending()

    def pytest_exception_interact(self, call: pytest.CallInfo[Any], report: Any) -> None:
        if isinstance(report, pytest.CollectReport) and call.excinfo:
            self._end_before_the_test(call.excinfo.value)

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_parse(self) -> Generator[None, Any, Any]:
        try:
            return (yield)
        except Exception as error:  # from a conftest's imports, or an option whose plugin is missing
            self._end_before_the_test(error)
            raise

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if not self.ending.is_found:
            self._end_before_the_test(excinfo.value)

    def _end_before_the_test(self, error: BaseException) -> None:
        """Keep what stopped pytest, so that the test is not taken to be gone."""
        self.ending = Ending(error.__cause__ or error, is_found=True)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self.ending = Ending(skipped_because=_reason(report), is_found=True)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if _name_of(item, self._root) == self._source.text][:1]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self.ending.is_found = True
        if getattr(getattr(item, "obj", None), "is_hypothesis_test", False):
            pytest.skip("Hypothesis draws its inputs, so two runs need not have the same ones")
        # What its module set on import was put back after the first test in this process.
        self._importer.repeat_effects(getattr(getattr(item, "module", None), "__name__", ""))
        self._reseed()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        # A fixture may make the inputs, the expected tensor, or the call itself.
        with self._watcher.watching(filter(None, [getattr(item, "obj", None), *_fixtures_of(item)])):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        with self._watcher.in_a_function():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield  # only now does `call` hold what a unittest's test raised
        error = call.excinfo.value if call.excinfo and call.when != "teardown" else None
        if isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
            self.ending.skipped_because = str(error) or "it is skipped"
        elif error and not isinstance(error, Enough):
            self.ending.error = self.ending.error or error
        return report


def _fixtures_of(item: pytest.Item) -> list[Any]:
    fixtures = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {}).values()
    return [definition.func for definitions in fixtures for definition in definitions]


def _pytest(arguments: Sequence[str], plugin: _Plugin) -> int:
    # Other processes share the GPU, so a benchmark is called once and not timed.
    options = ["--assert=plain", "--tb=no", "-qq", "--benchmark-disable", "-p", "no:faulthandler"]
    with tempfile.TemporaryDirectory() as cache, open(os.devnull, "w") as nowhere:  # noqa: PTH123
        try:
            with patch.object(sys, "stdout", nowhere):
                return pytest.main([*options, "-s", "-o", f"cache_dir={cache}", *arguments], plugins=[plugin])
        finally:  # a traceback would keep the test's tensors alive
            for name in ("last_exc", "last_value", "last_traceback"):
                vars(sys).pop(name, None)


def _run_program(source: Source, watcher: Watcher) -> Ending:
    file, name = Path(source.file).resolve(), source.member
    if not file.is_file():
        return Ending()
    module = ModuleType(f"_{file.stem}_" if name else "__main__")
    module.__file__ = str(file)
    try:
        with (
            patch.object(sys, "argv", [source.file, *([] if name else shlex.split(source.text)[1:])]),
            patch.object(sys, "path", [str(file.parent), *sys.path]),
            _as_module(module),
            benchmarks.calling_once(),
            watcher.watching(),
        ):
            exec(rewritten_module(str(file)), vars(module))
            if name:
                getattr(module, name).run()
    except Enough:
        pass
    except SystemExit as leaving:
        return Ending(leaving if leaving.code else None, is_found=True)
    except Exception as error:
        return Ending(error, is_found=True)
    return Ending(is_found=True)


@contextmanager
def _as_module(module: ModuleType) -> Iterator[None]:
    earlier, sys.modules[module.__name__] = sys.modules.get(module.__name__), module
    try:
        yield
    finally:
        sys.modules[module.__name__] = earlier or module


@contextmanager
def _seeds_moved_by(offset: int) -> Iterator[None]:
    """Let another seed give other inputs, although the test sets its own."""

    def moved(set_seed: Callable[[int], Any]) -> Callable[[int], Any]:
        return lambda seed: set_seed((int(seed) + offset) % 2**63)

    with ExitStack() as entered:
        for owner, name in ((torch, "manual_seed"), (torch.cuda, "manual_seed"), (torch.cuda, "manual_seed_all")):
            entered.enter_context(patch.object(owner, name, moved(getattr(owner, name))))
        yield


def _name_of(item: pytest.Item, root: Path) -> str:
    """Name a test from the project's root, which need not be pytest's."""
    return f"{os.path.relpath(item.path, root)}::{item.nodeid.partition('::')[2]}"


def _spelled(value: object) -> str:
    """Tell a parameter's values apart, in the same way in every process."""
    return re.sub(r" at 0x\w+", "", repr(value))[:200]


def _reason(report: pytest.CollectReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2]
    return report.longreprtext.strip().rpartition("\n")[2].removeprefix("E").strip()
