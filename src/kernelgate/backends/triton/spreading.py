"""Compiles an autotuner's configs side by side, in forks of the worker.

A fork has the kernel and its specialisation already, so nothing is imported or sent. It never touches the device, and
only fills Triton's cache on disk. What it fails to compile, the worker compiles again, and so meets the error.
"""

import gc
import mmap
import os
import random
import signal
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any

from ...harness import blame
from ...interruption import end_with_parent
from . import cache_keys
from .forms import Form, claim, compile_each_once, putting_off
from .guard import Feature, allows
from .tuners import compile_config

_MOST_FORKS = 32
_POLL_SECONDS = 0.1

# How many forks may compile at once on this machine, for all its workers together.
_cores = 0
# The forks that hand out each autotuner's work, and the keys of the forms that they were given.
_foremen: list[int] = []
_begun: set[str] = set()


def install(cores: int, store: str | None) -> None:
    """Give compiled kernels exact keys, and make each tuning begin by compiling all its configs.

    Every process that compiles calls this first.
    """
    global _cores
    if not allows(Feature.CACHE) or not allows(Feature.SPREADING):
        cache_keys.share_nothing()
        return
    from triton.runtime.autotuner import Autotuner

    compile_each_once(store)
    _cores, prune, bench = cores, Autotuner.prune_configs, Autotuner._bench
    # A tuner prunes just before it tunes, and is then given the arguments with the first config.
    pruned: dict[int, list[Any]] = {}

    def prune_configs(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        pruned[id(tuner)] = configs = prune(tuner, *args, **kwargs)
        return configs

    @wraps(bench)
    def _bench(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
        if configs := pruned.pop(id(tuner), None):
            with blame.compiling():
                compile_configs(tuner, configs, args, kwargs, waits=True)
        return bench(tuner, *args, config=config, **kwargs)

    Autotuner.prune_configs, Autotuner._bench = prune_configs, _bench


def compile_configs(
    tuner: Any, configs: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any], waits: bool = False
) -> None:
    """Have each config compiled for a launch with these arguments. Unless it `waits`, that goes on meanwhile."""
    forms: list[Form] = []
    for config in configs if _cores > 1 else []:
        with suppress(Exception), putting_off(forms):
            compile_config(tuner, config, args, kwargs)
    forms = [form for form in forms if form.key not in _begun]
    if len(forms) < 2:
        return
    _begun.update(form.key for form in forms)
    random.Random().shuffle(forms)  # so that nodes which share a store begin with different ones
    is_taken = mmap.mmap(-1, len(forms))
    with suppress(OSError):  # without memory for a fork, the worker compiles by itself
        _foremen.append(_fork(lambda: _hand_out(forms, is_taken)))
        if waits:
            _work_off(forms, is_taken)
            os.waitpid(_foremen.pop(), 0)


def stop() -> None:
    """End the forks, so that none runs beside a later measurement."""
    _begun.clear()
    while _foremen:
        with suppress(OSError):
            os.kill(pid := _foremen.pop(), signal.SIGKILL)
            os.waitpid(pid, 0)


def _hand_out(forms: list[Form], is_taken: mmap.mmap) -> None:
    """Start a fork on each core that comes free, while there is work."""
    import triton

    # A kernel may ask for its target as it is compiled, and the device cannot answer here.
    triton.runtime.driver.active.get_current_target = lambda: forms[0].target
    started: list[int] = []
    while is_taken.find(b"\0") >= 0 and len(started) < min(len(forms), _MOST_FORKS):
        if core := next(filter(None, (claim(f"core-{number}") for number in range(_cores))), None):
            with core:
                started.append(_fork(lambda: _work_off(forms, is_taken)))
        else:
            time.sleep(_POLL_SECONDS)
    for pid in started:
        os.waitpid(pid, 0)


def _work_off(forms: list[Form], is_taken: mmap.mmap) -> None:
    while (index := is_taken.find(b"\0")) >= 0:
        is_taken[index] = 1
        if held := forms[index].claim():
            with held, suppress(Exception):
                forms[index].make()


def _fork(work: Callable[[], None]) -> int:
    parent = os.getpid()
    with warnings.catch_warnings(action="ignore"):
        if pid := os.fork():
            return pid
    try:
        gc.disable()  # freeing a tensor could call the device's driver
        sys.settrace(None)
        sys.setprofile(None)
        end_with_parent()
        if os.getppid() == parent:
            work()
    finally:
        os._exit(0)
