"""Says what a callable is: whose it is, by which path it can be imported, and what its arguments are called."""

import functools
import inspect
import itertools
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch

from ...harness.importing import Importer
from ...harness.sides import file_of
from ...records.adoption import is_test_code

# No operator is defined in these.
_PLATFORM = {"torch", "triton", "numpy", "pytest", "_pytest", "pluggy", "kernelgate", *sys.stdlib_module_names}
# Where a repository keeps packages that may be installed as a copy.
_SOURCE_FOLDERS = (".", "src", "python")


@dataclass(frozen=True)
class Callee:
    """A callable, less the object that it belongs to. That is passed as the first argument, to be copied like one."""

    # A function, or the class of a module.
    identity: Any
    function: Callable[..., Any]
    # Gives the arguments their names.
    declaration: Any
    owner: tuple[Any, ...] = ()

    @classmethod
    def of(cls, callee: Any) -> "Callee":
        if isinstance(callee, torch.nn.Module):
            return cls(type(callee), call_module, type(callee).forward, (callee,))
        if isinstance(callee, MethodType) and not isinstance(callee.__self__, type):
            return cls(callee.__func__, callee.__func__, callee.__func__, (callee.__self__,))
        if _is_apply(callee):
            function = callee.__self__
            takes_ctx = function.setup_context is torch.autograd.Function.setup_context
            return cls(callee, callee, functools.partial(function.forward, None) if takes_ctx else function.forward)
        return cls(callee, callee, callee)

    @property
    def name(self) -> str:
        named = self.identity.__self__ if _is_apply(self.identity) else self.identity
        return str(getattr(named, "__name__", type(named).__name__))

    def names_for(self, count: int) -> list[str]:
        """Name the first so many positional arguments."""
        names: list[str] = []
        with suppress(TypeError, ValueError):  # built-ins do not say
            parameters = inspect.signature(self.declaration).parameters.values()
            names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        names = _names_in_the_schema(self.identity) or names
        return [names[at] if at < len(names) else f"arg{at}" for at in range(count)]

    def left_at_their_defaults(self, arguments: Mapping[str, Any]) -> list[str]:
        """Name the optional parameters that a call does not pass, or passes as they would be anyway."""
        try:
            parameters = inspect.signature(self.declaration).parameters.values()
        except (TypeError, ValueError):
            return []
        names = []
        for parameter in parameters:
            value = arguments.get(parameter.name, parameter.default)
            is_plain = isinstance(value, int | float | str | None)
            if parameter.default is not parameter.empty and is_plain and value == parameter.default:
                names.append(parameter.name)
        return names


def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


class Directory:
    """The callables of one process. `known` are the paths by which a manifest already names its kernels."""

    def __init__(self, importer: Importer, known: Sequence[str], source: str) -> None:
        self._importer, self._known = importer, known
        self._source = str(importer.side.root / source)
        self._paths: dict[Any, str | None] = {}
        self._is_test_code: dict[str, bool] = {}

    def is_known(self, path: str) -> bool:
        return path in self._known

    def is_test_code(self, function: Any) -> bool:
        if not isinstance(function, FunctionType):
            return False
        if (file := function.__code__.co_filename) not in self._is_test_code:
            path = self._importer.side.path_of(file) if Path(file).is_absolute() else None
            self._is_test_code[file] = file == self._source or bool(path and is_test_code(path))
        return self._is_test_code[file]

    def is_own(self, module: str) -> bool:
        package, root = module.partition(".")[0], self._importer.side.root
        has_source = any((root / folder / package / "__init__.py").is_file() for folder in _SOURCE_FOLDERS)
        return self._importer.is_own(module) or has_source

    def import_folder(self, module: str) -> str:
        """Give the project's folder from which a module was imported. Empty if it came from elsewhere."""
        file, root = file_of(sys.modules.get(module)), self._importer.side.root
        if not file or not self._importer.side.path_of(file) or not Path(file).resolve().is_relative_to(root):
            return ""
        parts, names = Path(file).resolve().relative_to(root).with_suffix("").parts, tuple(module.split("."))
        if parts[-1] == "__init__":
            parts = parts[:-1]
        return Path(*parts[: -len(names)]).as_posix() if parts[-len(names) :] == names else ""

    def is_platform(self, thing: Any) -> bool:
        module = _module_of(thing)
        return module.partition(".")[0] in _PLATFORM and not (module in sys.modules and self._importer.is_own(module))

    def operator_path(self, identity: Any) -> str | None:
        """Give the import path of a callable that may be an operator."""
        if isinstance(identity, BuiltinFunctionType) and isinstance(
            identity.__self__, torch.Tensor | list | dict | str
        ):
            return None
        try:
            if identity not in self._paths:
                self._paths[identity] = self._find(identity)
        except TypeError:  # it cannot be hashed
            return None
        return self._paths[identity]

    def _find(self, identity: Any) -> str | None:
        for known in self._known:
            if known.partition(":")[0] in sys.modules and is_at(known, identity):
                return known
        if isinstance(identity, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return self._custom_operator_path(identity)
        if path := declared_path(identity):
            return None if self.is_platform(identity) or self._is_in_a_test(path.partition(":")[0]) else path
        if self.is_test_code(identity) or _module_of(identity).startswith("kernelgate.backends."):  # as `do_bench` is
            return None
        return min(self._bindings(identity), key=len, default=None)

    def _custom_operator_path(self, operator: Any) -> str | None:
        """Name one of `torch.ops`, which belongs to no module, by the module that registered it."""
        packet = operator.overloadpacket if isinstance(operator, torch._ops.OpOverload) else operator
        module = self._importer.registrars.get(packet._qualified_op_name)
        return f"{module}:torch.ops.{operator}" if module and not self._is_in_a_test(module) else None

    def _is_in_a_test(self, module: str) -> bool:
        file = file_of(sys.modules.get(module))
        return file == self._source or bool(file and is_test_code(self._importer.side.path_of(file) or ""))

    def _bindings(self, identity: Any) -> Iterator[str]:
        """Yield the names that the project's modules give to something which does not know its own."""
        for module, namespace in self._own_namespaces.items():
            yield from (f"{module}:{name}" for name, value in list(namespace.items()) if value is identity)

    @functools.cached_property
    def _own_namespaces(self) -> Mapping[str, Mapping[str, Any]]:
        modules = [name for name, module in list(sys.modules.items()) if file_of(module)]
        packages = {it for it in {name.partition(".")[0] for name in modules} if self.is_own(it)}
        own = (name for name in modules if name.partition(".")[0] in packages or self._importer.is_own(name))
        return {name: vars(sys.modules[name]) for name in own if not self._is_in_a_test(name)}


def declared_path(identity: Any) -> str | None:
    """Give the path that a function or a class says it has, if that leads back to it."""
    owner = identity.__self__ if isinstance(identity, MethodType) else None
    names = [getattr(identity, key, None) for key in ("__qualname__", "__name__")]
    names = [f"{getattr(owner, '__qualname__', '')}.{identity.__name__}"] if owner else names
    module = _module_of(identity)
    # torch defines much in private modules, and offers it in these.
    modules = ["torch", "torch.nn", "torch.nn.functional"] * module.startswith("torch") + [module]
    paths = (f"{module}:{name}" for module, name in itertools.product(modules, names) if module in sys.modules)
    return next((path for path in paths if is_at(path, identity)), None)


def is_at(path: str, identity: Any) -> bool:
    attributes = path.partition(":")[2]
    try:
        found = pkgutil.resolve_name(attributes.replace(".", ":", 1) if attributes.startswith("torch.ops.") else path)
    except (ImportError, AttributeError, ValueError):
        return False
    return found is identity or (isinstance(found, MethodType) and found == identity)


def _names_in_the_schema(callee: Any) -> list[str]:
    """Name the arguments of one of `torch.ops`, or of its first overload. Anything else has no schema."""
    if isinstance(callee, torch._ops.OpOverloadPacket):
        callee = getattr(callee, callee.overloads()[0])
    return [each.name for each in callee._schema.arguments] if isinstance(callee, torch._ops.OpOverload) else []


def _is_apply(callee: Any) -> bool:
    owner = callee.__self__ if isinstance(callee, MethodType) else None
    return isinstance(owner, type) and issubclass(owner, torch.autograd.Function) and callee.__name__ == "apply"


def _module_of(thing: Any) -> str:
    return str(getattr(thing.__self__ if isinstance(thing, MethodType) else thing, "__module__", None) or "builtins")
