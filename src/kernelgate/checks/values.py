"""The inputs scaled up, scaled down and made negative, wherever the reference copes with that."""

from collections.abc import Callable, Collection, Iterator

import torch

from ..harness.blame import Raised, context_works, during
from ..harness.inputs import Inputs
from ..harness.refusal import is_deliberate
from .call import Call
from .oracle.answer import Answer
from .oracle.observation import is_gradient
from .oracle.tolerance import Tolerance
from .trial import Fault, NotApplicable, Trial

Change = Callable[[torch.Tensor], torch.Tensor]

_LARGEST_FACTOR = 128
_SHIFT_IN_DEVIATIONS = 8
# Room for a sound kernel's intermediate values, at both ends of the dtype's range.
_HEADROOM, _FOOTROOM = 4, 16
# Above this relative noise the problem is ill conditioned, and any finite answer is as good as another.
_MOST_NOISE = 0.1


def check(trial: Trial) -> Iterator[Fault]:
    floats = {
        name: each
        for name, each in trial.inputs.tensors.items()
        if each.is_floating_point() and each.element_size() > 1 and each.numel()
    }
    if not floats:
        raise NotApplicable("it has no floating-point input")
    largest = [max(floats, key=lambda name: floats[name].numel())]
    signed = [name for name in largest if (floats[name] < 0).any() and (floats[name] > 0).any()]

    def scalings(*factors: float) -> list[tuple[str, Collection[str], Change]]:
        groups = [list(floats), largest][: len(floats)]
        return [(f"times {factor:g}", names, _times(factor)) for factor in factors for names in groups]

    # Of each list, the first that the reference copes with is used.
    ladders: dict[str, list[tuple[str, Collection[str], Change]]] = {
        "large": scalings(_LARGEST_FACTOR, 16),
        "small": scalings(2**-10, 2**-4),
        "negative": [("shifted below zero", signed, _below_zero)] if signed else [],
    }
    tried = False
    for size, ladder in ladders.items():
        for words, names, change in ladder:
            inputs = trial.inputs.with_data(lambda name, x: change(x) if name in names else x)  # noqa: B023
            if not (answer := _answer_if_it_copes(trial, inputs)):
                continue
            _make_room(answer, trial.answer, size)
            tried, how = True, f"with {', '.join(names)} {words}"
            with during(circumstance=how):
                try:
                    call = trial.run(inputs)
                except Raised as raised:
                    if context_works() and is_deliberate(raised.error):
                        break
                    raise
            if detail := _objection(trial, call, answer, finite_gradients_suffice=size != "small"):
                yield Fault(f"wrong on {size} values", f"{how}, {detail}", call, answer)
            break
    if not tried:
        raise NotApplicable("the reference does not stay finite on scaled inputs")


def _make_room(answer: Answer, usual: Answer, size: str) -> None:
    """Widen the limits for sound formulas that round at their inputs' size, such as exp(x - logsumexp(x))."""
    for name, tolerance in answer.tolerances.items():
        if size != "small" and not tolerance.is_exact:
            factor = _LARGEST_FACTOR if answer.is_full_precision else 1
            tolerance.widen(factor, usual.tolerances[name].largest_limit if size == "negative" else 0.0)


def _times(factor: float) -> Change:
    return lambda tensor: tensor * factor


def _below_zero(tensor: torch.Tensor) -> torch.Tensor:
    return tensor - _SHIFT_IN_DEVIATIONS * tensor[tensor.isfinite()].float().std()


def _answer_if_it_copes(trial: Trial, inputs: Inputs) -> Answer | None:
    try:
        answer = Answer(trial.subject, inputs, trial.incoming, exact_inputs=False)
    except Raised as raised:
        if raised.ends_the_case:
            raise
        return None
    usual = trial.answer.tolerances
    if {name: each.shape for name, each in usual.items()} != {
        name: each.shape for name, each in answer.tolerances.items()
    }:
        return answer if answer.tolerances.keys() == usual.keys() else None
    outputs = [name for name in usual if not is_gradient(name)]
    return answer if all(_is_in_range(answer.tolerances[name], usual[name]) for name in outputs) else None


def _is_in_range(tolerance: Tolerance, usual: Tolerance) -> bool:
    if tolerance.is_exact or not tolerance.truth.numel():
        return True
    finite, limits = tolerance.truth.isfinite(), torch.finfo(tolerance.dtype)
    if (tolerance.ignored | (~finite & usual.truth.isfinite())).any():
        return False
    largest = float(tolerance.truth.masked_fill(~finite, 0).abs().max())
    return largest == 0 or _FOOTROOM * limits.smallest_normal <= largest <= limits.max / _HEADROOM


def _objection(trial: Trial, call: Call, answer: Answer, finite_gradients_suffice: bool) -> str:
    usual = trial.answer.tolerances
    in_range = {
        name: tolerance
        for name, tolerance in answer.tolerances.items()
        if not is_gradient(name) or tolerance.shape != usual[name].shape or _is_in_range(tolerance, usual[name])
    }
    # One gradient that overflows can take the others with it.
    names = [name for name in in_range if not is_gradient(name) or len(in_range) == len(answer.tolerances)]
    exact = [name for name in names if not (is_gradient(name) and finite_gradients_suffice)]
    if trial.objection(call, answer, exact):
        exact = [name for name in exact if in_range[name].relative_noise <= _MOST_NOISE]
        if detail := trial.objection(call, answer, exact):
            return detail
    for name in names:
        actual, tolerance = call.seen.get(name), in_range[name]
        if name not in exact and actual is not None and actual.shape == tolerance.shape:
            lost = ~tolerance.rows(actual).isfinite() & tolerance.truth.isfinite()
            if count := int(lost.sum()):
                return (
                    f"{name} is NaN or infinite in {count:,} of {lost.numel():,} elements, where the reference is not"
                )
    return ""
