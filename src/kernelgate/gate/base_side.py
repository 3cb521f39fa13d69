"""Runs the base's kernel and judges on the same inputs as the head's kernel.

The base judges the head's values in one way only: a worker of the head calls its kernel (`CaptureResults`), and a
worker of the base judges what came out (`JudgeResults`). It uses its reference if the case has one, and otherwise its
own kernel.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from ..execution.worker_slot import WorkerSlot
from ..judging.faults import get_faults
from ..judging.plan import PlannedCase
from ..records.case import Case, without_reference
from ..records.requests import CaptureResults, Check, DigestInputs, JudgeResults, MakeInputs, Reply, TensorFile
from ..records.result import Reason, Result
from ..records.tree import Tree
from ..run.checking import run_check_request
from ..run.testbed import Testbed
from .fingerprints import Digests, match_renamed_arguments


class BaseSide:
    """Sends requests to the base's tree. In its methods, `old` is the base's version of a case and `new` the head's.

    `example_pairs` has both versions of one case of each operator, from which renamed arguments are worked out.
    """

    def __init__(self, testbed: Testbed, tree: Tree, example_pairs: Mapping[str, tuple[Case, Case]]) -> None:
        self._testbed, self._tree, self._example_pairs = testbed, tree, example_pairs
        self._fingerprints: dict[str, tuple[Reply[Digests], Reply[Digests]]] = {}

    def fingerprint_inputs(self, slot: WorkerSlot, old: Case, new: Case) -> tuple[Reply[Digests], Reply[Digests]]:
        """Return digests of the inputs that the base and the head make for a case, in that order. They are cached."""
        if new.id not in self._fingerprints:
            seed = self._testbed.seed
            self._fingerprints[new.id] = (
                slot.run(DigestInputs(old, seed), self._tree),
                slot.run(DigestInputs(new, seed)),
            )
        return self._fingerprints[new.id]

    def find_renamed_arguments(self, slot: WorkerSlot, op: str) -> dict[str, str]:
        """Map the base's name to the head's for each argument of an operator that the change renames."""
        if op not in self._example_pairs:
            return {}
        old, new = self.fingerprint_inputs(slot, *self._example_pairs[op])
        return match_renamed_arguments(old.answer or {}, new.answer or {})

    def check(self, slot: WorkerSlot, planned: PlannedCase, request: Check) -> Result:
        """Run on the base's kernel the correctness checks that `request` ran on the head's, and return the result.

        `planned` holds both sides' versions of the case, and `slot` is the worker to use. The base is sent the head's
        inputs if it would make different ones.
        """
        case = planned.for_base
        assert case
        request = replace(request, case=case, dump=None, lines=self._testbed.lines_to_watch(self._tree))
        if not case.is_adopted and self._needs_head_inputs(slot, planned):
            inputs = slot.run(MakeInputs(planned.case, request.seed)).answer
            if inputs:
                request = replace(request, inputs=self._with_base_argument_names(slot, case, inputs))
        if case.kind == "perf":
            return slot.run(request, self._tree).result
        return run_check_request(self._testbed, slot, request, self._tree)

    def judge_on_head_inputs(self, slot: WorkerSlot, old: Case, new: Case) -> Result:
        """Judge the head kernel's values on the head's inputs, with the base's kernel as the reference.

        A skip or an error says why they could not be compared.
        """
        observed = slot.run(CaptureResults(without_reference(new), self._testbed.seed))
        if not observed.answer:
            return replace(observed.result, verdict="error")
        return self._judge_outputs(slot, without_reference(old), observed.answer)

    def judge_on_base_inputs(self, slot: WorkerSlot, old: Case, new: Case) -> Result:
        """Judge the head kernel's values on the base's inputs, by the base's reference or else by its kernel."""
        seed = self._testbed.seed
        made = slot.run(MakeInputs(old, seed), self._tree)
        if not made.answer:
            return _as_base_error(made.result)
        inputs = replace(made.answer, renamed=self.find_renamed_arguments(slot, new.operator.name))
        observed = slot.run(CaptureResults(new if old.has_reference else without_reference(new), seed, inputs))
        result = self._judge_outputs(slot, old, observed.answer) if observed.answer else observed.result
        if result.reason == Reason.OUT_OF_MEMORY and old.has_reference:  # a reference needs far more than a kernel
            return self.judge_on_base_inputs(slot, without_reference(old), new)
        return result

    def _judge_outputs(self, slot: WorkerSlot, old: Case, observed: TensorFile) -> Result:
        """Have the base's code check the outputs that the head's kernel gave, and return the result.

        `observed` is the file with that call's inputs and outputs. `old` is the base's version of the case, whose
        reference, or else whose kernel, gives the expected values.
        """
        request = JudgeResults(old, self._testbed.seed, self._with_base_argument_names(slot, old, observed))
        result = slot.run(request, self._tree).result
        # Only the base's own code runs there, so an exception or a crash is not the head's fault.
        if any(fault.kind.is_abrupt for fault in get_faults(result)):
            return _as_base_error(result)
        return result

    def _needs_head_inputs(self, slot: WorkerSlot, planned: PlannedCase) -> bool:
        """Return whether the base must be sent the head's inputs for a case, as it would not make the same ones."""
        if not planned.at_base:
            return True
        old, new = self.fingerprint_inputs(slot, planned.at_base, planned.case)
        if old.answer is None or new.answer is None:
            return False
        # The base's kernel may not take an argument that the change adds.
        return len(old.answer) == len(new.answer) and sorted(old.answer.values()) != sorted(new.answer.values())

    def _with_base_argument_names(self, slot: WorkerSlot, case: Case, parcel: TensorFile) -> TensorFile:
        """Return a copy of `parcel`, which describes a file of the head's tensors, that the base can load.

        The copy maps each argument that the change renames from the head's name to the base's.
        """
        renamed = self.find_renamed_arguments(slot, case.operator.name)
        return replace(parcel, renamed={new: old for old, new in renamed.items()})


def _as_base_error(result: Result) -> Result:
    """Turn a result from the base into an error, whose reason is that the base is broken unless it has another."""
    return replace(result, verdict="error", reason=result.reason or Reason.BROKEN_AT_BASE)
