"""Finds the lines of a source file that demand CUDA, as against those that ask about it to choose a path."""

import ast
import functools
import linecache
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple


class Demands(NamedTuple):
    """The lines of a file that demand CUDA and can be told yes, and those that raise where they cannot."""

    met: set[int]
    raising: set[int]


@functools.cache
def demands_in(file: str) -> Demands:
    source, demands = "".join(linecache.getlines(file)), Demands(set(), set())
    with suppress(SyntaxError):  # the file has changed since its import
        module = ast.parse(source)
        for use in _taking_cuda_for_granted(module) if "triton" in source else ():
            demands.met.update(_lines(use))
        for test, must_hold, failure in _conditions(module):
            for question in _asking_for_cuda(test, must_hold):
                if isinstance(question, ast.Attribute) and "triton" in source:
                    demands.met.update(_lines(question))
                else:
                    demands.raising.update(_lines(failure))
    return demands


def _taking_cuda_for_granted(module: ast.Module) -> Iterator[ast.expr]:
    """Yield the calls whose answer is used at once: an accelerator's attribute, or a count of devices that is kept."""
    for node in ast.walk(module):
        if isinstance(node, ast.Attribute | ast.Assign) and isinstance(call := node.value, ast.Call):
            wanted = "current_accelerator" if isinstance(node, ast.Attribute) else "device_count"
            yield from [call] if getattr(call.func, "attr", None) == wanted else []


def _conditions(module: ast.Module) -> Iterator[tuple[ast.expr, bool, ast.stmt]]:
    """Yield each test that guards an exception, the value that avoids it, and the statement that raises."""
    for node in ast.walk(module):
        if isinstance(node, ast.Assert):
            yield node.test, True, node
        elif isinstance(node, ast.If):
            for must_hold, branch in ((False, node.body), (True, node.orelse)):
                if branch and isinstance(branch[-1], ast.Raise):
                    yield node.test, must_hold, branch[-1]


def _asking_for_cuda(test: ast.AST, must_hold: bool) -> Iterator[ast.expr]:
    if isinstance(test, ast.Attribute) and ast.unparse(test).endswith((".is_cuda", "cuda.is_available")):
        yield from [test] if must_hold else []
    elif isinstance(test, ast.Compare) and "'cuda'" in ast.unparse(test):
        yield from [test] if must_hold == isinstance(test.ops[0], ast.Eq | ast.In) else []
    else:
        is_negated = isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not)
        for part in ast.iter_child_nodes(test):
            yield from _asking_for_cuda(part, must_hold != is_negated)


def _lines(node: ast.expr | ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
