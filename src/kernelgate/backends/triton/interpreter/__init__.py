"""Fits Triton's interpreter out, so that a kernel does there what it would on a GPU, or is skipped with the reason."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..guard import Feature, allows, attempting
from . import arithmetic, failures, kernels, language, libdevice, loads, reductions
from .journal import give_up, log, refusal

__all__ = ["install", "is_installed", "log", "take_shortcuts"]

_installed = False


def is_installed() -> bool:
    return _installed


@attempting(Feature.INTERPRETER)
def install() -> None:
    """Patch the interpreter. TRITON_INTERPRET must be set, and no kernel imported yet."""
    global _installed
    if _installed or not allows(Feature.INTERPRETER):
        return
    from triton.runtime import interpreter

    _installed = True
    for part in (language, arithmetic, libdevice, reductions, loads):
        part.install(interpreter)
    _watch_launches(interpreter)
    kernels.install(interpreter)
    _refuse_what_cannot_run(interpreter)
    _spare_the_tuning()
    take_shortcuts()


@attempting(Feature.SHORTCUTS)
def take_shortcuts() -> None:
    """Spare the interpreter work that changes no result, which is over half of its time."""
    if not allows(Feature.SHORTCUTS):
        return
    from triton.runtime import interpreter

    # Its checks for integer overflow end in an assertion that only the debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    # It would patch the language anew for each call. Done once, that also reaches aliases such as `exp = tl.exp`.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": interpreter.tl, "core": interpreter.tl.core}))
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()


def _watch_launches(interpreter: Any) -> None:
    run = interpreter.InterpretedFunction.run

    def watched(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup:
            return kernels.Compiled(kernel, language.launch_of(kernel, args, kwargs, ())[0], kwargs)
        started = time.perf_counter()
        try:
            with failures.telling_whose(kernel, args, kwargs):
                named, sizes = language.launch_of(kernel, args, kwargs, grid)
                # Masked lanes overflow and divide by zero all the time, in silence on a GPU.
                with np.errstate(all="ignore"), loads.launching([*args, *kwargs.values()]):
                    run(kernel, grid=sizes, warmup=False, **named)
            return kernels.Compiled(kernel, named, kwargs)
        finally:
            log.launches += 1
            log.seconds += time.perf_counter() - started

    interpreter.InterpretedFunction.run = watched


def _refuse_what_cannot_run(interpreter: Any) -> None:
    from triton.runtime.jit import JITFunction

    def run_compiled(kernel: Any, *_: Any, **__: Any) -> None:
        what = "is written in Gluon" if "Gluon" in type(kernel).__name__ else "was made for the compiler alone"
        give_up(f"Triton's interpreter cannot run {kernel.fn.__name__}, which {what}")

    JITFunction.run = run_compiled
    builder = interpreter.InterpreterBuilder
    builder.create_inline_asm = refusal("Triton's interpreter cannot run inline assembly")
    builder.create_extern_elementwise = refusal("Triton's interpreter cannot call external functions")


def _spare_the_tuning() -> None:
    """Make autotuners take the first config that runs, as time in the interpreter cannot rank them.

    That config is still tried once before the launch, since what tuning does to the arguments is real.
    """
    import triton.testing
    from triton.runtime.autotuner import Autotuner

    def bench(call: Callable[[], None], *_: Any, quantiles: Any = None, **__: Any) -> float | list[float]:
        call()
        return [1.0] * len(quantiles) if quantiles else 1.0

    # How many launches there had been when each tuner last tried a config. Its real launch ends the tuning.
    tried_at: dict[int, int] = {}

    def bench_first(tuner: Any, call: Callable[[], None], **options: Any) -> float | list[float]:
        times = bench(call if tried_at.get(id(tuner)) != log.launches else lambda: None, **options)
        tried_at[id(tuner)] = log.launches
        return times

    Autotuner.do_bench = property(lambda tuner: partial(bench_first, tuner), lambda *_: None)
    triton.testing.do_bench = triton.testing.do_bench_cudagraph = bench
