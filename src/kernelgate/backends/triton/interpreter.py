"""Fits Triton's interpreter out: a clock, stand-ins for its gaps, and a log of what it cannot run faithfully."""

import contextlib
import functools
import importlib
import inspect
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np

from ...harness.blame import Skip
from .guard import Feature, allows, attempting

_BF16 = "Triton's interpreter computes bfloat16 wrongly; this case needs a GPU"
_FP8 = "Triton's interpreter does not round 8-bit floats as a GPU does; this case needs a GPU"
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "ceil", "rint")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "pow": np.power,
}


@dataclass
class Log:
    """What the interpreter has done in this process."""

    launches: int = 0
    seconds: float = 0.0
    # Kept here as well as raised, because the interpreter and some wrappers swallow or wrap exceptions.
    unfaithful: str | None = None
    # A float32 `tl.dot` left its precision to the GPU, so there is no one way to imitate it.
    default_precision_dot: bool = False


log = Log()
_installed = False


def is_installed() -> bool:
    return _installed


@attempting(Feature.INTERPRETER)
def install() -> None:
    """Patch the interpreter. TRITON_INTERPRET must be set, and no kernel imported yet."""
    global _installed
    if _installed or not allows(Feature.INTERPRETER):
        return
    import triton
    from triton.runtime import autotuner, interpreter

    _installed = True
    _watch_launches(interpreter)
    _pass_floats_as_scalars(interpreter)
    if triton.__version__.startswith("3.6."):
        _allow_run_time_loop_bounds(interpreter)
    take_shortcuts()
    _stand_in_for_libdevice(interpreter)
    _imitate_tf32(interpreter)
    builder = interpreter.InterpreterBuilder
    builder.get_bf16_ty = _refusal(_BF16)
    for name in ("get_fp8e4nv_ty", "get_fp8e4b8_ty", "get_fp8e4b15_ty", "get_fp8e5_ty", "get_fp8e5b16_ty"):
        setattr(builder, name, _refusal(_FP8))
    builder.create_inline_asm = _refusal("Triton's interpreter cannot run inline assembly")
    builder.create_extern_elementwise = _refusal("Triton's interpreter cannot call external functions")
    # Time in the interpreter cannot rank configs. Each still runs once, as side effects of tuning are real.
    autotuner.Autotuner.do_bench = property(lambda _: _run_once)


@attempting(Feature.SHORTCUTS)
def take_shortcuts() -> None:
    """Spare the interpreter work that changes no result, which is over half of its time."""
    if allows(Feature.SHORTCUTS):
        from triton.runtime import interpreter

        # Its checks for integer overflow end in an assertion that only the debug mode makes.
        builder = interpreter.interpreter_builder
        builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
        _patch_builtins_once_a_launch(interpreter)


@contextlib.contextmanager
def watching_loads(on_load: Callable[[np.ndarray], None]) -> Iterator[None]:
    """Show every address that interpreted kernels read, whether or not the value is then used."""
    if not (_installed and allows(Feature.LOADS)):
        yield
        return
    from triton.runtime.interpreter import InterpreterBuilder

    load = InterpreterBuilder.create_masked_load

    def watched(builder: Any, pointers: Any, mask: Any, *others: Any) -> Any:
        on_load(pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool, copy=False)])
        return load(builder, pointers, mask, *others)

    with patch.object(InterpreterBuilder, "create_masked_load", watched):
        yield


def _patch_builtins_once_a_launch(interpreter: Any) -> None:
    """Patch the language once a launch. Each call of one Triton function from another would search it again."""
    patch_builtins, launch = interpreter._patch_builtin, interpreter.GridExecutor.__call__
    patched: set[object] = set()

    def patch_once(namespace: object, *others: Any) -> None:
        if namespace not in patched:
            patched.add(namespace)
            patch_builtins(namespace, *others)

    def launch_and_forget(*args: Any, **kwargs: Any) -> Any:
        try:
            return launch(*args, **kwargs)
        finally:
            patched.clear()  # a launch puts the builtins back as it ends

    interpreter._patch_builtin, interpreter.GridExecutor.__call__ = patch_once, launch_and_forget


def _run_once(call: Callable[[], None], quantiles: tuple[float, ...]) -> list[float]:
    call()
    return [1.0] * len(quantiles)


def _refusal(reason: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        log.unfaithful = reason
        raise Skip(reason)

    return refuse


def _watch_launches(interpreter: Any) -> None:
    run = interpreter.InterpretedFunction.run

    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        try:
            for argument in (*args, *kwargs.values()):
                dtype = str(getattr(argument, "dtype", ""))
                if dtype.startswith(("torch.bfloat16", "torch.float8")):
                    _refusal(_BF16 if "bfloat" in dtype else _FP8)()
            # Masked lanes overflow and divide by zero all the time, in silence on a GPU.
            with np.errstate(all="ignore"):
                return run(self, *args, **kwargs)
        finally:
            log.launches += 1
            log.seconds += time.perf_counter() - started

    interpreter.InterpretedFunction.run = watched


def _pass_floats_as_scalars(interpreter: Any) -> None:
    """Wrap float arguments, since compiled kernels get them as fp32 scalars, with methods such as `.to`."""
    convert, tl = interpreter._implicit_cvt, interpreter.tl

    def converted(argument: Any) -> Any:
        if isinstance(argument, float):
            return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)
        return convert(argument)

    interpreter._implicit_cvt = converted


def _allow_run_time_loop_bounds(interpreter: Any) -> None:
    """Mend Triton 3.6, which calls int() on an array of one element. NumPy refuses that from 2.4 on."""
    patch_tensor = interpreter._patch_lang_tensor

    def patched(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patched


def _imitate_tf32(interpreter: Any) -> None:
    tl, builder = interpreter.tl, interpreter.InterpreterBuilder
    dot, multiply = tl.dot, builder.create_dot

    @functools.wraps(dot)
    def noting_the_default(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(dot).bind(*args, **kwargs).arguments
        if given.get("input_precision") is None and given.get("allow_tf32") is None:
            log.default_precision_dot |= given["input"].dtype == tl.float32
            given["input_precision"] = "ieee"
        return dot(**given)

    def create_dot(self: Any, a: Any, b: Any, total: Any, precision: Any, *others: Any) -> Any:
        if precision == interpreter._ir.INPUT_PRECISION.TF32 and a.data.dtype == np.float32:
            ten_bits = np.uint32(0xFFFFE000)
            a, b = (type(x)((x.data.view(np.uint32) & ten_bits).view(np.float32), x.dtype) for x in (a, b))
        return multiply(self, a, b, total, precision, *others)

    tl.dot, builder.create_dot = noting_the_default, create_dot


def _stand_in_for_libdevice(interpreter: Any) -> None:
    tl = interpreter.tl

    def stand_in(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*operands: Any, **_: Any) -> Any:
            arrays = [
                each.handle.data if isinstance(each, tl.tensor) else getattr(each, "value", each) for each in operands
            ]
            like = max((each for each in operands if isinstance(each, tl.tensor)), key=lambda each: len(each.shape))
            data = function(*arrays).astype(like.handle.data.dtype)
            return tl.tensor(interpreter.TensorHandle(data, like.handle.dtype), like.type)

        return call

    for path in ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice"):
        with contextlib.suppress(ImportError):
            module = importlib.import_module(path)
            for name, _ in inspect.getmembers(module, inspect.isfunction):
                missing = _refusal(f"Triton's interpreter has no libdevice.{name}")
                setattr(module, name, stand_in(_LIBDEVICE[name]) if name in _LIBDEVICE else missing)
