"""Carries out `kernelgate adopt`: runs a project's tests, writes its manifest, and says what is guarded."""

import os
import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ... import backends
from ...errors import UsageError
from ...manifest import project as projects
from ...manifest.test_files import as_case
from ...records.adoption import Collected, SeenCall, is_script_command, is_test_code, union_of_lines
from ...records.case import TestFile
from ...records.notes import Note, Topic
from ...records.requests import CollectTests
from ...run.changed_lines import list_kernel_lines
from ...run.checking import check_pending_cases
from ...run.command_options import AdoptOptions
from ...run.running import OpenRun, open_run
from ...run.sources import source_files
from ...run.testbed import Testbed
from . import benchmarks, summary, writing
from .discovery import Discovery
from .weak_tests import find_weak_tests


def adopt(options: AdoptOptions) -> int:
    """Carry out `kernelgate adopt`, which derives kernel checks from a project's tests, and return the exit code.

    It runs the tests that pytest's arguments select and the scripts that --run names, adds them and the operators that
    they call to the manifest, and reports what is now checked.
    """
    if options.takes_several_models:
        raise UsageError("adopt takes one GPU model; what it adopts then runs on every model")
    root, _ = projects.locate_or_choose(Path.cwd(), options.manifest)
    scripts = [_normalise_command(command, root) for command in options.programs]
    with open_run(options, begins_empty=True) as run:
        for testbed in run.testbeds():
            before = _read_manifest(run.project.manifest)
            adoption = _Adoption(run, testbed)
            if options.pytest_arguments or not scripts:
                adoption.add_tests(options.pytest_arguments)
            adoption.run_and_summarise(scripts)
            is_changed = _read_manifest(run.project.manifest) != before
            outcome = "Wrote" if is_changed else "Nothing is new for"
            run.notes.remarks.append(Note(Topic.SUMMARY, f"{outcome} {run.project.manifest}."))
    return run.exit_code


class _Adoption:
    """The steps of `adopt`. Each that writes to the manifest loads it again, so that the next one sees the entries."""

    def __init__(self, run: OpenRun, testbed: Testbed) -> None:
        self._run = run
        self._discovery = Discovery(testbed)

    @property
    def _testbed(self) -> Testbed:
        """Return the testbed, meaning the worker pool, device and cases, for the manifest as it was last loaded."""
        return self._discovery.testbed

    def add_tests(self, pytest_arguments: Sequence[str]) -> None:
        """Add to the manifest the test files and folders that these arguments of pytest select."""
        writing.add_tests(self._run.project, _collect_tests(self._testbed, pytest_arguments), pytest_arguments)
        self._reload_manifest()

    def run_and_summarise(self, scripts: Sequence[str]) -> None:
        """Run the manifest's adopted tests and these scripts, add the operators that they call to it, and check those.

        The run's report gets a summary of what is covered and what is not, and of the tests that miss wrong results.
        """
        run, discovery = self._run, self._discovery
        # The files that were adopted before run too, since what is unguarded depends on all of them.
        files = [case for case in run.project.adopted_files if self._testbed.device in case.devices]
        run.add_cases(files, ())
        run.record(ran.result for _, ran in discovery.run_files(files))
        calls = discovery.get_calls([case.test_file for case in files if case.test_file])
        destroyed = self._add_operators(calls)

        writing.add_benchmarks(run.project, [*scripts, *self._find_benchmarks()])
        self._reload_manifest()
        calls += discovery.get_calls(discovery.list_scripts())
        destroyed |= self._add_operators(calls)

        coverages = self._measure_kernel_coverage()
        self._add_unguarded(coverages)
        cases = run.add_cases(discovery.make_cases(calls), set(map(discovery.get_operator_name, calls)))
        run.record(check_pending_cases(self._testbed, cases))
        weak_tests = find_weak_tests(self._testbed, discovery.runs.values())

        notes = list(summary.describe_tests(discovery.runs)) if files else []
        notes += self._describe_operators(calls)
        notes += summary.describe_destroyed_arguments(destroyed)
        notes += summary.describe_kernel_coverage(coverages)
        notes += summary.describe_weak_tests(weak_tests)
        run.notes.remarks.extend(notes)

    def _reload_manifest(self) -> None:
        """Load the manifest again, and go on with what it now says."""
        project, seed = self._run.project, self._run.options.seed
        project = projects.load(project.root, project.manifest, backends.device_kinds(), seed=seed, may_be_empty=True)
        self._discovery.switch_testbed(self._run.switch_project(project))

    def _find_benchmarks(self) -> list[str]:
        """Return manifest entries for the project's benchmark scripts, or none if no test file has run."""
        runs = self._discovery.runs.values()
        if not runs:
            return []
        library_paths = {path for ran in runs for path in ran.used.files if not is_test_code(path)}
        return benchmarks.find_manifest_entries(self._run.project.root, self._list_source_files(), library_paths)

    def _add_operators(self, calls: Sequence[SeenCall]) -> dict[str, list[str]]:
        """Add to the manifest each operator that these recorded calls use and that it does not list yet.

        Return, by operator name, the arguments that it overwrites and no test reads afterwards. Another library's
        operators are added only in a project that has none of its own.
        """
        project = self._run.project
        with_input_maker = {case.operator.kernel.path for case in project.cases if not case.is_adopted}
        known = with_input_maker.union(project.contracts.entries)
        calls = [call for call in calls if call.is_own] or calls
        new = [call for call in calls if call.kernel not in known]
        _, rehearsals = self._discovery.select_and_rehearse(new)
        destroyed = writing.add_operators(project, new, rehearsals)
        self._reload_manifest()
        return destroyed

    def _list_source_files(self) -> list[Path]:
        """List the project's files, without those that this run writes."""
        return source_files(self._run.tree, without=self._run.outputs.own_paths)

    def _measure_kernel_coverage(self) -> list[summary.KernelCoverage]:
        """List the project's Triton kernels, each with the statements that no passing test has run."""
        root, runs = self._run.project.root, self._discovery.runs.values()
        if not runs:
            return []
        paths = [file.relative_to(root).as_posix() for file in self._list_source_files() if file.is_relative_to(root)]
        lines_run = union_of_lines(*(ran.judged_lines for ran in runs))
        coverages = []
        for (path, name), lines in list_kernel_lines(root, paths).items():
            missed = [line for line in lines if not line.is_among(lines_run)]
            if lines and not is_test_code(path):
                coverages.append(summary.KernelCoverage(path, name, missed, is_launched=len(missed) < len(lines)))
        return coverages

    def _add_unguarded(self, coverages: Sequence[summary.KernelCoverage]) -> None:
        """Update the manifest's `[[unguarded]]` list of the files in which no passing test runs any kernel.

        `coverages` says how much of each kernel the tests run. Nothing is written if the manifest declares cases other
        than test files, since those may launch the kernels.
        """
        project, testbed = self._run.project, self._testbed
        if any(not case.test_file for case in project.cases):
            return
        guarded = {kernel.path for kernel in coverages if kernel.is_launched}
        where = "in Triton's interpreter" if testbed.pool.is_interpreted else f"on {testbed.environment.hardware}"
        writing.update_unguarded(project, {kernel.path for kernel in coverages} - guarded, guarded, where)
        self._reload_manifest()

    def _describe_operators(self, calls: Sequence[SeenCall]) -> list[Note]:
        """Return a report note for each called operator, saying how many of its calls are checked and timed.

        A last note names the operators that were left out, because the manifest gives them their own input function or
        they belong to another package.
        """
        discovery = self._discovery
        adopted = discovery.filter_calls(calls)
        calls_by_op = defaultdict(list)
        for call in adopted:
            calls_by_op[discovery.get_operator_name(call)].append(call)
        selection, rehearsals = discovery.select_and_rehearse(adopted)
        notes = []
        for op, its_calls in calls_by_op.items():
            its_selection = [selected for selected in selection if selected.call.kernel == its_calls[0].kernel]
            notes.append(summary.describe_operator(op, its_calls, its_selection, rehearsals))
        others = sorted({call.kernel for call in calls} - {call.kernel for call in adopted})
        if others:
            text = f"Passed over, as they have an input maker or belong to another package: {', '.join(others)}"
            notes.append(Note(Topic.PASSED_OVER, text))
        return notes


def _collect_tests(testbed: Testbed, arguments: Sequence[str]) -> Collected:
    """Have a worker collect the tests that pytest's arguments select. Raise a usage error if it fails or finds none."""
    folder = os.path.relpath(Path.cwd(), testbed.project.root)
    request = CollectTests(as_case(TestFile(folder), [testbed.device]), testbed.seed, list(arguments), folder)
    [reply] = testbed.map_on_workers("collecting", lambda slot, _: slot.run(request), [None])
    if not reply.answer or reply.answer.complaint:
        why = reply.answer.complaint if reply.answer else reply.result.message
        raise UsageError(f"pytest could not collect the tests: {why}")
    if not reply.answer.tests and not reply.answer.has_errors:
        raise UsageError(f"pytest finds no test with the arguments {shlex.join(arguments) or 'of its configuration'}")
    return reply.answer


def _normalise_command(command: str, root: Path) -> str:
    """Rewrite a `--run` command line for the manifest: without `python`, and with the script's path from the root."""
    try:
        words = [command] if Path(command).is_file() else shlex.split(command)
    except (ValueError, OSError) as error:
        raise UsageError(f"--run: {command!r} is not a command line: {error}") from None
    if len(words) > 1 and Path(words[0]).name.startswith("python") and not words[0].endswith(".py"):
        words = words[1:]
    if not is_script_command(shlex.join(words)):
        example = "'train.py --steps 1'"
        raise UsageError(f"--run: expected a Python file with its arguments, such as {example}; got {command!r}")
    name, _, member = words[0].partition("::")
    file = Path(name).resolve()
    if not file.is_file() or not file.is_relative_to(root):
        raise UsageError(f"--run: {name} is not a file in the project, {root}")
    path = file.relative_to(root).as_posix()
    return f"{path}::{member}" if member else shlex.join([path, *words[1:]])


def _read_manifest(manifest: Path) -> bytes:
    """Return the manifest's bytes, which are empty if it does not exist yet."""
    return manifest.read_bytes() if manifest.exists() else b""
