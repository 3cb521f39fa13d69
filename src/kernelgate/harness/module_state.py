"""Notices a module whose globals were changed from outside, as by a patch or by adding to its registry."""

from collections.abc import Callable
from types import ModuleType
from typing import Any


class ModuleState:
    """The objects that a module holds, also inside its containers and the project's classes and instances."""

    def __init__(self, module: ModuleType, is_own: Callable[[str], bool]) -> None:
        self._module, self._is_own = module, is_own
        # The objects are kept, since the id of one that is freed may be used again.
        self._held = self._contents()

    def has_changed(self) -> bool:
        now = self._contents()
        return len(now) != len(self._held) or any(new is not old for new, old in zip(now, self._held, strict=True))

    def _contents(self) -> list[object]:
        # A package gains a name for each submodule that is imported.
        pending = [
            value
            for name, value in vars(self._module).items()
            if not name.startswith("__") and type(value) is not ModuleType
        ]
        found, visited = [], set()
        while pending:
            value = pending.pop()
            found.append(value)
            if id(value) not in visited:
                visited.add(id(value))
                pending += self._parts_of(value)
        return found

    def _parts_of(self, value: Any) -> list[object]:
        """Give what an object holds. This goes by `type`, since `isinstance` makes a lazy object load."""
        kind = type(value)
        if issubclass(kind, list | tuple | set):
            return list(value)
        if issubclass(kind, dict):
            return [*dict.keys(value), *dict.values(value)]
        owner = value if issubclass(kind, type) else kind
        is_plain = owner.__module__ == "types" or self._is_own(str(owner.__module__))
        if is_plain and kind.__dictoffset__ and not issubclass(kind, ModuleType):
            return [part for name, part in vars(value).items() if not str(name).startswith("__")]
        return []
