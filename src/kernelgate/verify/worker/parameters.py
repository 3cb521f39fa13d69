"""Gives a candidate's model the parameters of the reference's, and finds out whether it can differentiate them."""

from collections.abc import Mapping

import torch

from ...checks.oracle.observation import are_bitwise_equal, is_wide_float
from ...harness.torch_internals import is_missing_formula
from ...measure.workload import find_autograd_leaves, walk_autograd_graph

State = dict[str, torch.Tensor]
# By the name of each of the reference's parameters and buffers, that of the candidate's.
Pairs = Mapping[str, str]

_SEED_OFFSET = 15485863


def list_state(model: torch.nn.Module) -> State:
    """Return a model's parameters and then its buffers, by name. They share the model's memory."""
    return {name: tensor.detach() for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def vary_constants(model: torch.nn.Module, seed: int) -> list[str]:
    """Move each parameter or running statistic that is all 0 or all 1 by up to a half, and return their names.

    With those values, a candidate could leave out a normalisation's weights.
    """
    generator = torch.Generator().manual_seed(seed + _SEED_OFFSET)
    statistics = [(name, buffer) for name, buffer in model.named_buffers() if "running_" in name]
    names = []
    for name, tensor in (*model.named_parameters(), *statistics):
        if is_wide_float(tensor) and tensor.numel() and ((tensor == 0).all() or (tensor == 1).all()):
            tensor.detach().add_(torch.rand(tensor.shape, generator=generator).sub(0.5).to(tensor))
            names.append(name)
    return names


def pair(reference: State, candidate: State) -> Pairs:
    """Pair two freshly built models' tensors: by name, then those that begin alike, and then by order and shape.

    Axes of size 1 do not count in a shape.
    """
    rules = (
        lambda name, other: name == other,
        lambda name, other: are_bitwise_equal(reference[name].squeeze(), candidate[other].squeeze()),
        lambda name, other: True,
    )
    pairs: dict[str, str] = {}
    for matches in rules:
        for name, tensor in reference.items():
            free = (other for other in candidate if other not in pairs.values() and name not in pairs)
            found = next((other for other in free if _are_alike(tensor, candidate[other]) and matches(name, other)), "")
            if found:
                pairs[name] = found
    return pairs


def copy_values(reference: torch.nn.Module, candidate: torch.nn.Module, pairs: Pairs) -> None:
    """Copy the values of the reference's parameters and buffers into their pairs."""
    state = list_state(candidate)
    for name, tensor in translate(list_state(reference), candidate, pairs).items():
        state[name].copy_(tensor)


def translate(values: State, candidate: torch.nn.Module, pairs: Pairs) -> State:
    """Return values for the reference's tensors under the names, and in the shapes, of their pairs."""
    state = list_state(candidate)
    return {pairs[name]: tensor.reshape(state[pairs[name]].shape) for name, tensor in values.items() if name in pairs}


def runs_own_backward(outputs: list[torch.Tensor]) -> bool:
    """Return whether the graph behind these outputs has a custom function, and all have a backward pass.

    torch's own operators alone do not count: a kernel between them cuts the graph, and its author never meant it to be
    differentiated.
    """
    if not any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in walk_autograd_graph(outputs)):
        return False
    try:
        torch.autograd.grad(
            outputs, find_autograd_leaves(outputs), list(map(torch.ones_like, outputs)), allow_unused=True
        )
    except NotImplementedError:
        return False
    except RuntimeError as error:
        if is_missing_formula(error):
            return False
        raise
    return True


def _are_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether two tensors have one shape, and both hold floats or both do not."""
    return first.squeeze().shape == second.squeeze().shape and first.is_floating_point() == second.is_floating_point()
