"""The inputs scaled up, scaled down, made negative and given special values, where the reference copes with that."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch

from ..harness.inputs import Inputs
from ..records.result import Finding
from . import special_values
from .call import Call
from .epsilons import without_epsilons
from .oracle.answer import Answer
from .oracle.mismatch import lost_to_nan
from .oracle.observation import is_gradient
from .oracle.tolerance import Margin, Tolerance
from .trial import Fault, NotApplicable, Trial

Change = Callable[[torch.Tensor], torch.Tensor]

_LARGEST_FACTOR, _MILD_FACTOR = 128, 16
_MOST_FACTORS = 4
_SHIFT_IN_DEVIATIONS = 8
# Room for a sound kernel's intermediate values, at both ends of the dtype's range.
_HEADROOM, _FOOTROOM = 4, 16


@dataclass(frozen=True)
class _Variation:
    size: str
    words: str
    names: Collection[str]
    change: Change
    factor: float = 1.0

    def of(self, inputs: Inputs) -> Inputs:
        return inputs.with_data(lambda name, tensor: self.change(tensor) if name in self.names else tensor)


def check(trial: Trial) -> Iterator[Fault | Finding]:
    floats = {
        name: each
        for name, each in trial.inputs.tensors.items()
        if each.is_floating_point() and each.element_size() > 1 and each.numel() and not is_normalised(each)
        # Nobody has said what an adopted input is. One of a single sign may be a probability, a gate or a scale.
        if not trial.subject.case.is_adopted or _has_both_signs(each)
    }
    if not floats:
        raise NotApplicable("it has no floating-point input that can be scaled")
    largest = [max(floats, key=lambda name: floats[name].numel())]
    signed = [name for name in largest if _has_both_signs(floats[name])]

    def scalings(size: str, groups: list[list[str]], *factors: float) -> list[_Variation]:
        return [_Variation(size, f"times {it:g}", names, _times(it), it) for it in factors for names in groups]

    groups = [list(floats), largest][: len(floats)]
    alone = (_LARGEST_FACTOR, _MILD_FACTOR) if trial.answer.is_full_precision else (_MILD_FACTOR,)
    # Of each list, the first that the reference copes with is used.
    ladders = [
        scalings("large", groups, _LARGEST_FACTOR, _MILD_FACTOR),
        # Scaling many inputs leaves little of a gradient to compare, as does the largest factor in 16 bits.
        scalings("large", [largest], *alone) if trial.incoming and (len(floats) > 1 or len(alone) == 1) else [],
        scalings("small", groups, 2**-10, 2**-4),
        [_Variation("negative", "shifted below zero", signed, _below_zero)] if signed else [],
    ]
    tried, failed = False, set()
    for ladder in ladders:
        for variation in (each for each in ladder if each.size not in failed):
            inputs, how = variation.of(trial.inputs), f"with {', '.join(variation.names)} {variation.words}"
            if not (answer := _answer_if_it_copes(trial, how, inputs)):
                continue
            _make_room(answer, trial.answer, variation)
            tried, call = True, trial.run_unless_refused(inputs, how)
            if call and (detail := _objection(trial, call, answer, variation.size == "negative")):
                if variation.size == "small" and (names := _epsilons_that_explain(trial, inputs, answer, how)):
                    yield Finding(
                        "values", "passed", f"its test's reference leaves out {names}, which small inputs show"
                    )
                    break
                failed.add(variation.size)
                yield Fault(f"wrong on {variation.size} values", f"{how}, {detail}", call, answer)
            break
    if not failed and signed:
        yield from special_values.faults(trial, signed[0])
    if not tried and not signed:
        raise NotApplicable("the reference refuses scaled inputs, or does not stay finite on them")


def _epsilons_that_explain(trial: Trial, inputs: Inputs, answer: Answer, how: str) -> str:
    """Name an adopted call's epsilons, if the kernel agrees with its test's reference once they are gone."""
    if not inputs.adopted:
        return ""
    names, plain = without_epsilons(inputs)
    call = trial.run_unless_refused(plain, how) if names else None
    return " and ".join(names) if call and not _objection(trial, call, answer, False) else ""


def _make_room(answer: Answer, usual: Answer, variation: _Variation) -> None:
    """Widen the limits for sound formulas that round at another size than their result's.

    exp(x - logsumexp(x)) rounds at its inputs' size, and log(1 + exp(x)) at the size that its output usually has. A
    gradient may be the difference of two terms that each grow as the product of the inputs, as attention's are.
    """
    factor = _LARGEST_FACTOR if answer.is_full_precision and variation.size != "small" else 1
    growth = max(variation.factor, 1) ** min(len(variation.names), _MOST_FACTORS)
    limits = {name: margin.largest_limit for name, margin in usual.margins.items()}
    answer.make_room(factor, {name: it * growth if is_gradient(name) else it for name, it in limits.items()})


def is_normalised(tensor: torch.Tensor) -> bool:
    """Whether each row is a set of probabilities, their logarithms, or a unit vector, which scaling would spoil."""
    if not tensor.ndim or tensor.shape[-1] < 2 or not tensor.numel():
        return False
    rows = tensor.detach().float()
    totals = torch.stack([it.sum(-1) for it in (rows.exp(), rows.square(), rows.where(rows >= 0, torch.nan))])
    return bool(((totals - 1).abs() < 4 * torch.finfo(tensor.dtype).eps + 1e-4).view(3, -1).all(dim=1).any())


def _has_both_signs(tensor: torch.Tensor) -> bool:
    return bool((tensor < 0).any() & (tensor > 0).any())


def _times(factor: float) -> Change:
    return lambda tensor: tensor * factor


def _below_zero(tensor: torch.Tensor) -> torch.Tensor:
    return tensor - _SHIFT_IN_DEVIATIONS * tensor[tensor.isfinite()].float().std()


def _answer_if_it_copes(trial: Trial, variation: str, inputs: Inputs) -> Answer | None:
    if not (answer := trial.answer_if_defined(variation, inputs, trial.incoming)):
        return None
    usual = trial.answer.tolerances
    if {name: each.shape for name, each in usual.items()} != {
        name: each.shape for name, each in answer.tolerances.items()
    }:
        return answer if answer.tolerances.keys() == usual.keys() else None
    outputs = [name for name in usual if not is_gradient(name)]
    return answer if all(_is_in_range(answer.tolerances[name], usual[name]) for name in outputs) else None


def _is_in_range(tolerance: Tolerance, usual: Tolerance) -> bool:
    lost = ~tolerance.is_finite & usual.is_finite
    if not isinstance(tolerance, Margin) or not lost.numel():
        return not lost.any()
    sizes = tolerance.truth.abs().nan_to_num_(0, 0).masked_fill_(lost | tolerance.ignored, torch.inf)
    limits, largest = torch.finfo(tolerance.dtype), float(sizes.max())
    return largest == 0 or _FOOTROOM * limits.smallest_normal <= largest <= limits.max / _HEADROOM


def _objection(trial: Trial, call: Call, answer: Answer, finite_gradients_suffice: bool) -> str:
    usual, answer = trial.answer.tolerances, answer.with_ties_as_in(call.seen)
    in_range = {
        name: tolerance
        for name, tolerance in answer.tolerances.items()
        if not is_gradient(name) or tolerance.shape != usual[name].shape or _is_in_range(tolerance, usual[name])
    }
    # One gradient that overflows can take the others with it.
    names = [name for name in in_range if not is_gradient(name) or len(in_range) == len(answer.tolerances)]
    exact = [name for name in names if not (is_gradient(name) and finite_gradients_suffice)]
    if trial.objection(call, answer, exact):
        exact = [name for name in exact if in_range[name].is_well_conditioned]
        if detail := trial.objection(call, answer, exact):
            return detail
    return lost_to_nan(call.seen, {name: in_range[name] for name in names if name not in exact})
