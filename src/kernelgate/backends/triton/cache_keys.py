"""Makes sure that a compiled kernel is reused only if all that it was compiled from is the same.

Triton keys a kernel by its source and some of the globals that it names. That leaves out a constant read through a
module, a global dtype, an alias of a builtin, and whatever a constexpr function looks up. No list of such things would
be complete, so the key here is a digest of the IR that Triton's front end makes, which is all that the later stages see
of the kernel. Triton adds its own version, ptxas's, the target, the options and its environment variables.
"""

import copy
import hashlib
import os
import re
import secrets
import sys
import tempfile
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .guard import internal

_LOCATION = re.compile(r'"([^"\n]*)"(?=:\d+:\d+)')
_EMPTY_CACHE = SimpleNamespace(get_group=lambda name: None)

# The function that is called in place of Triton's `get_cache_manager`, during a compilation that is stopped early.
_cache_lookup: ContextVar[Callable[[str], Any] | None] = ContextVar("cache_lookup", default=None)
# Held so that they are removed when the process ends, and no sooner.
_private_caches: list[tempfile.TemporaryDirectory[str]] = []


class StopCompiling(BaseException):
    """Leaves Triton's compiler early, past any library's `except Exception`."""


def install() -> None:
    """Patch Triton's compiler so that kernelgate can compute its own, stricter cache keys, and turn cache hits on.

    Child processes get no hits, since they inherit `TRITON_ALWAYS_COMPILE` and would use Triton's own keys. Autotuners
    also stop caching their timings on disk.
    """
    compiler = internal("compiler.compiler")
    open_cache = compiler.get_cache_manager

    def get_cache_manager(key: str) -> Any:
        """Return Triton's cache manager for a key, or the result of a substitute lookup function if one is set.

        A substitute is set during a dry run of the compiler, which only finds out a kernel's IR or cache key.
        """
        lookup = _cache_lookup.get() or open_cache
        return lookup(key)

    compiler.get_cache_manager = get_cache_manager
    internal(":knobs").compilation.always_compile = False
    os.environ["TRITON_ALWAYS_COMPILE"] = "1"  # setting the knob has set the variable too
    _disable_autotune_disk_cache()


def use_private_cache() -> None:
    """Give this process a temporary kernel cache of its own, for a Triton whose keys cannot be replaced."""
    folder = tempfile.TemporaryDirectory(prefix="kernelgate-cache-", ignore_cleanup_errors=True)
    _private_caches.append(folder)
    os.environ["TRITON_CACHE_DIR"] = folder.name
    os.environ.pop("TRITON_CACHE_MANAGER", None)


def with_exact_key(compile: Callable[..., Any], source: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """Return a copy of a kernel's source object whose hash covers all that it is compiled from, and its IR module.

    Triton's own hash misses some globals, so this one digests the IR. To get it, `compile` (`triton.compile`) is run
    with `args` and `kwargs` to the end of its front end.
    """
    if not hasattr(source, "make_ir"):
        return source, None  # the path of a file of IR, which Triton keys by its contents

    def make_ir_and_stop(*front_end_args: Any) -> None:
        """Generate the kernel's Triton IR, then abort compiling by raising StopCompiling with the IR and options."""
        options = next(arg for arg in front_end_args if hasattr(arg, "num_warps"))
        raise StopCompiling(source.make_ir(*front_end_args), options)

    probe = copy.copy(source)
    probe.make_ir = make_ir_and_stop
    module, options = _compile_until_stopped(partial(compile, probe, *args, **kwargs), lambda key: _EMPTY_CACHE)
    ir = _LOCATION.sub(lambda location: f'"{_import_path(location[1])}"', str(module))
    inputs = (type(source).__name__, source.name, ir, _hash_backend_inputs(options))
    keyed = copy.copy(source)
    keyed.hash = partial(str, hashlib.sha256(ascii(inputs).encode()).hexdigest())
    return keyed, module


def with_ready_ir(source: Any, module: Any) -> Any:
    """Return a copy of a source object that skips the front end, and that serves once, as compiling alters `module`."""
    if module is None:
        return source
    ready = copy.copy(source)
    ready.make_ir = lambda *_: module
    return ready


def find_key_and_cache(compile: Callable[[], Any]) -> tuple[str, Any]:
    """Return a compilation's cache key and Triton's cache manager for that key, without compiling."""

    def stop_with_key(key: str) -> None:
        """Abort the compilation at its cache lookup, by raising StopCompiling with the key."""
        raise StopCompiling(key)

    # Each release works the key out in its own way, but all of them then ask for that key's cache.
    [key] = _compile_until_stopped(compile, stop_with_key)
    return key, internal("runtime.cache:get_cache_manager")(key)


def _compile_until_stopped(compile: Callable[[], Any], lookup: Callable[[str], Any]) -> tuple[Any, ...]:
    """Call `compile`, expecting it to be aborted by a StopCompiling exception, and return that exception's args.

    Meanwhile Triton calls `lookup` with the cache key in place of opening its cache. Raise RuntimeError if the
    compilation runs to its end.
    """
    token = _cache_lookup.set(lookup)
    try:
        compile()
    except StopCompiling as stop:
        return stop.args
    finally:
        _cache_lookup.reset(token)
    raise RuntimeError("Triton compiled a kernel without asking its cache or its front end")


def _import_path(file: str) -> str:
    """Return a source file's path relative to the `sys.path` folder that holds it, or its bare name if none does.

    That path is the same in every checkout. It goes into a kernel's cache key, since the binary records files and
    lines.
    """
    folders = [f"{Path(entry).absolute()}/" for entry in sys.path]
    holders = [folder for folder in folders if file.startswith(folder)]
    if not holders:
        return Path(file).name
    return file.removeprefix(max(holders, key=len))


def _hash_backend_inputs(options: Any) -> list[str]:
    """Return hashes of the files that Triton's compile options name in `ptx_options` and `ir_override`.

    They go into the kernel's cache key, as Triton's own has at most the files' names. If a hook or hand-edited IR
    alters the compilation, a random token is returned instead, so that the cache never hits.
    """
    knobs = internal(":knobs")
    if knobs.runtime.add_stages_inspection_hook or knobs.compilation.override:
        return [secrets.token_hex()]  # what they will do cannot be known, so nothing else gets this key
    names = re.split("[ =,]", getattr(options, "ptx_options", None) or "")
    names.append(getattr(options, "ir_override", None) or "")
    files = [Path(name) for name in names if os.path.isfile(name)]
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]


def _disable_autotune_disk_cache() -> None:
    """Stop autotuners from caching timings on disk, where they lie under Triton's key and may be of a shared GPU."""

    def tune_without_cache(tuner: Any, key: Any, configs: Any, tune: Callable[[], None]) -> bool:
        """Replace `Autotuner.check_disk_cache`: always tune, and report a cache miss."""
        tune()
        return False

    internal("runtime.autotuner:Autotuner").check_disk_cache = tune_without_cache
