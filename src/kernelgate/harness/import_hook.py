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
        """Patch this process's import system, so that later imports can be redirected and their execution watched."""
        if self._redirect:
            sys.meta_path.insert(0, self)
        for loader in (SourceFileLoader, AssertionRewritingHook):
            setattr(loader, "exec_module", self._wrap_exec_module(loader.exec_module))  # noqa: B010

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Return the spec from which to import a module, after letting this hook's `redirect` callback change it.

        The callback gets the spec that the other finders on `sys.meta_path` give, and may point it at another file.
        """
        assert self._redirect
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                if spec:
                    return self._redirect(name, spec)
        return self._redirect(name, None)

    def _wrap_exec_module(self, original: ExecModule) -> ExecModule:
        """Return a wrapper of a loader's `exec_module` method, which lets this hook watch each module being executed.

        The wrapper calls `original` inside the hook's context manager, `around_execution(module)`.
        """

        def exec_module(loader: Any, module: ModuleType) -> None:
            """Execute a module with the loader's own method, inside the hook's context manager that watches it."""
            with self._around_execution(module):
                original(loader, module)

        return exec_module
