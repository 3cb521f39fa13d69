"""Lets a base without a manifest use the head's input makers and references, while its kernels stay the base's.

The gate writes the head's version of such a module beside the base's version, under another name.
"""

import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from ..records.tree import head_copy_path


class HeadModules:
    """Points imports of input makers and references at the head's versions of their modules, where a base has those."""

    def __init__(self) -> None:
        self._is_preferred = False

    @contextmanager
    def preferred_for(self, path: str) -> Iterator[str]:
        """Yield the import path of the head's version of a callable, or `path` itself if there is no such version.

        Inside the block, the fallbacks of `add_fallback` are active.
        """
        module, _, attributes = path.partition(":")
        with suppress(ImportError, ValueError):  # loading the module will say what is wrong
            module = _head_version_name(importlib.util.find_spec(module)) or module
        self._is_preferred = True
        try:
            yield f"{module}:{attributes}"
        finally:
            self._is_preferred = False

    def add_fallback(self, module: ModuleType) -> None:
        """Make a base's module look up the names that it lacks in the head's version, inside `preferred_for`.

        The head's other input makers and references may import those names from it.
        """
        head_version = _head_version_name(vars(module).get("__spec__"))
        if not head_version:
            return

        def get_from_head_version(name: str) -> object:
            """Return an attribute of the head's version of the module. Outside `preferred_for`, there is none."""
            if not self._is_preferred or name.startswith("__"):
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return getattr(importlib.import_module(head_version), name)

        vars(module).setdefault("__getattr__", get_from_head_version)


def _head_version_name(spec: ModuleSpec | None) -> str | None:
    """Return the name under which the head's version of a module can be imported, or None if it has none."""
    if not spec or not spec.has_location or not spec.origin:
        return None
    file = head_copy_path(Path(spec.origin))
    return f"{spec.parent}.{file.stem}".removeprefix(".") if file.is_file() else None
