"""Finds all the project's functions that some callables name, wrap or hold, without calling any."""

import dis
import gc
import importlib
import itertools
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from importlib.util import resolve_name
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ..records.adoption import is_pytest_file
from .call_graph import captured_values, walk
from .importing import Importer
from .literal_imports import IMPORT_FUNCTION_NAME, find_literal_imports
from .sides import file_of
from .torch_internals import find_custom_op_definitions

# Code that uses one of these names may load any module. The last two extend `sys.path`.
_LOADS_ANY_MODULE = {IMPORT_FUNCTION_NAME, "__import__", "resolve_name", "addsitedir", "syspath_prepend"}
# With one of these, it may reach a module that it does not import. `ops` is for `torch.ops`.
_REACHES_ANY_MODULE = {*_LOADS_ANY_MODULE, "modules", "ops"}
# With one of these, it may reach any member of a module that it reaches.
_REACHES_ANY_MEMBER = {"getattr", "vars", "__dict__", "getmembers", "attrgetter"}
# With one of these, it may reach any global of its own module.
_REACHES_ANY_GLOBAL = {"globals", "eval", "exec"}


class ReferenceCollector:
    """Collects the code of the project's functions that some objects refer to, and the modules that this code imports.

    `project_path` returns a file's path in the project, or None. The project's modules that a function would import
    when it is called are imported inside `around_import`.
    """

    def __init__(
        self,
        importer: Importer,
        project_path: Callable[[str], str | None],
        around_import: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._importer = importer
        self._project_path = project_path
        self._around_import = around_import
        self.codes: set[CodeType] = set()
        # The modules that those functions import when they are called.
        self.lazy_imports: set[str] = set()
        # The files of those modules that cannot be imported here.
        self.unimportable_files: set[str] = set()
        # Whether one of those functions may import a module by a computed name, or from a folder of its choice.
        self.may_load_any_module = False

    def collect_from(self, roots: Iterable[object]) -> None:
        """Add to `codes` the code of every function of the project that can be reached from `roots`."""
        walk(roots, self._visit)

    def look_up_names(
        self, names: Collection[str], namespace: dict[str, Any], modules: Iterable[ModuleType] = ()
    ) -> list[Any]:
        """Return every object that a piece of code may refer to, given the variable and attribute `names` that it uses.

        The names are looked up in `namespace`, the code's globals, and in the project's modules that the code can
        reach. `modules` are those that it reaches other than through its globals, as by importing them.
        """
        found = [namespace[name] for name in names if name in namespace]
        if not _REACHES_ANY_GLOBAL.isdisjoint(names):
            found += namespace.values()
        reached = [*found, *modules]
        if not _REACHES_ANY_MODULE.isdisjoint(names):
            # Nothing looks a test module up, and which of them are loaded depends on what this process ran before.
            reached += [module for module in list(sys.modules.values()) if not is_pytest_file(file_of(module) or "")]
            found += find_custom_op_definitions(names)

        def search_module(module: Any) -> list[Any]:
            """Collect and return the members of a project's module that the names being looked up may refer to.

            The caller searches them in turn, since some are modules too. Anything but a project's module gives [].
            """
            if type(module) is not ModuleType or not self._importer.is_own(module.__name__):
                return []
            members = _members_named(module, names)
            found.extend(members)
            return members

        walk(reached, search_module)
        return found

    def _visit(self, value: Any) -> Iterable[object]:
        """Take one step in the search for the project's functions: return the objects to search next after `value`.

        Those are what it holds or names, such as a list's items, a class's members or a function's closure. If `value`
        is itself one of the project's functions, add its code to `self.codes`.
        """
        value_type = type(value)
        if value is importlib.import_module:  # under whatever name
            self.may_load_any_module = True
        if value_type is FunctionType:
            if self._project_path(value.__code__.co_filename):
                return self._visit_project_function(value)
            return _held_values(value)
        if issubclass(value_type, type):
            return [*value.__bases__, *vars(value).values()] if self._is_project_class(value) else []
        if value_type is dict and "__spec__" in value:  # a module's globals, which each Triton kernel holds
            return []
        if issubclass(value_type, dict | list | tuple | set | frozenset):
            return gc.get_referents(value)
        if value_type is ModuleType:
            return []
        if callable(value) or self._is_project_class(value_type) or _is_function_holder(value_type):
            return [value_type, *gc.get_referents(value)]
        return []

    def _visit_project_function(self, function: FunctionType) -> list[object]:
        """Record one of the project's functions as reachable, and return the objects that it holds or may refer to.

        An import helper that it calls only with literal names is visited here too, as a function that loads just those.
        """
        names = {name for code in _with_nested_code(function.__code__) for name in code.co_names}
        imports = find_literal_imports(function, names, self._importer.is_own_package)
        self.lazy_imports |= imports.modules
        found = self._follow_names(function, imports.names)
        for helper in imports.helpers:
            if self._project_path(helper.__code__.co_filename):
                found += self._follow_names(helper, {IMPORT_FUNCTION_NAME})
        return found

    def _follow_names(self, function: FunctionType, settled_names: set[str]) -> list[object]:
        """Record a function's code and the modules that it imports, and return the objects that it holds or names.

        Its string constants and its names, but for the `settled_names`, are looked up in its globals and in any modules
        that it holds.
        """
        codes = list(_with_nested_code(function.__code__))
        self.codes.update(codes)
        held = _held_values(function)
        names: set[str] = set()
        strings: set[str] = set()
        modules = [value for value in held if type(value) is ModuleType]
        for code in codes:
            names.update(code.co_names)
            strings.update(constant for constant in code.co_consts if isinstance(constant, str))
            modules += self._import_lazy_modules(code, function.__globals__)
        names -= settled_names
        if names & _LOADS_ANY_MODULE or any(map(_uses_search_path, codes)):
            self.may_load_any_module = True
            self.lazy_imports |= strings
        return held + self.look_up_names(names | strings, function.__globals__, modules)

    def _import_lazy_modules(self, code: CodeType, namespace: dict[str, Any]) -> list[ModuleType]:
        """Record the import statements in a function's code, and import and return the project's modules among them."""
        modules = []
        instructions = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        # An import statement loads its level and its from-list as constants, and then imports.
        for level, from_list, instruction in zip(instructions, instructions[1:], instructions[2:], strict=False):
            if instruction.opname != "IMPORT_NAME":
                continue
            try:
                name = resolve_name("." * level.argval + instruction.argval, namespace.get("__package__"))
                self.lazy_imports.add(name)
                package = name.partition(".")[0]
                if self._importer.is_own_package(package):
                    with self._around_import():
                        __import__(name, fromlist=from_list.argval or ())
                    modules += [sys.modules[name], sys.modules[package]]
            except Exception as error:  # the module may need a device that is not here
                self.unimportable_files.update(_files_in_traceback(error))
        return modules

    def _is_project_class(self, cls: type) -> bool:
        """Return whether a class is defined in one of the project's modules."""
        return self._importer.is_own(str(vars(cls).get("__module__")))


def _held_values(function: FunctionType) -> list[Any]:
    """Return the values in a function's closure, defaults and attributes."""
    return [*captured_values(function), *(function.__kwdefaults__ or {}).values(), *vars(function).values()]


def _uses_search_path(code: CodeType) -> bool:
    """Return whether some code uses `sys.path`, after which an import may find a module that cannot be found now."""
    if "sys" not in code.co_names:
        return False
    operands = [step.argval for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    return ("sys", "path") in itertools.pairwise(operands)


def _members_named(module: ModuleType, names: Collection[str]) -> list[Any]:
    """Return the values of those attributes of a module whose names are in `names`, the identifiers of some code.

    If the names show that the code uses reflection, such as `getattr` or `vars`, return the values of all of them.
    """
    members = vars(module)
    if _REACHES_ANY_MEMBER.isdisjoint(names):
        return [members[name] for name in (*names, "__getattr__") if name in members]
    return list(members.values())


def _is_function_holder(cls: type) -> bool:
    """Return whether a class's instances may hold functions without being callable, as properties do.

    Triton's kernels are among them, since they are subscripted and not called.
    """
    if cls in (classmethod, property) or cls.__name__ in ("SimpleNamespace", "cached_property", "mappingproxy"):
        return True
    return hasattr(cls, "__getitem__") and hasattr(cls, "run")


def _with_nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and those of all the functions and comprehensions that are nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested_code(constant)


def _files_in_traceback(error: BaseException) -> Iterator[str]:
    """Yield the files that an exception passed through, and for a syntax error, the file that has it."""
    if isinstance(error, SyntaxError) and error.filename:
        yield error.filename
    yield from (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
