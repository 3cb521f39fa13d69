"""Reads a source file for what a call can reach in it, and for the values that it tests."""

import ast
import functools
import linecache
from collections.abc import Iterator
from dataclasses import dataclass

Function = ast.FunctionDef | ast.AsyncFunctionDef
# The place of the mask among each memory operation's arguments.
_MASKS = {"load": 1, "store": 2, **{f"atomic_{name}": 2 for name in ("add", "max", "min", "and", "or", "xor", "xchg")}}


@dataclass(frozen=True)
class Source:
    lines: list[str]
    module: ast.Module
    functions: list[Function]
    # The innermost statement on each line.
    statements: dict[int, ast.stmt]

    def function_at(self, line: int) -> Function | None:
        return next((it for it in reversed(self.functions) if it.lineno <= line <= (it.end_lineno or 0)), None)


@functools.cache
def source_of(file: str) -> Source:
    lines = linecache.getlines(file)
    module = ast.parse("".join(lines))
    nodes = [node for node in ast.walk(module) if isinstance(node, ast.stmt)]  # the outer ones come first
    statements = {line: node for node in nodes for line in range(node.lineno, (node.end_lineno or 0) + 1)}
    return Source(lines, module, [node for node in nodes if isinstance(node, Function)], statements)


def is_kernel(function: Function) -> bool:
    return any(ast.unparse(each).partition("(")[0].endswith("jit") for each in function.decorator_list)


def sites_in(function: Function) -> Iterator[tuple[int, str]]:
    """Yield each statement's line with each thing that there is to reach on it."""
    for statement in _statements(function.body):
        yield statement.lineno, "line"
        has_own_lines = (
            isinstance(statement, ast.If | ast.For | ast.While) and statement.body[0].lineno > statement.lineno
        )
        if isinstance(statement, ast.If) and has_own_lines:
            yield from ((statement.lineno, side) for side in ("true", "false"))
        elif has_own_lines:
            yield statement.lineno, "second turn"
        parts = [part for part in ast.iter_child_nodes(statement) if isinstance(part, ast.expr) and is_kernel(function)]
        for call in (node for part in parts for node in ast.walk(part) if isinstance(node, ast.Call)):
            if getattr(call.func, "attr", None) == "where":
                yield from ((statement.lineno, side) for side in ("where true", "where false"))
            elif mask_of(call):
                yield statement.lineno, "mask false"


def mask_of(call: ast.Call) -> ast.expr | None:
    """Give the mask of a load, a store or an atomic operation."""
    if (
        (at := _MASKS.get(getattr(call.func, "attr", ""))) is None
        or not call.args
        or isinstance(call.args[0], ast.List)
    ):
        return None
    mask = next((it.value for it in call.keywords if it.arg == "mask"), call.args[at] if len(call.args) > at else None)
    return None if isinstance(mask, ast.Constant) else mask


def names_in(function: Function) -> set[str]:
    return {getattr(node, "id", None) or getattr(node, "attr", "") for node in ast.walk(function)}


def numbers_in(function: Function, source: Source) -> set[int]:
    """Give the whole numbers in a function, and in the module's constants that it names."""
    names = names_in(function)
    constants = [it for it in source.module.body if isinstance(it, ast.Assign) and ast.unparse(it.targets[0]) in names]
    nodes = (node for root in (function, *constants) for node in ast.walk(root))
    return {node.value for node in nodes if isinstance(node, ast.Constant) and type(node.value) is int}


def tested_in(function: Function) -> Iterator[tuple[str, int | float | str]]:
    """Yield the first name in each comparison, in lower case, with each constant that it is compared with."""
    for node in ast.walk(function):
        parts = list(ast.walk(node)) if isinstance(node, ast.Compare) else []
        names = [
            getattr(it, "id", None) or getattr(it, "attr", "")
            for it in parts
            if isinstance(it, ast.Name | ast.Attribute)
        ]
        values = [it.value for it in parts if isinstance(it, ast.Constant) and isinstance(it.value, int | float | str)]
        yield from ((name.lower(), it) for name in names[:1] for it in values if isinstance(it, str) or abs(it) < 2**31)


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        if not is_text and not isinstance(statement, ast.Global | ast.Nonlocal | ast.Try):
            yield statement
        if not isinstance(statement, Function | ast.ClassDef):
            yield from _statements([it for it in ast.iter_child_nodes(statement) if isinstance(it, ast.stmt)])
