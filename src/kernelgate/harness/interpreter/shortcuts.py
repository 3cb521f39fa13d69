"""Spares the interpreter work that changes no result, which is over half of its time."""

from contextlib import suppress
from dataclasses import replace
from typing import Any


def install() -> None:
    from triton.runtime import interpreter

    with suppress(AttributeError, TypeError):  # a Triton that lacks these internals just runs without the shortcuts
        # Its checks for integer overflow end in an assertion that only the debug mode makes.
        builder = interpreter.interpreter_builder
        builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
        _patch_builtins_once_a_launch(interpreter)


def _patch_builtins_once_a_launch(interpreter: Any) -> None:
    """Each call of one Triton function from another would search the whole language again."""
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
