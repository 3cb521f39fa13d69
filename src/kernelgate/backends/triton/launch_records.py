"""Serialises an interpreted launch, so that another process can restore and compile it.

Triton cannot both interpret and compile in one process.
"""

import importlib
import io
import marshal
import pickle
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

import torch

from ...records.measurement import GpuKernel
from . import gpu_queries, ptx
from .compat import nvidia_tool
from .guard import config_errors, internal

# Triton specialises a kernel on whether each pointer is a multiple of this.
_POINTER_ALIGNMENT = 16


class LaunchNotRestorable(Exception):
    """A recorded launch cannot be restored in this process, as when its kernel cannot be imported."""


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


def restore(record: bytes) -> RestoredLaunch:
    """Unpickle a recorded Triton launch, and return its kernel and arguments, with dummy tensors, ready to compile.

    This imports the kernel. Raise `LaunchNotRestorable` if anything fails.
    """
    unpickler = _LaunchUnpickler(io.BytesIO(record))
    try:
        kernel, args, kwargs = unpickler.load()
    except Exception as error:
        raise LaunchNotRestorable(f"{type(error).__name__}: {error}") from None
    return RestoredLaunch(kernel, args, kwargs, unpickler.has_other_configs)


def compile_launch(launch: RestoredLaunch, capability: int) -> Any:
    """Compile a launch's kernel for a compute capability such as 90, and return the compiled kernel.

    It gets the specialisation that a real launch would. Triton caches each, so each is compiled once.
    """
    gpu_queries.set_compile_target(capability)
    return launch.kernel.run(*launch.args, grid=(1,), warmup=True, **launch.kwargs)


@contextmanager
def ignoring_unusable_config(launch: RestoredLaunch) -> Iterator[None]:
    """Suppress the block's compile errors that would make Triton's autotuner skip a config, such as OutOfResources.

    They are raised as usual if the kernel of `launch` has no other autotune config to fall back on.
    """
    try:
        yield
    except config_errors():
        if not launch.has_other_configs:
            raise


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
        report = subprocess.check_output([nvidia_tool("cuobjdump").path, "-res-usage", file.name], text=True)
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
