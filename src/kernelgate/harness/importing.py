"""Import paths → callables, from one tree only."""

import importlib
import os
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import suggest
from ..records.task import Tree
from .blame import BadManifest


def enter(tree: Tree) -> None:
    """Make `tree` the place that this process imports the project from."""
    root = Path(tree.root)
    if tree.stands_in_for:
        # An editable install puts folders of the work tree on the path.
        sys.path[:] = [
            str(root / Path(entry).relative_to(tree.stands_in_for)) if _in_work_tree(entry, tree) else entry
            for entry in sys.path
        ]
    sys.path[:0] = [str((root / folder).resolve()) for folder in tree.pythonpath]
    os.chdir(root)
    # Bytecode would litter the tree, and is stale after an edit of the same size within a second.
    sys.dont_write_bytecode = True


class Strays:
    """Modules that came from the work tree although this process serves the base."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._cleared: set[str] = set()

    def first(self) -> str | None:
        """The file of one."""
        if not self._tree.stands_in_for:
            return None
        platform = str(Path(__file__).parents[1]) + os.sep
        for name in sorted(sys.modules.keys() - self._cleared):
            file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            if isinstance(file, str) and not file.startswith(platform) and _in_work_tree(file, self._tree):
                return file
            self._cleared.add(name)
        return None


def resolve(path: str, key: str) -> Callable[..., Any]:
    module_name, _, attributes = path.partition(":")
    try:
        found: Any = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not error.name or not f"{module_name}.".startswith(f"{error.name}."):
            raise
        package, _, missing = error.name.rpartition(".")
        folders = getattr(sys.modules[package], "__path__", []) if package else [str(Path.cwd())]
        neighbours = [module.name for module in pkgutil.iter_modules(folders)]
        raise BadManifest(f"{key}: there is no module {error.name!r}; {suggest(missing, neighbours)}") from None
    for name in attributes.split("."):
        if not hasattr(found, name):
            public = [other for other in dir(found) if not other.startswith("_") and callable(getattr(found, other))]
            raise BadManifest(f"{key}: {name!r} of {path!r} does not exist; {suggest(name, public)}")
        found = getattr(found, name)
    if not callable(found):
        raise BadManifest(f"{key}: expected a callable, but {path!r} is a {type(found).__name__}")
    return found


def _in_work_tree(path: str, tree: Tree) -> bool:
    def under(folder: str) -> bool:
        return f"{path}{os.sep}".startswith(f"{folder}{os.sep}")

    work_tree = tree.stands_in_for
    if not work_tree or not under(work_tree) or under(tree.root) or "site-packages" in path:
        return False
    # Python itself may be installed in a folder of the project.
    return not (under(sys.base_prefix) and sys.base_prefix.startswith(work_tree))
