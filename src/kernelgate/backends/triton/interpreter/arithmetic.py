"""Makes the interpreter compute as a GPU does: narrow floats, conversions, NaN in a maximum, and TF32."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .activity import log
from .floats import is_narrow, rounded, values_of

# The bits of a float32 that TF32 keeps.
_TF32_BITS = np.uint32(0xFFFFE000)


def install(interpreter: Any) -> None:
    """Patch the interpreter's arithmetic, conversions, dot products and atomic additions to match a GPU's."""
    _compute_narrow_floats(interpreter)
    _convert_as_a_gpu(interpreter)
    _ignore_nan_in_min_and_max(interpreter)
    _multiply_matrices_as_a_gpu(interpreter)
    _add_bfloat16_atomically(interpreter)


def _compute_narrow_floats(interpreter: Any) -> None:
    """Make the interpreter compute bfloat16 and 8-bit floats in float32, and round once.

    That gives the correctly rounded result of each operation.
    """
    tl, builder, handle = interpreter.tl, interpreter.InterpreterBuilder, interpreter.TensorHandle

    def widen_to_float32(operand: Any) -> Any:
        """Return a tensor handle as float32, and any other argument unchanged."""
        return handle(values_of(operand), tl.float32) if type(operand) is handle else operand

    def with_narrow_float_support(operation: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap an element-wise operation so that it computes bfloat16 and 8-bit floats in float32."""

        def compute_and_round(self: Any, *operands: Any) -> Any:
            """Apply an element-wise operation, computing bfloat16 and 8-bit floats in float32 and rounding back.

            The result of a comparison is given Triton's boolean type.
            """
            dtype = operands[0].dtype
            narrow = is_narrow(dtype)
            if narrow:
                operands = tuple(map(widen_to_float32, operands))
            result = operation(self, *operands)
            if result.data.dtype == np.bool_:  # a comparison, which the interpreter gives its operands' type
                return handle(result.data, tl.int1)
            return handle(rounded(result.data, dtype), dtype.scalar) if narrow else result

        return compute_and_round

    for name in ("binary_op", "unary_op", "create_fma", "create_clampf", "create_erf", "create_rsqrt"):
        setattr(builder, name, with_narrow_float_support(getattr(builder, name)))
    builder.get_bf16 = lambda _, value: handle(rounded(np.array([value]), tl.bfloat16), tl.bfloat16)


def _convert_as_a_gpu(interpreter: Any) -> None:
    """Patch the casts of Triton's interpreter to match a GPU's: floats round, or clamp to an integer type's range."""
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast = builder.cast_impl

    def cast_impl(self: Any, source: Any, dtype: Any, rounding: Any = None) -> Any:
        """Cast a tensor of Triton's interpreter to `dtype`, rounding floats and clamping to integers as a GPU does."""
        if dtype.scalar.is_floating():
            toward_zero = rounding is not None and rounding == interpreter._ir.ROUNDING_MODE.RTZ
            return handle(rounded(values_of(source), dtype, toward_zero), dtype.scalar)
        if source.dtype.scalar.is_floating():
            integer = interpreter._get_np_dtype(dtype)
            return handle(
                _saturate_to_integers(values_of(source), integer, source.dtype.scalar.is_fp64()), dtype.scalar
            )
        return cast(self, source, dtype)

    builder.cast_impl = builder.create_fp_to_fp = cast_impl


def _saturate_to_integers(values: np.ndarray, integer: np.dtype, is_from_float64: bool) -> np.ndarray:
    """Convert floats to the NumPy dtype `integer` as a GPU does, whose values stop at its limits.

    NaN becomes zero, but only the highest bit where either type has 64 bits. For an 8-bit dtype, values stop at the
    limits of the 16-bit one, and then wrap around.
    """
    limits = np.iinfo(f"{integer.kind}{max(integer.itemsize, 2)}")
    nan = 0
    if is_from_float64 or integer.itemsize == 8:
        nan = limits.min or 1 << (limits.bits - 1)
    wide = np.nan_to_num(values.astype(np.float64), nan=nan).clip(limits.min, None)
    return np.where(wide >= limits.max, limits.dtype.type(limits.max), wide.astype(limits.dtype)).astype(integer)


def _ignore_nan_in_min_and_max(interpreter: Any) -> None:
    """Make the interpreter's minimum, maximum and clamp ignore NaN unless told to propagate it, as a GPU's do."""
    builder = interpreter.InterpreterBuilder
    clamp = builder.create_clampf

    def create_clampf(self: Any, value: Any, lowest: Any, highest: Any, propagate_nan: Any) -> Any:
        """Clamp values between two bounds. NaN becomes the lower bound, unless it is to be propagated."""
        if propagate_nan == interpreter._ir.PROPAGATE_NAN.NONE:
            without_nan = np.where(np.isnan(values_of(value)), lowest.data, value.data)
            value = interpreter.TensorHandle(without_nan, value.dtype)
        return clamp(self, value, lowest, highest, propagate_nan)

    builder.create_maxnumf = lambda self, one, other: self.binary_op(one, other, np.fmax)
    builder.create_minnumf = lambda self, one, other: self.binary_op(one, other, np.fmin)
    builder.create_clampf = create_clampf


def _multiply_matrices_as_a_gpu(interpreter: Any) -> None:
    """Patch `tl.dot` in Triton's interpreter to multiply bfloat16, 8-bit floats and TF32 as a GPU does.

    It also records whether a product asked for TF32, or left its precision to the default.
    """
    tl, builder, handle = interpreter.tl, interpreter.InterpreterBuilder, interpreter.TensorHandle
    dot, multiply = tl.dot, builder.create_dot

    @functools.wraps(dot)
    def dot_with_ieee_default(
        input: Any,
        other: Any,
        acc: Any = None,
        input_precision: Any = None,
        allow_tf32: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Call `tl.dot`, with `input_precision="ieee"` if the caller gave no precision.

        If the inputs are then float32, that is recorded, since a GPU might have used TF32.
        """
        if input_precision is None and allow_tf32 is None:
            log.default_precision_dot |= input.dtype == tl.float32
            input_precision = "ieee"
        return dot(input, other, acc, input_precision, allow_tf32, *args, **kwargs)

    def create_dot(self: Any, a: Any, b: Any, accumulator: Any, precision: Any, *others: Any) -> Any:
        """Return `a @ b + accumulator` in Triton's interpreter, with the inputs converted as a GPU would.

        Inputs in bfloat16 or 8-bit floats are widened, and float32 is truncated to TF32 if `precision` asks for it.
        """
        if is_narrow(a.dtype) and accumulator.data.dtype != np.float32:
            a, b = (handle(values_of(x).astype(np.float16), tl.float16) for x in (a, b))
        elif is_narrow(a.dtype):
            a, b = (handle(values_of(x), tl.float32) for x in (a, b))
        elif precision == interpreter._ir.INPUT_PRECISION.TF32 and a.data.dtype == np.float32:
            log.tf32_dot = True
            a, b = (handle((x.data.view(np.uint32) & _TF32_BITS).view(np.float32), x.dtype) for x in (a, b))
        return multiply(self, a, b, accumulator, precision, *others)

    tl.dot, builder.create_dot = dot_with_ieee_default, create_dot
    # Products that a GPU makes of several bfloat16 ones are nearly float32's, and are computed as such.
    options = interpreter.interpreter_builder.options
    precisions = (*options.allowed_dot_input_precisions, "bf16x3", "bf16x6")
    interpreter.interpreter_builder.options = replace(options, allowed_dot_input_precisions=precisions)


def _add_bfloat16_atomically(interpreter: Any) -> None:
    """Give the interpreter an atomic addition for bfloat16, which it lacks."""
    builder, memory, handle = interpreter.InterpreterBuilder, interpreter._interpreter, interpreter.TensorHandle
    update = builder.create_atomic_rmw

    def create_atomic_rmw(self: Any, operation: Any, pointers: Any, value: Any, mask: Any, *others: Any) -> Any:
        """Apply an atomic read-modify-write in Triton's interpreter, and return the values that were in memory before.

        Additions of bfloat16 and 8-bit floats, which the interpreter lacks, are emulated by loads and stores.
        """
        if operation != interpreter._ir.ATOMIC_OP.FADD or not is_narrow(value.dtype):
            return update(self, operation, pointers, value, mask, *others)
        addresses, terms = pointers.data.flatten(), values_of(value).flatten()
        before = np.zeros(len(addresses), value.data.dtype)
        waiting = np.flatnonzero(np.broadcast_to(mask.data, pointers.data.shape))
        while len(waiting):  # lanes that share an address take turns
            _, first = np.unique(addresses[waiting], return_index=True)
            lanes = waiting[first]
            waiting = np.delete(waiting, first)
            unmasked = np.ones(len(lanes), bool)
            before[lanes] = memory.load(addresses[lanes], unmasked, before[lanes], before.dtype)
            sums = values_of(handle(before[lanes], value.dtype)) + terms[lanes]
            memory.store(addresses[lanes], rounded(sums, value.dtype), unmasked)
        return handle(before.reshape(value.data.shape), value.dtype.scalar)

    builder.create_atomic_rmw = create_atomic_rmw
