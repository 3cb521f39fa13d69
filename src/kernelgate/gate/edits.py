"""Reads a Python file as the functions and top-level statements that it is made of, and says which a change alters."""

import ast
import copy
import functools
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

_Def = ast.FunctionDef | ast.AsyncFunctionDef
# Decorators from these packages only wrap their function. Any other may register it somewhere.
_WRAPPERS = (
    "triton.",
    "gluon.",
    "functools.",
    "torch.compile",
    "torch.no_grad",
    "torch.amp.",
    "staticmethod",
    "property",
)
# A call of one of these only gives a value. Any other may be made for its effect, although its result is assigned.
_ONLY_COMPUTE = (
    *_WRAPPERS,
    *("tl.", "math.", "re.", "logging.getLogger(", "os.getenv(", "os.environ.get("),
    *(f"{name}(" for name in ("int", "float", "bool", "str", "tuple", "list", "dict", "set", "min", "max", "TypeVar")),
)


@dataclass(frozen=True)
class Import:
    # With its leading dots.
    module: str
    # Empty for a plain `import`.
    name: str
    bound_as: str


@dataclass(frozen=True)
class Part:
    """A function without the bodies of those inside it, or a top-level statement without any function's body."""

    # Its syntax, without positions and comments.
    shape: str
    # The names that it uses bare, and those that it may look up on something else, each with the name of that thing.
    names: frozenset[str]
    attributes: frozenset[tuple[str, str]]
    imports: frozenset[Import]
    # The lines by which the code of the functions in it is known at run time.
    lines: frozenset[int]
    # Of a statement: the names that it binds, and whether it may do more than that.
    binds: frozenset[str] = frozenset()
    has_effects: bool = False
    is_def: bool = False
    # Its decorators that may register it.
    registrations: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Source:
    statements: list[Part]
    # By qualified name. A name may be defined several times.
    functions: dict[str, list[Part]]

    @functools.cached_property
    def imports(self) -> set[Import]:
        return {each for statement in self.statements for each in statement.imports}


@dataclass(frozen=True)
class Edit:
    """What a change does to one file."""

    # The first lines of the functions that are new or different.
    lines: set[int] = field(default_factory=set)
    # The top-level names that may stand for something else now. Some did not exist before.
    names: set[str] = field(default_factory=set)
    new_names: set[str] = field(default_factory=set)
    # Whether it reaches beyond functions: to all that use a function of the file, or to all that import it.
    affects_users: bool = False
    affects_importers: bool = False
    added_imports: set[Import] = field(default_factory=set)
    removed_imports: set[Import] = field(default_factory=set)
    # Only comments and layout differ.
    is_cosmetic: bool = False


def compare(before: bytes, after: bytes) -> Edit:
    old, new = read(before), read(after)
    if not old or not new:
        return Edit(affects_users=True, affects_importers=True)
    lines = {
        line
        for name, parts in new.functions.items()
        if _shapes(parts) != _shapes(old.functions.get(name, []))
        for part in parts
        for line in part.lines
    }
    was, now = _bindings(old), _bindings(new)
    names = {name for name in was.keys() | now.keys() if _binding_shapes(was[name]) != _binding_shapes(now[name])}
    rebound = [part for name in names for part in (*was[name], *now[name]) if not part.is_def]
    lines |= {line for name in names for part in now[name] for line in part.lines}
    effects = [_shapes([part for part in source.statements if part.has_effects]) for source in (old, new)]
    unregisters = any(
        {it for part in parts for it in part.registrations} - {it for part in now[name] for it in part.registrations}
        for name, parts in list(was.items())
    )
    return Edit(
        lines,
        names,
        new_names={name for name in names if not was[name]},
        affects_users=bool(rebound) or not (lines or names),
        affects_importers=effects[0] != effects[1] or unregisters,
        added_imports=new.imports - old.imports,
        removed_imports=old.imports - new.imports,
        is_cosmetic=not lines and _shapes(old.statements) == _shapes(new.statements),
    )


@functools.lru_cache(maxsize=4096)
def read(text: bytes) -> Source | None:
    """Take a file apart. None if it is not valid Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
        functions = defaultdict(list)
        for name, node in _functions_in(tree, ""):
            functions[name].append(_part(node, keep_own_body=True))
        return Source(list(_statements(tree.body, [])), dict(functions))
    except (SyntaxError, ValueError, RecursionError):
        return None


def _shapes(parts: list[Part]) -> list[str]:
    return [part.shape for part in parts]


def _binding_shapes(parts: list[Part]) -> list[str]:
    """Leave out a function's header, a change to which is a change to the function."""
    return [part.shape.partition("\0")[0] if part.is_def else part.shape for part in parts]


def _bindings(source: Source) -> defaultdict[str, list[Part]]:
    parts = defaultdict(list)
    for part in source.statements:
        for name in part.binds:
            parts[name].append(part)
    return parts


def _functions_in(node: ast.AST, prefix: str) -> Iterator[tuple[str, ast.AST]]:
    for child in ast.iter_child_nodes(node):
        name = f"{prefix}.{child.name}" if isinstance(child, _Def | ast.ClassDef) else prefix
        if isinstance(child, _Def):
            yield name, child
        yield from _functions_in(child, name)


def _statements(body: list[ast.stmt], conditions: list[ast.expr]) -> Iterator[Part]:
    """Yield each statement with the conditions that it stands under, and each name of an import on its own."""
    for node in body:
        match node:
            case ast.If(test=ast.Compare(left=ast.Name("__name__"), ops=[ast.Eq()])):
                yield from _statements(node.orelse, conditions)
            case ast.If():
                yield from _statements(node.body, [*conditions, node.test])
                yield from _statements(node.orelse, [*conditions, ast.UnaryOp(ast.Not(), node.test)])
            case ast.Try():
                yield from _statements([*node.body, *node.orelse, *node.finalbody], conditions)
                for handler in node.handlers:
                    yield from _statements(handler.body, [*conditions, handler.type or ast.Constant(None)])
            case ast.Import() | ast.ImportFrom():
                for alias in node.names:
                    single = copy.copy(node)
                    single.names = [alias]
                    yield _statement(single, conditions)
            case (
                ast.Pass()
                | ast.Expr(ast.Constant())
                | ast.Assign([ast.Name("__all__")])
                | ast.AugAssign(ast.Name("__all__"))
            ):
                pass
            case _:
                yield _statement(node, conditions)


def _statement(node: ast.stmt, conditions: list[ast.expr]) -> Part:
    part = _part(ast.Module([*(ast.Expr(test) for test in conditions), node], []), keep_own_body=False)
    stores = [
        each for each in ast.walk(_without_bodies(node)) if isinstance(getattr(each, "ctx", None), ast.Store | ast.Del)
    ]
    binds = {each.id for each in stores if isinstance(each, ast.Name)} | {each.bound_as for each in part.imports}
    only_binds = isinstance(node, ast.Import | ast.ImportFrom) or (
        isinstance(node, ast.Assign | ast.AnnAssign)
        and all(isinstance(each, ast.Name | ast.Tuple) for each in stores)
        and not (isinstance(node.value, ast.Call) and not ast.unparse(node.value).startswith(_ONLY_COMPUTE))
    )
    decorators: list[str] = []
    if isinstance(node, _Def | ast.ClassDef):
        binds, only_binds, decorators = {node.name}, True, [ast.unparse(each) for each in node.decorator_list]
    return replace(
        part,
        shape="".join(map(ast.dump, conditions)) + "\0" + part.shape,
        binds=frozenset(binds),
        has_effects=not only_binds or "*" in binds,
        is_def=isinstance(node, _Def),
        registrations=frozenset(each for each in decorators if not each.startswith(_WRAPPERS)),
    )


def _part(node: ast.AST, keep_own_body: bool) -> Part:
    bare = _without_bodies(node, keep_own_body)
    nodes = list(ast.walk(bare))
    attributes = {(_root_of(it), it.attr) for it in nodes if isinstance(it, ast.Attribute)}
    attributes |= {("", it.value) for it in nodes if isinstance(it, ast.Constant) and isinstance(it.value, str)}
    inside = [node] if keep_own_body else list(ast.walk(node))
    functions = [it for it in inside if isinstance(it, _Def | ast.Lambda)]
    return Part(
        ast.dump(bare),
        frozenset(it.id for it in nodes if isinstance(it, ast.Name)),
        frozenset(attributes),
        frozenset(each for it in nodes for each in _imports_of(it)),
        frozenset(start.lineno for it in functions for start in (it, *getattr(it, "decorator_list", [])[:1])),
    )


def _without_bodies(node: Any, keeps_own: bool = False) -> Any:
    """Copy a tree, leaving every function in it empty."""
    if isinstance(node, list):
        return [_without_bodies(each) for each in node]
    if not isinstance(node, ast.AST):
        return node
    is_emptied = isinstance(node, _Def) and not keeps_own
    fields: dict[str, Any] = {
        name: [] if is_emptied and name == "body" else _without_bodies(it) for name, it in ast.iter_fields(node)
    }
    return type(node)(**fields)


def _root_of(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _imports_of(node: ast.AST) -> list[Import]:
    if isinstance(node, ast.Import):
        return [Import(each.name, "", each.asname or each.name.partition(".")[0]) for each in node.names]
    if isinstance(node, ast.ImportFrom):
        return [Import("." * node.level + (node.module or ""), it.name, it.asname or it.name) for it in node.names]
    return []
