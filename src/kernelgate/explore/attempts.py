"""Tries one case that `explore` made up, and says what came of it."""

from dataclasses import dataclass
from enum import Enum

from msgspec.structs import replace

from ..execution.worker_slot import WorkerSlot
from ..manifest.values import case_id
from ..records.case import Case, Params
from ..records.coverage import CallCoverage, Site
from ..records.requests import Check, MeasureCoverage
from ..records.result import Reason, Result
from ..run.checking import build_check_request, run_check_request
from ..run.shrinking import find_failed_checks
from ..run.testbed import Testbed

# These find what depends on sizes and options. A case that reaches new code gets every check.
QUICK_CHECKS = ["accuracy", "side-effects", "memory", "autotune"]


class Outcome(Enum):
    """What became of a case. Each value is the words with which a run's notes count such cases."""

    CHECKED = "checked"
    # By the input maker or the reference in any way, or by the kernel on purpose.
    REFUSED = "refused"
    # These two are limits of kernelgate's, which are the same in every run.
    TOO_LARGE = "too large"
    CANNOT_RUN_HERE = "unable to run here"
    # It ran out of time or memory, or its worker was lost. On an idle machine it might have been checked.
    CUT_SHORT = "cut short"


_OUTCOMES_BY_REASON = {
    Reason.TOO_LARGE: Outcome.TOO_LARGE,
    Reason.NEEDS_GPU: Outcome.CANNOT_RUN_HERE,
    Reason.UNSUPPORTED: Outcome.CANNOT_RUN_HERE,
    Reason.TIMED_OUT: Outcome.CUT_SHORT,
    Reason.OUT_OF_MEMORY: Outcome.CUT_SHORT,
    Reason.MACHINERY_FAILED: Outcome.CUT_SHORT,
    Reason.KNOWN_FAILURE: Outcome.CHECKED,
}


@dataclass(frozen=True)
class Attempt:
    """What came of trying one case."""

    case: Case
    outcome: Outcome
    result: Result
    # None if the call did not return.
    reach: CallCoverage | None

    @property
    def has_failed(self) -> bool:
        """Whether the case was checked, and has a fault that the manifest does not expect."""
        return self.outcome is Outcome.CHECKED and bool(find_failed_checks(self.result))

    @property
    def can_be_varied(self) -> bool:
        """Whether variations of the case can show more: its ordinary call gives the right answer, and no empty one."""
        if self.outcome is not Outcome.CHECKED or self.result.reason == Reason.EMPTY:
            return False
        return not any(found.check == "accuracy" and found.verdict == "failed" for found in self.result.findings)

    @property
    def reached(self) -> set[Site]:
        """The lines, branches and mask outcomes that the case's call reached."""
        return self.reach.reached if self.reach else set()


class CaseRunner:
    """Runs made-up cases on a testbed, where the interpreter may take an estimated `call_limit_seconds` for a call."""

    def __init__(self, testbed: Testbed, call_limit_seconds: float) -> None:
        self._testbed = testbed
        self._call_limit_seconds = call_limit_seconds

    def try_case(
        self,
        slot: WorkerSlot,
        case: Case,
        checks: list[str],
        known_sites: set[Site] | None = None,
        compiles: bool = True,
    ) -> Attempt:
        """Measure a case's coverage on the worker `slot`, and check the case if it is legal and not too large.

        It gets `checks`, or every check if it reaches more than `known_sites`. With `compiles`, what the interpreter
        launches is also given to Triton's compiler, which accepts less.
        """
        covered = slot.run(MeasureCoverage(case, self._testbed.seed, self._call_limit_seconds))
        outcome = find_outcome(covered.result)
        if outcome is not Outcome.CHECKED:
            return Attempt(case, outcome, covered.result, None)

        request = build_check_request(self._testbed, case)
        reaches_new_code = covered.answer and known_sites is not None and not covered.answer.reached <= known_sites
        if request.checks is None and not reaches_new_code:
            request = replace(request, checks=checks)
        if not compiles:
            request = replace(request, records_launches=False)
        result = run_check_request(self._testbed, slot, request)
        if result.verdict == "failed" and not find_failed_checks(result):
            # An `xfail` entry expects a failure of the manifest's own case, which a variation need not share.
            result = replace(result, verdict="passed", message="", findings=[])
        outcome = find_outcome(result)
        if outcome is Outcome.CHECKED and self._is_clamped_by_reference(slot, case, result):
            outcome = Outcome.REFUSED
        return Attempt(case, outcome, result, covered.answer)

    def _is_clamped_by_reference(self, slot: WorkerSlot, case: Case, result: Result) -> bool:
        """Return whether a shape mismatch in `result` arises only as the case asks for more elements than there are.

        A reference function that slices, as `x[:k]` does, clamps `k` instead of refusing it, which is no bug of the
        kernel. That is taken to be so if the kernel gives as many elements as an argument asks for, the reference gives
        fewer, and the two agree on the shape once that argument is lowered below the reference's size. The last part
        takes one more check, on the worker `slot`. It tells clamping from a kernel that takes its size from the wrong
        argument.
        """
        mismatches = [finding.shapes for finding in result.findings if finding.shapes]
        for kernel_shape, reference_shape in mismatches:
            if len(kernel_shape) != len(reference_shape):
                continue
            lowered = _lower_below_reference(case.params, kernel_shape, reference_shape)
            if not lowered:
                return False
            probe = slot.run(Check(with_params(case, case.params | lowered), self._testbed.seed, ["accuracy"])).result
            return not any(finding.shapes for finding in probe.findings)
        return False


def find_outcome(result: Result) -> Outcome:
    """Return what became of a made-up case, from the result of calling or checking it."""
    if result.reason in _OUTCOMES_BY_REASON:
        return _OUTCOMES_BY_REASON[result.reason]
    if result.verdict not in ("passed", "failed"):  # the input maker or the reference raised, or the project skipped it
        return Outcome.REFUSED
    # The other checks vary a call that the kernel has accepted, and each knows whether it may be refused.
    if any(finding.is_refusal and finding.check == "accuracy" for finding in result.findings):
        return Outcome.REFUSED
    return Outcome.CHECKED


def with_params(case: Case, params: Params) -> Case:
    """Return a copy of a case with other parameters, and with the id that belongs to them."""
    return replace(case, params=params, id=case_id(case.operator.name, params), ranges={})


def _lower_below_reference(params: Params, kernel_shape: list[int], reference_shape: list[int]) -> Params:
    """Return new values for those `params` that made the kernel's output larger than the reference's, to test again.

    On each axis where `kernel_shape` is the larger, each parameter that equals its size is mapped to the size in
    `reference_shape` less 1. Return an empty dict if on some axis the kernel's size is the smaller, or is the larger
    but equals no parameter.
    """
    lowered: Params = {}
    for kernel_size, reference_size in zip(kernel_shape, reference_shape, strict=True):
        if kernel_size == reference_size:
            continue
        names = [name for name, value in params.items() if type(value) is int and value == kernel_size]
        if kernel_size < reference_size or not names:
            return {}
        lowered |= dict.fromkeys(names, max(reference_size - 1, 0))
    return lowered
