"""Measures perf cases against the stored baseline, or into it."""

import time
from collections.abc import Iterator

from msgspec.structs import replace

from ..compare.disturbance import disturbance
from ..execution.pool import WorkerSlot
from ..records.baseline import Baseline, Entry, Source
from ..records.case import Case
from ..records.requests import Measure
from ..records.result import BLOCKING, INCONCLUSIVE, Reason, Result
from . import timing
from .costing import Costing
from .target import Target
from .timing import Timed

# Before each further try of a case whose GPU was disturbed.
_RESTS_IN_SECONDS = (0, 0.2, 0.5, 1, 2)
# A shorter call, timed in bursts with rests, cannot be what holds a card at its power cap.
_HEAVY_US = 2000


def compare_with_baseline(target: Target) -> Iterator[Result]:
    stored, cases = target.baseline_files(target.project.root).load(), target.pending(target.cases)
    if not stored:
        hardware = target.environment.hardware
        target.notes.remarks.append(f"There is no baseline for {hardware} yet; `kernelgate perf --accept` stores one.")
    peers, broken = timing.time_peers(target, cases), timing.compile_ahead(target, cases)
    costing = Costing(target.options.target)

    def time_once(slot: WorkerSlot, case: Case) -> Timed:
        entry = stored.get(case.id)
        request = Measure(case, target.seed, tuned=entry.measurement.tuned if entry else {})
        return timing.against_entry(entry, broken.get(case.id) or costing.measure(slot, request), case)

    def verified(slot: WorkerSlot, each: tuple[Case, Result]) -> Result:
        answer = timing.verify(target, slot, each[0])
        if answer.verdict == "failed":
            return timing.wrong_at_this_size(answer, "it improved")
        return (
            replace(each[1], findings=answer.findings)
            if answer.verdict == "passed"
            else replace(each[1], reason=Reason.UNVERIFIED)
        )

    faster = []
    for case, result in timing.confirmed(target, cases, time_once):
        if result.verdict == "improved":
            faster.append((case, timing.with_peers(result, peers)))
        elif not timing.does_not_exist(case, result):
            yield timing.with_peers(result, peers)
    yield from target.each("verifying", verified, faster, alone=True)
    for case_id, entry in _left_the_manifest(target).items():
        message = "in the baseline, but no longer in the manifest; --accept drops it"
        yield Result(
            case_id, "perf", entry.op, {}, target.environment.hardware, "missing", message, reason=Reason.DROPPED
        )


def measure_for_baseline(target: Target) -> Iterator[Result]:
    """Measure each case, and refuse those that are wrong at their size or were timed on a disturbed GPU."""
    stored, cases = target.baseline_files(target.project.root).load(), target.pending(target.cases)
    peers, broken = timing.time_peers(target, cases), timing.compile_ahead(target, cases)
    costing = Costing(target.options.target)

    def verify(slot: WorkerSlot, case: Case) -> tuple[str, Result]:
        return timing.point_of(case), timing.verify(target, slot, case)

    answers = dict(target.each("verifying", verify, timing.points(cases), target.hint, alone=True))
    target.pool.stop()  # the checks must leave nothing in the processes that are timed

    def time_once(slot: WorkerSlot, case: Case) -> Timed:
        answer = answers[timing.point_of(case)]
        for rest in _RESTS_IN_SECONDS:
            time.sleep(rest)
            reply = broken.get(case.id) or costing.measure(slot, Measure(case, target.seed))
            if not reply.answer:
                return Timed(reply.result)
            if answer.verdict == "failed":
                wrong = timing.wrong_at_this_size(answer, "it is not accepted")
                return Timed(replace(wrong, id=case.id, mode=case.mode))
            if not (disturbed := disturbance(reply.answer.conditions)).why:
                break
        result = _accepted(timing.against_entry(stored.get(case.id), reply, case), answer)
        if disturbed.is_power_cap and result.measurement and result.measurement.time.typical >= _HEAVY_US:
            target.notes.remarks.append(
                f"{case.id} reaches the power cap by itself even after a rest, and is stored so."
            )
        elif disturbed.why:
            message = f"it is not accepted: {disturbed.why}"
            return Timed(replace(reply.result, verdict="undecided", reason=Reason.DISTURBED, message=message))
        return Timed(result)

    for case, result in timing.confirmed(target, cases, time_once):
        if not timing.does_not_exist(case, result):
            yield timing.with_peers(result, peers)


def store_baseline(target: Target, commit: str | None, date: str) -> None:
    """Merge the target's sound measurements into its baseline, those from before a --resume included."""
    entries = {
        result.id: Entry(result.op, Source(commit, date, result.card, target.environment.versions), result.measurement)
        for result in target.results.values()
        if result.measurement and result.verdict not in BLOCKING | INCONCLUSIVE
    }
    if not entries:
        return
    root, options, dropped = target.project.root, target.options, _left_the_manifest(target)
    files = target.baseline_files(root)
    added = len(entries.keys() - files.load().keys())
    paths = files.merge(entries, dropped, is_whole=options.takes_whole_operators and not options.ops)
    names = ", ".join(str(path.relative_to(root)) for path in paths)
    target.notes.remarks.append(
        f"Baseline {names}: {added} added, {len(entries) - added} replaced, {len(dropped)} dropped."
    )
    target.notes.remarks.extend(f"Dropped {case_id}" for case_id in dropped)


def _accepted(timed: Timed, verified: Result) -> Result:
    result = timing.judged(timed.result, timed.comparisons, timed.causes) if timed.comparisons else timed.result
    if result.verdict in ("regressed", "undecided"):
        result = replace(result, verdict="new", reason=Reason.ACCEPTED, message=f"accepted: {result.message}")
    if verified.verdict == "passed":
        return result
    lines = [result.message, f"the reference did not check it: {verified.message.splitlines()[0][:200]}"]
    return replace(result, reason=Reason.UNVERIFIED, message="\n".join(filter(None, lines)))


def _left_the_manifest(target: Target) -> Baseline:
    if not target.options.takes_whole_operators:
        return {}
    declared, ops = {case.id for case in target.project.cases if target.device in case.devices}, target.options.ops
    stored = target.baseline_files(target.project.root).load(own_only=True)
    return {key: entry for key, entry in stored.items() if key not in declared and (not ops or entry.op in ops)}
