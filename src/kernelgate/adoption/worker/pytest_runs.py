"""Runs a project's tests by pytest in this process, with the project's settings and plugins. Nothing else runs them.

A subclass of `PytestRunner` decides what is done with the tests.
"""

import io
import os
import sys
import tempfile
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from ... import interruption
from ...harness import pytest_internals, settings
from ...harness.blame import Skip, restart_time_limit
from ...harness.importing import Importer
from ...records.adoption import Collected
from ...records.case import TestFile
from ...shortening import keep_end

# Options of pytest and its plugins that hold whatever the project's settings say.
_FORCED_OPTIONS = {
    # kernelgate spreads the tests over its own workers, and decides when to stop.
    "numprocesses": 0,
    "dist": "no",
    "tx": [],
    "forked": False,
    "maxfail": 0,
    "usepdb": False,
    # kernelgate takes the output and writes the reports.
    "no_cov": True,
    "cov_fail_under": None,
    "xmlpath": None,
    "htmlpath": None,
    "capture": "no",
    "tbstyle": "short",
    # pytest-timeout's alarm would count compiling and waiting for a shared device. kernelgate has limits of its own.
    "timeout": 0,
    # Other processes share the GPU, so a benchmark is called once and not timed.
    "benchmark_disable": True,
    "benchmark_enable": False,
    "benchmark_autosave": False,
    "benchmark_json": None,
}


class PytestRunner:
    """A pytest plugin that runs pytest on one file, and only on the `tests` with these ids. None selects them all."""

    def __init__(self, importer: Importer, reseed: Callable[[], None], tests: Collection[str] | None) -> None:
        self.importer = importer
        self._reseed = reseed
        self._wanted_tests = tests
        self._file: Path | None = None
        # The ids of the tests that the project's settings select. They are complete only if no tests were asked for.
        self.collected_ids: list[str] = []
        # The test modules and conftests.
        self.modules: set[ModuleType] = set()
        # What stopped pytest before it came to the file.
        self.startup_error: BaseException | None = None

    def run_file(self, file: TestFile) -> str:
        """Run pytest on a test file. Return pytest's error message if it refused its arguments or settings, or ""."""
        self._file = self.importer.side.root / file.path
        self.importer.unload_shadowing_modules(self._file.parent)
        if any(argument.startswith(f"{file.path}::") for argument in file.arguments):
            return self.run_pytest(file.arguments)
        # Only in a folder does pytest heed `collect_ignore`, `--ignore` and the like.
        return self.run_pytest([f"./{file.folder or file.path}", *file.arguments])

    def run_pytest(self, arguments: Sequence[str]) -> str:
        """Call `pytest.main` with this plugin. Return the message of a usage error or an internal error, or ""."""
        with settings.preserved(), tempfile.TemporaryDirectory() as scratch:
            os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = scratch
            if self.importer.side.is_a_copy:
                os.environ["PYTHONPATH"] = self.importer.side.import_path_for_children()
            try:
                with redirect_stderr(_TeeStream(sys.stderr)) as errors:
                    status = pytest.main([*arguments, "-s", "-qq", "-o", f"cache_dir={scratch}"], plugins=[self])
            finally:  # a traceback would keep the test's tensors alive
                for name in ("last_exc", "last_value", "last_traceback"):
                    vars(sys).pop(name, None)
        if interruption.was_signalled():  # pytest takes an interrupt for the end of only its own session
            raise KeyboardInterrupt
        if status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR) or self.startup_error:
            return keep_end(errors.getvalue().strip(), 2000) or repr(self.startup_error)
        return ""

    def get_test_id(self, node: pytest.Item | pytest.Collector) -> str:
        """Return a test's node id with its path relative to the project's root, which need not be pytest's rootdir."""
        _, separator, name = node.nodeid.partition("::")
        return os.path.relpath(node.path, self.importer.side.root) + separator + name

    def prepare_test(self, item: pytest.Item) -> None:
        """Reapply the settings that a test's modules made on import, and reseed, as if it had a process of its own."""
        module_name = getattr(getattr(item, "module", None), "__name__", "")
        self.importer.reapply_import_settings(module_name, for_its_tests=True)
        self._reseed()

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_parse(self) -> Generator[None, Any, Any]:
        """Store an error in pytest's start-up, as from a conftest's imports or an option whose plugin is missing."""
        try:
            return (yield)
        except Exception as error:
            self.startup_error = error.__cause__ or error
            raise

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, None, None]:
        """Force kernelgate's options before any conftest is loaded, since pytest-cov starts this early."""
        vars(early_config.known_args_namespace).update(_FORCED_OPTIONS)
        yield

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        """Force kernelgate's options, fix Hypothesis's seed, and block pytest's faulthandler plugin."""
        vars(config.option).update(_FORCED_OPTIONS)
        if getattr(config.option, "hypothesis_seed", 0) is None:  # so that a gate's two sides draw the same examples
            config.option.hypothesis_seed = "0"
        # The plugin would take the worker's own handler away when pytest ends, and crashes would then name no line.
        config.pluginmanager.set_blocked("faulthandler")
        return (yield)

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """Store the cause of an internal error of pytest."""
        self.startup_error = excinfo.value.__cause__ or excinfo.value

    def pytest_plugin_registered(self, plugin: object) -> None:
        """Add a conftest to `modules`, and reapply the settings that it made when it was first imported."""
        if isinstance(plugin, ModuleType) and plugin.__name__.endswith("conftest"):
            self.modules.add(plugin)
            self.importer.reapply_import_settings(plugin.__name__, for_its_tests=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """Have pytest ignore every path except the wanted file and the folders above it."""
        return True if self._file and not self._file.is_relative_to(collection_path) else None

    def pytest_collectstart(self) -> None:
        """Restart the worker's time limit, so that each module or class is collected with the whole limit."""
        restart_time_limit()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None, None, None]:
        """Drop the parametrisations that are not wanted before pytest makes items of them. There may be thousands."""
        yield
        tests = self._wanted_tests or ()
        function_names = {test.partition("[")[0].rpartition("::")[2] for test in tests}
        parameter_ids = {test.partition("[")[2].removesuffix("]") for test in tests}
        if metafunc.definition.name in function_names:
            # If a plugin changes the ids later, none matches here, and all are kept.
            pytest_internals.keep_parametrizations(metafunc, parameter_ids)
        elif function_names and all(name.isidentifier() for name in function_names):
            pytest_internals.keep_first_parametrization(metafunc)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        """Store the ids and modules of the collected tests, and leave only the wanted tests to be run."""
        all_items = list(items)
        yield
        self.modules |= {item.module for item in all_items if isinstance(item, pytest.Function) and item.module}
        self.collected_ids = [self.get_test_id(item) for item in items]
        if self._wanted_tests is not None:
            # A test that is asked for by name runs although a marker in `addopts` leaves it out.
            wanted = set(self._wanted_tests)
            items[:] = [item for item in dict.fromkeys([*items, *all_items]) if self.get_test_id(item) in wanted]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Call `prepare_test` before a test's fixtures are set up."""
        self.prepare_test(item)


class _TeeStream(io.StringIO):
    """A text buffer that also passes what is written to it on to another stream."""

    def __init__(self, stream: Any) -> None:
        super().__init__()
        self._stream = stream

    def write(self, text: str) -> int:
        """Write text to the other stream and to the buffer."""
        self._stream.write(text)
        return super().write(text)

    def fileno(self) -> int:
        """Return the other stream's file descriptor."""
        return int(self._stream.fileno())


def list_test_functions(item: pytest.Item) -> list[Any]:
    """Return a test's own function and the functions of its fixtures."""
    functions = [getattr(item, "obj", None), *pytest_internals.fixture_functions(item)]
    return [function for function in functions if function]


def get_test_parameters(item: pytest.Item) -> dict[str, Any]:
    """Return the values that a test is parametrised with, by name."""
    return dict(getattr(getattr(item, "callspec", None), "params", {}))


def is_hypothesis_test(item: pytest.Item) -> bool:
    """Return whether Hypothesis generates a test's inputs.

    Such a test's calls depend on earlier ones, so a call cannot be found again by its position in the test.
    """
    return bool(getattr(getattr(item, "obj", None), "is_hypothesis_test", False))


class _CollectOnlyRunner(PytestRunner):
    """Stores what pytest has collected. It is run with `--collect-only`."""

    def __init__(self, importer: Importer) -> None:
        super().__init__(importer, reseed=lambda: None, tests=None)
        self.start_paths: list[str] = []
        self.items: list[pytest.Item] = []
        self.has_errors = False

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Store the paths that pytest started from, the collected items, and whether collecting had errors."""
        self.start_paths = session.config.args
        self.items = session.items
        self.has_errors = bool(session.testsfailed)


def collect_tests(importer: Importer, arguments: Sequence[str], folder: str) -> Collected:
    """List the tests that pytest would run with these arguments, from a folder of the project."""
    runner = _CollectOnlyRunner(importer)
    with settings.preserved(), redirect_stdout(io.StringIO()):
        os.chdir(folder)
        pytest_error = runner.run_pytest([*arguments, "--collect-only"])
        start_paths = {path: os.path.relpath(path, importer.side.root) for path in runner.start_paths}
    return Collected(start_paths, runner.collected_ids, runner.has_errors, pytest_error)


def find_test_entry_points(importer: Importer, file: TestFile) -> tuple[list[str], list[object]]:
    """Collect a test file, and return the names of its modules and conftests, and the objects that pytest would use.

    Those are the tests with their classes, parameters and fixtures, and the hooks. Raise LookupError if
    collecting fails, and Skip if it finds no test.
    """
    runner = _CollectOnlyRunner(importer)
    pytest_error = runner.run_file(TestFile(file.path, file.folder, (*file.arguments, "--collect-only")))
    if pytest_error or runner.has_errors:
        raise LookupError(pytest_error or f"pytest cannot collect {file.path}")
    if not runner.items:
        raise Skip(f"pytest collects no test from {file.path}")
    entry_points: list[object] = []
    for module in runner.modules:
        for name, value in vars(module).items():
            # Hooks, `setup_module` and the like are called by their names alone.
            if name.lower().startswith(("pytest_", "setup", "teardown")):
                entry_points.append(value)
    for item in runner.items:
        entry_points += [getattr(item, "cls", None), *get_test_parameters(item).values(), *list_test_functions(item)]
    return [module.__name__ for module in runner.modules], entry_points
