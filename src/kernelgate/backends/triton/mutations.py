"""Lists the small faults that can be planted in the source of a Triton function."""

import ast
import itertools
import re
from collections.abc import Iterator

from ...harness.sites import mask_of

_COMPARISONS = {ast.Lt: "<=", ast.LtE: "<", ast.Gt: ">=", ast.GtE: ">", ast.Eq: "!=", ast.NotEq: "=="}
_OPERATORS = {ast.Add: "-", ast.Sub: "+", ast.BitAnd: "|", ast.BitOr: "&", ast.Div: "*"}
_OPPOSITES = {"max": "min", "min": "max", "maximum": "minimum", "minimum": "maximum", "exp": "exp2", "exp2": "exp"}
# What is said to the compiler, and computes nothing.
_HINTS = re.compile(r"static_assert|static_print|device_assert|assume|multiple_of|max_contiguous|max_constancy")

# The bytes that are replaced, the line on which they begin, and what takes their place.
Edit = tuple[int, int, int, str]


def edits_of(source: str) -> list[Edit]:
    starts = [0, *itertools.accumulate(len(line) for line in source.encode().splitlines(keepends=True))]
    [function] = ast.parse(source).body
    assert isinstance(function, ast.FunctionDef)
    edits = set()
    for node, text in (each for statement in function.body for each in _changes(statement)):
        last = node.end_lineno or node.lineno
        # Later lines keep their numbers.
        text = f"({text}{chr(10) * (last - node.lineno)})" if isinstance(node, ast.expr) else text
        edits.add(
            (
                starts[node.lineno - 1] + node.col_offset,
                starts[last - 1] + (node.end_col_offset or 0),
                node.lineno,
                text,
            )
        )
    return sorted(edits)


def _changes(node: ast.AST) -> Iterator[tuple[ast.expr | ast.stmt, str]]:
    """Yield nodes with their replacements. A `while` keeps its test and a `range` its step, so that loops still end."""
    is_declared = isinstance(node, ast.AnnAssign) and "constexpr" in ast.unparse(node.annotation)
    is_hint = isinstance(node, ast.Expr) and _HINTS.search(ast.unparse(node).partition("(")[0])
    if is_declared or is_hint or isinstance(node, ast.Assert):
        return
    if isinstance(node, ast.expr | ast.stmt):
        yield from ((node, text) for text in _replacements(node))
    if isinstance(node, ast.Call) and (mask := mask_of(node)):
        yield mask, f"({ast.unparse(mask)}) | True"
    if isinstance(node, ast.For) and isinstance(node.iter, ast.Call) and node.iter.args:
        bounds = [ast.unparse(each) for each in node.iter.args]
        step = bounds[2] if len(bounds) > 2 else "1"
        yield (stop := node.iter.args[min(len(bounds) - 1, 1)]), f"({ast.unparse(stop)}) - ({step})"
    children = [*node.body] if isinstance(node, ast.While) else list(ast.iter_child_nodes(node))
    counters = (
        {it.id for it in ast.walk(node.test) if isinstance(it, ast.Name)} if isinstance(node, ast.While) else set()
    )
    for child in children:
        if not any(
            isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store) and it.id in counters for it in ast.walk(child)
        ):
            yield from _changes(child)


def _replacements(node: ast.expr | ast.stmt) -> Iterator[str]:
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
