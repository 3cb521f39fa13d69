"""Answers libraries' queries about the GPU as one card would, by default an H100, in a process that has no GPU.

`torch.cuda.is_available` stays false, unless `emulated_gpu` is active. Callers inside torch always get the truth.
"""

import dis
import functools
import os
import re
import sys
import traceback
import zlib
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any, cast

import torch

from ...harness import blame, torch_internals
from ...records.targets import CARDS, DEFAULT_TARGET, MAX_THREADS, Card, Target
from . import CARD_VARIABLE
from .guard import Feature, allows, internal


class _PartialShim(SimpleNamespace):
    """Imitates part of a GPU's object. A missing attribute of this class means that the caller needs a real GPU."""


# What `torch.version.hip` and `torch.version.cuda` are said to be, where the card needs another build than this one.
_HIP_VERSION = "7.0.51831"
_CUDA_VERSION = "12.8"
_REGISTERS_PER_MULTIPROCESSOR = 65536
_NO_GPU_MESSAGES = re.compile(
    "not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|Cannot access accelerator|arguments from the 'CPU' backend"
    "|dummy base class|requires CUDA support|has no attribute '_cuda_|CUDA_HOME environment variable is not set"
    # A CUDA build of torch passes some calls straight to the runtime.
    "|driver version is insufficient|driver is a stub library|no CUDA-capable device|invalid argument to exchangeDevice"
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
    """Without a GPU, permanently patch `torch.cuda` and Triton's driver to answer queries as this process's card."""
    if torch.cuda.is_available():
        return
    torch_internals.import_dynamo()  # it notes torch's own functions as it is imported
    card = CARDS[_get_own_target()]
    properties = _describe_as_torch(card)
    answers = {
        "current_device": 0,
        "current_stream": StreamShim(),
        "default_stream": StreamShim(),
        "get_device_capability": card.capability,
        "get_device_name": card.name,
        "get_device_properties": properties,
        "is_current_stream_capturing": False,
        "mem_get_info": (properties.total_memory,) * 2,
        "set_device": None,
        "synchronize": None,
    }
    for name, answer in answers.items():
        _patch_with_answer(torch.cuda, name, answer, _is_outside_torch)
    _answer_bfloat16_query(card)
    if _get_own_target() != DEFAULT_TARGET:  # which leaves code a path for the CPU
        _answer_version_queries(card)
    for name in ("range_push", "range_pop", "mark"):
        _patch_with_answer(torch.cuda.nvtx, name, None, lambda _: True)
    _patch_with_answer(torch_internals.triton_support, "has_triton", True, _is_outside_torch)
    _patch_with_answer(torch.accelerator, "current_accelerator", torch.device("cuda"), _is_outside_torch)
    vars(torch.cuda).update(
        device=_DeviceContextShim, _DeviceGuard=_DeviceContextShim, default_generators=(_GpuGeneratorShim(),)
    )
    blame.skip_reason_finders.append(_missing_gpu_skip_reason)
    set_compile_target(card.arch)


def set_compile_target(arch: int | str) -> None:
    """Give Triton a dummy driver, so that it compiles for an architecture such as 90 or "gfx942". It runs nothing."""
    if allows(Feature.DRIVER):
        card = next(card for card in CARDS.values() if card.arch == arch)
        target = internal("backends.compiler:GPUTarget")("hip" if card.is_amd else "cuda", arch, card.warp_size)
        driver = _PartialShim(
            # Triton keeps its compiled kernels by device.
            get_current_device=_always_returning(int(str(arch).removeprefix("gfx"))),
            get_current_stream=_always_returning(0),
            get_current_target=_always_returning(target),
            get_active_torch_device=_always_returning(torch.device("cpu")),
            get_device_interface=_always_returning(torch.cuda),
            get_benchmarker=_always_returning(None),
            get_device_capability=_always_returning(card.capability),
            utils=_PartialShim(get_device_properties=lambda _: _describe_as_triton(card)),
        )
        internal("runtime:driver").set_active(driver)


def _get_own_target() -> Target:
    """Return the target whose card this process passes for."""
    return cast(Target, os.environ.get(CARD_VARIABLE, DEFAULT_TARGET))


def _describe_as_torch(card: Card) -> _PartialShim:
    """Return what `torch.cuda.get_device_properties` gives for a card."""
    # From sm_80 on, the driver keeps this much of a multiprocessor's shared memory for each program.
    reserved_bytes = 1 << 10 if not card.is_amd and card.capability >= (8, 0) else 0
    return _PartialShim(
        name=card.name,
        major=card.capability[0],
        minor=card.capability[1],
        multi_processor_count=card.multiprocessors,
        total_memory=card.memory_gb << 30,
        L2_cache_size=card.l2_cache_mb << 20,
        warp_size=card.warp_size,
        regs_per_multiprocessor=_REGISTERS_PER_MULTIPROCESSOR,
        max_threads_per_block=MAX_THREADS,
        max_threads_per_multi_processor=card.threads_per_multiprocessor,
        shared_memory_per_block=card.shared_bytes if card.is_amd else 48 << 10,
        shared_memory_per_block_optin=card.shared_bytes,
        shared_memory_per_multiprocessor=card.shared_bytes + reserved_bytes,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=f"{card.gfx}:sramecc+:xnack-" if card.is_amd else card.name,
    )


def _describe_as_triton(card: Card) -> dict[str, object]:
    """Return what Triton's `get_device_properties` gives for a card. The clock rates and the bus are an H100's."""
    properties: dict[str, object] = {
        "multiprocessor_count": card.multiprocessors,
        "max_shared_mem": card.shared_bytes,
        "max_num_regs": _REGISTERS_PER_MULTIPROCESSOR,
        "warpSize": card.warp_size,
        "sm_clock_rate": 1_980_000,
        "mem_clock_rate": 2_619_000,
        "mem_bus_width": 5120,
    }
    if card.is_amd:
        properties |= {
            "arch": _describe_as_torch(card).gcnArchName,
            "max_threads_per_sm": card.threads_per_multiprocessor,
        }
    return properties


def _answer_bfloat16_query(card: Card) -> None:
    """Patch `torch.cuda.is_bf16_supported`. torch counts the emulation of older cards, unless it is told not to."""
    original = torch.cuda.is_bf16_supported

    @functools.wraps(original)
    def is_bf16_supported(including_emulation: bool = True) -> bool:
        """Return the card's answer, or the true one to torch itself."""
        if not _is_outside_torch(sys._getframe(1)):
            return original(including_emulation)
        return including_emulation or card.capability >= (8, 0)

    torch.cuda.is_bf16_supported = is_bf16_supported


def _answer_version_queries(card: Card) -> None:
    """Make `torch.version` tell callers outside torch that this is a build for the card's vendor."""

    def answering(name: str, answer: str | None) -> property:
        """Return a property of the module that is `answer`, and its true value inside torch."""
        return property(
            lambda module: answer if _is_outside_torch(sys._getframe(1)) else vars(module)[name],
            lambda module, value: vars(module).update({name: value}),
        )

    class VersionModule(ModuleType):
        hip = answering("hip", _HIP_VERSION if card.is_amd else None)
        cuda = answering("cuda", None if card.is_amd else torch.version.cuda or _CUDA_VERSION)

    torch.version.__class__ = VersionModule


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
        _get_own_target() == DEFAULT_TARGET and torch.version.cuda is None and "version.cuda" in (last.line or ""),
    )
    return f"the kernel needs a GPU: {blame.describe_exception(error)}" if any(signs) else None
