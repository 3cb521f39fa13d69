"""Reports which kernels a call launches, and which of their statements are interpreted or compiled."""

import ast
import functools
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from ...patching import patched
from . import interpreter
from .guard import Feature, allows, internal
from .interpreter.language import bind_launch
from .launch_records import record

# A file, and the line and column at which a statement begins.
Position = tuple[str, int, int]


@contextmanager
def around_interpreted_launches(
    around: Callable[[Any, Callable[[], bytes | None]], AbstractContextManager[None]],
) -> Iterator[None]:
    """Inside the block, run each launch of an interpreted Triton kernel within a context manager that `around` makes.

    `around` is given the kernel's Python function, and a function that returns the launch in pickled form.
    """
    if not interpreter.is_installed():
        yield
        return
    kernel_class = internal("runtime.interpreter:InterpretedFunction")
    original_run = kernel_class.run

    def run_in_context(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        """Launch a kernel inside the caller's context. A warm-up runs outside it."""
        if warmup:
            return original_run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        if callable(grid):  # it is the wrapper's code, which the caller's context would take for the kernel's
            with suppress(TypeError):  # the launch itself says what is wrong with its arguments
                bind_launch(kernel, args, kwargs, grid)
        with around(kernel.fn, functools.partial(record, kernel, args, kwargs)):
            return original_run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    with patched(kernel_class, run=run_in_context):
        yield


@contextmanager
def interpreted_statements() -> Iterator[set[Position]]:
    """Yield a set that collects the position of each kernel statement that the interpreter runs in the block."""
    positions: set[Position] = set()
    with patched(interpreter.log, statements=positions):
        yield positions


@contextmanager
def before_compiled_launches(on_launch: Callable[[Any, Any], None]) -> Iterator[None]:
    """Call `on_launch` with the Python function and the compiled kernel before each launch on a GPU in the block.

    This also sees a library that keeps a compiled kernel and launches it directly.
    """
    if interpreter.is_installed() or not allows(Feature.STATEMENTS):
        yield
        return
    compiled_class = internal("compiler.compiler:CompiledKernel")
    original_property = compiled_class.run

    def report_and_get_launcher(compiled: Any) -> Any:
        """Pass a compiled kernel to `on_launch`, and return the value of its `run` property."""
        if kernel := getattr(compiled.src, "fn", None):  # one that was compiled from IR has none
            on_launch(kernel.fn, compiled)
        return original_property.fget(compiled)

    with patched(compiled_class, run=property(report_and_get_launcher)):
        yield


@functools.cache
def compiled_statements(compiled: Any) -> set[Position]:
    """Return the (file, line, column) of each source statement that a compiled Triton kernel includes.

    Branches that a constexpr rules out are left out. Those of its helper functions count too. Triton's front end is run
    again for this. The locations in the IR would not do: a statement that only sets a constant leaves none, and a
    cached kernel has those of whichever checkout compiled it.
    """
    generator_class = internal("compiler.code_generator:CodeGenerator")
    original_visit = generator_class.visit
    positions = set()

    def record_and_visit(generator: Any, node: Any) -> Any:
        """Generate a node's code, and record the node's position if it is a statement."""
        # Triton makes up assignments, such as those of default arguments, which have no place in the source.
        if isinstance(node, ast.stmt) and hasattr(node, "lineno"):
            positions.add((generator.file_name, generator.begin_line + node.lineno, node.col_offset))
        return original_visit(generator, node)

    with patched(generator_class, visit=record_and_visit):
        _rerun_front_end(compiled)
    return positions


def _rerun_front_end(compiled: Any) -> None:
    """Generate a compiled kernel's IR again with the options that it was compiled with, and discard the result."""
    target = compiled.metadata.target
    backend = internal("compiler.compiler:make_backend")(target)
    settings = compiled.metadata._asdict()
    # With warp specialisation, the metadata count the added warps too.
    if requested_warps := re.search(r'"ttg\.num-warps" = (\d+)', compiled.asm.get("ttgir", "")):
        settings["num_warps"] = int(requested_warps[1])
    options = backend.parse_options(settings)
    ir = internal("_C.libtriton:ir")
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    codegen = backend.get_codegen_implementation(options)
    compiled.src.make_ir(target, options, codegen, backend.get_module_map(), context)
