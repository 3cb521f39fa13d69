"""Has each specialisation of a kernel compiled once: by one process of a machine, and by none if the store has it."""

import hashlib
import mmap
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Any

from ...errors import KernelgateError, StoreSilent
from ...records.requests import StoreUse
from ...store import compiled
from . import cache_keys
from .cache_keys import StopCompiling
from .compiler import wrap_compiling

_POLL_SECONDS = 0.02
# Triton writes a file with this prefix last, to list the files of a finished compilation.
_INDEX_PREFIX = "__grp__"

# The list of the open `collecting_compile_jobs` block, if there is one.
_collected: ContextVar["list[Specialisation] | None"] = ContextVar("collected", default=None)
# One byte, which the worker shares with its forks: the highest `StoreUse` so far.
_store_use: Any = [StoreUse.NONE]


@dataclass
class Specialisation:
    """One variant of a kernel to compile, for certain argument types, constants and options."""

    compile: Callable[[], Any]
    target: Any
    store: str | None
    key: str
    # Triton's cache manager for `key`.
    cache: Any

    @property
    def is_missing_from_cache(self) -> bool:
        """Return whether Triton's cache on disk lacks this specialisation. Return False for any other kind of cache."""
        return bool(getattr(self.cache, "cache_dir", None)) and not self._list_cached_files()

    def try_lock(self) -> socket.socket | None:
        """Take the machine-wide lock for compiling this specialisation. Return None if another process holds it."""
        return try_lock(hashlib.sha256(self.cache.cache_dir.encode(errors="replace")).hexdigest())

    def fill_cache(self) -> None:
        """Put this kernel variant into Triton's disk cache if it is missing, by downloading or else compiling it.

        It is downloaded from the storage that machines share, and uploaded there if compiled. The caller must hold its
        lock.
        """
        if not self.is_missing_from_cache:
            return
        if self.store and get_store_use() < StoreUse.GOT_NO_ANSWER and self._download(self.store):
            return
        self.compile()
        if self.store and get_store_use() < StoreUse.WAS_REFUSED:
            self._upload(self.store)

    def wait_until_cached(self) -> None:
        """Put this specialisation into Triton's cache, or wait for the process that is already doing so."""
        while self.is_missing_from_cache:
            if lock := self.try_lock():
                with lock:
                    self.fill_cache()
                return
            time.sleep(_POLL_SECONDS)

    def _download(self, store: str) -> bool:
        """Copy the compiled files from the store into Triton's cache, and return whether the store had them."""
        try:
            contents = compiled.fetch_kernel(store, self.key)
        except StoreSilent:
            _note_store_use(StoreUse.GOT_NO_ANSWER)
            return False
        if not contents:
            return False
        paths = {name: self.cache.put(data, name) for name, data in contents.items()}
        self.cache.put_group(next(name for name in paths if name.endswith(".json")), paths)
        return True

    def _upload(self, store: str) -> None:
        """Copy the compiled files from Triton's cache to the store. A failure turns all later uploads off."""
        contents = {name: Path(path).read_bytes() for name, path in self._list_cached_files().items()}
        try:
            compiled.save_kernel(store, self.key, contents)
            _note_store_use(StoreUse.WROTE)
        except StoreSilent:
            _note_store_use(StoreUse.GOT_NO_ANSWER)
        except KernelgateError:
            _note_store_use(StoreUse.WAS_REFUSED)

    def _list_cached_files(self) -> dict[str, str]:
        """Return the paths of the compiled files that Triton would find in its cache, by name.

        Its index holds absolute paths, so it finds none in a cache that has been moved.
        """
        for index in Path(self.cache.cache_dir).glob(f"{_INDEX_PREFIX}*"):
            return dict(self.cache.get_group(index.name.removeprefix(_INDEX_PREFIX)) or {})
        return {}


def compile_each_once(store: str | None) -> None:
    """Patch Triton's compiler so that each kernel variant is compiled by one process only, and reused by the others.

    They share it through Triton's disk cache, and across machines through the storage location `store`, if given. Call
    this before any kernel is launched.
    """
    global _store_use
    _store_use = mmap.mmap(-1, 1)
    cache_keys.install()
    wrap_compiling(partial(_make_shared_compile, store))


def _make_shared_compile(store: str | None, compile: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `triton.compile` so that it reuses, or waits for, another process's compilation of the same kernel.

    Its cache keys cover all of a kernel's inputs. `store` is a storage location that machines share, or None.
    """

    @wraps(compile)
    def compile_once(src: Any, *args: Any, **kwargs: Any) -> Any:
        """Replace `triton.compile`: return the compiled kernel, reusing another process's compilation if there is one.

        Inside `collecting_compile_jobs`, instead add an uncached kernel to that list of jobs, and raise StopCompiling.
        """
        source, module = cache_keys.with_exact_key(compile, src, *args, **kwargs)
        compile_source = partial(compile, source, *args, **kwargs)
        key, cache = cache_keys.find_key_and_cache(compile_source)
        specialisation = Specialisation(compile_source, kwargs.get("target"), store, key, cache)
        jobs = _collected.get()
        if jobs is not None:
            if specialisation.is_missing_from_cache:
                jobs.append(specialisation)
            raise StopCompiling
        specialisation.compile = partial(compile, cache_keys.with_ready_ir(source, module), *args, **kwargs)
        specialisation.wait_until_cached()
        return compile_source()

    return compile_once


@contextmanager
def collecting_compile_jobs(jobs: list[Specialisation]) -> Iterator[None]:
    """Find out what the block would compile, without compiling: end the block quietly at its first `triton.compile`.

    Unless that kernel variant is cached already, it is appended to the list `jobs`, to be compiled later.
    """
    token = _collected.set(jobs)
    try:
        with suppress(StopCompiling):
            yield
    finally:
        _collected.reset(token)


def try_lock(name: str) -> socket.socket | None:
    """Take a machine-wide lock, which lasts until the result is closed or the process ends. Return None if it is held.

    The lock is an abstract socket. A lock on a file would leave that file behind, and would not work in a cache on NFS.
    """
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0kernelgate-{name}")
    except OSError:
        lock.close()
        return None
    return lock


def get_store_use() -> StoreUse:
    """Return the most notable thing that has happened between the store and this worker, or its forks."""
    return StoreUse(_store_use[0])


def _note_store_use(use: StoreUse) -> None:
    """Record something that has happened with the store, unless something more notable has."""
    _store_use[0] = max(use, get_store_use())
