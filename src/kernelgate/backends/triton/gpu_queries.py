"""Answers libraries' queries about the GPU as an H100 would, on a machine that has no GPU.

`torch.cuda.is_available` stays false, unless `emulated_gpu` is active. Callers inside torch always get the truth.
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

from ...harness import blame, torch_internals
from .guard import Feature, allows, internal


class _PartialShim(SimpleNamespace):
    """Imitates part of a GPU's object. A missing attribute of this class means that the caller needs a real GPU."""


_CAPABILITY = 90
_PROPERTIES = _PartialShim(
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
_TRITON_PROPERTIES = {
    "multiprocessor_count": _PROPERTIES.multi_processor_count,
    "max_shared_mem": _PROPERTIES.shared_memory_per_block_optin,
    "max_num_regs": _PROPERTIES.regs_per_multiprocessor,
    "warpSize": _PROPERTIES.warp_size,
    "sm_clock_rate": 1_980_000,
    "mem_clock_rate": 2_619_000,
    "mem_bus_width": 5120,
}
_NO_GPU_MESSAGES = re.compile(
    "not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|Cannot access accelerator|arguments from the 'CPU' backend"
    "|dummy base class|requires CUDA support|has no attribute '_cuda_"
)


class _DeviceContextShim(nullcontext[None]):
    """Replaces `torch.cuda.device` by a context that does nothing."""

    def __init__(self, device: object) -> None:
        super().__init__()


class StreamShim(torch.cpu.Stream):
    """Replaces `torch.cuda.Stream` by a stream of the host."""

    cuda_stream = 0

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def synchronize(self) -> None:
        """Do nothing, since work on the host is finished as soon as it is queued."""


class _GpuGeneratorShim:
    """Imitates a GPU's random generator, whose state is a seed and an offset. Seeding the host's generator seeds it."""

    def __init__(self) -> None:
        self._states: dict[int, torch.Tensor] = {}

    def get_state(self) -> torch.Tensor:
        """Return the state of this fake CUDA random generator, as a byte tensor that holds a seed and an offset.

        It is the state last given to `set_state`, or one derived from torch's CPU generator if that has changed since.
        """
        seed = self.initial_seed()
        return self._states.get(seed, torch.tensor([seed, 0]).view(torch.uint8)).clone()

    def set_state(self, state: torch.Tensor) -> None:
        """Store this fake CUDA generator's state, for `get_state` to return until torch's CPU generator changes."""
        torch.rand(())  # so that seeding the host again forgets this state
        self._states = {self.initial_seed(): state.clone()}

    def initial_seed(self) -> int:
        """Return a seed that is derived from the present state of the host's generator."""
        return zlib.crc32(torch.get_rng_state().numpy().tobytes())


@functools.cache
def install_answers() -> None:
    """On a machine without a GPU, permanently patch `torch.cuda` and Triton's driver to answer queries as an H100."""
    if torch.cuda.is_available():
        return
    torch_internals.import_dynamo()  # it notes torch's own functions as it is imported
    answers = {
        "current_device": 0,
        "current_stream": StreamShim(),
        "default_stream": StreamShim(),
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
        _patch_with_answer(torch.cuda, name, answer, _is_outside_torch)
    for name in ("range_push", "range_pop", "mark"):
        _patch_with_answer(torch.cuda.nvtx, name, None, lambda _: True)
    _patch_with_answer(torch_internals.triton_support, "has_triton", True, _is_outside_torch)
    _patch_with_answer(torch.accelerator, "current_accelerator", torch.device("cuda"), _is_outside_torch)
    vars(torch.cuda).update(
        device=_DeviceContextShim, _DeviceGuard=_DeviceContextShim, default_generators=(_GpuGeneratorShim(),)
    )
    blame.skip_reason_finders.append(_missing_gpu_skip_reason)
    set_compile_target(_CAPABILITY)


def set_compile_target(capability: int) -> None:
    """Give Triton a dummy driver, so that it compiles for a compute capability such as 90. It can launch nothing."""
    if allows(Feature.DRIVER):
        target = internal("backends.compiler:GPUTarget")("cuda", capability, 32)
        driver = _PartialShim(
            get_current_device=_always_returning(capability),  # Triton keeps its compiled kernels by device
            get_current_stream=_always_returning(0),
            get_current_target=_always_returning(target),
            get_active_torch_device=_always_returning(torch.device("cpu")),
            get_device_interface=_always_returning(torch.cuda),
            get_benchmarker=_always_returning(None),  # Triton 3.3 asks as soon as an autotuner is defined
            get_device_capability=_always_returning(divmod(capability, 10)),
            utils=_PartialShim(get_device_properties=lambda _: dict(_TRITON_PROPERTIES)),
        )
        internal("runtime:driver").set_active(driver)


def _always_returning(answer: object) -> Any:
    """Return a function that ignores its arguments and returns `answer`."""
    return lambda *_, **__: answer


def _patch_with_answer(module: Any, name: str, answer: object, applies_to: Callable[[FrameType], bool]) -> None:
    """Permanently patch the function `module.name` to return the constant `answer` to some of its callers.

    `applies_to` is given the caller's stack frame. If it returns false, the original function runs.
    """
    setattr(module, name, with_fixed_answer(getattr(module, name), answer, applies_to))


def with_fixed_answer(
    original: Callable[..., Any], answer: object, applies_to: Callable[[FrameType], bool]
) -> Callable[..., Any]:
    """Wrap a function so that it returns `answer` whenever `applies_to` accepts the frame of its caller."""

    @functools.wraps(original)
    def answer_or_call(*args: Any, **kwargs: Any) -> Any:
        """Return the fixed answer if it applies to the caller's frame, and otherwise call the original function."""
        return answer if applies_to(sys._getframe(1)) else original(*args, **kwargs)

    return answer_or_call


def _is_outside_torch(caller: FrameType) -> bool:
    """Return whether a frame runs code that is not part of the torch package."""
    return bool(caller.f_globals.get("__name__", "").partition(".")[0] != "torch")


def is_missing_gpu_error(error: BaseException) -> bool:
    """Return whether an exception suggests that its code needs CUDA, so that the emulated GPU is worth a try.

    That is so if torch missed a GPU, or if a `raise` statement in a function that mentions CUDA raised it.
    """
    innermost = error.__traceback__
    assert innermost
    while innermost.tb_next:
        innermost = innermost.tb_next
    code = innermost.tb_frame.f_code
    is_on_purpose = code.co_code[innermost.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    mentions_cuda = "cuda" in " ".join(map(str, (*code.co_names, *code.co_consts))).lower()
    return (is_on_purpose and mentions_cuda) or _missing_gpu_skip_reason(error) is not None


def _missing_gpu_skip_reason(error: BaseException) -> str | None:
    """Return a reason to skip the case if an exception only shows that there is no GPU, and otherwise None."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    signs = (
        _NO_GPU_MESSAGES.search(str(error)),
        Path(last.filename).is_relative_to(Path(torch.cuda.__file__).parent),
        isinstance(error, AttributeError) and isinstance(error.obj, _PartialShim | StreamShim | _GpuGeneratorShim),
        torch.version.cuda is None and "version.cuda" in (last.line or ""),
    )
    return f"the kernel needs a GPU: {blame.describe_exception(error)}" if any(signs) else None
