"""Finds autotuners, be they Triton's or a library's own, and gets between them and their launches."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from .guard import Feature, allows

# Takes a tuner, its own `run`, and a launch's arguments.
Interceptor = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@contextmanager
def intercepting(intercept: Interceptor) -> Iterator[None]:
    """Pass on the launches of each autotuner that has a choice, and of each launcher around one."""
    entered: set[int] = set()

    def intercepted(run: Callable[..., Any]) -> Callable[..., Any]:
        def call(launcher: Any, *args: Any, **kwargs: Any) -> Any:
            # A subclass's `run` may call its parent's.
            if id(launcher) in entered or not any(map(is_tuner, layers(launcher))):
                return run(launcher, *args, **kwargs)
            entered.add(id(launcher))
            try:
                return intercept(launcher, partial(run, launcher), args, kwargs)
            finally:
                entered.remove(id(launcher))

        return call

    with ExitStack() as patches:
        for kind in _launcher_classes() if allows(Feature.AUTOTUNING) else []:
            patches.enter_context(patch.object(kind, "run", intercepted(kind.run)))
        yield


def _launcher_classes() -> set[Any]:
    from triton.runtime.jit import JITFunction, KernelInterface

    kinds = KernelInterface.__subclasses__()
    for kind in kinds:  # it grows
        kinds += kind.__subclasses__()
    return {kind for kind in kinds if "run" in vars(kind) and not issubclass(kind, JITFunction)}


def layers(launcher: Any) -> Iterator[Any]:
    """Yield a launcher and all that it wraps, down to the Python function."""
    while launcher is not None:
        yield launcher
        launcher = None if inspect.isfunction(launcher) else getattr(launcher, "fn", None)


def function_of(tuner: Any) -> Any:
    return list(layers(tuner))[-1]


def is_tuner(launcher: Any) -> bool:
    configs = getattr(launcher, "__dict__", {}).get("configs")
    has_a_choice = isinstance(configs, list | tuple) and len(configs) > 1 and hasattr(configs[0], "all_kwargs")
    return has_a_choice and hasattr(getattr(launcher, "fn", None), "run") and inspect.isfunction(function_of(launcher))


def launching(tuner: Any, launch: Callable[..., Any]) -> Any:
    """Replace what a tuner calls once it has chosen."""
    return patch.object(tuner.fn, "run", launch)


def launch_with(launch: Callable[..., Any], config: Any, among: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    """Launch with this config, whichever of the others a tuner has put into the arguments."""
    if not (chosen := config_in(kwargs, among)):
        return launch(*args, **kwargs)
    others = {name: value for name, value in kwargs.items() if name not in chosen.all_kwargs()}
    return launch(*args, **others | config.all_kwargs())


def compile_config(tuner: Any, config: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Return the compiled kernel that a launch with this config would run, without launching it."""
    named = {**kwargs, **config.all_kwargs()}
    # A hook sets a descriptor's block. Any other is left out, as it might do another config's work for it.
    if config.pre_hook and any(hasattr(arg, "block_shape") for arg in (*args, *kwargs.values())):
        config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | named)
    return tuner.fn.run(*args, **named | {"warmup": True})


def config_in(launch: Mapping[str, Any], configs: list[Any]) -> Any:
    """Find the config that a launch's keywords come from."""
    fitting = [it for it in configs if all(launch.get(name) == value for name, value in it.kwargs.items())]
    return max(
        fitting,
        key=lambda it: sum(1 if launch.get(name) == value else -1 for name, value in it.all_kwargs().items()),
        default=None,
    )


def emptied_caches(launcher: Any) -> dict[str, Any]:
    def emptied(cache: Any) -> Any:
        if isinstance(cache, tuple | list) and cache and all(type(each) is dict for each in cache):
            return type(cache)({} for _ in cache)
        return {} if type(cache) is dict else cache

    return {name: emptied(value) for name, value in vars(launcher).items() if "cache" in name}


def describe(config: Any) -> str:
    values = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    values |= {name: it for name in ("num_ctas", "maxnreg") if (it := getattr(config, name, None)) not in (None, 1)}
    return ", ".join(f"{name}={value}" for name, value in values.items())


def called_by(kernel: Any) -> list[Any]:
    """List a kernel's Python function, and those of the Triton functions that it calls, but for Triton's own."""
    pending, found = [kernel], []
    while pending:
        if (function := pending.pop()) not in found:
            found.append(function)
            names = function.__code__.co_names
            named = [function.__globals__.get(name) for name in names]
            named += [getattr(it, name, None) for it in named if inspect.ismodule(it) for name in names]
            callees = [each.fn for each in named if inspect.isfunction(getattr(each, "fn", None))]
            pending += [each for each in callees if not each.__module__.startswith("triton.")]
    return found
