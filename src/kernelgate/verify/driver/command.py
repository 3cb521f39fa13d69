"""Runs `kernelgate verify`: examines the problem, checks each candidate, and times those that are right."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from ...compare.disturbance import is_gpu_shared
from ...execution.process.supervisor import DeviceLease
from ...execution.worker_slot import WorkerSlot
from ...judging.candidates import add_timing, describe_speedups, judge_candidate
from ...manifest.values import case_id
from ...records.case import Case, Submission
from ...records.notes import Note, Topic
from ...records.requests import FindWeakness, Measure, Reply, ShareAnswers, TimingDetails
from ...records.result import Gap, Reason, Result
from ...report.formatting import format_count
from ...run.checking import build_check_request, run_check_request, run_with_memory_fallback
from ...run.command_options import VerifyOptions
from ...run.peers import time_peers
from ...run.running import OpenRun, open_run
from ...run.testbed import Testbed
from .files import load_problem

T = TypeVar("T")

# The checks that always put the reference to inputs of their own.
_CHECKS_WITH_OWN_ANSWERS = ["accuracy", "state", "values"]
_SHARED_GPU_REMARK = "Another process was using the GPU, so the candidates that were timed beside it have no speed-up."


def verify(options: VerifyOptions) -> tuple[int, Path]:
    """Judge the candidates against the problem. Return the exit code, and the folder that has the run's files."""
    with open_run(options, project=load_problem(options)) as run:
        for testbed in run.testbeds():
            _verify_on(run, testbed)
    return run.exit_code, run.outputs.folder


def _verify_on(run: OpenRun, testbed: Testbed) -> None:
    """Check and time the candidates on one testbed, and record their results."""
    if left_out := _list_problem_cases(testbed.cases_elsewhere):
        what = f"{format_count(len(left_out), 'benchmark case')} did not run, for want of a GPU"
        run.notes.gaps.append(Gap(what, Reason.NEEDS_GPU))
    cases = testbed.pending(testbed.cases)
    to_time = _pick_cases_to_time(testbed)
    waiting: dict[str, Result] = {}
    for case, result in _check_candidates(testbed, cases):
        if result.verdict == "passed" and case.id in to_time:
            waiting[case.id] = result
        else:
            run.record([result])

    not_right = {result.op for result in testbed.results.values() if result.verdict != "passed"}
    right = [case for case in cases if case.id in waiting and case.operator.name not in not_right]
    for result in _time_candidates(testbed, right, waiting):
        waiting[result.id] = result
    run.record(waiting.values())
    run.notes.remarks.extend(Note(Topic.SUMMARY, line) for line in describe_speedups(list(waiting.values())))


def _check_candidates(testbed: Testbed, cases: Sequence[Case]) -> Iterator[tuple[Case, Result]]:
    """Run the checks on each case, and yield it with its judged result. Each of the problem's is examined once."""

    sharing = _AnswerSharing(testbed, cases)

    def find_weakness(slot: WorkerSlot, case: Case) -> Reply[str]:
        """Ask whether one of the problem's cases is weak."""
        return slot.run(FindWeakness(case, testbed.seed))

    def check(slot: WorkerSlot, case: Case) -> Result:
        """Check one case of a candidate. Only its values matter at the size of a benchmark."""
        sharing.prepare(slot, case)
        request = build_check_request(testbed, case)
        if _get_submission(case).is_benchmark:
            request = replace(request, checks=["accuracy"])
        return run_check_request(testbed, slot, request)

    examined = run_with_memory_fallback(
        testbed,
        "examining the problem",
        partial(_in_own_processes, find_weakness),
        _list_problem_cases(cases),
        lambda reply: reply.ran_out_of_memory,
    )
    weaknesses = {case.id: reply for case, reply in examined}
    for case, result in run_with_memory_fallback(
        testbed,
        "checking",
        partial(_in_own_processes, check),
        cases,
        lambda result: result.reason == Reason.OUT_OF_MEMORY,
    ):
        weakness = weaknesses[_to_problem_case(case).id]
        yield case, judge_candidate(result, weakness.answer, weakness.result)


class _AnswerSharing:
    """Has each device run a problem's reference once for all the candidates, before the first of them needs it."""

    def __init__(self, testbed: Testbed, cases: Sequence[Case]) -> None:
        self._seed = testbed.seed
        self._has_several_candidates = len({case.operator.name for case in cases}) > 1
        self._locks: dict[tuple[DeviceLease, str], threading.Lock] = {}
        self._prepared: set[tuple[DeviceLease, str]] = set()

    def prepare(self, slot: WorkerSlot, case: Case) -> None:
        """Wait until the answers for a candidate's case are stored on a slot's node, and store them if nobody has.

        A failure is ignored, since a candidate's process computes whatever it does not find.
        """
        if not self._has_several_candidates:
            return
        problem_case = _to_problem_case(case)
        key = slot.lease, problem_case.id
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._prepared:
                self._prepared.add(key)
                _in_own_processes(self._store_answers, slot, problem_case)

    def _store_answers(self, slot: WorkerSlot, problem_case: Case) -> None:
        """Have a slot run the reference of one of the problem's cases, and store its results."""
        checks = ["accuracy"] if _get_submission(problem_case).is_benchmark else _CHECKS_WITH_OWN_ANSWERS
        slot.run(ShareAnswers(problem_case, self._seed, checks))


def _time_candidates(testbed: Testbed, cases: Sequence[Case], checked: dict[str, Result]) -> Iterator[Result]:
    """Time these cases and the reference, and yield their `checked` results with what timing has shown.

    In the interpreter the times mean nothing, but a candidate that is wrong when it is timed still shows.
    """

    def measure(slot: WorkerSlot, case: Case) -> tuple[Case, Reply[TimingDetails]]:
        """Time one case, and check the outputs of timed calls."""
        return case, slot.run(Measure(replace(case, mode="forward"), testbed.seed))

    testbed.pool.stop()  # an idle worker would pass for another user of the GPU
    timed = list(testbed.map_on_workers("timing", partial(_in_own_processes, measure), cases, testbed.hint, alone=True))
    wrong = {case.operator.name for case, reply in timed if not reply.result.measurement}
    disturbed = {case.operator.name for case, reply in timed if reply.answer and is_gpu_shared(reply.answer.conditions)}
    if disturbed:
        testbed.notes.remarks.append(_SHARED_GPU_REMARK)
    without_speedup = wrong | disturbed
    compared = [
        case for case, _ in timed if case.operator.name not in without_speedup and not testbed.pool.is_interpreted
    ]
    peers = time_peers(testbed, [replace(case, mode="forward") for case in _list_problem_cases(compared)])
    for case, reply in timed:
        yield add_timing(checked[case.id], reply.result, peers[_to_problem_case(case).id] if case in compared else None)


def _pick_cases_to_time(testbed: Testbed) -> set[str]:
    """Return the ids of each candidate's benchmarks, or of its other cases if it has none. The interpreter gets one."""
    by_candidate = defaultdict(list)
    for case in testbed.cases:
        by_candidate[case.operator.name].append(case)
    ids: set[str] = set()
    for cases in by_candidate.values():
        picked = [case for case in cases if _get_submission(case).is_benchmark] or cases
        ids.update(case.id for case in (picked[:1] if testbed.pool.is_interpreted else picked))
    return ids


def _in_own_processes(work: Callable[[WorkerSlot, Case], T], slot: WorkerSlot, case: Case) -> T:
    """Do some work on a case, and then end the processes that it has used, which no other case may have."""
    answer = work(slot, case)
    slot.lease.retire(slot.number)
    return answer


def _list_problem_cases(cases: Sequence[Case]) -> list[Case]:
    """Return the problem's cases that lie behind these cases of candidates, each once."""
    return list({problem_case.id: problem_case for problem_case in map(_to_problem_case, cases)}.values())


def _to_problem_case(case: Case) -> Case:
    """Return a candidate's case without the candidate, so that the reference takes its place."""
    submission = replace(_get_submission(case), candidate="")
    # No file's stem holds a slash.
    return replace(case, id=f"/{case_id('problem', submission.parameters)}", submission=submission)


def _get_submission(case: Case) -> Submission:
    """Return the files that a case of `verify` stands for."""
    assert case.submission
    return case.submission
