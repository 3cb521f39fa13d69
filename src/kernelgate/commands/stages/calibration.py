"""Gates the work tree against itself, several times on the same warm workers."""

import sys
from collections import Counter, defaultdict

from msgspec.structs import replace

from ...compare.metrics import metrics_for
from ...compare.power import smallest_found
from ...compare.verdict import conclude
from ...records.case import Case
from ...records.result import Result
from .job import Job
from .pairing import Pairing


def calibrate(job: Job, repeats: int) -> None:
    twin = replace(job.pool.tree, python=sys.executable)  # naming a Python gives it processes of its own
    pairing = Pairing(job, twin, job.cases, job.cases, stored={})
    by_case: defaultdict[str, list[Result]] = defaultdict(list)
    gates: Counter[str] = Counter()
    for repeat in range(1, repeats + 1):
        results = [result for _, result in pairing.results()]
        verdict, _ = conclude(results)
        gates[verdict] += 1
        job.progress.say(f"gate {repeat} of {repeats}: {verdict}")
        for result in results:
            by_case[result.id].append(result)
            job.progress.show(result)
    pairing.note_discarded()
    job.notes.insert(
        0, f"Of {repeats} gates of identical code, {gates['fail']} were red and {gates['undecided']} undecided."
    )
    for case in job.cases:
        if results := by_case.get(case.id, []):
            job.record(_summed_up(job, case, results, pairing.device_ratios[case.id]))


def _summed_up(job: Job, case: Case, results: list[Result], ratios: list[float]) -> Result:
    if uncompared := [result for result in results if not result.comparisons]:
        return uncompared[0]
    metrics, last = metrics_for(job.environment, case.thresholds), results[-1]
    assert last.measurement is not None
    if ratios:
        smallest = smallest_found(ratios, metrics["device_us"].paired, len(job.cases))
    else:  # wall time has no interval, so its threshold is all that can be said
        wall = metrics["wall_us"].paired
        smallest = max(wall.relative, wall.absolute / max(last.measurement.time.typical, 1e-3))
    counts = Counter(result.verdict for result in results)
    message = f"{counts['regressed']} false alarms and {counts['undecided']} undecided in {len(results)} gates"
    is_trouble = counts["regressed"] or counts["undecided"]
    verdict = "undecided" if is_trouble or smallest is None else "unchanged"
    message += "; too noisy to find even a doubling" if smallest is None else ""
    message += "".join([f"\n{it.message}" for it in results if it.verdict in ("regressed", "undecided")][:1])
    return replace(last, verdict=verdict, message=message, causes=[], smallest_slowdown=smallest)
