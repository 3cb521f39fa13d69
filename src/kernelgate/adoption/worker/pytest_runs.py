"""The one way in which a project's tests are run: by pytest in this process, with the project's settings and plugins.

What is to be done with the tests is up to a subclass of `Plugin`.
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
from ...harness import settings
from ...harness.blame import begin_another_call
from ...harness.importing import Importer
from ...records.adoption import Collected
from ...records.case import TestFile

# Options of pytest and its plugins that are overruled. kernelgate spreads and times the tests, and writes the reports.
_OVERRULED = {
    **{"numprocesses": 0, "dist": "no", "tx": [], "forked": False, "maxfail": 0, "usepdb": False},
    **{"no_cov": True, "cov_fail_under": None, "xmlpath": None, "htmlpath": None},
    # Its alarm would be charged for compiling and for sharing the device. kernelgate has limits of its own.
    "timeout": 0,
    # Other processes share the GPU, so a benchmark is called once and not timed.
    **{"benchmark_disable": True, "benchmark_enable": False, "benchmark_autosave": False, "benchmark_json": None},
    **{"capture": "no", "tbstyle": "short"},
}


class Plugin:
    """Lets pytest collect one file, and run some of its tests. With None for `tests`, it runs them all."""

    def __init__(self, importer: Importer, reseed: Callable[[], None], tests: Collection[str] | None) -> None:
        self.importer, self._reseed, self._tests = importer, reseed, tests
        # The ids of the tests that the project's settings select: all of them, unless some were asked for.
        self.collected: list[str] = []
        # The test modules and conftests.
        self.modules: set[ModuleType] = set()
        # What stopped pytest before it came to the file.
        self.error: BaseException | None = None
        self._file: Path | None = None

    def run(self, file: TestFile) -> str:
        """Run pytest on a file. Give what it complained of, if it refused its arguments or settings."""
        self._file = self.importer.side.root / file.path
        self.importer.forget_namesakes(self._file.parent)
        names_its_tests = any(argument.startswith(f"{file.path}::") for argument in file.arguments)
        # Only in a folder does pytest heed `collect_ignore`, `--ignore` and the like.
        start = [] if names_its_tests else [f"./{file.folder or file.path}"]
        return self.run_with([*start, *file.arguments])

    def run_with(self, arguments: Sequence[str]) -> str:
        with settings.preserved(), tempfile.TemporaryDirectory() as scratch:
            os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = scratch
            if self.importer.side.is_a_copy:
                os.environ["PYTHONPATH"] = self.importer.side.import_path_for_children()
            own = ["-s", "-qq", "-o", f"cache_dir={scratch}"]
            try:
                with redirect_stderr(_Copying(sys.stderr)) as errors:
                    status = pytest.main([*arguments, *own], plugins=[self])
            finally:  # a traceback would keep the test's tensors alive
                for name in ("last_exc", "last_value", "last_traceback"):
                    vars(sys).pop(name, None)
        if interruption.has_come():  # pytest takes it for the end of its own session
            raise KeyboardInterrupt
        if status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR) or self.error:
            return errors.getvalue().strip()[-2000:] or repr(self.error)
        return ""

    def id_of(self, node: pytest.Item | pytest.Collector) -> str:
        """Name a test from the project's root, which need not be pytest's."""
        _, separator, name = node.nodeid.partition("::")
        return os.path.relpath(node.path, self.importer.side.root) + separator + name

    def before_test(self, item: pytest.Item) -> None:
        """Give each test what it would have in a process of its own: its modules' settings, and the same seed."""
        self.importer.repeat_effects(getattr(getattr(item, "module", None), "__name__", ""), for_its_tests=True)
        self._reseed()

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_parse(self) -> Generator[None, Any, Any]:
        try:
            return (yield)
        except Exception as error:  # from a conftest's imports, or an option whose plugin is missing
            self.error = error.__cause__ or error
            raise

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, None, None]:
        vars(early_config.known_args_namespace).update(_OVERRULED)  # pytest-cov starts this early
        yield

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        vars(config.option).update(_OVERRULED)
        if getattr(config.option, "hypothesis_seed", 0) is None:  # so that a gate's two sides draw the same examples
            config.option.hypothesis_seed = "0"
        # It would take the worker's own handler away when pytest ends, and crashes would then name no line.
        config.pluginmanager.set_blocked("faulthandler")
        return (yield)

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.error = excinfo.value.__cause__ or excinfo.value

    def pytest_plugin_registered(self, plugin: object) -> None:
        if isinstance(plugin, ModuleType) and plugin.__name__.endswith("conftest"):
            self.modules.add(plugin)
            self.importer.repeat_effects(plugin.__name__, for_its_tests=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return True if self._file and not self._file.is_relative_to(collection_path) else None

    def pytest_collectstart(self) -> None:
        begin_another_call()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None, None, None]:
        """Spare pytest making items for the parametrisations that are not wanted, of which there may be thousands."""
        yield
        names = {test.partition("[")[0].rpartition("::")[2] for test in self._tests or ()}
        ids = {test.partition("[")[2].removesuffix("]") for test in self._tests or ()}
        if metafunc.definition.name in names:
            # If a plugin changes the ids later, none matches here, and all are kept.
            metafunc._calls = [call for call in metafunc._calls if call.id in ids] or metafunc._calls
        elif names and all(name.isidentifier() for name in names):
            del metafunc._calls[1:]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        every = list(items)
        yield
        self.modules |= {item.module for item in every if isinstance(item, pytest.Function) and item.module}
        self.collected = [self.id_of(item) for item in items]
        if self._tests is not None:
            # A test that is asked for by name runs although a marker in `addopts` leaves it out.
            wanted = set(self._tests)
            items[:] = [item for item in dict.fromkeys([*items, *every]) if self.id_of(item) in wanted]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self.before_test(item)


class _Copying(io.StringIO):
    """Keeps what is written to a stream, and passes it on."""

    def __init__(self, stream: Any) -> None:
        super().__init__()
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(text)
        return super().write(text)

    def fileno(self) -> int:
        return int(self._stream.fileno())


def functions_of(item: pytest.Item) -> list[Any]:
    """Give a test's function and those of its fixtures."""
    fixtures = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {}).values()
    functions = [definition.func for definitions in fixtures for definition in definitions]
    return [function for function in (getattr(item, "obj", None), *functions) if function]


def parameters_of(item: pytest.Item) -> dict[str, Any]:
    return dict(getattr(getattr(item, "callspec", None), "params", {}))


def is_drawn_by_hypothesis(item: pytest.Item) -> bool:
    """Whether a test's calls depend on how its earlier ones went, so that a number cannot name one."""
    return bool(getattr(getattr(item, "obj", None), "is_hypothesis_test", False))


class _Listing(Plugin):
    def __init__(self, importer: Importer) -> None:
        super().__init__(importer, lambda: None, None)
        self.starts: list[str] = []
        self.items: list[pytest.Item] = []
        self.has_errors = False

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.starts, self.items, self.has_errors = session.config.args, session.items, bool(session.testsfailed)


def collect(importer: Importer, arguments: Sequence[str], folder: str) -> Collected:
    """List the tests that pytest would run with these arguments, from a folder of the project."""
    listing = _Listing(importer)
    with settings.preserved(), redirect_stdout(io.StringIO()):
        os.chdir(folder)
        complaint = listing.run_with([*arguments, "--collect-only"])
        starts = {start: os.path.relpath(start, importer.side.root) for start in listing.starts}
    return Collected(starts, listing.collected, listing.has_errors, complaint)


def roots_of(importer: Importer, file: TestFile) -> tuple[list[str], list[object]]:
    """Give the modules of a file's tests and conftests, and all that pytest would start them from."""
    listing = _Listing(importer)
    complaint = listing.run(TestFile(file.path, file.folder, (*file.arguments, "--collect-only")))
    if complaint or listing.has_errors or not listing.items:
        raise LookupError(complaint or f"pytest collects no test from {file.path}")
    # Hooks, `setup_module` and the like are called by their names alone.
    named = [each for module in listing.modules for each in vars(module).items()]
    roots: list[object] = [value for name, value in named if name.lower().startswith(("pytest_", "setup", "teardown"))]
    for item in listing.items:
        roots += [getattr(item, "cls", None), *parameters_of(item).values(), *functions_of(item)]
    return [module.__name__ for module in listing.modules], roots
