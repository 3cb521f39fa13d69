"""A digest of each argument that an input maker made, by which two revisions can be seen to make different ones."""

import hashlib

import torch

from ..harness.inputs import Inputs
from ..harness.nested import leaves
from .output_sample import spread

_LARGEST_WHOLE = 1 << 16


def fingerprint(inputs: Inputs) -> dict[str, str]:
    named = (leaf for name, value in inputs.values.items() for leaf in leaves(value, name))
    return {name: hashlib.sha256(_describe(leaf).encode()).hexdigest()[:16] for name, leaf in named}


def _describe(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value) if isinstance(value, int | float | str | torch.dtype | None) else type(value).__name__
    values = value.tolist() if value.numel() <= _LARGEST_WHOLE else spread(value.detach())
    return repr((value.shape, value.stride(), value.dtype, value.requires_grad, values))
