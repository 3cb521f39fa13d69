"""Gives access to Triton's internals, and decides which of kernelgate's features the installed Triton supports.

No other module imports Triton. A feature's entry point asks `allows`, and its code then fetches what it needs with
`internal`. A feature that is not supported is left out, and reported by `gaps` or `notes`.
"""

import functools
import importlib
import importlib.util
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any

from ...records.result import Gap, Reason

KNOWN_VERSIONS = ("3.6", "3.7", "3.8", "3.9")

_BUILDER = "runtime.interpreter:InterpreterBuilder"
# The errors on which Triton's autotuner passes over a config.
_CONFIG_ERRORS = (
    "compiler.errors:CompileTimeAssertionFailure",
    "runtime.errors:OutOfResources",
    "runtime.errors:PTXASError",
)


class Feature(Enum):
    """A part of kernelgate that depends on Triton's internals.

    Each value says what is lost without the feature, and then lists the internals that the feature needs.
    """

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
        "runtime.jit:JITFunction",
        "runtime.jit:KernelParam.annotation_type",
        "runtime.autotuner:Autotuner",
        "compiler.errors:CompileTimeAssertionFailure",
        "language:str_to_ty",
        *(f"{_BUILDER}.{name}" for name in ("binary_op", "cast_impl", "create_dot", "create_masked_load")),
    )
    SHORTCUTS = (
        "the interpreter is slower",
        "runtime.interpreter:interpreter_builder.options.sanitize_overflow",
        "runtime.interpreter:_patch_builtin",
        "runtime.interpreter:_get_np_dtype",
    )
    DRIVER = (
        "questions to Triton's driver are not answered",
        "runtime:driver.set_active",
        "backends.compiler:GPUTarget",
    )
    RACES = (
        "races between programs and between threads are not looked for without a GPU",
        "runtime.interpreter:_interpreter",
        "runtime.interpreter:GridExecutor._restore_args_dev",
        *(f"{_BUILDER}.create_{name}" for name in ("masked_load", "masked_store", "atomic_cas", "atomic_rmw")),
        f"{_BUILDER}.set_grid_idx",
        f"{_BUILDER}.create_barrier",
    )
    OFFSETS = (
        "safe sizes are not worked out",
        "runtime.interpreter:InterpretedFunction.run",
        "runtime.interpreter:TensorHandle",
        "runtime.interpreter:GridExecutor",
        *(f"{_BUILDER}.{name}" for name in ("binary_op", "ternary_op", "cast_impl", "set_grid_dim", "set_grid_idx")),
        *(
            f"{_BUILDER}.create_{name}"
            for name in ("addptr", "masked_load", "masked_store", "atomic_cas", "atomic_rmw")
        ),
        "language:int1",
    )
    AUTOTUNING = (
        "autotune configs are neither checked one by one nor kept",
        "runtime.autotuner:Autotuner.prune_configs",
        "runtime.jit:JITFunction",
        "runtime.jit:KernelInterface",
        *_CONFIG_ERRORS,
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
        "_C.libtriton:ir",
    )
    MUTATIONS = (
        "no faults are planted in kernels",
        "runtime.jit:JITFunction._unsafe_update_src",
        "runtime.jit:KernelInterface",
        "runtime.interpreter:InterpretedFunction.rewrite",
        "runtime.interpreter:InterpretedFunction.rewritten_fn",
        "runtime.interpreter:FunctionRewriter._transform_ast",
        "runtime.interpreter:FunctionRewriter._compile_and_exec",
        "compiler.errors:CompilationError",
        "runtime.errors:InterpreterError",
        "runtime.errors:OutOfResources",
    )
    BENCHMARKS = (
        "`perf_report` benchmarks are not adopted",
        "testing:Mark.run",
        "testing:do_bench",
        "testing:do_bench_cudagraph",
    )
    COMPILER = (
        "ptxas is not recorded, and compiling counts as running",
        "compiler:compile",
        ":knobs",
        "backends.nvidia.compiler:get_ptxas",
        "runtime.cache:triton_key",
    )
    PARALLEL_COMPILING = (
        "each worker compiles by itself, on one core, and keeps nothing",
        "compiler:compile",
        ":knobs",
        "compiler.compiler:get_cache_manager",
        "compiler:ASTSource.hash",
        "compiler:ASTSource.make_ir",
        "runtime.autotuner:Autotuner._bench",
        "runtime.autotuner:Autotuner.prune_configs",
    )
    CACHE = (
        "no compiled kernel is kept or shared",
        "runtime.cache:get_cache_manager",
    )
    COSTS = (
        "work and compiled cost are not counted",
        "runtime.interpreter:ReduceOps.apply_impl",
        "runtime.interpreter:ScanOps.apply_impl",
    )
    COMPILING_WITHOUT_GPU = (
        "launches are not compiled without a GPU",
        "runtime.jit:JITFunction",
        "compiler.errors:CompilationError",
    )

    def __init__(self, loss: str, *internals: str) -> None:
        self.loss = loss
        self.internals = internals


# Internals that only some releases have. The code that fetches one also copes without it.
OPTIONAL_INTERNALS = (
    "_C.libtriton:gluon_ir.GluonOpBuilder",
    "language.extra.libdevice",
    "language.extra.cuda.libdevice",
)
# These depend on how the internals behave, which the presence of a name does not show.
_NEED_A_KNOWN_VERSION = (Feature.CACHE, Feature.COSTS, Feature.COMPILING_WITHOUT_GPU)
# The features whose loss leaves something unjudged. The loss of any other costs only time or convenience.
_GAP_REASONS = {
    Feature.INTERPRETER: Reason.UNMEASURED,
    Feature.RACES: Reason.UNMEASURED,
    Feature.AUTOTUNING: Reason.UNMEASURED,
    Feature.LAUNCHES: Reason.UNMEASURED,
    Feature.STATEMENTS: Reason.UNMEASURED,
    Feature.MUTATIONS: Reason.UNMEASURED,
    Feature.COSTS: Reason.UNMEASURED,
    Feature.COMPILING_WITHOUT_GPU: Reason.NOT_COMPILED,
}
# The features that were asked for and refused, in that order.
_lost_features: dict[Feature, None] = {}


@functools.cache
def allows(feature: Feature) -> bool:
    """Return whether the installed Triton has the internals that one of kernelgate's features needs.

    A feature that is not supported is remembered, so that the run's report can mention it.
    """
    if importlib.util.find_spec("triton") is None:
        return False
    release = ".".join(internal("").__version__.split(".")[:2])
    is_version_accepted = release in KNOWN_VERSIONS or feature not in _NEED_A_KNOWN_VERSION
    if is_version_accepted and all(map(has_internal, feature.internals)):
        return True
    _lost_features[feature] = None
    return False


def internal(path: str) -> Any:
    """Import and return a part of Triton, named as "module" or "module:attribute" below the `triton` package.

    The empty module is the package itself. The path must be listed by a `Feature`, or lead to one that is.
    """
    module_name, _, attribute = path.partition(":")
    module = importlib.import_module(f"triton.{module_name}" if module_name else "triton")
    return operator.attrgetter(attribute)(module) if attribute else module


def has_internal(path: str) -> bool:
    """Return whether the installed Triton has the module or attribute at a path such as `internal` takes."""
    try:
        internal(path)
    except (ImportError, AttributeError):
        return False
    return True


def config_errors() -> tuple[type[Exception], ...]:
    """Return the exception types on which Triton's autotuner passes over a config and tries another."""
    return tuple(map(internal, _CONFIG_ERRORS))


@contextmanager
def attempting(feature: Feature) -> Iterator[None]:
    """Suppress an AttributeError, ImportError or TypeError from the block, and record `feature` as unsupported.

    The block sets up a feature of kernelgate, and such errors mean that Triton's internals have changed.
    """
    try:
        yield
    except (AttributeError, ImportError, TypeError):
        _lost_features[feature] = None


def gaps() -> list[Gap]:
    """List, for the report, the checks that could not be made because the installed Triton does not support them."""
    return [
        Gap(_describe_loss(feature), _GAP_REASONS[feature]) for feature in _lost_features if feature in _GAP_REASONS
    ]


def notes() -> list[str]:
    """Return a sentence for the user about each convenience or speed-up that the installed Triton does not support."""
    return [f"{_describe_loss(feature)}." for feature in _lost_features if feature not in _GAP_REASONS]


def _describe_loss(feature: Feature) -> str:
    """Return a message that says what is lost as the installed Triton does not support one of kernelgate's features.

    It ends with the Triton versions that kernelgate knows.
    """
    known = ", ".join(KNOWN_VERSIONS)
    return f"With Triton {internal('').__version__}, {feature.loss}: kernelgate knows {known}"
