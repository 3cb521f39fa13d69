"""Makes Triton's autotuners use a config of our choice."""

import hashlib
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from ...harness.blame import announce_kernel
from .guard import Feature, allows


@dataclass
class Forced:
    # The most configs that any autotuner could choose from.
    choices: int = 0
    used: list[str] = field(default_factory=list)


@contextmanager
def forcing_config(index: int) -> Iterator[Forced]:
    """Make each autotuner take this one of the configs that its pruning leaves, or the last if they are fewer."""
    if not allows(Feature.AUTOTUNING):
        yield Forced()
        return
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


class _NotingKeys(dict[Any, Any]):
    """An autotuner's cache that remembers the last key looked up, which saves working it out as Triton does."""

    last: Any = None

    def __getitem__(self, key: Any) -> Any:
        self.last = key
        return super().__getitem__(key)


@contextmanager
def pinning(pins: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Yield each autotuner's choice. Where `pins` has one for the same code, configs and key, later calls take it."""
    choices: dict[str, str] = {}
    if not allows(Feature.AUTOTUNING):
        yield choices
        return
    from triton.runtime.autotuner import Autotuner

    run = Autotuner.run

    def run_and_pin(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if len(tuner.configs) < 2:
            return run(tuner, *args, **kwargs)
        tuner.cache = noting = _NotingKeys(tuner.cache)
        try:
            launched = run(tuner, *args, **kwargs)
        finally:
            tuner.cache = dict(noting)
        if noting.last is not None:
            configs = {_describe(config): config for config in tuner.configs}
            identity = hashlib.sha256(repr((_code_of(tuner), list(configs), noting.last)).encode()).hexdigest()[:8]
            name = f"{tuner.base_fn.__name__}:{identity}"
            if pins.get(name) in configs and pins[name] != _describe(tuner.cache[noting.last]):
                tuner.cache[noting.last] = configs[pins[name]]
            choices[name] = _describe(tuner.cache[noting.last])
        return launched

    with patch.object(Autotuner, "run", run_and_pin):
        yield choices


def _code_of(tuner: Any) -> str:
    """The source of the kernel and the Triton functions that it calls. Triton's own key changes with line numbers."""
    pending, sources = [tuner.base_fn], {}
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
