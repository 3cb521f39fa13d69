"""Judges a kernel's tensors, one at a time, by given limits."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

import torch

from ...records.faults import FaultKind, describe_fault
from . import mismatch
from .comparer import Comparer
from .limits import AnswerLimits
from .observation import Observation, Tensors, is_gradient, unpack_fp4
from .tolerance import Tolerance

# A wrong result that would pass: zeros, or the truth times 1.05. "exempt": the truth is zero. Findings store these.
UnnoticedError = Literal["zeros", "scaled", "exempt"]


@dataclass(frozen=True)
class TensorJudgement:
    """Whether one of a kernel's tensors is right, and if not, what is wrong with it."""

    tensor: str
    # It is NONE if the tensor is right.
    kind: FaultKind = FaultKind.NONE
    detail: str = ""
    # These two are set only if the tensor's values were measured against a limit.
    error: float | None = None
    limit: float | None = None
    severity: dict[str, float] = field(default_factory=dict)
    # It was judged by its distribution over many calls.
    is_by_distribution: bool = False
    # Where they differ: the kernel's shape, and the reference's.
    shapes: list[list[int]] = field(default_factory=list)
    # The tolerance that it was held to, which may be wider than its answer's narrowest.
    tolerance: Tolerance | None = None
    allows_for_fp8: bool = False
    # As in a finding.
    qualifier: str = ""

    @property
    def message(self) -> str:
        """The kind of fault and its detail, as a failed finding words them."""
        return describe_fault(self.kind, self.qualifier, self.detail)

    @property
    def is_wrong(self) -> bool:
        """Whether the tensor has any fault."""
        return bool(self.kind)

    @property
    def is_over_limit(self) -> bool:
        """Whether the tensor's fault is an error above its limit, which wider limits might admit."""
        return self.is_wrong and self.error is not None


def describe_faults(judgements: Collection[TensorJudgement]) -> str:
    """Join the details of the wrong tensors into one message, which is empty if all are right."""
    return "; ".join(judgement.detail for judgement in judgements if judgement.is_wrong)


def judge_tensor(name: str, actual: torch.Tensor | None, tolerance: Tolerance, comparer: Comparer) -> TensorJudgement:
    """Compare one of a kernel's tensors with the reference's, and return a verdict on what is wrong, if anything.

    It must be present, have the right shape, dtype and device, and have values within `tolerance`. `comparer`, the
    operator's own comparison function, may judge the values instead.
    """
    if actual is None:
        if is_gradient(name) and not tolerance.truth.any():
            return TensorJudgement(name, tolerance=tolerance)
        kind = FaultKind.MISSING_GRADIENT if is_gradient(name) else FaultKind.MISSING_OUTPUT
        return TensorJudgement(name, kind, f"the reference has {name}, and the kernel gives none")

    if wrong_metadata := mismatch.describe_wrong_metadata(name, actual, tolerance):
        shapes = [list(actual.shape), list(tolerance.shape)] if actual.shape != tolerance.shape else []
        return TensorJudgement(name, *wrong_metadata, shapes=shapes)

    objection = comparer.find_objection(name, actual, tolerance.expected)
    if objection:
        severity = tolerance.measure_severity(name, actual)
        return TensorJudgement(name, FaultKind.REFUSED_BY_COMPARER, objection, severity=severity, tolerance=tolerance)
    if objection is not None:
        return TensorJudgement(name, tolerance=tolerance)

    deviation = tolerance.measure_deviation(actual)
    if deviation.passes:
        return TensorJudgement(name, error=deviation.error, limit=deviation.limit, tolerance=tolerance)
    kind, qualifier = mismatch.classify_errors(name, actual, tolerance, deviation.is_off)
    detail = mismatch.describe_errors(name, actual, tolerance, deviation)
    severity = tolerance.measure_severity(name, actual)
    return TensorJudgement(
        name, kind, detail, deviation.error, deviation.limit, severity, tolerance=tolerance, qualifier=qualifier
    )


def judge_indices(indices: Tensors, limits: AnswerLimits) -> list[TensorJudgement]:
    """Judge a kernel's top-k or sorting indices by the scores that they point at. Return only the wrong ones."""
    faults = []
    for name, actual in indices.items():
        if found := limits.indices[name].find_fault(name, actual):
            detail, wrong_rows = found
            severity: dict[str, float] = {f"{name}: rows off": wrong_rows}
            faults.append(TensorJudgement(name, FaultKind.WRONG_VALUES, detail, wrong_rows, 0.0, severity))
    return faults


def find_unexpected_tensors(seen: Observation, expected_names: Collection[str]) -> list[TensorJudgement]:
    """Return a fault for each output, and each nonzero gradient, that the kernel gives and the reference does not."""
    faults = []
    for name, actual in seen.items():
        if name in expected_names or actual is None:
            continue
        detail = f"the kernel gives {name}, and the reference does not"
        if not is_gradient(name):
            faults.append(TensorJudgement(name, FaultKind.UNEXPECTED_OUTPUT, detail))
        elif actual.any():
            faults.append(TensorJudgement(name, FaultKind.UNEXPECTED_GRADIENT, detail))
    return faults


def find_weakness(name: str, tolerance: Tolerance, comparer: Comparer) -> UnnoticedError | None:
    """Test whether a tensor's tolerance is so loose that a plainly wrong result would pass, and return which one.

    That is "zeros" for all zeros, or "scaled" for the right values times 1.05. Return "exempt" if the right values are
    zero themselves, and None if both wrong results fail. `comparer` is the operator's own comparison function.
    """
    if tolerance.is_truth_zero():
        return "exempt"
    expected = tolerance.expected
    values = unpack_fp4(expected).double() if expected.is_floating_point() else expected
    wrong_results: dict[UnnoticedError, torch.Tensor] = {"zeros": torch.where(values.isfinite(), False, values)}
    if not tolerance.is_stepped:
        wrong_results["scaled"] = values * 1.05
    for weakness, wrong in wrong_results.items():
        is_packed = wrong.shape != expected.shape
        if is_packed:
            wrong = torch.zeros_like(expected.view(torch.uint8)).view(expected.dtype)
        wrong = wrong.to(tolerance.dtype)
        objection = comparer.find_objection(name, wrong, expected)
        if objection == "" or (objection is None and tolerance.measure_deviation(wrong).passes):
            return weakness
    return None
