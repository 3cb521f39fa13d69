"""Digests of a case's inputs and outputs, by which two revisions can be seen to differ."""

import hashlib

import torch

from ..harness.inputs import Inputs
from ..harness.nested import dense, leaves, output_tensors
from ..harness.subject import Subject
from .workload import leaves_below

_WORDS_AT_A_TIME = 1 << 24


def output_digest(subject: Subject, inputs: Inputs) -> str:
    """Call the kernel, and digest every bit of its results, and of its gradients unless the case is only forward."""
    given = inputs.copy()
    call = subject.bind(given)
    subject.reseed()
    outputs = list(output_tensors(call()).values())
    written = given.tensors_of(subject.operator.mutates).values()
    parts = [(tensor.shape, tensor.dtype, checksum(tensor)) for tensor in (*outputs, *written)]
    differentiable = [output for output in outputs if output.requires_grad]
    if differentiable and subject.case.mode != "forward":
        subject.reseed()
        make = torch.ones_like if subject.case.grad_output == "ones" else torch.randn_like
        incoming = [make(output, memory_format=torch.contiguous_format) for output in differentiable]
        gradients = torch.autograd.grad(differentiable, leaves_below(differentiable), incoming, allow_unused=True)
        parts += [(grad.shape, grad.dtype, checksum(grad)) for grad in gradients if grad is not None]
    return _digest(parts)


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


def checksum(tensor: torch.Tensor) -> list[int]:
    """Sum a tensor's bits up on its own device, with a random odd weight for each word, so that any change shows."""
    if not tensor.numel():
        return []
    flat = dense(tensor.detach()).resolve_conj().resolve_neg().reshape(-1).contiguous()
    # Wider words would let two flipped sign bits cancel.
    words = flat.view({1: torch.uint8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    generator = torch.Generator(words.device).manual_seed(0)
    count = min(len(words), _WORDS_AT_A_TIME)
    weights = torch.randint(1 << 62, (count,), generator=generator, device=words.device) | 1
    return torch.stack([(part * weights[: len(part)]).sum() for part in words.split(count)]).tolist()


def _digests(subject: Subject) -> dict[str, tuple[str, str]]:
    inputs, digests = subject.make_inputs(), {}
    written = inputs.tensors_of(subject.written_arguments)
    for name, leaf in (each for key, value in inputs.values.items() for each in leaves(value, key)):
        if not isinstance(leaf, torch.Tensor):
            is_plain = isinstance(leaf, int | float | str | torch.dtype | None)
            digests[name] = _digest(leaf if is_plain else type(leaf).__name__), ""
            continue
        tensor = dense(leaf)
        is_blank = name in written and tensor.is_floating_point() and bool(tensor.isnan().all())
        form = leaf.layout, tensor.shape, tensor.stride(), tensor.dtype, leaf.requires_grad
        digests[name] = _digest(form), "" if is_blank else _digest(checksum(tensor))
    return digests


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
