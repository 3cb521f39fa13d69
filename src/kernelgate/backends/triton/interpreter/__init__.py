"""Patches Triton's interpreter, so that a kernel does there what it would on a GPU, or is skipped with the reason."""

import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from .. import first_config
from ..guard import Feature, allows, attempting, internal
from . import accesses, arithmetic, compiled_api, failures, language, libdevice, overruns, reductions, stray_loads
from .activity import log, make_skipping_stub, skip_as_unsupported

__all__ = ["install", "install_after_kernels", "is_installed", "log", "take_shortcuts"]

_installed = False


def is_installed() -> bool:
    """Return whether this process runs kernels in Triton's interpreter, as patched by `install`."""
    return _installed


@attempting(Feature.INTERPRETER)
def install() -> None:
    """Patch Triton's interpreter to behave as a GPU does. TRITON_INTERPRET must be set, and no kernel imported yet."""
    global _installed
    if _installed or not allows(Feature.INTERPRETER):
        return
    interpreter = internal("runtime.interpreter")
    _installed = True
    for part in (language, arithmetic, libdevice, reductions, accesses, stray_loads):
        part.install(interpreter)
    _wrap_launches(interpreter)
    compiled_api.install(interpreter)
    _skip_what_cannot_be_interpreted(interpreter)
    _disable_benchmarking()
    take_shortcuts()


@attempting(Feature.INTERPRETER)
def install_after_kernels() -> None:
    """Do what `install` does in a process that may have defined kernels already, as a user's test has."""
    if _installed:
        return
    install()
    if _installed:
        compiled_api.convert_earlier_kernels(internal("runtime.interpreter"))


@attempting(Feature.SHORTCUTS)
def take_shortcuts() -> None:
    """Speed Triton's interpreter up by turning off work that changes no result, which is over half of its time."""
    if not allows(Feature.SHORTCUTS):
        return
    interpreter = internal("runtime.interpreter")
    # Its checks for integer overflow end in an assertion that only the debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    # It would patch the language anew for each call. Done once, that also reaches aliases such as `exp = tl.exp`.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": interpreter.tl, "core": interpreter.tl.core}))
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    # It would build its table of dtypes anew for each operation.
    find_numpy_dtype, numpy_dtypes = interpreter._get_np_dtype, {}

    def get_numpy_dtype(dtype: Any) -> Any:
        """Return the NumPy dtype that holds the elements of a Triton type."""
        name = dtype.scalar.name
        if name not in numpy_dtypes:
            numpy_dtypes[name] = find_numpy_dtype(dtype)
        return numpy_dtypes[name]

    interpreter._get_np_dtype = get_numpy_dtype


def _wrap_launches(interpreter: Any) -> None:
    """Patch Triton's interpreter so that a kernel launch takes its arguments and returns as a compiled one does.

    Each launch is also added to the process's count of interpreted launches and their seconds.
    """
    original_run = interpreter.InterpretedFunction.run

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        """Run a kernel in Triton's interpreter, and return an object that imitates the compiled kernel.

        The launch and its duration are added to the process's totals. With `warmup`, nothing is run or counted.
        """
        if warmup:
            named, _ = language.bind_launch(kernel, args, kwargs, ())
            return compiled_api.CompiledKernelShim(kernel, named, kwargs)
        started = time.perf_counter()
        try:
            with failures.skipping_interpreter_faults(kernel, args, kwargs):
                named, grid_sizes = language.bind_launch(kernel, args, kwargs, grid)
                arguments = [*args, *kwargs.values()]
                with (
                    np.errstate(all="ignore"),  # masked elements overflow and divide by zero, in silence on a GPU
                    stray_loads.tracking_launch(arguments),
                    overruns.tracking_launch(kernel.fn.__qualname__, arguments),
                ):
                    original_run(kernel, grid=grid_sizes, warmup=False, **named)
            return compiled_api.CompiledKernelShim(kernel, named, kwargs)
        finally:
            log.launches += 1
            log.seconds += time.perf_counter() - started

    interpreter.InterpretedFunction.run = run


def _skip_what_cannot_be_interpreted(interpreter: Any) -> None:
    """Make compile-only kernels, inline assembly and external functions skip the case as needing a GPU."""

    def skip_compile_only_kernel(kernel: Any, *_: Any, **__: Any) -> None:
        """Skip the case in place of launching a kernel that can only be compiled, such as one in Gluon."""
        what = "is written in Gluon" if "Gluon" in type(kernel).__name__ else "was made for the compiler alone"
        skip_as_unsupported(f"Triton's interpreter cannot run {kernel.fn.__name__}, which {what}")

    internal("runtime.jit:JITFunction").run = skip_compile_only_kernel
    builder = interpreter.InterpreterBuilder
    builder.create_inline_asm = make_skipping_stub("Triton's interpreter cannot run inline assembly")
    builder.create_extern_elementwise = make_skipping_stub("Triton's interpreter cannot call external functions")


def _disable_benchmarking() -> None:
    """Make Triton's autotuners take the first config that runs, and `do_bench` call its function once, untimed.

    Times measured in the interpreter say nothing about speed on a GPU.
    """
    # A property that ignores assignment, since an autotuner may set a `do_bench` of its own.
    internal("runtime.autotuner:Autotuner").do_bench = property(
        lambda tuner: partial(first_config.bench_until_one_runs, tuner), lambda *_: None
    )
    testing = internal("testing")
    testing.do_bench = testing.do_bench_cudagraph = first_config.bench_once
