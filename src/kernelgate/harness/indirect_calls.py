"""Tells from a file's source whether some of its code may call functions that it does not name.

Following names, as `references.py` does, cannot show all that such code reaches.
"""

import ast
import re
from collections.abc import Callable, Collection, Iterator

from .call_graph import walk
from .sites import FunctionNode, first_line_number

# These are matched against full dotted names, whatever a file imports them as. `multiprocessing` is not among them,
# since the function that a child process runs must be named.
_INDIRECT_IN_LIBRARY = re.compile(r"torch\.ops")
_INDIRECT_IN_TEST = re.compile(
    r"torch\.ops|os\.(system|popen)|(builtins\.)?(getattr|vars|globals|eval|exec|__import__)"
    r"|(importlib|pkgutil|runpy|subprocess|inspect)(\..*)?|.*\.(getfixturevalue|importorskip)"
)
# Each takes a module's name first.
_MODULE_FINDERS = ("pytest.importorskip", "importlib.import_module", "importlib.util.find_spec")


def find_indirect_call(
    source: bytes, reached_lines: Collection[int], is_test: bool, is_own_package: Callable[[str], bool]
) -> str | None:
    """Return a name, such as `getattr`, through which a file may call code that it does not name, or None.

    Its top level is searched, and the functions that may run, whose first lines are `reached_lines`. In test code, any
    use of reflection or of a subprocess counts. `is_own_package` says whether a top-level package is the project's.
    """
    module = ast.parse(source)
    full_names = dict(_list_imported_names(module))

    def get_full_name(node: ast.AST) -> str:
        """Return the dotted name that a node spells, with its first part as it was before any `import ... as`."""
        if isinstance(node, ast.Name):
            return full_names.get(node.id, node.id)
        if isinstance(node, ast.Attribute):
            return f"{get_full_name(node.value)}.{node.attr}"
        return ""

    def list_children(node: ast.AST) -> list[ast.AST]:
        """Return the nodes below this one, except those that cannot lead to unnamed code of the project."""
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, FunctionNode) and first_line_number(node) not in reached_lines:
            return [child for child in children if child not in node.body]
        if isinstance(node, ast.Call) and _spells_out_its_target(node, get_full_name, is_own_package):
            children.remove(node.func)
        return children

    roots: list[ast.AST] = [module]
    names = {get_full_name(node) for node in walk(roots, list_children)}
    names.update(name for alias, name in _list_imported_names(module) if alias == "*")
    indirect = _INDIRECT_IN_TEST if is_test else _INDIRECT_IN_LIBRARY
    return max(filter(indirect.fullmatch, sorted(names)), key=len, default=None)  # the longest says the most


def _list_imported_names(module: ast.Module) -> Iterator[tuple[str, str]]:
    """Yield each name that an import anywhere in a module binds to something of another name, with that full name."""
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            yield from ((alias.asname, alias.name) for alias in node.names if alias.asname)
        elif isinstance(node, ast.ImportFrom):
            yield from ((alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names)


def _spells_out_its_target(
    call: ast.Call, get_full_name: Callable[[ast.AST], str], is_own_package: Callable[[str], bool]
) -> bool:
    """Return whether a reflective call shows what it reaches: a literal attribute, or part of another package."""
    match get_full_name(call.func), call.args:
        case "getattr", [_, ast.Constant(), *_]:
            return True
        case "getattr", [owner, *_]:  # the usual way to pick a dtype, or a device's module
            return get_full_name(owner) == "torch"
        case function, [ast.Constant(value=str(module)), *_] if function in _MODULE_FINDERS:
            return not is_own_package(module.partition(".")[0]) and not module.startswith(".")
    return False
