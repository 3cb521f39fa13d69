"""Records a launch under the interpreter, and compiles it in another process, as Triton cannot do both in one.

As a program, it says by its exit status whether the launch on its standard input compiles.
"""

import importlib
import io
import marshal
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

import torch

from ...harness.blame import compiling
from ...records.measurement import GpuKernel
from . import absent_gpu, spreading
from .launches import code_hash
from .loops import TENSOR_CORES, loops_of
from .older import tool

_WIDE_LOAD = re.compile(r"ld\.global\S*\.(v4\.\w32|v2\.\w64|v8\.)|cp\.async")
_REJECTED = 10


class NotFound(Exception):
    """A recorded launch cannot be put together again in this process."""


@dataclass(frozen=True)
class Launch:
    """A recorded launch, in the process that compiles it."""

    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    has_other_configs: bool

    @property
    def name(self) -> str:
        return str(self.kernel.fn.__name__)


def record(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes | None:
    """Pack an interpreted launch, without its tensors' contents. None if an argument cannot be pickled."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
            if isinstance(value, torch.Tensor):
                return "tensor", value.dtype, value.data_ptr() % 16
            if not isinstance(value, type(kernel)):
                return None
            source = vars(value)["fn"]
            if "<locals>" not in source.__qualname__:
                return "kernel", source.__module__, source.__qualname__
            # A kernel that a function makes has no name to be imported by.
            cells = [cell.cell_contents for cell in source.__closure__ or ()]
            parts = marshal.dumps(source.__code__), cells, source.__defaults__, source.__annotations__
            return "closure", source.__module__, *parts, value.kwargs

    try:
        Pickler(buffer := io.BytesIO()).dump((kernel, args, kwargs))
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError):
        return None
    return buffer.getvalue()


def compiles_elsewhere(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | None:
    """Ask a new process whether the compiler accepts an interpreted launch. None if it cannot tell."""
    if (launch := record(kernel, args, kwargs)) is None:
        return None
    variables = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", __name__, kernel.fn.__code__.co_filename]
    with compiling():
        status = subprocess.run(command, input=launch, env=variables, capture_output=True).returncode
    return {0: True, _REJECTED: False}.get(status)


def restore(record: bytes) -> Launch:
    """Put a launch together again, which imports its kernel. Raises NotFound if that cannot be done."""
    unpickler = _Unpickler(io.BytesIO(record))
    kernel, args, kwargs = unpickler.load()
    return Launch(kernel, args, kwargs, unpickler.is_tuned)


def compile_launch(launch: Launch, capability: int) -> Any:
    """Compile with the specialisation that a real launch would get. Triton keeps each, so it is compiled once."""
    absent_gpu.aim_at(capability)
    return launch.kernel.run(*launch.args, grid=(1,), warmup=True, **launch.kwargs)


@contextmanager
def as_an_autotuner_would(launch: Launch) -> Iterator[None]:
    """Pass over a config for the errors on which an autotuner takes another."""
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime.errors import OutOfResources, PTXASError

    try:
        yield
    except (OutOfResources, CompileTimeAssertionFailure, PTXASError):
        if not launch.has_other_configs:
            raise


def costs_of(launch: Launch, compiled: Any) -> GpuKernel:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        report = subprocess.check_output([tool("cuobjdump").path, "-res-usage", cubin.name], text=True)
    usage = {name: int(count) for name, count in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", report)}
    uses_tensor_cores = bool(TENSOR_CORES.search(compiled.asm["ptx"]))
    return GpuKernel(
        launch.name,
        launches=0,
        code=code_hash(compiled),
        registers=usage["REG"],
        spills=(usage["STACK"] + usage["LOCAL"]) // 4,  # as Triton counts them after a launch
        shared_bytes=compiled.metadata.shared,
        tensor_cores=uses_tensor_cores if uses_tensor_cores or "tt.dot" in compiled.asm["ttir"] else None,
        wide_loads=bool(_WIDE_LOAD.search(compiled.asm["ptx"])),
        **loops_of(compiled.asm["ptx"])._asdict(),
    )


class _Unpickler(pickle.Unpickler):
    is_tuned = False

    def load(self) -> Any:
        try:
            return super().load()
        except Exception as error:
            raise NotFound(f"{type(error).__name__}: {error}") from None

    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        from triton.runtime.jit import JITFunction

        if reference[0] == "tensor":
            _, dtype, misalignment = reference
            return torch.empty(32, dtype=dtype)[misalignment // dtype.itemsize :]
        found: Any = importlib.import_module(reference[1])
        if reference[0] == "closure":
            _, _, code, cells, defaults, annotations, options = reference
            function = FunctionType(marshal.loads(code), vars(found), None, defaults, tuple(map(CellType, cells)))
            function.__annotations__ = annotations
            return JITFunction(function, **options)
        for name in reference[2].split("."):
            found = getattr(found, name)
        while not isinstance(found, JITFunction):  # autotuners and heuristics have had their say already
            self.is_tuned |= len(getattr(found, "configs", ())) > 1
            found = found.fn
        return found


def _try_to_compile(launch: bytes, file: str) -> int:
    from triton.compiler.errors import CompilationError

    absent_gpu.answer_questions()
    spreading.install(1, None)
    function, args, kwargs = _Unpickler(io.BytesIO(launch)).load()
    if not os.path.samefile(function.fn.__code__.co_filename, file):  # noqa: PTH121
        raise NotFound("another copy of the kernel was imported")
    try:
        function.run(*args, grid=(1,), warmup=True, **kwargs)
    except (CompilationError, TypeError, KeyError):  # the last two for arguments that do not fit
        return _REJECTED
    return 0


if __name__ == "__main__":
    sys.exit(_try_to_compile(sys.stdin.buffer.read(), sys.argv[1]))
