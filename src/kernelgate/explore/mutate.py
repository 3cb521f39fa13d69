"""`kernelgate mutate`, from start to end."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from .. import git
from ..compare.verdict import EXIT_CODES
from ..errors import UsageError
from ..manifest.equivalents import FILE_NAME, equivalent_mutants
from ..records.coverage import MUTANTS_FORMAT, Mutant, Mutants, Mutation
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
        filters += [_changed_since(run.project.root, options.base)] if options.base else []
        excuses = equivalent_mutants(run.project.manifest)
        for target in run.targets():
            cases = list(filter(is_callable_often, target.cases))
            run.record(check(target, cases))
            hunt = Hunt(target, [case for case in cases if target.results[case.id].verdict == "passed"], excuses)
            mutants = hunt.mutants(lambda mutation: all(keeps(mutation) for keeps in filters))
            for case in hunt.enough_cases():
                enough[case.operator.name].append(case.id)
        files.write(run.outputs.folder / "mutants.json", msgspec.json.encode(Mutants(MUTANTS_FORMAT, mutants, enough)))
        run.notes.remarks.extend(_summary(mutants, enough, excuses))
        score = _score(mutants)
        if score is not None and score < options.min_score:
            run.notes.failures.append(
                f"{score:.1%} of the mutants were killed, and --min-score asks for {options.min_score:.1%}"
            )
        # A filter may leave nothing, or only what is equivalent. A mutant that does not compile was not judged.
        elif score is None and (not filters or any(it.outcome == "invalid" for it in mutants)):
            why = (
                "each is equivalent or invalid"
                if mutants
                else "no passing case launches a Triton kernel of the project's"
            )
            run.notes.doubts.append(f"there is no mutant to judge: {why}")
    # A case that fails unmutated leaves the score in doubt, and says nothing of it.
    return EXIT_CODES["undecided"] if run.exit_code == EXIT_CODES["fail"] and not run.notes.failures else run.exit_code


def _changed_since(root: Path, ref: str) -> Callable[[Mutation], bool]:
    top = git.top_level(root)
    lines = git.changed_lines(top, git.merge_base(root, ref))
    return lambda it: any(it.line in span for span in lines.get(os.path.relpath(root / it.file, top), []))


def _among_the_survivors(path: Path) -> Callable[[Mutation], bool]:
    try:
        earlier = msgspec.json.decode(path.read_bytes(), type=Mutants)
    except (OSError, msgspec.DecodeError) as error:
        raise UsageError(f"--survivors: {path} cannot be read as a mutants.json: {error}") from None
    labels = {(it.file, it.label) for it in earlier.mutants if it.outcome == "survived"}
    return lambda it: (it.file, it.label) in labels


def _score(mutants: Sequence[Mutant]) -> float | None:
    counts = Counter(mutant.outcome for mutant in mutants)
    return counts["killed"] / judged if (judged := counts["killed"] + counts["survived"]) else None


def _summary(mutants: Sequence[Mutant], enough: Mapping[str, list[str]], excuses: Mapping[str, str]) -> Iterator[str]:
    if not mutants:
        yield "No line of a Triton kernel was mutated."
        return
    counts = ", ".join(f"{count} {outcome}" for outcome, count in Counter(it.outcome for it in mutants).most_common())
    score = _score(mutants)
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
