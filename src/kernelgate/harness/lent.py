"""Serves a base's suite from the modules that the change lent it, while its kernels keep the base's own."""

import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from ..records.tree import lent_beside


class LentModules:
    def __init__(self) -> None:
        self._is_serving = False

    @contextmanager
    def serving(self, path: str) -> Iterator[str]:
        """Yield the import path to load, within this block, in place of that of an input maker or a judge."""
        module, _, attributes = path.partition(":")
        with suppress(ImportError, ValueError):  # loading it will say what is wrong
            module = _lent_name(importlib.util.find_spec(module)) or module
        self._is_serving = True
        try:
            yield f"{module}:{attributes}"
        finally:
            self._is_serving = False

    def attach(self, module: ModuleType) -> None:
        """Let the suite's other files import from a module the names that only its lent version has."""
        lent = _lent_name(vars(module).get("__spec__"))
        if not lent:
            return

        def find(name: str) -> object:
            if not self._is_serving or name.startswith("__"):
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return getattr(importlib.import_module(lent), name)

        vars(module).setdefault("__getattr__", find)


def _lent_name(spec: ModuleSpec | None) -> str | None:
    if not spec or not spec.has_location or not spec.origin:
        return None
    file = lent_beside(Path(spec.origin))
    return f"{spec.parent}.{file.stem}".removeprefix(".") if file.is_file() else None
