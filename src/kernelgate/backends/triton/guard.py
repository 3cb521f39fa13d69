"""Says which features the installed Triton allows. One that it does not allow is left out, with a note."""

import functools
import importlib.util
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum

from . import older

KNOWN_VERSIONS = ("3.3", "3.4", "3.5", "3.6", "3.7", "3.8", "3.9")

_BUILDER = "runtime.interpreter:InterpreterBuilder"
_notes: dict[str, None] = {}


class Feature(Enum):
    """What is lost without it, and the internals that it needs. One that lists none needs a known version."""

    INTERPRETER = (
        "the interpreter's gaps are not filled, and its time is not left out",
        "runtime.interpreter:InterpretedFunction.run",
        "runtime.interpreter:_implicit_cvt",
        "runtime.interpreter:TensorHandle",
        "runtime.interpreter:_ir.INPUT_PRECISION",
        "runtime.interpreter:_patch_lang_core",
        "runtime.interpreter:_LangPatchScope",
        "runtime.interpreter:FunctionRewriter.ast_transformer",
        "runtime.interpreter:ReduceOps.generic_reduce",
        "runtime.interpreter:ScanOps.generic_scan",
        "runtime.jit:KernelParam.annotation_type",
        "runtime.autotuner:Autotuner",
        *(f"{_BUILDER}.{name}" for name in ("binary_op", "cast_impl", "create_dot", "create_masked_load")),
    )
    SHORTCUTS = (
        "the interpreter is slower",
        "runtime.interpreter:interpreter_builder.options.sanitize_overflow",
        "runtime.interpreter:_patch_builtin",
    )
    DRIVER = (
        "questions to Triton's driver are not answered",
        "runtime:driver.set_active",
        "backends.compiler:GPUTarget",
    )
    RACES = (
        "races between programs are not looked for without a GPU",
        "runtime.interpreter:_interpreter",
        "runtime.interpreter:GridExecutor._restore_args_dev",
        *(f"{_BUILDER}.create_{name}" for name in ("masked_load", "masked_store", "atomic_cas", "atomic_rmw")),
        f"{_BUILDER}.set_grid_idx",
    )
    AUTOTUNING = (
        "autotune configs are neither checked one by one nor kept",
        "runtime.autotuner:Autotuner.prune_configs",
        "compiler.errors:CompileTimeAssertionFailure",
        "runtime.errors:OutOfResources",
        "runtime.errors:PTXASError",
    )
    LAUNCHES = (
        "kernels are not described",
        "runtime.jit:JITFunction.run",
        "runtime.interpreter:InterpretedFunction.run",
    )
    BENCHMARKS = (
        "`perf_report` benchmarks are not adopted",
        *("testing:Mark.run", "testing:do_bench", "testing:do_bench_cudagraph"),
    )
    COMPILER = ("ptxas is not recorded, and compiling counts as running", "compiler:compile")
    SPREADING = (
        "each worker compiles by itself, on one core, and keeps nothing",
        "compiler:compile",
        "compiler.compiler:get_cache_manager",
        "compiler:ASTSource.hash",
        "compiler:ASTSource.make_ir",
        *("runtime.autotuner:Autotuner._bench", "runtime.autotuner:Autotuner.prune_configs"),
    )
    CACHE = ("no compiled kernel is kept or shared",)
    COSTS = ("work and compiled cost are not counted",)


@functools.cache
def allows(feature: Feature) -> bool:
    if importlib.util.find_spec("triton") is None:
        return False
    import triton

    with suppress(AttributeError, ImportError):  # what is then missing is named below
        older.align()
    internals = feature.value[1:]
    is_known = ".".join(triton.__version__.split(".")[:2]) in KNOWN_VERSIONS
    if all(map(_exists, internals)) if internals else is_known:
        return True
    _note_loss(feature)
    return False


@contextmanager
def attempting(feature: Feature) -> Iterator[None]:
    """Give a feature up, with a note, if setting it up trips over internals that have changed."""
    try:
        yield
    except (AttributeError, ImportError, TypeError):
        _note_loss(feature)


def _note_loss(feature: Feature) -> None:
    version, known = sys.modules["triton"].__version__, ", ".join(KNOWN_VERSIONS)
    _notes[f"With Triton {version}, {feature.value[0]}: kernelgate knows {known}."] = None


def notes() -> list[str]:
    """A sentence for each feature that was asked for and refused."""
    return list(_notes)


def _exists(path: str) -> bool:
    try:
        pkgutil.resolve_name(f"triton.{path}")
    except (ImportError, AttributeError):
        return False
    return True
