"""Answers what libraries ask about the GPU on a machine that has none, as an H100 would.

Whether there is a GPU at all gets the true answer, unless `stand_in` is present. torch itself always gets the truth.
"""

import dis
import functools
import re
import sys
import traceback
import zlib
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any

import torch
import torch.utils._triton

from ...harness import blame
from .guard import Feature, allows


class _StandIn(SimpleNamespace):
    pass


CAPABILITY = 90
_PROPERTIES = _StandIn(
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
    "|dummy base class|requires CUDA support|has no attribute '_cuda_"
)


class _Device(nullcontext[None]):
    def __init__(self, device: object) -> None:
        super().__init__()


class Stream(torch.cpu.Stream):
    cuda_stream = 0

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def synchronize(self) -> None:
        pass


class _Generator:
    """A GPU's generator, whose state is a seed and an offset. Seeding the host's generator seeds it."""

    def __init__(self) -> None:
        self._states: dict[int, torch.Tensor] = {}

    def get_state(self) -> torch.Tensor:
        seed = self.initial_seed()
        return self._states.get(seed, torch.tensor([seed, 0]).view(torch.uint8)).clone()

    def set_state(self, state: torch.Tensor) -> None:
        torch.rand(())  # so that seeding the host again forgets this state
        self._states = {self.initial_seed(): state.clone()}

    def initial_seed(self) -> int:
        return zlib.crc32(torch.get_rng_state().numpy().tobytes())


@functools.cache
def answer_questions() -> None:
    """Put the answers in place, unless there is a GPU to ask."""
    if torch.cuda.is_available():
        return
    __import__("torch._dynamo")  # it notes torch's own functions as it is imported
    answers = {
        "current_device": 0,
        "current_stream": Stream(),
        "default_stream": Stream(),
        "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
        "get_device_name": _PROPERTIES.name,
        "get_device_properties": _PROPERTIES,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "mem_get_info": (_PROPERTIES.total_memory,) * 2,
        "set_device": None,
        "synchronize": None,
    }
    for name, answer in answers.items():
        _answer(torch.cuda, name, answer, _is_a_library)
    for name in ("range_push", "range_pop", "mark"):
        _answer(torch.cuda.nvtx, name, None, lambda _: True)
    _answer(torch.utils._triton, "has_triton", True, _is_a_library)
    _answer(torch.accelerator, "current_accelerator", torch.device("cuda"), _is_a_library)
    vars(torch.cuda).update(device=_Device, _DeviceGuard=_Device, default_generators=(_Generator(),))
    blame.excuses.append(_lack_of_a_gpu)
    aim_at(CAPABILITY)


def aim_at(capability: int) -> None:
    """Give Triton a driver that names this GPU, and can launch nothing."""
    if allows(Feature.DRIVER):
        import triton
        from triton.backends.compiler import GPUTarget

        driver = _StandIn(
            get_current_device=_giving(capability),  # Triton keeps its compiled kernels by device
            get_current_stream=_giving(0),
            get_current_target=_giving(GPUTarget("cuda", capability, 32)),
            get_active_torch_device=_giving(torch.device("cpu")),
            get_device_interface=_giving(torch.cuda),
            get_benchmarker=_giving(None),  # Triton 3.3 asks as soon as an autotuner is defined
            get_device_capability=_giving(divmod(capability, 10)),
            utils=_StandIn(get_device_properties=lambda _: dict(_TRITONS_PROPERTIES)),
        )
        triton.runtime.driver.set_active(driver)


def _giving(answer: object) -> Any:
    return lambda *_, **__: answer


def _answer(module: Any, name: str, answer: object, is_for: Callable[[FrameType], bool]) -> None:
    setattr(module, name, answering(getattr(module, name), answer, is_for))


def answering(truth: Callable[..., Any], answer: object, is_for: Callable[[FrameType], bool]) -> Callable[..., Any]:
    """Wrap a function so that some of its callers get a fixed answer."""

    @functools.wraps(truth)
    def question(*args: Any, **kwargs: Any) -> Any:
        return answer if is_for(sys._getframe(1)) else truth(*args, **kwargs)

    return question


def _is_a_library(asker: FrameType) -> bool:
    return bool(asker.f_globals.get("__name__", "").partition(".")[0] != "torch")


def may_want_a_gpu(error: BaseException) -> bool:
    """Whether the stand-in is worth a try: torch missed a GPU, or a function that speaks of CUDA raised on purpose."""
    innermost = error.__traceback__
    assert innermost
    while innermost.tb_next:
        innermost = innermost.tb_next
    code = innermost.tb_frame.f_code
    is_on_purpose = code.co_code[innermost.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    words = " ".join(map(str, (*code.co_names, *code.co_consts))).lower()
    return (is_on_purpose and "cuda" in words) or _lack_of_a_gpu(error) is not None


def _lack_of_a_gpu(error: BaseException) -> str | None:
    """Give a reason to skip, if an exception only shows that there is no GPU."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    signs = (
        _TORCH_HAS_NO_GPU.search(str(error)),
        Path(last.filename).is_relative_to(Path(torch.cuda.__file__).parent),
        isinstance(error, AttributeError) and isinstance(error.obj, _StandIn | Stream | _Generator),
        torch.version.cuda is None and "version.cuda" in (last.line or ""),
    )
    return f"the kernel needs a GPU: {blame.describe(error)}" if any(signs) else None
