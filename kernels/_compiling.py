"""How a launcher goes through torch.compile without a graph break."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def opaque_to_compiler(
    name: str, fake: Callable[..., Any], mutates: tuple[str, ...] = ()
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Makes a launcher one custom operator under torch.compile. Eager calls skip the dispatcher's overhead."""

    def decorate(launcher: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        # The package can be imported under two names at once, and each copy must keep its own operator.
        namespace = __name__.replace(".", "_")
        operator = torch.library.custom_op(f"{namespace}::{name}", launcher, mutates_args=mutates)
        operator.register_fake(fake)

        @wraps(launcher)
        def launch(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if not torch.compiler.is_compiling():
                return launcher(*args, **kwargs)
            with torch.no_grad():
                return operator(*args, **kwargs)

        return launch

    return decorate


def contiguous_like(first: torch.Tensor, *_: Any) -> torch.Tensor:
    return torch.empty_like(first, memory_format=torch.contiguous_format)
