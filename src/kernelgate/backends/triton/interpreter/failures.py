"""Tells whether an exception in an interpreted launch is the kernel's fault or the interpreter's."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ....harness.blame import Skip, describe
from .journal import give_up, log
from .loads import EmptyRead

# Whether the compiler accepts a kernel that raised so. Asking takes seconds.
_compiles: dict[tuple[Any, str], bool | None] = {}


@contextmanager
def telling_whose(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    """Let the kernel's own exceptions through, as a GPU would raise them, and skip the case for any other."""
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime import interpreter

    try:
        yield
    except Exception as wrapped:
        error: BaseException = wrapped
        while isinstance(error, interpreter.InterpreterError) and error.__cause__:
            error = error.__cause__
        if isinstance(error, Skip | TimeoutError | MemoryError | EmptyRead | CompileTimeAssertionFailure):
            raise error from None
        if isinstance(error, AttributeError) and isinstance(error.obj, interpreter.InterpreterBuilder):
            give_up(f"Triton's interpreter lacks the operation {str(error.name).removeprefix('create_')}")
        if not log.is_mutant and _is_the_interpreters(error, kernel, args, kwargs):
            give_up(f"Triton's interpreter cannot run {kernel.fn.__name__}: {describe(wrapped)}")
        raise


def _is_the_interpreters(error: BaseException, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    from triton import language
    from triton.runtime import interpreter

    from .. import recorded  # it imports this package

    file = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    # The kernel's own assertions, and the interpreter's on what a GPU demands of descriptors.
    if isinstance(error, AssertionError) and not file.is_relative_to(Path(language.__file__).parent):
        return False
    if (key := (kernel.fn, repr(error))) not in _compiles:
        _compiles[key] = recorded.compiles_elsewhere(kernel, args, kwargs)
    if (compiles := _compiles[key]) is not None:
        return compiles
    machinery = (Path(interpreter.__file__), Path(np.__file__).parent, Path(__file__).parents[1])
    return any(map(file.is_relative_to, machinery))
