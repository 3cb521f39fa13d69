"""Holds the timing stages that `perf` and `gate` share: compiling ahead, and confirming a shift."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..compare.confirmation import Round, combine_rounds, needs_another_round
from ..compare.disturbance import find_disturbance, mark_disturbed_times
from ..compare.stored import compare_to_stored
from ..execution.worker_slot import WorkerSlot
from ..judging.case import is_missing_backward_pass
from ..judging.speed import adapt_accuracy_result, apply_comparisons
from ..records.baseline import Entry
from ..records.case import Case
from ..records.differences import Difference
from ..records.requests import Check, ListLaunches, MeasureCeilings, Reply, TimingDetails, WarmUp
from ..records.result import Reason, Result
from ..records.tree import Tree
from ..report.causes import describe_differences
from .testbed import Testbed

# A process takes seconds to start, which a few compilations must repay.
WARM_UPS_PER_PROCESS = 4


@dataclass(frozen=True)
class TimingOutcome:
    """The outcome of timing a case in one process, or one pair of them. Without comparisons, the result is final."""

    result: Result
    comparisons: Round = field(default_factory=list)
    causes: list[Difference] = field(default_factory=list)


def point_of(case: Case) -> str:
    """Return a benchmark case's id without the last part, which says if the forward, backward or full pass is timed.

    Cases for which this is equal have the same operator and inputs.
    """
    return case.id.rpartition("/")[0]


def pick_one_case_per_point(cases: Iterable[Case]) -> list[Case]:
    """Return one benchmark case for each operator and set of inputs, out of those that time different passes of it.

    The last is kept, since the full pass, forward and backward, does all that the others do.
    """
    return list({point_of(case): case for case in cases}.values())


def compile_ahead(testbed: Testbed, cases: Sequence[Case]) -> dict[str, Reply[Any]]:
    """Fill the compile caches for the cases, using all cores.

    Return, by id, the reply of each case that crashed its worker, so that it need not be run a second time.
    """
    if not should_compile_ahead(testbed):
        return {}
    replies = testbed.map_on_workers(
        "compiling",
        lambda slot, case: slot.run(WarmUp(case, testbed.seed)),
        pick_one_case_per_point(cases),
        testbed.hint,
        items_a_slot=WARM_UPS_PER_PROCESS,
    )
    return {reply.result.id: reply for reply in replies if has_crashed_worker(reply)}


def has_crashed_worker(reply: Reply[Any]) -> bool:
    """Return whether a case failed and left its worker process unusable, other than by running out of memory."""
    return reply.poisoned and reply.result.verdict == "failed" and reply.result.reason != Reason.OUT_OF_MEMORY


def should_compile_ahead(testbed: Testbed) -> bool:
    """Return whether it pays to compile before timing, in several processes: only on a GPU, and with Ray."""
    return testbed.pool.kind.needs_gpu and not testbed.pool.in_process


def time_until_confirmed(
    testbed: Testbed, cases: Sequence[Case], time_once: Callable[[WorkerSlot, Case], TimingOutcome], *other_trees: Tree
) -> Iterator[tuple[Case, Result]]:
    """Time each case with `time_once(slot, case)` on a worker, and yield the case with its final result.

    A case that seems to have got faster or slower is timed again in fresh processes, until the repeats settle the
    verdict. `other_trees` are the copies of the project, besides the work tree, in which `time_once` runs cases.
    """

    def time_case(slot: WorkerSlot, case: Case) -> tuple[Case, TimingOutcome]:
        """Time a case once, and return it with the outcome."""
        return case, time_once(slot, case)

    first_results: dict[str, Result] = {}
    rounds: defaultdict[str, list[Round]] = defaultdict(list)
    while cases:
        if first_results:
            stage = "confirming in fresh processes"
            _restart_workers(testbed, other_trees, cases[0])
        else:
            stage = "timing"
            testbed.pool.start(*other_trees)
        unsettled = []
        for case, timed in testbed.map_on_workers(stage, time_case, cases, testbed.hint, alone=True):
            if not timed.comparisons:
                yield case, timed.result
                continue
            first_results.setdefault(case.id, timed.result)
            rounds[case.id].append(timed.comparisons)
            if needs_another_round(rounds[case.id], testbed.environment):
                unsettled.append(case)
            else:
                yield case, apply_comparisons(first_results[case.id], combine_rounds(rounds[case.id]), timed.causes)
        cases = unsettled


def _restart_workers(testbed: Testbed, other_trees: Sequence[Tree], case: Case) -> None:
    """Replace all worker processes with fresh ones, for the work tree and for the project's copies in `other_trees`.

    With several copies on a GPU, the new workers all call `case` at once, without autotuning. That gets their imports
    done in parallel, since a large library's import takes most of the time of a repeated timing.
    """
    testbed.pool.stop()
    if other_trees and testbed.pool.kind.needs_gpu:
        request = ListLaunches(case, testbed.seed)
        testbed.pool.start(*other_trees, first=lambda slot, tree: slot.run(request, tree))
    else:
        testbed.pool.start(*other_trees)


def drop_missing_backward_passes(
    testbed: Testbed, timed: Iterable[tuple[Case, Result]]
) -> Iterator[tuple[Case, Result]]:
    """Yield the (case, result) pairs of `timed`, except those that time the backward pass of an operator that has none.

    Those cases are also removed from the ones that must get a result on `testbed`.
    """
    for case, result in timed:
        if is_missing_backward_pass(case, result):
            testbed.owed.discard(case.id)
        else:
            yield case, result


def measure_ceilings(testbed: Testbed, cases: Sequence[Case]) -> None:
    """Measure the device's peak memory bandwidth and compute, and store them in `testbed.notes` for the roofline.

    This is done only if the operator of one of `cases` has a `work` function, which counts its bytes and operations. If
    the measurement fails, the report goes without.
    """
    with_work = [case for case in cases if case.operator.work]
    if testbed.environment.has_device_time and with_work:
        [reply] = testbed.pool.map_exclusive(
            lambda slot, case: slot.run(MeasureCeilings(case, testbed.seed)), with_work[:1]
        )
        testbed.notes.ceilings[testbed.environment.hardware] = reply.answer


def compare_with_entry(
    entry: Entry | None, reply: Reply[TimingDetails], case: Case, processes: int = 1
) -> TimingOutcome:
    """Compare the timing in a worker's `reply` with `entry`, the stored baseline of `case`, at that case's thresholds.

    Return an outcome with the result, a comparison for each metric, and the differences that may explain a shift.
    Without a baseline or a timing it has only the result. `processes` says how many of the run's own workers were on
    the device, so that they are not taken for other programs that disturb the timing.
    """
    measurement = reply.result.measurement
    if not (entry and measurement and reply.answer):
        return TimingOutcome(reply.result)
    comparisons = compare_to_stored(entry, measurement, reply.environment, case.thresholds)
    why = describe_differences(
        entry.measurement, measurement, (entry.source.versions, reply.environment.versions), comparisons
    )
    disturbed = find_disturbance(reply.answer.conditions, processes=processes)
    return TimingOutcome(reply.result, mark_disturbed_times(comparisons, disturbed), why)


def verify_values(testbed: Testbed, slot: WorkerSlot, case: Case, tree: Tree | None = None) -> Result:
    """Check every output value of a perf case against the reference, since no correctness case may have its size."""
    request = Check(case, testbed.seed, ["accuracy"], lines=testbed.lines_to_watch(tree), is_whole=True)
    return adapt_accuracy_result(case, slot.run(request, tree).result, testbed.device)
