"""Makes every autotuner use a config of our choice."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

from ...harness.blame import announce_kernel
from . import interpreter, spreading
from .guard import Feature, allows
from .tuners import describe, emptied_caches, function_of, intercepting, is_tuner, launch_with, launching


@dataclass
class Forced:
    # The most configs that any autotuner could choose from.
    choices: int = 0
    used: list[str] = field(default_factory=list)


@contextmanager
def forcing_config(index: int, is_first_of_all: bool = False) -> Iterator[Forced]:
    """Make each autotuner take this one of the configs that its pruning leaves, or the last if they are fewer.

    If the others are to follow, they are compiled meanwhile.
    """
    forced = Forced()

    def run_forced(tuner: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from triton.compiler.errors import CompileTimeAssertionFailure
        from triton.runtime.errors import OutOfResources, PTXASError

        if not is_tuner(tuner):
            with _without_caches(tuner):  # a launcher that keeps the compiled kernel would never ask the tuner again
                return run(*args, **kwargs)
        configs = _candidates(tuner, args, kwargs)
        forced.choices = max(forced.choices, len(configs))
        if is_first_of_all:
            spreading.compile_configs(tuner, configs, args, kwargs)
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


@contextmanager
def untuned(compiles_the_others: bool) -> Iterator[None]:
    """Make Triton's autotuners take the first config that runs, as they do in the interpreter, and then forget it.

    That config is still tried once before the launch, since what tuning does to the arguments is real.
    """
    if interpreter.is_installed() or not allows(Feature.SPREADING):
        yield
        return
    from triton.runtime.autotuner import Autotuner

    bench = Autotuner._bench
    keys_before: dict[Any, set[Any]] = {}
    # A tuner makes a new `nargs` for each launch, so that tells its tunings apart.
    begun: dict[Any, object] = {}
    chosen: dict[Any, object] = {}

    def bench_until_one_runs(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
        if type(tuner.cache) is not dict:  # it may be on disk, where this choice must not stay
            return bench(tuner, *args, config=config, **kwargs)
        keys_before.setdefault(tuner, set(tuner.cache))
        if chosen.get(tuner) is tuner.nargs:
            return [math.inf] * 3
        if begun.get(tuner) is not tuner.nargs and compiles_the_others:
            spreading.compile_configs(tuner, tuner.prune_configs(kwargs), args, kwargs)
        begun[tuner] = tuner.nargs
        with patch.object(tuner, "do_bench", _call_once):
            times = inspect.unwrap(bench)(tuner, *args, config=config, **kwargs)
        if times[0] < math.inf:
            chosen[tuner], begun[tuner] = tuner.nargs, None
        return times

    try:
        with patch.object(Autotuner, "_bench", bench_until_one_runs):
            yield
    finally:
        for tuner, before in keys_before.items():
            for key in tuner.cache.keys() - before:
                del tuner.cache[key]


def _call_once(call: Callable[[], None], **_: Any) -> list[float]:
    call()
    return [1.0] * 3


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
