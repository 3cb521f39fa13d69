"""Measures perf cases against the stored baseline, or into it."""

import time
from collections.abc import Iterator

from ..compare.disturbance import disturbance
from ..execution.pool import WorkerSlot
from ..judging.speed import for_the_baseline, if_right, judged
from ..records.baseline import Baseline, Entry, Source
from ..records.case import Case
from ..records.requests import Measure
from ..records.result import BLOCKING, INCONCLUSIVE, Reason, Result
from . import timing
from .costing import Costing
from .testbed import Testbed
from .timing import Timed

# Before each further try of a case whose GPU was disturbed.
_RESTS_IN_SECONDS = (0, 0.2, 0.5, 1, 2)
# A shorter call, timed in bursts with rests, cannot be what holds a card at its power cap.
_HEAVY_US = 2000


def compare_with_baseline(testbed: Testbed) -> Iterator[Result]:
    stored, cases = testbed.baseline_files(testbed.project.root).load(), testbed.pending(testbed.cases)
    if not stored:
        hardware = testbed.environment.hardware
        testbed.notes.remarks.append(f"There is no baseline for {hardware} yet; `kernelgate perf --accept` stores one.")
    peers, broken = timing.time_peers(testbed, cases), timing.compile_ahead(testbed, cases)
    costing = Costing(testbed.options.target)

    def time_once(slot: WorkerSlot, case: Case) -> Timed:
        entry = stored.get(case.id)
        request = Measure(case, testbed.seed, tuned=entry.measurement.tuned if entry else {})
        return timing.against_entry(entry, broken.get(case.id) or costing.measure(slot, request), case)

    def verified(slot: WorkerSlot, each: tuple[Case, Result]) -> Result:
        return if_right(each[1], timing.verify(testbed, slot, each[0]), "it improved")

    faster = []
    for case, result in timing.existing(testbed, timing.confirmed(testbed, cases, time_once)):
        if result.verdict == "improved":
            faster.append((case, timing.with_peers(result, peers)))
        else:
            yield timing.with_peers(result, peers)
    yield from testbed.each("verifying", verified, faster, alone=True)
    for case_id, entry in _left_the_manifest(testbed).items():
        message = "in the baseline, but no longer in the manifest; --accept drops it"
        yield Result(
            case_id, "perf", entry.op, {}, testbed.environment.hardware, "missing", message, reason=Reason.DROPPED
        )


def measure_for_baseline(testbed: Testbed) -> Iterator[Result]:
    """Measure each case, and refuse those that are wrong at their size or were timed on a disturbed GPU."""
    stored, cases = testbed.baseline_files(testbed.project.root).load(), testbed.pending(testbed.cases)
    peers, broken = timing.time_peers(testbed, cases), timing.compile_ahead(testbed, cases)
    costing = Costing(testbed.options.target)

    def verify(slot: WorkerSlot, case: Case) -> tuple[str, Result]:
        return timing.point_of(case), timing.verify(testbed, slot, case)

    answers = dict(testbed.each("verifying", verify, timing.points(cases), testbed.hint, alone=True))
    testbed.pool.stop()  # the checks must leave nothing in the processes that are timed

    def time_once(slot: WorkerSlot, case: Case) -> Timed:
        for rest in _RESTS_IN_SECONDS:
            time.sleep(rest)
            reply = broken.get(case.id) or costing.measure(slot, Measure(case, testbed.seed))
            if not reply.answer:
                return Timed(reply.result)
            if not (disturbed := disturbance(reply.answer.conditions)).why:
                break
        timed = timing.against_entry(stored.get(case.id), reply, case)
        result = judged(timed.result, timed.comparisons, timed.causes) if timed.comparisons else timed.result
        why = disturbed.why
        if disturbed.is_power_cap and result.measurement and result.measurement.time.typical >= _HEAVY_US:
            why = ""
            testbed.notes.remarks.append(
                f"{case.id} reaches the power cap by itself even after a rest, and is stored so."
            )
        return Timed(for_the_baseline(result, answers[timing.point_of(case)], why))

    for _, result in timing.existing(testbed, timing.confirmed(testbed, cases, time_once)):
        yield timing.with_peers(result, peers)


def store_baseline(testbed: Testbed, commit: str | None, date: str) -> None:
    """Merge the testbed's sound measurements into its baseline, those from before a --resume included."""
    entries = {
        result.id: Entry(result.op, Source(commit, date, result.card, testbed.environment.versions), result.measurement)
        for result in testbed.results.values()
        if result.measurement and result.verdict not in BLOCKING | INCONCLUSIVE
    }
    if not entries:
        return
    root, options, dropped = testbed.project.root, testbed.options, _left_the_manifest(testbed)
    files = testbed.baseline_files(root)
    added = len(entries.keys() - files.load().keys())
    paths = files.merge(entries, dropped, is_whole=options.takes_whole_operators and not options.ops)
    names = ", ".join(str(path.relative_to(root)) for path in paths)
    testbed.notes.remarks.append(
        f"Baseline {names}: {added} added, {len(entries) - added} replaced, {len(dropped)} dropped."
    )
    testbed.notes.remarks.extend(f"Dropped {case_id}" for case_id in dropped)


def _left_the_manifest(testbed: Testbed) -> Baseline:
    options = testbed.options
    # A share does not know the adopted cases of the others.
    if not options.takes_whole_operators or (options.shard and testbed.project.adopts):
        return {}
    declared = {case.id for case in (*testbed.project.cases, *testbed.cases) if testbed.device in case.devices}
    ops = options.ops
    stored = testbed.baseline_files(testbed.project.root).load(own_only=True)
    return {key: entry for key, entry in stored.items() if key not in declared and (not ops or entry.op in ops)}
