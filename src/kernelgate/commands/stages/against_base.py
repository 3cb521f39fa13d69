"""Perf cases of the work tree against those of the merge base: two processes on one device, in shuffled turns."""

import random
from pathlib import Path

from msgspec.structs import replace

from ...compare.outputs import samples_differ
from ...compare.paired import FEWEST_TURNS, MOST_TURNS, Turn, in_turns, merged
from ...compare.stored import against_baseline
from ...manifest.selection import on_device
from ...records.case import Case
from ...records.result import BLOCKING, Result, Verdict
from ...records.task import Action, Reply
from ...runner.pool import Lane
from ...store import baselines
from .base import Base
from .job import Job
from .timing import Timed, compile_ahead, confirmed, verify, with_peers

_DISAGREES = "its output differs from the base's"


def compare_with_base(job: Job, base: Base, cases: list[Case]) -> None:
    wrong_ops = {result.op for result in job.results if result.verdict in BLOCKING}
    for case in cases:
        if case.operator.name in wrong_ops:
            job.record(Result.of(case, job.environment.hardware, "skipped", "its operator failed a correctness case"))
    cases = [case for case in cases if case.operator.name not in wrong_ops]
    if cases:
        _Pairing(job, base, cases).run()
    if job.takes_whole_operators:
        declared = {case.id for case in job.selection.pick(job.project.cases) if job.pool.device in case.devices}
        for case in on_device(job.selection.pick(base.cases), job.pool.device):
            if case.id not in declared and case.kind == "perf":
                message = "the base measures it, and this change does not"
                job.record(Result.of(case, job.environment.hardware, "missing", message))


class _Pairing:
    def __init__(self, job: Job, base: Base, cases: list[Case]) -> None:
        self._job, self._base, self._cases = job, base, cases
        wanted = {case.id for case in cases}
        self._at_base = {case.id: case for case in on_device(base.cases, job.pool.device) if case.id in wanted}

    def run(self) -> None:
        job = self._job
        self._broken = compile_ahead(job, self._cases)
        trees = [self._base.tree] if self._at_base else []
        if trees:
            compile_ahead(job, list(self._at_base.values()), self._base.tree)
        stored = baselines.load(Path(self._base.tree.root), job.environment)
        for case, result in confirmed(job, self._cases, self._time_once, *trees):
            if result.measurement and case.id in stored:
                result = replace(result, drift=against_baseline(stored[case.id], result.measurement, job.environment))
            job.record(result)

    def _time_once(self, lane: Lane, case: Case, is_first: bool) -> Timed:
        if case.id in self._broken:
            return Timed(self._broken[case.id])
        if case.id not in self._at_base:
            return self._unpaired(lane, case, "new", "the base does not have this case")
        if is_first and (settled := self._compare_outputs(lane, case)):
            return settled

        turns: list[Turn] = []
        while len(turns) < MOST_TURNS:
            theirs, ours = self._both(lane, case, "turn")
            if ours.result.measurement is None:
                return Timed(ours)
            if theirs.result.measurement is None:
                return self._base_failed(lane, case, theirs)
            turns.append((theirs.result.measurement, ours.result.measurement))
            if len(turns) >= FEWEST_TURNS:
                comparisons = in_turns(turns, ours.environment, len(self._cases))
                if all(comparison.verdict != "undecided" for comparison in comparisons):
                    break
        ours = replace(ours, result=replace(ours.result, measurement=merged([head for _, head in turns])))
        return Timed(with_peers(self._job, lane, case, ours) if is_first else ours, comparisons)

    def _compare_outputs(self, lane: Lane, case: Case) -> Timed | None:
        """None if the two sides compute the same thing, so that their times can be compared."""
        theirs, ours = self._both(lane, case, "sample")
        if ours.result.verdict != "passed":
            return Timed(ours)
        if theirs.result.verdict != "passed":
            return self._base_failed(lane, case, theirs)
        if not samples_differ(theirs.output_sample, ours.output_sample):
            return None
        result = verify(self._job, lane, case, ours.result, _DISAGREES)
        if result.verdict == "failed":
            return Timed(replace(ours, result=result))
        if not result.findings:
            return self._unpaired(lane, case, "undecided", f"{_DISAGREES}, and the reference cannot run this size")
        theirs = lane.run(self._job.task(self._at_base[case.id], "verify"), self._base.tree)
        return self._base_failed(lane, case, theirs) if theirs.result.verdict == "failed" else None

    def _both(self, lane: Lane, case: Case, action: Action) -> tuple[Reply, Reply]:
        """The base's reply and the work tree's. Going first or second moves a time, so the order is drawn."""
        sides = [(self._at_base[case.id], self._base.tree), (case, None)]
        replies = {n: lane.run(self._job.task(sides[n][0], action), sides[n][1]) for n in random.sample((0, 1), 2)}
        return replies[0], replies[1]

    def _base_failed(self, lane: Lane, case: Case, theirs: Reply) -> Timed:
        if theirs.trouble in ("wrong tree", "out of memory"):
            return self._unpaired(lane, case, "error", f"the base could not be measured: {theirs.result.message}")
        return self._unpaired(lane, case, "new", f"it is broken at the base: {theirs.result.message}")

    def _unpaired(self, lane: Lane, case: Case, verdict: Verdict, message: str) -> Timed:
        reply = with_peers(self._job, lane, case, lane.run(self._job.task(case, "measure")))
        if reply.result.measurement:
            reply = replace(reply, result=replace(reply.result, verdict=verdict, message=message))
        return Timed(reply)
