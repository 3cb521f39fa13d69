"""Implements `kernelgate mutate`: plants small faults in the Triton kernels, and reports those that no case catches."""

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
from ..judging.run import find_mutation_gaps, mutation_score
from ..manifest.equivalents import FILE_NAME, read_equivalent_mutants
from ..manifest.project import Project
from ..records.case import Case
from ..records.coverage import MUTANTS_FORMAT, Mutant, Mutants, Mutation
from ..records.plan import ChangedLine
from ..records.result import Reason
from ..run.changed_lines import find_changed_lines
from ..run.checking import check_pending_cases
from ..run.command_options import MutateOptions
from ..run.covering import is_cheap_to_call
from ..run.running import OpenRun, open_run
from ..run.testbed import Testbed
from ..store import files
from .mutation_testing import MutationTester

MutationFilter = Callable[[Mutation], bool]


def mutate(options: MutateOptions) -> int:
    """Run mutation testing: plant small bugs in the Triton kernels, one at a time, and see whether a case fails.

    Only test cases that pass on the original code are used. Write the outcomes to mutants.json, and return the exit
    code.
    """
    if options.resume or options.takes_several_models:
        raise UsageError("mutate takes neither --resume nor several GPU models")
    filters: list[MutationFilter] = []
    if options.survivors:
        # Read first, as the run clears the folder that the file may be in.
        filters.append(_load_survivor_filter(options.survivors))
    mutants: list[Mutant] = []
    needed_cases = defaultdict(list)
    with open_run(options) as run:
        if options.base:
            run.plan.lines = _find_lines_to_mutate(run.project, options)
            filters.append(_build_line_filter(run.plan.lines))
        excuses = read_equivalent_mutants(run.project.manifest)
        for testbed in run.testbeds():
            tester = MutationTester(testbed, _find_passing_cases(run, testbed), excuses)
            mutants = tester.test_mutants(lambda mutation: all(accepts(mutation) for accepts in filters))
            for case in tester.minimize_killing_cases():
                needed_cases[case.operator.name].append(case.id)
        files.write(run.outputs.folder / "mutants.json", files.encode(Mutants(MUTANTS_FORMAT, mutants, needed_cases)))
        run.notes.remarks.extend(_summarize_mutants(mutants, needed_cases, excuses))
        run.notes.gaps.extend(find_mutation_gaps(mutants, options.min_score, is_filtered=bool(filters)))
    return run.exit_code


def _find_passing_cases(run: OpenRun, testbed: Testbed) -> list[Case]:
    """Return the test cases that pass on the original kernels, and so can be used for mutation testing.

    Whole test files, and cases that declare a need for memory, are left out as too costly. The results of the others
    are recorded in `run`.
    """
    add_adopted_cases(run, Discovery(testbed))
    cases = [case for case in testbed.cases if is_cheap_to_call(case)]
    testbed.owed.intersection_update(case.id for case in cases)
    run.record(check_pending_cases(testbed, cases))
    return [case for case in cases if testbed.results[case.id].verdict == "passed"]


def _find_lines_to_mutate(project: Project, options: MutateOptions) -> list[ChangedLine]:
    """Return the kernel statements that differ from the merge base with --base, to which mutation testing is limited.

    Some case must run each of them, or no mutant of it is judged. A statement that the manifest or the flags exempt
    from that is marked with the cause.
    """
    repository = git.top_level(project.root)
    commit = git.merge_base(project.root, options.base)
    paths = [os.path.relpath(repository / name, project.root) for name in git.changed_files(repository, commit)]
    with tempfile.TemporaryDirectory(prefix="kernelgate-base-") as folder:
        git.export_commit(repository, commit, Path(folder))
        base_root = Path(folder) / project.root.relative_to(repository)
        lines = find_changed_lines(base_root, project.root, paths, wrappers={})
    unguarded = project.files_matching(project.unguarded, paths)
    is_filtered = options.ops or not options.takes_whole_operators
    lines_with_causes = []
    for line in lines:
        if line.path in unguarded:
            line = replace(line, cause=Reason.UNGUARDED)
        elif is_filtered or line.path.startswith(".."):
            line = replace(line, cause=Reason.FILTERED)
        lines_with_causes.append(line)
    return lines_with_causes


def _build_line_filter(lines: Sequence[ChangedLine]) -> MutationFilter:
    """Return a predicate that accepts the mutations which lie on one of these lines."""
    changed = {(line.path, number) for line in lines for number in range(line.first, line.last + 1)}
    return lambda mutation: (mutation.file, mutation.line) in changed


def _load_survivor_filter(path: Path) -> MutationFilter:
    """Read an earlier mutants.json, and return a predicate that accepts the mutations which survived in it."""
    try:
        earlier = msgspec.json.decode(path.read_bytes(), type=Mutants)
    except (OSError, msgspec.DecodeError) as error:
        raise UsageError(f"--survivors: {path} cannot be read as a mutants.json: {error}") from None
    survivors = {(mutant.file, mutant.label) for mutant in earlier.mutants if mutant.outcome == "survived"}
    return lambda mutation: (mutation.file, mutation.label) in survivors


def _summarize_mutants(
    mutants: Sequence[Mutant], needed_cases: Mapping[str, list[str]], excuses: Mapping[str, str]
) -> Iterator[str]:
    """Yield the report's sentences on mutation testing, from the share of mutants killed to each survivor.

    `needed_cases` gives, by operator, the ids of the test cases that suffice to kill the same mutants. `excuses` has
    the labels of the mutants that the user has listed as harmless. One of those that was killed is pointed out.
    """
    if not mutants:
        yield "No line of a Triton kernel was mutated."
        return
    outcomes = Counter(mutant.outcome for mutant in mutants)
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
    score = mutation_score(mutants)
    if score is None:
        yield f"There is no score ({counts})."
    else:
        yield f"{score:.1%} of the mutants were killed ({counts})."
    excused = [mutant for mutant in mutants if mutant.excuse]
    if excused:
        yield f"{len(excused)} of the equivalent ones compile to other code, and are listed in {FILE_NAME}."
    killed_labels = {mutant.label for mutant in mutants if mutant.outcome == "killed"}
    killed_labels -= {mutant.label for mutant in excused}
    for label in sorted(killed_labels & excuses.keys()):
        yield f"{FILE_NAME} lists a mutant that a case kills: {label}"
    for op, case_ids in needed_cases.items():
        yield f"{op} needs only these cases for the same kills: {', '.join(case_ids)}"
    for mutant in mutants:
        if mutant.outcome == "survived":
            remark = " (no case reaches it)" if mutant.is_unreached else ""
            yield f"Survived at {mutant.file}:{mutant.line}, {mutant.label}{remark}"
