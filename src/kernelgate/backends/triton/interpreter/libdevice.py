"""Provides NumPy shims for the functions of CUDA's libdevice, which the interpreter cannot call."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..guard import has_internal, internal
from .activity import make_skipping_stub
from .floats import rounded, values_of

_MODULES = ("language.extra.libdevice", "language.extra.cuda.libdevice", "language.extra.hip.libdevice")
_AS_IN_NUMPY = "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh floor ceil rint trunc"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in f"{_AS_IN_NUMPY} abs fmod hypot copysign isnan isinf".split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: np.vectorize(getattr(math, name), otypes=[float]) for name in ("erf", "erfc")},
    **dict.fromkeys(("rsqrt", "rsqrt_rn"), lambda x: 1 / np.sqrt(x)),
    **dict.fromkeys(("fma", "fma_rn"), lambda x, y, z: x * y + z),
    **dict.fromkeys(("finitef", "isfinited"), np.isfinite),
    **dict.fromkeys(("div_rn", "fast_dividef"), np.divide),
    **{"add_rn": np.add, "sub_rn": np.subtract, "mul_rn": np.multiply, "rcp_rn": np.reciprocal, "sqrt_rn": np.sqrt},
    **{"pow": np.power, "nearbyint": np.rint, "exp10": lambda x: 10**x},
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "signbit": lambda x: np.signbit(x).astype(np.int32),
    "llrint": lambda x: np.rint(x).astype(np.int64),
    "float2int_rn": lambda x: np.rint(x).astype(np.int32),
}
_FUNCTIONS |= {
    f"fast_{name}f": _FUNCTIONS[name] for name in ("exp", "exp10", "log", "log2", "log10", "sin", "cos", "tan", "pow")
}


def install(interpreter: Any) -> None:
    """Replace each function of Triton's libdevice modules by a NumPy shim, or by a stub that skips the case."""
    tl = interpreter.tl

    def create_libdevice(_: Any, function: Callable[..., Any], operands: list[Any]) -> Any:
        """Emulate a CUDA libdevice call by applying a NumPy function to tensors of Triton's interpreter.

        Floats are computed in float64, and a float result is rounded to the type of the first float operand.
        """
        dtype = next((operand.dtype for operand in operands if operand.dtype.is_floating()), operands[0].dtype)
        data = function(*map(_as_wide_array, operands))
        if data.dtype.kind == "f":
            return interpreter.TensorHandle(rounded(data, dtype), dtype)
        return interpreter.TensorHandle(data, tl.int1 if data.dtype == np.bool_ else getattr(tl, data.dtype.name))

    interpreter.InterpreterBuilder.create_libdevice = create_libdevice
    for path in filter(has_internal, _MODULES):
        module = internal(path)
        for name, _ in inspect.getmembers(module, inspect.isfunction):
            if name in _FUNCTIONS:
                setattr(module, name, _make_shim(interpreter, _FUNCTIONS[name]))
            else:
                setattr(module, name, make_skipping_stub(f"Triton's interpreter has no libdevice.{name}"))


def _make_shim(interpreter: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a version of a NumPy function that an interpreted kernel can call on Triton tensors."""
    tl = interpreter.tl

    def apply_to_tensors(*operands: Any, **_: Any) -> Any:
        """Apply the NumPy function to Triton tensors or constants, and return a Triton tensor."""
        tensors = [interpreter.interpreter_semantic.to_tensor(operand) for operand in operands]
        # Through the builder, so that whatever watches the other operations sees this one too.
        result = interpreter.interpreter_builder.create_libdevice(function, [tensor.handle for tensor in tensors])
        if any(tensor.type.is_block() for tensor in tensors):
            return tl.tensor(result, tl.block_type(result.dtype, list(result.data.shape)))
        return tl.tensor(result, result.dtype)

    return apply_to_tensors


def _as_wide_array(handle: Any) -> np.ndarray:
    """Return a tensor of Triton's interpreter as a NumPy array, with any float type widened to float64."""
    return values_of(handle).astype(np.float64) if handle.dtype.is_floating() else handle.data
