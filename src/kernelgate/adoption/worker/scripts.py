"""Runs one of the project's benchmarks or programs under a call watcher, without timing it or letting it write."""

import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType

from msgspec.structs import replace

from ...backends.triton import benchmarks, interpreter
from ...backends.triton.interpreter import budget
from ...harness import blame, settings
from ...harness.importing import Importer
from ...harness.sides import file_of
from ...measure.recording import Recorder
from ...patching import patched
from ...records.adoption import union_of_lines
from ...records.case import Caller
from ...records.requests import RunScript, ScriptRun
from .callees import CalleeIndex
from .calls import CallLog
from .overlay import redirect_writes
from .rewriting import compile_rewritten_module
from .usage import UsageLog
from .watcher import CallWatcher


def record_script_calls(
    request: RunScript, importer: Importer, recorder: Recorder, usage: UsageLog, reseed: Callable[[], None]
) -> ScriptRun:
    """Run the requested script, and return the operator calls that it made, the files that it used, and any error.

    Calls made before a failure count. `importer` imports the project's code, `recorder` collects the lines that run,
    `usage` logs the files that are imported or read, and `reseed` resets the random generators.
    """
    script = request.case.caller
    callees = CalleeIndex(importer, request.known, script.file)
    failure = ""
    with ExitStack() as stack:
        stack.enter_context(usage.record_opened_files())
        stack.enter_context(settings.preserved())
        stack.enter_context(blame.error_context(circumstance=f"in {script.name}"))
        if interpreter.is_installed():
            stack.enter_context(budget.limited_to(request.interpreter_seconds))
        tally = stack.enter_context(benchmarks.calling_once())
        log = CallLog(callees, lambda: replace(script, earlier_benchmarks=tally.benchmarks), recorder.take_lines)
        watcher = CallWatcher(callees, log, rewrites_all_code=True)
        reseed()
        with blame.running_code_of("kernel"):
            try:
                run_script(script, importer, watcher, tally)
            except (Exception, SystemExit) as error:
                failure = str(error) if isinstance(error, blame.Skip) else blame.describe_exception(error)
    interpreter.log.unsupported_reason = None
    log.flush_lines()
    # A script is not imported, so nothing says which of this process's modules are its own.
    used = usage.summarise([name for name, module in list(sys.modules.items()) if file_of(module)], {})
    used = replace(used, files={*used.files, script.file}, lines=union_of_lines(used.lines, log.all_lines))
    calls = [replace(call, lines={}) for call in log.list_operator_calls(watcher.outermost_calls)]
    return ScriptRun(calls, used, failure)


def run_script(script: Caller, importer: Importer, watcher: CallWatcher, tally: benchmarks.BenchmarkProgress) -> None:
    """Run a script under a watcher, and then any Triton `perf_report` that it defines but does not run.

    If `script` names one `perf_report`, only that one is run. `tally` counts the benchmarks that have run so far.
    """
    file = Path(script.file).resolve()
    is_test_file = file.name.startswith("test_") or file.stem.endswith("_test")  # whose `__main__` runs its tests
    module = ModuleType(f"_{file.stem}_" if script.member or is_test_file else "__main__")
    module.__file__ = str(file)
    arguments = [] if script.member else shlex.split(script.name)[1:]
    importer.unload_shadowing_modules(file.parent)
    with (
        patched(sys, argv=[script.file, *arguments], path=[str(file.parent), *sys.path]),
        _register_module(module),
        redirect_writes(Path.cwd()),
        watcher.watch(),
    ):
        try:
            exec(compile_rewritten_module(str(file)), vars(module))
        except SystemExit as system_exit:
            if system_exit.code:
                raise
        if script.member:
            getattr(module, script.member).run()
        elif not tally.has_run_perf_report:
            for perf_report in filter(benchmarks.is_perf_report, list(vars(module).values())):
                perf_report.run()


@contextmanager
def _register_module(module: ModuleType) -> Iterator[None]:
    """Put a module into `sys.modules`. After the block, restore the module that had its name, if there was one."""
    previous = sys.modules.get(module.__name__)
    sys.modules[module.__name__] = module
    try:
        yield
    finally:
        sys.modules[module.__name__] = previous or module
