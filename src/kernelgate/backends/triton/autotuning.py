"""Controls which config autotuners use: a given one without tuning, or the first that runs."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...harness.blame import announce_kernel_call
from ...patching import patched
from . import first_config, interpreter, parallel_compiling, tuners
from .guard import Feature, allows, config_errors, internal


@dataclass
class ForcedConfigs:
    """What the autotuners did while a config was forced on them."""

    # The most configs that any autotuner could choose from.
    choices: int = 0
    # Each kernel's name with the config that it was launched with.
    used: list[str] = field(default_factory=list)


@contextmanager
def forcing_config(index: int, compile_others: bool = False) -> Iterator[ForcedConfigs]:
    """Inside the block, make each autotuner skip tuning and launch the config at `index`, or its last if it has fewer.

    The index counts the configs that pruning leaves. `compile_others` says that each of the others will be forced
    next, so they are compiled in the background meanwhile.
    """
    forced = ForcedConfigs()

    def run_forced_config(tuner: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Launch an autotuned kernel with the config at the requested index instead of tuning, and record which ran.

        If that config does not compile or fit on the GPU, the first one that does is used. `run` is the tuner's
        original `run` method, whose result is returned.
        """
        if not tuners.is_tuner(tuner):
            with _without_caches(tuner):  # a launcher that keeps the compiled kernel would never ask the tuner again
                return run(*args, **kwargs)
        configs = _distinct_configs(tuner, args, kwargs)
        forced.choices = max(forced.choices, len(configs))
        if compile_others:
            parallel_compiling.compile_configs(tuner, configs, args, kwargs)
        for config in [configs[min(index, len(configs) - 1)], *configs]:
            name = f"{tuners.python_function_of(tuner).__name__}({tuners.describe_config(config)})"
            announce_kernel_call(f"with the autotune config {name}")
            try:
                with _with_only_config(tuner, config):
                    launched = run(*args, **kwargs)
            except config_errors():
                continue  # as the autotuner does
            if name not in forced.used:
                forced.used.append(name)
            return launched
        return run(*args, **kwargs)

    with tuners.intercepting_tuners(run_forced_config):
        yield forced


@contextmanager
def taking_first_config(compile_others: bool) -> Iterator[None]:
    """Inside the block, make Triton's autotuners take the first config that runs. Forget those choices afterwards.

    With `compile_others`, the remaining configs are compiled in the background. In the interpreter this does
    nothing, since autotuners always take the first config there.
    """
    if interpreter.is_installed() or not allows(Feature.PARALLEL_COMPILING):
        yield
        return
    autotuner_class = internal("runtime.autotuner:Autotuner")
    original_bench = autotuner_class._bench
    cache_keys_before: dict[Any, set[Any]] = {}

    def bench_without_timing(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
        """Replace `Autotuner._bench`: return a dummy time that makes the first config that runs win the autotuning."""
        if type(tuner.cache) is not dict:  # it may be on disk, where this choice must not stay
            return original_bench(tuner, *args, config=config, **kwargs)
        cache_keys_before.setdefault(tuner, set(tuner.cache))
        if compile_others and not first_config.has_begun_tuning(tuner):
            parallel_compiling.compile_configs(tuner, tuner.prune_configs(kwargs), args, kwargs)
        with patched(tuner, do_bench=partial(first_config.bench_until_one_runs, tuner)):
            # Triton's own method, since the wrapper around it would wait until every config is compiled.
            return inspect.unwrap(original_bench)(tuner, *args, config=config, **kwargs)

    try:
        with patched(autotuner_class, _bench=bench_without_timing):
            yield
    finally:
        for tuner, keys_before in cache_keys_before.items():
            for key in tuner.cache.keys() - keys_before:
                del tuner.cache[key]


def _distinct_configs(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return the autotune configs that are worth trying for a launch: those that the autotuner's pruning leaves.

    In Triton's interpreter, only one is kept of configs that differ just in options that it ignores, like `num_warps`.
    """
    configs = tuners.prune_configs(tuner, args, kwargs)
    if not interpreter.is_installed():
        return configs
    parameters = inspect.signature(tuners.python_function_of(tuner)).parameters
    distinct: dict[str, Any] = {}
    for config in configs:
        values = config.all_kwargs()
        seen_by_kernel = {name: value for name, value in values.items() if name in parameters or name in config.kwargs}
        seen_by_hook = values if config.pre_hook else None
        distinct.setdefault(repr((seen_by_kernel, seen_by_hook, config.pre_hook)), config)
    return list(distinct.values())


@contextmanager
def _with_only_config(tuner: Any, config: Any) -> Iterator[None]:
    """Inside the block, make an autotuner launch one config, whatever it has cached or would choose by itself."""
    launch = partial(tuners.launch_with_config, tuner.fn.run, config, tuner.configs)
    with patched(tuner, configs=[config]), _without_caches(tuner), tuners.replacing_inner_run(tuner, launch):
        yield


def _without_caches(launcher: Any) -> AbstractContextManager[None]:
    """Return a context that empties the cache attributes of a kernel wrapper, such as an autotuner, until it exits."""
    return patched(launcher, **tuners.empty_caches_for(launcher))
