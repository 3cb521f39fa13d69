"""Compiles an autotuner's configs in parallel, in forks of the worker.

A fork has the kernel and its specialisation already, so nothing is imported or sent. It never touches the device, and
only fills Triton's cache on disk. What it fails to compile, the worker compiles again, and so meets the error.
"""

import gc
import mmap
import os
import random
import signal
import socket
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any

from ...harness import blame, tracing
from ...interruption import end_with_parent
from . import cache_keys
from .guard import Feature, allows, internal
from .specialisations import Specialisation, collecting_compile_jobs, compile_each_once, try_lock
from .tuners import compile_config

_MAX_FORKS = 32
_POLL_SECONDS = 0.1

# How many forks may compile at once on this machine, for all its workers together.
_cores = 0
# The process ids of the dispatchers: forks that each start the compiling forks for one autotuner.
_dispatcher_pids: list[int] = []
# The keys of the specialisations that dispatchers have been given.
_dispatched_keys: set[str] = set()


def install(cores: int, store: str | None) -> None:
    """Patch Triton to compile an autotuner's configs in parallel on up to `cores` cores, and to share compiled kernels.

    Kernels are cached under keys that cover all their inputs, and shared with other machines through the storage
    location `store`, if given. Every process that compiles calls this first.
    """
    global _cores
    if not allows(Feature.CACHE) or not allows(Feature.PARALLEL_COMPILING):
        cache_keys.use_private_cache()
        return
    compile_each_once(store)
    _cores = cores
    autotuner_class = internal("runtime.autotuner:Autotuner")
    original_prune, original_bench = autotuner_class.prune_configs, autotuner_class._bench
    # By each autotuner's id. A tuner prunes just before it tunes, and is given the arguments with the first config.
    pruned: dict[int, list[Any]] = {}

    def prune_and_remember(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        """Prune an autotuner's configs, and remember those that are left for the tuning that follows."""
        configs = original_prune(tuner, *args, **kwargs)
        pruned[id(tuner)] = configs
        return configs

    @wraps(original_bench)
    def compile_all_then_bench(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
        """Time one config. Before a tuning's first config, compile all its configs in parallel."""
        if configs := pruned.pop(id(tuner), None):
            with blame.marked_as_compiling():
                compile_configs(tuner, configs, args, kwargs, wait=True)
        return original_bench(tuner, *args, config=config, **kwargs)

    autotuner_class.prune_configs = prune_and_remember
    autotuner_class._bench = compile_all_then_bench


def compile_configs(
    tuner: Any, configs: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any], wait: bool = False
) -> None:
    """Fill Triton's disk cache by compiling an autotuner's `configs` in parallel, in forked processes.

    `args` and `kwargs` are those of the kernel's launch. Without `wait`, the compiling goes on in the background.
    """
    if _cores <= 1:
        return
    jobs: list[Specialisation] = []
    for config in configs:
        with suppress(Exception), collecting_compile_jobs(jobs):
            compile_config(tuner, config, args, kwargs)
    jobs = [job for job in jobs if job.key not in _dispatched_keys]
    if len(jobs) < 2:
        return
    _dispatched_keys.update(job.key for job in jobs)
    random.Random().shuffle(jobs)  # so that nodes which share a store begin with different ones
    taken = mmap.mmap(-1, len(jobs))  # a byte for each job, shared with the forks
    with suppress(OSError):  # without memory for a fork, the worker compiles by itself
        _dispatcher_pids.append(_run_in_fork(lambda: _dispatch(jobs, taken)))
        if wait:
            _compile_remaining(jobs, taken)
            os.waitpid(_dispatcher_pids.pop(), 0)


def stop() -> None:
    """Kill the forks that are still compiling, so that none runs beside a later measurement."""
    _dispatched_keys.clear()
    while _dispatcher_pids:
        pid = _dispatcher_pids.pop()
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _dispatch(jobs: list[Specialisation], taken: mmap.mmap) -> None:
    """Compile the kernel variants in `jobs` in parallel, forking a process for each core that comes free, and wait.

    `taken` is shared memory with a byte for each job, which a process sets when it claims that job.
    """
    # A kernel may ask for its target as it is compiled, and the device cannot answer here.
    internal("runtime:driver").active.get_current_target = lambda: jobs[0].target
    pids: list[int] = []
    while taken.find(b"\0") >= 0 and len(pids) < min(len(jobs), _MAX_FORKS):
        if core_lock := _lock_free_core():
            with core_lock:  # the fork inherits the lock, and holds it until it ends
                pids.append(_run_in_fork(lambda: _compile_remaining(jobs, taken)))
        else:
            time.sleep(_POLL_SECONDS)
    for pid in pids:
        os.waitpid(pid, 0)


def _lock_free_core() -> socket.socket | None:
    """Take the machine-wide lock of a core on which no fork is compiling. Return None if all cores are busy."""
    for number in range(_cores):
        if lock := try_lock(f"core-{number}"):
            return lock
    return None


def _compile_remaining(jobs: list[Specialisation], taken: mmap.mmap) -> None:
    """Compile into Triton's cache each kernel variant in `jobs` that no other process has claimed, ignoring errors.

    `taken` is shared memory with a byte for each job, which is set to claim the job.
    """
    while (index := taken.find(b"\0")) >= 0:
        taken[index] = 1
        if lock := jobs[index].try_lock():
            with lock, suppress(Exception):
                jobs[index].fill_cache()


def _run_in_fork(work: Callable[[], None]) -> int:
    """Run a function in a fork that ends with this process, and return the fork's process id without waiting."""
    parent = os.getpid()
    with warnings.catch_warnings(action="ignore"):
        if pid := os.fork():
            return pid
    try:
        gc.disable()  # freeing a tensor could call the device's driver
        tracing.remove_all_hooks()
        end_with_parent()
        if os.getppid() == parent:
            work()
    finally:
        os._exit(0)
