"""Tells from a branch's runs which cases have left the manifest."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..records.history import CaseHistory
from .lineage import Heading

_CHOOSE_THEIR_OWN_CASES = ("explore", "adopt")


@dataclass
class _Record:
    case: CaseHistory
    seeds: set[int] = field(default_factory=set)
    is_only_nightly: bool = True
    # The one that it last ran from, if that run recorded it.
    manifest: str | None = None
    # How many full runs have lacked it since it last ran, and the most that did before it came back.
    missed: int = 0
    most_missed: int = 0


class Attendance:
    """Sets `is_gone`. A run that does not record its filters is taken to be full if it has most of the usual cases."""

    def __init__(self) -> None:
        self._records: defaultdict[tuple[str, str], dict[str, _Record]] = defaultdict(dict)

    def note(self, run: Heading, present: Sequence[CaseHistory]) -> None:
        by_place: defaultdict[tuple[str, str], dict[str, CaseHistory]] = defaultdict(dict)
        for case in present:
            by_place[case.hardware, f"{case.kind} {case.method}"][case.id] = case
        for place, cases in by_place.items():
            records = self._records[place]
            if absent := [it for name, it in records.items() if name not in cases and not it.case.is_gone]:
                self._miss(run, absent, cases)
            for name, case in cases.items():
                record = records.get(name) or records.setdefault(name, _Record(case))
                record.most_missed, record.missed = max(record.most_missed, record.missed), 0
                record.is_only_nightly &= not run.scope or run.scope.is_nightly
                record.manifest = run.scope.manifest if run.scope else None
                if len(record.seeds) < 2:
                    record.seeds.add(run.seed)

    def _miss(self, run: Heading, absent: Sequence[_Record], cases: dict[str, CaseHistory]) -> None:
        is_partial = (run.scope.flags or run.scope.is_cut_short) if run.scope else len(absent) > len(cases)
        if is_partial or run.command in _CHOOSE_THEIR_OWN_CASES:
            return
        operators = {case.op for case in cases.values()}
        for record in absent:
            case = record.case
            # A size that one seed drew is in no other seed's run, and its failure stands until it is tried again.
            if case.fault and case.op in operators and len(record.seeds) == 1 and run.seed not in record.seeds:
                continue
            if run.scope and record.is_only_nightly and not run.scope.is_nightly:
                continue
            if run.scope and run.scope.manifest != (record.manifest or ""):
                continue
            record.missed += 1
            case.is_gone = bool(run.scope) or record.missed > record.most_missed
