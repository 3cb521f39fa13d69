"""Rewrites code in memory, so that each call in it is first shown to a watcher. No file is touched.

`f(x)` becomes `HOOK.watched(f)(x)`, and `assert c` becomes `assert c or HOOK.forgives`.
"""

import ast
import builtins
import functools
import linecache
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any, Protocol

_HOOK = "_kernelgate_"


class Hook(Protocol):
    @property
    def forgives(self) -> bool:
        """Whether a false assertion is passed over."""

    def watched(self, callee: Any) -> Any: ...


class _Idle:
    """For the functions that rewritten code has defined, which may be called long after."""

    forgives = False

    def watched(self, callee: Any) -> Any:
        return callee


class _Rewriter(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        node.func = ast.Call(_of_the_hook("watched"), [node.func], [])
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.Assert:
        self.generic_visit(node)
        node.test = ast.BoolOp(ast.Or(), [node.test, _of_the_hook("forgives")])
        return node


class Rewriting:
    def __init__(self) -> None:
        self._originals: dict[FunctionType, CodeType] = {}

    @contextmanager
    def calling(self, hook: Hook) -> Iterator[None]:
        """Send the calls of rewritten code to a hook. Afterwards every function has its own code again."""
        setattr(builtins, _HOOK, hook)
        try:
            yield
        finally:
            setattr(builtins, _HOOK, _Idle())
            while self._originals:
                function, code = self._originals.popitem()
                function.__code__ = code

    def rewrite(self, function: FunctionType) -> None:
        """Give a function its rewritten code, if its source can be had."""
        code = function.__code__
        new = _functions_in(code.co_filename).get((code.co_qualname, code.co_firstlineno))
        if new and _HOOK not in code.co_names and new.co_freevars == code.co_freevars:
            self._originals.setdefault(function, code)
            function.__code__ = new


@functools.cache
def rewritten_module(file: str) -> CodeType:
    tree = _Rewriter().visit(ast.parse("".join(linecache.getlines(file)), file))
    return compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)


@functools.cache
def _functions_in(file: str) -> dict[tuple[str, int], CodeType | None]:
    """Index a file's rewritten functions. Two lambdas on one line cannot be told apart, so neither is given."""
    found: dict[tuple[str, int], CodeType | None] = {}
    pending = [rewritten_module(file)] if file.endswith(".py") else []
    while pending:
        key = (code := pending.pop()).co_qualname, code.co_firstlineno
        found[key] = None if key in found else code
        pending += [each for each in code.co_consts if isinstance(each, CodeType)]
    return found


def _of_the_hook(name: str) -> ast.Attribute:
    return ast.Attribute(ast.Name(_HOOK, ast.Load()), name, ast.Load())
