"""Part of the `values` check: tries exact ties, a row of zeros, and the minus infinity that masks scores."""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import Any

import torch

from ..harness.inputs import Inputs
from ..records.faults import FaultKind
from .call import KernelCall
from .oracle.answer import Answer
from .oracle.limits import Leeway
from .oracle.mismatch import describe_non_finite
from .oracle.operations import ReferenceMode, find_float_tensors, is_arithmetic, operation_name
from .oracle.reference import Reference
from .trial import Fault, Trial

_SUMMING_OPERATIONS = ("sum", "cumsum", "mean", "mm", "bmm", "addmm", "baddbmm")


class _SpecialValues(Enum):
    """What is put into an input, in the order in which it is tried. The values are worded for a message."""

    TIES = "exact ties in the rows"
    ZERO_ROW = "zeros in a whole row"
    MOSTLY_MASKED_ROWS = "minus infinity in most of a row"
    FULLY_MASKED_ROW = "minus infinity in a whole row"


def check_special_values(trial: Trial, name: str) -> Iterator[Fault]:
    """Put each kind of special value that the reference takes into the input `name`, and yield the first fault."""
    if trial.distribution_judge:
        return
    for special in _SpecialValues:
        inputs = _edit_rows(trial.inputs, name, _ROW_EDITS[special])
        variation = f"with {special.value} of {name}"
        answer = _compute_answer_if_meaningful(trial, inputs, variation, special)
        if answer is None:
            if special is _SpecialValues.MOSTLY_MASKED_ROWS:
                return  # masks are not meant for this operator, so a fully masked row is not tried either
            continue
        call = trial.run_unless_refused(inputs, variation)
        if call is None:
            continue
        if detail := _describe_errors(trial, call, answer, special):
            yield Fault(FaultKind.WRONG_ON_SPECIAL_VALUES, f"{variation}, {detail}", call, answer)
            return


def _make_ties(rows: torch.Tensor) -> None:
    """Round the finite values of a matrix in place to four levels, so that each row has many exact ties."""
    spread = rows[rows.isfinite()].float().std()
    levels = (rows.float() / spread).floor().clamp(-2, 1) + 0.5
    rows.copy_((levels * spread).where(rows.isfinite(), rows.float()))


def _zero_first_row(rows: torch.Tensor) -> None:
    """Set the first row of a matrix to zero, in place."""
    rows[0] = 0


def _mask_most_of_two_rows(rows: torch.Tensor) -> None:
    """Set all but two values of one row, and half of another row, to minus infinity, in place.

    The values that are left come last, so that the first iteration of a kernel's loop finds none.
    """
    rows[-1, : rows.shape[1] // 2] = -torch.inf
    rows[len(rows) // 2, :-2] = -torch.inf


def _mask_last_row(rows: torch.Tensor) -> None:
    """Set the last row of a matrix to minus infinity, in place."""
    rows[-1] = -torch.inf


_ROW_EDITS: dict[_SpecialValues, Callable[[torch.Tensor], None]] = {
    _SpecialValues.TIES: _make_ties,
    _SpecialValues.ZERO_ROW: _zero_first_row,
    _SpecialValues.MOSTLY_MASKED_ROWS: _mask_most_of_two_rows,
    _SpecialValues.FULLY_MASKED_ROW: _mask_last_row,
}


def _edit_rows(inputs: Inputs, name: str, edit: Callable[[torch.Tensor], None]) -> Inputs:
    """Return the inputs with the tensor `name` replaced by a copy that `edit` has changed, seen as a matrix."""
    original = inputs.tensors[name].detach()
    rows = original.reshape(-1, original.shape[-1]).clone()
    edit(rows)
    edited = torch.empty_like(original).copy_(rows.reshape(original.shape))
    return inputs.map_tensors(lambda other_name, tensor: edited if other_name == name else tensor)


def _compute_answer_if_meaningful(
    trial: Trial, inputs: Inputs, variation: str, special: _SpecialValues
) -> Answer | None:
    """Compute the answer for inputs with special values, or return None if the operator is not defined on them."""
    is_masked = special is _SpecialValues.MOSTLY_MASKED_ROWS
    # The detector costs a run, and matters only for masks, or where NaN could turn into integers or narrow floats.
    needs_detector = is_masked or trial.answer.limits.has_stepped_tensors
    if needs_detector and _is_result_unspecified(trial, inputs, variation):
        return None
    usual_limits = {name: tolerance.largest_limit for name, tolerance in trial.answer.limits.float_tolerances.items()}
    leeway = Leeway(absolute=usual_limits, ignores_non_finite_truth=True)
    answer = trial.compute_varied_answer(variation, inputs, trial.incoming, leeway)
    if answer is None or answer.tolerances.keys() != trial.answer.tolerances.keys():
        return None
    if is_masked and (_is_quantised(answer) or not _absorbs_infinity(answer)):
        return None
    return answer


class _NonFiniteDetector(ReferenceMode):
    """Detects a reference that sums infinities or, with `detects_nan`, makes NaN. Its result is then unspecified."""

    def __init__(self, detects_nan: bool) -> None:
        super().__init__()
        self._detects_nan = detects_nan
        self.has_detected = False

    def run_operation(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an operation unchanged, and set `has_detected` if it sums an infinity or computes a NaN that matters."""
        if not self.has_detected and operation_name(func) in _SUMMING_OPERATIONS:
            self.has_detected = any(bool(tensor.isinf().any()) for tensor in find_float_tensors(args))
        result = func(*args, **kwargs)
        if not self.has_detected and self._detects_nan and is_arithmetic(func):
            wide_results = [tensor for tensor in find_float_tensors(result) if tensor.element_size() > 1]
            self.has_detected = any(bool(tensor.isnan().any()) for tensor in wide_results)
        return result


def _is_result_unspecified(trial: Trial, inputs: Inputs, variation: str) -> bool:
    """Return whether the reference refuses these inputs, sums infinities, or makes NaN on its way to integers.

    Integers and narrow floats that come from NaN mean nothing.
    """
    reference = Reference(trial.subject, inputs.map_values(lambda _, tensor: tensor.detach()), None, variation)
    detector = _NonFiniteDetector(detects_nan=trial.answer.limits.has_stepped_tensors)
    results = trial.subject.try_reference(variation, lambda: reference.compute_yardstick(detector))
    return results is None or detector.has_detected


def _absorbs_infinity(answer: Answer) -> bool:
    """Return whether the reference's outputs stay finite on masked inputs, as a softmax's do.

    A top-k or a sort may return the minus infinity itself, so there only NaN counts.
    """
    truths = [answer.tolerances[name].truth for name in answer.output_names]
    if answer.has_indices:
        return not any(truth.isnan().any() for truth in truths)
    return all(truth.isfinite().all() for truth in truths)


def _is_quantised(answer: Answer) -> bool:
    """Return whether an operator gives integers or narrow floats, and no top-k or sorting indices."""
    return answer.limits.has_stepped_tensors and not answer.has_indices


def _describe_errors(trial: Trial, call: KernelCall, answer: Answer, special: _SpecialValues) -> str:
    """Return what is wrong with a call on special values, or "" if nothing is.

    Well-conditioned outputs must be within their limits. Other results need only be finite where the reference's all
    are: gradients, for one, are ambiguous at ties and at zero.
    """
    outputs = answer.output_names
    if special is _SpecialValues.ZERO_ROW and _is_quantised(answer):  # any scale will do for a block of zeros
        outputs = []
    if trial.describe_errors(call, answer, outputs):
        outputs = answer.select_well_conditioned(call.seen, outputs)
        if detail := trial.describe_errors(call, answer, outputs):
            return detail
    answer = answer.with_ties_as_in(call.seen)
    return describe_non_finite(call.seen, answer.tolerances) if answer.is_yardstick_finite else ""
