"""Sets the base's kernel and judges beside the change's, on the same inputs."""

from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from ..execution.pool import WorkerSlot
from ..judging.faults import faults_of
from ..judging.plan import Owed
from ..records.case import Case, argument_of, without_reference
from ..records.requests import Check, Fingerprint, Judge, MakeInputs, Observe, Parcel, Reply
from ..records.result import Reason, Result
from ..records.tree import Tree
from ..run.checking import check_one
from ..run.testbed import Testbed

# By the name of each argument, or of each part of one: the digest of its form, and that of its values.
Digests = dict[str, str]


class BaseSide:
    """`pairs` has the base's and the change's version of one case of each operator, to show renamed arguments."""

    def __init__(self, testbed: Testbed, tree: Tree, pairs: Mapping[str, tuple[Case, Case]]) -> None:
        self._testbed, self.tree, self._pairs = testbed, tree, pairs
        self._fingerprints: dict[str, tuple[Reply[Digests], Reply[Digests]]] = {}

    def fingerprints(self, slot: WorkerSlot, old: Case, new: Case) -> tuple[Reply[Digests], Reply[Digests]]:
        """Digest the inputs that the base and the change make for a case."""
        if new.id not in self._fingerprints:
            seed = self._testbed.seed
            self._fingerprints[new.id] = slot.run(Fingerprint(old, seed), self.tree), slot.run(Fingerprint(new, seed))
        return self._fingerprints[new.id]

    def renamed_arguments(self, slot: WorkerSlot, op: str) -> dict[str, str]:
        """Give the change's name for each argument that the base calls otherwise."""
        if op not in self._pairs:
            return {}
        old, new = self.fingerprints(slot, *self._pairs[op])
        return _renamed(old.answer or {}, new.answer or {})

    def check(self, slot: WorkerSlot, owed: Owed, request: Check) -> Result:
        """Make of the base's kernel a request that was made of the change's, with the change's inputs."""
        case = owed.for_base
        assert case
        request = replace(request, case=case, dump=None, lines=self._testbed.lines_to_watch(self.tree))
        if not case.is_adopted and self._has_other_inputs(slot, owed):
            made = slot.run(MakeInputs(owed.case, request.seed)).answer
            if made:
                request = replace(request, inputs=self._for_the_base(slot, case, made))
        if case.kind == "perf":
            return slot.run(request, self.tree).result
        return check_one(self._testbed, slot, request, self.tree)

    def compare_kernels(self, slot: WorkerSlot, old: Case, new: Case) -> Result:
        """Give both kernels the change's inputs, and compare. A skip or an error says why that cannot be done."""
        observed = slot.run(Observe(without_reference(new), self._testbed.seed))
        if not observed.answer:
            return replace(observed.result, verdict="error")
        return self._judge(slot, without_reference(old), observed.answer)

    def put_to_the_change(self, slot: WorkerSlot, old: Case, new: Case) -> Result:
        """Give the change's kernel the base's inputs, and judge its results by the base's reference or kernel."""
        seed = self._testbed.seed
        made = slot.run(MakeInputs(old, seed), self.tree)
        if not made.answer:
            return replace(made.result, verdict="error", reason=made.result.reason or Reason.BROKEN_AT_BASE)
        inputs = replace(made.answer, renamed=self.renamed_arguments(slot, new.operator.name))
        observed = slot.run(Observe(new if old.has_reference else without_reference(new), seed, inputs))
        result = self._judge(slot, old, observed.answer) if observed.answer else observed.result
        if result.reason == Reason.OUT_OF_MEMORY and old.has_reference:  # a reference needs far more than a kernel
            return self.put_to_the_change(slot, without_reference(old), new)
        return result

    def _has_other_inputs(self, slot: WorkerSlot, owed: Owed) -> bool:
        if not owed.at_base:
            return True
        old, new = self.fingerprints(slot, owed.at_base, owed.case)
        if old.answer is None or new.answer is None:
            return False
        # The base's kernel may not take an argument that the change adds.
        return len(old.answer) == len(new.answer) and sorted(old.answer.values()) != sorted(new.answer.values())

    def _for_the_base(self, slot: WorkerSlot, case: Case, parcel: Parcel) -> Parcel:
        renamed = self.renamed_arguments(slot, case.operator.name)
        return replace(parcel, renamed={new: old for old, new in renamed.items()})

    def _judge(self, slot: WorkerSlot, old: Case, observed: Parcel) -> Result:
        judged = slot.run(Judge(old, self._testbed.seed, self._for_the_base(slot, old, observed)), self.tree).result
        # Only the base's own code runs there.
        if any(fault.kind in ("exception", "crash or hang") for fault in faults_of(judged)):
            return replace(judged, verdict="error", reason=judged.reason or Reason.BROKEN_AT_BASE)
        return judged


def _renamed(old: Digests, new: Digests) -> dict[str, str]:
    """Pair an argument that is gone with one that has come: by its values if they are the same, or else by its form."""
    renamed: dict[str, str] = {}
    for words in (2, 1):
        before, after = (_by_argument(digests, words) for digests in (old, new))
        for gone in before:
            if gone in after or gone in renamed:
                continue
            come = [name for name in after if name not in before and name not in renamed.values()]
            if alike := [name for name in come if after[name] == before[gone]]:
                renamed[gone] = alike[0]
    return renamed


def _by_argument(digests: Digests, words: int) -> dict[str, list[list[str]]]:
    parts = defaultdict(list)
    for name, digest in digests.items():
        parts[argument_of(name)].append(digest.split()[:words])
    return dict(parts)
