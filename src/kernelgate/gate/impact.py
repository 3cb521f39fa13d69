"""Sets a change beside what a case uses, and says whether and through which file the one reaches the other."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.util import resolve_name
from pathlib import Path

from ..execution.process.spawning import PLATFORM
from ..records.tree import Usage
from . import edits
from .checkout import VERSION_FILES, Base
from .edits import Import, Part, Source
from .files import Role

_TEST_FILE = re.compile(r"test_.*\.py|.*_test\.py|conftest\.py")
_DOUBTS = {
    Role.PINS: "pins dependencies",
    Role.NATIVE_SOURCE: "may be compiled into any kernel",
    Role.BUILD_INPUT: "may be built into any kernel",
    Role.OTHER: "is not Python, so anything might read it",
}


@dataclass(frozen=True)
class Cause:
    """Why something must run."""

    file: str
    how: str

    def __str__(self) -> str:
        return f"{self.file} {self.how}"


class Impact:
    def __init__(self, base: Base, usages: Iterable[Usage]) -> None:
        """Work out all that the change touches, within the modules that `usages` import."""
        self._base = base
        self._modules = {name: path for usage in usages for name, path in usage.imported.items()}
        self._names = {path: name for name, path in self._modules.items()}
        # What is touched, each with the changed file that it goes back to.
        self._lines: defaultdict[str, dict[int, str]] = defaultdict(dict)
        self._tainted: dict[tuple[str, str], str] = {}
        self._importers_of: dict[str, str] = {}
        for path, edit in base.edits.items():
            self._lines[path] |= dict.fromkeys(edit.lines, path)
            self._importers_of |= {path: path} if edit.affects_importers else {}
            self._note_new_imports(path, edit)
        self._spread([(path, name, path) for path, edit in base.edits.items() for name in edit.names])

    def cause(self, usage: Usage, counts_comments: bool = True) -> Cause | None:
        """Name a changed file that this usage is known to depend on."""
        for path in sorted(usage.read & self._base.files.keys()):
            return Cause(path, "is read by it")
        imported = set(usage.imported.values())
        for path, lines in sorted(usage.functions.items()):
            edit = self._base.edits.get(path)
            if edit and edit.affects_users and (counts_comments or not edit.is_cosmetic):
                return Cause(path, "holds code that it uses")
            for line in lines & self._lines[path].keys():
                return Cause(self._lines[path][line], "changes code that it uses")
        for entry in sorted(usage.entries & self._tainted.keys()):
            return Cause(self._tainted[entry], f"changes what {entry[1]} is")
        for path in sorted(imported):
            for line in usage.on_import.get(path, set()) & self._lines[path].keys():
                return Cause(self._lines[path][line], "changes code that runs when it is imported")
            if path in self._importers_of:
                return Cause(self._importers_of[path], "changes what happens when it is imported")
            if path in self._base.edits and self._lost_imports(path, usage):
                return Cause(path, "no longer imports a module, which may have registered something")
        return None

    def doubt(self, usage: Usage) -> Cause | None:
        """Name a changed Python file that may lie behind something which this usage loads."""
        if usage.binaries or self.generated(usage) or any(path.endswith(".py") for path in usage.read):
            for path in sorted(self._base.edits.keys() - self._names.keys()):
                if not _is_a_test(path):
                    return Cause(path, "is not imported, and may generate or serve a file that it loads")
        return None

    def generated(self, usage: Usage) -> list[str]:
        """List the modules of a usage that git ignores, other than the one that holds a version number."""
        paths = sorted(set(usage.imported.values()) - usage.binaries)
        return [path for path in paths if Path(path).name not in VERSION_FILES and self._base.is_generated(path)]

    @cached_property
    def _sources(self) -> dict[str, Source]:
        paths = [path for path in self._names if path.endswith(".py") and (self._base.work_tree / path).is_file()]
        return {path: source for path in paths if (source := edits.read((self._base.work_tree / path).read_bytes()))}

    def _spread(self, pending: list[tuple[str, str, str]]) -> None:
        """Follow each changed name to the code that uses it, and on from the names which that code binds."""
        while pending:
            home, name, origin = pending.pop()
            if (home, name) in self._tainted:
                continue
            self._tainted[home, name] = origin
            for path, source in self._sources.items():
                for part in (part for parts in source.functions.values() for part in parts):
                    if self._uses(part, path, home, name):
                        self._touch(path, part, origin)
                for part in (part for part in source.statements if self._uses(part, path, home, name)):
                    self._touch(path, part, origin)
                    if "*" in part.binds:
                        pending.append((path, name, origin))
                    elif part.has_effects:
                        self._importers_of.setdefault(path, origin)
                    if not part.is_def:
                        pending += [(path, bound, origin) for bound in part.binds - {"*"}]

    def _touch(self, path: str, part: Part, origin: str) -> None:
        """Count a part's functions as changed. The first origin that was found for each stays."""
        self._lines[path] = dict.fromkeys(part.lines, origin) | self._lines[path]

    def _uses(self, part: Part, path: str, home: str, name: str) -> bool:
        if path == home and name in part.names:
            return True
        if any(
            each.name in (name, "*") and self._modules.get(self._absolute(each, path)) == home for each in part.imports
        ):
            return True
        return any(
            name == attribute and self._may_hold(owner, path, home, name) for owner, attribute in part.attributes
        )

    def _may_hold(self, owner: str, path: str, home: str, name: str) -> bool:
        """Whether `owner.name` in `path` may be the `name` of `home`. An owner that is not imported may be anything."""
        bindings = [each for each in self._sources[path].imports if each.bound_as == owner]
        if bindings:
            return any(self._absolute(each, path).partition(".")[0] in self._modules for each in bindings)
        # A name that `home` merely imports is not looked for there, or every `x.exp()` would count.
        return home not in self._sources or not any(each.bound_as == name for each in self._sources[home].imports)

    def _absolute(self, imported: Import, path: str) -> str:
        module = self._names.get(path, "")
        with suppress(ImportError):
            return resolve_name(imported.module, module if Path(path).stem == "__init__" else module.rpartition(".")[0])
        return ""

    def _targets(self, imports: Iterable[Import], path: str) -> Iterator[str]:
        for each in imports:
            yield (module := self._absolute(each, path))
            yield f"{module}.{each.name}"

    def _note_new_imports(self, path: str, edit: edits.Edit) -> None:
        """Count what a newly imported module does on import as changed, although that module is not."""
        # Where other files import it too, an ordinary module adds nothing new. A package may be the only way to it.
        others = [path] if Path(path).stem == "__init__" else self._sources if edit.added_imports else []
        kept = {
            module
            for other in others
            if other in self._sources
            for module in self._targets(
                self._sources[other].imports - (edit.added_imports if other == path else set()), other
            )
        }
        for module in set(self._targets(edit.added_imports, path)) - kept:
            target = self._modules.get(module, "")
            for part in self._sources[target].statements if target in self._sources else []:
                if part.has_effects and "*" not in part.binds:
                    self._importers_of.setdefault(path, path)
                if part.registrations:
                    self._touch(target, part, path)

    def _lost_imports(self, path: str, usage: Usage) -> bool:
        for each in self._base.edits[path].removed_imports:
            module = self._absolute(each, path)
            if module.partition(".")[0] not in usage.imported:
                continue
            package = Path(usage.imported.get(module, "")).parent
            is_submodule = any(
                (self._base.root / package / name).exists() for name in (each.name, f"{each.name}.py") if each.name
            )
            if module not in usage.imported or (is_submodule and f"{module}.{each.name}" not in usage.imported):
                return True
        return False


def doubt_about_all(base: Base) -> Cause | None:
    """Name a changed file that any case may depend on, whatever it is seen to use."""
    for path, role in base.files.items():
        if (base.work_tree / path).resolve().is_relative_to(PLATFORM.resolve()):
            return Cause(path, "is part of kernelgate itself")
        if role in _DOUBTS:
            return Cause(path, _DOUBTS[role])
        if role is Role.PYTHON and path not in base.edits and not _is_a_test(path):
            return Cause(path, "is deleted, and something may have looked for it")
    return None


def _is_a_test(path: str) -> bool:
    return bool(_TEST_FILE.fullmatch(Path(path).name))
