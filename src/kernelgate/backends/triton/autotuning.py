"""Makes autotuners use a config of our choice, be they Triton's or a library's own."""

import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

from ...harness.blame import announce_kernel
from . import interpreter
from .guard import Feature, allows

# Takes a tuner, its own `run`, and a launch's arguments.
Interceptor = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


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

        if not _is_tuner(tuner):
            with _without_caches(tuner):  # a launcher that keeps the compiled kernel would never ask the tuner again
                return run(*args, **kwargs)
        configs = _candidates(tuner, args, kwargs)
        forced.choices = max(forced.choices, len(configs))
        for config in [configs[min(index, len(configs) - 1)], *configs]:
            name = f"{_function_of(tuner).__name__}({_describe(config)})"
            announce_kernel(f"with the autotune config {name}")
            launch = partial(_launch_with, tuner.fn.run, config, tuner.configs)
            try:
                with patch.object(tuner, "configs", [config]), _without_caches(tuner), _launching(tuner, launch):
                    launched = run(*args, **kwargs)
            except (OutOfResources, CompileTimeAssertionFailure, PTXASError):
                continue  # as the autotuner does
            forced.used += [] if name in forced.used else [name]
            return launched
        return run(*args, **kwargs)

    with _intercepting(run_forced):
        yield forced


@contextmanager
def pinning(pins: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Yield each autotuner's choice. Where `pins` has one for the same code, configs and key, later calls take it."""
    choices: dict[str, str] = {}

    def run_and_pin(tuner: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _is_tuner(tuner):
            return run(*args, **kwargs)
        cache = _NotingKeys(tuner.cache) if type(getattr(tuner, "cache", None)) is dict else None
        launches, launch = [], tuner.fn.run

        def noted(*given: Any, **named: Any) -> Any:
            launches.append(named)
            return launch(*given, **named)

        with _launching(tuner, noted), ExitStack() as restoring:
            if cache is not None:
                restoring.callback(tuner.cache.update, cache)
                restoring.enter_context(patch.object(tuner, "cache", cache))
            launched = run(*args, **kwargs)
        if not launches or not (chosen := _config_in(launches[-1], tuner.configs)):
            return launched
        is_cached = cache is not None and cache.last is not None and dict.get(cache, cache.last) == chosen
        key = cache.last if cache and is_cached else _sizes_of(tuner, args, kwargs)
        configs = {_describe(config): config for config in tuner.configs}
        identity = hashlib.sha256(repr((_code_of(tuner), list(configs), key)).encode()).hexdigest()[:8]
        name = f"{_function_of(tuner).__name__}:{identity}"
        pinned = configs.get(pins.get(name, ""), chosen)
        if is_cached:
            tuner.cache[key] = pinned
        elif pinned != chosen:
            _overrule(tuner, key, pinned)
        choices[name] = _describe(pinned)
        return launched

    with _intercepting(run_and_pin):
        yield choices


@contextmanager
def _intercepting(intercept: Interceptor) -> Iterator[None]:
    """Pass on the launches of each autotuner that has a choice, and of each launcher around one."""
    entered: set[int] = set()

    def intercepted(run: Callable[..., Any]) -> Callable[..., Any]:
        def call(launcher: Any, *args: Any, **kwargs: Any) -> Any:
            # A subclass's `run` may call its parent's.
            if id(launcher) in entered or not any(map(_is_tuner, _layers(launcher))):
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


def _layers(launcher: Any) -> Iterator[Any]:
    """Yield a launcher and all that it wraps, down to the Python function."""
    while launcher is not None:
        yield launcher
        launcher = None if inspect.isfunction(launcher) else getattr(launcher, "fn", None)


def _function_of(tuner: Any) -> Any:
    return list(_layers(tuner))[-1]


def _is_tuner(launcher: Any) -> bool:
    configs = getattr(launcher, "__dict__", {}).get("configs")
    return isinstance(configs, list | tuple) and len(configs) > 1 and hasattr(configs[0], "all_kwargs")


def _candidates(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """List the configs that pruning leaves. Of those that the interpreter would run alike, one is enough."""
    parameters = inspect.signature(_function_of(tuner)).parameters
    tuner.nargs = dict(zip(parameters, args, strict=False))
    configs = list(tuner.prune_configs(kwargs) if hasattr(tuner, "prune_configs") else tuner.configs)
    if not interpreter.is_installed():
        return configs
    distinct: dict[str, Any] = {}
    for config in configs:
        seen = {name: value for name, value in config.all_kwargs().items() if name in {*parameters, *config.kwargs}}
        distinct.setdefault(repr((seen, config.pre_hook and config.all_kwargs(), config.pre_hook)), config)
    return list(distinct.values())


def _launching(tuner: Any, launch: Callable[..., Any]) -> Any:
    """Replace what a tuner calls once it has chosen."""
    return patch.object(tuner.fn, "run", launch)


def _launch_with(launch: Callable[..., Any], config: Any, among: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    """Launch with this config, whichever of the others a tuner has put into the arguments."""
    if not (chosen := _config_in(kwargs, among)):
        return launch(*args, **kwargs)
    others = {name: value for name, value in kwargs.items() if name not in chosen.all_kwargs()}
    return launch(*args, **others | config.all_kwargs())


def _config_in(launch: Mapping[str, Any], configs: list[Any]) -> Any:
    """Find the config that a launch's keywords come from."""
    fitting = [it for it in configs if all(launch.get(name) == value for name, value in it.kwargs.items())]
    return max(
        fitting,
        key=lambda it: sum(1 if launch.get(name) == value else -1 for name, value in it.all_kwargs().items()),
        default=None,
    )


def _without_caches(launcher: Any) -> Any:
    def emptied(cache: Any) -> Any:
        if isinstance(cache, tuple | list) and cache and all(type(each) is dict for each in cache):
            return type(cache)({} for _ in cache)
        return {} if type(cache) is dict else cache

    caches = {name: emptied(value) for name, value in vars(launcher).items() if "cache" in name}
    return patch.multiple(launcher, **caches) if caches else ExitStack()


def _sizes_of(tuner: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """Work out the key of a tuner that keeps its choices where they cannot be seen."""
    named = dict(zip(getattr(tuner, "arg_names", ()), args, strict=False)) | dict(kwargs)
    keyed = [named.get(name) for name in getattr(tuner, "keys", ())]
    return *keyed, *((tuple(each.shape), each.dtype) for each in named.values() if hasattr(each, "shape"))


def _overrule(tuner: Any, key: tuple[Any, ...], config: Any) -> None:
    launch = tuner.fn.run

    def pinned(*args: Any, **kwargs: Any) -> Any:
        if _sizes_of(tuner, args, kwargs) != key:
            return launch(*args, **kwargs)
        return _launch_with(launch, config, tuner.configs, *args, **kwargs)

    tuner.fn.run = pinned


def _describe(config: Any) -> str:
    values = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    values |= {name: it for name in ("num_ctas", "maxnreg") if (it := getattr(config, name, None)) not in (None, 1)}
    return ", ".join(f"{name}={value}" for name, value in values.items())


class _NotingKeys(dict[Any, Any]):
    """An autotuner's cache that remembers the last key looked up, which saves working it out as Triton does."""

    last: Any = None

    def __getitem__(self, key: Any) -> Any:
        self.last = key
        return super().__getitem__(key)


def _code_of(tuner: Any) -> str:
    """The source of the kernel and the Triton functions that it calls. Triton's own key changes with line numbers."""
    pending, sources = [_function_of(tuner)], {}
    while pending:
        function = pending.pop()
        if function not in sources:
            sources[function] = inspect.getsource(function)
            named = [function.__globals__.get(name) for name in function.__code__.co_names]
            named += [
                getattr(it, name, None) for it in named if inspect.ismodule(it) for name in function.__code__.co_names
            ]
            callees = [each.fn for each in named if inspect.isfunction(getattr(each, "fn", None))]
            pending += [each for each in callees if not each.__module__.startswith("triton.")]
    return "".join(sources.values())
