"""Works out from a branch's runs which cases have been removed from the manifest."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ..records.history import CaseHistory
from .lineage import RunHeader

_COMMANDS_THAT_CHOOSE_THEIR_CASES = ("explore", "adopt")

# A hardware model, a kind of case and a timing method. A run says nothing about a group of which it has no case.
_Group = tuple[str, str, str]


@dataclass
class _TrackedCase:
    """A case, and the circumstances in which it has run."""

    case: CaseHistory
    # At most two are kept, which is enough to tell that the case does not depend on the seed.
    seeds: set[int] = field(default_factory=set)
    is_only_nightly: bool = True
    # The manifest that the case last ran from.
    manifest: str = ""

    def add_run(self, run: RunHeader) -> None:
        """Note the seed and manifest of a run that had this case, and whether it was nightly.

        They later tell whether a run without the case shows that it was removed.
        """
        self.is_only_nightly &= run.scope.is_nightly
        self.manifest = run.scope.manifest
        if len(self.seeds) < 2:
            self.seeds.add(run.seed)

    def is_expected_in(self, run: RunHeader, operators: Collection[str]) -> bool:
        """Return whether a run should have included this test case, so that its absence means that it was deleted.

        The run had no filter, and ran these `operators`. A case is not expected if it comes from another manifest, or
        is nightly and the run is not. While its operator exists, nor is a one-off case, or a failing one of another
        seed.
        """
        if self.case.is_only_tried and self.case.op in operators:
            return False
        # A size that one seed drew is in no other seed's run, and its failure stands until it is tried again.
        is_of_another_seed = len(self.seeds) == 1 and run.seed not in self.seeds
        if (self.case.faults or self.case.regressions) and self.case.op in operators and is_of_another_seed:
            return False
        if self.is_only_nightly and not run.scope.is_nightly:
            return False
        return run.scope.manifest == self.manifest


class RemovalTracker:
    """Follows a branch's runs in order, and sets `is_removed` on each case that a run of the whole manifest lacks."""

    def __init__(self) -> None:
        self._tracked: defaultdict[_Group, dict[str, _TrackedCase]] = defaultdict(dict)

    def add_run(self, run: RunHeader, present: Sequence[CaseHistory]) -> None:
        """Record which cases the next run had, and mark as removed the known cases that it should also have had."""
        groups: defaultdict[_Group, dict[str, CaseHistory]] = defaultdict(dict)
        for case in present:
            groups[case.hardware, case.kind, case.method][case.id] = case
        for group, cases in groups.items():
            tracked = self._tracked[group]
            if _has_run_whole_manifest(run):
                operators = {case.op for case in cases.values()}
                for case_id in tracked.keys() - cases.keys():
                    if tracked[case_id].is_expected_in(run, operators):
                        tracked[case_id].case.is_removed = True
            for case_id, case in cases.items():
                if case_id not in tracked:
                    tracked[case_id] = _TrackedCase(case)
                tracked[case_id].add_run(run)


def _has_run_whole_manifest(run: RunHeader) -> bool:
    """Return whether a run took its cases from the manifest, had no filter, and did not stop early."""
    return not (run.scope.flags or run.scope.is_cut_short or run.command in _COMMANDS_THAT_CHOOSE_THEIR_CASES)
