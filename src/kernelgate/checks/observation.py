"""Everything that one forward and backward call leaves behind, by name."""

from collections.abc import Callable, Collection, Mapping

import torch

from ..harness.inputs import Inputs
from ..harness.nested import output_tensors

# `output`, `output[1]`, a mutated argument's name, or `x.grad`. None: no gradient arrived.
Observation = dict[str, torch.Tensor | None]
# Given the outputs, the gradient that arrives at each.
Incoming = Callable[[Mapping[str, torch.Tensor]], Mapping[str, torch.Tensor]]


def is_gradient(name: str) -> bool:
    return name.endswith(".grad")


def observe(call: Callable[[], object], inputs: Inputs, incoming: Incoming, mutates: Collection[str]) -> Observation:
    outputs = output_tensors(call())
    # Copied, because a backward pass may reuse them as scratch.
    seen: Observation = {name: tensor.detach().clone() for name, tensor in outputs.items()}
    seen |= {name: tensor.detach().clone() for name, tensor in inputs.tensors_of(mutates).items()}
    return seen | gradients(outputs, inputs, incoming(outputs))


def gradients(
    outputs: Mapping[str, torch.Tensor], inputs: Inputs, incoming: Mapping[str, torch.Tensor], retain: bool = False
) -> Observation:
    leaves = inputs.differentiable
    connected = [name for name in incoming if outputs[name].requires_grad]
    found: tuple[torch.Tensor | None, ...] = (None,) * len(leaves)
    if leaves and connected:
        found = torch.autograd.grad(
            [outputs[name] for name in connected],
            list(leaves.values()),
            [incoming[name] for name in connected],
            allow_unused=True,
            retain_graph=retain,
        )
    return {f"{name}.grad": gradient for name, gradient in zip(leaves, found, strict=True)}


def copies_of(incoming: Mapping[str, torch.Tensor]) -> Incoming:
    """Fresh copies in each output's dtype. An output of the wrong shape gets none; it is reported for its shape."""
    return lambda outputs: {
        name: gradient.to(outputs[name].device, outputs[name].dtype, copy=True)
        for name, gradient in incoming.items()
        if name in outputs and outputs[name].shape == gradient.shape
    }
