"""Tells a kernel that refuses its arguments on purpose from one that breaks on them.

A refusal is a `raise` or an assertion in the code under test. It is recognised by where the exception was raised.
"""

import ast
import dis
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FrameType, TracebackType

from . import sites
from .torch_internals import compiled_operator_namespace, is_assertion_helper, is_autograd_frame

# Each says whether an exception is a failed `tl.static_assert` of the code under test. Only a backend can tell.
static_assertion_tests: set[Callable[[BaseException], bool]] = set()

# What kernels and wrappers are written with. An error from one of these means that the code under test misused it.
# Any other package counts as code under test, since a manifest's own functions often only adapt a library's kernels.
_GENERAL_PACKAGES = sys.stdlib_module_names | {"torch", "triton", "numpy", "einops", "kernelgate"}
_TORCH_OPERATOR_NAMESPACES = ("aten", "prims")


def is_deliberate_rejection(error: BaseException) -> bool:
    """Return whether an exception is a refusal: the code under test raised it on purpose.

    That covers its `raise`, `assert`, `torch._check` and `tl.static_assert`, and the checks in its compiled extensions.
    An error of Triton's is none, even if the project catches it and raises another.
    """
    origin = error
    for link in _follow_causes(error):
        if any(is_static_assertion(link) for is_static_assertion in static_assertion_tests):
            return True
        if _is_raised_by_triton(link):
            if link.__cause__ is None:
                return False
            origin = link.__cause__  # Triton wraps what a kernel, or a function that it calls, has raised
    return _is_own_raise(origin) or _is_check_in_extension(origin)


def is_refused_by_autograd(error: BaseException) -> bool:
    """Return whether autograd itself raised an exception, as when a saved tensor has been freed or overwritten."""
    raised_at = _innermost_entry(error)
    if not isinstance(error, RuntimeError) or raised_at is None:
        return False
    instruction = _find_instruction(raised_at)
    if instruction and instruction.argval == "saved_tensors":
        return True
    return is_autograd_frame(_find_raising_frame(error))


def _follow_causes(error: BaseException) -> Iterator[BaseException]:
    """Yield an exception, then the one that was being handled when it was raised, and so on."""
    seen = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or link.__context__


def _is_raised_by_triton(error: BaseException) -> bool:
    """Return whether an exception began in Triton's own code."""
    raised_at = _innermost_entry(error)
    # Triton's compiler strips its own frames from a traceback, which may leave none.
    module = _module_of(raised_at.tb_frame) if raised_at else type(error).__module__
    return module.partition(".")[0] == "triton"


def _is_own_raise(error: BaseException) -> bool:
    """Return whether an exception began at a `raise`, an `assert` or a `torch._check` of the code under test."""
    raised_at = _innermost_entry(error)
    instruction = _find_instruction(raised_at) if raised_at else None
    if instruction is None or instruction.opname != "RAISE_VARARGS":
        return False
    return is_code_under_test(_module_of(_find_raising_frame(error)))


def _is_check_in_extension(error: BaseException) -> bool:
    """Return whether an exception comes from a check, such as `TORCH_CHECK`, in a compiled extension under test."""
    raised_at = _innermost_entry(error)
    if raised_at is None or type(error) not in (RuntimeError, ValueError, NotImplementedError):
        return False
    # Compiled code has no traceback, and gives a launch that failed the same type as a check. Only its text differs.
    if "CUDA error" in str(error):
        return False
    if namespace := compiled_operator_namespace(raised_at.tb_frame):
        return namespace not in _TORCH_OPERATOR_NAMESPACES
    callee = _find_callee(raised_at)
    return isinstance(callee, BuiltinFunctionType) and is_code_under_test(callee.__module__ or "builtins")


def _find_callee(entry: TracebackType) -> object:
    """Return the function that a traceback's entry was calling, if it is written as a dotted name, or else None."""
    instruction = _find_instruction(entry)
    position = instruction.positions if instruction else None
    if position is None:
        return None
    try:
        source = sites.parse_source(entry.tb_frame.f_code.co_filename)
    except SyntaxError:  # the frame is of a template or of Cython
        return None
    for node in ast.walk(source.module):
        if not isinstance(node, ast.Call):
            continue
        if (node.end_lineno, node.end_col_offset) == (position.end_lineno, position.end_col_offset):
            first, *attributes = ast.unparse(node.func).split(".")
            callee = (entry.tb_frame.f_globals | dict(entry.tb_frame.f_locals)).get(first)
            for attribute in attributes:
                callee = inspect.getattr_static(callee, attribute, None)
            return callee
    return None


def _find_raising_frame(error: BaseException) -> FrameType:
    """Return the frame in which an exception began. For one of `torch._check`, that is the frame which called it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if is_assertion_helper(frames[-1]):
        while len(frames) > 1 and _module_of(frames[-1]) == "torch":
            frames.pop()
    return frames[-1]


def _innermost_entry(error: BaseException) -> TracebackType | None:
    """Return the last entry of an exception's traceback, or None if it was never raised."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    return entry


def _find_instruction(entry: TracebackType) -> dis.Instruction | None:
    """Return the bytecode instruction that a traceback's entry was executing, or None if it has no bytecode."""
    begun = [step for step in dis.get_instructions(entry.tb_frame.f_code) if step.offset <= entry.tb_lasti]
    return begun[-1] if begun else None


def _module_of(frame: FrameType) -> str:
    """Return the name of the module whose code a frame runs."""
    return str(frame.f_globals.get("__name__", ""))


def is_code_under_test(module: str) -> bool:
    """Return whether a module belongs to none of the general packages, such as torch and the standard library."""
    return module.partition(".")[0] not in _GENERAL_PACKAGES
