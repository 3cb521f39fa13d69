"""Shows which kernels a call launches, and which of their statements are interpreted or compiled into them."""

import ast
import functools
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

from . import interpreter
from .guard import Feature, allows
from .recorded import record

# A file, and the line and column at which a statement begins.
Position = tuple[str, int, int]


@contextmanager
def around_interpreted_launches(
    around: Callable[[Any, Callable[[], bytes | None]], AbstractContextManager[None]],
) -> Iterator[None]:
    """Run each launch in a context, which is given the kernel's Python function and what records the launch."""
    if not interpreter.is_installed():
        yield
        return
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def watched(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        with nullcontext() if warmup else around(kernel.fn, functools.partial(record, kernel, args, kwargs)):
            return run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    with patch.object(InterpretedFunction, "run", watched):
        yield


@contextmanager
def interpreted_statements() -> Iterator[set[Position]]:
    """Gather the statements that the interpreter runs inside."""
    positions: set[Position] = set()
    with patch.object(interpreter.log, "statements", positions):
        yield positions


@contextmanager
def before_compiled_launches(on_launch: Callable[[Any, Any], None]) -> Iterator[None]:
    """Show each launch's Python function and compiled kernel, also where a library launches that by itself."""
    if interpreter.is_installed() or not allows(Feature.STATEMENTS):
        yield
        return
    from triton.compiler.compiler import CompiledKernel

    launcher = CompiledKernel.run

    def watched(compiled: Any) -> Any:
        if kernel := getattr(compiled.src, "fn", None):  # one that was compiled from IR has none
            on_launch(kernel.fn, compiled)
        return launcher.fget(compiled)

    with patch.object(CompiledKernel, "run", property(watched)):
        yield


@functools.cache
def compiled_statements(compiled: Any) -> set[Position]:
    """Give the statements of a kernel and its helpers that are left once its constexpr branches are settled.

    Triton's front end is run again for this. The locations in the IR would not do: a statement that only sets a
    constant leaves none, and a cached kernel has those of whichever checkout compiled it.
    """
    from triton._C.libtriton import ir
    from triton.compiler.code_generator import CodeGenerator
    from triton.compiler.compiler import make_backend

    positions, visit = set(), CodeGenerator.visit

    def noting(generator: Any, node: Any) -> Any:
        # Triton makes up assignments, such as those of default arguments, which have no place in the source.
        if isinstance(node, ast.stmt) and hasattr(node, "lineno"):
            positions.add((generator.file_name, generator.begin_line + node.lineno, node.col_offset))
        return visit(generator, node)

    target = compiled.metadata.target
    backend = make_backend(target)
    settings = compiled.metadata._asdict()
    # With warp specialisation, the metadata count the added warps too.
    if asked_for := re.search(r'"ttg\.num-warps" = (\d+)', compiled.asm.get("ttgir", "")):
        settings["num_warps"] = int(asked_for[1])
    options = backend.parse_options(settings)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    with patch.object(CodeGenerator, "visit", noting):
        compiled.src.make_ir(
            target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
        )
    return positions
