"""Makes an autotuner keep the config that it chose for another revision, so that tuning noise is not timed.

A pin maps a name, which stands for one kernel's code, configs and tuning key, to the description of a config.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...patching import patched
from . import interpreter, tuners
from .ptx import code_hash, short_hash
from .tuners import describe_config, python_function_of


@contextmanager
def pinning(pins: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Inside the block, make autotuners reuse the configs chosen in an earlier run, so that tuning noise is not timed.

    `pins` maps an id of a kernel's code and tuning key to a config's description. The yielded dict collects the block's
    choices in the same form. An autotuner's first launch tunes as usual, and if `pins` has a config for that launch,
    later launches take it.
    """
    pinner = _Pinner(pins)
    with tuners.intercepting_tuners(pinner.run_and_pin):
        yield pinner.choices


@dataclass
class _InnerLaunch:
    """A launch that an autotuner made of its kernel."""

    kwargs: dict[str, Any]
    compiled: Any


class _Pinner:
    """Records the config that each autotuner chooses, and overrides it where a pin says otherwise."""

    def __init__(self, pins: Mapping[str, str]) -> None:
        self._pins = pins
        self._overrides = 0
        self.choices: dict[str, str] = {}

    def run_and_pin(self, tuner: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Launch an autotuned kernel through `run`, record the config chosen, and return the launch's result.

        If an earlier run saved another config for the same code and tuning key, later launches are made to use that
        one.
        """
        if not tuners.is_tuner(tuner):
            return self._run_outer_launcher(tuner, partial(run, *args, **kwargs))
        cache = _CacheProxy(getattr(tuner, "cache", None))
        with _observing_tuner(tuner, cache) as launches:
            launched = run(*args, **kwargs)
        if launches:
            self._pin_choice(tuner, cache, launches[-1], args, kwargs)
        return launched

    def _run_outer_launcher(self, launcher: Any, launch: Callable[[], Any]) -> Any:
        """Call `launch`, which runs a kernel through `launcher`, a wrapper around an autotuner, and return its result.

        If the autotuner's choice was replaced by a saved config meanwhile, the wrapper's caches are emptied, so that it
        does not keep launching the old one.
        """
        overrides_before = self._overrides
        launched = launch()
        if self._overrides > overrides_before:
            vars(launcher).update(tuners.empty_caches_for(launcher))
        return launched

    def _pin_choice(
        self, tuner: Any, cache: "_CacheProxy", launch: _InnerLaunch, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Make an autotuner switch to a config saved by an earlier run, if one fits, and record the config in force.

        `launch` is the kernel launch that the autotuner just made, which shows its own choice. `cache` is a proxy of
        its cache that knows the tuning key. `args` and `kwargs` are what the autotuner was called with.
        """
        chosen = tuners.find_config(launch.kwargs, tuner.configs)
        if not chosen:
            return
        is_cached = cache.last_key is not None and cache[cache.last_key].all_kwargs() == chosen.all_kwargs()
        key = cache.last_key if is_cached else _infer_tuning_key(tuner, args, kwargs)
        name, pinned = _pin_name(tuner, key, chosen, launch.compiled), chosen
        if name not in self._pins:
            name, pinned = _find_pin(tuner, key, self._pins, args, kwargs) or (name, chosen)
        if describe_config(pinned) != describe_config(chosen):
            self._overrides += 1
            if not is_cached:
                tuner.fn = _ConfigOverride(tuner, key, pinned)
            elif isinstance(tuner.cache, dict):
                tuner.cache[key] = pinned
            else:  # it may be on disk, where a pin must not stay
                cache.overrides[key] = pinned
                tuner.cache = cache
        self.choices[name] = describe_config(pinned)


@contextmanager
def _observing_tuner(tuner: Any, cache: "_CacheProxy") -> Iterator[list[_InnerLaunch]]:
    """Yield a list that collects the keywords and compiled kernel of each launch that an autotuner makes in the block.

    Meanwhile the proxy `cache` replaces the autotuner's cache, to learn which tuning key it looks up.
    """
    launches: list[_InnerLaunch] = []
    inner_run = tuner.fn.run

    def run_and_record(*args: Any, **kwargs: Any) -> Any:
        """Launch the autotuner's kernel, and add the launch to the list."""
        compiled = inner_run(*args, **kwargs)
        launches.append(_InnerLaunch(kwargs, compiled))
        return compiled

    with ExitStack() as patches:
        patches.enter_context(tuners.replacing_inner_run(tuner, run_and_record))
        if hasattr(getattr(tuner, "cache", None), "__setitem__"):
            patches.enter_context(patched(tuner, cache=cache))
        yield launches


def _pin_name(tuner: Any, key: Any, config: Any, compiled: Any) -> str:
    """Return the id, "kernel name:hash", under which an autotuner's choice of `config` is saved for later runs.

    The hash covers the kernel's source, all its configs, the tuning `key`, the choice and the compiled code. Only the
    compiled code shows the constants that the source reads.
    """
    code = "interpreted" if interpreter.is_installed() else code_hash(compiled)
    all_configs = list(map(describe_config, tuner.configs))
    identity = (_source_with_callees(tuner), all_configs, key, describe_config(config), code)
    return f"{python_function_of(tuner).__name__}:{short_hash(repr(identity))}"


def _find_pin(
    tuner: Any, key: Any, pins: Mapping[str, str], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[str, Any] | None:
    """Return the id and config of an autotune choice saved by an earlier run that fits this launch, or None.

    `pins` maps ids to descriptions of configs, and `key` is the launch's tuning key. Each candidate is compiled, to
    tell whether its code is still the same.
    """
    prefix = f"{python_function_of(tuner).__name__}:"
    descriptions = {description for name, description in pins.items() if name.startswith(prefix)}
    for config in tuner.configs:
        if describe_config(config) not in descriptions:
            continue
        try:
            compiled = tuners.compile_config(tuner, config, args, kwargs)
        except Exception:  # it compiled where it was chosen, so this is other code
            continue
        name = _pin_name(tuner, key, config, compiled)
        if name in pins:
            return name, config
    return None


def _infer_tuning_key(tuner: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return a tuple that tells apart the launches that an autotuner tunes separately, when its own key is not known.

    It holds the values of the arguments named in `triton.autotune(key=...)`, and each tensor's shape and dtype.
    """
    named = dict(zip(getattr(tuner, "arg_names", ()), args, strict=False)) | dict(kwargs)
    key_values = [named.get(name) for name in getattr(tuner, "keys", ())]
    tensor_types = [(tuple(value.shape), value.dtype) for value in named.values() if hasattr(value, "shape")]
    return *key_values, *tensor_types


def _source_with_callees(tuner: Any) -> str:
    """Return the source of an autotuner's kernel and of the Triton functions that the kernel calls.

    Triton's own cache key would not do, since it changes with line numbers.
    """
    return "".join(map(inspect.getsource, tuners.kernel_and_callees(python_function_of(tuner))))


class _ConfigOverride:
    """Wraps an autotuner's kernel, and gives the launches with one tuning key another config."""

    def __init__(self, tuner: Any, key: tuple[Any, ...], config: Any) -> None:
        self.fn = tuner.fn
        self._tuner = tuner
        self._key = key
        self._config = config

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Launch the kernel, with this object's config in place of the autotuner's choice if the tuning key matches.

        A launch with other shapes, dtypes or `key` arguments runs unchanged.
        """
        tuner = self._tuner
        if self._config not in tuner.configs or _infer_tuning_key(tuner, args, kwargs) != self._key:
            return self.fn.run(*args, **kwargs)
        tuner.best_config = self._config
        return tuners.launch_with_config(self.fn.run, self._config, tuner.configs, *args, **kwargs)

    def __getitem__(self, grid: Any) -> Any:
        """Return a function that launches the kernel over `grid`, as `kernel[grid]` does in Triton."""
        return partial(self.run, grid=grid, warmup=False)

    def __getattr__(self, name: str) -> Any:
        """Return the wrapped kernel's attribute."""
        return getattr(self.fn, name)


class _CacheProxy:
    """Wraps an autotuner's cache, to learn its tuning key and to override entries without writing to it."""

    def __init__(self, entries: Any) -> None:
        self._entries = entries
        self.overrides: dict[Any, Any] = {}
        # The last key that a config was read or stored under.
        self.last_key: Any = None

    def __getitem__(self, key: Any) -> Any:
        """Return the cached value for a key, or the config that overrides it."""
        return self._track_and_override(key, self._entries[key])

    def get(self, key: Any, default: Any = None) -> Any:
        """Return the cached value for a key, or the config that overrides it, or else `default`."""
        return self._track_and_override(key, self._entries.get(key, default))

    def __setitem__(self, key: Any, config: Any) -> None:
        """Store a config in the wrapped cache, and remember its key."""
        self._entries[key] = config
        self._track_and_override(key, config)

    def __contains__(self, key: Any) -> bool:
        return key in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __getattr__(self, name: str) -> Any:
        """Return the wrapped cache's attribute."""
        return getattr(self._entries, name)

    def _track_and_override(self, key: Any, value: Any) -> Any:
        """Return the value to use for an entry of an autotuner's cache: the config that overrides it, or else `value`.

        If `value` is a Triton config, `key` is also saved as `last_key`. Any other value is never overridden.
        """
        if not hasattr(value, "all_kwargs"):
            return value
        self.last_key = key
        return self.overrides.get(key, value) if self.overrides else value
