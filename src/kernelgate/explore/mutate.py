"""`kernelgate mutate`, from start to end."""

import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from .. import git
from ..adoption.driver.discovery import Discovery, add_adopted_cases
from ..errors import UsageError
from ..judging.run import gaps_of_mutants, mutation_score
from ..manifest.equivalents import FILE_NAME, equivalent_mutants
from ..manifest.project import Project
from ..records.coverage import MUTANTS_FORMAT, Mutant, Mutants, Mutation
from ..records.plan import ChangedLine
from ..records.result import Reason
from ..run.changed_lines import changed_lines
from ..run.checking import check
from ..run.covering import is_callable_often
from ..run.options import Options
from ..run.running import open_run
from ..store import files
from .hunt import Hunt


def mutate(options: Options) -> int:
    if options.resume or options.takes_several_models:
        raise UsageError("mutate takes neither --resume nor several GPU models")
    mutants: list[Mutant] = []
    enough = defaultdict(list)
    # Read first, as the run clears the folder that the file may be in.
    filters = [_among_the_survivors(options.survivors)] if options.survivors else []
    with open_run(options) as run:
        if options.base:
            run.plan.lines = _lines_to_mutate(run.project, options)
            filters.append(_is_on(run.plan.lines))
        excuses = equivalent_mutants(run.project.manifest)
        for testbed in run.testbeds():
            add_adopted_cases(run, Discovery(testbed))
            cases = list(filter(is_callable_often, testbed.cases))
            testbed.owed.intersection_update(case.id for case in cases)
            run.record(check(testbed, cases))
            hunt = Hunt(testbed, [case for case in cases if testbed.results[case.id].verdict == "passed"], excuses)
            mutants = hunt.mutants(lambda mutation: all(keeps(mutation) for keeps in filters))
            for case in hunt.enough_cases():
                enough[case.operator.name].append(case.id)
        files.write(run.outputs.folder / "mutants.json", files.encode(Mutants(MUTANTS_FORMAT, mutants, enough)))
        run.notes.remarks.extend(_summary(mutants, enough, excuses))
        run.notes.gaps.extend(gaps_of_mutants(mutants, options.min_score, is_filtered=bool(filters)))
    return run.exit_code


def _lines_to_mutate(project: Project, options: Options) -> list[ChangedLine]:
    """List the lines of kernels that differ from the merge base. Each must be run, or no mutant of it is judged."""
    top, commit = git.top_level(project.root), git.merge_base(project.root, options.base)
    paths = [os.path.relpath(top / name, project.root) for name in git.changed_files(top, commit)]
    with tempfile.TemporaryDirectory(prefix="kernelgate-base-") as folder:
        git.export(top, commit, Path(folder))
        lines = changed_lines(Path(folder) / project.root.relative_to(top), project.root, paths, wrappers={})
    unguarded = project.files_matching(project.unguarded, paths)
    kernel_lines = []
    for line in lines:
        if line.path in unguarded:
            line = replace(line, cause=Reason.UNGUARDED)
        elif options.ops or not options.takes_whole_operators or line.path.startswith(".."):
            line = replace(line, cause=Reason.FILTERED)
        kernel_lines.append(line)
    return kernel_lines


def _is_on(lines: Sequence[ChangedLine]) -> Callable[[Mutation], bool]:
    changed = {(line.path, number) for line in lines for number in range(line.first, line.last + 1)}
    return lambda mutation: (mutation.file, mutation.line) in changed


def _among_the_survivors(path: Path) -> Callable[[Mutation], bool]:
    try:
        earlier = msgspec.json.decode(path.read_bytes(), type=Mutants)
    except (OSError, msgspec.DecodeError) as error:
        raise UsageError(f"--survivors: {path} cannot be read as a mutants.json: {error}") from None
    labels = {(it.file, it.label) for it in earlier.mutants if it.outcome == "survived"}
    return lambda it: (it.file, it.label) in labels


def _summary(mutants: Sequence[Mutant], enough: Mapping[str, list[str]], excuses: Mapping[str, str]) -> Iterator[str]:
    if not mutants:
        yield "No line of a Triton kernel was mutated."
        return
    counts = ", ".join(f"{count} {outcome}" for outcome, count in Counter(it.outcome for it in mutants).most_common())
    score = mutation_score(mutants)
    yield f"There is no score ({counts})." if score is None else f"{score:.1%} of the mutants were killed ({counts})."
    if excused := [it for it in mutants if it.excuse]:
        yield f"{len(excused)} of the equivalent ones compile to other code, and are listed in {FILE_NAME}."
    wrongly_listed = {it.label for it in mutants if it.outcome == "killed"} - {it.label for it in excused}
    for label in sorted(wrongly_listed & excuses.keys()):
        yield f"{FILE_NAME} lists a mutant that a case kills: {label}"
    for op, cases in enough.items():
        yield f"{op} needs only these cases for the same kills: {', '.join(cases)}"
    for it in mutants:
        if it.outcome == "survived":
            yield f"Survived at {it.file}:{it.line}, {it.label}{' (no case reaches it)' * it.is_unreached}"
