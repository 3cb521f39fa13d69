"""Turns import paths into callables, and remembers what importing each module did.

A module runs only once in a process, and settings are restored after each case. So the settings that a module changed
on import are applied again for the cases of the operators that import it, and for no others.
"""

import ast
import functools
import importlib.util
import itertools
import pkgutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..errors import suggest
from ..patching import patched
from . import settings
from .blame import BadManifest
from .head_modules import HeadModules
from .import_hook import ImportHook
from .module_state import ModuleSnapshot
from .sides import Side, file_of, is_installed, package_folder
from .torch_internals import list_operator_names


class Importer:
    """Imports a project's callables, and records each module's imports, changed settings and registered operators."""

    def __init__(self, side: Side) -> None:
        self.side = side
        # Each is called with +1 when the import of a third-party module begins, and with -1 when it ends.
        self.third_party_import_listeners: list[Callable[[int], None]] = []
        # For each operator under `torch.ops`, the innermost of the project's modules during whose import it appeared.
        self.module_by_operator: dict[str, str] = {}
        # The top-level packages that the manifest names. They may be installed, and are the project's all the same.
        self._manifest_packages = {name for name in side.kernel_packages if name not in sys.modules}
        self._settings_by_module: dict[str, settings.Settings] = {}
        # For each of the project's modules, the modules that it was the first to import.
        self._first_imported_by: defaultdict[str, set[str]] = defaultdict(set)
        self._snapshots: dict[str, ModuleSnapshot] = {}
        self._head_modules = HeadModules()
        # The modules that are executing, the innermost last. None stands for a third-party module.
        self._import_stack: list[str | None] = []

    def install_hook(self) -> None:
        """Hook Python's imports, so that the project's modules come from this worker's own checkout of it.

        The hook also records what each import changes, such as torch's global flags and the registered operators.
        """
        redirect = self.side.redirect_import if self.side.is_a_copy else None
        ImportHook(redirect, self._recording_import).install()

    def load(self, path: str, key: str) -> Callable[..., Any]:
        """Import and return the callable at `path`, and apply the process-wide settings that its import makes.

        Settings, such as torch's flags, are then as in a fresh process, even if the module was imported before. `key`
        is where the project's manifest names the callable, such as `ops.softmax.reference`.
        """
        package = path.replace(":", ".").partition(".")[0]
        if package not in sys.modules:
            self._manifest_packages.add(package)
        is_kernel_or_peer = key.endswith(".kernel") or ".peers." in key
        if is_kernel_or_peer or not self.side.is_a_copy:
            function = import_callable(path, key)
        else:
            with self._head_modules.preferred_for(path) as path:
                function = import_callable(path, key)
        self.reapply_import_settings(path.partition(":")[0])
        return function

    def reapply_import_settings(self, module: str, for_its_tests: bool = False) -> None:
        """Apply again the process-wide settings that were changed by importing a module and what it imports.

        Settings that would weaken kernelgate's checks, such as grad mode or TF32, are applied only if `for_its_tests`
        says that the module's own tests are about to run.
        """
        if not self._settings_by_module:
            return
        imported = self.transitive_imports([module])
        for name, changes in self._settings_by_module.items():
            if name in imported:
                settings.apply(changes if for_its_tests else settings.allowed_on_import(changes))

    def unload_shadowing_modules(self, folder: Path) -> None:
        """Remove from `sys.modules` the project's top-level modules that would shadow a file of `folder`.

        Two folders of tests or scripts that are not packages may each have a `utils.py`.
        """
        if (folder / "__init__.py").exists():
            return
        for file in folder.glob("*.py"):
            loaded = file_of(sys.modules.get(file.stem))
            if loaded and Path(loaded) != file and Path(loaded).name == file.name and self._is_in_project(loaded):
                del sys.modules[file.stem]

    def is_mutated(self, module: str) -> bool:
        """Return whether the globals of one of the project's modules have changed since its import ended."""
        return module in self._snapshots and self._snapshots[module].has_changed()

    def is_own(self, module: str, file: str | None = None) -> bool:
        """Return whether a module belongs to the project: its file lies there, or the manifest names its package."""
        file = file or file_of(sys.modules.get(module)) or package_folder(sys.modules.get(module))
        return module.partition(".")[0] in self._manifest_packages or bool(file and self._is_in_project(file))

    def is_own_package(self, name: str) -> bool:
        """Return whether importing a top-level package or module would load the project's. It need not be loaded."""
        if name in sys.modules:
            return self.is_own(name)
        spec = importlib.util.find_spec(name)
        if not spec:
            return False
        # A namespace package has only folders.
        places = [spec.origin, *(spec.submodule_search_locations or [])]
        return any(self.is_own(name, place) for place in places)

    def transitive_imports(self, modules: Iterable[str]) -> set[str]:
        """Return the loaded modules that importing `modules` would load, directly or not.

        Third-party modules are listed, but their own imports are not followed.
        """
        pending = list(modules)
        found = set()
        while pending:
            name = pending.pop()
            if name in found or name not in sys.modules:
                continue
            found.add(name)
            pending.append(name.rpartition(".")[0])
            file = file_of(sys.modules[name])
            if file and self.is_own(name, file):
                pending += self._first_imported_by[name]
                pending += _list_imported_names(file, vars(sys.modules[name]).get("__package__"))
        return found

    @contextmanager
    def _recording_import(self, module: ModuleType) -> Iterator[None]:
        """Record who imports the module that executes inside the block, and which settings its execution changes.

        Settings are compared only around the project's modules, and those that they import directly.
        """
        name = module.__name__
        imported_by = self._import_stack[-1] if self._import_stack else None
        is_own = self.is_own(name, file_of(module))
        settings_before = settings.current() if is_own or imported_by else None
        if imported_by:
            self._first_imported_by[imported_by].add(name)
        # Some installers compile nothing, and every new worker would then compile a library such as transformers again.
        writes_bytecode = not is_own and is_installed(file_of(module)) and not sys.flags.dont_write_bytecode
        execution = self._executing_project_module(module) if is_own else self._executing_third_party_module()
        with execution, patched(sys, dont_write_bytecode=not writes_bytecode):
            yield
        if settings_before:
            changes = settings.changes_since(settings_before)
            settings.undo_disallowed_on_import(changes, settings_before)
            if changes:
                self._settings_by_module[name] = changes

    @contextmanager
    def _executing_project_module(self, module: ModuleType) -> Iterator[None]:
        """Keep one of the project's modules on the stack of running imports while the block executes it.

        Afterwards, take a snapshot of its globals to detect later changes, and record which torch operators it
        registered.
        """
        name = module.__name__
        operators_before = list_operator_names()
        self._import_stack.append(name)
        try:
            yield
        finally:
            self._import_stack.pop()
        self._head_modules.add_fallback(module)
        self._snapshots[name] = ModuleSnapshot.take(module, self.is_own)
        operators = list_operator_names()
        if len(operators) > len(operators_before):
            for operator in set(operators).difference(operators_before):
                self.module_by_operator.setdefault(operator.partition(".")[0], name)

    @contextmanager
    def _executing_third_party_module(self) -> Iterator[None]:
        """Note on the stack of running imports that a third-party module is being executed inside the block.

        Each callback in `third_party_import_listeners` gets +1 before and -1 after, as to pause line tracing meanwhile.
        """
        self._import_stack.append(None)
        listeners = list(self.third_party_import_listeners)
        for listener in listeners:
            listener(+1)
        try:
            yield
        finally:
            self._import_stack.pop()
            for listener in listeners:
                listener(-1)

    @functools.cache  # noqa: B019 (there is one importer in a process)
    def _is_in_project(self, file: str) -> bool:
        """Return whether a file lies in the project, or in an installed copy of it."""
        return self.side.path_of(file) is not None


def import_callable(path: str, key: str) -> Callable[..., Any]:
    """Import and return the callable at `path`, such as `package.module:name`.

    If there is none, raise BadManifest with a message that begins with `key`, the manifest's key for that path.
    """
    module_name, _, attributes = path.partition(":")
    found: Any = _import_module(module_name, key)
    if attributes.startswith("torch.ops."):  # the module only has to register the operator
        found, attributes = torch.ops, attributes.removeprefix("torch.ops.")
    for name in attributes.split("."):
        if not hasattr(found, name):
            public = [other for other in dir(found) if not other.startswith("_") and callable(getattr(found, other))]
            raise BadManifest(f"{key}: {name!r} of {path!r} does not exist; {suggest(name, public)}")
        found = getattr(found, name)
    if not callable(found):
        raise BadManifest(f"{key}: expected a callable, but {path!r} is a {type(found).__name__}")
    return found


def _import_module(name: str, key: str) -> ModuleType:
    """Import a module that the manifest names at `key`. If it does not exist, raise BadManifest with a suggestion."""
    try:
        # Each package in turn: one that failed to import may have left this module behind.
        for prefix in itertools.accumulate(name.split("."), "{}.{}".format):
            module = importlib.import_module(prefix)
    except ModuleNotFoundError as error:
        if not error.name or not f"{name}.".startswith(f"{error.name}."):
            raise
        package, _, missing = error.name.rpartition(".")
        folders = getattr(sys.modules[package], "__path__", []) if package else [str(Path.cwd())]
        neighbours = [neighbour.name for neighbour in pkgutil.iter_modules(folders)]
        raise BadManifest(f"{key}: there is no module {error.name!r}; {suggest(missing, neighbours)}") from None
    return module


@functools.cache
def _list_imported_names(file: str, package: str | None) -> list[str]:
    """Return every absolute name that a file's import statements may load as a module."""
    if not file.endswith(".py"):  # it is compiled
        return []
    names: list[str] = []
    with suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(Path(file).read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    module = resolve_name("." * node.level + (node.module or ""), package)
                    names += [module, *(f"{module}.{alias.name}" for alias in node.names)]
    return names
