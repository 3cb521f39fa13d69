"""Let a function that launches kernels go through torch.compile without a graph break."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def custom_op_when_compiling(
    name: str, fake: Callable[..., Any], mutates: tuple[str, ...] = ()
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Return a decorator that makes a kernel launcher one opaque custom operator under torch.compile.

    Eager calls go straight to the launcher, and so skip the dispatcher's overhead. `fake` allocates the results without
    computing them, and `mutates` names the arguments that are written to.
    """

    def decorate(launcher: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        """Register the launcher as a custom operator, and return a wrapper that calls one or the other."""
        # The package can be imported under two names at once, and each copy must keep its own operator.
        namespace = __name__.replace(".", "_")
        operator = torch.library.custom_op(f"{namespace}::{name}", launcher, mutates_args=mutates)
        operator.register_fake(fake)

        @wraps(launcher)
        def launch(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            """Call the custom operator while torch.compile is tracing, and otherwise the launcher itself."""
            if not torch.compiler.is_compiling():
                return launcher(*args, **kwargs)
            with torch.no_grad():
                return operator(*args, **kwargs)

        return launch

    return decorate


def empty_contiguous_like(first: torch.Tensor, *_: Any) -> torch.Tensor:
    """Allocate a contiguous tensor like `first`. Other arguments are ignored, so that it can be an operator's fake."""
    return torch.empty_like(first, memory_format=torch.contiguous_format)
