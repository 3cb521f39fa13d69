"""Keeps a script from writing into the project: its files go to a temporary folder, where it finds them again."""

import builtins
import functools
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from ...patching import patched

# The caches of these packages may lie in the project, and must be where their compilers look.
_EXEMPT_PACKAGES = ("triton", "torch", "kernelgate")
_MODIFYING_OS_FUNCTIONS = ("mkdir", "remove", "unlink", "rename", "replace")


@contextmanager
def redirect_writes(root: Path) -> Iterator[None]:
    """Inside the block, send Python's writes under `root` to a temporary folder, and later reads of those files too."""
    with tempfile.TemporaryDirectory(prefix="kernelgate-writes-") as folder:
        overlay = _Overlay(root, Path(folder))
        redirected_open = overlay.wrap_open(io.open)
        os_functions = {name: overlay.wrap_modifying_function(getattr(os, name)) for name in _MODIFYING_OS_FUNCTIONS}
        with (
            patched(builtins, open=redirected_open),
            patched(io, open=redirected_open),
            patched(torch, save=overlay.wrap_torch_save(torch.save)),
            patched(os, stat=overlay.wrap_stat(os.stat), **os_functions),
        ):
            yield


class _Overlay:
    """A copy-on-write layer over the folder `root`, whose files are stored in `folder`."""

    def __init__(self, root: Path, folder: Path) -> None:
        self._root = root
        self._folder = folder
        # Set while the overlay itself works with files, so that its own calls are not redirected.
        self._is_busy = False

    def wrap_open(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Return a version of `open` that writes to the overlay, and reads a file from there if the overlay has it."""

        @functools.wraps(original)
        def redirected_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            """Open a file, or the overlay's copy of it."""
            is_write = bool(set(mode) & set("wax+"))
            return original(self._redirect_path(file, is_write), mode, *args, **kwargs)

        return redirected_open

    def wrap_torch_save(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Return a version of `torch.save` that writes to the overlay."""
        return lambda obj, f, *args, **kwargs: original(obj, self._redirect_path(f, is_write=True), *args, **kwargs)

    def wrap_stat(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Return a version of `os.stat` that also finds the overlay's files."""
        return lambda path, **kwargs: original(self._redirect_path(path, is_write=False), **kwargs)

    def wrap_modifying_function(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Return a version of a function such as `os.rename` or `os.mkdir` that acts on the overlay."""

        def call_in_overlay(*args: Any, **kwargs: Any) -> Any:
            """Call the function with its paths redirected, unless they are relative to a folder's descriptor."""
            if any(value is not None for name, value in kwargs.items() if name.endswith("dir_fd")):
                return original(*args, **kwargs)
            return original(*(self._redirect_path(argument, is_write=True) for argument in args), **kwargs)

        return call_in_overlay

    def _redirect_path(self, file: Any, is_write: bool) -> Any:
        """Return the path to use for a file, so that writes to the project go to a temporary folder instead.

        That is the temporary copy's path if the file is to be written or was written before, and else `file` itself.
        The project's file is copied there before the first write.
        """
        if self._is_busy or not isinstance(file, str | os.PathLike):
            return file
        path = Path(os.path.abspath(file))
        if not path.is_relative_to(self._root) or _is_caller_exempt(sys._getframe(2)):
            return file
        copy = self._folder / path.relative_to(self._root)
        self._is_busy = True
        try:
            if is_write and not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                if path.is_file():
                    shutil.copy(path, copy)
            uses_copy = is_write or copy.is_file() or (copy.exists() and not path.exists())
            return str(copy) if uses_copy else file
        finally:
            self._is_busy = False


def _is_caller_exempt(frame: FrameType | None) -> bool:
    """Return whether a file access from this stack frame may bypass the redirection of writes to a temporary folder.

    It may if the nearest caller outside the standard library is Triton, torch or kernelgate, except in `torch.save` and
    `torch.load`.
    """
    while frame:
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package not in sys.stdlib_module_names and module not in (__name__, "torch.serialization"):
            return package in _EXEMPT_PACKAGES
        frame = frame.f_back
    return False
