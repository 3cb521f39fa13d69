"""Rewrites Python code in memory, so that each call and each failed assertion goes to a hook. No file is touched.

`f(x)` becomes `HOOK.wrap_callee(f)(x)`, and `assert c` becomes `assert c or HOOK.on_failed_assertion()`.
"""

import ast
import builtins
import functools
import linecache
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any, Protocol

# The hook's name among the builtins.
_HOOK_NAME = "_kernelgate_"


class CallHook(Protocol):
    """What rewritten code calls."""

    def wrap_callee(self, callee: Any) -> Any:
        """Return the callable to run in place of `callee`. Instrumented code runs `f(x)` as `wrap_callee(f)(x)`."""

    def on_failed_assertion(self) -> bool:
        """Return whether instrumented code is to go on past an `assert` whose condition is false, and not raise."""


class _PassThroughHook:
    """The hook while nothing is watched. Functions that rewritten code has defined may be called long after."""

    def wrap_callee(self, callee: Any) -> Any:
        """Return the callee unchanged."""
        return callee

    def on_failed_assertion(self) -> bool:
        """Return False, so that the assertion fails as usual."""
        return False


class _HookInserter(ast.NodeTransformer):
    """Routes the calls and assertions of a syntax tree through the hook."""

    def visit_Call(self, node: ast.Call) -> ast.Call:
        """Turn `f(x)` into `HOOK.wrap_callee(f)(x)`."""
        self.generic_visit(node)
        node.func = _build_hook_call("wrap_callee", node.func)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.Assert:
        """Turn `assert c` into `assert c or HOOK.on_failed_assertion()`."""
        self.generic_visit(node)
        node.test = ast.BoolOp(ast.Or(), [node.test, _build_hook_call("on_failed_assertion")])
        return node


class FunctionRewriter:
    """Swaps the code of live functions for rewritten code, and restores it."""

    def __init__(self) -> None:
        self._original_code: dict[FunctionType, CodeType] = {}

    @contextmanager
    def install_hook(self, hook: CallHook) -> Iterator[None]:
        """Inside the block, send the calls and failed assertions of instrumented functions to `hook`.

        Afterwards, every function that `rewrite` has instrumented gets its original code back.
        """
        setattr(builtins, _HOOK_NAME, hook)
        try:
            yield
        finally:
            setattr(builtins, _HOOK_NAME, _PassThroughHook())
            while self._original_code:
                function, code = self._original_code.popitem()
                function.__code__ = code

    def rewrite(self, function: FunctionType) -> None:
        """Instrument a function in place, so that its calls and failed assertions go through the installed hook.

        Do nothing if its source cannot be found.
        """
        code = function.__code__
        rewritten = _index_rewritten_functions(code.co_filename).get((code.co_qualname, code.co_firstlineno))
        if rewritten and _HOOK_NAME not in code.co_names and rewritten.co_freevars == code.co_freevars:
            self._original_code.setdefault(function, code)
            function.__code__ = rewritten


@functools.cache
def compile_rewritten_module(file: str) -> CodeType:
    """Compile a source file, with its calls and assertions routed through the hook."""
    tree = _HookInserter().visit(ast.parse("".join(linecache.getlines(file)), file))
    return compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)


@functools.cache
def _index_rewritten_functions(file: str) -> dict[tuple[str, int], CodeType | None]:
    """Compile a file with its calls and assertions instrumented, and return its code objects by (name, first line).

    The names are qualified. Two lambdas on one line cannot be told apart, so their key maps to None.
    """
    index: dict[tuple[str, int], CodeType | None] = {}
    pending = [compile_rewritten_module(file)] if file.endswith(".py") else []
    while pending:
        code = pending.pop()
        key = (code.co_qualname, code.co_firstlineno)
        index[key] = None if key in index else code
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return index


def _build_hook_call(method: str, *arguments: ast.expr) -> ast.Call:
    """Return the syntax tree of `HOOK.method(*arguments)`."""
    return ast.Call(ast.Attribute(ast.Name(_HOOK_NAME, ast.Load()), method, ast.Load()), list(arguments), [])
