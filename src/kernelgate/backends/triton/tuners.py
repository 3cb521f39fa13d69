"""Finds autotuners, whether Triton's or a library's own, and intercepts their launches.

A launcher is any object that a kernel is launched through: an autotuner, `triton.heuristics`, or a library's wrapper.
Each launcher holds the next one as `fn`, down to the kernel's Python function.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from ...harness.call_graph import walk
from ...patching import patched
from .guard import Feature, allows, internal

# Takes a launcher, its original `run`, and a launch's positional and keyword arguments.
Interceptor = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@contextmanager
def intercepting_tuners(interceptor: Interceptor) -> Iterator[None]:
    """Inside the block, route every launch of an autotuned Triton kernel through `interceptor`.

    It replaces `run` on each autotuner and on each wrapper around one, such as `triton.heuristics`. It is given that
    object, its original `run`, and the launch's args and kwargs.
    """
    if not allows(Feature.AUTOTUNING):
        yield
        return
    # The ids of the launchers that are being intercepted, since a subclass's `run` may call its parent's.
    running: set[int] = set()

    def wrap_run(original_run: Callable[..., Any]) -> Callable[..., Any]:
        """Return a `run` method that hands a launch to the interceptor if an autotuner takes part in the launch."""

        def intercepted_run(launcher: Any, *args: Any, **kwargs: Any) -> Any:
            """Hand a launch to the interceptor if it involves an autotuner, and otherwise run it as usual."""
            if id(launcher) in running or not any(map(is_tuner, launcher_chain(launcher))):
                return original_run(launcher, *args, **kwargs)
            running.add(id(launcher))
            try:
                return interceptor(launcher, partial(original_run, launcher), args, kwargs)
            finally:
                running.remove(id(launcher))

        return intercepted_run

    with ExitStack() as patches:
        for launcher_class in _launcher_classes():
            patches.enter_context(patched(launcher_class, run=wrap_run(launcher_class.run)))
        yield


def _launcher_classes() -> set[Any]:
    """Return the set of classes that wrap a Triton kernel's launch, such as `Autotuner` and `Heuristics`.

    They are the subclasses of `KernelInterface` that define `run`, other than `JITFunction` and its subclasses.
    """
    jit_function = internal("runtime.jit:JITFunction")
    pending = internal("runtime.jit:KernelInterface").__subclasses__()
    found = set()
    while pending:
        subclass = pending.pop()
        pending += subclass.__subclasses__()
        if "run" in vars(subclass) and not issubclass(subclass, jit_function):
            found.add(subclass)
    return found


def launcher_chain(launcher: Any) -> Iterator[Any]:
    """Yield a Triton kernel's wrapper, such as an autotuner, then each `fn` inside it, down to the Python function."""
    while launcher is not None:
        yield launcher
        launcher = None if inspect.isfunction(launcher) else getattr(launcher, "fn", None)


def python_function_of(launcher: Any) -> Any:
    """Return the kernel's Python function, which lies inside all of a launcher's wrappers."""
    return list(launcher_chain(launcher))[-1]


def is_tuner(launcher: Any) -> bool:
    """Return whether an object is an autotuner with more than one config to choose from."""
    configs = getattr(launcher, "__dict__", {}).get("configs")
    has_a_choice = isinstance(configs, list | tuple) and len(configs) > 1 and hasattr(configs[0], "all_kwargs")
    if not has_a_choice:
        return False
    return hasattr(getattr(launcher, "fn", None), "run") and inspect.isfunction(python_function_of(launcher))


def replacing_inner_run(tuner: Any, run: Callable[..., Any]) -> AbstractContextManager[None]:
    """Return a context in which an autotuner calls `run` to launch its kernel, once it has chosen a config."""
    return patched(tuner.fn, run=run)


def launch_with_config(run: Callable[..., Any], config: Any, configs: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    """Launch a kernel through `run` with the autotune `config` instead of the chosen one, and return the result.

    The chosen one is whichever of `configs` matches `kwargs`. If none does, the launch is left unchanged.
    """
    chosen = find_config(kwargs, configs)
    if not chosen:
        return run(*args, **kwargs)
    others = {name: value for name, value in kwargs.items() if name not in chosen.all_kwargs()}
    return run(*args, **others | config.all_kwargs())


def prune_configs(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return the configs that an autotuner's pruning leaves for a launch."""
    parameters = inspect.signature(python_function_of(tuner)).parameters
    tuner.nargs = dict(zip(parameters, args, strict=False))
    return list(tuner.prune_configs(kwargs) if hasattr(tuner, "prune_configs") else tuner.configs)


def compile_config(tuner: Any, config: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Return the compiled kernel that a launch with this config would run, without launching it."""
    named = {**kwargs, **config.all_kwargs()}
    # A hook must run if it sets a descriptor's block. Any other is left out, as it might do another config's work.
    if config.pre_hook and any(hasattr(arg, "block_shape") for arg in (*args, *kwargs.values())):
        config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | named)
    return tuner.fn.run(*args, **named | {"warmup": True})


def find_config(launch_kwargs: Mapping[str, Any], configs: list[Any]) -> Any:
    """Return the config that best matches a launch's keyword arguments, or None if the constants of none match."""

    def has_matching_constants(config: Any) -> bool:
        """Return whether the launch has the same value for each of a config's constants."""
        return all(launch_kwargs.get(name) == value for name, value in config.kwargs.items())

    def count_matches_minus_mismatches(config: Any) -> int:
        """Score a config by how many of its constants and options the launch shares, less how many differ."""
        return sum(1 if launch_kwargs.get(name) == value else -1 for name, value in config.all_kwargs().items())

    return max(filter(has_matching_constants, configs), key=count_matches_minus_mismatches, default=None)


def empty_caches_for(launcher: Any) -> dict[str, Any]:
    """Return {attribute name: empty replacement} for the caches of a kernel wrapper, such as an autotuner.

    A cache is any attribute with "cache" in its name. The wrapper itself is not changed.
    """
    return {name: _empty_like(value) for name, value in vars(launcher).items() if "cache" in name}


def _empty_like(cache: Any) -> Any:
    """Return an empty dict for a dict, empty dicts for a list or tuple of dicts, and any other value unchanged."""
    if type(cache) is dict:
        return {}
    if isinstance(cache, tuple | list) and cache and all(type(part) is dict for part in cache):
        return type(cache)({} for _ in cache)
    return cache


def describe_config(config: Any) -> str:
    """Return an autotune config as text, such as "BLOCK=64, num_warps=4, num_stages=3"."""
    values = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    for option in ("num_ctas", "maxnreg"):
        value = getattr(config, option, None)
        if value not in (None, 1):
            values[option] = value
    return ", ".join(f"{name}={value}" for name, value in values.items())


def kernel_and_callees(kernel: Any) -> list[Any]:
    """Return a kernel's Python function, and that of each Triton function that it calls, directly or not.

    Functions of Triton's own library are left out.
    """
    return walk([kernel], _direct_callees)


def _direct_callees(function: Any) -> list[Any]:
    """Return the Python function of each Triton function that `function` names, except those of Triton itself."""
    names = function.__code__.co_names
    values = [function.__globals__.get(name) for name in names]
    for module in list(filter(inspect.ismodule, values)):
        values += [getattr(module, name, None) for name in names]
    callees = [value.fn for value in values if inspect.isfunction(getattr(value, "fn", None))]
    return [callee for callee in callees if not callee.__module__.startswith("triton.")]
