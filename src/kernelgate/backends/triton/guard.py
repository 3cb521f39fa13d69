"""Says which features the installed Triton allows. One that it does not allow is left out, and named."""

import functools
import importlib.util
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum

from ...records.result import Gap, Reason
from . import older

KNOWN_VERSIONS = ("3.3", "3.4", "3.5", "3.6", "3.7", "3.8", "3.9")

_BUILDER = "runtime.interpreter:InterpreterBuilder"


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
    STATEMENTS = (
        "a compiled kernel does not show which of its lines it holds",
        "compiler.compiler:CompiledKernel.run.fget",
        "compiler.compiler:make_backend",
        "compiler.code_generator:CodeGenerator.visit",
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
    ABSENT_GPU = ("launches are not compiled without a GPU",)


# The loss of any other feature costs only time or convenience.
_GAPS = {
    Feature.INTERPRETER: Reason.UNMEASURED,
    Feature.RACES: Reason.UNMEASURED,
    Feature.AUTOTUNING: Reason.UNMEASURED,
    Feature.LAUNCHES: Reason.UNMEASURED,
    Feature.STATEMENTS: Reason.UNMEASURED,
    Feature.COSTS: Reason.UNMEASURED,
    Feature.ABSENT_GPU: Reason.NOT_COMPILED,
}
# The features that were asked for and refused.
_lost: dict[Feature, None] = {}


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
    _lost[feature] = None
    return False


@contextmanager
def attempting(feature: Feature) -> Iterator[None]:
    """Give a feature up if setting it up trips over internals that have changed."""
    try:
        yield
    except (AttributeError, ImportError, TypeError):
        _lost[feature] = None


def gaps() -> list[Gap]:
    """Name each lost feature that leaves something unjudged."""
    return [Gap(_loss(feature), _GAPS[feature]) for feature in _lost if feature in _GAPS]


def notes() -> list[str]:
    """Name each of the other lost features."""
    return [f"{_loss(feature)}." for feature in _lost if feature not in _GAPS]


def _loss(feature: Feature) -> str:
    version, known = sys.modules["triton"].__version__, ", ".join(KNOWN_VERSIONS)
    return f"With Triton {version}, {feature.value[0]}: kernelgate knows {known}"


def _exists(path: str) -> bool:
    try:
        pkgutil.resolve_name(f"triton.{path}")
    except (ImportError, AttributeError):
        return False
    return True
