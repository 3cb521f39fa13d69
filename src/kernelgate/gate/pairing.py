"""Times the work tree's perf cases against those of another tree: the merge base, or the work tree itself.

It gathers what each side did, and leaves the verdict to `judging`. The other tree is called the base throughout.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from ..compare.confirmation import worse_of_rounds
from ..compare.paired import merge_turns
from ..compare.stored import compare_to_stored
from ..execution.worker_slot import WorkerSlot
from ..judging.case import is_unusable
from ..judging.plan import PlannedCase
from ..records.baseline import Baseline
from ..records.case import Case
from ..records.requests import CallDigests, DigestTimedCall, Measure, MeasureHostCosts, Reply
from ..records.result import Reason, Result
from ..records.tree import Tree
from ..report.causes import describe_differences
from ..run import timing
from ..run.costing import CostMeasurer
from ..run.peers import Peers, time_peers, with_peers
from ..run.testbed import Testbed
from ..run.timing import TimingOutcome
from .identical import has_identical_device_work, judge_by_host_costs
from .turns import Turns, take_turns

# A process takes seconds to start, and the three modes of a point share their compilations.
_PRECOMPILED_CASES_PER_PROCESS = 12


@dataclass(frozen=True)
class OtherSide:
    """The tree that the work tree is timed against, and how it is to be used."""

    tree: Tree
    stored: Baseline = field(default_factory=dict)
    # The two trees should have had different environments, so `stored` has a say too.
    stored_decides: bool = False
    # By id, a result that says why a case cannot be run there.
    obstacles: Mapping[str, Result] = field(default_factory=dict)
    # Whether a case that asks the same of the device on both sides is spared the turns there.
    spares_identical: bool = True


@dataclass(frozen=True)
class PairedResult:
    """What each side did with one case. The head's result holds any comparisons."""

    planned: PlannedCase
    base: Result | None
    head: Result
    # The two sides' outputs and gradients agree in every bit.
    has_same_outputs: bool


@dataclass
class _CaseProgress:
    """What has been learnt of one case, which later rounds reuse. Only the slot that has the case changes it."""

    planned: PlannedCase
    # The base's version of the case. None if the base lacks the case or cannot run it.
    base_case: Case | None
    # The base's latest result, or the obstacle that keeps it from having one.
    base_result: Result | None
    # A sample is one untimed call, which gives digests of the outputs and of the device's work.
    base_sample: Reply[CallDigests] | None = None
    head_sample: Reply[CallDigests] | None = None
    # What the base's autotuners chose, once both samples succeeded. Unchanged kernels keep it on both sides.
    autotune_choices: dict[str, str] | None = None
    # The final word on a case that was found identical on both sides while it was precompiled.
    result_if_identical: TimingOutcome | None = None
    # The reply of a case that is measured alone, if it broke its process while it was precompiled.
    crash: Reply[Any] | None = None
    # Why each discarded turn was discarded.
    discarded: list[str] = field(default_factory=list)
    # The head's device time over the base's, for each turn that was kept.
    device_ratios: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Pairing:
    """Times some perf cases on both sides. `prepare_pairing` builds one."""

    testbed: Testbed
    other: OtherSide
    peers: Peers
    costing: CostMeasurer
    # By case id.
    progress: Mapping[str, _CaseProgress]

    def time_cases(self) -> Iterator[PairedResult]:
        """Time each case on both sides, confirm any shift in fresh processes, and yield both sides' results."""
        cases = [progress.planned.case for progress in self.progress.values()]
        needs_base = any(progress.base_case for progress in self.progress.values())
        trees = [self.other.tree] if needs_base else []
        for case, result in timing.time_until_confirmed(self.testbed, cases, self._time_one_round, *trees):
            entry = self.other.stored.get(case.id)
            if result.measurement and entry:
                drift = compare_to_stored(entry, result.measurement, self.testbed.environment, case.thresholds)
                result = replace(result, drift=drift)
            yield _pair_results(self.progress[case.id], with_peers(result, self.peers))

    def device_ratios(self, case: Case) -> list[float]:
        """Return the head's device time divided by the base's, for each pair of a case's timings so far."""
        return self.progress[case.id].device_ratios

    def note_discarded_turns(self) -> None:
        """Add remarks to the report that count, by cause, the pairs of timings that were discarded as disturbed."""
        counts = Counter(why for progress in self.progress.values() for why in progress.discarded)
        for why, count in counts.items():
            self.testbed.notes.remarks.append(f"{count} turns were discarded and repeated: {why}.")

    def precompile(self, slot: WorkerSlot, progress: _CaseProgress) -> None:
        """Compile a case's kernels before timing, by calling it once at the base and the head on a shared GPU.

        The calls' replies are kept in `progress`, the case's state, so that not even a crash is rerun. Autotuned ones
        are discarded, since tuning on a shared GPU is unreliable. If both sides give the GPU identical work, the case
        may get its result here.
        """
        assert progress.base_case
        base = self._sample(slot, progress.base_case, self.other.tree, {})
        head = self._sample(slot, progress.planned.case, None, {})
        is_tuned = any(reply.answer and reply.answer.tuned for reply in (base, head))
        if timing.has_crashed_worker(base) or (base.answer and not is_tuned):
            progress.base_sample = base
        if timing.has_crashed_worker(head) or (head.answer and not is_tuned):
            progress.head_sample = head
        if not is_tuned and has_identical_device_work(base, head):
            progress.result_if_identical = self._judge_without_turns(slot, progress, {}, is_shared=True)

    def _time_one_round(self, slot: WorkerSlot, case: Case) -> TimingOutcome:
        """Compare a case's two sides in one pair of processes, or measure the head alone if the base cannot run it."""
        progress = self.progress[case.id]
        if not progress.base_case:
            return self._measure_head_alone(slot, progress)
        if progress.result_if_identical:
            return progress.result_if_identical
        if progress.autotune_choices is None:
            settled = self._settle_by_samples(slot, progress)
            if settled:
                return settled
        turns = self._time_in_turns(slot, progress)
        if turns.head.result.measurement is None:
            return TimingOutcome(turns.head.result)
        if turns.base.result.measurement is None:
            return self._measure_head_alone(slot, progress)
        for before, after in turns.kept:
            if before.main_metric == "device_us" and before.time.typical:
                progress.device_ratios.append(after.time.typical / before.time.typical)
        timed = _summarise_turns(turns)
        if self.other.stored_decides:
            return self._add_stored_comparison(slot, progress, timed)
        return timed

    def _settle_by_samples(self, slot: WorkerSlot, progress: _CaseProgress) -> TimingOutcome | None:
        """Call a case once on each side, untimed, and return its outcome if that makes a timed comparison needless.

        It does if a side fails, or if both give the GPU identical work at the same host cost. Returns None if the sides
        must be timed alternately. `progress` is the case's state, which keeps the replies.
        """
        assert progress.base_case
        base = progress.base_sample or self._sample(slot, progress.base_case, self.other.tree, {})
        choices = base.answer.tuned if base.answer else {}
        head = progress.head_sample or self._sample(slot, progress.planned.case, None, choices)
        progress.base_sample, progress.head_sample = base, head
        progress.base_result = base.result
        if not head.answer:
            return TimingOutcome(head.result)
        if not base.answer:
            return self._measure_head_alone(slot, progress)
        progress.autotune_choices = choices
        if has_identical_device_work(base, head):
            return self._judge_without_turns(slot, progress, choices, is_shared=False)
        return None

    def _sample(self, slot: WorkerSlot, case: Case, tree: Tree | None, choices: dict[str, str]) -> Reply[CallDigests]:
        """Call a case once in a tree with these autotune choices, for digests of its outputs and its device work."""
        return slot.run(DigestTimedCall(case, self.testbed.seed, choices, self.testbed.lines_to_watch(tree)), tree)

    def _judge_without_turns(
        self, slot: WorkerSlot, progress: _CaseProgress, choices: dict[str, str], is_shared: bool
    ) -> TimingOutcome | None:
        """Try to pass a case whose GPU work is identical on both sides by measuring only its CPU-side costs, once.

        Returns the outcome if none has moved, or None if the case must be timed in full. `progress` is the case's
        state, `choices` the autotune configs to use, and `is_shared` says that other workers are using the GPU.
        """
        other, seed, case = self.other, self.testbed.seed, progress.planned.case
        assert progress.base_case
        # A stored baseline and peers are compared by device time, which this measurement does not give.
        if not other.spares_identical or other.stored_decides or self.peers.get(case.id):
            return None
        base = slot.run(MeasureHostCosts(progress.base_case, seed, choices), other.tree)
        head = slot.run(MeasureHostCosts(case, seed, choices))
        timed = judge_by_host_costs(base, head, progress.base_case, is_shared)
        if timed:
            progress.base_result = base.result
        return timed

    def _time_in_turns(self, slot: WorkerSlot, progress: _CaseProgress) -> Turns:
        """Time a case's two sides alternately, both with the base's autotune choices."""
        seed, choices = self.testbed.seed, progress.autotune_choices
        assert progress.base_case and choices is not None
        base_request = Measure(progress.base_case, seed, tuned=choices, is_turn=True)
        head_request = Measure(progress.planned.case, seed, tuned=choices, is_turn=True)
        turns = take_turns(
            lambda: self.costing.measure(slot, base_request, self.other.tree),
            lambda: self.costing.measure(slot, head_request),
            progress.base_case,
            len(self.progress),
        )
        progress.discarded += turns.discarded
        progress.base_result = turns.base.result
        return turns

    def _measure_head_alone(self, slot: WorkerSlot, progress: _CaseProgress) -> TimingOutcome:
        """Measure only the head's side of a case, and compare it with the stored baseline if the base is unusable."""
        case = progress.planned.case
        entry = None
        if progress.base_result and is_unusable(progress.base_result):
            entry = self.other.stored.get(case.id)
        request = Measure(case, self.testbed.seed, tuned=entry.measurement.tuned if entry else {})
        reply = progress.crash or self.costing.measure(slot, request)
        return timing.compare_with_entry(entry, reply, progress.planned.at_base or case, processes=2)

    def _add_stored_comparison(self, slot: WorkerSlot, progress: _CaseProgress, paired: TimingOutcome) -> TimingOutcome:
        """Time the head against the stored baseline too, and return the worse of that and `paired`, its outcome so far.

        This is for a change to dependency pins, which timing against the base cannot show, as both sides run in one
        environment. A case that the baseline lacks is undecided. `progress` is the case's state.
        """
        case = progress.planned.case
        result = replace(paired.result, reason=Reason.PINS_CHANGED)
        entry = self.other.stored.get(case.id)
        if not entry:
            note = "the change touches dependency pins, and no stored baseline has this case; see --base-python"
            undecided = [replace(paired.comparisons[0], verdict="undecided", interval=None, note=note)]
            return TimingOutcome(result, worse_of_rounds(paired.comparisons, undecided), paired.causes)
        reply = self.costing.measure(slot, Measure(case, self.testbed.seed, tuned=entry.measurement.tuned))
        stored = timing.compare_with_entry(entry, reply, progress.planned.at_base or case, processes=2)
        if not stored.comparisons:
            return stored
        noted = [
            replace(comparison, note=comparison.note or "against the stored baseline")
            for comparison in stored.comparisons
        ]
        return TimingOutcome(result, worse_of_rounds(paired.comparisons, noted), stored.causes or paired.causes)


def prepare_pairing(testbed: Testbed, plan: Sequence[PlannedCase], other: OtherSide) -> Pairing:
    """Return a `Pairing` that is ready to time the cases in `plan` against `other`, the checkout to compare with.

    It first compiles both sides' kernels, and if asked to, times the other implementations that the manifest lists.
    """
    by_id = {}
    for planned in plan:
        obstacle = other.obstacles.get(planned.case.id)
        by_id[planned.case.id] = _CaseProgress(planned, None if obstacle else planned.at_base, base_result=obstacle)
    peers = time_peers(testbed, [planned.case for planned in plan])
    pairing = Pairing(testbed, other, peers, CostMeasurer(), by_id)

    unpaired = [progress for progress in by_id.values() if not progress.base_case]
    crashes = timing.compile_ahead(testbed, [progress.planned.case for progress in unpaired])
    for progress in unpaired:
        progress.crash = crashes.get(progress.planned.case.id)
    if timing.should_compile_ahead(testbed):
        # A found case was compiled on both sides when it was rehearsed, and more processes would each import the tests.
        uncompiled = [one for one in by_id.values() if one.base_case and not one.planned.case.found_in]
        compiling = testbed.map_on_workers(
            "compiling",
            pairing.precompile,
            uncompiled,
            lambda progress: testbed.hint(progress.planned.case),
            items_a_slot=_PRECOMPILED_CASES_PER_PROCESS,
        )
        list(compiling)  # the work is done as the iterator is consumed
    return pairing


def _summarise_turns(turns: Turns) -> TimingOutcome:
    """Merge the alternating timings of the base and the head for one case into a single outcome.

    It holds the head's merged measurement, each metric's comparison, and what differs between the two sides.
    """
    before, after = (merge_turns(side) for side in zip(*turns.kept, strict=True))
    versions = turns.base.environment.versions, turns.head.environment.versions
    result = replace(turns.head.result, measurement=after)
    return TimingOutcome(result, turns.comparisons, describe_differences(before, after, versions, turns.comparisons))


def _pair_results(progress: _CaseProgress, head: Result) -> PairedResult:
    """Bundle a timed case's final result at the head with the base's, and say if their outputs agree in every bit.

    `progress` is the case's state. The kernels launched and the lines run in its untimed calls are added to the
    results.
    """
    base, base_sample, head_sample = progress.base_result, progress.base_sample, progress.head_sample
    if base and base_sample:
        base = replace(base, launched=base_sample.result.launched)
    if head_sample:
        head = replace(head, launched=head_sample.result.launched, reached=head_sample.result.reached)
    digests = [sample.answer.outputs for sample in (base_sample, head_sample) if sample and sample.answer]
    return PairedResult(progress.planned, base, head, has_same_outputs=len(digests) == 2 and digests[0] == digests[1])
