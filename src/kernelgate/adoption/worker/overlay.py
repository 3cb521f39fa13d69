"""Keeps a script from writing into the project: its files go to a temporary folder, where it finds them again."""

import builtins
import functools
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch

# Their caches may lie in the project, and must be where their compilers look.
_COMPILERS = ("triton", "torch", "kernelgate")


@contextmanager
def writes_diverted(root: Path) -> Iterator[None]:
    with ExitStack() as entered:
        overlay = _Overlay(root, Path(entered.enter_context(tempfile.TemporaryDirectory(prefix="kernelgate-writes-"))))
        for owner in (builtins, io):
            entered.enter_context(patch.object(owner, "open", overlay.opening(io.open)))
        entered.enter_context(patch.object(torch, "save", overlay.saving(torch.save)))
        entered.enter_context(patch.object(os, "stat", overlay.looking(os.stat)))
        for name in ("mkdir", "remove", "unlink", "rename", "replace"):
            entered.enter_context(patch.object(os, name, overlay.changing(getattr(os, name))))
        yield


class _Overlay:
    def __init__(self, root: Path, folder: Path) -> None:
        self._root, self._folder = root, folder
        # Set while the overlay's own work is under way.
        self._is_busy = False

    def opening(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            return function(self._place(file, writes=bool(set(mode) & set("wax+"))), mode, *args, **kwargs)

        return call

    def saving(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda obj, f, *args, **kwargs: function(obj, self._place(f, writes=True), *args, **kwargs)

    def looking(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda path, **kwargs: function(self._place(path, writes=False), **kwargs)

    def changing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if any(value is not None for name, value in kwargs.items() if name.endswith("dir_fd")):
                return function(*args, **kwargs)
            return function(*(self._place(argument, writes=True) for argument in args), **kwargs)

        return call

    def _place(self, file: Any, writes: bool) -> Any:
        """Give the path to use in place of one. Before a write, the overlay gets a copy of what is there."""
        if self._is_busy or not isinstance(file, str | os.PathLike):
            return file
        path = Path(os.path.abspath(file))
        if not path.is_relative_to(self._root) or _is_a_compiler_asking(sys._getframe(2)):
            return file
        copy = self._folder / path.relative_to(self._root)
        self._is_busy = True
        try:
            if writes and not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                if path.is_file():
                    shutil.copy(path, copy)
            return str(copy) if writes or copy.is_file() or (copy.exists() and not path.exists()) else file
        finally:
            self._is_busy = False


def _is_a_compiler_asking(frame: FrameType | None) -> bool:
    """Whether the nearest caller outside the standard library is one of those whose writes are left alone."""
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in sys.stdlib_module_names and module not in (__name__, "torch.serialization"):
            return module.partition(".")[0] in _COMPILERS
        frame = frame.f_back
    return False
