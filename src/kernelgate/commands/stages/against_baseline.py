"""Perf cases against the stored baseline, or into it."""

from msgspec.structs import replace

from ...compare.disturbance import discounted, disturbance
from ...records.baseline import Baseline, Entry, Source
from ...records.case import Case
from ...records.result import Result
from ...runner.pool import Lane
from ...store import baselines
from .job import Job
from .recompiling import note_recompiling
from .timing import Timed, against_entry, compile_ahead, confirmed, judged, verify, with_peers


def compare_with_baseline(job: Job) -> None:
    broken = compile_ahead(job, job.missing(job.cases))
    baseline = baselines.load(job.project.root, job.environment)
    if not baseline:
        job.notes.append(
            f"There is no baseline for {job.environment.hardware} yet; `kernelgate perf --accept` stores one."
        )

    def time_once(lane: Lane, case: Case, is_first: bool) -> Timed:
        entry = baseline.get(case.id)
        task = replace(job.task(case, "measure"), tuned=entry.measurement.tuned if entry else {})
        reply = broken.get(case.id) or lane.run(task)
        reply = with_peers(job, lane, case, reply) if is_first else reply
        measured = reply.result.measurement
        if measured is None or entry is None:
            return Timed(reply)
        comparisons, why = against_entry(entry, measured, reply.environment, case)
        return Timed(reply, discounted(comparisons, disturbance([reply.conditions])), why)

    faster = []
    for case, result in confirmed(job, job.missing(job.cases), time_once):
        if result.verdict == "improved":
            faster.append((case, result))
        else:
            job.record(result)
    for result in job.pool.alone(lambda lane, each: verify(job, lane, each[0], each[1], "it improved"), faster):
        job.record(result)
    note_recompiling(job, job.cases)
    for case_id in _left_the_manifest(job, baseline):
        message = "in the baseline, but no longer in the manifest; --accept drops it"
        job.record(Result(case_id, "perf", baseline[case_id].op, {}, job.environment.hardware, "missing", message))


def accept(job: Job) -> None:
    broken = compile_ahead(job, job.missing(job.cases))
    baseline = baselines.load(job.project.root, job.environment)
    today = job.started.date().isoformat()
    resumed = Source(job.commit, today, card="", versions=job.environment.versions)
    entries: Baseline = {it.id: Entry(it.op, resumed, it.measurement) for it in job.results if it.measurement}

    def time_once(lane: Lane, case: Case, _: bool) -> Timed:
        reply = with_peers(job, lane, case, broken.get(case.id) or lane.run(job.task(case, "measure")))
        measured, environment = reply.result.measurement, reply.environment
        if measured is None:
            return Timed(reply)
        source = Source(job.commit, today, environment.card, environment.versions)
        entries[case.id] = Entry(case.operator.name, source, measured)
        if case.id not in baseline:
            return Timed(reply)
        result = judged(reply.result, *against_entry(baseline[case.id], measured, reply.environment, case))
        if result.verdict in ("regressed", "undecided"):
            result = replace(result, verdict="new", message=f"accepted: {result.message}")
        return Timed(replace(reply, result=result))

    for _, result in confirmed(job, job.missing(job.cases), time_once):
        job.record(result)
    if entries:
        dropped = _left_the_manifest(job, baseline)
        path = baselines.merge(job.project.root, job.environment, entries, dropped)
        added = len(entries.keys() - baseline.keys())
        job.notes.append(
            f"Baseline {path.relative_to(job.project.root)}: "
            f"{added} added, {len(entries) - added} replaced, {len(dropped)} dropped."
        )
        job.notes += [f"Dropped {case_id}" for case_id in dropped]


def _left_the_manifest(job: Job, baseline: Baseline) -> list[str]:
    if not job.takes_whole_operators:
        return []
    declared = {case.id for case in job.project.cases if job.pool.device in case.devices}
    ops = job.selection.ops
    return [case_id for case_id, entry in baseline.items() if case_id not in declared and (not ops or entry.op in ops)]
