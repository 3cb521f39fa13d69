"""Answers what libraries ask about the GPU on a machine that has none, as an H100 would.

A question that chooses between paths, such as `torch.cuda.is_available()`, gets the true answer. Where it only guards
an `assert` or a `raise`, it is a demand, and the interpreter meets it.
"""

import ast
import functools
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ...harness import blame
from .guard import Feature, allows

CAPABILITY = 90
_PROPERTIES = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    warp_size=32,
    regs_per_multiprocessor=65536,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    shared_memory_per_multiprocessor=228 << 10,
    is_integrated=0,
    is_multi_gpu_board=0,
    gcnArchName="NVIDIA H100 80GB HBM3",
)
_TRITONS_PROPERTIES = {
    "multiprocessor_count": _PROPERTIES.multi_processor_count,
    "max_shared_mem": _PROPERTIES.shared_memory_per_block_optin,
    "max_num_regs": _PROPERTIES.regs_per_multiprocessor,
    "warpSize": _PROPERTIES.warp_size,
    "sm_clock_rate": 1_980_000,
    "mem_clock_rate": 2_619_000,
    "mem_bus_width": 5120,
}
_TORCH_HAS_NO_GPU = re.compile(
    "not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|Cannot access accelerator|arguments from the 'CPU' backend"
)


class _Device(nullcontext[None]):
    def __init__(self, device: object) -> None:
        super().__init__()


class _Stream(torch.cpu.Stream):
    cuda_stream = 0

    def synchronize(self) -> None:
        pass


@functools.cache
def stand_in() -> None:
    """Put the answers in place, unless there is a GPU to ask."""
    if torch.cuda.is_available():
        return
    answers = {
        "current_device": 0,
        "current_stream": _Stream(),
        "default_stream": _Stream(),
        "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
        "get_device_name": _PROPERTIES.name,
        "get_device_properties": _PROPERTIES,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "mem_get_info": (_PROPERTIES.total_memory,) * 2,
        "set_device": None,
        "synchronize": None,
    }
    replacements = {name: _giving(answer) for name, answer in answers.items()}
    replacements |= {"device": _Device, "_DeviceGuard": _Device, "is_available": lambda: _is_demanded()}
    vars(torch.cuda).update(replacements)
    is_cuda = torch.Tensor.is_cuda
    torch.Tensor.is_cuda = property(lambda it: is_cuda.__get__(it) or _is_demanded())  # type: ignore[assignment]
    blame.excuses.append(_lack_of_a_gpu)
    aim_at(CAPABILITY)


def aim_at(capability: int) -> None:
    """Give Triton a driver that names this GPU, and can launch nothing."""
    if allows(Feature.DRIVER):
        import triton
        from triton.backends.compiler import GPUTarget

        driver = SimpleNamespace(
            get_current_device=_giving(capability),  # Triton keeps its compiled kernels by device
            get_current_stream=_giving(0),
            get_current_target=_giving(GPUTarget("cuda", capability, 32)),
            get_active_torch_device=_giving(torch.device("cpu")),
            get_device_interface=_giving(torch.cuda),
            get_device_capability=_giving(divmod(capability, 10)),
            utils=SimpleNamespace(get_device_properties=lambda _: dict(_TRITONS_PROPERTIES)),
        )
        triton.runtime.driver.set_active(driver)


def _giving(answer: object) -> Any:
    return lambda *_, **__: answer


def _is_demanded() -> bool:
    """Whether the code that asks for CUDA would only raise without it, and has Triton kernels to run."""
    asker = sys._getframe(2)
    if asker.f_globals.get("__name__", "").partition(".")[0] in ("torch", "triton"):
        return False
    return asker.f_lineno in _demands_in(asker.f_code.co_filename).met


def _lack_of_a_gpu(error: BaseException) -> str | None:
    last = traceback.extract_tb(error.__traceback__)[-1]
    if last.lineno in _demands_in(last.filename).raising or _TORCH_HAS_NO_GPU.search(str(error)):
        return f"the kernel needs a GPU: {blame.describe(error)}"
    return None


class _Demands(NamedTuple):
    """The lines of a file that demand CUDA and can be told yes, and those that raise where they cannot."""

    met: set[int]
    raising: set[int]


@functools.cache
def _demands_in(file: str) -> _Demands:
    source, demands = "".join(linecache.getlines(file)), _Demands(set(), set())
    with suppress(SyntaxError):  # the file has changed since its import
        for test, must_hold, failure in _conditions(ast.parse(source)):
            for question in _asking_for_cuda(test, must_hold):
                if isinstance(question, ast.Attribute) and "triton" in source:
                    demands.met.update(_lines(question))
                else:
                    demands.raising.update(_lines(failure))
    return demands


def _conditions(module: ast.Module) -> Iterator[tuple[ast.expr, bool, ast.stmt]]:
    """Yield each test that guards an exception, the value that avoids it, and the statement that raises."""
    for node in ast.walk(module):
        if isinstance(node, ast.Assert):
            yield node.test, True, node
        elif isinstance(node, ast.If):
            for must_hold, branch in ((False, node.body), (True, node.orelse)):
                if branch and isinstance(branch[-1], ast.Raise):
                    yield node.test, must_hold, branch[-1]


def _asking_for_cuda(test: ast.AST, must_hold: bool) -> Iterator[ast.expr]:
    if isinstance(test, ast.Attribute) and ast.unparse(test).endswith((".is_cuda", "cuda.is_available")):
        yield from [test] if must_hold else []
    elif isinstance(test, ast.Compare) and "'cuda'" in ast.unparse(test):
        yield from [test] if must_hold == isinstance(test.ops[0], ast.Eq | ast.In) else []
    else:
        is_negated = isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not)
        for part in ast.iter_child_nodes(test):
            yield from _asking_for_cuda(part, must_hold != is_negated)


def _lines(node: ast.expr | ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
