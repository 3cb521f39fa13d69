"""The `unused` check: puts NaN into input elements that the result does not depend on, as in a freed page."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..harness.inputs import Inputs
from ..harness.torch_internals import is_mutating
from ..records.faults import FaultKind
from .oracle.observation import PACKED_FP4, Observation, Tensors, are_bitwise_equal, is_expanded, is_gradient
from .oracle.operations import ReferenceMode, operation_name
from .oracle.reference import Reference
from .trial import Fault, NotApplicable, Trial
from .values import is_normalised

_VARIATION = "inputs that show what is unused"
# Beyond this a value is taken for a mask's, and it is far enough to win any comparison with an ordinary one.
_HUGE = 1e4


class _ZeroAbsorbsNan(ReferenceMode):
    """Makes zero times NaN give zero, so that NaN reaches only the results that depend on it."""

    def run_operation(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an operation. In an elementwise or a matrix product, a NaN that meets a zero has no effect."""
        name = operation_name(func)
        if name == "mul" and not is_mutating(func):
            return func(*args, **kwargs).masked_fill(torch.as_tensor(args[0] == 0) | (args[1] == 0), 0)
        if name not in ("mm", "bmm"):
            return func(*args, **kwargs)
        left, right = args
        nan_terms = left.isnan().double() @ (right != 0).double() + (left != 0).double() @ right.isnan().double()
        product = func(left.masked_fill(left.isnan(), 0), right.masked_fill(right.isnan(), 0))
        return product.masked_fill(nan_terms > 0, torch.nan)


def check(trial: Trial) -> Iterator[Fault]:
    """Put NaN into the input elements that the reference ignores, and yield a fault for each input where that matters.

    It matters if the kernel's outputs become wrong, as when it multiplies by zero in place of masking a load.
    """
    if trial.answer.is_random:
        raise NotApplicable("what a random operator uses depends on its draw")
    unused = _find_unused_elements(trial)
    if not unused:
        raise NotApplicable("the reference's gradients show no input element that it leaves unused")
    for name, mask in unused.items():
        circumstance = f"with NaN in the {int(mask.sum()):,} elements of {name} that the reference does not use"
        call = trial.run_unless_refused(_fill_masked(trial.inputs, name, mask, torch.nan), circumstance)
        if call is None:
            continue
        if detail := trial.describe_errors(call, names=trial.answer.output_names):
            advice = "mask the load, or select with `where`: zero times NaN is NaN"
            yield Fault(FaultKind.DEPENDS_ON_UNUSED, f"{circumstance}, {detail}\n  {advice}", call, severity={name: 1})


def _find_unused_elements(trial: Trial) -> Tensors:
    """Return masks of the input elements that get no gradient, and change no output when they are NaN or huge."""
    inputs = _make_probe_inputs(trial)
    if not inputs.differentiable:
        return {}
    truth = _compute_truth_unless_refused(trial, inputs)
    if not truth:
        return {}
    masks = {}
    for name, tensor in inputs.differentiable.items():
        original, gradient = trial.inputs.tensors[name], truth.get(f"{name}.grad")
        if gradient is None or is_expanded(original) or is_normalised(original):
            continue
        mask = gradient == 0
        if not mask.any():
            continue
        huge = min(_HUGE, torch.finfo(tensor.dtype).max)
        for value in (torch.nan, huge, -huge):
            results = _compute_truth_unless_refused(trial, _fill_masked(inputs, name, mask, value), _ZeroAbsorbsNan())
            if not _have_equal_outputs(truth, results):
                break
        else:
            masks[name] = mask
    return masks


def _make_probe_inputs(trial: Trial) -> Inputs:
    """Return a version of the test case's inputs whose gradients show which elements the reference never uses.

    Float inputs that the kernel does not write to require gradients. Zero, huge and non-finite values become 1: an
    element that has no effect only because it meets such a value, say a factor of zero, must still be read by any
    kernel.
    """
    written = trial.inputs.tensors_of(trial.subject.written_arguments)

    def make_ordinary(name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy of a float input with its zero, huge and non-finite values set to 1. Others stay unchanged."""
        if not tensor.is_floating_point() or tensor.dtype == PACKED_FP4:
            return tensor
        values = tensor.detach().float()
        is_ordinary = (values != 0) & (values.abs() < _HUGE)
        return values.where(is_ordinary, 1).to(tensor.dtype).requires_grad_(name not in written)

    return trial.inputs.map_values(make_ordinary)


def _compute_truth_unless_refused(trial: Trial, inputs: Inputs, *modes: ReferenceMode) -> Observation:
    """Return the reference's float64 results for these inputs, or an empty dict if it refuses them."""
    reference = Reference(trial.subject, inputs, None, _VARIATION)
    return trial.subject.try_reference(_VARIATION, lambda: reference.compute_truth(*modes)) or {}


def _have_equal_outputs(first: Observation, second: Observation) -> bool:
    """Return whether two runs gave equal outputs, in bits or in value. Gradients are not compared."""
    for name, one in first.items():
        other = second.get(name)
        if is_gradient(name) or are_bitwise_equal(one, other):
            continue
        if one is None or other is None or one.element_size() == 1 or not torch.equal(one, other):
            return False
    return True


def _fill_masked(inputs: Inputs, name: str, mask: torch.Tensor, value: float) -> Inputs:
    """Return the inputs with the tensor `name` replaced by a copy that holds `value` wherever `mask` is set."""
    original = inputs.tensors[name].detach()
    wide = original if original.element_size() > 1 else original.float()
    filled = torch.empty_like(original).copy_(wide.masked_fill(mask, value))
    return inputs.map_tensors(lambda other_name, tensor: filled if other_name == name else tensor)
