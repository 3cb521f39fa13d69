"""Adds to the manifest what `adopt` has found, as far as the manifest lacks it."""

import glob
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from ...errors import UsageError
from ...manifest.appending import ManifestEditor
from ...manifest.contracts import choose_operator_name
from ...manifest.project import Project
from ...records.adoption import Collected, Rehearsal, SeenCall
from ...records.case import OWN_TESTS
from .cases import Rehearsals

# These options of pytest say how one run is to go, and not which tests are meant.
_OPTIONS_OF_ONE_RUN = ("-x", "-s", "-q", "-qq", "-v", "-vv", "--exitfirst", "--quiet", "--verbose", "--lf", "--ff")
_UNGUARDED_REASON = "no adopted test runs these kernels and passes"


def add_tests(project: Project, collected: Collected, arguments: Sequence[str]) -> None:
    """Add the files and folders that a pytest command line names to the manifest's `tests` list, and save it.

    `collected` is what pytest found with these `arguments`. Each new entry keeps the arguments that select tests, such
    as `-k`, and is marked so that cases are derived from its tests.
    """
    options = [word for word in arguments if word not in collected.starts and word not in _OPTIONS_OF_ONE_RUN]
    node_ids_by_path: dict[str, list[str]] = {}
    for start in collected.starts.values():
        path, _, test = start.partition("::")
        if Path(path).parts[:1] == ("..",):
            raise UsageError(f"{path} lies outside the project, {project.root}")
        node_ids_by_path.setdefault(path, [])
        if test:
            node_ids_by_path[path].append(start)

    adopted = {(case.test_file.path, case.test_file.arguments) for case in project.adopted_files if case.test_file}
    files = {test.partition("::")[0] for test in collected.tests}
    entries = []
    for path, node_ids in node_ids_by_path.items():
        its_arguments = (*node_ids, *options)
        its_files = {(file, its_arguments) for file in files if Path(file).is_relative_to(path)}
        if its_files and its_files <= adopted:
            continue
        entry: dict[str, object] = {"path": glob.escape(path), "adopt": True}
        if its_arguments:
            entry["args"] = list(its_arguments)
        entries.append(entry)
    appendix = ManifestEditor(project)
    appendix.extend("tests", entries)
    appendix.save()


def add_benchmarks(project: Project, entries: Sequence[str]) -> None:
    """Add entries to the manifest's `benchmarks`, except the scripts whose folder is listed already."""
    folders = [Path(shlex.split(entry)[0]) for entry in project.benchmarks]
    appendix = ManifestEditor(project)
    appendix.extend("benchmarks", [entry for entry in entries if Path(shlex.split(entry)[0]).parent not in folders])
    appendix.save()


def add_operators(project: Project, calls: Sequence[SeenCall], rehearsals: Rehearsals) -> dict[str, list[str]]:
    """Add to the manifest each operator that these recorded calls use and that it does not list yet.

    `rehearsals` says which arguments each call writes. Return, by operator name, the arguments that it overwrites and
    no test reads afterwards.
    """
    names = {OWN_TESTS, *(case.operator.name for case in project.cases)}
    names |= set(map(project.contracts.name_of, project.contracts.entries))
    rehearsals_by_kernel: dict[str, list[Rehearsal]] = {call.kernel: [] for call in calls}
    for call in calls:
        rehearsal = rehearsals.get(call.key)
        if isinstance(rehearsal, Rehearsal):
            rehearsals_by_kernel[call.kernel].append(rehearsal)

    appendix = ManifestEditor(project)
    destroyed = {}
    for kernel, its_rehearsals in rehearsals_by_kernel.items():
        if kernel in project.contracts.entries:
            continue
        name = choose_operator_name(kernel, names)
        names.add(name)
        mutates = {argument for rehearsal in its_rehearsals for argument in rehearsal.written}
        destroys = {argument for rehearsal in its_rehearsals for argument in rehearsal.overwritten} - mutates
        appendix.add_operator(name, {"kernel": kernel, "mutates": sorted(mutates), "destroys": sorted(destroys)})
        if destroys:
            destroyed[name] = sorted(destroys)
    # Benchmarks are run without pytest, whose settings may be all that names these folders.
    folders = {call.caller.import_folder for call in calls} - {"", *project.pythonpath}
    appendix.extend("pythonpath", sorted(folders))
    appendix.save()
    return destroyed


def update_unguarded(project: Project, unguarded: Collection[str], guarded: Collection[str], where: str) -> None:
    """Update the manifest's `[[unguarded]]` list of the files whose kernels no passing test runs.

    The `unguarded` files are added, with a reason that ends in `where`, such as "in Triton's interpreter". The
    `guarded` files are removed, if an earlier `kernelgate adopt` listed them.
    """
    appendix = ManifestEditor(project)
    appendix.remove_unguarded([glob.escape(path) for path in guarded], _UNGUARDED_REASON)
    new = set(unguarded) - project.files_matching(project.unguarded, unguarded)
    if new:
        appendix.add_unguarded([glob.escape(path) for path in sorted(new)], f"{_UNGUARDED_REASON} {where}")
    appendix.save()
