"""The input maker and the kernel that serve every operator of torch's OpInfo database."""

from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db

# `empty` and its like return uninitialised memory, so they have no right answer.
OPERATORS = {info.full_name: info for info in op_db if not info.has_nondeterministic_output}


def inputs(name: str, draw: int, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Return the operator's sample that `draw` picks, with gradients wherever torch supports them."""
    info = OPERATORS[name]
    has_gradients = info.supports_autograd and dtype in info.supported_backward_dtypes(device.type)
    samples = list(info.sample_inputs(device.type, dtype, requires_grad=has_gradients, set_seed=False))
    sample = samples[draw % len(samples)]
    return {"name": name, "first": sample.input, "args": sample.args, "kwargs": sample.kwargs}


def call(name: str, first: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return OPERATORS[name](first, *args, **kwargs)
