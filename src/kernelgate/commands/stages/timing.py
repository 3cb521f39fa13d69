"""What `perf` and `gate` share: compiling ahead, timing the peers, and confirming a shift in fresh processes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...compare.confirmation import Round, agreed, needs_another_round, overall
from ...compare.stored import against_baseline
from ...records.baseline import Entry
from ...records.case import Case
from ...records.measurement import Measurement
from ...records.result import Peer, Result
from ...records.run import Environment
from ...records.task import Reply, Task, Tree
from ...report.causes import causes
from ...report.wording import describe_shifts
from ...runner.pool import Lane
from .costing import Compiled, CostingLane
from .job import Job

# A process takes seconds to start, which a few compilations must repay.
_WARM_UPS_A_PROCESS = 4


@dataclass
class Timed:
    """One process's, or one pair's, word on a case. Without comparisons, the reply's result is final."""

    reply: Reply
    comparisons: Round = field(default_factory=list)
    causes: list[str] = field(default_factory=list)


def compile_ahead(job: Job, cases: Sequence[Case], tree: Tree | None = None) -> dict[str, Reply]:
    """Fills the compile caches with all cores. Returns the cases that broke their process: once is enough."""
    if job.pool.device != "cuda" or job.pool.in_process:
        return {}
    # The last mode of each point, as the full pass compiles all that the others need.
    points = {case.id.rpartition("/")[0]: case for case in cases}.values()
    peers_too = job.arguments.peers and tree is None
    tasks = [
        job.task(case, "warm", peer) for case in points for peer in [None, *(case.operator.peers if peers_too else [])]
    ]

    def warm(lane: Lane, task: Task) -> tuple[Task, Reply]:
        return task, lane.run(task, tree)

    job.progress.begin("compiling", len(tasks))
    broken = {}
    for task, reply in job.pool.shared(warm, tasks, lambda task: job.hint(task.case), _WARM_UPS_A_PROCESS):
        job.progress.advance()
        if reply.poisoned and task.peer is None and reply.trouble is None:
            broken[task.case.id] = reply
    return broken


def with_peers(job: Job, lane: Lane, case: Case, reply: Reply) -> Reply:
    if not (job.arguments.peers and reply.result.measurement):
        return reply
    peers = {}
    for name in case.operator.peers:
        theirs = lane.run(job.task(case, "measure", name)).result
        why = theirs.message.partition("\n")[0].replace("the kernel", "it", 1)[:300]
        peers[name] = Peer(theirs.measurement, "" if theirs.measurement else why)
    return replace(reply, result=replace(reply.result, peers=peers))


def confirmed(
    job: Job, cases: Sequence[Case], time_once: Callable[[Lane, Case, bool], Timed], *also: Tree
) -> Iterator[tuple[Case, Result]]:
    """Each case's final result. `time_once` is told whether it sees the case for the first time."""
    first: dict[str, Result] = {}
    rounds: dict[str, list[Round]] = {}
    compiled: Compiled = {}
    target = None if job.arguments.target == "none" else job.arguments.target

    def once(lane: Lane, case: Case) -> tuple[Case, Timed]:
        costing = CostingLane(lane.pool, lane.seat, lane.slot, target, compiled, job.notes)
        return case, time_once(costing, case, case.id not in first)

    while cases:
        if first:
            job.progress.begin("confirming in fresh processes", len(cases))
            job.pool.renew(*also)
        else:
            job.pool.start(*also)
            job.progress.begin("timing", len(cases))
        suspects = []
        for case, timed in job.pool.alone(once, cases, job.hint):
            job.progress.advance()
            result = job.result_of(timed.reply)
            if timed.reply.trouble == "no gradients" and case.mode_is_implied:
                continue
            if not timed.comparisons:
                yield case, result
                continue
            first.setdefault(case.id, result)
            seen = rounds.setdefault(case.id, [])
            seen.append(timed.comparisons)
            if needs_another_round(seen, job.environment):
                suspects.append(case)
            else:
                yield case, judged(first[case.id], agreed(seen), timed.causes)
        cases = suspects


def measure_ceilings(job: Job, cases: Sequence[Case]) -> None:
    """For the roofline, which needs a GPU and a `work` function. If it fails, the report goes without."""
    if job.pool.device == "cuda" and (counted := [case for case in cases if case.operator.work]):
        [reply] = job.pool.alone(lambda lane, case: lane.run(job.task(case, "ceilings")), counted[:1])
        job.ceilings[job.environment.hardware] = reply.ceilings


def against_entry(entry: Entry, measured: Measurement, environment: Environment, case: Case) -> tuple[Round, list[str]]:
    """The comparisons with a stored measurement, at the case's thresholds, and what differs from it."""
    why = causes(entry.measurement, measured, (entry.source.versions, environment.versions))
    return against_baseline(entry, measured, environment, case.thresholds), why


def judged(result: Result, comparisons: Round, why: list[str]) -> Result:
    verdict = overall(comparisons)
    why = why if verdict in ("regressed", "improved") else []
    message = "\n".join([describe_shifts(comparisons), *(f"what changed: {cause}" for cause in why)])
    return replace(result, verdict=verdict, message=message, comparisons=comparisons, causes=why)


def verify(job: Job, lane: Lane, case: Case, result: Result, why: str) -> Result:
    """Asks the reference about a case that may have gone wrong at a size which no correctness case has.

    The result comes back without findings if the reference cannot run it.
    """
    answer = lane.run(job.task(case, "verify")).result
    if answer.verdict == "failed":
        message = f"{why}, and it is wrong at this size: {answer.message}"
        return replace(result, verdict="failed", message=message, comparisons=[], measurement=None, peers={})
    return replace(result, findings=answer.findings if answer.verdict == "passed" else [])
