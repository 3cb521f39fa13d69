"""Makes every autotuner use a config of our choice."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

from ...harness.blame import announce_kernel
from . import interpreter
from .tuners import describe, emptied_caches, function_of, intercepting, is_tuner, launch_with, launching


@dataclass
class Forced:
    # The most configs that any autotuner could choose from.
    choices: int = 0
    used: list[str] = field(default_factory=list)


@contextmanager
def forcing_config(index: int) -> Iterator[Forced]:
    """Make each autotuner take this one of the configs that its pruning leaves, or the last if they are fewer."""
    forced = Forced()

    def run_forced(tuner: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from triton.compiler.errors import CompileTimeAssertionFailure
        from triton.runtime.errors import OutOfResources, PTXASError

        if not is_tuner(tuner):
            with _without_caches(tuner):  # a launcher that keeps the compiled kernel would never ask the tuner again
                return run(*args, **kwargs)
        configs = _candidates(tuner, args, kwargs)
        forced.choices = max(forced.choices, len(configs))
        for config in [configs[min(index, len(configs) - 1)], *configs]:
            name = f"{function_of(tuner).__name__}({describe(config)})"
            announce_kernel(f"with the autotune config {name}")
            launch = partial(launch_with, tuner.fn.run, config, tuner.configs)
            try:
                with patch.object(tuner, "configs", [config]), _without_caches(tuner), launching(tuner, launch):
                    launched = run(*args, **kwargs)
            except (OutOfResources, CompileTimeAssertionFailure, PTXASError):
                continue  # as the autotuner does
            forced.used += [] if name in forced.used else [name]
            return launched
        return run(*args, **kwargs)

    with intercepting(run_forced):
        yield forced


def _candidates(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """List the configs that pruning leaves. Of those that the interpreter would run alike, one is enough."""
    parameters = inspect.signature(function_of(tuner)).parameters
    tuner.nargs = dict(zip(parameters, args, strict=False))
    configs = list(tuner.prune_configs(kwargs) if hasattr(tuner, "prune_configs") else tuner.configs)
    if not interpreter.is_installed():
        return configs
    distinct: dict[str, Any] = {}
    for config in configs:
        seen = {name: value for name, value in config.all_kwargs().items() if name in {*parameters, *config.kwargs}}
        distinct.setdefault(repr((seen, config.pre_hook and config.all_kwargs(), config.pre_hook)), config)
    return list(distinct.values())


def _without_caches(launcher: Any) -> Any:
    caches = emptied_caches(launcher)
    return patch.multiple(launcher, **caches) if caches else nullcontext()
