"""Gives the interpreter of older Triton releases the internal interface that it has in later ones.

The rest of kernelgate expects the later interface. Nothing here changes the code that the compiler makes.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any


class _PermanentPatchScope:
    """Replaces `_LangPatchScope` in releases that never undo their patches of `triton.language`."""

    set_attr = staticmethod(setattr)


def apply(interpreter: Any, kernel_interface: Any) -> None:
    """Patch the interpreter module of an old Triton release to have the internal interface of later releases.

    A release is old if it lacks `_LangPatchScope`, and any other is left as it is. `kernel_interface` is Triton's
    `KernelInterface` class.
    """
    if hasattr(interpreter, "_LangPatchScope") or not hasattr(interpreter, "_patch_lang_core"):
        return
    interpreter._LangPatchScope = _PermanentPatchScope
    for name in ("_patch_lang_tensor", "_patch_lang_core"):
        setattr(interpreter, name, _with_scope_parameter(getattr(interpreter, name)))
    _make_run_a_method(interpreter, kernel_interface)
    interpreter.InterpreterBuilder.get_int1_ty = lambda _: interpreter.tl.int1
    if not hasattr(interpreter, "interpreter_semantic"):
        builder, semantic = interpreter.interpreter_builder, interpreter.tl.semantic
        interpreter.interpreter_semantic = SimpleNamespace(
            to_tensor=lambda value, check_type=True: semantic.to_tensor(value, builder, check_type),
            scalar_constant=lambda value, dtype: semantic.full((), value, dtype, builder),
        )


def _with_scope_parameter(patch_language: Callable[[Any], None]) -> Callable[..., None]:
    """Wrap a function that patches `triton.language` so that it accepts, and ignores, a `scope` argument."""
    return lambda language, scope=None: patch_language(language)


def _make_run_a_method(interpreter: Any, kernel_interface: Any) -> None:
    """Give an old Triton's `InterpretedFunction` class a `run` method, so that one patch can intercept all launches.

    Such releases give each kernel its own `run` closure. `kernel_interface` is Triton's `KernelInterface` class, which
    supplies the `kernel[grid]` syntax.
    """
    function_class = interpreter.InterpretedFunction
    original_init = function_class.__init__

    def init_without_run_closure(kernel: Any, *args: Any, **kwargs: Any) -> None:
        """Initialise an interpreted kernel, and delete its own `run`, which would hide the class's method."""
        original_init(kernel, *args, **kwargs)
        del kernel.run

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        """Call the kernel's pre-run hooks and interpret it over the grid. A warm-up does nothing."""
        if not warmup:
            for hook in getattr(kernel, "pre_run_hooks", ()):
                hook(*args, **kwargs)
            interpreter.GridExecutor(kernel.rewrite(), kernel.arg_names, grid)(*args, **kwargs)

    function_class.__init__ = init_without_run_closure
    function_class.run = run
    function_class.__getitem__ = kernel_interface.__getitem__
