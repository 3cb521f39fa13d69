"""Runs one of the project's benchmarks or programs under a watcher. It times nothing, and writes nothing there."""

import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

from msgspec.structs import replace

from ...backends.triton import benchmarks, interpreter
from ...backends.triton.interpreter import budget
from ...harness import blame, settings
from ...harness.importing import Importer
from ...harness.sides import file_of
from ...measure.recording import Recorder
from ...records.adoption import joined_lines
from ...records.case import Caller
from ...records.requests import RunScript, ScriptRun
from .callees import Directory
from .calls import CallLog
from .overlay import writes_diverted
from .rewriting import rewritten_module
from .usage import UsageLog
from .watcher import Watcher


def list_calls(
    request: RunScript, importer: Importer, recorder: Recorder, usage: UsageLog, reseed: Callable[[], None]
) -> ScriptRun:
    """Run a script to its end. The calls that it has made count although it then fails."""
    script, trouble = request.case.caller, ""
    directory = Directory(importer, request.known, script.file)
    with ExitStack() as entered:
        for context in (usage.noting(), settings.preserved(), blame.during(circumstance=f"in {script.name}")):
            entered.enter_context(context)
        if interpreter.is_installed():
            entered.enter_context(budget.limited_to(request.interpreter_seconds))
        tally = entered.enter_context(benchmarks.calling_once())
        log = CallLog(directory, lambda: replace(script, earlier_benchmarks=tally.benchmarks), recorder.take_lines)
        watcher = Watcher(directory, log, looks_deep=True)
        reseed()
        with blame.acting("kernel"):
            try:
                run_script(script, importer, watcher, tally)
            except (Exception, SystemExit) as error:
                trouble = str(error) if isinstance(error, blame.Skip) else blame.describe(error)
    interpreter.log.unfaithful = None
    log.gather_lines()
    # A script is not imported, so nothing says which of this process's modules are its own.
    used = usage.of([name for name, module in list(sys.modules.items()) if file_of(module)], {})
    used = replace(used, files={*used.files, script.file}, lines=joined_lines(used.lines, log.lines))
    return ScriptRun([replace(call, lines={}) for call in log.seen(watcher.outermost)], used, trouble)


def run_script(script: Caller, importer: Importer, watcher: Watcher, tally: benchmarks.Tally) -> None:
    """Run a script as `__main__`, and then any `perf_report` that it only defines. `tally` is of `calling_once`."""
    file = Path(script.file).resolve()
    is_a_test_file = file.name.startswith("test_") or file.stem.endswith("_test")  # whose `__main__` runs its tests
    module = ModuleType(f"_{file.stem}_" if script.member or is_a_test_file else "__main__")
    module.__file__ = str(file)
    arguments = [] if script.member else shlex.split(script.name)[1:]
    importer.forget_namesakes(file.parent)
    with (
        patch.object(sys, "argv", [script.file, *arguments]),
        patch.object(sys, "path", [str(file.parent), *sys.path]),
        _as_module(module),
        writes_diverted(Path.cwd()),
        watcher.watching(),
    ):
        try:
            exec(rewritten_module(str(file)), vars(module))
        except SystemExit as leaving:
            if leaving.code:
                raise
        if script.member:
            getattr(module, script.member).run()
        elif not tally.has_swept:
            for sweep in filter(benchmarks.is_a_sweep, list(vars(module).values())):
                sweep.run()


@contextmanager
def _as_module(module: ModuleType) -> Iterator[None]:
    earlier, sys.modules[module.__name__] = sys.modules.get(module.__name__), module
    try:
        yield
    finally:
        sys.modules[module.__name__] = earlier or module
