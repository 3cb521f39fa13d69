"""Makes the interpreter give a kernel's arguments and Python's syntax the meaning that Triton's compiler gives them."""

import ast
import functools
import inspect
import operator
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..guard import internal
from .activity import log

# The interpreter adds its own globals to every kernel's, so the helpers are put there under this name.
_HELPERS = "_as_compiled"


def install(interpreter: Any) -> None:
    """Patch Triton's interpreter to give scalar arguments and Python syntax the meaning that its compiler gives them.

    Kernels are also instrumented to record which of their statements run.
    """
    tl = interpreter.tl
    original_convert = interpreter._implicit_cvt
    original_patch_tensor, original_patch_core = interpreter._patch_lang_tensor, interpreter._patch_lang_core
    original_transformer = interpreter.FunctionRewriter.ast_transformer
    helpers = _KernelHelpers(interpreter)
    permanent_scope = interpreter._LangPatchScope()

    def convert_argument(argument: Any) -> Any:
        """Convert a kernel's argument to a Triton value. A bool becomes int1 and a float float32, as when compiled."""
        if type(argument) is int and 2**31 <= argument < 2**32:  # the interpreter would compute with it in 32 bits
            return helpers.make_scalar(argument, tl.int64)
        if isinstance(argument, bool | float):
            return helpers.make_scalar(argument, tl.int1 if isinstance(argument, bool) else tl.float32)
        return original_convert(argument)

    def patch_tensor_class(tensor: type, scope: Any = permanent_scope) -> None:
        """Apply the interpreter's usual patches to the class `tl.tensor`, and then fix its `__index__` and `T`.

        `scope` is Triton's object through which attributes are set, so that it can undo them.
        """
        original_patch_tensor(tensor, scope)
        # Triton 3.6 calls int() on an array of one element, which NumPy refuses from 2.4 on.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))
        scope.set_attr(tensor, "T", property(lambda self: tl.permute(self, (1, 0))))

    def patch_language_module(language: Any, scope: Any = permanent_scope) -> None:
        """Apply the interpreter's usual patches to `triton.language`, and make `static_assert` raise as when compiled.

        `scope` is Triton's object through which attributes are set, so that it can undo them.
        """
        original_patch_core(language, scope)
        scope.set_attr(language, "static_assert", _static_assert)

    def rewrite_kernel(tree: ast.Module) -> Any:
        """Return a kernel's syntax tree, rewritten to run in the interpreter as if compiled and to record coverage.

        The interpreter's own rewriting is applied last.
        """
        return original_transformer.visit(_add_coverage_probes(_CompilerSemanticsRewriter().visit(tree)))

    interpreter._implicit_cvt = convert_argument
    interpreter._patch_lang_tensor = patch_tensor_class
    interpreter._patch_lang_core = patch_language_module
    interpreter.FunctionRewriter.ast_transformer = SimpleNamespace(visit=rewrite_kernel)
    setattr(interpreter, _HELPERS, helpers)


def bind_launch(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> tuple[dict[str, Any], Any]:
    """Bind a Triton launch's arguments to the kernel's parameters, and return (arguments by name, grid as a tuple).

    A number whose parameter has a type annotation is converted to that Triton type. A callable grid is evaluated.
    """
    signature, scalar_types = _signature_and_scalar_types(kernel.fn)
    bound = signature.bind(*args, **{name: value for name, value in kwargs.items() if name in signature.parameters})
    bound.apply_defaults()
    named = dict(bound.arguments)
    grid_sizes = tuple(map(operator.index, grid(dict(named)) if callable(grid) else grid))
    for name, dtype in scalar_types.items():
        if isinstance(named[name], int | float):
            named[name] = getattr(internal("runtime.interpreter"), _HELPERS).make_scalar(named[name], dtype)
    return named, grid_sizes


def pick_iterations(indices: range) -> Iterable[int]:
    """Return the indices with which a kernel's loop is run, which are all of them. A dry launch replaces this."""
    return indices


@functools.cache
def _signature_and_scalar_types(function: Callable[..., Any]) -> tuple[inspect.Signature, dict[str, Any]]:
    """Return a kernel's signature, and the Triton type of each parameter that is annotated as a scalar."""
    kernel_param = internal("runtime.jit:KernelParam")
    signature = inspect.signature(function)
    scalar_types = {}
    for name, parameter in signature.parameters.items():
        if annotation := kernel_param(0, parameter, False, False).annotation_type:
            dtype = internal("language:str_to_ty")(annotation, None)
            if not dtype.is_ptr():
                scalar_types[name] = dtype
    return signature, scalar_types


def _static_assert(cond: Any, msg: str = "") -> None:
    """Replace `tl.static_assert`: raise the compiler's own error if `cond` is false, which autotuners catch."""
    if not cond:
        failure = internal("compiler.errors:CompileTimeAssertionFailure")
        caller = traceback.extract_stack(limit=2)[0]
        error = failure(None, ast.Pass(), msg)
        # Without the function's source, Triton's own message would begin with "<source unavailable>".
        error.message = f"{msg or caller.line}, in {caller.name}"
        raise error


class _KernelHelpers:
    """The functions that rewritten kernels call in place of Python's own operations."""

    def __init__(self, interpreter: Any) -> None:
        self._interpreter = interpreter
        self._tl = interpreter.tl

    @staticmethod
    def record_statement(column: int) -> None:
        """Record the caller's file and line, with `column`, as an executed kernel statement, if coverage is on."""
        if log.statements is not None:
            kernel = sys._getframe(1)
            log.statements.add((kernel.f_code.co_filename, kernel.f_lineno, column))

    def make_scalar(self, value: float, dtype: Any) -> Any:
        """Return a Python number as a Triton scalar of the given type."""
        if dtype.is_bf16():
            return self._interpreter.interpreter_semantic.scalar_constant(value, dtype)
        data = np.array([value]).astype(self._interpreter._get_np_dtype(dtype))
        return self._tl.tensor(self._interpreter.TensorHandle(data, dtype), dtype)

    def scalar_range(self, arg1: Any, arg2: Any = None, step: Any = None, **_: Any) -> Iterator[Any]:
        """Replace `range` and `tl.range`: return an iterator of int32 or int64 Triton scalars, not Python integers.

        `arg1` and `arg2` are the start and the stop, or `arg1` alone is the stop.
        """
        start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
        bounds: list[Any] = [start, stop, 1 if step is None else step]
        values = [operator.index(bound) for bound in bounds]
        has_64_bit_bound = any(self._is_tensor(bound) and bound.dtype.primitive_bitwidth == 64 for bound in bounds)
        dtype = self._tl.int64 if has_64_bit_bound or max(map(abs, values)) >= 2**31 else self._tl.int32
        return (self.make_scalar(index, dtype) for index in pick_iterations(range(*values)))

    def to_tensor(self, value: Any) -> Any:
        """Convert a Python number to a Triton tensor, as an assignment does in a compiled kernel."""
        return self._interpreter.interpreter_semantic.to_tensor(value, False)

    def unwrap_constexpr(self, constant: Any) -> Any:
        """Evaluate `constant.value` in a kernel: return a `tl.constexpr`'s value, or a plain Python constant itself.

        Triton's interpreter wraps only some constants in `tl.constexpr`.
        """
        return constant.value if self._is_tensor(constant) else getattr(constant, "value", constant)

    def logical_and_or(self, is_and: bool, *operands: Callable[[], Any]) -> Any:
        """Return the `and` of the operands if `is_and`, or else their `or`, element by element on Triton tensors.

        Each operand is a function that returns its value. Only a value that is not a tensor can short-circuit the rest.
        """
        tensors = []
        for operand in operands:
            value = operand()
            if self._is_tensor(value):
                tensors.append(value if value.dtype.is_bool() else value != 0)
            elif bool(value) != is_and:
                return value
        if not tensors:
            return value
        return functools.reduce(operator.and_ if is_and else operator.or_, tensors)

    def logical_not(self, value: Any) -> Any:
        """Evaluate `not`, element by element on a tensor."""
        return value == 0 if self._is_tensor(value) else not value

    def elementwise_min_or_max(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a version of Python's `min` or `max` that works element by element on tensors."""
        elementwise = {min: self._tl.minimum, max: self._tl.maximum}.get(function)

        def min_or_max(*values: Any, **options: Any) -> Any:
            """Apply `tl.minimum` or `tl.maximum` if any value is a tensor, and otherwise Python's own function."""
            if elementwise and any(map(self._is_tensor, values)):
                return functools.reduce(functools.partial(elementwise, **options), values)
            return function(*values, **options)

        return min_or_max

    def _is_tensor(self, value: Any) -> bool:
        """Return whether a value is a `tl.tensor`."""
        return isinstance(value, self._tl.tensor)


class _CompilerSemanticsRewriter(ast.NodeTransformer):
    """Replaces the Python syntax that Triton's compiler treats in its own way by calls of `_KernelHelpers`."""

    def visit_arg(self, node: ast.arg) -> ast.AST:
        """Spell any `constexpr` annotation as `tl.constexpr`, since the interpreter goes by its exact text."""
        if node.annotation and "constexpr" in ast.unparse(node.annotation):
            node.annotation = ast.Attribute(ast.Name("tl", ast.Load()), "constexpr", ast.Load())
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        """Make a loop over a `range` count in Triton scalars."""
        self.generic_visit(node)
        if isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func).rpartition(".")[2] == "range":
            node.iter.func = _helper_reference("scalar_range")
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        """Make an assignment such as `a, b = 0, 1` convert each value to a tensor."""
        self.generic_visit(node)
        if isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple):
            node.value.elts = [
                value if isinstance(value, ast.Starred) else _helper_call("to_tensor", value)
                for value in node.value.elts
            ]
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        """Make `and` and `or` work element by element on tensors."""
        self.generic_visit(node)
        no_parameters = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
        operands = [ast.Lambda(no_parameters, value) for value in node.values]
        is_and = ast.Constant(isinstance(node.op, ast.And))
        return ast.copy_location(_helper_call("logical_and_or", is_and, *operands), node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        """Make `not` work element by element on tensors."""
        self.generic_visit(node)
        if isinstance(node.op, ast.Not):
            return ast.copy_location(_helper_call("logical_not", node.operand), node)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        """Make `x.value` work on a constant that the interpreter has not wrapped in a constexpr."""
        self.generic_visit(node)
        if node.attr == "value" and isinstance(node.ctx, ast.Load):
            return ast.copy_location(_helper_call("unwrap_constexpr", node.value), node)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """Make `min` and `max` of several arguments work element by element on tensors."""
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in ("min", "max") and len(node.args) > 1:
            node.func = _helper_call("elementwise_min_or_max", node.func)
        return node


def _add_coverage_probes(tree: ast.Module) -> ast.Module:
    """Insert a call before each statement of a kernel that logs its position, and return the tree.

    Python's own tracing would slow the interpreter fourfold.
    """
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
    for statement in statements:
        for field in ("body", "orelse"):
            if block := getattr(statement, field, None):
                setattr(statement, field, _with_probes(block))
    return tree


def _with_probes(block: list[ast.stmt]) -> list[ast.stmt]:
    """Return a block's statements, each preceded by a call that logs its position."""
    probed: list[ast.stmt] = []
    for statement in block:
        probe = ast.Expr(_helper_call("record_statement", ast.Constant(statement.col_offset)))
        probe.lineno = probe.end_lineno = statement.lineno
        probe.col_offset = probe.end_col_offset = statement.col_offset
        probed += [probe, statement]
    return probed


def _helper_reference(name: str) -> ast.expr:
    """Return the AST expression by which a rewritten kernel refers to the method `name` of `_KernelHelpers`."""
    return ast.Attribute(ast.Name(_HELPERS, ast.Load()), name, ast.Load())


def _helper_call(name: str, *arguments: ast.expr) -> ast.expr:
    """Return the syntax tree of a call of a method of `_KernelHelpers`."""
    return ast.Call(_helper_reference(name), list(arguments), [])
