"""Runs the project's test files on the workers. The tests of an adopted file are spread over all of them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from ...execution.pool import WorkerSlot
from ...execution.schedule import Hint
from ...judging.tests import summed_up
from ...judging.values import with_compilation
from ...records.adoption import FileRun, TestOutcome, Used, joined_lines
from ...records.case import Case
from ...records.result import Reason
from ...records.tree import Tree
from ...run.testbed import Testbed
from .batch import Batch

# Each batch has its file collected anew, while a long one keeps the other workers waiting at the end.
_BATCHES_A_WORKER, _LARGEST_BATCH = 16, 32
# A file and some of its tests. None: all of them.
_Work = tuple[Case, list[str] | None]


def run_files(
    testbed: Testbed,
    cases: Sequence[Case],
    stage: str = "testing",
    tree: Tree | None = None,
    only: Mapping[str, list[str] | None] | None = None,
) -> Iterator[tuple[Case, FileRun]]:
    """Run files in the work tree or another. `only` has, by an adopted file's id, the tests to which it is limited."""
    batches: dict[str, list[Batch]] = defaultdict(list)

    def run(slot: WorkerSlot, work: _Work) -> Batch:
        return Batch(testbed, slot, *work, tree)

    def hint(work: _Work) -> Hint:
        return Hint(work[0].id, testbed.durations.get(work[0].id))

    owed: list[_Work] = [(case, None) for case in cases if not case.is_adopted_file]
    for listing in testbed.each("collecting", run, [(case, []) for case in cases if case.is_adopted_file], hint):
        batches[listing.case.id].append(listing)
        collected, wanted = _collected([listing]), (only or {}).get(listing.case.id)
        chosen = set(collected if wanted is None else wanted)
        owed.append((listing.case, [test for test in collected if test in chosen]))

    pending = _in_batches(owed, testbed.pool.slots)
    unfinished = Counter(case.id for case, _ in pending)
    yield from ((case, _file_run(testbed, batches[case.id])) for case in cases if not unfinished[case.id])
    crowded_out: list[_Work] = []
    for batch in testbed.each(stage, run, pending, hint):
        batches[batch.case.id].append(batch)
        tests = [test for test, outcome in batch.outcomes.items() if "::" in test and _lacked_memory(outcome)]
        if tests:
            crowded_out.append((batch.case, tests))
            continue
        unfinished[batch.case.id] -= 1
        if not unfinished[batch.case.id]:
            yield batch.case, _file_run(testbed, batches[batch.case.id])
    for batch in testbed.each(f"{stage} alone", run, crowded_out, hint, alone=True):
        batches[batch.case.id].append(batch)
        unfinished[batch.case.id] -= 1
        if not unfinished[batch.case.id]:
            yield batch.case, _file_run(testbed, batches[batch.case.id])


def _in_batches(owed: Sequence[_Work], workers: int) -> list[_Work]:
    """Cut each file's tests into runs of neighbours, which tend to share their compiled and tuned kernels."""
    size = _LARGEST_BATCH
    if workers > 1:
        size = min(size, 1 + sum(len(tests or ()) for _, tests in owed) // (_BATCHES_A_WORKER * workers))
    batches: list[_Work] = []
    for case, tests in sorted(owed, key=lambda work: work[0].id):
        if tests is None:
            batches.append((case, None))
        else:
            batches += [(case, tests[start : start + size]) for start in range(0, len(tests), size)]
    return batches


def _file_run(testbed: Testbed, batches: Sequence[Batch]) -> FileRun:
    """Sum up one file's batches. Of two outcomes of a test, the later counts."""
    case, collected = batches[0].case, _collected(batches)
    order = {test: place for place, test in enumerate(collected)}
    latest = {test: outcome for batch in batches for test, outcome in batch.outcomes.items()}
    outcomes = sorted(latest.values(), key=lambda outcome: order.get(outcome.id, -1))
    broken = next((batch.broken for batch in batches if batch.broken), None)
    result = broken or summed_up(case, testbed.environment.hardware, [outcome.finding for outcome in outcomes])

    replies = [reply for batch in batches for reply in batch.replies]
    reached = joined_lines(*({path: set(lines) for path, lines in reply.result.reached.items()} for reply in replies))
    result = replace(
        result,
        seconds=round(sum(reply.result.seconds for reply in replies), 3),
        launched=sorted({name for reply in replies for name in reply.result.launched}),
        reached={path: sorted(lines) for path, lines in reached.items()},
    )
    for compiled in (compiled for batch in batches for compiled in batch.compilations):
        rejections = compiled.answer and [finding for finding in compiled.answer if finding not in result.findings]
        result = with_compilation(case, result, compiled.result, rejections, testbed.device)
    used = [reply.answer.used for reply in replies if reply.answer]
    files = {path for each in used for path in each.files}
    return FileRun(result, collected, outcomes, Used(files, joined_lines(*(each.lines for each in used))))


def _collected(batches: Sequence[Batch]) -> list[str]:
    """Give all of a file's tests, which only its first request lists."""
    answer = batches[0].replies[0].answer
    return answer.collected if answer else []


def _lacked_memory(outcome: TestOutcome) -> bool:
    return outcome.finding.reason == Reason.OUT_OF_MEMORY
