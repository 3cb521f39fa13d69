"""Lists the small edits that turn the source of a Triton function into a faulty mutant."""

import ast
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from ...harness.sites import find_mask

_COMPARISONS = {ast.Lt: "<=", ast.LtE: "<", ast.Gt: ">=", ast.GtE: ">", ast.Eq: "!=", ast.NotEq: "=="}
_OPERATORS = {ast.Add: "-", ast.Sub: "+", ast.BitAnd: "|", ast.BitOr: "&", ast.Div: "*"}
_OPPOSITES = {"max": "min", "min": "max", "maximum": "minimum", "minimum": "maximum", "exp": "exp2", "exp2": "exp"}
# Calls that only tell the compiler something, and compute nothing.
_HINTS = re.compile(r"static_assert|static_print|device_assert|assume|multiple_of|max_contiguous|max_constancy")


class SourceEdit(NamedTuple):
    """A replacement of a range of bytes in a function's source."""

    start: int
    end: int
    # The line on which the range begins, counted from the function's first.
    line: int
    text: str


def list_edits(source: str) -> list[SourceEdit]:
    """Return each edit that puts one fault into a Triton function's source, in the order of the source."""
    line_starts = [0, *itertools.accumulate(len(line) for line in source.encode().splitlines(keepends=True))]
    [function] = ast.parse(source).body
    assert isinstance(function, ast.FunctionDef)
    edits = set()
    for statement in function.body:
        for node, text in _find_replacements(statement):
            edits.add(_make_edit(node, text, line_starts))
    return sorted(edits)


def _make_edit(node: ast.expr | ast.stmt, text: str, line_starts: list[int]) -> SourceEdit:
    """Return the byte range and new text that replace an AST node by `text`, keeping later lines' numbers.

    `line_starts` holds the byte offset of each line of the source.
    """
    last_line = node.end_lineno or node.lineno
    if isinstance(node, ast.expr):
        padding = "\n" * (last_line - node.lineno)
        text = f"({text}{padding})"
    start = line_starts[node.lineno - 1] + node.col_offset
    end = line_starts[last_line - 1] + (node.end_col_offset or 0)
    return SourceEdit(start, end, node.lineno, text)


def _find_replacements(node: ast.AST) -> Iterator[tuple[ast.expr | ast.stmt, str]]:
    """Yield (AST node, faulty source to replace it by) for each bug that mutation testing can plant under `node`.

    A `while` keeps its test and a `range` its step, so that loops still end.
    """
    if _is_exempt(node):
        return
    if isinstance(node, ast.expr | ast.stmt):
        for text in _faulty_versions(node):
            yield node, text
    mask = find_mask(node) if isinstance(node, ast.Call) else None
    if mask:
        yield mask, f"({ast.unparse(mask)}) | True"
    if isinstance(node, ast.For) and isinstance(node.iter, ast.Call) and node.iter.args:
        yield _drop_last_iteration(node.iter.args)
    for child in _mutable_children(node):
        yield from _find_replacements(child)


def _is_exempt(node: ast.AST) -> bool:
    """Return whether a node is never mutated: a constexpr's declaration, a hint to the compiler or an assertion."""
    if isinstance(node, ast.AnnAssign):
        return "constexpr" in ast.unparse(node.annotation)
    if isinstance(node, ast.Expr):
        return bool(_HINTS.search(ast.unparse(node).partition("(")[0]))
    return isinstance(node, ast.Assert)


def _drop_last_iteration(range_args: list[ast.expr]) -> tuple[ast.expr, str]:
    """Return the AST node of a `range`'s stop, and replacement source that makes the loop miss its last iteration."""
    stop = range_args[0] if len(range_args) == 1 else range_args[1]
    step = ast.unparse(range_args[2]) if len(range_args) > 2 else "1"
    return stop, f"({ast.unparse(stop)}) - ({step})"


def _mutable_children(node: ast.AST) -> list[ast.AST]:
    """Return the children of an AST node in which mutation testing may plant a fault without making a loop endless.

    That leaves out a `while` loop's test, and the statements of its body that assign to a variable in that test.
    """
    if not isinstance(node, ast.While):
        return list(ast.iter_child_nodes(node))
    tested = {name.id for name in _names_in(node.test)}
    children: list[ast.AST] = []
    for statement in node.body:
        assigned = {name.id for name in _names_in(statement) if isinstance(name.ctx, ast.Store)}
        if assigned.isdisjoint(tested):
            children.append(statement)
    return children


def _names_in(tree: ast.AST) -> list[ast.Name]:
    """Return all the `ast.Name` nodes in a syntax tree."""
    return [node for node in ast.walk(tree) if isinstance(node, ast.Name)]


def _faulty_versions(node: ast.expr | ast.stmt) -> Iterator[str]:
    """Yield the source of a faulty version of one node, such as `<=` for `<`, if the node has one."""
    match node:
        case ast.Compare(left, [operator], [right]) if type(operator) in _COMPARISONS:
            yield f"({ast.unparse(left)}) {_COMPARISONS[type(operator)]} ({ast.unparse(right)})"
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            yield f"({ast.unparse(left)}) {_OPERATORS[type(operator)]} ({ast.unparse(right)})"
        case ast.BinOp(left, ast.Mult(), _):
            yield ast.unparse(left)
        case ast.AugAssign(target, ast.Add(), value) if node.lineno == node.end_lineno:
            yield f"{ast.unparse(target)} -= {ast.unparse(value)}"
        case ast.UnaryOp(ast.USub(), operand) if not isinstance(operand, ast.Constant):
            yield ast.unparse(operand)
        case ast.Call(ast.Name("float"), [ast.Constant("-inf")]):
            yield "0.0"
        case ast.Call(ast.Attribute(owner, "to"), [dtype]) if ast.unparse(dtype).endswith(".float32"):
            wide = ast.unparse(dtype)
            yield f"({ast.unparse(owner)}).to({wide.replace('float32', 'bfloat16')}).to({wide})"
        case ast.Call(ast.Attribute(owner, name)) if name in _OPPOSITES:
            yield ast.unparse(ast.Call(ast.Attribute(owner, _OPPOSITES[name]), node.args, node.keywords))
