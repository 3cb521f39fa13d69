"""Makes sure that a compiled kernel is reused only if all that it was compiled from is the same.

Triton keys a kernel by its source and some of the globals that it names. That leaves out a constant read through a
module, a global dtype, an alias of a builtin, and whatever a constexpr function looks up. No list of such things would
be complete, so the key here is a digest of the IR that Triton's front end makes, which is all that the later stages see
of the kernel. Triton adds its own version, ptxas's, the target, the options and its environment variables.
"""

import copy
import hashlib
import importlib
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

from . import older

_LOCATION = re.compile(r'"([^"\n]*)"(?=:\d+:\d+)')
_EMPTY_CACHE = SimpleNamespace(get_group=lambda name: None)

# What answers in place of Triton's `get_cache_manager`, during a compilation that is stopped early.
_cache_lookup: ContextVar[Callable[[str], Any] | None] = ContextVar("cache_lookup", default=None)
# Held so that they are removed when the process ends, and no sooner.
_private_caches: list[tempfile.TemporaryDirectory[str]] = []


class StopCompiling(BaseException):
    """Leaves Triton's compiler early, past any library's `except Exception`."""


def install() -> None:
    """Prepare for `with_exact_key`, and let this process read Triton's cache, which `variables` forbids to others."""
    compiler: Any = importlib.import_module("triton.compiler.compiler")
    open_cache = compiler.get_cache_manager

    def get_cache_manager(key: str) -> Any:
        lookup = _cache_lookup.get() or open_cache
        return lookup(key)

    compiler.get_cache_manager = get_cache_manager
    older.allow_cache_hits()
    _tune_without_the_disk()


def share_nothing() -> None:
    """Give this process a cache of its own, for a Triton whose keys cannot be replaced."""
    folder = tempfile.TemporaryDirectory(prefix="kernelgate-cache-", ignore_cleanup_errors=True)
    _private_caches.append(folder)
    os.environ["TRITON_CACHE_DIR"] = folder.name
    os.environ.pop("TRITON_CACHE_MANAGER", None)


def with_exact_key(compile: Callable[..., Any], source: Any, *args: Any, **kwargs: Any) -> Any:
    """Return a copy of the source whose hash covers all that goes into it. This runs Triton's front end."""
    if not hasattr(source, "make_ir"):
        return source  # the path of a file of IR, which Triton keys by its contents

    def make_ir_and_stop(*front_end_args: Any) -> None:
        options = next(arg for arg in front_end_args if hasattr(arg, "num_warps"))
        raise StopCompiling(str(source.make_ir(*front_end_args)), options)

    probe = copy.copy(source)
    probe.make_ir = make_ir_and_stop
    ir, options = _compile_until_stopped(partial(compile, probe, *args, **kwargs), lambda key: _EMPTY_CACHE)
    ir = _LOCATION.sub(lambda location: f'"{_import_path(location[1])}"', ir)
    inputs = (type(source).__name__, source.name, ir, _later_inputs(options))
    keyed = copy.copy(source)
    keyed.hash = partial(str, hashlib.sha256(ascii(inputs).encode()).hexdigest())
    return keyed


def key_and_cache(compile: Callable[[], Any]) -> tuple[str, Any]:
    """Return the whole key of a compilation and Triton's cache for that key, without compiling."""
    from triton.runtime.cache import get_cache_manager

    def stop(key: str) -> None:
        raise StopCompiling(key)

    # Each release works the key out in its own way, but all of them then ask for that key's cache.
    [key] = _compile_until_stopped(compile, stop)
    return key, get_cache_manager(key)


def _compile_until_stopped(compile: Callable[[], Any], lookup: Callable[[str], Any]) -> tuple[Any, ...]:
    token = _cache_lookup.set(lookup)
    try:
        compile()
    except StopCompiling as stop:
        return stop.args
    finally:
        _cache_lookup.reset(token)
    raise RuntimeError("Triton compiled a kernel without asking its cache or its front end")


def _import_path(file: str) -> str:
    """Name a source file as every checkout would. Files and lines stay in the key, since the binary records them."""
    folders = [f"{Path(entry).absolute()}/" for entry in sys.path]
    holders = [folder for folder in folders if file.startswith(folder)]
    if not holders:
        return Path(file).name
    return file.removeprefix(max(holders, key=len))


def _later_inputs(options: Any) -> list[str]:
    """Describe what the stages after the front end read, and Triton's key has only by name or not at all."""
    if older.stages_are_overridden():
        return [secrets.token_hex()]  # what they will do cannot be known, so nothing else gets this key
    names = re.split("[ =,]", getattr(options, "ptx_options", None) or "")
    names.append(getattr(options, "ir_override", None) or "")
    files = [Path(name) for name in names if os.path.isfile(name)]
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]


def _tune_without_the_disk() -> None:
    """Keep autotuners from reading or writing timings, which lie under Triton's own key and may be of a shared GPU."""
    from triton.runtime.autotuner import Autotuner

    def check_disk_cache(tuner: Any, key: Any, configs: Any, tune: Callable[[], None]) -> bool:
        tune()
        return False

    Autotuner.check_disk_cache = check_disk_cache
