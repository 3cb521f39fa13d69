"""Collects, by name, the outputs and gradients of one forward and backward call, and compares them bit for bit."""

from collections.abc import Collection, Iterable, Mapping

import torch

from ...harness.inputs import Inputs
from ...harness.torch_internals import is_zero_without_memory

# The keys are `output`, `output[1]`, a mutated argument's name, or `x.grad`. None means that no gradient arrived.
Observation = dict[str, torch.Tensor | None]
Tensors = Mapping[str, torch.Tensor]

PACKED_FP4 = torch.float4_e2m1fn_x2
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_INTEGER_DTYPES_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_gradient(name: str) -> bool:
    """Return whether a name in an observation is that of a gradient, such as `x.grad`."""
    return name.endswith(".grad")


def is_wide_float(tensor: torch.Tensor) -> bool:
    """Return whether a tensor holds floats of 16 bits or more."""
    return tensor.is_floating_point() and tensor.element_size() > 1


def is_expanded(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has a stride of zero, which forbids writing to it in place."""
    return 0 in tensor.stride()


def copy_forward_results(outputs: Tensors, inputs: Inputs, mutates: Collection[str]) -> Observation:
    """Copy the outputs and the arguments named in `mutates`, because a backward pass may reuse them as scratch."""
    return {name: tensor.detach().clone() for name, tensor in {**outputs, **inputs.tensors_of(mutates)}.items()}


def fit_incoming_gradients(incoming: Tensors, outputs: Tensors) -> dict[str, torch.Tensor]:
    """Return the incoming gradients on their outputs' devices and in their dtypes.

    An output that has the wrong shape, or needs no gradient, gets none.
    """
    return {
        name: gradient.to(outputs[name].device, outputs[name].dtype)
        for name, gradient in incoming.items()
        if name in outputs and outputs[name].shape == gradient.shape and outputs[name].requires_grad
    }


def compute_gradients(outputs: Tensors, inputs: Inputs, incoming: Tensors, retain_graph: bool = False) -> Observation:
    """Run the backward pass, and return each differentiable input's dense gradient under a name such as `x.grad`."""
    leaves = inputs.differentiable
    computed: tuple[torch.Tensor | None, ...] = (None,) * len(leaves)
    if leaves and incoming:
        computed = torch.autograd.grad(
            [outputs[name] for name in incoming],
            list(leaves.values()),
            list(incoming.values()),
            allow_unused=True,
            retain_graph=retain_graph,
        )
    results: Observation = {}
    for name, gradient in zip(leaves, computed, strict=True):
        if gradient is not None and gradient.is_sparse:
            gradient = gradient.to_dense()
        elif gradient is not None and is_zero_without_memory(gradient):
            gradient = torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
        results[f"{name}.grad"] = gradient
    return results


def are_bitwise_equal(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    """Return whether two tensors are equal bit for bit, so that NaN equals itself. None equals only None."""
    if first is None or second is None:
        return first is second
    if not _have_same_metadata(first, second):
        return False
    return not first.numel() or torch.equal(view_bits(first), view_bits(second))


def find_bitwise_differences(first: Observation, second: Observation, names: Iterable[str]) -> list[str]:
    """Return those of `names` whose tensors differ in any bit, with one wait for the GPU in place of one for each."""
    names = list(dict.fromkeys(names))
    on_gpu = {}
    for name in names:
        one, other = first.get(name), second.get(name)
        if one is not None and other is not None and not one.is_cpu and _have_same_metadata(one, other):
            on_gpu[name] = (view_bits(one) != view_bits(other)).any()
    differs = {}
    if on_gpu:
        differs = dict(zip(on_gpu, torch.stack(list(on_gpu.values())).tolist(), strict=True))
    for name in names:
        if name not in differs:
            differs[name] = not are_bitwise_equal(first.get(name), second.get(name))
    return [name for name in names if differs[name]]


def view_bits(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor as integers of its elements' size. A complex number becomes two."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.view(_INTEGER_DTYPES_BY_SIZE[tensor.element_size()])


def unpack_fp4(tensor: torch.Tensor) -> torch.Tensor:
    """Convert pairs of 4-bit floats, which torch cannot convert, to twice as many float32 values.

    Return a tensor of any other dtype as it is.
    """
    if tensor.dtype != PACKED_FP4:
        return tensor
    pairs = torch.atleast_1d(tensor.view(torch.uint8)).long()
    values = torch.tensor([*_FP4_MAGNITUDES, *(-value for value in _FP4_MAGNITUDES)], device=tensor.device)
    return values[torch.stack([pairs & 0xF, pairs >> 4], dim=-1)].flatten(-2)


def _have_same_metadata(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether two tensors have the same shape, dtype and device."""
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)
