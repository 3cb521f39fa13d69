"""Runs `kernelgate calibrate`, which gates the work tree against itself to measure a machine's noise."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from ..compare.metrics import rules_for
from ..compare.power import smallest_detectable_slowdown
from ..judging.plan import Duty, PlannedCase
from ..judging.run import judge_run
from ..judging.speed import summarise_calibration
from ..records.case import Case
from ..records.plan import Plan
from ..records.result import Result
from ..run.testbed import Testbed
from ..run.timing import drop_missing_backward_passes
from .pairing import OtherSide, PairedResult, prepare_pairing


def calibrate(testbed: Testbed, repeats: int) -> Iterator[Result]:
    """Measure this machine's timing noise by comparing the work tree with itself `repeats` times.

    Yields one result for each case, with its count of false alarms and the smallest slowdown that would be detected.
    Each comparison has fresh processes, as a real gate does.
    """
    second_tree = replace(testbed.pool.tree, python=sys.executable)  # naming a Python gives it processes of its own
    plan = [PlannedCase(case, Duty.COMPARE, case) for case in testbed.cases]
    pairing = prepare_pairing(testbed, plan, OtherSide(second_tree, spares_identical=False))
    by_case: defaultdict[str, list[Result]] = defaultdict(list)
    verdict_counts: Counter[str] = Counter()
    for repeat in range(1, repeats + 1):
        if repeat > 1:
            testbed.pool.stop()
        timed = ((paired.planned.case, _pick_result(paired)) for paired in pairing.time_cases())
        results = [result for _, result in drop_missing_backward_passes(testbed, timed)]
        verdict = judge_run(Plan("calibrate"), results).verdict
        verdict_counts[verdict] += 1
        testbed.progress.print_line(f"gate {repeat} of {repeats}: {verdict}")
        for result in results:
            by_case[result.id].append(result)
            testbed.progress.print_if_problem(result)
    pairing.note_discarded_turns()
    red, undecided = verdict_counts["fail"], verdict_counts["undecided"]
    summary = f"Of {repeats} gates of identical code, {red} were red and {undecided} undecided."
    testbed.notes.remarks.insert(0, summary)
    for case in testbed.cases:
        if results := by_case.get(case.id, []):
            yield _summarise_case(testbed, case, results, pairing.device_ratios(case))


def _pick_result(paired: PairedResult) -> Result:
    """Return the one result to report for a case that was timed against an identical copy of the code.

    That is the head's result, unless only the head could be measured. Then it is the copy's, marked as an error.
    """
    if paired.base and paired.head.measurement and not paired.head.comparisons:
        return replace(paired.base, verdict="error")
    return paired.head


def _summarise_case(testbed: Testbed, case: Case, results: list[Result], ratios: list[float]) -> Result:
    """Merge a case's results from all the gates into one that gives the smallest slowdown a gate would detect.

    `ratios` holds the ratio of the two sides' device times in each turn.
    """
    uncompared = [result for result in results if not result.comparisons]
    if uncompared:
        return uncompared[0]
    metrics, last = rules_for(testbed.environment, case.thresholds), results[-1]
    assert last.measurement is not None
    if ratios:
        smallest = smallest_detectable_slowdown(ratios, metrics["device_us"].paired, len(testbed.cases))
    else:  # wall time has no interval, so its threshold is all that can be said
        wall = metrics["wall_us"].paired
        smallest = max(wall.relative, wall.absolute / max(last.measurement.time.typical, 1e-3))
    return summarise_calibration(results, smallest)
