"""Serialises an interpreted launch, so that another process can restore and compile it.

Triton cannot both interpret and compile in one process.
"""

import functools
import importlib
import io
import marshal
import pickle
import re
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

import torch

from ...harness.blame import TimeLimitExceeded
from ...patching import patched
from ...records.measurement import GpuKernel
from ...records.targets import MAX_THREADS, Card
from . import emulated_gpu, gpu_queries, ptx, tuners
from .guard import Feature, allows, internal

# Triton specialises a kernel on whether each pointer is a multiple of this.
_POINTER_ALIGNMENT = 16
# Of the GPUs that have tensor memory.
_TENSOR_MEMORY_COLUMNS = 512
_INLINE_ASSEMBLY = re.compile(r'\bcall .* asm (?:\w+ )*"[^"]')


class LaunchNotRestorable(Exception):
    """A recorded launch cannot be restored in this process, as when its kernel cannot be imported."""


class DoesNotFit(Exception):
    """A compiled kernel needs more of a resource than a GPU has. Triton notices that only when it loads the kernel."""

    def __init__(self, kernel: str, resource: str, needed: int, limit: int) -> None:
        self.resource, self.needed = resource, needed
        self.excess = needed / limit
        self.shortage = f"{needed:,} {resource}, of {limit:,}"
        super().__init__(f"{kernel} does not fit: it needs {self.shortage}")


@dataclass(frozen=True)
class RestoredLaunch:
    """A recorded launch, as restored in the process that compiles it."""

    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Whether an autotuner could take another config if this one does not compile.
    has_other_configs: bool

    @property
    def name(self) -> str:
        """Return the name of the kernel's function."""
        return str(self.kernel.fn.__name__)

    @property
    def variant(self) -> str:
        """Return a key that two configs of a launch share if they differ only in the values of options."""
        constants = [param.name for param in self.kernel.params if param.is_constexpr]
        return repr({name: value if name in constants else None for name, value in sorted(self.kwargs.items())})


def record(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes | None:
    """Pickle a Triton kernel and its launch arguments, so that another process can compile it, and return the bytes.

    A tensor is reduced to its dtype and alignment. Return None if an argument cannot be pickled.
    """
    buffer = io.BytesIO()
    try:
        _LaunchPickler(buffer, type(kernel)).dump((kernel, args, kwargs))
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError):
        return None
    return buffer.getvalue()


@contextmanager
def around_tuning(
    around: Callable[[Any, Callable[[], tuple[bytes, ...]]], AbstractContextManager[None]],
) -> Iterator[None]:
    """Inside the block, run each interpreted launch of an autotuner within a context manager that `around` makes.

    `around` is given the kernel's Python function, and a function that records the launch with each config.
    """

    def run_in_context(tuner: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make an autotuner's launch inside the caller's context. A warm-up runs outside it."""
        if not tuners.is_tuner(tuner) or kwargs.get("warmup") or not allows(Feature.COMPILING_WITHOUT_GPU):
            return run(*args, **kwargs)
        with around(tuners.python_function_of(tuner), functools.partial(_record_configs, tuner, args, kwargs)):
            return run(*args, **kwargs)

    with tuners.intercepting_tuners(run_in_context):
        yield


def _record_configs(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[bytes, ...]:
    """Record a launch with each config that its autotuner's pruning leaves. Return () if one cannot be recorded."""
    kernel_class = internal("runtime.interpreter:InterpretedFunction")
    original_run = kernel_class.run
    records = []

    def record_warm_up(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        """Record the launch as it reaches the kernel, after any heuristics have added their arguments."""
        records.append(record(kernel, args, kwargs))
        return original_run(kernel, *args, grid=grid, warmup=True, **kwargs)

    try:
        with patched(kernel_class, run=record_warm_up), patched(tuner, nargs=None):  # which pruning sets
            for config in tuners.prune_configs(tuner, args, kwargs):
                tuners.compile_config(tuner, config, args, kwargs)
    except TimeLimitExceeded:
        raise
    except Exception:  # a library's own autotuner may work otherwise, and a real fault shows in the launch itself
        return ()
    return () if None in records else tuple(filter(None, records))


def may_be_retried() -> bool:
    """Return whether a function of the project that is under way names `OutOfResources`, as it must to catch that."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if "OutOfResources" in frame.f_code.co_names and package not in ("triton", "kernelgate"):
            return True
    return False


def restore(record: bytes) -> RestoredLaunch:
    """Unpickle a recorded Triton launch, and return its kernel and arguments, with dummy tensors, ready to compile.

    This imports the kernel, whose module may need a GPU. So a second try has the emulated one. Raise
    `LaunchNotRestorable` if that fails too.
    """
    try:
        return _unpickle(record)
    except LaunchNotRestorable:
        with emulated_gpu.emulating_gpu():
            return _unpickle(record)


def _unpickle(record: bytes) -> RestoredLaunch:
    """Unpickle a recorded launch, and raise `LaunchNotRestorable` if anything fails."""
    unpickler = _LaunchUnpickler(io.BytesIO(record))
    try:
        kernel, args, kwargs = unpickler.load()
    except Exception as error:
        raise LaunchNotRestorable(f"{type(error).__name__}: {error}") from None
    return RestoredLaunch(kernel, args, kwargs, unpickler.has_other_configs)


def compile_launch(launch: RestoredLaunch, arch: int | str) -> Any:
    """Compile a launch's kernel for an architecture such as 90 or "gfx942", and return the compiled kernel.

    It gets the specialisation that a real launch would. Triton caches each, so each is compiled once.
    """
    gpu_queries.set_compile_target(arch)
    compiled = launch.kernel.run(*launch.args, grid=(1,), warmup=True, **launch.kwargs)
    if _has_lost_its_assembly(compiled):
        raise RuntimeError("LLVM rejected its inline assembly, and Triton compiled the kernel without it")
    return compiled


def _has_lost_its_assembly(compiled: Any) -> bool:
    """Return whether a kernel for an AMD card has inline assembly that its machine code lacks.

    Triton 3.9 only prints LLVM's error, and caches the kernel all the same.
    """
    if "amdgcn" not in compiled.asm:
        return False
    return bool(_INLINE_ASSEMBLY.search(compiled.asm["llir"])) and "ASMSTART" not in compiled.asm["amdgcn"]


def require_fit(compiled: Any, card: Card) -> None:
    """Raise DoesNotFit if a compiled kernel needs more shared memory, threads or tensor memory than a card has."""
    metadata = compiled.metadata
    for resource, needed, limit in (
        ("bytes of shared memory", metadata.shared, card.shared_bytes),
        ("threads", metadata.num_warps * card.warp_size, MAX_THREADS),
        ("columns of tensor memory", getattr(metadata, "tmem_size", None) or 0, _TENSOR_MEMORY_COLUMNS),
    ):
        if needed > limit:
            raise DoesNotFit(compiled.name, resource, needed, limit)


@functools.cache
def find_compiler_trouble(arch: int | str) -> Exception | None:
    """Return the error with which even an empty kernel fails to compile for an architecture, if it does."""
    try:
        compile_launch(RestoredLaunch(internal("runtime.jit:JITFunction")(_empty_kernel), (), {}, False), arch)
    except Exception as error:
        return error
    return None


def _empty_kernel():  # type: ignore[no-untyped-def]
    """Do nothing, as a Triton kernel."""


def describe_compiled_kernel(launch: RestoredLaunch, compiled: Any) -> GpuKernel:
    """Describe a compiled kernel without running it: its registers, spills, shared memory and slow instructions."""
    usage = _read_resource_usage(compiled.asm["cubin"])
    assembly = compiled.asm["ptx"]
    tensor_cores: bool | None = ptx.has_tensor_core_products(assembly)
    if not tensor_cores and "tt.dot" not in compiled.asm["ttir"]:
        tensor_cores = None  # the kernel has no product that could use them
    return GpuKernel(
        launch.name,
        launches=0,
        code=ptx.code_hash(compiled),
        registers=usage["REG"],
        spills=(usage["STACK"] + usage["LOCAL"]) // 4,  # as Triton counts them after a launch
        shared_bytes=compiled.metadata.shared,
        tensor_cores=tensor_cores,
        wide_loads=ptx.has_wide_loads(assembly),
        **ptx.analyse_loops(assembly)._asdict(),
    )


def _read_resource_usage(cubin: bytes) -> dict[str, int]:
    """Return the "REG", "STACK" and "LOCAL" figures that cuobjdump reports for a kernel's binary."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        cuobjdump = internal(":knobs").nvidia.cuobjdump.path
        report = subprocess.check_output([cuobjdump, "-res-usage", file.name], text=True)
    return {name: int(count) for name, count in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", report)}


class _LaunchPickler(pickle.Pickler):
    """Pickles a launch, with references in place of its tensors and Triton functions."""

    def __init__(self, file: io.BytesIO, kernel_class: type[Any]) -> None:
        super().__init__(file)
        self._kernel_class = kernel_class

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        """Return the reference to store for a tensor or a Triton function, or None to pickle the value itself."""
        if isinstance(value, torch.Tensor):
            return "tensor", value.dtype, value.data_ptr() % _POINTER_ALIGNMENT
        if not isinstance(value, self._kernel_class):
            return None
        function = value.fn
        if "<locals>" not in function.__qualname__:
            return "kernel", function.__module__, function.__qualname__
        # A kernel that a function makes has no name to be imported by.
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        parts = marshal.dumps(function.__code__), cells, function.__defaults__, function.__annotations__
        return "closure", function.__module__, *parts, value.kwargs


class _LaunchUnpickler(pickle.Unpickler):
    """Unpickles a launch, and notes whether a Triton function in it has several autotune configs."""

    has_other_configs = False

    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        """Return the object for a stored reference: a dummy tensor of the same dtype and alignment, or a kernel."""
        kind, *details = reference
        if kind == "tensor":
            dtype, misalignment = details
            return torch.empty(32, dtype=dtype)[misalignment // dtype.itemsize :]
        if kind == "closure":
            return _rebuild_local_kernel(*details)
        return self._import_kernel(*details)

    def _import_kernel(self, module: str, qualified_name: str) -> Any:
        """Import a Triton kernel and return its bare `JITFunction`, noting whether it has several autotune configs.

        Its autotune and heuristics wrappers are stripped, since the pickled arguments already hold what they chose.
        """
        jit_function = internal("runtime.jit:JITFunction")
        found: Any = importlib.import_module(module)
        for name in qualified_name.split("."):
            found = getattr(found, name)
        while not isinstance(found, jit_function):
            self.has_other_configs |= len(getattr(found, "configs", ())) > 1
            found = found.fn
        return found


def _rebuild_local_kernel(
    module: str, code: bytes, cells: list[Any], defaults: Any, annotations: dict[str, Any], jit_options: dict[str, Any]
) -> Any:
    """Rebuild a Triton function that was defined inside another function, from its marshalled code and closure."""
    namespace = vars(importlib.import_module(module))
    function = FunctionType(marshal.loads(code), namespace, None, defaults, tuple(map(CellType, cells)))
    function.__annotations__ = annotations
    return internal("runtime.jit:JITFunction")(function, **jit_options)
