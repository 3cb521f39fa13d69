"""A few values of a full-size result, by which two revisions can be seen to disagree."""

import torch

from ..harness.inputs import Inputs
from ..harness.nested import leaves
from ..harness.subject import Subject
from .workload import Workload

_VALUES = 256


def output_sample(subject: Subject, inputs: Inputs) -> dict[str, list[float]]:
    call = Workload(subject, inputs, rotating=False).prepare()
    subject.reseed()
    tensors = {name: leaf for name, leaf in leaves(call(), "result") if isinstance(leaf, torch.Tensor)}
    tensors |= inputs.tensors_of(subject.operator.mutates)
    return {name: spread(tensor.detach()) for name, tensor in tensors.items() if tensor.numel()}


def spread(tensor: torch.Tensor) -> list[float]:
    places = torch.randint(tensor.numel(), (_VALUES,), generator=torch.Generator().manual_seed(0))
    places[:2] = torch.tensor([0, tensor.numel() - 1])
    values = (tensor.real if tensor.is_complex() else tensor).reshape(-1)[places.to(tensor.device)]
    return values.double().tolist()
