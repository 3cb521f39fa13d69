"""Words what the adopted tests guard and what they do not, by operator, option and kernel."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...records.adoption import FileRun, Rehearsal, SeenCall, TestOutcome
from ...records.plan import ChangedLine
from ...records.result import Reason
from ...report.wording import counted
from .cases import Choice, Rehearsed
from .weak_tests import Wrong

_WRONG_RESULTS = {"zeros": "zeros", "scaled": "a result 5% off"}
# With less, a call's time is mostly that of launching it.
_BYTES_THAT_FILL_A_GPU = 4 << 20
_MOST_LINES_NAMED = 8


@dataclass(frozen=True)
class Kernel:
    path: str
    name: str
    # Its statements that no passing test runs.
    missed: list[ChangedLine]
    is_launched: bool


def of_tests(runs: Mapping[str, FileRun]) -> Iterator[str]:
    outcomes = [outcome for ran in runs.values() for outcome in ran.outcomes]
    counts = Counter(outcome.finding.verdict.replace("error", "could not be run") for outcome in outcomes)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    yield f"Adopted {counted(len(outcomes), 'test')} in {counted(len(runs), 'file')}: {tally or 'none ran'}."
    skipped = defaultdict(list)
    for outcome in outcomes:
        if outcome.finding.verdict == "skipped":
            why = outcome.finding.message.removeprefix(f"{outcome.id}: ").splitlines()[0][:200]
            is_too_large = outcome.finding.reason == Reason.BEYOND_INTERPRETER
            skipped["Too large for Triton's interpreter" if is_too_large else f"Skipped, as {why}"].append(outcome)
    for why, tests in skipped.items():
        yield f"{why}: {_by_function(tests)}"


def of_operator(
    name: str, calls: Sequence[SeenCall], choices: Sequence[Choice], rehearsed: Mapping[str, Rehearsed]
) -> str:
    """Describe one operator, from its calls and those of them that were chosen."""
    usable = [choice for choice in choices if isinstance(rehearsed[choice.call.key], Rehearsal)]
    checked = {repr(choice.call.params): choice.call for choice in usable if choice.kind == "correctness"}.values()
    timed = {repr(choice.call.params): choice.call for choice in usable if choice.kind == "perf"}.values()
    tests = {call.caller.name for call in calls if not call.caller.is_script}
    facts = [counted(len(tests), "test"), f"every check on {counted(len(checked), 'call')}"]
    lines = [f"{name} ({calls[0].kernel}): {', '.join(facts)}, timed at {counted(len(timed), 'size')}"]

    reasons = [getattr(rehearsed[call.key], "no_reference_because", "") for call in checked]
    if reasons and all(reasons):
        [(why, _)] = Counter(reasons).most_common(1)
        lines.append(f"no reference, as {why}; its tests and the base's kernel judge its values")
    tried = {option for call in calls for option in call.options}
    only_tested = tried - {option for call in (*checked, *timed) for option in call.options}
    if checked and only_tested:
        lines.append(f"guarded by its tests alone with {', '.join(sorted(only_tested))}")
    never_set = set.intersection(*(set(call.defaults) for call in calls))
    if never_set:
        lines.append(f"not guarded with other than the default {', '.join(sorted(never_set))}")
    if timed and max(call.input_bytes for call in timed) < _BYTES_THAT_FILL_A_GPU:
        lines.append("timed only at sizes that cannot fill a GPU")
    return "\n  ".join(lines)


def of_kernels(kernels: Collection[Kernel]) -> Iterator[str]:
    if kernels:
        whole = sum(kernel.is_launched and not kernel.missed for kernel in kernels)
        unlaunched = sum(not kernel.is_launched for kernel in kernels)
        in_part = len(kernels) - whole - unlaunched
        shares = f"{whole} whole, {in_part} in part and {unlaunched} not at all"
        yield f"Of {counted(len(kernels), 'kernel')}, passing tests run {shares}."
    by_file = defaultdict(list)
    for kernel in kernels:
        numbers = [str(line.first) for line in kernel.missed]
        if not kernel.is_launched:
            by_file[kernel.path].append(kernel.name)
        elif numbers:
            more = " …" if len(numbers) > _MOST_LINES_NAMED else ""
            by_file[kernel.path].append(f"{kernel.name} at {', '.join(numbers[:_MOST_LINES_NAMED])}{more}")
    for path, parts in sorted(by_file.items()):
        yield f"Not guarded in {path}: {'; '.join(parts)}"


def of_contracts(destroyed: Mapping[str, Sequence[str]]) -> Iterator[str]:
    for name, arguments in destroyed.items():
        advice = "`destroys` allows that, so remove it if this is a fault"
        yield f"{name} overwrites {', '.join(arguments)}, which no test looks at again; {advice}."


def of_weak_tests(weak: Mapping[str, Wrong]) -> Iterator[str]:
    for function, wrong in weak.items():
        yield f"Weak test: {function} cannot fail when its operator gives {_WRONG_RESULTS[wrong]}."


def _by_function(tests: Iterable[TestOutcome]) -> str:
    """Name tests, and those of one function together. The report names each."""
    by_function = defaultdict(list)
    for test in tests:
        by_function[test.function].append(test.id)
    return ", ".join(
        ids[0] if len(ids) == 1 else f"{function} ({len(ids)} of its cases)" for function, ids in by_function.items()
    )
