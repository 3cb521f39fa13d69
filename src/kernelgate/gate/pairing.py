"""Times the work tree's perf cases beside those of another tree: the merge base, or the work tree itself.

It gathers what each side did, and leaves the verdict to `judging`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from ..compare.confirmation import gravest
from ..compare.paired import merged
from ..compare.stored import against_baseline
from ..execution.pool import WorkerSlot
from ..judging.case import is_unusable
from ..judging.plan import Owed
from ..records.baseline import Baseline
from ..records.case import Case
from ..records.requests import Glance, Measure, OutputSample, Reply, Sample
from ..records.result import Reason, Result
from ..records.tree import Tree
from ..report.causes import causes
from ..run import timing
from ..run.costing import Costing
from ..run.testbed import Testbed
from ..run.timing import Timed
from .identical import are_identical, cleared
from .turns import take_turns

# A process takes seconds to start, and the three modes of a point share their compilations.
_AHEAD_A_PROCESS = 12


@dataclass(frozen=True)
class OtherSide:
    tree: Tree
    stored: Baseline = field(default_factory=dict)
    # The two trees should have had different environments, so `stored` has a say too.
    stored_decides: bool = False
    # By id, a result that says why a case cannot be run there.
    obstacles: Mapping[str, Result] = field(default_factory=dict)
    # Whether a case that asks the same of the device on both sides is spared the turns there.
    spares_identical: bool = True


@dataclass(frozen=True)
class Paired:
    """What each side did with one case. The change's result holds any comparisons."""

    owed: Owed
    base: Result | None
    head: Result
    # Their outputs and gradients agree in every bit.
    is_same: bool


class Pairing:
    def __init__(self, testbed: Testbed, plan: Sequence[Owed], other: OtherSide) -> None:
        self._testbed, self._other, self._costing = testbed, other, Costing(testbed.options.target)
        self._plan = {owed.case.id: owed for owed in plan}
        self._cases = [owed.case for owed in plan]
        self._paired = [owed for owed in plan if owed.at_base and owed.case.id not in other.obstacles]
        self._peers = timing.time_peers(testbed, self._cases)
        self._at_base = dict(other.obstacles)
        # What the base's autotuners chose. Unchanged kernels keep it on both sides, in every process.
        self._tuned: dict[str, dict[str, str]] = {}
        self._discarded: list[str] = []
        self.device_ratios: defaultdict[str, list[float]] = defaultdict(list)
        # By id, and by whether it is the base's.
        self._samples: dict[tuple[str, bool], Reply[OutputSample]] = {}
        self._cleared: dict[str, Timed] = {}
        paired = {owed.case.id for owed in self._paired}
        self._broken = timing.compile_ahead(testbed, [case for case in self._cases if case.id not in paired])
        ahead = self._paired if timing.works_ahead(testbed) else []
        list(
            testbed.each(
                "compiling", self._work_ahead, ahead, lambda it: testbed.hint(it.case), items_a_slot=_AHEAD_A_PROCESS
            )
        )

    def evidence(self) -> Iterator[Paired]:
        trees = [self._other.tree] if self._paired else []
        for case, result in timing.confirmed(self._testbed, self._cases, self._time_once, *trees):
            if result.measurement and (entry := self._other.stored.get(case.id)):
                drift = against_baseline(entry, result.measurement, self._testbed.environment, case.thresholds)
                result = replace(result, drift=drift)
            yield self._paired_up(case, timing.with_peers(result, self._peers))

    def note_discarded(self) -> None:
        counted = Counter(self._discarded).items()
        self._testbed.notes.remarks.extend(f"{n} turns were discarded and repeated: {why}." for why, n in counted)

    def _paired_up(self, case: Case, head: Result) -> Paired:
        """Add to each side's result what its sample has shown."""
        base = self._at_base.get(case.id)
        theirs, ours = self._samples.get((case.id, True)), self._samples.get((case.id, False))
        if base and theirs:
            base = replace(base, launched=theirs.result.launched)
        if ours:
            head = replace(head, launched=ours.result.launched, reached=ours.result.reached)
        digests = [sample.answer.outputs for sample in (theirs, ours) if sample and sample.answer]
        return Paired(self._plan[case.id], base, head, is_same=len(digests) == 2 and digests[0] == digests[1])

    def _sample(self, slot: WorkerSlot, case: Case, tree: Tree | None, pins: dict[str, str]) -> Reply[OutputSample]:
        return slot.run(Sample(case, self._testbed.seed, pins, self._testbed.lines_to_watch(tree)), tree)

    def _work_ahead(self, slot: WorkerSlot, owed: Owed) -> None:
        """Sample both sides on a shared device, which compiles them too, and clear the case if they are identical.

        A broken process is kept, as once is enough. What an autotuner chose on a shared device is not.
        """
        assert owed.at_base
        base = self._sample(slot, owed.at_base, self._other.tree, {})
        head = self._sample(slot, owed.case, None, {})
        is_tuned = any(it.answer and it.answer.tuned for it in (base, head))
        for reply in (base, head):
            if timing.broke_its_process(reply) or (reply.answer and not is_tuned):
                self._samples[owed.case.id, reply is base] = reply
        if not is_tuned and are_identical(base, head) and (timed := self._glance(slot, owed, {}, is_shared=True)):
            self._cleared[owed.case.id] = timed

    def _glance(self, slot: WorkerSlot, owed: Owed, pins: dict[str, str], is_shared: bool) -> Timed | None:
        other, seed = self._other, self._testbed.seed
        # A stored baseline and peers are compared by device time, which a glance does not give.
        if not owed.at_base or not other.spares_identical or other.stored_decides or self._peers.get(owed.case.id):
            return None
        base = slot.run(Glance(owed.at_base, seed, pins), other.tree)
        timed = cleared(base, slot.run(Glance(owed.case, seed, pins)), owed.at_base, is_shared)
        if timed:
            self._at_base[owed.case.id] = base.result
        return timed

    def _time_once(self, slot: WorkerSlot, case: Case) -> Timed:
        at_base, seed = self._plan[case.id].at_base, self._testbed.seed
        if not at_base or case.id in self._other.obstacles:
            return self._unpaired(slot, case)
        if case.id in self._cleared:
            return self._cleared[case.id]
        if case.id not in self._tuned and (settled := self._sample_both(slot, at_base, case)):
            return settled
        old, new = (Measure(each, seed, tuned=self._tuned[case.id], is_turn=True) for each in (at_base, case))
        measure = self._costing.measure
        turns = take_turns(
            lambda: measure(slot, old, self._other.tree), lambda: measure(slot, new), at_base, len(self._cases)
        )
        self._discarded += turns.discarded
        self._at_base[case.id] = turns.base.result
        if turns.head.result.measurement is None:
            return Timed(turns.head.result)
        if turns.base.result.measurement is None:
            return self._unpaired(slot, case)
        on_device = [(one, other) for one, other in turns.kept if one.main_metric == "device_us" and one.time.typical]
        self.device_ratios[case.id] += [other.time.typical / one.time.typical for one, other in on_device]
        before, after = (merged(side) for side in zip(*turns.kept, strict=True))
        result = replace(turns.head.result, measurement=after)
        timed = Timed(
            result,
            turns.comparisons,
            causes(
                before, after, (turns.base.environment.versions, turns.head.environment.versions), turns.comparisons
            ),
        )
        return self._with_the_stored_baseline(slot, case, timed) if self._other.stored_decides else timed

    def _sample_both(self, slot: WorkerSlot, at_base: Case, case: Case) -> Timed | None:
        """Call each side once. Return None if both can run the case, and their times are yet to be compared."""
        base = self._samples.get((case.id, True)) or self._sample(slot, at_base, self._other.tree, {})
        pins = base.answer.tuned if base.answer else {}
        head = self._samples.get((case.id, False)) or self._sample(slot, case, None, pins)
        self._samples[case.id, True], self._samples[case.id, False] = base, head
        self._at_base[case.id] = base.result
        if not head.answer:
            return Timed(head.result)
        if not base.answer:
            return self._unpaired(slot, case)
        self._tuned[case.id] = base.answer.tuned
        if are_identical(base, head):
            return self._glance(slot, self._plan[case.id], base.answer.tuned, is_shared=False)
        return None

    def _unpaired(self, slot: WorkerSlot, case: Case) -> Timed:
        """Measure the change alone. A stored baseline may stand in for the base."""
        base = self._at_base.get(case.id)
        entry = self._other.stored.get(case.id) if base and is_unusable(base) else None
        request = Measure(case, self._testbed.seed, tuned=entry.measurement.tuned if entry else {})
        reply = self._broken.get(case.id) or self._costing.measure(slot, request)
        return timing.against_entry(entry, reply, self._plan[case.id].at_base or case, processes=2)

    def _with_the_stored_baseline(self, slot: WorkerSlot, case: Case, paired: Timed) -> Timed:
        result = replace(paired.result, reason=Reason.PINS_CHANGED)
        if not (entry := self._other.stored.get(case.id)):
            note = "the change touches dependency pins, and no stored baseline has this case; see --base-python"
            in_doubt = [replace(paired.comparisons[0], verdict="undecided", interval=None, note=note)]
            return Timed(result, gravest(paired.comparisons, in_doubt), paired.causes)
        reply = self._costing.measure(slot, Measure(case, self._testbed.seed, tuned=entry.measurement.tuned))
        stored = timing.against_entry(entry, reply, self._plan[case.id].at_base or case, processes=2)
        if not stored.comparisons:
            return stored
        noted = [replace(each, note=each.note or "against the stored baseline") for each in stored.comparisons]
        return Timed(result, gravest(paired.comparisons, noted), stored.causes or paired.causes)
