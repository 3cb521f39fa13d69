"""Compares two versions of a Python file, to tell whether only comments, only function bodies, or more has changed."""

import ast
import hashlib
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from ..harness.sites import FunctionNode, first_line_number


@dataclass(frozen=True)
class PythonFileEdit:
    """What a change does to one Python file."""

    # Whether anything differs besides the bodies of functions, so that importing the file may do something else.
    changes_module: bool = False
    # Otherwise, all the lines that the changed functions take up in the new version.
    function_lines: frozenset[int] = frozenset()

    @property
    def is_cosmetic(self) -> bool:
        """Whether the two versions differ only in comments and layout."""
        return not self.changes_module and not self.function_lines


@dataclass(frozen=True)
class OutlinePart:
    """One outermost function of a Python file, or all the rest of the file."""

    # Of its syntax.
    digest: str
    # The lines on which the functions, lambdas and classes in it begin, in an order that only its syntax decides.
    definitions: list[int]


@dataclass(frozen=True)
class Outline:
    """Enough of a Python file to tell later what an edit has changed and moved, without keeping its source."""

    module: OutlinePart
    functions: list[OutlinePart]

    def follow_definitions(self, edited: "Outline") -> dict[int, set[int]]:
        """Map the first line of each unchanged definition to its line in a version with the same module digest.

        Definitions that shared a line may have several now.
        """
        moved = defaultdict(set)
        for old, new in zip([self.module, *self.functions], [edited.module, *edited.functions], strict=True):
            if old.digest == new.digest:
                for old_line, new_line in zip(old.definitions, new.definitions, strict=True):
                    moved[old_line].add(new_line)
        return dict(moved)


@dataclass(frozen=True)
class _FunctionBody:
    """The dumped syntax tree of one outermost function, and the lines that the function takes up."""

    syntax: str
    lines: range


def compare_versions(before: bytes, after: bytes) -> PythonFileEdit:
    """Compare the source of a Python file `before` and `after` an edit, and return a record of what changed.

    If anything outside function bodies differs, or a version cannot be parsed, it says that the whole module changed.
    Otherwise it has the line numbers of the changed functions. Comments and layout do not count.
    """
    try:
        old_module, old_bodies = _split_module(before)
        new_module, new_bodies = _split_module(after)
    except (SyntaxError, ValueError, RecursionError):
        return PythonFileEdit(changes_module=True)
    if old_module != new_module:
        return PythonFileEdit(changes_module=True)
    lines: set[int] = set()
    for old, new in zip(old_bodies, new_bodies, strict=True):
        if old.syntax != new.syntax:
            lines.update(new.lines)
    return PythonFileEdit(function_lines=frozenset(lines))


def function_spans(text: bytes) -> list[range]:
    """Return the range of lines of each outermost function in a Python file, or none if it cannot be parsed."""
    try:
        return [body.lines for body in _split_module(text)[1]]
    except (SyntaxError, ValueError, RecursionError):
        return []


def list_altered_functions(before: bytes, after: bytes) -> list[range]:
    """Return the line ranges of the outermost functions in the new version of a file that an edit adds or rewrites.

    If the edit also alters or removes a statement outside the functions, such as a constant, all of them are returned.
    """
    try:
        old_bodies, new_bodies = _split_module(before)[1], _split_module(after)[1]
        only_adds = {*_dump_other_statements(_parse(before))} <= {*_dump_other_statements(_parse(after))}
    except (SyntaxError, ValueError, RecursionError):
        return function_spans(after)
    kept = {body.syntax for body in old_bodies} if only_adds else set()
    return [body.lines for body in new_bodies if body.syntax not in kept]


def syntax_digest(text: bytes, functions: Collection[int] | None) -> str:
    """Return a digest of the Python source `text` that ignores its comments and layout.

    Module-level code always counts. `functions` has the indices, in file order, of the outermost functions whose bodies
    count too, or is None for all of them.
    """
    try:
        module, bodies = _split_module(text)
    except (SyntaxError, ValueError, RecursionError):
        return _digest(text)
    kept = [body.syntax for index, body in enumerate(bodies) if functions is None or index in functions]
    return _digest(repr((module, kept)).encode())


def outline_source(text: bytes) -> Outline:
    """Return the outline of a Python file. One that cannot be parsed has no functions, and all its bytes count."""
    try:
        module, bodies = _split_module(text)
        lines = list(_find_definition_lines(_parse(text)))
    except (SyntaxError, ValueError, RecursionError):
        return Outline(OutlinePart(_digest(text), []), [])
    functions = [
        OutlinePart(_digest(body.syntax.encode()), [line for line in lines if line in body.lines]) for body in bodies
    ]
    in_functions = {line for function in functions for line in function.definitions}
    outside = [line for line in lines if line not in in_functions]
    return Outline(OutlinePart(_digest(module.encode()), outside), functions)


def _find_definition_lines(module: ast.Module) -> Iterator[int]:
    """Yield the lines on which the code of a function, lambda or class may begin: its keyword's and decorators'."""
    for node in ast.walk(module):
        if isinstance(node, FunctionNode | ast.ClassDef | ast.Lambda):
            yield node.lineno
            yield from (decorator.lineno for decorator in getattr(node, "decorator_list", []))


def _digest(data: bytes) -> str:
    """Return a short SHA-256 digest of some bytes."""
    return hashlib.sha256(data).hexdigest()[:24]


def _parse(text: bytes) -> ast.Module:
    """Return the syntax tree of a Python file, without showing the warnings that its source deserves."""
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text)


def _dump_other_statements(scope: ast.Module | ast.ClassDef) -> Iterator[str]:
    """Yield the dumped syntax of each statement of a module and its classes that is no function and no docstring.

    An import yields each of its names by itself, so that one more name alters none of the others.
    """
    statements = scope.body if ast.get_docstring(scope) is None else scope.body[1:]
    for statement in statements:
        if isinstance(statement, ast.ClassDef):
            yield from _dump_other_statements(statement)
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(statement, 'module', '')} {ast.dump(name)}" for name in statement.names)
        elif not isinstance(statement, FunctionNode):
            yield ast.dump(statement)


def _split_module(text: bytes) -> tuple[str, list[_FunctionBody]]:
    """Split a Python file into the dumped syntax that importing it evaluates, and the bodies of its functions.

    Decorators, signatures and docstrings stay with the module: they take effect without a call of their function.
    """
    module = _parse(text)
    bodies = []
    for function in list(_find_outermost_functions(module)):
        last_line = function.end_lineno or function.lineno
        bodies.append(_FunctionBody(ast.dump(function), range(first_line_number(function), last_line + 1)))
        function.body = function.body[:1] if ast.get_docstring(function) is not None else []
        if _is_plain_triton_kernel(function):
            function.decorator_list = []
            function.args = ast.arguments([], [], None, [], [], None, [])
    return ast.dump(module), bodies


def _find_outermost_functions(node: ast.AST) -> Iterator[FunctionNode]:
    """Yield the functions and methods below a syntax node that are not nested in another function."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, FunctionNode):
            yield child
        else:
            yield from _find_outermost_functions(child)


def _is_plain_triton_kernel(function: FunctionNode) -> bool:
    """Return whether a function is decorated, and its decorators and defaults call nothing but Triton.

    The configs and arguments of such a kernel concern only its own launches, and not its module's import.
    """
    if not function.decorator_list:
        return False
    callees = list(function.decorator_list)
    for part in (*function.decorator_list, function.args):
        for node in ast.walk(part):
            if isinstance(node, ast.NamedExpr):
                return False
            if isinstance(node, ast.Call):
                callees.append(node.func)
    return all(ast.unparse(callee).startswith("triton.") for callee in callees)
