"""Keeps a worker to its own copy of the project, and proves that it stayed there.

A gate's two sides share one environment, in which the project may be installed as a link to the work tree or a copy.
"""

import hashlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from pathlib import Path
from types import ModuleType

from ..records.tree import Tree

PLATFORM = Path(__file__).resolve().parents[1]
_INSTALLED = {"site-packages", "dist-packages"}


class Side:
    """Also an import hook, which sends what would come from the work tree or an installed copy to this tree."""

    def __init__(self, tree: Tree) -> None:
        self.root = Path(tree.root).resolve()
        self._tree, self._top = tree, (self.root / tree.sources.top).resolve()
        self._work_top = (Path(tree.stands_in_for) / tree.sources.top).resolve() if tree.stands_in_for else None
        # What is loaded already, such as torch, is not the project's, whatever folders the project has.
        packages = {Path(path).stem: path for path in (*tree.sources.packages, *tree.sources.touched)}
        self._packages = {
            name: path for name, path in packages.items() if name not in {*sys.modules, *sys.stdlib_module_names}
        }
        self._seen = set(sys.modules)
        self._violation = ""

    @property
    def is_a_copy(self) -> bool:
        return self._work_top is not None

    def enter(self) -> None:
        """Make this tree the place that the process imports the project from."""
        if self._work_top:
            sys.path[:] = [str(self._moved(Path(entry)) or entry) for entry in sys.path]
            sys.meta_path.insert(0, self)
        sys.path[:0] = [str((self.root / folder).resolve()) for folder in self._tree.pythonpath]
        os.chdir(self.root)
        # Bytecode would litter the tree, and is stale after an edit of the same size within a second.
        sys.dont_write_bytecode = True
        if self._tree.revision:  # torch builds an extension in a folder that only its name decides
            usual = os.environ.get("TORCH_EXTENSIONS_DIR") or Path.home() / ".cache/torch_extensions"
            os.environ["TORCH_EXTENSIONS_DIR"] = str(Path(usual, f"base-{self._tree.revision}"))

    def import_path_for_children(self) -> str:
        """Give the PYTHONPATH with which a process that a test starts imports this copy, and not the work tree."""
        inherited = [Path(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        folders = [self._moved(entry) or entry for entry in inherited]
        folders += [self.root / folder for folder in self._tree.pythonpath]
        folders += [(self.root / path).parent for path in self._packages.values()]
        return os.pathsep.join(dict.fromkeys(map(str, folders)))

    def path_of(self, file: str) -> str | None:
        """A file's path from the project's root, if it is the project's or lies in an installed copy of it."""
        real = Path(os.path.realpath(file))
        if _is_source_in(real, self._top):
            return os.path.relpath(real, self.root)
        for name, path in self._packages.items():
            if (copy := _location(sys.modules.get(name))) and real.is_relative_to(copy):
                return os.path.normpath(path / real.relative_to(copy))
        return None

    def violation(self) -> str:
        """Say what shows that this process has loaded another side's code, with the remedy. Empty if nothing does."""
        for name in sorted(sys.modules.keys() - self._seen):
            self._seen.add(name)
            self._violation = self._violation or self._stray(name) or self._stale_copy(name)
        return self._violation

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        origin = Path(spec.origin) if spec and spec.has_location and spec.origin else None
        if origin and (moved := self._moved(origin)):
            if not moved.exists():
                raise ModuleNotFoundError(f"{name} is only in the work tree, as {origin}", name=name)
            return importlib.util.spec_from_file_location(name, moved)
        is_touched = self._tree.revision and self._packages.get(name) in self._tree.sources.touched
        if is_touched and not (origin and _is_source_in(origin, self._top)):
            return _spec_at(name, self.root / self._packages[name]) or spec
        return spec

    def _moved(self, path: Path) -> Path | None:
        """Where a path of the work tree lies in this tree. None for any other path."""
        path = Path(os.path.realpath(path))
        if not self._work_top or not _is_source_in(path, self._work_top) or path.is_relative_to(self._top):
            return None
        return self._top / path.relative_to(self._work_top)

    def _stray(self, name: str) -> str:
        file = file_of(sys.modules.get(name))
        if file and self._work_top and self._moved(Path(file)):
            return f"a copy of the project loaded {file} from the work tree; load it by a path relative to `__file__`"
        return ""

    def _stale_copy(self, name: str) -> str:
        if name not in self._packages or not (copy := _location(sys.modules.get(name))):
            return ""
        for edit in self._tree.sources.edits:
            if edit.own and Path(edit.path).is_relative_to(self._packages[name]):
                loaded = copy / Path(edit.path).relative_to(self._packages[name])
                digest = hashlib.sha256(loaded.read_bytes()).hexdigest() if loaded.is_file() else edit.own
                # Inside the tree, other bytes may only mean that two folders have one name.
                if digest != edit.own and (digest == edit.other or not _is_source_in(loaded, self._top)):
                    return (
                        f"{loaded} was loaded in place of {edit.path}, which the change edits, and differs from it; "
                        "install or build the project again, or add its package's folder to `pythonpath`"
                    )
        return ""


def file_of(module: object) -> str | None:
    """Read a module's file without `getattr`, which makes a lazy module load."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) and os.path.isabs(file) else None


def folder_of(module: object) -> str | None:
    """Read a package's folder, which is all that a namespace package has."""
    spec = getattr(module, "__dict__", {}).get("__spec__")
    return next(iter(getattr(spec, "submodule_search_locations", None) or []), None)


def is_compiled(file: str) -> bool:
    return file.endswith(tuple(EXTENSION_SUFFIXES))


def _is_source_in(path: Path, top: Path) -> bool:
    """Whether a path lies in a repository, and not in an environment or in kernelgate, which may lie there too."""
    if not path.is_relative_to(top) or path.is_relative_to(PLATFORM) or _INSTALLED & {*path.relative_to(top).parts}:
        return False
    return not (path.is_relative_to(sys.base_prefix) and Path(sys.base_prefix).is_relative_to(top))


def _location(module: object) -> Path | None:
    """A package's folder, or a lone module's file."""
    places = [*getattr(module, "__dict__", {}).get("__path__", []), file_of(module)]
    return Path(os.path.realpath(places[0])) if places[0] else None


def _spec_at(name: str, place: Path) -> ModuleSpec | None:
    if (file := place / "__init__.py" if place.is_dir() else place).is_file():
        return importlib.util.spec_from_file_location(name, file)
    if not place.is_dir():
        return None
    namespace = ModuleSpec(name, None, is_package=True)
    namespace.submodule_search_locations = [str(place)]
    return namespace
