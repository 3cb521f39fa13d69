"""Turns import paths into callables, and remembers what importing each module did.

A module runs only once in a process, and settings are put back after each case. So what it set on import is set again
for the cases of the operators that import it, and for no others.
"""

import ast
import functools
import importlib
import itertools
import pkgutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from _pytest.assertion.rewrite import AssertionRewritingHook

from ..errors import suggest
from . import settings
from .blame import BadManifest
from .lent import LentModules
from .module_state import ModuleState
from .sides import Side, file_of, folder_of


class Importer:
    def __init__(self, side: Side) -> None:
        self.side = side
        # The top-level packages that the manifest names. They may be installed, and are the project's all the same.
        self._named: set[str] = set()
        self._effects: dict[str, settings.Settings] = {}
        self._first_loaded: defaultdict[str, set[str]] = defaultdict(set)
        self._states: dict[str, ModuleState] = {}
        self._lent = LentModules()
        self._loading: list[str | None] = []
        # Each is told +1 when the import of somebody else's module begins, and -1 when it ends.
        self.foreign_import_listeners: list[Callable[[int], None]] = []
        # For each operator under `torch.ops`, the innermost of the project's modules during whose import it appeared.
        self.registrars: dict[str, str] = {}

    def watch(self) -> None:
        """Note from now on what each of the project's modules, and each that they import, changes."""
        for loader in (SourceFileLoader, AssertionRewritingHook):
            setattr(loader, "exec_module", self._watching(loader.exec_module))  # noqa: B010

    def _watching(self, execute: Callable[[Any, ModuleType], None]) -> Callable[[Any, ModuleType], None]:
        def watched(loader: Any, module: ModuleType) -> None:
            name, importer = module.__name__, self._loading[-1] if self._loading else None
            is_own = self.is_own(name, file_of(module))
            before = settings.current() if is_own or importer else None
            operators = torch._C._dispatch_get_all_op_names() if is_own else []
            if importer:
                self._first_loaded[importer].add(name)
            self._loading.append(name if is_own else None)
            listeners = [] if is_own else list(self.foreign_import_listeners)
            for listener in listeners:
                listener(+1)
            try:
                execute(loader, module)
            finally:
                self._loading.pop()
                for listener in listeners:
                    listener(-1)
            if is_own:
                self._lent.attach(module)
                self._states[name] = ModuleState(module, self.is_own)
                self._note_registrations(name, operators)
            if before and (changed := settings.settle_after_import(before)):
                self._effects[name] = changed

        return watched

    def _note_registrations(self, module: str, operators_before: list[str]) -> None:
        operators = torch._C._dispatch_get_all_op_names()
        if len(operators) > len(operators_before):
            for name in set(operators).difference(operators_before):
                self.registrars.setdefault(name.partition(".")[0], module)

    def load(self, path: str, key: str) -> Callable[..., Any]:
        """Import a callable, and leave the settings as a fresh process would have them after that."""
        package = path.replace(":", ".").partition(".")[0]
        if package not in sys.modules:
            self._named.add(package)
        if key.endswith(".kernel") or ".peers." in key or not self.side.is_a_copy:
            found = resolve(path, key)
        else:
            with self._lent.serving(path) as path:
                found = resolve(path, key)
        module = path.partition(":")[0]
        self.repeat_effects(module)
        return found

    def repeat_effects(self, module: str, for_its_tests: bool = False) -> None:
        """Set again what importing a module did. Only its own tests get the settings that would switch checks off."""
        imported = self.closure([module]) if self._effects else set()
        for name, effect in self._effects.items():
            if name in imported:
                settings.apply(effect if for_its_tests else settings.allowed_on_import(effect))

    def forget_namesakes(self, folder: Path) -> None:
        """Forget the project's lone modules that would hide those of a folder of tests or scripts, such as `utils`."""
        if (folder / "__init__.py").exists():
            return
        for file in folder.glob("*.py"):
            loaded = file_of(sys.modules.get(file.stem))
            if loaded and Path(loaded) != file and Path(loaded).name == file.name and self._is_in_project(loaded):
                del sys.modules[file.stem]

    def is_mutated(self, module: str) -> bool:
        """Whether what one of the project's modules holds has changed since its import ended."""
        return module in self._states and self._states[module].has_changed()

    def is_own(self, module: str, file: str | None = None) -> bool:
        file = file or file_of(sys.modules.get(module)) or folder_of(sys.modules.get(module))
        return module.partition(".")[0] in self._named or bool(file and self._is_in_project(file))

    def closure(self, modules: Iterable[str]) -> set[str]:
        """The loaded modules that importing these would load. Other people's are listed, but not followed."""
        pending, found = list(modules), set()
        while pending:
            if (name := pending.pop()) in found or name not in sys.modules:
                continue
            found.add(name)
            pending.append(name.rpartition(".")[0])
            if (file := file_of(sys.modules[name])) and self.is_own(name, file):
                pending += [*self._first_loaded[name], *_imports_in(file, vars(sys.modules[name]).get("__package__"))]
        return found

    @functools.cache  # noqa: B019 (there is one importer in a process)
    def _is_in_project(self, file: str) -> bool:
        return self.side.path_of(file) is not None


def resolve(path: str, key: str) -> Callable[..., Any]:
    module_name, _, attributes = path.partition(":")
    try:
        # Each package in turn: one that failed to import may have left this module behind.
        for name in itertools.accumulate(module_name.split("."), "{}.{}".format):
            found: Any = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not error.name or not f"{module_name}.".startswith(f"{error.name}."):
            raise
        package, _, missing = error.name.rpartition(".")
        folders = getattr(sys.modules[package], "__path__", []) if package else [str(Path.cwd())]
        neighbours = [module.name for module in pkgutil.iter_modules(folders)]
        raise BadManifest(f"{key}: there is no module {error.name!r}; {suggest(missing, neighbours)}") from None
    if attributes.startswith("torch.ops."):  # the module only has to register it
        found, attributes = torch.ops, attributes.removeprefix("torch.ops.")
    for name in attributes.split("."):
        if not hasattr(found, name):
            public = [other for other in dir(found) if not other.startswith("_") and callable(getattr(found, other))]
            raise BadManifest(f"{key}: {name!r} of {path!r} does not exist; {suggest(name, public)}")
        found = getattr(found, name)
    if not callable(found):
        raise BadManifest(f"{key}: expected a callable, but {path!r} is a {type(found).__name__}")
    return found


@functools.cache
def _imports_in(file: str, package: str | None) -> list[str]:
    """Every name that a file's import statements may load as a module."""
    names: list[str] = []
    with suppress(OSError, SyntaxError, ValueError):  # it may be compiled
        for node in ast.walk(ast.parse(Path(file).read_bytes())) if file.endswith(".py") else []:
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    module = resolve_name("." * node.level + (node.module or ""), package)
                    names += [module, *(f"{module}.{alias.name}" for alias in node.names)]
    return names
