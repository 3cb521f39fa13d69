"""Describes callables: whose code each is, by which path it can be imported, and what its arguments are called."""

import functools
import inspect
import itertools
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch

from ...harness.importing import Importer
from ...harness.sides import file_of
from ...harness.torch_internals import OpOverload, OpOverloadPacket, qualified_name, schema_arguments
from ...records.adoption import is_test_code

# No operator is defined in these packages.
_FRAMEWORKS = {"torch", "triton", "numpy", "pytest", "_pytest", "pluggy", "kernelgate", *sys.stdlib_module_names}
# torch defines much in private modules, and offers it in these.
_PUBLIC_TORCH_MODULES = ("torch", "torch.nn", "torch.nn.functional")
# Where a repository keeps packages that may be installed as a copy.
_SOURCE_FOLDERS = (".", "src", "python")


@dataclass(frozen=True)
class CalleeInfo:
    """A callable, apart from the object that it is bound to. That object becomes an argument, to be copied like one."""

    # What an import path names: a function, or the class of a `torch.nn.Module`.
    identity: Any
    # Makes the call, given `bound_args` and then the other arguments.
    function: Callable[..., Any]
    # The callable whose signature names the arguments, such as a module's `forward`.
    signature_source: Any
    bound_args: tuple[Any, ...] = ()

    @classmethod
    def of(cls, callee: Any) -> "CalleeInfo":
        """Return a `CalleeInfo` for any callable: its underlying function or class, signature, and any bound `self`.

        Modules, bound methods and an autograd function's `apply` can then be named and called in the same way.
        """
        if isinstance(callee, torch.nn.Module):
            return cls(type(callee), call_module, type(callee).forward, (callee,))
        if isinstance(callee, MethodType) and not isinstance(callee.__self__, type):
            return cls(callee.__func__, callee.__func__, callee.__func__, (callee.__self__,))
        if _is_autograd_apply(callee):
            function = callee.__self__
            takes_ctx = function.setup_context is torch.autograd.Function.setup_context
            return cls(callee, callee, functools.partial(function.forward, None) if takes_ctx else function.forward)
        return cls(callee, callee, callee)

    @property
    def name(self) -> str:
        """The callable's short name. For an autograd function's `apply`, it is the name of the class."""
        named = self.identity.__self__ if _is_autograd_apply(self.identity) else self.identity
        return str(getattr(named, "__name__", type(named).__name__))

    def name_positional_arguments(self, count: int) -> list[str]:
        """Return the names of the first `count` positional arguments, with `arg0` and so on where none is declared."""
        names = _list_schema_arguments(self.identity)
        if not names:
            parameters = self._list_parameters()
            names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
        return [names[index] if index < len(names) else f"arg{index}" for index in range(count)]

    def list_defaulted_parameters(self, arguments: Mapping[str, Any]) -> list[str]:
        """Return the names of the optional parameters that a call omits, or passes with their default values."""
        names = []
        for parameter in self._list_parameters():
            value = arguments.get(parameter.name, parameter.default)
            is_plain = isinstance(value, int | float | str | None)
            if parameter.default is not parameter.empty and is_plain and value == parameter.default:
                names.append(parameter.name)
        return names

    def _list_parameters(self) -> list[inspect.Parameter]:
        """Return the callable's declared parameters, or none for a built-in that has no signature."""
        try:
            return list(inspect.signature(self.signature_source).parameters.values())
        except (TypeError, ValueError):
            return []


def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call a `torch.nn.Module` with the remaining arguments, and return its output."""
    return module(*args, **kwargs)


class CalleeIndex:
    """Tells the project's code from tests and frameworks, and finds the import paths of possible operators.

    `known_paths` are the paths by which the manifest already names kernels. `caller_file` is the test file or the
    script that is being run, relative to the project's root.
    """

    def __init__(self, importer: Importer, known_paths: Sequence[str], caller_file: str) -> None:
        self._importer = importer
        self._known_paths = known_paths
        self._caller_file = str(importer.side.root / caller_file)
        self._operator_paths: dict[Any, str | None] = {}
        self._is_test_code_by_file: dict[str, bool] = {}

    def is_in_manifest(self, path: str) -> bool:
        """Return whether the manifest names a kernel by this import path."""
        return path in self._known_paths

    def is_test_code(self, function: Any) -> bool:
        """Return whether a function is defined in the file that is being run, or in the project's test code."""
        if not isinstance(function, FunctionType):
            return False
        file = function.__code__.co_filename
        if file not in self._is_test_code_by_file:
            path = self._importer.side.path_of(file) if Path(file).is_absolute() else None
            self._is_test_code_by_file[file] = file == self._caller_file or bool(path and is_test_code(path))
        return self._is_test_code_by_file[file]

    def is_project_module(self, module: str) -> bool:
        """Return whether a module is the project's: imported from it, or from an installed copy of its package."""
        package = module.partition(".")[0]
        root = self._importer.side.root
        has_source = any((root / folder / package / "__init__.py").is_file() for folder in _SOURCE_FOLDERS)
        return self._importer.is_own(module) or has_source

    def is_framework_code(self, callee: Any) -> bool:
        """Return whether a callable belongs to torch, Triton, NumPy, pytest, kernelgate or the standard library."""
        module = _get_module_name(callee)
        if module.partition(".")[0] not in _FRAMEWORKS:
            return False
        return not (module in sys.modules and self._importer.is_own(module))  # the project may use such a name too

    def find_import_folder(self, module: str) -> str:
        """Return the project's folder that must be on `sys.path` to import a module, or "" if it lies elsewhere."""
        file = file_of(sys.modules.get(module))
        root = self._importer.side.root
        if not file or not self._importer.side.path_of(file) or not Path(file).resolve().is_relative_to(root):
            return ""
        path_parts = Path(file).resolve().relative_to(root).with_suffix("").parts
        if path_parts[-1] == "__init__":
            path_parts = path_parts[:-1]
        name_parts = tuple(module.split("."))
        if path_parts[-len(name_parts) :] != name_parts:
            return ""
        return Path(*path_parts[: -len(name_parts)]).as_posix()

    def get_operator_path(self, identity: Any) -> str | None:
        """Return a callable's import path, `module:name`, if it may be an operator, and else None. It is cached."""
        is_builtin = isinstance(identity, BuiltinFunctionType)
        if is_builtin and isinstance(identity.__self__, torch.Tensor | list | dict | str):
            return None
        try:
            if identity not in self._operator_paths:
                self._operator_paths[identity] = self._find_operator_path(identity)
        except TypeError:  # it cannot be hashed
            return None
        return self._operator_paths[identity]

    def _find_operator_path(self, identity: Any) -> str | None:
        """Return the import path `module:name` of the callable `identity`, or None if it cannot be an operator.

        A path that the manifest uses is preferred, then the callable's own, then the shortest name that the project
        gives it. A callable of a test or a framework is no operator.
        """
        for known in self._known_paths:
            if known.partition(":")[0] in sys.modules and path_resolves_to(known, identity):
                return known
        if isinstance(identity, OpOverload | OpOverloadPacket):
            return self._find_custom_operator_path(identity)
        if path := _find_declared_path(identity):
            if self.is_framework_code(identity) or self._is_test_module(path.partition(":")[0]):
                return None
            return path
        is_shim = _get_module_name(identity).startswith("kernelgate.backends.")  # such as the one for `do_bench`
        if is_shim or self.is_test_code(identity):
            return None
        return min(self._find_global_names(identity), key=len, default=None)

    def _find_custom_operator_path(self, operator: Any) -> str | None:
        """Return `module:torch.ops.NAME` for a custom operator, with the module that registered it.

        Return None if that module is unknown, or is a test's.
        """
        packet = operator.overloadpacket if isinstance(operator, OpOverload) else operator
        module = self._importer.module_by_operator.get(qualified_name(packet))
        return f"{module}:torch.ops.{operator}" if module and not self._is_test_module(module) else None

    def _is_test_module(self, module: str) -> bool:
        """Return whether an imported module is the file that is being run, or is test code."""
        file = file_of(sys.modules.get(module))
        return file == self._caller_file or bool(file and is_test_code(self._importer.side.path_of(file) or ""))

    def _find_global_names(self, identity: Any) -> Iterator[str]:
        """Yield `module:name` for each global of the project's modules that is this very object, such as a partial."""
        for module, namespace in self._project_namespaces.items():
            yield from (f"{module}:{name}" for name, value in list(namespace.items()) if value is identity)

    @functools.cached_property
    def _project_namespaces(self) -> Mapping[str, Mapping[str, Any]]:
        """The globals of each imported module of the project that is not test code, by the module's name."""
        modules = [name for name, module in list(sys.modules.items()) if file_of(module)]
        packages = {name.partition(".")[0] for name in modules}
        project_packages = {package for package in packages if self.is_project_module(package)}
        namespaces = {}
        for name in modules:
            is_project_module = name.partition(".")[0] in project_packages or self._importer.is_own(name)
            if is_project_module and not self._is_test_module(name):
                namespaces[name] = vars(sys.modules[name])
        return namespaces


def path_resolves_to(path: str, identity: Any) -> bool:
    """Return whether importing the path `module:name` gives this very callable."""
    attributes = path.partition(":")[2]
    if attributes.startswith("torch.ops."):  # the module before the colon only registers the operator
        path = attributes.replace(".", ":", 1)
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError):
        return False
    return found is identity or (isinstance(found, MethodType) and found == identity)


def _find_declared_path(identity: Any) -> str | None:
    """Return `module:name` from a callable's own `__module__` and name, or None if that path does not lead to it."""
    owner = identity.__self__ if isinstance(identity, MethodType) else None
    if owner:
        names = [f"{getattr(owner, '__qualname__', '')}.{identity.__name__}"]
    else:
        names = [getattr(identity, "__qualname__", ""), getattr(identity, "__name__", "")]
    declared_module = _get_module_name(identity)
    modules = [declared_module]
    if declared_module.startswith("torch"):
        modules = [*_PUBLIC_TORCH_MODULES, declared_module]
    for module, name in itertools.product(modules, filter(None, names)):
        if module in sys.modules and path_resolves_to(f"{module}:{name}", identity):
            return f"{module}:{name}"
    return None


def _list_schema_arguments(callee: Any) -> list[str]:
    """Return the argument names in the schema of a `torch.ops` operator or of its first overload. Others have none."""
    if isinstance(callee, OpOverloadPacket):
        callee = getattr(callee, callee.overloads()[0])
    if isinstance(callee, OpOverload):
        return [argument.name for argument in schema_arguments(callee)]
    return []


def _is_autograd_apply(callee: Any) -> bool:
    """Return whether a callable is the `apply` method of a `torch.autograd.Function`."""
    owner = callee.__self__ if isinstance(callee, MethodType) else None
    return isinstance(owner, type) and issubclass(owner, torch.autograd.Function) and callee.__name__ == "apply"


def _get_module_name(callee: Any) -> str:
    """Return the name of the module that defines a callable, or a bound method's owner. The default is "builtins"."""
    defined = callee.__self__ if isinstance(callee, MethodType) else callee
    return str(getattr(defined, "__module__", None) or "builtins")
