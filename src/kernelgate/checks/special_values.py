"""Part of the `values` check: exact ties, a row of zeros, and the minus infinity with which callers mask scores."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..harness.inputs import Inputs
from .oracle.answer import Answer
from .oracle.mismatch import lost_to_nan
from .oracle.observation import Observation, is_gradient
from .oracle.operations import Mode, inexact_tensors, is_arithmetic, name_of
from .oracle.reference import Reference
from .oracle.tolerance import finite
from .trial import Fault, Trial

_MASKED = "minus infinity in most of a row"
_SUMS = ("sum", "cumsum", "mean", "mm", "bmm", "addmm", "baddbmm")


def faults(trial: Trial, name: str) -> Iterator[Fault]:
    """Give one input special values, and judge the outputs wherever the reference defines them."""
    if trial.sampler:
        return
    for what, change in _CHANGES.items():
        inputs, how = _changed(trial.inputs, name, change), f"with {what} of {name}"
        answer = None if _is_luck(trial, inputs, how) else trial.answer_if_defined(how, inputs, trial.incoming)
        if not answer or answer.tolerances.keys() != trial.answer.tolerances.keys():
            if what == _MASKED:
                return
            continue
        # An operator that lets minus infinity through is not one that masks are meant for.
        if what == _MASKED and (_has_codes(answer) or not _absorbs_infinity(answer)):
            return
        if (call := trial.run_unless_refused(inputs, how)) is None:
            continue
        answer.make_room(1, {name: margin.largest_limit for name, margin in trial.answer.margins.items()})
        answer.ignore_what_is_undefined()
        outputs = [name for name in answer.tolerances if not is_gradient(name)]
        if change is _zeros and _has_codes(answer):  # any scale will do for a block of zeros
            outputs = []
        if trial.objection(call, answer, outputs):
            outputs = [it for it in outputs if answer.tolerances[it].is_well_conditioned]
        if detail := trial.objection(call, answer, outputs) or _lost(call.seen, answer):
            yield Fault("wrong on special values", f"{how}, {detail}", call, answer)
            return


def _ties(rows: torch.Tensor) -> None:
    spread = rows[rows.isfinite()].float().std()
    rows.copy_((((rows.float() / spread).floor().clamp(-2, 1) + 0.5) * spread).where(rows.isfinite(), rows.float()))


def _zeros(rows: torch.Tensor) -> None:
    rows[0] = 0


def _masked(rows: torch.Tensor) -> None:
    """Leave two values in one row and half in another. They come last, so that a loop's first turn finds none."""
    rows[-1, : rows.shape[1] // 2] = -torch.inf
    rows[len(rows) // 2, :-2] = -torch.inf


def _all_masked(rows: torch.Tensor) -> None:
    rows[-1] = -torch.inf


_CHANGES: dict[str, Callable[[torch.Tensor], None]] = {
    "exact ties in the rows": _ties,
    "zeros in a whole row": _zeros,
    _MASKED: _masked,
    "minus infinity in a whole row": _all_masked,
}


def _changed(inputs: Inputs, name: str, change: Callable[[torch.Tensor], None]) -> Inputs:
    def changed(tensor: torch.Tensor) -> torch.Tensor:
        change(rows := tensor.reshape(-1, tensor.shape[-1]).clone())
        return torch.empty_like(tensor).copy_(rows.reshape(tensor.shape))

    return inputs.with_data(lambda each, tensor: changed(tensor) if each == name else tensor)


def _absorbs_infinity(answer: Answer) -> bool:
    outputs = [it.truth for name, it in answer.tolerances.items() if not is_gradient(name)]
    return all((~each.isnan() if answer.has_indices else each.isfinite()).all() for each in outputs)


class _Luck(Mode):
    """Notices infinities that are added up, and if it `minds_nan`, NaN along the way."""

    def __init__(self, minds_nan: bool) -> None:
        super().__init__()
        self._minds_nan = minds_nan
        self.is_involved = False

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name_of(func) in _SUMS and not self.is_involved:
            self.is_involved = any(bool(each.isinf().any()) for each in inexact_tensors(args))
        result = func(*args, **kwargs)
        if self._minds_nan and is_arithmetic(func) and not self.is_involved:
            self.is_involved = any(bool(it.isnan().any()) for it in inexact_tensors(result) if it.element_size() > 1)
        return result


def _is_luck(trial: Trial, inputs: Inputs, variation: str) -> bool:
    """Whether the reference refuses, or its result is mere luck. Codes that come from NaN, for one, mean nothing."""
    has_steps = len(trial.answer.margins) < len(trial.answer.tolerances)
    if not has_steps and _MASKED not in variation:
        return False
    reference = Reference(trial.subject, inputs.replacing(lambda _, it: it.detach()), None, variation)
    luck = _Luck(minds_nan=has_steps)
    return trial.subject.unless_refused(variation, lambda: reference.yardstick(luck)) is None or luck.is_involved


def _has_codes(answer: Answer) -> bool:
    return len(answer.margins) < len(answer.tolerances) and not answer.has_indices


def _lost(seen: Observation, answer: Answer) -> str:
    """Look for NaN, if the reference has none. Gradients are ambiguous at ties and at zero, and get no other test."""
    answer = answer.with_ties_as_in(seen)
    is_finite = all(
        finite(it.rows(tensor)).all()
        for name, it in answer.tolerances.items()
        if (tensor := answer.yardstick[name]) is not None
    )
    return lost_to_nan(seen, answer.tolerances) if is_finite else ""
