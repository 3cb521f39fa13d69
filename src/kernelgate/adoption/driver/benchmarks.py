"""Finds the scripts that time the project's operators, and has them run for the sizes of their calls."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from ...execution.pool import WorkerSlot
from ...execution.schedule import Hint
from ...records.case import OWN_TESTS, Callee, Caller, Case, Operator
from ...records.requests import RunScript, ScriptRun
from ...records.tree import Tree
from ...run.testbed import Testbed
from .batch import interpreter_seconds

_TIMES = re.compile(rb"\b(do_bench|do_bench_cudagraph|perf_report)\b")
_IMPORT = re.compile(rb"^\s*(?:from|import)\s+([\w.]+)", re.MULTILINE)


def is_a_benchmark(file: Path) -> bool:
    """Whether a file is a script that calls `do_bench`, by itself or through a module beside it."""
    text = _read(file)
    if file.name.startswith("test_") or file.stem.endswith("_test"):
        return b"perf_report" in text
    is_a_script = b"__main__" in text or b"perf_report" in text or not (file.parent / "__init__.py").exists()
    neighbours = [file.with_name(f"{name.decode().rpartition('.')[2]}.py") for name in _IMPORT.findall(text)]
    return is_a_script and any(_TIMES.search(each) for each in (text, *map(_read, neighbours)))


def entries_for(root: Path, files: Iterable[Path], library: Collection[str]) -> list[str]:
    """Give the entries of `benchmarks` for the scripts among these files. A folder that has several stands for them."""
    by_folder = defaultdict(list)
    for file in files:
        if file.suffix == ".py" and file.is_relative_to(root):
            path = file.relative_to(root)
            if path.as_posix() not in library and is_a_benchmark(file):
                by_folder[path.parent].append(path)
    library_folders = {Path(path).parent for path in library}
    entries = []
    for folder, paths in sorted(by_folder.items()):
        is_their_own = len(paths) > 1 and folder.parts and folder not in library_folders
        entries += [folder] if is_their_own else sorted(paths)
    return [shlex.quote(entry.as_posix()) for entry in entries]


def scripts_of(root: Path, entries: Sequence[str]) -> list[str]:
    """Give the command line of each script that the manifest's entries stand for."""
    scripts = []
    for entry in entries:
        folder = root / shlex.split(entry)[0]
        if folder.is_dir():
            files = filter(is_a_benchmark, sorted(folder.glob("*.py")))
            scripts += [shlex.quote(file.relative_to(root).as_posix()) for file in files]
        elif (root / Caller(entry, is_script=True).file).is_file():
            scripts.append(entry)
    return list(dict.fromkeys(scripts))


def names_any(root: Path, script: str, kernels: Collection[str]) -> bool:
    """Whether a script's text has the name of one of these operators."""
    words = set(re.findall(r"\w+", _read(root / Caller(script, is_script=True).file).decode(errors="replace")))
    names = [kernel.partition(":")[2].removesuffix(".apply").removesuffix(".default") for kernel in kernels]
    return any(name.rpartition(".")[2] in words for name in names)


def run_scripts(testbed: Testbed, scripts: Sequence[str], tree: Tree | None = None) -> Iterator[tuple[str, ScriptRun]]:
    """Run each script with a device to itself, since benchmarks are written to fill one."""
    known = list(testbed.project.contracts.entries)

    def run(slot: WorkerSlot, script: str) -> tuple[str, ScriptRun]:
        operator = Operator(OWN_TESTS, Callee("runpy:run_path"), None, None)
        case = Case(script, "perf", operator, {}, found_in=Caller(script, is_script=True))
        reply = slot.run(RunScript(case, testbed.seed, known, interpreter_seconds(testbed)), tree)
        return script, reply.answer or ScriptRun([], trouble=reply.result.message)

    return testbed.each("running benchmarks", run, scripts, Hint, alone=testbed.pool.kind.needs_gpu)


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except (OSError, ValueError):
        return b""
