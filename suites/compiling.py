"""Set up torch.compile as a fair peer to time the kernels against."""

from collections.abc import Callable

import torch


def compile_for_each_shape(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Return `torch.compile(function)` with static shapes, and lift the limit on how often it may recompile."""
    import torch._inductor.config

    # A sweep passes the default limit of eight shapes, after which torch would run eager code under this name.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    torch._inductor.config.compile_threads = 1  # the workers already fill the cores
    return torch.compile(function, dynamic=False)
