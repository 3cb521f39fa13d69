"""Small digests of a case's inputs and outputs, by which two revisions can be seen to differ."""

import hashlib

import torch

from ..harness.inputs import Inputs
from ..harness.nested import dense, leaves, output_tensors
from ..harness.subject import Subject
from .workload import Workload

_SAMPLED_VALUES = 256
_LARGEST_WHOLE = 1 << 16


def output_sample(subject: Subject, inputs: Inputs, workload: Workload) -> dict[str, list[float]]:
    """A few values of each result of one call."""
    call = workload.prepare()
    subject.reseed()
    tensors = output_tensors(call()) | inputs.tensors_of(subject.operator.mutates)
    return {name: spread(tensor) for name, tensor in tensors.items() if tensor.numel()}


def fingerprint(subject: Subject) -> dict[str, str]:
    """A digest of each argument that the input maker makes, as `FORM VALUES`.

    The values are left out where they say nothing: those that differ from one making to the next, and those of an
    argument that the kernel writes and the maker leaves uninitialised.
    """
    torch.use_deterministic_algorithms(True, warn_only=True)  # makes torch.empty fill its tensor
    first, second = (_digests(subject) for _ in range(2))
    return {
        name: f"{form} {values}" if second.get(name) == (form, values) else form
        for name, (form, values) in first.items()
    }


def _digests(subject: Subject) -> dict[str, tuple[str, str]]:
    inputs, digests = subject.make_inputs(), {}
    written = inputs.tensors_of(subject.written_arguments)
    for name, leaf in (each for key, value in inputs.values.items() for each in leaves(value, key)):
        if not isinstance(leaf, torch.Tensor):
            is_plain = isinstance(leaf, int | float | str | torch.dtype | None)
            digests[name] = _digest(leaf if is_plain else type(leaf).__name__), ""
            continue
        tensor = dense(leaf)
        values = tensor.flatten().tolist() if tensor.numel() <= _LARGEST_WHOLE else spread(tensor)
        is_blank = name in written and tensor.is_floating_point() and all(value != value for value in values)
        form = leaf.layout, tensor.shape, tensor.stride(), tensor.dtype, leaf.requires_grad
        digests[name] = _digest(form), "" if is_blank else _digest(values)
    return digests


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def spread(tensor: torch.Tensor) -> list[float]:
    tensor = dense(tensor.detach())
    places = torch.randint(tensor.numel(), (_SAMPLED_VALUES,), generator=torch.Generator().manual_seed(0), device="cpu")
    places[0], places[1] = 0, tensor.numel() - 1
    values = (tensor.real if tensor.is_complex() else tensor).reshape(-1)[places.to(tensor.device)]
    return values.double().tolist()
