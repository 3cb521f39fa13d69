"""Counts the work of interpreted kernels, and compiles them for a GPU that is not there. It needs `Feature.COSTS`.

Launches are recorded under the interpreter and compiled in another process, as Triton cannot do both in one.
"""

import importlib
import io
import pickle
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from ...records.measurement import GpuKernel
from ...records.metrics import MetricName

_WIDE_LOAD = re.compile(r"ld\.global\S*\.(v4\.\w32|v2\.\w64|v8\.)|cp\.async")
_TENSOR_CORES = re.compile(r"wgmma\.mma_async|mma\.sync|tcgen05\.mma")


class NotFound(Exception):
    """A recorded launch cannot be put together again in this process."""


@dataclass
class Observed:
    counts: Counter[MetricName] = field(default_factory=Counter)
    # Each distinct launch by its kernel's name. None: it has an argument that cannot be sent.
    launches: dict[bytes | None, str] = field(default_factory=dict)


@contextmanager
def observing() -> Iterator[Observed]:
    from triton.runtime import interpreter

    observed, builder = Observed(), interpreter.InterpreterBuilder

    def lanes(pointers: Any, mask: Any) -> int:
        return int(np.count_nonzero(np.broadcast_to(mask.data, pointers.data.shape)))

    def moved(pointers: Any, mask: Any) -> int:
        return lanes(pointers, mask) * max(int(pointers.get_element_ty().primitive_bitwidth) // 8, 1)

    def floats(*operands: Any) -> int:  # index arithmetic is left out: the compiler hoists or folds most of it
        return max((each.data.size for each in operands if each.data.dtype.kind == "f"), default=0)

    def reduced(tensors: Any) -> int:
        return floats(*(each.handle for each in tensors))

    def launched(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        observed.launches[_pickled((function, args, kwargs), type(function))] = function.fn.__name__

    hooks: list[tuple[Any, str, MetricName, Callable[..., int | None]]] = [
        (builder, "create_masked_load", "bytes_loaded", lambda _, at, mask, *a, **k: moved(at, mask)),
        (builder, "create_masked_store", "bytes_stored", lambda _, at, value, mask, *a, **k: moved(at, mask)),
        (builder, "create_dot", "dot_flops", lambda _, a, b, *rest: 2 * a.data.size * b.data.shape[-1]),
        (builder, "create_atomic_rmw", "atomics", lambda _, op, at, value, mask, *rest: lanes(at, mask)),
        (builder, "create_atomic_cas", "atomics", lambda _, at, *rest: at.data.size),
        (builder, "unary_op", "element_ops", lambda _, x, *rest: floats(x)),
        (builder, "create_rsqrt", "element_ops", lambda _, x: floats(x)),
        (builder, "create_erf", "element_ops", lambda _, x: floats(x)),
        (builder, "binary_op", "element_ops", lambda _, x, y, *rest: floats(x, y)),
        (builder, "ternary_op", "element_ops", lambda _, x, y, z, *rest: floats(x, y, z)),
        (builder, "create_fma", "element_ops", lambda _, x, y, z: 2 * floats(x, y, z)),
        (interpreter.ReduceOps, "apply_impl", "element_ops", lambda _, tensors: reduced(tensors)),
        (interpreter.ScanOps, "apply_impl", "element_ops", lambda _, tensors: reduced(tensors)),
        (interpreter.InterpretedFunction, "run", "launches", launched),
    ]

    def counting(original: Callable[..., Any], metric: MetricName, count: Callable[..., int | None]) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            observed.counts[metric] += count(*args, **kwargs) or 0
            return original(*args, **kwargs)

        return call

    with ExitStack() as patches:
        for owner, name, metric, count in hooks:
            patches.enter_context(patch.object(owner, name, counting(getattr(owner, name), metric, count)))
        yield observed


def compile_launch(launch: bytes, capability: int) -> tuple[GpuKernel, bool]:
    """Compile with the specialisation that a real launch would get. Also say whether an autotuner has other configs."""
    import triton
    from triton.backends.compiler import GPUTarget

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,  # Triton keeps its compiled kernels by device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    unpickler = _Unpickler(io.BytesIO(launch))
    try:
        function, args, kwargs = unpickler.load()
    except Exception as error:
        raise NotFound(f"{type(error).__name__}: {error}") from None
    compiled = function.run(*args, grid=(1,), warmup=True, **kwargs)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    usage = {name: int(count) for name, count in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", report)}
    uses_tensor_cores = bool(_TENSOR_CORES.search(compiled.asm["ptx"]))
    kernel = GpuKernel(
        function.fn.__name__,
        launches=0,
        registers=usage["REG"],
        spills=(usage["STACK"] + usage["LOCAL"]) // 4,  # as Triton counts them after a launch
        shared_bytes=compiled.metadata.shared,
        tensor_cores=uses_tensor_cores if uses_tensor_cores or "tt.dot" in compiled.asm["ttir"] else None,
        wide_loads=bool(_WIDE_LOAD.search(compiled.asm["ptx"])),
    )
    return kernel, unpickler.is_tuned


def _pickled(launch: object, interpreted: type) -> bytes | None:
    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
            if isinstance(value, torch.Tensor):
                return "tensor", value.dtype, value.data_ptr() % 16
            if isinstance(value, interpreted):
                source = vars(value)["fn"]
                return "kernel", source.__module__, source.__qualname__
            return None

    try:
        Pickler(buffer := io.BytesIO()).dump(launch)
    except (pickle.PicklingError, TypeError, AttributeError):
        return None
    return buffer.getvalue()


class _Unpickler(pickle.Unpickler):
    is_tuned = False

    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        from triton.runtime.jit import JITFunction

        if reference[0] == "tensor":
            _, dtype, misalignment = reference
            return torch.empty(32, dtype=dtype)[misalignment // dtype.itemsize :]
        found: Any = importlib.import_module(reference[1])
        for name in reference[2].split("."):
            found = getattr(found, name)
        while not isinstance(found, JITFunction):  # autotuners and heuristics have had their say already
            self.is_tuned |= len(getattr(found, "configs", ())) > 1
            found = found.fn
        return found
