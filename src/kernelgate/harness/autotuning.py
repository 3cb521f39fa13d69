"""Makes Triton's autotuners use a config of our choice."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from .blame import announce_kernel


@dataclass
class Forced:
    # The most configs that any autotuner could choose from.
    choices: int = 0
    used: list[str] = field(default_factory=list)


@contextmanager
def forcing_config(index: int) -> Iterator[Forced]:
    """Each autotuner takes this one of the configs that its pruning leaves, or the last if they are fewer."""
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.errors import OutOfResources, PTXASError

    forced, run = Forced(), Autotuner.run

    def run_forced(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if len(tuner.configs) < 2:
            return run(tuner, *args, **kwargs)
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = list(tuner.prune_configs(kwargs))
        forced.choices = max(forced.choices, len(configs))
        for config in [configs[min(index, len(configs) - 1)], *configs]:
            name = f"{tuner.base_fn.__name__}({_describe(config)})"
            announce_kernel(f"with the autotune config {name}")
            try:
                with patch.object(tuner, "configs", [config]):
                    launched = run(tuner, *args, **kwargs)
            except (OutOfResources, CompileTimeAssertionFailure, PTXASError):
                continue  # as the autotuner does
            except Exception as error:
                if isinstance(error.__cause__, AssertionError):  # a static assertion, in the interpreter
                    continue
                raise
            forced.used += [] if name in forced.used else [name]
            return launched
        return run(tuner, *args, **kwargs)

    with patch.object(Autotuner, "run", run_forced):
        yield forced


def _describe(config: Any) -> str:
    values = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    return ", ".join(f"{name}={value}" for name, value in values.items())
