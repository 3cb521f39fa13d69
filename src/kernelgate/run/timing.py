"""What `perf` and `gate` share: timing the peers, compiling ahead, and confirming a shift in fresh processes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from ..compare.confirmation import Round, agreed, needs_another_round
from ..compare.disturbance import discounted, disturbance
from ..compare.stored import against_baseline
from ..execution.pool import WorkerSlot
from ..judging.case import does_not_exist
from ..judging.speed import as_verification, judged
from ..records.baseline import Entry
from ..records.case import Case
from ..records.requests import Check, ListLaunches, Measure, MeasureCeilings, Reply, Timing, Warm
from ..records.result import Peer, Reason, Result
from ..records.tree import Tree
from ..report.causes import causes
from .testbed import Testbed

# A process takes seconds to start, which a few compilations must repay.
_WARM_UPS_A_PROCESS = 4

# By the case's id, and then by the peer's name.
Peers = dict[str, dict[str, Peer]]


@dataclass(frozen=True)
class Timed:
    """One process's, or one pair's, word on a case. Without comparisons, the result is final."""

    result: Result
    comparisons: Round = field(default_factory=list)
    causes: list[str] = field(default_factory=list)


def point_of(case: Case) -> str:
    """Name a perf case without its mode. The cases of one point have the same inputs."""
    return case.id.rpartition("/")[0]


def points(cases: Iterable[Case]) -> list[Case]:
    """Keep the last mode of each point, as the full pass does all that the others do."""
    return list({point_of(case): case for case in cases}.values())


def time_peers(testbed: Testbed, cases: Sequence[Case]) -> Peers:
    """Time the peers in processes of their own, which end before any kernel is timed."""
    wanted = [(case, name) for case in cases for name in case.operator.peers if testbed.options.peers]
    if not wanted:
        return {}

    def time_one(slot: WorkerSlot, each: tuple[Case, str]) -> tuple[str, str, Peer]:
        result = slot.run(Measure(each[0], testbed.seed, peer=each[1])).result
        why = result.message.partition("\n")[0].replace("the kernel", "it", 1)[:300]
        return each[0].id, each[1], Peer(result.measurement, "" if result.measurement else why)

    _warm(testbed, [Warm(case, testbed.seed, name) for case in points(cases) for name in case.operator.peers])
    peers: Peers = defaultdict(dict)
    for case_id, name, peer in testbed.each(
        "timing peers", time_one, wanted, lambda it: testbed.hint(it[0]), alone=True
    ):
        peers[case_id][name] = peer
    testbed.pool.stop()
    return {case.id: {name: peers[case.id][name] for name in case.operator.peers} for case in cases}


def with_peers(result: Result, peers: Peers) -> Result:
    return replace(result, peers=peers.get(result.id, {})) if result.measurement else result


def compile_ahead(testbed: Testbed, cases: Sequence[Case]) -> dict[str, Reply[Any]]:
    """Fill the compile caches with all cores. Return the replies of cases that broke their process: once is enough."""
    replies = _warm(testbed, [Warm(case, testbed.seed) for case in points(cases)])
    return {reply.result.id: reply for reply in replies if broke_its_process(reply)}


def broke_its_process(reply: Reply[Any]) -> bool:
    return reply.poisoned and reply.result.verdict == "failed" and reply.result.reason != Reason.OUT_OF_MEMORY


def works_ahead(testbed: Testbed) -> bool:
    """Whether it pays to do what is not timed beforehand, in several processes."""
    return testbed.pool.kind.needs_gpu and not testbed.pool.in_process


def _warm(testbed: Testbed, requests: Sequence[Warm]) -> list[Reply[None]]:
    if not works_ahead(testbed):
        return []

    def warm(slot: WorkerSlot, request: Warm) -> Reply[None]:
        return slot.run(request)

    return list(
        testbed.each("compiling", warm, requests, lambda it: testbed.hint(it.case), items_a_slot=_WARM_UPS_A_PROCESS)
    )


def confirmed(
    testbed: Testbed, cases: Sequence[Case], time_once: Callable[[WorkerSlot, Case], Timed], *also: Tree
) -> Iterator[tuple[Case, Result]]:
    """Yield each case's final result. One that has shifted is timed again in fresh processes, for each tree."""
    first: dict[str, Result] = {}
    rounds: defaultdict[str, list[Round]] = defaultdict(list)
    while cases:
        stage = "confirming in fresh processes" if first else "timing"
        if first:
            testbed.pool.stop()
        if first and also and testbed.pool.kind.needs_gpu:  # a large library's import is most of a round
            testbed.pool.start(*also, first=partial(_import, ListLaunches(cases[0], testbed.seed)))
        else:
            testbed.pool.start(*also)
        suspects = []
        for case, timed in testbed.each(
            stage, lambda slot, it: (it, time_once(slot, it)), cases, testbed.hint, alone=True
        ):
            if not timed.comparisons:
                yield case, timed.result
                continue
            first.setdefault(case.id, timed.result)
            rounds[case.id].append(timed.comparisons)
            if needs_another_round(rounds[case.id], testbed.environment):
                suspects.append(case)
            else:
                yield case, judged(first[case.id], agreed(rounds[case.id]), timed.causes)
        cases = suspects


def _import(request: ListLaunches, slot: WorkerSlot, tree: Tree) -> None:
    """Call a kernel once, untuned, for the imports that this takes."""
    slot.run(request, tree)


def existing(testbed: Testbed, timed: Iterable[tuple[Case, Result]]) -> Iterator[tuple[Case, Result]]:
    """Pass over each case that times a backward pass which its operator lacks, and which is then not owed."""
    for case, result in timed:
        if does_not_exist(case, result):
            testbed.owed.discard(case.id)
        else:
            yield case, result


def measure_ceilings(testbed: Testbed, cases: Sequence[Case]) -> None:
    """Measure the device for the roofline, which needs a `work` function. If that fails, the report goes without."""
    if testbed.environment.has_device_time and (counted := [case for case in cases if case.operator.work]):
        [reply] = testbed.pool.alone(lambda slot, case: slot.run(MeasureCeilings(case, testbed.seed)), counted[:1])
        testbed.notes.ceilings[testbed.environment.hardware] = reply.answer


def against_entry(entry: Entry | None, reply: Reply[Timing], case: Case, processes: int = 1) -> Timed:
    """Compare a measurement with a stored one, at the case's thresholds. So many `processes` share the device."""
    measured = reply.result.measurement
    if not (entry and measured and reply.answer):
        return Timed(reply.result)
    comparisons = against_baseline(entry, measured, reply.environment, case.thresholds)
    why = causes(entry.measurement, measured, (entry.source.versions, reply.environment.versions), comparisons)
    return Timed(reply.result, discounted(comparisons, disturbance(reply.answer.conditions, processes=processes)), why)


def verify(testbed: Testbed, slot: WorkerSlot, case: Case, tree: Tree | None = None) -> Result:
    """Ask the reference about every value of a perf case, whose size no correctness case may have."""
    request = Check(case, testbed.seed, ["accuracy"], lines=testbed.lines_to_watch(tree), is_whole=True)
    return as_verification(case, slot.run(request, tree).result, testbed.device)
