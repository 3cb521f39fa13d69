"""Times the work tree's perf cases beside those of another tree: the merge base, or the work tree itself.

It gathers what each side did, and leaves the verdict to the policy.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from ..compare.confirmation import gravest
from ..compare.outputs import samples_differ
from ..compare.paired import merged
from ..compare.stored import against_baseline
from ..execution.pool import WorkerSlot
from ..records.baseline import Baseline
from ..records.case import Acceptance, Case
from ..records.requests import Measure, OutputSample, Reply, Sample
from ..records.result import Reason, Result
from ..records.tree import Tree
from ..report.causes import causes
from ..run import timing
from ..run.costing import Costing
from ..run.target import Target
from ..run.timing import Timed
from .plan import Owed
from .policy import is_no_worse, is_unusable
from .stand_in import against_the_base, with_the_bases_word
from .turns import take_turns

_DISAGREES = "its output differs from the base's"
# A process takes seconds to start, and the three modes of a point share their compilations.
_SAMPLES_A_PROCESS = 12


@dataclass(frozen=True)
class OtherSide:
    tree: Tree
    stored: Baseline = field(default_factory=dict)
    # The two trees should have had different environments, so `stored` has a say too.
    stored_decides: bool = False
    # By id, a result that says why a case cannot be run there.
    obstacles: Mapping[str, Result] = field(default_factory=dict)
    acceptances: Sequence[Acceptance] = ()
    # Whether a case that asks the same of the device on both sides is spared the turns there.
    spares_identical: bool = True


class Pairing:
    def __init__(self, target: Target, plan: Sequence[Owed], other: OtherSide) -> None:
        self._target, self._other, self._costing = target, other, Costing(target.options.target)
        self._plan = {owed.case.id: owed for owed in plan}
        self._cases = [owed.case for owed in plan]
        self._paired = [owed for owed in plan if owed.at_base and owed.case.id not in other.obstacles]
        self._peers = timing.time_peers(target, self._cases)
        paired = {owed.case.id for owed in self._paired}
        self._broken = timing.compile_ahead(target, [case for case in self._cases if case.id not in paired])
        self._samples = self._sample_side_by_side()
        self._at_base = dict(other.obstacles)
        # What the base's autotuners chose. Unchanged kernels keep it on both sides, in every process.
        self._tuned: dict[str, dict[str, str]] = {}
        self._wrong_on_both_sides: set[str] = set()
        self._identical: set[str] = set()
        self._discarded: list[str] = []
        self.device_ratios: defaultdict[str, list[float]] = defaultdict(list)

    def evidence(self) -> Iterator[tuple[Owed, Result | None, Result]]:
        """Yield each case with the base's result and the change's, which holds any comparisons."""
        trees = [self._other.tree] if self._paired else []
        for case, result in timing.confirmed(self._target, self._cases, self._time_once, *trees):
            if result.measurement and (entry := self._other.stored.get(case.id)):
                drift = against_baseline(entry, result.measurement, self._target.environment, case.thresholds)
                result = replace(result, drift=drift)
            yield self._plan[case.id], self._at_base.get(case.id), timing.with_peers(result, self._peers)

    def note_discarded(self) -> None:
        counted = Counter(self._discarded).items()
        self._target.notes.remarks.extend(f"{n} turns were discarded and repeated: {why}." for why, n in counted)

    def _sample_side_by_side(self) -> dict[tuple[str, bool], Reply[OutputSample]]:
        """Sample both sides with all cores, which compiles them too. Key the replies by id, and by being the base's.

        A broken process is kept, as once is enough. What an autotuner chose on a shared device is not.
        """
        target = self._target

        def sample(slot: WorkerSlot, owed: Owed) -> dict[tuple[str, bool], Reply[OutputSample]]:
            assert owed.at_base
            base = slot.run(Sample(owed.at_base, target.seed), self._other.tree)
            head = slot.run(Sample(owed.case, target.seed))
            is_tuned = any(it.answer and it.answer.tuned for it in (base, head))
            kept = [it for it in (base, head) if timing.broke_its_process(it) or (it.answer and not is_tuned)]
            return {(owed.case.id, it is base): it for it in kept}

        plan = self._paired if timing.works_ahead(target) else []
        found = target.each("compiling", sample, plan, lambda it: target.hint(it.case), items_a_slot=_SAMPLES_A_PROCESS)
        return {key: reply for each in found for key, reply in each.items()}

    def _time_once(self, slot: WorkerSlot, case: Case) -> Timed:
        at_base, seed = self._plan[case.id].at_base, self._target.seed
        if not at_base or case.id in self._other.obstacles:
            return self._unpaired(slot, case)
        if case.id not in self._tuned and (settled := self._compare_outputs(slot, at_base, case)):
            return settled
        old, new = (Measure(each, seed, tuned=self._tuned[case.id], is_turn=True) for each in (at_base, case))
        measure = self._costing.measure
        turns = take_turns(
            lambda host_only: measure(slot, replace(old, host_only=host_only), self._other.tree),
            lambda host_only: measure(slot, replace(new, host_only=host_only)),
            at_base,
            len(self._cases),
            case.id in self._identical,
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
        result = replace(turns.head.result, measurement=after, reason=Reason.IDENTICAL if turns.is_identical else None)
        if case.id in self._wrong_on_both_sides:
            result = replace(result, reason=Reason.FAILS_AT_BASE, message="it is wrong at this size, at the base too")
        timed = Timed(
            result,
            turns.comparisons,
            causes(
                before, after, (turns.base.environment.versions, turns.head.environment.versions), turns.comparisons
            ),
        )
        return self._with_the_stored_baseline(slot, case, timed) if self._other.stored_decides else timed

    def _compare_outputs(self, slot: WorkerSlot, at_base: Case, case: Case) -> Timed | None:
        """Return None if the two sides compute the same thing, so that their times can be compared."""
        target, tree = self._target, self._other.tree
        base = self._samples.get((case.id, True)) or slot.run(Sample(at_base, target.seed), tree)
        pins = base.answer.tuned if base.answer else {}
        head = self._samples.get((case.id, False)) or slot.run(Sample(case, target.seed, pins))
        self._at_base[case.id] = base.result
        if not head.answer:
            return Timed(head.result)
        if not base.answer:
            return self._unpaired(slot, case)
        differ = samples_differ(base.answer.values, head.answer.values)
        if differ and not case.has_reference:
            judged = against_the_base(slot, at_base, case, target.seed, tree)
            if (ours := with_the_bases_word(head.result, judged, self._other.acceptances)).verdict != "passed":
                return Timed(ours)
        elif differ:
            ours = timing.verify(target, slot, case)
            if ours.verdict in ("error", "skipped") and ours.reason != Reason.KNOWN_FAILURE:
                message = f"{_DISAGREES}, and the reference cannot run this size: {ours.message}"
                return Timed(target.result(case, "undecided", message, reason=Reason.UNVERIFIED))
            theirs = timing.verify(target, slot, at_base, tree)
            if ours.verdict == "failed" and (target.options.strict or not is_no_worse(ours, theirs)):
                self._at_base[case.id] = theirs
                return Timed(timing.wrong_at_this_size(ours, _DISAGREES))
            if ours.verdict == "failed":
                self._wrong_on_both_sides.add(case.id)
            elif theirs.verdict == "failed":
                self._at_base[case.id] = theirs
                return self._unpaired(slot, case)
        self._tuned[case.id] = base.answer.tuned
        is_alike = not differ and base.environment.versions == head.environment.versions
        if self._other.spares_identical and is_alike and base.answer.device_work == head.answer.device_work != "":
            self._identical.add(case.id)
        return None

    def _unpaired(self, slot: WorkerSlot, case: Case) -> Timed:
        """Measure the change alone, and ask the reference in the base's place. A stored baseline may stand in too."""
        base = self._at_base.get(case.id)
        entry = self._other.stored.get(case.id) if base and is_unusable(base) else None
        request = Measure(case, self._target.seed, tuned=entry.measurement.tuned if entry else {})
        reply = self._broken.get(case.id) or self._costing.measure(slot, request)
        if reply.answer and (verified := timing.verify(self._target, slot, case)).verdict == "failed":
            return Timed(timing.wrong_at_this_size(verified, "the base has no answer to compare with"))
        return timing.against_entry(entry, reply, self._plan[case.id].at_base or case, processes=2)

    def _with_the_stored_baseline(self, slot: WorkerSlot, case: Case, paired: Timed) -> Timed:
        result = replace(paired.result, reason=Reason.PINS_CHANGED)
        if not (entry := self._other.stored.get(case.id)):
            note = "the change touches dependency pins, and no stored baseline has this case; see --base-python"
            in_doubt = [replace(paired.comparisons[0], verdict="undecided", interval=None, note=note)]
            return Timed(result, gravest(paired.comparisons, in_doubt), paired.causes)
        reply = self._costing.measure(slot, Measure(case, self._target.seed, tuned=entry.measurement.tuned))
        stored = timing.against_entry(entry, reply, self._plan[case.id].at_base or case, processes=2)
        if not stored.comparisons:
            return stored
        noted = [replace(each, note=each.note or "against the stored baseline") for each in stored.comparisons]
        return Timed(result, gravest(paired.comparisons, noted), stored.causes or paired.causes)
