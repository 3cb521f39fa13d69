"""Perf cases of the work tree against those of another tree: the merge base, or the work tree itself."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from ...compare.confirmation import gravest
from ...compare.disturbance import discounted, disturbance
from ...compare.outputs import samples_differ
from ...compare.paired import merged
from ...compare.stored import against_baseline
from ...records.baseline import Baseline
from ...records.case import Case
from ...records.result import Result, Verdict
from ...records.task import Reply, Tree
from ...report.causes import causes
from ...runner.pool import Lane
from .job import Job
from .timing import Timed, against_entry, compile_ahead, confirmed, verify, with_peers
from .turns import take_turns

_DISAGREES = "its output differs from the base's"


class Pairing:
    """With `stored_decides`, the two trees should have had different environments, so `stored` has a say too."""

    def __init__(
        self,
        job: Job,
        base: Tree,
        at_base: list[Case],
        cases: list[Case],
        stored: Baseline,
        stored_decides: bool = False,
    ) -> None:
        self._job, self._base, self._cases = job, base, cases
        self._stored, self._stored_decides = stored, stored_decides
        wanted = {case.id for case in cases}
        self._at_base = {case.id: case for case in at_base if case.id in wanted}
        self._broken = compile_ahead(job, cases)
        if self._at_base:
            compile_ahead(job, list(self._at_base.values()), base)
        # What the base's autotuners chose. Unchanged kernels keep it on both sides, in every process.
        self._tuned: dict[str, dict[str, str]] = {}
        self._discarded: list[str] = []
        self.device_ratios: defaultdict[str, list[float]] = defaultdict(list)

    def results(self) -> Iterator[tuple[Case, Result]]:
        trees = [self._base] if self._at_base else []
        for case, result in confirmed(self._job, self._cases, self._time_once, *trees):
            if result.measurement and case.id in self._stored:
                drift = against_baseline(
                    self._stored[case.id], result.measurement, self._job.environment, case.thresholds
                )
                result = replace(result, drift=drift)
            yield case, result

    def note_discarded(self) -> None:
        self._job.notes += [
            f"{n} turns were discarded and repeated: {why}." for why, n in Counter(self._discarded).items()
        ]

    def _time_once(self, lane: Lane, case: Case, is_first: bool) -> Timed:
        if case.id in self._broken:
            return Timed(self._broken[case.id])
        if case.id not in self._at_base:
            return self._unpaired(lane, case, "new", "the base does not have this case")
        if case.id not in self._tuned and (settled := self._compare_outputs(lane, case)):
            return settled

        task = replace(self._job.task(case, "turn"), tuned=self._tuned[case.id])
        turns = take_turns(lane, task, self._at_base[case.id], self._base, len(self._cases))
        self._discarded += turns.discarded
        if turns.ours.result.measurement is None:
            return Timed(turns.ours)
        if turns.theirs.result.measurement is None:
            return self._base_failed(lane, case, turns.theirs)
        on_device = [(old, new) for old, new in turns.kept if old.main_metric == "device_us" and old.time.typical]
        self.device_ratios[case.id] += [new.time.typical / old.time.typical for old, new in on_device]
        before, after = (merged(side) for side in zip(*turns.kept, strict=True))
        ours = replace(turns.ours, result=replace(turns.ours.result, measurement=after))
        why = causes(before, after, (turns.theirs.environment.versions, ours.environment.versions))
        timed = Timed(with_peers(self._job, lane, case, ours) if is_first else ours, turns.comparisons, why)
        return self._with_the_stored_baseline(lane, case, timed, turns.theirs) if self._stored_decides else timed

    def _with_the_stored_baseline(self, lane: Lane, case: Case, paired: Timed, theirs: Reply) -> Timed:
        if not (entry := self._stored.get(case.id)):
            note = "the change touches dependency pins, and no stored baseline has this case; see --base-python"
            comparisons = [replace(paired.comparisons[0], verdict="undecided", note=note)]
            return Timed(paired.reply, gravest(paired.comparisons, comparisons), paired.causes)
        reply = lane.run(replace(self._job.task(case, "measure"), tuned=entry.measurement.tuned))
        if not (measured := reply.result.measurement):
            return Timed(reply)
        stored, why = against_entry(entry, measured, reply.environment, self._at_base[case.id])
        stored = [replace(each, note=each.note or "against the stored baseline") for each in stored]
        stored = discounted(stored, disturbance([reply.conditions, theirs.conditions]))
        return Timed(paired.reply, gravest(paired.comparisons, stored), why or paired.causes)

    def _compare_outputs(self, lane: Lane, case: Case) -> Timed | None:
        """None if the two sides compute the same thing, so that their times can be compared."""
        theirs = lane.run(self._job.task(self._at_base[case.id], "sample"), self._base)
        ours = lane.run(self._job.task(case, "sample"))
        if ours.result.verdict != "passed":
            return Timed(ours)
        if theirs.result.verdict != "passed":
            return self._base_failed(lane, case, theirs)
        if samples_differ(theirs.output_sample, ours.output_sample):
            result = verify(self._job, lane, case, ours.result, _DISAGREES)
            if result.verdict == "failed":
                return Timed(replace(ours, result=result))
            if not result.findings:
                return self._unpaired(lane, case, "undecided", f"{_DISAGREES}, and the reference cannot run this size")
            verified = lane.run(self._job.task(self._at_base[case.id], "verify"), self._base)
            if verified.result.verdict == "failed":
                return self._base_failed(lane, case, verified)
        self._tuned[case.id] = theirs.tuned
        return None

    def _base_failed(self, lane: Lane, case: Case, theirs: Reply) -> Timed:
        # In another environment, a package that is missing there says nothing about the base's code.
        lacks_a_package = self._base.python and "ModuleNotFoundError" in theirs.result.message
        if theirs.trouble in ("wrong tree", "out of memory") or lacks_a_package:
            return self._unpaired(lane, case, "error", f"the base could not be measured: {theirs.result.message}")
        return self._unpaired(lane, case, "new", f"it is broken at the base: {theirs.result.message}")

    def _unpaired(self, lane: Lane, case: Case, verdict: Verdict, message: str) -> Timed:
        reply = with_peers(self._job, lane, case, lane.run(self._job.task(case, "measure")))
        if reply.result.measurement:
            reply = replace(reply, result=replace(reply.result, verdict=verdict, message=message))
        return Timed(reply)
