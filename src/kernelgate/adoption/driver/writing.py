"""Adds to the manifest what `adopt` has found, as far as the manifest lacks it."""

import glob
import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ...errors import UsageError
from ...manifest.appending import Appendix
from ...manifest.contracts import name_for
from ...manifest.project import Project
from ...records.adoption import Collected, Rehearsal, SeenCall
from ...records.case import OWN_TESTS
from .cases import Rehearsed

# They say how one run is to go, and not which tests are meant.
_OF_ONE_RUN = ("-x", "-s", "-q", "-qq", "-v", "-vv", "--exitfirst", "--quiet", "--verbose", "--lf", "--ff")
_NOT_RUN = "no adopted test runs these kernels and passes"


def add_tests(project: Project, collected: Collected, arguments: Sequence[str]) -> None:
    """Adopt the files and folders that pytest starts from, with the rest of its arguments."""
    others = [word for word in arguments if word not in collected.starts and word not in _OF_ONE_RUN]
    node_ids: dict[str, list[str]] = defaultdict(list)
    for start in collected.starts.values():
        path, _, test = start.partition("::")
        if Path(path).parts[:1] == ("..",):
            raise UsageError(f"{path} lies outside the project, {project.root}")
        node_ids[path] += [start] if test else []
    adopted = {(case.test_file.path, case.test_file.arguments) for case in project.adopted_files if case.test_file}
    files = {test.partition("::")[0] for test in collected.tests}
    entries = []
    for path, tests in node_ids.items():
        words = (*tests, *others)
        inside = {(file, words) for file in files if Path(file).is_relative_to(path)}
        if not inside or not inside <= adopted:
            entry = {"path": glob.escape(path), "adopt": True}
            entries.append(entry | {"args": list(words)} if words else entry)
    appendix = Appendix(project)
    appendix.extend("tests", entries)
    appendix.save()


def add_benchmarks(project: Project, entries: Sequence[str]) -> None:
    folders = [Path(shlex.split(entry)[0]) for entry in project.benchmarks]
    appendix = Appendix(project)
    appendix.extend("benchmarks", [entry for entry in entries if Path(shlex.split(entry)[0]).parent not in folders])
    appendix.save()


def add_operators(
    project: Project, calls: Sequence[SeenCall], rehearsed: Mapping[str, Rehearsed]
) -> dict[str, list[str]]:
    """Write an entry for each operator that has none. Give, by name, what the new entries allow to be destroyed."""
    names = {OWN_TESTS, *(case.operator.name for case in project.cases)}
    names |= set(map(project.contracts.name_of, project.contracts.entries))
    rehearsals: dict[str, list[Rehearsal]] = defaultdict(list)
    for call in calls:
        rehearsal = rehearsed.get(call.key)
        rehearsals[call.kernel] += [rehearsal] if isinstance(rehearsal, Rehearsal) else []
    appendix, destroyed = Appendix(project), {}
    for kernel, own in rehearsals.items():
        if kernel in project.contracts.entries:
            continue
        name = name_for(kernel, names)
        names.add(name)
        mutates = sorted({argument for rehearsal in own for argument in rehearsal.written})
        destroyed[name] = sorted({argument for rehearsal in own for argument in rehearsal.overwritten} - set(mutates))
        appendix.add_operator(name, {"kernel": kernel, "mutates": mutates, "destroys": destroyed[name]})
    # Benchmarks are run without pytest, whose settings may be all that names these.
    folders = {call.caller.import_folder for call in calls} - {"", *project.pythonpath}
    appendix.extend("pythonpath", sorted(folders))
    appendix.save()
    return {name: arguments for name, arguments in destroyed.items() if arguments}


def list_unguarded(project: Project, unguarded: Collection[str], guarded: Collection[str], where: str) -> None:
    """List files as unguarded, and take off those that an earlier adoption listed and tests now run."""
    appendix = Appendix(project)
    appendix.remove_unguarded([glob.escape(path) for path in guarded], _NOT_RUN)
    new = set(unguarded) - project.files_matching(project.unguarded, unguarded)
    if new:
        appendix.add_unguarded([glob.escape(path) for path in sorted(new)], f"{_NOT_RUN} {where}")
    appendix.save()
