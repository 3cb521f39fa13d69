"""Gives arguments and Python's own syntax the meaning that Triton's compiler gives them."""

import ast
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..older import type_named
from .journal import log

# The interpreter lends its own globals to every kernel, so the helpers are put there under this name.
_HELPERS = "_as_compiled"


def install(interpreter: Any) -> None:
    tl, convert, patch_tensor = interpreter.tl, interpreter._implicit_cvt, interpreter._patch_lang_tensor
    patch_core, transformer = interpreter._patch_lang_core, interpreter.FunctionRewriter.ast_transformer
    helpers, for_good = _Helpers(interpreter), interpreter._LangPatchScope()

    def converted(argument: Any) -> Any:
        if isinstance(argument, bool | float):
            return helpers.scalar(argument, tl.int1 if isinstance(argument, bool) else tl.float32)
        return convert(argument)

    def patched_tensor(tensor: type, scope: Any = for_good) -> None:
        patch_tensor(tensor, scope)
        # Triton 3.6 calls int() on an array of one element, which NumPy refuses from 2.4 on.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))
        scope.set_attr(tensor, "T", property(lambda self: tl.permute(self, (1, 0))))

    def patched_core(language: Any, scope: Any = for_good) -> None:
        patch_core(language, scope)
        scope.set_attr(language, "static_assert", _static_assert)

    interpreter._implicit_cvt = converted
    interpreter._patch_lang_tensor, interpreter._patch_lang_core = patched_tensor, patched_core
    setattr(interpreter, _HELPERS, helpers)
    interpreter.FunctionRewriter.ast_transformer = SimpleNamespace(
        visit=lambda tree: transformer.visit(_with_marks(_Rewriter().visit(tree)))
    )


def launch_of(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> tuple[dict[str, Any], Any]:
    """Give a launch's arguments by name, with scalars in their annotated types, and its grid as a tuple."""
    from triton.runtime import interpreter

    signature, types = _signature(kernel.fn)
    bound = signature.bind(*args, **{name: it for name, it in kwargs.items() if name in signature.parameters})
    bound.apply_defaults()
    named = dict(bound.arguments)
    sizes = tuple(map(operator.index, grid(dict(named)) if callable(grid) else grid))
    for name, dtype in types.items():
        if isinstance(named[name], int | float):
            named[name] = getattr(interpreter, _HELPERS).scalar(named[name], dtype)
    return named, sizes


@functools.cache
def _signature(function: Callable[..., Any]) -> tuple[inspect.Signature, dict[str, Any]]:
    """Give a kernel's signature, and the type of each parameter that is annotated as a scalar."""
    from triton.runtime.jit import KernelParam

    signature = inspect.signature(function)
    names = {name: KernelParam(0, it, False, False).annotation_type for name, it in signature.parameters.items()}
    types = {name: type_named(spelled) for name, spelled in names.items() if spelled}
    return signature, {name: dtype for name, dtype in types.items() if not dtype.is_ptr()}


def _static_assert(cond: Any, msg: str = "") -> None:
    from triton.compiler.errors import CompileTimeAssertionFailure

    if not cond:
        raise CompileTimeAssertionFailure(None, ast.Pass(), msg or "a static assertion failed")


class _Helpers:
    """What rewritten kernels call."""

    def __init__(self, interpreter: Any) -> None:
        self._interpreter, self._tl = interpreter, interpreter.tl

    @staticmethod
    def begin_statement(column: int) -> None:
        if log.statements is not None:
            kernel = sys._getframe(1)
            log.statements.add((kernel.f_code.co_filename, kernel.f_lineno, column))

    def scalar(self, value: float, dtype: Any) -> Any:
        if dtype.is_bf16():
            return self._interpreter.interpreter_semantic.scalar_constant(value, dtype)
        data = np.array([value]).astype(self._interpreter._get_np_dtype(dtype))
        return self._tl.tensor(self._interpreter.TensorHandle(data, dtype), dtype)

    def count(self, arg1: Any, arg2: Any = None, step: Any = None, **_: Any) -> Iterator[Any]:
        """Count in scalars of the bounds' type, where the interpreter would count in Python's integers."""
        bounds: list[Any] = [0, arg1] if arg2 is None else [arg1, arg2]
        bounds.append(1 if step is None else step)
        values = [operator.index(each) for each in bounds]
        is_wide = max(map(abs, values)) >= 2**31 or any(
            self._is_tensor(it) and it.dtype.primitive_bitwidth == 64 for it in bounds
        )
        return (self.scalar(index, self._tl.int64 if is_wide else self._tl.int32) for index in range(*values))

    def tensor(self, value: Any) -> Any:
        return self._interpreter.interpreter_semantic.to_tensor(value, False)

    def value(self, constant: Any) -> Any:
        """Unwrap a constant. The compiler wraps every one, and the interpreter only some."""
        return constant.value if self._is_tensor(constant) else getattr(constant, "value", constant)

    def logical(self, is_and: bool, *operands: Callable[[], Any]) -> Any:
        """Work out `and` or `or`: element by element on tensors, and cut short only by a constant."""
        tensors = []
        for operand in operands:
            if self._is_tensor(value := operand()):
                tensors.append(value if value.dtype.is_bool() else value != 0)
            elif bool(value) != is_and:
                return value
        return functools.reduce(operator.and_ if is_and else operator.or_, tensors) if tensors else value

    def negation(self, value: Any) -> Any:
        return value == 0 if self._is_tensor(value) else not value

    def extreme(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Make Python's `min` or `max` work element by element on tensors."""
        of_tensors = {min: self._tl.minimum, max: self._tl.maximum}.get(function)

        def call(*values: Any, **options: Any) -> Any:
            if of_tensors and any(map(self._is_tensor, values)):
                return functools.reduce(functools.partial(of_tensors, **options), values)
            return function(*values, **options)

        return call

    def _is_tensor(self, value: Any) -> bool:
        return isinstance(value, self._tl.tensor)


class _Rewriter(ast.NodeTransformer):
    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func).rpartition(".")[2] == "range":
            node.iter.func = _helper("count")
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple):
            node.value.elts = [it if isinstance(it, ast.Starred) else _call("tensor", it) for it in node.value.elts]
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        nothing = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
        operands = [ast.Lambda(nothing, value) for value in node.values]
        return ast.copy_location(_call("logical", ast.Constant(isinstance(node.op, ast.And)), *operands), node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return ast.copy_location(_call("negation", node.operand), node) if isinstance(node.op, ast.Not) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        is_unwrapping = node.attr == "value" and isinstance(node.ctx, ast.Load)
        return ast.copy_location(_call("value", node.value), node) if is_unwrapping else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in ("min", "max") and len(node.args) > 1:
            node.func = _call("extreme", node.func)
        return node


def _with_marks(tree: ast.Module) -> ast.Module:
    """Have each statement of a kernel say that it runs. Python's own tracing would slow the interpreter fourfold."""
    for node in list(ast.walk(tree))[1:]:
        for field in ("body", "orelse") if isinstance(node, ast.stmt) else ():
            marked: list[ast.stmt] = []
            for statement in getattr(node, field, []):
                mark = ast.Expr(_call("begin_statement", ast.Constant(statement.col_offset)))
                mark.lineno = mark.end_lineno = statement.lineno
                mark.col_offset = mark.end_col_offset = statement.col_offset
                marked += [mark, statement]
            if marked:
                setattr(node, field, marked)
    return tree


def _helper(name: str) -> ast.expr:
    return ast.Attribute(ast.Name(_HELPERS, ast.Load()), name, ast.Load())


def _call(name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(_helper(name), list(arguments), [])
