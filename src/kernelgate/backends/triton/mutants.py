"""Lists a Triton function's mutations, and applies one in memory for the length of a block. No file is touched."""

import ast
import importlib
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...harness.sites import parse_source
from ...patching import patched
from ...records.coverage import Mutation
from . import interpreter
from .guard import Feature, allows, internal
from .mutations import list_edits
from .tuners import empty_caches_for, is_tuner, launcher_chain


def mutations_of(function: Callable[..., Any], path: str) -> list[Mutation]:
    """List the small faults, such as `<=` for `<`, that mutation testing can plant in a Triton kernel's source.

    `function` is the kernel's Python function, and `path` is the name under which to report its file.
    """
    kernel = find_kernel(function.__module__, function.__qualname__)
    if not kernel:
        return []
    file = parse_source(function.__code__.co_filename)
    # A function's code begins at its first decorator, and Triton's copy of the source at its `def`.
    namesakes = [definition.lineno for definition in file.functions if definition.name == function.__name__]
    def_line = min(line for line in namesakes if line >= function.__code__.co_firstlineno)
    source = kernel.src.encode()
    mutations = []
    for edit in list_edits(kernel.src):
        line = def_line + edit.line - 1
        description = f"{_as_one_line(source[edit.start : edit.end].decode())} → {_as_one_line(edit.text)}"
        mutations.append(
            Mutation(
                function.__module__,
                function.__qualname__,
                edit.start,
                edit.end,
                edit.text,
                path,
                line,
                file.statements[line].lineno,
                description,
            )
        )
    return mutations


@contextmanager
def applying_mutation(mutation: Mutation | None) -> Iterator[None]:
    """Inside the block, make a kernel run with a mutation applied to its source. With None, change nothing."""
    if mutation is None:
        yield
        return
    kernel = find_kernel(mutation.module, mutation.function)
    original = kernel.src.encode()
    mutated = (original[: mutation.start] + mutation.text.encode() + original[mutation.end :]).decode()
    replacing_source = _replacing_interpreted_source if interpreter.is_installed() else _replacing_compiled_source
    with replacing_source(kernel, mutated):
        yield


def find_kernel(module: str, name: str) -> Any:
    """Import a Triton function by its qualified name, without its autotuners, so that it can be mutated.

    Return None for one that is defined inside another function, or if this Triton does not allow mutations.
    """
    if not allows(Feature.MUTATIONS):
        return None
    found: Any = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    jit_function = internal("runtime.jit:JITFunction")
    return next((layer for layer in launcher_chain(found) if isinstance(layer, jit_function)), None)


def is_rejected_by_triton(error: BaseException) -> bool:
    """Return whether an exception means that Triton rejected a kernel as invalid, not that the kernel misbehaved."""
    if not allows(Feature.MUTATIONS):
        return False
    rejections = (
        internal("compiler.errors:CompilationError"),
        internal("runtime.errors:InterpreterError"),
        internal("runtime.errors:OutOfResources"),
    )
    # The verifier and the later passes raise plain RuntimeErrors, which only the traceback tells apart.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    callers = {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames}
    return isinstance(error, rejections) or ("triton.compiler.compiler", "compile") in callers


@contextmanager
def _replacing_interpreted_source(kernel: Any, source: str) -> Iterator[None]:
    """Inside the block, make the interpreter run `source` in place of a kernel's own source."""
    original = kernel.rewrite()  # this also tells the kernel's rewriter where the function lies
    kernel.rewritten_fn[kernel.fn] = kernel.rewriter._compile_and_exec(kernel.rewriter._transform_ast(source))
    try:
        with patched(interpreter.log, is_mutant=True):
            yield
    finally:
        kernel.rewritten_fn[kernel.fn] = original


@contextmanager
def _replacing_compiled_source(kernel: Any, source: str) -> Iterator[None]:
    """Inside the block, make Triton compile `source` in place of a kernel's own source."""
    original = kernel.src
    try:
        kernel._unsafe_update_src(source)
        _forget_compiled_code(kernel)
        yield
    finally:
        kernel._unsafe_update_src(original)
        _forget_compiled_code(kernel)


def _forget_compiled_code(changed: Any) -> None:
    """Clear the in-memory caches of compiled code after the source of the Triton kernel `changed` was replaced.

    This covers every kernel and kernel wrapper in the same top-level package, as any of them may call it.
    """
    jit_function, kernel_interface = internal("runtime.jit:JITFunction"), internal("runtime.jit:KernelInterface")
    package = changed.fn.__module__.partition(".")[0]
    launchers = []
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package:
            launchers += [value for value in vars(module).values() if isinstance(value, kernel_interface)]
    for launcher in launchers:
        for layer in launcher_chain(launcher):
            if isinstance(layer, jit_function):
                layer.hash = None
                layer.device_caches.clear()
            elif isinstance(layer, kernel_interface) and not is_tuner(layer):
                vars(layer).update(empty_caches_for(layer))


def _as_one_line(code: str) -> str:
    """Return a piece of Python on one line, without comments or needless parentheses."""
    parsable = f"({code})" if "\n" in code else code
    return re.sub(r"\s+", " ", ast.unparse(ast.parse(parsable)))
