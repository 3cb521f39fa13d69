"""Plants a fault in a Triton function in memory, and takes it out again. No file is touched."""

import ast
import importlib
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from ...harness.sites import source_of
from ...records.coverage import Mutation
from . import interpreter
from .interpreter.journal import log
from .mutations import edits_of
from .tuners import emptied_caches, is_tuner, layers


def mutations_of(function: Callable[..., Any], path: str) -> list[Mutation]:
    """List the mutations of a Triton function's Python function, which is in the file at `path`."""
    module, name, code = function.__module__, function.__qualname__, function.__code__
    if not (kernel := find_kernel(module, name)):
        return []
    lines = (it.lineno for it in source_of(code.co_filename).functions if it.name == function.__name__)
    first, source = min(line for line in lines if line >= code.co_firstlineno), kernel.src.encode()
    return [
        Mutation(
            module,
            name,
            start,
            end,
            text,
            path,
            first + line - 1,
            source_of(code.co_filename).statements[first + line - 1].lineno,
            f"{_tidy(source[start:end].decode())} → {_tidy(text)}",
        )
        for start, end, line, text in edits_of(kernel.src)
    ]


@contextmanager
def planted(mutation: Mutation | None) -> Iterator[None]:
    if mutation is None:
        yield
        return
    kernel = find_kernel(mutation.module, mutation.function)
    sound = kernel.src
    faulty = (sound.encode()[: mutation.start] + mutation.text.encode() + sound.encode()[mutation.end :]).decode()
    with (_interpreting if interpreter.is_installed() else _compiling)(kernel, faulty):
        yield


@contextmanager
def _interpreting(kernel: Any, source: str) -> Iterator[None]:
    kernel.rewrite()  # which tells its rewriter where the function lies
    faulty = kernel.rewriter._compile_and_exec(kernel.rewriter._transform_ast(source))
    with patch.dict(kernel.rewritten_fn, {kernel.fn: faulty}), patch.object(log, "is_mutant", True):
        yield


@contextmanager
def _compiling(kernel: Any, source: str) -> Iterator[None]:
    sound = kernel.src
    try:
        kernel._unsafe_update_src(source)
        _forget_compiled_code(kernel)
        yield
    finally:
        kernel._unsafe_update_src(sound)
        _forget_compiled_code(kernel)


def _forget_compiled_code(changed: Any) -> None:
    """Clear the caches of every kernel in the same package, and of their launchers, as any may call the changed one."""
    from triton.runtime.jit import JITFunction, KernelInterface

    package = changed.fn.__module__.partition(".")[0]
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
    launchers = [it for module in modules for it in vars(module).values() if isinstance(it, KernelInterface)]
    for each in (layer for launcher in launchers for layer in layers(launcher)):
        if isinstance(each, JITFunction):
            each.hash = None
            each.device_caches.clear()
        elif isinstance(each, KernelInterface) and not is_tuner(each):
            vars(each).update(emptied_caches(each))


def find_kernel(module: str, name: str) -> Any:
    """Find a Triton function by its name. None for one that is defined inside another function."""
    from triton.runtime.jit import JITFunction

    found: Any = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return next((it for it in layers(found) if isinstance(it, JITFunction)), None)


def _tidy(code: str) -> str:
    return re.sub(r"\s+", " ", ast.unparse(ast.parse(f"({code})" if "\n" in code else code)))


def is_rejection(error: BaseException) -> bool:
    """Whether an exception says that a kernel is no valid Triton, and not that it did something wrong."""
    from triton.compiler.errors import CompilationError
    from triton.runtime.errors import InterpreterError, OutOfResources

    # The verifier and the later passes raise plain RuntimeErrors.
    callers = {(it.f_globals.get("__name__"), it.f_code.co_name) for it, _ in traceback.walk_tb(error.__traceback__)}
    is_the_compilers = ("triton.compiler.compiler", "compile") in callers
    return is_the_compilers or isinstance(error, CompilationError | InterpreterError | OutOfResources)
