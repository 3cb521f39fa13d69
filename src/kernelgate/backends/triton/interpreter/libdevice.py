"""Stand-ins for the functions of CUDA's libdevice, which the interpreter cannot call."""

import contextlib
import importlib
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .floats import rounded, values_of
from .journal import refusal

_AS_IN_NUMPY = "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh floor ceil rint trunc"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in f"{_AS_IN_NUMPY} abs fmod hypot copysign isnan isinf signbit".split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: np.vectorize(getattr(math, name), otypes=[float]) for name in ("erf", "erfc")},
    **dict.fromkeys(("rsqrt", "rsqrt_rn"), lambda x: 1 / np.sqrt(x)),
    **dict.fromkeys(("fma", "fma_rn"), lambda x, y, z: x * y + z),
    **dict.fromkeys(("finitef", "isfinited"), np.isfinite),
    **dict.fromkeys(("div_rn", "fast_dividef"), np.divide),
    **{"add_rn": np.add, "sub_rn": np.subtract, "mul_rn": np.multiply, "rcp_rn": np.reciprocal, "sqrt_rn": np.sqrt},
    **{"pow": np.power, "nearbyint": np.rint, "exp10": lambda x: 10**x},
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "llrint": lambda x: np.rint(x).astype(np.int64),
    "float2int_rn": lambda x: np.rint(x).astype(np.int32),
}
_FUNCTIONS |= {
    f"fast_{name}f": _FUNCTIONS[name] for name in ("exp", "exp10", "log", "log2", "log10", "sin", "cos", "tan", "pow")
}


def install(interpreter: Any) -> None:
    tl = interpreter.tl

    def create_libdevice(_: Any, function: Callable[..., Any], operands: list[Any]) -> Any:
        dtype = next((each.dtype for each in operands if each.dtype.is_floating()), operands[0].dtype)
        data = function(*(values_of(it).astype(np.float64) if it.dtype.is_floating() else it.data for it in operands))
        if data.dtype.kind == "f":
            return interpreter.TensorHandle(rounded(data, dtype), dtype)
        return interpreter.TensorHandle(data, tl.int1 if data.dtype == np.bool_ else getattr(tl, data.dtype.name))

    def stand_in(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*operands: Any, **_: Any) -> Any:
            tensors = [interpreter.interpreter_semantic.to_tensor(each) for each in operands]
            # Through the builder, so that whatever watches the other operations sees this one too.
            result = interpreter.interpreter_builder.create_libdevice(function, [each.handle for each in tensors])
            is_block = any(each.type.is_block() for each in tensors)
            return tl.tensor(result, tl.block_type(result.dtype, list(result.data.shape)) if is_block else result.dtype)

        return call

    interpreter.InterpreterBuilder.create_libdevice = create_libdevice
    for path in ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice"):
        with contextlib.suppress(ImportError):
            module = importlib.import_module(path)
            for name, _ in inspect.getmembers(module, inspect.isfunction):
                missing = refusal(f"Triton's interpreter has no libdevice.{name}")
                setattr(module, name, stand_in(_FUNCTIONS[name]) if name in _FUNCTIONS else missing)
