"""Keeps a worker's imports inside its own copy of the project, and verifies that they stayed there.

A gate's two sides share one environment, in which the project may be installed as a link to the work tree or a copy.
"""

import hashlib
import importlib.util
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from pathlib import Path

from ..records.tree import Tree

_KERNELGATE_FOLDER = Path(__file__).resolve().parents[1]
_INSTALLATION_FOLDERS = {"site-packages", "dist-packages"}


class Side:
    """The tree that this worker imports the project from: the work tree, or a copy such as a gate's base."""

    def __init__(self, tree: Tree) -> None:
        self.root = Path(tree.root).resolve()
        self._tree = tree
        # The top folder of the repository, in this tree and, if this is a copy, in the work tree.
        self._top = (self.root / tree.sources.top).resolve()
        self._work_tree_top = (Path(tree.work_tree_root) / tree.sources.top).resolve() if tree.work_tree_root else None
        self._package_paths = _find_project_packages(tree)
        self._verified_modules = set(sys.modules)
        self._wrong_code_message = ""

    @property
    def is_a_copy(self) -> bool:
        """Return whether this worker imports the project from a copy, as of the merge base, and not the work tree."""
        return self._work_tree_top is not None

    @property
    def kernel_packages(self) -> tuple[str, ...]:
        """Return the top-level packages in which the manifest names a kernel."""
        return self._tree.kernel_packages

    def enter(self) -> None:
        """Point this process's `sys.path`, working folder and build folder for torch extensions at this tree."""
        if self.is_a_copy:
            sys.path[:] = [str(self._translate_work_tree_path(Path(entry)) or entry) for entry in sys.path]
        sys.path[:0] = [str((self.root / folder).resolve()) for folder in self._tree.pythonpath]
        os.chdir(self.root)
        # Bytecode would litter the tree, and is stale after an edit of the same size within a second. The importer
        # lets installed packages have theirs.
        sys.dont_write_bytecode = True
        if self._tree.revision:  # torch builds an extension in a folder that only the extension's name decides
            usual = os.environ.get("TORCH_EXTENSIONS_DIR") or Path.home() / ".cache/torch_extensions"
            os.environ["TORCH_EXTENSIONS_DIR"] = str(Path(usual, f"base-{self._tree.revision}"))

    def import_path_for_children(self) -> str:
        """Return the PYTHONPATH with which a process that a test starts imports this copy, and not the work tree."""
        inherited = [Path(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        folders = [self._translate_work_tree_path(entry) or entry for entry in inherited]
        folders += [self.root / folder for folder in self._tree.pythonpath]
        folders += [(self.root / path).parent for path in self._package_paths.values()]
        return os.pathsep.join(dict.fromkeys(map(str, folders)))

    def path_of(self, file: str) -> str | None:
        """Return a file's path from the project's root, or None unless it is in the project or an installed copy."""
        real = Path(os.path.realpath(file))
        if _is_repository_source(real, self._top):
            return os.path.relpath(real, self.root)
        for name, path in self._package_paths.items():
            location = _module_location(sys.modules.get(name))
            if location and real.is_relative_to(location):
                return os.path.normpath(path / real.relative_to(location))
        return None

    def redirect_import(self, name: str, spec: ModuleSpec | None) -> ModuleSpec | None:
        """Return the spec from which to import a module, so that it comes from this worker's copy of the project.

        `spec` is what Python found. It is replaced if it points into the user's work tree, or to an installed copy of a
        package that the change under test touches. Any other spec is returned as it is, so an untouched installed
        package serves both revisions. Raise ModuleNotFoundError for a module that only the work tree has.
        """
        origin = Path(spec.origin) if spec and spec.has_location and spec.origin else None
        own_file = self._translate_work_tree_path(origin) if origin else None
        if own_file:
            if not own_file.exists():
                raise ModuleNotFoundError(f"{name} is only in the work tree, as {origin}", name=name)
            return importlib.util.spec_from_file_location(name, own_file)
        is_touched = self._tree.revision and self._package_paths.get(name) in self._tree.sources.touched
        if is_touched and not (origin and _is_repository_source(origin, self._top)):
            return _make_spec(name, self.root / self._package_paths[name]) or spec
        return spec

    def find_wrong_code(self) -> str:
        """Return a message with a remedy if this process has ever imported the project's wrong revision, else "".

        That happens when a copy of the project loads a module from the work tree, or an installed package is out of
        date.
        """
        for name in sorted(sys.modules.keys() - self._verified_modules):
            self._verified_modules.add(name)
            if not self._wrong_code_message:
                self._wrong_code_message = self._describe_work_tree_import(name) or self._describe_stale_install(name)
        return self._wrong_code_message

    def _translate_work_tree_path(self, path: Path) -> Path | None:
        """Return the path in this copy that corresponds to a path of the work tree, or None for any other path."""
        path = Path(os.path.realpath(path))
        if not self._work_tree_top or not _is_repository_source(path, self._work_tree_top):
            return None
        if path.is_relative_to(self._top):  # the copy may lie inside the work tree
            return None
        return self._top / path.relative_to(self._work_tree_top)

    def _describe_work_tree_import(self, module: str) -> str:
        """Return an error message if the named module was wrongly loaded from the user's work tree, and otherwise "".

        That is wrong only in a worker that runs a separate copy of the project, such as the merge base.
        """
        file = file_of(sys.modules.get(module))
        if file and self.is_a_copy and self._translate_work_tree_path(Path(file)):
            return f"a copy of the project loaded {file} from the work tree; load it by a path relative to `__file__`"
        return ""

    def _describe_stale_install(self, package: str) -> str:
        """Return an error message if the named package was loaded from an out-of-date installation, and otherwise "".

        It is out of date if a file that the change under test edits differs there from this worker's checkout.
        """
        if package not in self._package_paths:
            return ""
        location = _module_location(sys.modules.get(package))
        if not location:
            return ""
        for edit in self._tree.sources.edits:
            if edit.own and Path(edit.path).is_relative_to(self._package_paths[package]):
                loaded = location / Path(edit.path).relative_to(self._package_paths[package])
                digest = hashlib.sha256(loaded.read_bytes()).hexdigest() if loaded.is_file() else edit.own
                # Inside the tree, other bytes may only mean that two folders have one name.
                if digest != edit.own and (digest == edit.other or not _is_repository_source(loaded, self._top)):
                    return (
                        f"{loaded} was loaded in place of {edit.path}, which the change edits, and differs from it; "
                        "install or build the project again, or add its package's folder to `pythonpath`"
                    )
        return ""


def file_of(module: object) -> str | None:
    """Return a module's absolute file path, or None. This avoids `getattr`, which makes a lazy module load."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) and os.path.isabs(file) else None


def package_folder(module: object) -> str | None:
    """Return a package's first folder, or None for a plain module. A namespace package has folders but no file."""
    spec = getattr(module, "__dict__", {}).get("__spec__")
    return next(iter(getattr(spec, "submodule_search_locations", None) or []), None)


def is_compiled(file: str) -> bool:
    """Return whether a file is a compiled extension module, going by its suffix."""
    return file.endswith(tuple(EXTENSION_SUFFIXES))


def _find_project_packages(tree: Tree) -> dict[str, str]:
    """Return the path of each of a tree's top-level packages and modules, by its name.

    What is loaded already, such as torch, is not the project's, whatever folders the project has.
    """
    paths = {Path(path).stem: path for path in (*tree.sources.packages, *tree.sources.touched)}
    taken = {*sys.modules, *sys.stdlib_module_names}
    return {name: path for name, path in paths.items() if name not in taken}


def is_installed(file: str | Path | None) -> bool:
    """Return whether a file lies in a folder of installed packages."""
    return bool(file and not _INSTALLATION_FOLDERS.isdisjoint(Path(file).parts))


def _is_repository_source(path: Path, top: Path) -> bool:
    """Return whether a path lies in the repository at `top`, and not in an environment or a kernelgate kept there."""
    if not path.is_relative_to(top) or path.is_relative_to(_KERNELGATE_FOLDER):
        return False
    if is_installed(path.relative_to(top)):
        return False
    return not (path.is_relative_to(sys.base_prefix) and Path(sys.base_prefix).is_relative_to(top))


def _module_location(module: object) -> Path | None:
    """Return the real path of a package's folder, or of a plain module's file. None if it has neither."""
    places = [*getattr(module, "__dict__", {}).get("__path__", []), file_of(module)]
    return Path(os.path.realpath(places[0])) if places[0] else None


def _make_spec(name: str, location: Path) -> ModuleSpec | None:
    """Return a spec for the module, package or namespace package at `location`, or None if nothing is there."""
    file = location / "__init__.py" if location.is_dir() else location
    if file.is_file():
        return importlib.util.spec_from_file_location(name, file)
    if not location.is_dir():
        return None
    namespace = ModuleSpec(name, None, is_package=True)
    namespace.submodule_search_locations = [str(location)]
    return namespace
