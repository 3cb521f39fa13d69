"""`kernelgate adopt`, from start to end."""

import os
import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ... import backends
from ...errors import UsageError
from ...manifest import project as projects
from ...manifest.test_files import as_case
from ...records.adoption import Collected, SeenCall, is_a_command, is_test_code, joined_lines
from ...records.case import TestFile
from ...records.requests import Collect
from ...run.changed_lines import kernel_lines
from ...run.checking import check
from ...run.options import Options
from ...run.running import OpenRun, open_run
from ...run.sources import source_files
from ...run.testbed import Testbed
from . import benchmarks, summary, writing
from .discovery import Discovery
from .weak_tests import weak_tests


def adopt(options: Options, pytest_arguments: Sequence[str], commands: Sequence[str]) -> int:
    if options.takes_several_models:
        raise UsageError("adopt takes one GPU model; what it adopts then runs on every model")
    root, _ = projects.locate_or_choose(Path.cwd(), options.manifest)
    scripts = [_from_the_root(command, root) for command in commands]
    with open_run(options, begins_empty=True) as run:
        for testbed in run.testbeds():
            before = _text_of(run.project.manifest)
            _Adoption(run, testbed).carry_out(pytest_arguments if pytest_arguments or not scripts else None, scripts)
            is_new = _text_of(run.project.manifest) != before
            run.notes.remarks.append(f"{'Wrote' if is_new else 'Nothing is new for'} {run.project.manifest}.")
    return run.exit_code


class _Adoption:
    def __init__(self, run: OpenRun, testbed: Testbed) -> None:
        self._run, self._discovery = run, Discovery(testbed)

    @property
    def _testbed(self) -> Testbed:
        return self._discovery.testbed

    def carry_out(self, pytest_arguments: Sequence[str] | None, scripts: Sequence[str]) -> None:
        """Adopt the scripts, and unless pytest's arguments are None, the tests that they select."""
        run, discovery = self._run, self._discovery
        if pytest_arguments is not None:
            writing.add_tests(run.project, _collect(self._testbed, pytest_arguments), pytest_arguments)
            self._reload()
        # The files that were adopted before run too, since what is unguarded depends on all of them.
        files = [case for case in run.project.adopted_files if self._testbed.device in case.devices]
        run.extend(files, ())
        run.record(ran.result for _, ran in discovery.run_files(files))
        calls = discovery.calls_of([case.test_file for case in files if case.test_file])
        destroyed = self._add_operators(calls)

        library = {path for ran in discovery.runs.values() for path in ran.used.files if not is_test_code(path)}
        found = benchmarks.entries_for(run.project.root, self._files(), library) if files else []
        writing.add_benchmarks(run.project, [*scripts, *found])
        self._reload()
        calls += discovery.calls_of(discovery.scripts())
        destroyed |= self._add_operators(calls)

        kernels = self._kernels()
        self._add_unguarded(kernels)
        cases = discovery.cases(calls)
        run.record(check(self._testbed, run.extend(cases, set(map(discovery.name_of, calls)))))
        weak = weak_tests(self._testbed, discovery.runs.values())
        run.notes.remarks.extend(
            [
                *(summary.of_tests(discovery.runs) if files else ()),
                *self._operators(calls),
                *summary.of_contracts(destroyed),
                *summary.of_kernels(kernels),
                *summary.of_weak_tests(weak),
            ]
        )

    def _reload(self) -> None:
        project, seed = self._run.project, self._run.options.seed
        project = projects.load(project.root, project.manifest, backends.kinds(), seed=seed, may_be_empty=True)
        self._discovery.move_to(self._run.take_up(project))

    def _add_operators(self, calls: Sequence[SeenCall]) -> dict[str, list[str]]:
        """Write the entries. Another library's operators get them only in a project that has none of its own."""
        project = self._run.project
        by_hand = {case.operator.kernel.path for case in project.cases if not case.is_adopted}
        calls = [call for call in calls if call.is_own] or calls
        new = [call for call in calls if call.kernel not in by_hand and call.kernel not in project.contracts.entries]
        destroyed = writing.add_operators(project, new, self._discovery.choose(new)[1])
        self._reload()
        return destroyed

    def _files(self) -> list[Path]:
        return source_files(self._run.tree, without=self._run.outputs.own_paths)

    def _kernels(self) -> list[summary.Kernel]:
        """List the project's Triton kernels, with what the tests leave out of each."""
        root, runs = self._run.project.root, self._discovery.runs.values()
        if not runs:
            return []
        paths = [file.relative_to(root).as_posix() for file in self._files() if file.is_relative_to(root)]
        ran, kernels = joined_lines(*(each.judged_lines for each in runs)), []
        for (path, name), lines in kernel_lines(root, paths).items():
            missed = [line for line in lines if not line.is_among(ran)]
            if lines and not is_test_code(path):
                kernels.append(summary.Kernel(path, name, missed, is_launched=len(missed) < len(lines)))
        return kernels

    def _add_unguarded(self, kernels: Sequence[summary.Kernel]) -> None:
        """List the files of which the tests launch no kernel. Cases with input makers may, so then none is listed."""
        project, testbed = self._run.project, self._testbed
        if any(not case.test_file for case in project.cases):
            return
        guarded = {kernel.path for kernel in kernels if kernel.is_launched}
        where = "in Triton's interpreter" if testbed.pool.is_interpreted else f"on {testbed.environment.hardware}"
        writing.list_unguarded(project, {kernel.path for kernel in kernels} - guarded, guarded, where)
        self._reload()

    def _operators(self, calls: Sequence[SeenCall]) -> list[str]:
        discovery, by_name = self._discovery, defaultdict(list)
        wanted = discovery.wanted(calls)
        for call in wanted:
            by_name[discovery.name_of(call)].append(call)
        choices, rehearsed = discovery.choose(wanted)
        lines = []
        for name, own in by_name.items():
            chosen = [choice for choice in choices if choice.call.kernel == own[0].kernel]
            lines.append(summary.of_operator(name, own, chosen, rehearsed))
        others = sorted({call.kernel for call in calls} - {call.kernel for call in wanted})
        if others:
            lines.append(f"Passed over, as they have an input maker or belong to another package: {', '.join(others)}")
        return lines


def _collect(testbed: Testbed, arguments: Sequence[str]) -> Collected:
    folder = os.path.relpath(Path.cwd(), testbed.project.root)
    request = Collect(as_case(TestFile(folder), [testbed.device]), testbed.seed, list(arguments), folder)
    [reply] = testbed.each("collecting", lambda slot, _: slot.run(request), [None])
    if not reply.answer or reply.answer.complaint:
        why = reply.answer.complaint if reply.answer else reply.result.message
        raise UsageError(f"pytest could not collect the tests: {why}")
    if not reply.answer.tests and not reply.answer.has_errors:
        raise UsageError(f"pytest finds no test with the arguments {shlex.join(arguments) or 'of its configuration'}")
    return reply.answer


def _from_the_root(command: str, root: Path) -> str:
    """Spell a script's command line as the manifest has it."""
    try:
        words = [command] if Path(command).is_file() else shlex.split(command)
    except (ValueError, OSError) as error:
        raise UsageError(f"--run: {command!r} is not a command line: {error}") from None
    if len(words) > 1 and Path(words[0]).name.startswith("python") and not words[0].endswith(".py"):
        words = words[1:]
    if not is_a_command(shlex.join(words)):
        example = "'train.py --steps 1'"
        raise UsageError(f"--run: expected a Python file with its arguments, such as {example}; got {command!r}")
    name, _, member = words[0].partition("::")
    file = Path(name).resolve()
    if not file.is_file() or not file.is_relative_to(root):
        raise UsageError(f"--run: {name} is not a file in the project, {root}")
    path = file.relative_to(root).as_posix()
    return f"{path}::{member}" if member else shlex.join([path, *words[1:]])


def _text_of(manifest: Path) -> bytes:
    return manifest.read_bytes() if manifest.exists() else b""
