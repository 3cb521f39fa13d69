"""Has each compiled form of a kernel made once: by one process of a machine, and not at all if the store has it."""

import hashlib
import mmap
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, wraps
from pathlib import Path
from typing import Any

from ...errors import KernelgateError
from ...store import compiled
from . import cache_keys
from .cache_keys import StopCompiling
from .compiler import wrap_compiling

_POLL_SECONDS = 0.02

_put_off: ContextVar["list[Form] | None"] = ContextVar("put_off", default=None)
# One byte, which the worker shares with its forks: whether the store has refused a kernel.
_has_refused: Any = [0]


@dataclass
class Form:
    """One kernel with one specialisation and one config."""

    compile: Callable[[], Any]
    target: Any
    store: str | None
    key: str = field(init=False)
    _cache: Any = field(init=False)

    def __post_init__(self) -> None:
        self.key, self._cache = cache_keys.key_and_cache(self.compile)

    @property
    def is_needed(self) -> bool:
        """Whether the cache on disk lacks it. A cache of another kind is left to itself."""
        folder = getattr(self._cache, "cache_dir", None)
        return bool(folder) and not any(Path(str(folder)).glob("__grp__*"))

    def claim(self) -> socket.socket | None:
        return claim(hashlib.sha256(self._cache.cache_dir.encode(errors="replace")).hexdigest())

    def make(self) -> None:
        """Put it into the cache on disk. Call it with the claim."""
        if not self.is_needed:
            return
        if self.store and (contents := compiled.fetch(self.store, self.key)):
            paths = {name: self._cache.put(data, name) for name, data in contents.items()}
            self._cache.put_group(next(name for name in paths if name.endswith(".json")), paths)
            return
        self.compile()
        if self.store and not _has_refused[0]:
            self._share(self.store)

    def _share(self, store: str) -> None:
        [index] = Path(self._cache.cache_dir).glob("__grp__*")
        paths = self._cache.get_group(index.name.removeprefix("__grp__"))
        try:
            compiled.keep(store, self.key, {name: Path(path).read_bytes() for name, path in paths.items()})
        except KernelgateError:
            _has_refused[0] = 1


def compile_each_once(store: str | None) -> None:
    """Get between Triton and its compiler, before any kernel has been launched."""
    global _has_refused
    _has_refused = mmap.mmap(-1, 1)

    def once(compile: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(compile)
        def call(src: Any, *args: Any, **kwargs: Any) -> Any:
            source = cache_keys.with_exact_key(compile, src, *args, **kwargs)
            form = Form(partial(compile, source, *args, **kwargs), kwargs.get("target"), store)
            put_off = _put_off.get()
            if put_off is not None:
                if form.is_needed:
                    put_off.append(form)
                raise StopCompiling
            while form.is_needed:
                if held := form.claim():
                    with held:
                        form.make()
                    break
                time.sleep(_POLL_SECONDS)
            return form.compile()

        return call

    cache_keys.install()
    wrap_compiling(once)


@contextmanager
def putting_off(forms: list[Form]) -> Iterator[None]:
    """Leave the block where it would compile, and add that form to `forms` if the cache lacks it."""
    putting = _put_off.set(forms)
    try:
        with suppress(StopCompiling):
            yield
    finally:
        _put_off.reset(putting)


def claim(name: str) -> socket.socket | None:
    """Take a name that one process of this machine can hold, until it closes the result or ends. None if it is held.

    A lock on a file would leave that file behind, and would not work in a cache on NFS.
    """
    held = socket.socket(socket.AF_UNIX)
    try:
        held.bind(f"\0kernelgate-{name}")
    except OSError:
        held.close()
        return None
    return held


def notes() -> list[str]:
    return ["Compiled kernels were not shared, as a worker cannot write to the store."] if _has_refused[0] else []
