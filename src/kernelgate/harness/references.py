"""Walks from callables to all the project's functions that they name, wrap or hold, without calling any."""

import dis
import gc
import importlib.util
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from importlib.util import resolve_name
from types import CodeType, FunctionType, ModuleType
from typing import Any

from .importing import Importer

# Code that uses one of these may reach a module that it does not import. `ops` is for `torch.ops`.
_FINDS_ANY_MODULE = {"import_module", "__import__", "modules", "ops"}
# And with one of these, any member of a module that it reaches, or of its own.
_FINDS_ANY_MEMBER = {"getattr", "vars", "__dict__", "getmembers", "attrgetter"}
_FINDS_ANY_GLOBAL = {"globals", "eval", "exec"}


class References:
    def __init__(
        self,
        importer: Importer,
        path_of: Callable[[str], str | None],
        importing: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`path_of` gives a project's file its path. Modules that functions import are loaded within `importing`."""
        self._importer, self._path_of, self._importing = importer, path_of, importing
        self.codes: set[CodeType] = set()
        # The modules that those functions import when they are called.
        self.lazy_imports: set[str] = set()
        # The files of those that cannot be imported here.
        self.unloadable: set[str] = set()

    def follow(self, roots: Iterable[object]) -> None:
        pending = list(roots)
        visited: dict[int, object] = {}
        while pending:
            value = pending.pop()
            if id(value) not in visited:
                visited[id(value)] = value
                pending += self._behind(value)

    def named(self, names: Collection[str], namespace: dict[str, Any], modules: Iterable[ModuleType] = ()) -> list[Any]:
        """Give all that code with these names may find in its own globals, and in the modules that it reaches."""
        found = [namespace[name] for name in names if name in namespace]
        if not _FINDS_ANY_GLOBAL.isdisjoint(names):
            found += namespace.values()
        pending = [*found, *modules]
        if not _FINDS_ANY_MODULE.isdisjoint(names):
            pending += list(sys.modules.values())
            found += _custom_operators(names)
        searched = set()
        while pending:
            module = pending.pop()
            if type(module) is not ModuleType or module in searched or not self._importer.is_own(module.__name__):
                continue
            searched.add(module)
            members = vars(module)
            if _FINDS_ANY_MEMBER.isdisjoint(names):
                values = [members[name] for name in (*names, "__getattr__") if name in members]
            else:
                values = list(members.values())
            found += values
            pending += values
        return found

    def _behind(self, value: Any) -> Iterable[object]:
        kind = type(value)
        if kind is FunctionType:
            held = [content for cell in value.__closure__ or () for content in gc.get_referents(cell)]
            held += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), *vars(value).values()]
            if self._path_of(value.__code__.co_filename):
                held += self._named_by(value, held)
            return held
        if issubclass(kind, type):
            return [*value.__bases__, *vars(value).values()] if self._is_own(value) else []
        if kind is dict and "__spec__" in value:  # a module's globals, which each Triton kernel holds
            return []
        if issubclass(kind, dict | list | tuple | set | frozenset):
            return gc.get_referents(value)
        if kind is ModuleType or not (callable(value) or self._is_own(kind) or _is_wrapper(kind)):
            return []
        return [kind, *gc.get_referents(value)]

    def _is_own(self, kind: type) -> bool:
        return self._importer.is_own(str(vars(kind).get("__module__")))

    def _is_own_package(self, spec: ModuleSpec) -> bool:
        # A namespace package has only folders.
        places = [spec.origin, *(spec.submodule_search_locations or [])]
        return any(self._importer.is_own(spec.name, place) for place in places)

    def _named_by(self, function: FunctionType, held: list[object]) -> list[object]:
        codes = list(_with_inner(function.__code__))
        self.codes.update(codes)
        strings = {constant for code in codes for constant in code.co_consts if isinstance(constant, str)}
        names = {name for code in codes for name in code.co_names}
        if names & {"import_module", "__import__"}:
            self.lazy_imports |= strings
        modules = [module for code in codes for module in self._imported_by(code, function.__globals__)]
        modules += [value for value in held if type(value) is ModuleType]
        return self.named(names | strings, function.__globals__, modules)

    def _imported_by(self, code: CodeType, namespace: dict[str, Any]) -> Iterator[ModuleType]:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, wanted, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname != "IMPORT_NAME":
                continue
            try:
                name = resolve_name("." * level.argval + step.argval, namespace.get("__package__"))
                self.lazy_imports.add(name)
                top = importlib.util.find_spec(name.partition(".")[0])
                if top and self._is_own_package(top):
                    with self._importing():
                        __import__(name, fromlist=wanted.argval or ())
                    yield from (sys.modules[name], sys.modules[top.name])
            except Exception as error:  # it may need a device that is not here
                self.unloadable.update(_files_passed_by(error))


def _custom_operators(names: Collection[str]) -> list[object]:
    """Give the definitions of the `torch.library.custom_op`s that have one of these names."""
    definitions = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})
    return [definition for name, definition in definitions.items() if name.partition("::")[2] in names]


def _is_wrapper(kind: type) -> bool:
    """Whether a type holds functions without being callable, as Triton's kernels, which are subscripted, do."""
    if kind in (classmethod, property) or kind.__name__ in ("SimpleNamespace", "cached_property", "mappingproxy"):
        return True
    return hasattr(kind, "__getitem__") and hasattr(kind, "run")


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _files_passed_by(error: BaseException) -> Iterator[str]:
    if isinstance(error, SyntaxError) and error.filename:
        yield error.filename
    yield from (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
