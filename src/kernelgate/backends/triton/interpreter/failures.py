"""Decides whether an exception in an interpreted launch is the kernel's fault or the interpreter's."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ....harness.blame import Skip, describe_exception
from ..compile_probe import compiles_in_subprocess
from ..guard import internal
from .activity import log, skip_as_unsupported
from .stray_loads import EmptyRead

# Whether the compiler accepts a kernel, by its function and the error that it raised. Asking takes seconds.
_compiler_answers: dict[tuple[Any, str], bool | None] = {}


@contextmanager
def skipping_interpreter_faults(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    """Skip the test case if the block's kernel launch fails only because of a limit of Triton's interpreter.

    An exception that is the kernel's own fault propagates. `args` and `kwargs` are those of the launch.
    """
    try:
        yield
    except Exception as wrapped:
        interpreter = internal("runtime.interpreter")
        static_assertion = internal("compiler.errors:CompileTimeAssertionFailure")
        error = unwrap(wrapped)
        if isinstance(error, (Skip, TimeoutError, MemoryError, EmptyRead, static_assertion)):
            raise error from None
        if isinstance(error, AttributeError) and isinstance(error.obj, interpreter.InterpreterBuilder):
            skip_as_unsupported(f"Triton's interpreter lacks the operation {str(error.name).removeprefix('create_')}")
        if not log.is_mutant and _is_interpreter_fault(error, kernel, args, kwargs):
            skip_as_unsupported(f"Triton's interpreter cannot run {kernel.fn.__name__}: {describe_exception(wrapped)}")
        raise


def unwrap(error: BaseException) -> BaseException:
    """Return what a kernel has raised, which the interpreter wraps once for each function that it passes."""
    while isinstance(error, internal("runtime.interpreter").InterpreterError) and error.__cause__:
        error = error.__cause__
    return error


def _is_interpreter_fault(error: BaseException, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a launch's error comes from a limit of the interpreter, so that a GPU would not raise it.

    That is so if the compiler accepts the launch. If it cannot be asked, the file that raised the error decides.
    """
    file = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    # The kernel's own assertions, and the interpreter's on what a GPU demands of descriptors.
    if isinstance(error, AssertionError) and not file.is_relative_to(Path(internal("language").__file__).parent):
        return False
    key = (kernel.fn, repr(error))
    if key not in _compiler_answers:
        _compiler_answers[key] = compiles_in_subprocess(kernel, args, kwargs)
    compiles = _compiler_answers[key]
    if compiles is not None:
        return compiles
    machinery = (Path(internal("runtime.interpreter").__file__), Path(np.__file__).parent, Path(__file__).parents[1])
    return any(map(file.is_relative_to, machinery))
