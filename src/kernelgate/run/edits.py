"""Compares two versions of a Python file: is its syntax tree the same, do only functions differ, or does more?"""

import ast
import hashlib
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass

_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Edit:
    """What a change does to one Python file."""

    # Whether anything differs besides the bodies of functions, so that importing the file may do something else.
    changes_module: bool = False
    # Otherwise, all the lines that the changed functions take up in the new version.
    function_lines: frozenset[int] = frozenset()

    @property
    def is_cosmetic(self) -> bool:
        """Whether only comments and layout differ."""
        return not self.changes_module and not self.function_lines


@dataclass(frozen=True)
class _Body:
    syntax: str
    lines: range


def compare(before: bytes, after: bytes) -> Edit:
    try:
        old_module, old_bodies = _split(before)
        new_module, new_bodies = _split(after)
    except (SyntaxError, ValueError, RecursionError):
        return Edit(changes_module=True)
    if old_module != new_module:
        return Edit(changes_module=True)
    lines: set[int] = set()
    for old, new in zip(old_bodies, new_bodies, strict=True):
        if old.syntax != new.syntax:
            lines.update(new.lines)
    return Edit(function_lines=frozenset(lines))


def function_spans(text: bytes) -> list[range]:
    """Give the lines of each outermost function. A file that cannot be parsed has none."""
    try:
        return [body.lines for body in _split(text)[1]]
    except (SyntaxError, ValueError, RecursionError):
        return []


def syntax_digest(text: bytes, functions: Collection[int] | None) -> str:
    """Digest a file without its comments and layout. Of its `function_spans`, only those at these places count."""
    try:
        module, bodies = _split(text)
    except (SyntaxError, ValueError, RecursionError):
        return hashlib.sha256(text).hexdigest()
    kept = [body.syntax for place, body in enumerate(bodies) if functions is None or place in functions]
    return hashlib.sha256(repr((module, kept)).encode()).hexdigest()


def _split(text: bytes) -> tuple[str, list[_Body]]:
    """Split a file into what importing it evaluates, and the bodies of its functions.

    Decorators, signatures and docstrings stay with the module: they take effect without a call of their function.
    """
    with warnings.catch_warnings(action="ignore"):
        module = ast.parse(text)
    bodies = []
    for function in list(_outermost_functions(module)):
        first_line = min(node.lineno for node in (function, *function.decorator_list))
        last_line = function.end_lineno or function.lineno
        bodies.append(_Body(ast.dump(function), range(first_line, last_line + 1)))
        function.body = function.body[:1] if ast.get_docstring(function) is not None else []
        if _is_plain_triton_kernel(function):
            function.decorator_list = []
            function.args = ast.arguments([], [], None, [], [], None, [])
    return ast.dump(module), bodies


def _outermost_functions(node: ast.AST) -> Iterator[_Function]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Function):
            yield child
        else:
            yield from _outermost_functions(child)


def _is_plain_triton_kernel(function: _Function) -> bool:
    """Whether a function's header calls only Triton, so that its configs and arguments concern only its launches."""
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
