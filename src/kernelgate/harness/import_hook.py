"""Hooks a worker's imports. No other module touches Python's import machinery.

An import has two stages, and the hook takes part in both. A finder alone could not watch modules execute: pytest puts
its own finder first, and a module that is loaded by its file's path meets no finder at all.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from .pytest_internals import AssertionRewritingHook

# Takes a module's name and the spec that Python would use, and returns the spec to use instead.
Redirect = Callable[[str, ModuleSpec | None], ModuleSpec | None]
ExecModule = Callable[[Any, ModuleType], None]


class ImportHook:
    """Lets `redirect` choose where each module is found, and executes each source module inside `around_execution`."""

    def __init__(
        self, redirect: Redirect | None, around_execution: Callable[[ModuleType], AbstractContextManager[None]]
    ) -> None:
        self._redirect = redirect
        self._around_execution = around_execution

    def install(self) -> None:
        """Hook every later import of this process."""
        if self._redirect:
            sys.meta_path.insert(0, self)
        for loader in (SourceFileLoader, AssertionRewritingHook):
            setattr(loader, "exec_module", self._wrap_exec_module(loader.exec_module))  # noqa: B010

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Ask the other finders on `sys.meta_path` for a module's spec, and return what `redirect` makes of it."""
        assert self._redirect
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                if spec:
                    return self._redirect(name, spec)
        return self._redirect(name, None)

    def _wrap_exec_module(self, original: ExecModule) -> ExecModule:
        """Return a replacement for a loader's `exec_module` method, which runs it inside `around_execution`."""

        def exec_module(loader: Any, module: ModuleType) -> None:
            """Execute a module with the loader's own method, inside `around_execution`."""
            with self._around_execution(module):
                original(loader, module)

        return exec_module
