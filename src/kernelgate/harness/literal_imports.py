"""Finds the calls of `importlib.import_module` that spell out a module of someone else's package.

Such a call reaches no more of the project than an import statement would. The name may pass through one *import
helper*: a function such as `has_version(package, version)`, which hands a parameter to `import_module` unchanged.
"""

import ast
import importlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, ModuleType

from .sites import find_definition

IMPORT_FUNCTION_NAME = "import_module"


@dataclass
class LiteralImports:
    """What one function imports by literal names, itself or through import helpers."""

    modules: set[str] = field(default_factory=set)
    helpers: list[FunctionType] = field(default_factory=list)
    # The names that it uses for such calls alone: `import_module`, or those of the helpers.
    names: set[str] = field(default_factory=set)


def find_literal_imports(function: FunctionType, names: set[str], is_own: Callable[[str], bool]) -> LiteralImports:
    """Return a function's imports of other packages by literal names. `names` are all that its code uses.

    `is_own` says whether a top-level package is the project's. If the function also uses `import_module` or a helper in
    any other way, none of the calls of that one count.
    """
    imports = LiteralImports()
    # Few functions import anything, and the others need not be parsed.
    has_helper = any(_mentions_import_function(function.__globals__.get(name)) for name in names)
    if not has_helper and IMPORT_FUNCTION_NAME not in names:
        return imports
    definition = find_definition(function.__code__)
    if not isinstance(definition, ast.FunctionDef):
        return imports

    for name, (callee, calls) in _find_names_only_called(function, definition).items():
        position = _find_module_parameter(callee)
        if position is None:
            continue
        modules = [_get_literal_argument(call, position) for call in calls]
        packages = [module.partition(".")[0] for module in modules]
        if all(package and not is_own(package) for package in packages):
            imports.modules.update(modules)
            imports.names.add(name)
            if callee is not importlib.import_module:
                imports.helpers.append(callee)
    return imports


def _find_module_parameter(function: FunctionType) -> int | None:
    """Return the position of the parameter that names the module which a function imports.

    Return None unless the function is `import_module` or an import helper.
    """
    if function is importlib.import_module:
        return 0
    definition = find_definition(function.__code__) if _mentions_import_function(function) else None
    if not isinstance(definition, ast.FunctionDef):
        return None
    parameters = [parameter.arg for parameter in (*definition.args.posonlyargs, *definition.args.args)]
    match _find_names_only_called(function, definition).get(IMPORT_FUNCTION_NAME):
        case importlib.import_module, [ast.Call(args=[ast.Name(id=name)], keywords=[])]:
            if name in parameters and _count_other_uses_than_reads(definition)[name] == 1:
                return parameters.index(name)
    return None


def _find_names_only_called(
    function: FunctionType, definition: ast.FunctionDef
) -> dict[str, tuple[FunctionType, list[ast.Call]]]:
    """Return each name that a function uses only to call some other function, with that function and the calls."""
    may_be_local = {*function.__code__.co_freevars, *_count_other_uses_than_reads(definition)}
    callees: dict[str, set[FunctionType]] = defaultdict(set)
    calls = defaultdict(list)
    for call in ast.walk(definition):
        match call:
            case ast.Call(func=ast.Name(id=name)) if name not in may_be_local:
                callee = function.__globals__.get(name)
            case ast.Call(func=ast.Attribute(value=ast.Name(id=owner), attr=name)) if owner not in may_be_local:
                module = function.__globals__.get(owner)
                callee = vars(module).get(name) if type(module) is ModuleType else None
            case _:
                continue
        if type(callee) is FunctionType:
            callees[name].add(callee)
            calls[name].append(call)

    uses = Counter(_list_identifiers(definition))
    return {
        name: (callees[name].pop(), calls[name])
        for name in calls
        if len(callees[name]) == 1 and len(calls[name]) == uses[name]
    }


def _get_literal_argument(call: ast.Call, position: int) -> str:
    """Return the string literal that a call passes at a position, or "" if it may pass anything else there."""
    arguments = call.args[: position + 1]
    if len(arguments) <= position or any(isinstance(argument, ast.Starred) for argument in arguments):
        return ""
    match arguments[position]:
        case ast.Constant(value=str(text)):
            return text
    return ""


def _mentions_import_function(value: object) -> bool:
    """Return whether a value is a function whose code names `import_module`."""
    return type(value) is FunctionType and IMPORT_FUNCTION_NAME in value.__code__.co_names


def _count_other_uses_than_reads(definition: ast.FunctionDef) -> Counter[str]:
    """Count, for each identifier, the places in a function that spell it and do not read it. Any may bind it."""
    variables = [node for node in ast.walk(definition) if isinstance(node, ast.Name)]
    reads = [variable.id for variable in variables if isinstance(variable.ctx, ast.Load)]
    return Counter(_list_identifiers(definition)) - Counter(reads)


def _list_identifiers(definition: ast.FunctionDef) -> Iterator[str]:
    """Yield every identifier in a function, whether of a variable, an attribute, a parameter or an import."""
    for node in ast.walk(definition):
        if isinstance(node, ast.Constant):
            continue
        for _, value in ast.iter_fields(node):
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, str):
                    yield from item.split(".")
