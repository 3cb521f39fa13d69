"""Implements the stages of `kernelgate perf`: comparing perf cases with the stored baseline, or measuring a new one."""

import time
from collections.abc import Iterator

from ..compare.disturbance import find_disturbance
from ..execution.worker_slot import WorkerSlot
from ..judging.speed import apply_comparisons, apply_verification, judge_for_baseline
from ..records.baseline import Baseline, Entry, Source
from ..records.case import Case
from ..records.requests import Measure
from ..records.result import BLOCKING, INCONCLUSIVE, Reason, Result
from . import timing
from .costing import CostMeasurer
from .peers import time_peers, with_peers
from .testbed import Testbed
from .timing import TimingOutcome

# How long to rest before each try of a case. It is tried again as long as its GPU was disturbed.
_RESTS_IN_SECONDS = (0, 0.2, 0.5, 1, 2)
# A shorter call, timed in bursts with rests, cannot be what holds a card at its power cap.
_HEAVY_CALL_US = 2000


def compare_with_baseline(testbed: Testbed) -> Iterator[Result]:
    """Time each benchmark case that has no result yet, and yield its result, judged against the stored baseline.

    A case that got faster has its output values verified first. A stored measurement whose case the manifest no longer
    has is reported as missing. `testbed` has the cases, and the workers that run them.
    """
    hardware = testbed.environment.hardware
    baseline = testbed.baseline_files(testbed.project.root).load()
    cases = testbed.pending(testbed.cases)
    if not baseline:
        testbed.notes.remarks.append(f"There is no baseline for {hardware} yet; `kernelgate perf --accept` stores one.")
    peers = time_peers(testbed, cases)
    crashes = timing.compile_ahead(testbed, cases)
    costing = CostMeasurer()

    def time_once(slot: WorkerSlot, case: Case) -> TimingOutcome:
        """Time a benchmark case on the worker `slot`, and return its result and comparison with the stored baseline.

        The kernels run with the autotune configs that were stored with the baseline's measurement.
        """
        entry = baseline.get(case.id)
        request = Measure(case, testbed.seed, tuned=entry.measurement.tuned if entry else {})
        return timing.compare_with_entry(entry, crashes.get(case.id) or costing.measure(slot, request), case)

    def verify_improvement(slot: WorkerSlot, improvement: tuple[Case, Result]) -> Result:
        """Check the outputs of a case that got faster, and return its timing result, as failed if they are wrong.

        `improvement` is the case paired with that result, and `slot` is the worker that runs the check.
        """
        case, result = improvement
        return apply_verification(result, timing.verify_values(testbed, slot, case), "it improved")

    improvements = []
    for case, result in timing.drop_missing_backward_passes(
        testbed, timing.time_until_confirmed(testbed, cases, time_once)
    ):
        if result.verdict == "improved":
            improvements.append((case, with_peers(result, peers)))
        else:
            yield with_peers(result, peers)
    yield from testbed.map_on_workers("verifying", verify_improvement, improvements, alone=True)
    for case_id, entry in _find_obsolete_entries(testbed).items():
        message = "in the baseline, but no longer in the manifest; --accept drops it"
        yield Result(case_id, "perf", entry.op, {}, hardware, "missing", message, reason=Reason.DROPPED)


def measure_for_baseline(testbed: Testbed) -> Iterator[Result]:
    """Time each benchmark case that has no result yet, for storing as the new baseline, and yield its result.

    The result refuses the measurement if the case's output values are wrong, or if the GPU was disturbed, as by another
    process or throttling. `testbed` has the cases, and the workers that run them.
    """
    baseline = testbed.baseline_files(testbed.project.root).load()
    cases = testbed.pending(testbed.cases)
    peers = time_peers(testbed, cases)
    crashes = timing.compile_ahead(testbed, cases)
    costing = CostMeasurer()

    def verify_point(slot: WorkerSlot, case: Case) -> tuple[str, Result]:
        """Check a benchmark case's output values against the reference function, on the worker `slot`.

        Return the case's id without its forward, backward or full suffix, and the result, which holds for all three.
        """
        return timing.point_of(case), timing.verify_values(testbed, slot, case)

    verifications = dict(
        testbed.map_on_workers(
            "verifying", verify_point, timing.pick_one_case_per_point(cases), testbed.hint, alone=True
        )
    )
    testbed.pool.stop()  # the checks must leave nothing in the processes that are timed

    def time_once(slot: WorkerSlot, case: Case) -> TimingOutcome:
        """Time a benchmark case on the worker `slot`, and return its result, judged for use as the new baseline.

        While the GPU is disturbed, as by throttling or another process, the timing is repeated after a pause, a few
        times at most.
        """
        for rest in _RESTS_IN_SECONDS:
            time.sleep(rest)
            reply = crashes.get(case.id) or costing.measure(slot, Measure(case, testbed.seed))
            if not reply.answer:
                return TimingOutcome(reply.result)
            disturbed = find_disturbance(reply.answer.conditions)
            if not disturbed.why:
                break
        timed = timing.compare_with_entry(baseline.get(case.id), reply, case)
        result = timed.result
        if timed.comparisons:
            result = apply_comparisons(result, timed.comparisons, timed.causes)
        why_disturbed = disturbed.why
        if disturbed.is_power_cap and result.measurement and result.measurement.time.typical >= _HEAVY_CALL_US:
            why_disturbed = ""
            testbed.notes.remarks.append(
                f"{case.id} reaches the power cap by itself even after a rest, and is stored so."
            )
        return TimingOutcome(judge_for_baseline(result, verifications[timing.point_of(case)], why_disturbed))

    for _, result in timing.drop_missing_backward_passes(
        testbed, timing.time_until_confirmed(testbed, cases, time_once)
    ):
        yield with_peers(result, peers)


def store_baseline(testbed: Testbed, commit: str | None, date: str) -> None:
    """Save the valid timings among the results of `testbed` into the project's baseline files for that GPU model.

    Each is stamped with `commit` and `date`. Timings from before a --resume are included, and stored ones whose case no
    longer exists are dropped.
    """
    entries = {}
    for result in testbed.results.values():
        if result.measurement and result.verdict not in BLOCKING | INCONCLUSIVE:
            source = Source(commit, date, result.card, testbed.environment.versions)
            entries[result.id] = Entry(result.op, source, result.measurement)
    if not entries:
        return
    root, options = testbed.project.root, testbed.options
    dropped = _find_obsolete_entries(testbed)
    files = testbed.baseline_files(root)
    added = len(entries.keys() - files.load().keys())
    paths = files.merge(entries, dropped, is_whole=options.takes_whole_operators and not options.ops)
    names = ", ".join(str(path.relative_to(root)) for path in paths)
    testbed.notes.remarks.append(
        f"Baseline {names}: {added} added, {len(entries) - added} replaced, {len(dropped)} dropped."
    )
    testbed.notes.remarks.extend(f"Dropped {case_id}" for case_id in dropped)


def _find_obsolete_entries(testbed: Testbed) -> Baseline:
    """Return the stored baseline measurements whose benchmark case is no longer in the manifest, by case id.

    Only the selected operators count. Return an empty dict if the run cannot tell, because it does not see all the
    cases of its operators.
    """
    options = testbed.options
    # A shard does not know the adopted cases of the other shards.
    if not options.takes_whole_operators or (options.shard and testbed.project.adopts):
        return {}
    declared = {case.id for case in (*testbed.project.cases, *testbed.cases) if testbed.device in case.devices}
    obsolete = {}
    for case_id, entry in testbed.baseline_files(testbed.project.root).load().items():
        is_selected = not options.ops or entry.op in options.ops
        if is_selected and case_id not in declared:
            obsolete[case_id] = entry
    return obsolete
