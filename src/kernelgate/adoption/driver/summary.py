"""Writes the summary with which `adopt` ends: what is guarded and what is not, by operator, option and kernel."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...records.adoption import FileRun, Rehearsal, SeenCall, TestOutcome
from ...records.notes import Note, Topic
from ...records.plan import ChangedLine
from ...records.result import Reason
from ...report.formatting import format_count
from ...shortening import first_line, join_some, shorten
from .cases import Rehearsals, SelectedCall, explain_missing_reference
from .weak_tests import WrongResult

_WRONG_RESULTS = {"zeros": "zeros", "scaled": "a result 5% off"}
# With less, a call's time is mostly that of launching it.
_BYTES_THAT_FILL_A_GPU = 4 << 20
_MAX_LINES_NAMED = 8
_MAX_REASON_LENGTH = 200


@dataclass(frozen=True)
class KernelCoverage:
    """How much of one Triton kernel the passing tests run."""

    path: str
    name: str
    # Its statements that no passing test runs.
    missed: list[ChangedLine]
    is_launched: bool


def describe_tests(runs: Mapping[str, FileRun]) -> Iterator[Note]:
    """Yield a note that counts the adopted tests by verdict, and one for each reason for which some were skipped."""
    outcomes = [outcome for ran in runs.values() for outcome in ran.outcomes]
    counts = Counter(outcome.finding.verdict.replace("error", "could not be run") for outcome in outcomes)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    adopted = f"{format_count(len(outcomes), 'test')} in {format_count(len(runs), 'file')}"
    yield Note(Topic.SUMMARY, f"Adopted {adopted}: {tally or 'none ran'}.")
    skipped_by_reason = defaultdict(list)
    for outcome in outcomes:
        if outcome.finding.verdict != "skipped":
            continue
        if outcome.finding.reason == Reason.BEYOND_INTERPRETER:
            skipped_by_reason["Too large for Triton's interpreter"].append(outcome)
        else:
            why = shorten(first_line(outcome.skipped_because), _MAX_REASON_LENGTH)
            skipped_by_reason[f"Skipped, as {why}"].append(outcome)
    for why, tests in skipped_by_reason.items():
        yield Note(Topic.SKIPPED_TESTS, f"{why}: {_format_test_names(tests)}")


def describe_operator(
    name: str, calls: Sequence[SeenCall], selection: Sequence[SelectedCall], rehearsals: Rehearsals
) -> Note:
    """Return a report note on how many of an operator's calls are checked and timed, and what stays uncovered.

    `selection` holds the calls that were chosen as cases, and `rehearsals` what repeating each outside its test showed.
    Uncovered are, for example, options that no chosen call uses.
    """
    usable = [selected for selected in selection if isinstance(rehearsals[selected.call.key], Rehearsal)]
    checked = {repr(one.call.params): one.call for one in usable if one.kind == "correctness"}.values()
    timed = {repr(one.call.params): one.call for one in usable if one.kind == "perf"}.values()
    tests = {call.caller.name for call in calls if not call.caller.is_script}
    facts = [format_count(len(tests), "test"), f"every check on {format_count(len(checked), 'call')}"]
    guarded = f"{name} ({calls[0].kernel}): {', '.join(facts)}, timed at {format_count(len(timed), 'size')}"

    lacks = []
    reasons = [explain_missing_reference(call, rehearsals) for call in checked]
    if reasons and all(reasons):
        [(why, _)] = Counter(reasons).most_common(1)
        lacks.append((Topic.NO_REFERENCE, f"no reference, as {why}; its tests and the base's kernel judge its values"))
    tried = {option for call in calls for option in call.options}
    only_tested = tried - {option for call in (*checked, *timed) for option in call.options}
    if checked and only_tested:
        lacks.append((Topic.OPTIONS, f"guarded by its tests alone with {', '.join(sorted(only_tested))}"))
    never_set = set.intersection(*(set(call.defaults) for call in calls))
    if never_set:
        lacks.append((Topic.OPTIONS, f"not guarded with other than the default {', '.join(sorted(never_set))}"))
    if timed and max(call.input_bytes for call in timed) < _BYTES_THAT_FILL_A_GPU:
        lacks.append((Topic.SMALL_SIZES, "timed only at sizes that cannot fill a GPU"))
    return Note(Topic.GUARDED, guarded, name, tuple(Note(topic, text, name) for topic, text in lacks))


def describe_kernel_coverage(kernels: Collection[KernelCoverage]) -> Iterator[Note]:
    """Yield a note that counts the kernels which passing tests run, and one for each file with lines that none runs."""
    if kernels:
        whole = sum(kernel.is_launched and not kernel.missed for kernel in kernels)
        unlaunched = sum(not kernel.is_launched for kernel in kernels)
        in_part = len(kernels) - whole - unlaunched
        shares = f"{whole} whole, {in_part} in part and {unlaunched} not at all"
        yield Note(Topic.SUMMARY, f"Of {format_count(len(kernels), 'kernel')}, passing tests run {shares}.")
    by_file = defaultdict(list)
    for kernel in kernels:
        numbers = [str(line.first) for line in kernel.missed]
        if not kernel.is_launched:
            by_file[kernel.path].append(kernel.name)
        elif numbers:
            by_file[kernel.path].append(f"{kernel.name} at {join_some(numbers, _MAX_LINES_NAMED)}")
    for path, parts in sorted(by_file.items()):
        yield Note(Topic.UNGUARDED_LINES, f"Not guarded in {path}: {'; '.join(parts)}")


def describe_destroyed_arguments(destroyed: Mapping[str, Sequence[str]]) -> Iterator[Note]:
    """Yield a note for each operator that overwrites arguments which no test reads afterwards."""
    for name, arguments in destroyed.items():
        advice = "`destroys` allows that, so remove it if this is a fault"
        text = f"{name} overwrites {', '.join(arguments)}, which no test looks at again; {advice}."
        yield Note(Topic.DESTROYS, text, name)


def describe_weak_tests(weak: Mapping[str, WrongResult]) -> Iterator[Note]:
    """Yield a note for each test function that passes although its operator gives a wrong result."""
    for function, wrong in weak.items():
        text = f"Weak test: {function} cannot fail when its operator gives {_WRONG_RESULTS[wrong]}."
        yield Note(Topic.WEAK_TEST, text)


def _format_test_names(tests: Iterable[TestOutcome]) -> str:
    """Join the ids of tests with commas, counting those of one function instead of naming each."""
    ids_by_function = defaultdict(list)
    for test in tests:
        ids_by_function[test.function].append(test.id)
    names = []
    for function, ids in ids_by_function.items():
        names.append(ids[0] if len(ids) == 1 else f"{function} ({len(ids)} of its cases)")
    return ", ".join(names)
