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
        """Yield the import path of a callable's version in the changed revision (the head), or else `path` itself.

        This lets a worker on the base revision use the head's references and input makers. Inside the block, a module
        of the base also looks up the names that it lacks in the head's version of that module.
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
        """Make a module of the base revision look up the names that it lacks in the changed revision's version of it.

        This holds only inside a `preferred_for` block, which imports the changed revision's input makers and
        references. Those may import from this module a name that the change has added.
        """
        head_version = _head_version_name(vars(module).get("__spec__"))
        if not head_version:
            return

        def get_from_head_version(name: str) -> object:
            """Return an attribute that a module of the base revision lacks, from the changed revision's version of it.

            Raise AttributeError outside a `preferred_for` block, and for a name that begins with two underscores.
            """
            if not self._is_preferred or name.startswith("__"):
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return getattr(importlib.import_module(head_version), name)

        vars(module).setdefault("__getattr__", get_from_head_version)


def _head_version_name(spec: ModuleSpec | None) -> str | None:
    """Return the importable name of the changed revision's copy of a module, or None if there is no such copy.

    `spec` is that of the base revision's module, beside whose file the copy is written under another name.
    """
    if not spec or not spec.has_location or not spec.origin:
        return None
    file = head_copy_path(Path(spec.origin))
    return f"{spec.parent}.{file.stem}".removeprefix(".") if file.is_file() else None
