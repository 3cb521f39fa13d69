"""The `unused` check: puts NaN into input elements that the reference leaves out, as in a freed page.

The reference's backward pass finds those elements. It is given NaN, which spreads through all arithmetic, even a
product with zero. So a gradient stays zero only where the reference has sliced, gathered or selected other elements.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..harness.blame import error_context, running_code_of
from ..harness.inputs import Inputs
from ..harness.nested import judged_tensors
from ..harness.torch_internals import SET_GRAD_ENABLED
from ..records.faults import FaultKind
from .oracle.observation import PACKED_FP4, Observation, compute_gradients, is_expanded, is_wide_float
from .oracle.reference import Reference
from .trial import Fault, NotApplicable, Trial
from .value_checking import are_usual_outputs, is_normalised

_VARIATION = "inputs that show what is unused"
# This is far enough to win any comparison with an ordinary value.
_HUGE = 1e4
_CONVOLUTIONS = {
    *(torch.conv1d, torch.conv2d, torch.conv3d),
    *(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
}


class _AlwaysDifferentiable(TorchFunctionMode):
    """Turns `detach` and `no_grad` off, so that a reference that was written for inference has a backward pass."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """Run a torch function, unless it would cut the autograd graph."""
        if func is torch.Tensor.detach:
            return args[0]
        if func is SET_GRAD_ENABLED:
            return func(True)
        return func(*args, **(kwargs or {}))


class _MultiplyingPadding(TorchFunctionMode):
    """Makes a convolution use all its weights. Some of torch's implementations skip those that only meet padding."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """Run a torch function, and add zero times its weights to the result of a convolution."""
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func not in _CONVOLUTIONS:
            return result
        weight = args[1] if len(args) > 1 else kwargs["weight"]
        return result + (0 * weight).sum()


def check(trial: Trial) -> Iterator[Fault]:
    """Put NaN into the input elements that the reference ignores, and yield a fault for each input where that matters.

    It matters if the kernel's outputs become wrong, as when it multiplies by zero in place of masking a load.
    """
    if trial.answer.is_random:
        raise NotApplicable("what a random operator uses depends on its draw")
    names = _list_fillable_inputs(trial)
    if not names:
        raise NotApplicable("it has no floating-point input that may hold NaN")
    candidates = _find_untouched_elements(trial, trial.inputs, names)
    if not candidates:
        raise NotApplicable("the reference cannot be differentiated, which would show what it uses")
    unused = {name: _confirm_unused(trial, name, mask) for name, mask in candidates.items() if mask.any()}
    if all(mask is None for mask in unused.values()):
        raise NotApplicable("the reference uses every element of its inputs")

    for name, mask in unused.items():
        if mask is None:
            continue
        circumstance = f"with NaN in the {int(mask.sum()):,} elements of {name} that the reference does not use"
        call = trial.run_unless_refused(_fill_masked(trial.inputs, name, mask, torch.nan), circumstance)
        if call is None:
            continue
        if detail := trial.describe_errors(call, names=trial.answer.output_names):
            advice = "mask the load, or select with `where`: zero times NaN is NaN"
            yield Fault(FaultKind.DEPENDS_ON_UNUSED, f"{circumstance}, {detail}\n  {advice}", call, severity={name: 1})


def _list_fillable_inputs(trial: Trial) -> list[str]:
    """Name the float inputs in which single elements can be set to NaN, and which the kernel only reads.

    Probabilities and unit vectors are left out, since a kernel may rely on their sum.
    """
    written = trial.inputs.tensors_of(trial.subject.written_arguments)
    names = []
    for name, tensor in trial.inputs.tensors.items():
        if not tensor.is_floating_point() or tensor.dtype == PACKED_FP4 or name in written:
            continue
        if not is_expanded(tensor) and not is_normalised(tensor):
            names.append(name)
    return names


def _find_untouched_elements(trial: Trial, inputs: Inputs, names: list[str]) -> dict[str, torch.Tensor]:
    """Return, for the inputs `names`, masks of the elements that NaN in the outputs' gradients does not reach.

    An input that gets no gradient has no mask, and none has one if the reference refuses to be differentiated.
    """
    subject = trial.subject
    leaves = inputs.copy().map_values(lambda name, tensor: tensor.detach().requires_grad_(name in names))
    reference = subject.reference()

    def propagate_nan() -> Observation:
        """Run the reference, and its backward pass from all that it returns or writes."""
        with error_context(variation=_VARIATION), running_code_of("reference"):
            with _AlwaysDifferentiable(), _MultiplyingPadding():
                returned = reference(leaves)
            results = judged_tensors(returned) | leaves.tensors_of(subject.operator.mutates)
            outputs = {name: result for name, result in results.items() if result.requires_grad}
            incoming = {name: torch.full_like(output, torch.nan) for name, output in outputs.items()}
            return compute_gradients(outputs, leaves, incoming)

    gradients = subject.try_reference(_VARIATION, propagate_nan) or {}
    masks = {}
    for name in names:
        gradient = gradients.get(f"{name}.grad")
        if gradient is not None:
            masks[name] = gradient.float() == 0
    return masks


def _confirm_unused(trial: Trial, name: str, mask: torch.Tensor) -> torch.Tensor | None:
    """Return the part of a mask of the input `name` that the reference ignores whatever it holds, or None.

    An element also lacks a gradient if it merely loses a comparison, or is rounded away. With another value, it counts.
    So does one that the sign of another input selects around, as for the slopes of PReLU.
    """
    negated = trial.inputs.map_tensors(lambda _, tensor: _negate_finite(tensor))
    mask = mask & _find_untouched_elements(trial, negated, [name]).get(name, mask)
    huge = min(_HUGE, torch.finfo(trial.inputs.tensors[name].dtype).max)
    for value in (huge, -huge):
        untouched = _find_untouched_elements(trial, _fill_masked(trial.inputs, name, mask, value), [name])
        if name not in untouched:
            return None
        mask = mask & untouched[name]
        if not mask.any():
            return None
    for value in (torch.nan, huge, -huge):
        if not _is_reference_unchanged(trial, _fill_masked(trial.inputs, name, mask, value)):
            return None
    return mask


def _is_reference_unchanged(trial: Trial, inputs: Inputs) -> bool:
    """Return whether the reference gives its usual outputs on other inputs, in the case's dtypes and in float64.

    Both count, since the rounding of a coordinate can decide which elements are read.
    """
    reference = Reference(trial.subject, inputs.map_values(lambda _, tensor: tensor.detach()), None, _VARIATION)
    for compute in (reference.compute_yardstick, reference.compute_truth):
        results = trial.subject.try_reference(_VARIATION, compute) or {}
        if not are_usual_outputs(results, trial.answer):
            return False
    return True


def _negate_finite(tensor: torch.Tensor) -> torch.Tensor:
    """Return floats with the other sign, except for infinities, which are masks. Other tensors stay as they are."""
    if not is_wide_float(tensor):
        return tensor
    return tensor.detach().where(tensor.isinf(), -tensor.detach())


def _fill_masked(inputs: Inputs, name: str, mask: torch.Tensor, value: float) -> Inputs:
    """Return the inputs with the tensor `name` replaced by a copy that holds `value` wherever `mask` is set."""
    original = inputs.tensors[name].detach()
    wide = original if original.element_size() > 1 else original.float()
    filled = torch.empty_like(original).copy_(wide.masked_fill(mask, value))
    return inputs.map_tensors(lambda other_name, tensor: filled if other_name == name else tensor)
