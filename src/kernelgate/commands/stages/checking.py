"""Correctness cases, several processes to a device."""

from ...records.case import Case
from ...records.task import Reply
from ...runner.pool import Lane
from .job import Job


def check(job: Job, cases: list[Case]) -> None:
    def run(lane: Lane, case: Case) -> tuple[Case, Reply]:
        return case, lane.run(job.task(case, "check"))

    job.progress.begin("checking", len(cases))
    crowded_out = []
    for case, reply in job.pool.shared(run, cases):
        if reply.trouble == "out of memory":
            crowded_out.append(case)
        else:
            job.progress.advance()
            job.record(job.result_of(reply))
    if crowded_out:
        for _, reply in job.pool.alone(run, crowded_out):
            job.progress.advance()
            job.record(job.result_of(reply))
