"""Everything that one forward and backward call leaves behind, by name."""

from collections.abc import Collection, Iterable, Mapping

import torch

from ...harness.inputs import Inputs

# `output`, `output[1]`, a mutated argument's name, or `x.grad`. None: no gradient arrived.
Observation = dict[str, torch.Tensor | None]
Tensors = Mapping[str, torch.Tensor]

# torch 2.7 lacks it.
PACKED_FP4 = getattr(torch, "float4_e2m1fn_x2", None)
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def is_gradient(name: str) -> bool:
    return name.endswith(".grad")


def snapshot(outputs: Tensors, inputs: Inputs, mutates: Collection[str]) -> Observation:
    """Copy the outputs and the written arguments, because a backward pass may reuse them as scratch."""
    return {name: tensor.detach().clone() for name, tensor in {**outputs, **inputs.tensors_of(mutates)}.items()}


def fitted(incoming: Tensors, outputs: Tensors) -> dict[str, torch.Tensor]:
    """The incoming gradients in their outputs' dtypes. An output of the wrong shape gets none."""
    return {
        name: gradient.to(outputs[name].device, outputs[name].dtype)
        for name, gradient in incoming.items()
        if name in outputs and outputs[name].shape == gradient.shape and outputs[name].requires_grad
    }


def gradients(outputs: Tensors, inputs: Inputs, incoming: Tensors, retain: bool = False) -> Observation:
    leaves = inputs.differentiable
    found: tuple[torch.Tensor | None, ...] = (None,) * len(leaves)
    if leaves and incoming:
        found = torch.autograd.grad(
            [outputs[name] for name in incoming],
            list(leaves.values()),
            list(incoming.values()),
            allow_unused=True,
            retain_graph=retain,
        )
    dense = (each.to_dense() if each is not None and each.is_sparse else each for each in found)
    return {f"{name}.grad": gradient for name, gradient in zip(leaves, dense, strict=True)}


def identical(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    """Whether two tensors are equal bit for bit, so that NaN equals itself."""
    if first is None or second is None:
        return first is second
    if _form(first) != _form(second):
        return False
    return not first.numel() or torch.equal(bits(first), bits(second))


def differing(first: Observation, second: Observation, names: Iterable[str]) -> list[str]:
    """Name the tensors that are not `identical`, with one wait for the GPU in place of one for each."""
    pairs = {name: (first.get(name), second.get(name)) for name in names}
    flags = {
        name: (bits(one) != bits(other)).any()
        for name, (one, other) in pairs.items()
        if one is not None and other is not None and not one.is_cpu and _form(one) == _form(other)
    }
    known = dict(zip(flags, torch.stack(list(flags.values())).tolist(), strict=True)) if flags else {}
    return [name for name, pair in pairs.items() if (known[name] if name in known else not identical(*pair))]


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def bits(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def unpacked(tensor: torch.Tensor) -> torch.Tensor:
    """Give pairs of 4-bit floats, which torch cannot convert, as twice as many float32 values."""
    if tensor.dtype != PACKED_FP4:
        return tensor
    pairs = torch.atleast_1d(tensor.view(torch.uint8)).long()
    values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=tensor.device)
    return values[torch.stack([pairs & 0xF, pairs >> 4], dim=-1)].flatten(-2)
