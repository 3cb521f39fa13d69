"""Follows 32-bit integers that have wrapped around through an interpreted kernel.

The kernel computes as a GPU would. Where a result differs from what 64 bits would give, its handle also carries the
exact result and the lines at which it wrapped. So does everything that is computed from it, until the two agree again.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from ....patching import patched
from ..guard import internal

# The operations whose result may wrap, besides a cast.
_WRAPPING_OPERATIONS = (np.add, np.subtract, np.multiply, np.left_shift)
# The builder's methods that take part in computing addresses and masks.
_INTEGER_OPERATIONS = (
    *("binary_op", "ternary_op", "create_idiv", "create_addptr"),
    *("create_splat", "create_broadcast", "create_expand_dims", "create_reshape", "create_trans"),
)
_CASTS = ("cast_impl", "create_bitcast", "create_int_to_ptr", "create_ptr_to_int")


class SourceLine(NamedTuple):
    """A line of a kernel or of a Triton function that it calls."""

    file: str
    number: int


@dataclass(frozen=True)
class Wrapped:
    """What a value would be if nothing had wrapped, and where it did."""

    exact: np.ndarray
    # For each such line, the exact result that is furthest from zero.
    origins: dict[SourceLine, int]


def find_wrapped(handle: Any) -> Wrapped | None:
    """Return the exact value of one of the interpreter's tensors, or None if its own value is exact."""
    return getattr(handle, "wrapped", None)


def exact_values(handle: Any) -> np.ndarray:
    """Return what one of the interpreter's tensors would hold if nothing had wrapped."""
    wrapped = find_wrapped(handle)
    return wrapped.exact if wrapped else handle.data


def find_kernel_frame() -> FrameType:
    """Return the innermost frame that runs a kernel's own code, and not Triton's or kernelgate's."""
    frameworks = _list_framework_folders()
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(frameworks):
        frame = frame.f_back
    return frame


def find_kernel_line() -> SourceLine:
    """Return the line of a kernel that the interpreter is running."""
    frame = find_kernel_frame()
    return SourceLine(frame.f_code.co_filename, frame.f_lineno)


@contextmanager
def following_overflows() -> Iterator[None]:
    """Inside the block, give each interpreted value that has wrapped its exact value, for `find_wrapped`."""
    interpreter = internal("runtime.interpreter")
    builder_class = interpreter.InterpreterBuilder
    with ExitStack() as patches:
        for names, wrap in ((_INTEGER_OPERATIONS, _with_exact_result), (_CASTS, _with_exact_cast)):
            for name in names:
                operation = wrap(getattr(builder_class, name), interpreter)
                patches.enter_context(patched(builder_class, **{name: operation}))
        yield


@functools.cache
def _list_framework_folders() -> tuple[str, ...]:
    """Return the folders of Triton and of kernelgate, each with a slash at its end."""
    return f"{Path(internal('').__file__).parent}/", f"{Path(__file__).parents[3]}/"


def _with_exact_result(operation: Callable[..., Any], interpreter: Any) -> Callable[..., Any]:
    """Wrap a method of the builder so that it is repeated in 64 bits, if its result may differ from the exact one."""
    handle_class = interpreter.TensorHandle

    def widen(operand: Any) -> Any:
        """Return a tensor's exact value, in 64 bits if it has 32. Return any other argument as it is."""
        if not isinstance(operand, handle_class):
            return operand
        if operand.dtype.scalar.is_uint32():  # a negative value stays huge, as bounds checks rely on
            return handle_class(exact_values(operand).astype(np.uint64), interpreter.tl.uint64)
        if _is_32_bit_integer(operand):
            return handle_class(exact_values(operand).astype(np.int64), interpreter.tl.int64)
        return handle_class(exact_values(operand), operand.dtype)

    def compute_twice(builder: Any, *operands: Any) -> Any:
        """Run the operation as a GPU would, and attach the exact result if that is another."""
        result = operation(builder, *operands)
        may_wrap = isinstance(operands[-1], np.ufunc) and operands[-1] in _WRAPPING_OPERATIONS
        may_differ = (may_wrap and _is_32_bit_integer(result)) or any(map(find_wrapped, operands))
        # Arithmetic by `xor` is a hash's or a random number generator's, and wraps on purpose.
        if may_differ and not result.dtype.scalar.is_floating() and operands[-1] is not np.bitwise_xor:
            _attach_exact(result, operation(builder, *map(widen, operands)).data, operands)
        return result

    return compute_twice


def _with_exact_cast(cast: Callable[..., Any], interpreter: Any) -> Callable[..., Any]:
    """Wrap a cast of the builder so that an integer or a pointer keeps its exact value, also if the cast cuts it."""

    def cast_and_keep_exact(builder: Any, source: Any, *others: Any) -> Any:
        """Cast as a GPU would, and attach the exact value if that is another."""
        result = cast(builder, source, *others)
        if _can_hold_an_offset(source) and _can_hold_an_offset(result):
            wide_type = np.int64 if _is_32_bit_integer(result) else result.data.dtype
            _attach_exact(result, exact_values(source).astype(wide_type), [source])
        return result

    return cast_and_keep_exact


def _attach_exact(result: Any, exact: np.ndarray, operands: Any) -> None:
    """Attach the exact value to a result that differs from it, with the lines at which it or its operands wrapped."""
    if np.array_equal(result.data, exact):
        return
    origins: dict[SourceLine, int] = {}
    for wrapped in filter(None, map(find_wrapped, operands)):
        origins |= wrapped.origins
    if not origins:
        origins[find_kernel_line()] = int(exact.flat[np.abs(exact).argmax()])
    result.wrapped = Wrapped(exact, origins)


def _is_32_bit_integer(handle: Any) -> bool:
    """Return whether one of the interpreter's tensors holds integers of 32 bits."""
    dtype = handle.dtype.scalar
    return bool(dtype.is_int32() or dtype.is_uint32())


def _can_hold_an_offset(handle: Any) -> bool:
    """Return whether one of the interpreter's tensors holds pointers, or integers of 32 bits or more."""
    dtype = handle.dtype.scalar
    return bool(dtype.is_ptr() or (dtype.is_int() and dtype.primitive_bitwidth >= 32))
