"""Makes the interpreter compute as a GPU does: narrow floats, conversions, NaN in a maximum, and TF32."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .floats import is_narrow, rounded, values_of
from .journal import log

_TF32_BITS = np.uint32(0xFFFFE000)


def install(interpreter: Any) -> None:
    _compute_narrow_floats(interpreter)
    _convert_as_a_gpu(interpreter)
    _ignore_nan_in_extremes(interpreter)
    _multiply_as_a_gpu(interpreter)
    _add_bfloat16_atomically(interpreter)


def _compute_narrow_floats(interpreter: Any) -> None:
    """Compute in float32 and round once, which gives the correctly rounded result of each operation."""
    tl, builder, handle = interpreter.tl, interpreter.InterpreterBuilder, interpreter.TensorHandle

    def widening(operation: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: Any, *operands: Any) -> Any:
            dtype = operands[0].dtype
            if narrow := is_narrow(dtype):
                operands = tuple(handle(values_of(it), tl.float32) if type(it) is handle else it for it in operands)
            result = operation(self, *operands)
            if result.data.dtype == np.bool_:  # a comparison, which the interpreter gives its operands' type
                return handle(result.data, tl.int1)
            return handle(rounded(result.data, dtype), dtype.scalar) if narrow else result

        return call

    for name in ("binary_op", "unary_op", "create_fma", "create_clampf", "create_erf", "create_rsqrt"):
        setattr(builder, name, widening(getattr(builder, name)))
    builder.get_bf16 = lambda _, value: handle(rounded(np.array([value]), tl.bfloat16), tl.bfloat16)


def _convert_as_a_gpu(interpreter: Any) -> None:
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast = builder.cast_impl

    def cast_impl(self: Any, source: Any, dtype: Any, rounding: Any = None) -> Any:
        if dtype.scalar.is_floating():
            toward_zero = rounding is not None and rounding == interpreter._ir.ROUNDING_MODE.RTZ
            return handle(rounded(values_of(source), dtype, toward_zero), dtype.scalar)
        if source.dtype.scalar.is_floating():
            return handle(_saturated(values_of(source), interpreter._get_np_dtype(dtype)), dtype.scalar)
        return cast(self, source, dtype)

    builder.cast_impl = builder.create_fp_to_fp = cast_impl


def _saturated(values: np.ndarray, integer: np.dtype) -> np.ndarray:
    """Convert floats to integers. A GPU stops at the ends of a type of 16 bits or more, and takes NaN for zero."""
    limits = np.iinfo(f"{integer.kind}{max(integer.itemsize, 2)}")
    wide = np.nan_to_num(values.astype(np.float64)).clip(limits.min, None)
    return np.where(wide >= limits.max, limits.dtype.type(limits.max), wide.astype(limits.dtype)).astype(integer)


def _ignore_nan_in_extremes(interpreter: Any) -> None:
    builder = interpreter.InterpreterBuilder
    clamp = builder.create_clampf

    def create_clampf(self: Any, value: Any, least: Any, most: Any, nan: Any) -> Any:
        if nan == interpreter._ir.PROPAGATE_NAN.NONE:
            value = interpreter.TensorHandle(np.where(np.isnan(values_of(value)), least.data, value.data), value.dtype)
        return clamp(self, value, least, most, nan)

    builder.create_maxnumf = lambda self, one, other: self.binary_op(one, other, np.fmax)
    builder.create_minnumf = lambda self, one, other: self.binary_op(one, other, np.fmin)
    builder.create_clampf = create_clampf


def _multiply_as_a_gpu(interpreter: Any) -> None:
    tl, builder, handle = interpreter.tl, interpreter.InterpreterBuilder, interpreter.TensorHandle
    dot, multiply, signature = tl.dot, builder.create_dot, inspect.signature(tl.dot)

    @functools.wraps(dot)
    def noting_the_default(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if given.get("input_precision") is None and given.get("allow_tf32") is None:
            log.default_precision_dot |= given["input"].dtype == tl.float32
            given["input_precision"] = "ieee"
        return dot(**given)

    def create_dot(self: Any, a: Any, b: Any, total: Any, precision: Any, *others: Any) -> Any:
        if is_narrow(a.dtype) and total.data.dtype != np.float32:
            a, b = (handle(values_of(x).astype(np.float16), tl.float16) for x in (a, b))
        elif is_narrow(a.dtype):
            a, b = (handle(values_of(x), tl.float32) for x in (a, b))
        elif precision == interpreter._ir.INPUT_PRECISION.TF32 and a.data.dtype == np.float32:
            log.tf32_dot = True
            a, b = (handle((x.data.view(np.uint32) & _TF32_BITS).view(np.float32), x.dtype) for x in (a, b))
        return multiply(self, a, b, total, precision, *others)

    tl.dot, builder.create_dot = noting_the_default, create_dot
    # Products that a GPU makes of several bfloat16 ones are nearly float32's, and are computed as such.
    options = interpreter.interpreter_builder.options
    precisions = (*options.allowed_dot_input_precisions, "bf16x3", "bf16x6")
    interpreter.interpreter_builder.options = replace(options, allowed_dot_input_precisions=precisions)


def _add_bfloat16_atomically(interpreter: Any) -> None:
    builder, memory, handle = interpreter.InterpreterBuilder, interpreter._interpreter, interpreter.TensorHandle
    update = builder.create_atomic_rmw

    def create_atomic_rmw(self: Any, operation: Any, pointers: Any, value: Any, mask: Any, *others: Any) -> Any:
        if operation != interpreter._ir.ATOMIC_OP.FADD or not is_narrow(value.dtype):
            return update(self, operation, pointers, value, mask, *others)
        addresses, terms = pointers.data.flatten(), values_of(value).flatten()
        before = np.zeros(len(addresses), value.data.dtype)
        waiting = np.flatnonzero(np.broadcast_to(mask.data, pointers.data.shape))
        while len(waiting):  # lanes that share an address take turns
            first = np.unique(addresses[waiting], return_index=True)[1]
            lanes, waiting, every = waiting[first], np.delete(waiting, first), np.ones(len(first), bool)
            before[lanes] = memory.load(addresses[lanes], every, before[lanes], before.dtype)
            sums = values_of(handle(before[lanes], value.dtype)) + terms[lanes]
            memory.store(addresses[lanes], rounded(sums, value.dtype), every)
        return handle(before.reshape(value.data.shape), value.dtype.scalar)

    builder.create_atomic_rmw = create_atomic_rmw
