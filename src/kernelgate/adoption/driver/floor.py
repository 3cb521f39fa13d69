"""Runs the project's test files on the workers. The tests of an adopted file are spread over all of them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from ...execution.pool import WorkerSlot
from ...execution.schedule import SchedulingHint
from ...judging.tests import combine_test_findings
from ...judging.values import apply_compile_errors
from ...records.adoption import FileRun, UsedCode, union_of_lines
from ...records.case import Case
from ...records.result import Reason
from ...records.tree import Tree
from ...run.testbed import Testbed
from .batch import Batch, BatchRun, run_batch, split_into_batches

# Small batches cost time, since each collects its file anew. Large ones leave workers idle at the end.
_BATCHES_PER_WORKER = 16
_LARGEST_BATCH = 32


def run_files(
    testbed: Testbed,
    cases: Sequence[Case],
    stage: str = "testing",
    tree: Tree | None = None,
    only: Mapping[str, list[str] | None] | None = None,
) -> Iterator[tuple[Case, FileRun]]:
    """Run test files on the workers, and yield each file with its outcome as soon as its last test ends.

    `cases` stand for the files, and `stage` names this work in progress messages. `tree` is another checkout to run in,
    instead of the work tree. `only` maps the id of an adopted file to the tests that are to run, if not all are.
    """
    runs_by_file: dict[str, list[BatchRun]] = defaultdict(list)

    def run(slot: WorkerSlot, batch: Batch) -> BatchRun:
        """Run one batch of tests on the worker `slot`, and return their outcomes."""
        return run_batch(testbed, slot, batch, tree)

    def get_hint(batch: Batch) -> SchedulingHint:
        """Return what the scheduler orders a batch of tests by: its file's id, expected duration and priority."""
        priority = testbed.priorities.get(batch.case.id, 0)
        return SchedulingHint(batch.case.id, testbed.durations.get(batch.case.id), priority=priority)

    whole_files = [Batch(case, None) for case in cases if not case.is_adopted_file]
    listings = [Batch(case, []) for case in cases if case.is_adopted_file]
    for listing in testbed.map_on_workers("collecting", run, listings, get_hint):
        runs_by_file[listing.case.id].append(listing)
        tests = _get_collected_tests(listing)
        wanted = (only or {}).get(listing.case.id)
        if wanted is not None:
            tests = list(filter(set(wanted).__contains__, tests))
        whole_files.append(Batch(listing.case, tests))

    batches = _split_for_workers(whole_files, testbed.pool.slots)
    unfinished = Counter(batch.case.id for batch in batches)
    for case in cases:
        if not unfinished[case.id]:
            yield case, _combine_batches(testbed, runs_by_file[case.id])

    out_of_memory: list[Batch] = []
    for name, queue, is_alone in ((stage, batches, False), (f"{stage} alone", out_of_memory, True)):
        for ran in testbed.map_on_workers(
            name, run, queue, get_hint, alone=is_alone, follow_up=lambda ran: ran.leftovers
        ):
            runs_by_file[ran.case.id].append(ran)
            retries = [] if is_alone else _retry_out_of_memory(ran)
            out_of_memory.extend(retries)
            unfinished[ran.case.id] += len(ran.leftovers) + len(retries) - 1
            if not unfinished[ran.case.id]:
                yield ran.case, _combine_batches(testbed, runs_by_file[ran.case.id])


def _split_for_workers(whole_files: Sequence[Batch], workers: int) -> list[Batch]:
    """Split test files into batches of tests, small enough that each of the `workers` gets several.

    `whole_files` has one batch for each file. A file whose tests have not been collected is left whole.
    """
    size = _LARGEST_BATCH
    if workers > 1:
        test_count = sum(len(file.tests or ()) for file in whole_files)
        size = min(size, 1 + test_count // (_BATCHES_PER_WORKER * workers))
    batches = []
    for file in sorted(whole_files, key=lambda file: file.case.id):
        if file.tests is None:
            batches.append(file)
        else:
            batches += split_into_batches(file.case, file.tests, size)
    return batches


def _retry_out_of_memory(ran: BatchRun) -> list[Batch]:
    """Return a batch of the tests that ran out of memory beside other workers, or no batch if none did."""
    tests = [
        test
        for test, outcome in ran.outcomes.items()
        if "::" in test and outcome.finding.reason == Reason.OUT_OF_MEMORY
    ]
    return [Batch(ran.case, tests)] if tests else []


def _combine_batches(testbed: Testbed, runs: Sequence[BatchRun]) -> FileRun:
    """Combine the runs of one file's batches into the file's outcome. Of two outcomes of a test, the later counts."""
    case, collected = runs[0].case, _get_collected_tests(runs[0])
    positions = {test: position for position, test in enumerate(collected)}
    latest = {test: outcome for ran in runs for test, outcome in ran.outcomes.items()}
    outcomes = sorted(latest.values(), key=lambda outcome: positions.get(outcome.id, -1))

    result = next((ran.file_failure for ran in runs if ran.file_failure), None)
    if not result:
        result = combine_test_findings(case, testbed.environment.hardware, [outcome.finding for outcome in outcomes])
    replies = [reply for ran in runs for reply in ran.replies]
    reached = defaultdict(set)
    for reply in replies:
        for path, lines in reply.result.reached.items():
            reached[path].update(lines)
    result = replace(
        result,
        seconds=round(sum(reply.result.seconds for reply in replies), 3),
        launched=sorted({name for reply in replies for name in reply.result.launched}),
        reached={path: sorted(lines) for path, lines in reached.items()},
    )

    for ran in runs:
        for compiled in ran.compilations:
            rejections = compiled.answer
            if rejections:  # several batches may have made the same launch
                rejections = [finding for finding in rejections if finding not in result.findings]
            result = apply_compile_errors(case, result, compiled.result, rejections, testbed.device)

    usages = [reply.answer.used for reply in replies if reply.answer]
    used = UsedCode(
        {path for usage in usages for path in usage.files}, union_of_lines(*(usage.lines for usage in usages))
    )
    return FileRun(result, collected, outcomes, used)


def _get_collected_tests(first_run: BatchRun) -> list[str]:
    """Return the ids of all of a file's tests, which only the run of its first batch lists."""
    answer = first_run.replies[0].answer
    return answer.collected if answer else []
