"""Detects that a module's globals have changed since its import, as by a patch or by an addition to its registry."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, Self


class ModuleSnapshot:
    """The objects that a module held at one moment, also inside containers and the project's classes and instances."""

    def __init__(self, module: ModuleType, is_project_module: Callable[[str], bool], objects: list[object]) -> None:
        self._module = module
        self._is_project_module = is_project_module
        # The objects themselves are kept, since the id of one that is freed may be used again.
        self._objects = objects

    @classmethod
    def take(cls, module: ModuleType, is_project_module: Callable[[str], bool]) -> Self:
        """Return a snapshot of the objects that a module holds now."""
        return cls(module, is_project_module, _list_held_objects(module, is_project_module))

    def has_changed(self) -> bool:
        """Return whether the module now holds other objects than it did when the snapshot was taken."""
        now = _list_held_objects(self._module, self._is_project_module)
        if len(now) != len(self._objects):
            return True
        return any(new is not old for new, old in zip(now, self._objects, strict=True))


def _list_held_objects(module: ModuleType, is_project_module: Callable[[str], bool]) -> list[object]:
    """Return a module's globals and the objects inside them, in a fixed order and once for each reference."""
    # Modules are left out, since a package gains a name for each submodule that is imported.
    pending = [
        value for name, value in vars(module).items() if not name.startswith("__") and type(value) is not ModuleType
    ]
    found = []
    visited = set()
    while pending:
        value = pending.pop()
        found.append(value)
        if id(value) not in visited:
            visited.add(id(value))
            pending += _list_members(value, is_project_module)
    return found


def _list_members(value: Any, is_project_module: Callable[[str], bool]) -> list[object]:
    """Return the items of a container, or the attributes of a namespace or of one of the project's classes or objects.

    This goes by `type`, since `isinstance` makes a lazy object load.
    """
    value_type = type(value)
    if issubclass(value_type, list | tuple | set):
        return list(value)
    if issubclass(value_type, dict):
        return [*dict.keys(value), *dict.values(value)]
    cls = value if issubclass(value_type, type) else value_type
    is_inspectable = cls.__module__ == "types" or is_project_module(str(cls.__module__))
    if is_inspectable and value_type.__dictoffset__ and not issubclass(value_type, ModuleType):
        return [member for name, member in vars(value).items() if not str(name).startswith("__")]
    return []
