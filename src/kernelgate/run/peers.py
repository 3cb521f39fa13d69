"""Times the peers of perf cases: other implementations of their operators, in processes of their own."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from ..execution.worker_slot import WorkerSlot
from ..records.case import Case
from ..records.faults import FaultKind
from ..records.requests import Measure, WarmUp
from ..records.result import Peer, Reason, Result
from ..shortening import first_line, shorten
from .testbed import Testbed
from .timing import WARM_UPS_PER_PROCESS, pick_one_case_per_point, point_of, should_compile_ahead

_MAX_MESSAGE_LENGTH = 300

# By the case's id, and then by the peer's name.
Peers = dict[str, dict[str, Peer]]
# A point, and the name of one of its peers.
_PeerAtPoint = tuple[str, str]


@dataclass(frozen=True)
class _Job:
    """One peer of one case."""

    case: Case
    name: str

    @property
    def at_point(self) -> _PeerAtPoint:
        """What the jobs that share their compiled code have in common."""
        return point_of(self.case), self.name


def time_peers(testbed: Testbed, cases: Sequence[Case]) -> Peers:
    """Time the peers that the manifest lists for each case's operator, if the options ask for that.

    Their processes end before any of the project's kernels is timed.
    """
    jobs = [_Job(case, name) for case in cases for name in case.operator.peers]
    if not testbed.options.peers or not jobs:
        return {}
    # A new process would trace a `torch.compile` again, which takes longer than timing it.
    warm_slots = _compile_peers(testbed, cases)
    timed = {}
    for job, peer in _time_jobs(testbed, [job for job in jobs if job.at_point in warm_slots], warm_slots):
        if peer.reason != Reason.OUT_OF_MEMORY:  # the other processes hold some
            timed[job.case.id, job.name] = peer
    testbed.pool.stop()
    for job, peer in _time_jobs(testbed, [job for job in jobs if (job.case.id, job.name) not in timed], {}):
        timed[job.case.id, job.name] = peer
    testbed.pool.stop()
    return {case.id: {name: timed[case.id, name] for name in case.operator.peers} for case in cases}


def with_peers(result: Result, peers: Peers) -> Result:
    """Return a timing result with its case's peers attached, unless it has no measurement itself."""
    return replace(result, peers=peers.get(result.id, {})) if result.measurement else result


def _compile_peers(testbed: Testbed, cases: Sequence[Case]) -> dict[_PeerAtPoint, WorkerSlot]:
    """Call each peer once, on all workers, and return the slots whose processes are ready to time them.

    One that has made a choice which the shared GPU may have spoilt is left out. Workers that would be idle put the
    project's own kernels into the compile cache.
    """
    if not should_compile_ahead(testbed):
        return {}

    def warm_up(slot: WorkerSlot, job: _Job) -> tuple[_Job, WorkerSlot | None]:
        """Call a peer, and return the slot if it is to be timed there."""
        may_be_spoilt = slot.run(WarmUp(job.case, testbed.seed, job.name, is_among_peers=True)).answer
        return job, None if may_be_spoilt else slot

    points = pick_one_case_per_point(cases)
    own_requests = [WarmUp(case, testbed.seed, is_among_peers=True) for case in points if not case.submission]
    warmed = testbed.map_on_workers(
        "compiling peers",
        warm_up,
        [_Job(case, name) for case in points for name in case.operator.peers],
        lambda job: testbed.hint(job.case),
        items_a_slot=WARM_UPS_PER_PROCESS,
        spare=[partial(WorkerSlot.run, request=request) for request in own_requests],
    )
    return {job.at_point: slot for job, slot in warmed if slot}


def _time_jobs(
    testbed: Testbed, jobs: Sequence[_Job], warm_slots: Mapping[_PeerAtPoint, WorkerSlot]
) -> Iterator[tuple[_Job, Peer]]:
    """Time peers one at a time on each device, each in its warm slot if it has one there, and yield the outcomes."""

    def time_peer(slot: WorkerSlot, job: _Job) -> tuple[_Job, Peer]:
        """Time one peer, and return its measurement or the reason why there is none."""
        warm = warm_slots.get(job.at_point)
        if warm and warm.lease is slot.lease:
            slot = dataclasses.replace(slot, number=warm.number)
        result = slot.run(Measure(job.case, testbed.seed, peer=job.name)).result
        if result.measurement:
            return job, Peer(result.measurement)
        return job, Peer(skipped=_explain_unmeasured_peer(result), reason=result.reason)

    return testbed.map_on_workers(
        "timing peers", time_peer, jobs, lambda job: testbed.hint(job.case), alone=True, keeps_idle_workers=True
    )


def _explain_unmeasured_peer(result: Result) -> str:
    """Return one line on why a peer has no measurement. The result's message would call the peer "the kernel"."""
    why = first_line(result.message)
    for finding in result.findings:
        if finding.exception:
            why = f"it raised {': '.join(filter(None, [finding.exception, finding.exception_text]))}"
        elif finding.kind is FaultKind.CRASH:
            why = f"it {', '.join(finding.severity) or 'crashed or hung'}"  # a crash's figure is named by its symptom
    return shorten(why, _MAX_MESSAGE_LENGTH)
