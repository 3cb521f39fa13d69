"""Gives the insides of older Tritons the form that they have in later ones, which the rest of kernelgate expects.

Nothing here changes the code that the compiler makes.
"""

import functools
import inspect
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any


class _Scope:
    """These releases patch the language for good."""

    set_attr = staticmethod(setattr)


@functools.cache
def align() -> None:
    from triton.runtime import interpreter

    if hasattr(interpreter, "_LangPatchScope") or not hasattr(interpreter, "_patch_lang_core"):
        return
    interpreter._LangPatchScope = _Scope
    for name in ("_patch_lang_tensor", "_patch_lang_core"):
        setattr(interpreter, name, _taking_a_scope(getattr(interpreter, name)))
    _launch_through_run(interpreter)
    interpreter.InterpreterBuilder.get_int1_ty = lambda _: interpreter.tl.int1
    if not hasattr(interpreter, "interpreter_semantic"):
        builder, semantic = interpreter.interpreter_builder, interpreter.tl.semantic
        interpreter.interpreter_semantic = SimpleNamespace(
            to_tensor=lambda value, check_type=True: semantic.to_tensor(value, builder, check_type),
            scalar_constant=lambda value, dtype: semantic.full((), value, dtype, builder),
        )


def allow_cache_hits() -> None:
    """Exempt this process from `TRITON_ALWAYS_COMPILE`, but not its children. Triton 3.3 has no way to."""
    import triton

    if hasattr(triton, "knobs"):
        triton.knobs.compilation.always_compile = False
        os.environ["TRITON_ALWAYS_COMPILE"] = "1"  # setting the knob has set the variable too


def stages_are_overridden() -> bool:
    """Whether a hook or a folder of hand-edited IR takes part in compiling."""
    import triton

    if not hasattr(triton, "knobs"):
        return os.environ.get("TRITON_KERNEL_OVERRIDE") == "1"
    hook = getattr(triton.knobs.runtime, "add_stages_inspection_hook", None)
    return bool(hook or triton.knobs.compilation.override)


def type_named(name: str) -> Any:
    from triton.language import str_to_ty

    return str_to_ty(*(name, None)[: len(inspect.signature(str_to_ty).parameters)])


def tool(name: str) -> Any:
    """Give the `path` and `version` of one of NVIDIA's programs that Triton uses."""
    import triton

    if hasattr(triton, "knobs"):
        return getattr(triton.knobs.nvidia, name)
    from triton.backends.nvidia.compiler import _path_to_binary

    path, version = _path_to_binary(name)
    return SimpleNamespace(path=path, version=version)


def _taking_a_scope(patch: Callable[[Any], None]) -> Callable[..., None]:
    return lambda language, scope=None: patch(language)


def _launch_through_run(interpreter: Any) -> None:
    """Make `run` a method that every launch passes through, and not a closure of each kernel's own."""
    from triton.runtime.jit import KernelInterface

    kind, initialise = interpreter.InterpretedFunction, interpreter.InterpretedFunction.__init__

    def without_the_closure(kernel: Any, *args: Any, **kwargs: Any) -> None:
        initialise(kernel, *args, **kwargs)
        del kernel.run

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        if not warmup:
            for hook in getattr(kernel, "pre_run_hooks", ()):
                hook(*args, **kwargs)
            interpreter.GridExecutor(kernel.rewrite(), kernel.arg_names, grid)(*args, **kwargs)

    kind.__init__, kind.run, kind.__getitem__ = without_the_closure, run, KernelInterface.__getitem__
