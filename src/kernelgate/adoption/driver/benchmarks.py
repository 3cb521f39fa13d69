"""Finds the scripts that time the project's operators, and has them run for the sizes of their calls."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from ...execution.schedule import SchedulingHint
from ...execution.worker_slot import WorkerSlot
from ...records.case import OWN_TESTS, Callee, Caller, Case, Operator
from ...records.requests import RunScript, ScriptRun
from ...records.tree import Tree
from ...run.testbed import Testbed
from .batch import interpreter_seconds

_TIMING_FUNCTION = re.compile(rb"\b(do_bench|do_bench_cudagraph|perf_report)\b")
_IMPORTED_MODULE = re.compile(rb"^\s*(?:from|import)\s+([\w.]+)", re.MULTILINE)
# The end of an import path that many operators share. The name before it is the operator's own.
_ENTRY_POINT = re.compile(r"\.(apply|default|forward|__call__)$")


def is_benchmark(file: Path) -> bool:
    """Return whether a file is a script that calls Triton's `do_bench`, by itself or through a module beside it."""
    text = _read(file)
    if file.name.startswith("test_") or file.stem.endswith("_test"):
        return b"perf_report" in text
    is_script = b"__main__" in text or b"perf_report" in text or not (file.parent / "__init__.py").exists()
    neighbours = [file.with_name(f"{name.decode().rpartition('.')[2]}.py") for name in _IMPORTED_MODULE.findall(text)]
    return is_script and any(_TIMING_FUNCTION.search(source) for source in (text, *map(_read, neighbours)))


def find_manifest_entries(root: Path, files: Iterable[Path], library_paths: Collection[str]) -> list[str]:
    """Find the benchmark scripts among `files`, and return the paths to add to the manifest's `benchmarks` list.

    `library_paths` are the modules of the library under test, which never count as scripts. A folder with several
    scripts and none of those modules is listed instead of its scripts.
    """
    scripts_by_folder = defaultdict(list)
    for file in files:
        if file.suffix == ".py" and file.is_relative_to(root):
            path = file.relative_to(root)
            if path.as_posix() not in library_paths and is_benchmark(file):
                scripts_by_folder[path.parent].append(path)
    library_folders = {Path(path).parent for path in library_paths}
    entries = []
    for folder, scripts in sorted(scripts_by_folder.items()):
        if len(scripts) > 1 and folder.parts and folder not in library_folders:
            entries.append(folder)
        else:
            entries += sorted(scripts)
    return [shlex.quote(entry.as_posix()) for entry in entries]


def list_scripts(root: Path, entries: Sequence[str]) -> list[str]:
    """Expand the entries of the manifest's `benchmarks` into one command line for each script that exists."""
    scripts = []
    for entry in entries:
        folder = root / shlex.split(entry)[0]
        if folder.is_dir():
            files = filter(is_benchmark, sorted(folder.glob("*.py")))
            scripts += [shlex.quote(file.relative_to(root).as_posix()) for file in files]
        elif (root / Caller(entry, is_script=True).file).is_file():
            scripts.append(entry)
    return list(dict.fromkeys(scripts))


def mentions_any_operator(root: Path, script: str, kernels: Collection[str]) -> bool:
    """Return whether a script's text holds the name of one of the operators with these import paths."""
    words = set(re.findall(r"\w+", _read(root / Caller(script, is_script=True).file).decode(errors="replace")))
    names = [_ENTRY_POINT.sub("", kernel.partition(":")[2]) for kernel in kernels]
    return any(name.rpartition(".")[2] in words for name in names)


def run_scripts(testbed: Testbed, scripts: Sequence[str], tree: Tree | None = None) -> Iterator[tuple[str, ScriptRun]]:
    """Run benchmark scripts, and yield each with the calls of operators that it made.

    Each has a GPU to itself, since benchmarks are written to fill one.
    """
    known = list(testbed.project.contracts.entries)

    def run(slot: WorkerSlot, script: str) -> tuple[str, ScriptRun]:
        """Run one benchmark script on the worker `slot`, and return the script with its calls and any error."""
        operator = Operator(OWN_TESTS, Callee("runpy:run_path"), None, None)
        case = Case(script, "perf", operator, {}, found_in=Caller(script, is_script=True))
        reply = slot.run(RunScript(case, testbed.seed, known, interpreter_seconds(testbed)), tree)
        return script, reply.answer or ScriptRun([], trouble=reply.result.message)

    return testbed.map_on_workers("running benchmarks", run, scripts, SchedulingHint, alone=testbed.pool.kind.needs_gpu)


def _read(file: Path) -> bytes:
    """Return a file's bytes, which are empty if it cannot be read."""
    try:
        return file.read_bytes()
    except (OSError, ValueError):
        return b""
