"""Gates the work tree against itself, several times, each in fresh processes as a gate has."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from ..compare.metrics import rules_for
from ..compare.power import smallest_found
from ..judging.plan import Duty, Owed
from ..judging.run import judge_run
from ..judging.speed import summarise_calibration
from ..records.case import Case
from ..records.plan import Plan
from ..records.result import Result
from ..run.testbed import Testbed
from ..run.timing import existing
from .pairing import OtherSide, Paired, Pairing


def calibrate(testbed: Testbed) -> Iterator[Result]:
    twin = replace(testbed.pool.tree, python=sys.executable)  # naming a Python gives it processes of its own
    pairing = Pairing(
        testbed, [Owed(case, Duty.COMPARE, case) for case in testbed.cases], OtherSide(twin, spares_identical=False)
    )
    by_case: defaultdict[str, list[Result]] = defaultdict(list)
    gates: Counter[str] = Counter()
    repeats = testbed.options.repeats
    for repeat in range(1, repeats + 1):
        if repeat > 1:
            testbed.pool.stop()
        timed = ((paired.owed.case, _with_the_twins_trouble(paired)) for paired in pairing.evidence())
        results = [result for _, result in existing(testbed, timed)]
        verdict = judge_run(Plan("calibrate"), results).verdict
        gates[verdict] += 1
        testbed.progress.say(f"gate {repeat} of {repeats}: {verdict}")
        for result in results:
            by_case[result.id].append(result)
            testbed.progress.show(result)
    pairing.note_discarded()
    summary = f"Of {repeats} gates of identical code, {gates['fail']} were red and {gates['undecided']} undecided."
    testbed.notes.remarks.insert(0, summary)
    for case in testbed.cases:
        if results := by_case.get(case.id, []):
            yield _summed_up(testbed, case, results, pairing.device_ratios[case.id])


def _with_the_twins_trouble(paired: Paired) -> Result:
    """Give the twin's result where only the work tree was measured."""
    if paired.base and paired.head.measurement and not paired.head.comparisons:
        return replace(paired.base, verdict="error")
    return paired.head


def _summed_up(testbed: Testbed, case: Case, results: list[Result], ratios: list[float]) -> Result:
    if uncompared := [result for result in results if not result.comparisons]:
        return uncompared[0]
    metrics, last = rules_for(testbed.environment, case.thresholds), results[-1]
    assert last.measurement is not None
    if ratios:
        smallest = smallest_found(ratios, metrics["device_us"].paired, len(testbed.cases))
    else:  # wall time has no interval, so its threshold is all that can be said
        wall = metrics["wall_us"].paired
        smallest = max(wall.relative, wall.absolute / max(last.measurement.time.typical, 1e-3))
    return summarise_calibration(results, smallest)
