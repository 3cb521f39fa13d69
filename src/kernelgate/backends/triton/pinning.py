"""Makes an autotuner keep the config that it chose for another revision, so that tuning noise is not timed."""

import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

from . import interpreter
from .launches import code_hash
from .tuners import (
    called_by,
    compile_config,
    config_in,
    describe,
    emptied_caches,
    function_of,
    intercepting,
    is_tuner,
    launch_with,
    launching,
)


@contextmanager
def pinning(pins: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Yield each autotuner's choice. Where `pins` has one for the same code, configs and key, later calls take it."""
    choices: dict[str, str] = {}
    overruled: list[str] = []

    def run_and_pin(tuner: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_tuner(tuner):
            before, launched = len(overruled), run(*args, **kwargs)
            if len(overruled) > before:
                vars(tuner).update(emptied_caches(tuner))
            return launched
        cache, launches, launch = _Cache(entries := getattr(tuner, "cache", None)), [], tuner.fn.run
        compiled: list[Any] = []
        has_a_cache = hasattr(entries, "__setitem__")

        def noted(*given: Any, **named: Any) -> Any:
            launches.append(named)
            compiled.append(launch(*given, **named))
            return compiled[-1]

        with launching(tuner, noted), patch.object(tuner, "cache", cache) if has_a_cache else nullcontext():
            launched = run(*args, **kwargs)
        if not compiled or not (chosen := config_in(launches[-1], tuner.configs)):
            return launched
        is_cached = cache.last is not None and cache[cache.last].all_kwargs() == chosen.all_kwargs()
        key = cache.last if is_cached else _sizes_of(tuner, args, kwargs)
        name, pinned = _pin_name(tuner, key, chosen, compiled[-1]), chosen
        if name not in pins:
            name, pinned = _find_pin(tuner, key, pins, args, kwargs) or (name, chosen)
        if describe(pinned) != describe(chosen):
            overruled.append(name)
            if not is_cached:
                tuner.fn = _Overruled(tuner, key, pinned)
            elif isinstance(tuner.cache, dict):
                tuner.cache[key] = pinned
            else:  # it may be on disk, where a pin must not stay
                cache.pins[key], tuner.cache = pinned, cache
        choices[name] = describe(pinned)
        return launched

    with intercepting(run_and_pin):
        yield choices


def _pin_name(tuner: Any, key: Any, config: Any, compiled: Any) -> str:
    """Name a choice by all that it holds for. Only the compiled code shows the constants that the source reads."""
    code = "interpreted" if interpreter.is_installed() else code_hash(compiled)
    identity = (_code_of(tuner), list(map(describe, tuner.configs)), key, describe(config), code)
    return f"{function_of(tuner).__name__}:{hashlib.sha256(repr(identity).encode()).hexdigest()[:8]}"


def _find_pin(
    tuner: Any, key: Any, pins: Mapping[str, str], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[str, Any] | None:
    """Find the name and config of a pin that holds for this launch."""
    prefix = f"{function_of(tuner).__name__}:"
    descriptions = {description for name, description in pins.items() if name.startswith(prefix)}
    for config in tuner.configs:
        if describe(config) not in descriptions:
            continue
        try:
            compiled = compile_config(tuner, config, args, kwargs)
        except Exception:  # it compiled where it was chosen, so this is other code
            continue
        name = _pin_name(tuner, key, config, compiled)
        if name in pins:
            return name, config
    return None


def _sizes_of(tuner: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """Work out the key of a tuner that keeps its choices where they cannot be seen."""
    named = dict(zip(getattr(tuner, "arg_names", ()), args, strict=False)) | dict(kwargs)
    keyed = [named.get(name) for name in getattr(tuner, "keys", ())]
    return *keyed, *((tuple(each.shape), each.dtype) for each in named.values() if hasattr(each, "shape"))


class _Overruled:
    """Stands between a tuner and its kernel, and gives the launches of one size another config."""

    def __init__(self, tuner: Any, key: tuple[Any, ...], config: Any) -> None:
        self.fn, self._tuner, self._key, self._config = tuner.fn, tuner, key, config

    def run(self, *args: Any, **kwargs: Any) -> Any:
        tuner = self._tuner
        if self._config not in tuner.configs or _sizes_of(tuner, args, kwargs) != self._key:
            return self.fn.run(*args, **kwargs)
        tuner.best_config = self._config
        return launch_with(self.fn.run, self._config, tuner.configs, *args, **kwargs)

    def __getitem__(self, grid: Any) -> Any:
        return partial(self.run, grid=grid, warmup=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.fn, name)


class _Cache:
    """Stands before a tuner's cache. It notes the last key that gave a config, which saves working that key out."""

    def __init__(self, entries: Any) -> None:
        self._entries = entries
        self.pins: dict[Any, Any] = {}
        self.last: Any = None

    def __getitem__(self, key: Any) -> Any:
        return self._noted(key, self._entries[key])

    def get(self, key: Any, default: Any = None) -> Any:
        return self._noted(key, self._entries.get(key, default))

    def __setitem__(self, key: Any, config: Any) -> None:
        self._entries[key] = config
        self._noted(key, config)

    def __contains__(self, key: Any) -> bool:
        return key in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entries, name)

    def _noted(self, key: Any, value: Any) -> Any:
        if not hasattr(value, "all_kwargs"):
            return value
        self.last = key
        return self.pins.get(key, value) if self.pins else value


def _code_of(tuner: Any) -> str:
    """The source of the kernel and the Triton functions that it calls. Triton's own key changes with line numbers."""
    return "".join(map(inspect.getsource, called_by(function_of(tuner))))
