"""Lets code that says "cuda" run in the interpreter, by standing in for one GPU whose memory is the host's.

To the project and its libraries, every tensor lies on `cuda:0`, unless they have just made it on the host or moved it
there. torch, Triton and kernelgate itself always get the truth. `absent_gpu` answers what kind of GPU this is.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
import torch.jit._builtins
import torch.utils._device

from . import absent_gpu, autocast
from .interpreter import budget

_GPU, _HOST = torch.device("cuda", 0), torch.device("cpu")
_PLATFORM = ("torch", "triton", "kernelgate")
# An attribute of the tensors that are known to be on the host.
_ON_THE_HOST = "_kernelgate_on_the_host"
# An attribute of the contexts that were asked to make the GPU the default device.
_FOR_THE_GPU = "_kernelgate_for_the_gpu"
_SIZED_FACTORIES = ("empty", "zeros", "ones", "full", "rand", "randn", "randint", "empty_strided")
_FACTORIES = (
    *_SIZED_FACTORIES,
    *("tensor", "scalar_tensor", "arange", "linspace", "logspace", "eye", "randperm", "tril_indices", "triu_indices"),
    *("hann_window", "hamming_window"),
)
# Without a `device`, these take that of a tensor among their arguments.
_FOLLOWERS = (
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("as_tensor", "asarray", "normal", "sparse_coo_tensor"),
)
_FOLLOWING_METHODS = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "new_empty_strided")
_MEMORY_QUESTIONS = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")


@contextmanager
def present() -> Iterator[None]:
    """Stand in for a GPU inside the block."""
    torch.utils._device._device_constructors()  # it keeps the functions that it first sees
    with ExitStack() as patches:
        for owner, name, replacement in (*_tensors(), *_runtime()):
            patches.enter_context(patch.object(owner, name, replacement))
        patches.enter_context(autocast.as_on_a_gpu())
        # torch.compile would make code for the GPU, and cannot trace an interpreted kernel.
        patches.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def is_a_replacement(function: object) -> bool:
    """Whether a function only passes its arguments on to one of torch's."""
    return getattr(getattr(function, "__code__", None), "co_filename", None) == __file__


def _tensors() -> Iterator[tuple[Any, str, Any]]:
    for name in (*_FACTORIES, *_FOLLOWERS):
        factory = _on_the_host(getattr(torch, name), is_follower=name in _FOLLOWERS)
        torch.jit._builtins._register_builtin(factory, f"aten::{name}")
        yield torch, name, factory
    for name in _FOLLOWING_METHODS:
        yield torch.Tensor, name, _on_the_host(getattr(torch.Tensor, name), is_follower=True)
    for name, on_the_gpu in (("device", _GPU), ("is_cuda", True), ("is_cpu", False)):
        yield torch.Tensor, name, property(_claiming(getattr(torch.Tensor, name).__get__, on_the_gpu))
    yield torch.Tensor, "get_device", _claiming(torch.Tensor.get_device, 0)
    yield from _moves()


def _on_the_host(factory: Callable[..., Any], is_follower: bool) -> Callable[..., Any]:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if _is_the_gpu(device):
            kwargs["device"] = _HOST
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if _is_the_platform(sys._getframe(1)):
            return factory(*args, **kwargs)
        if factory.__name__ in _SIZED_FACTORIES:
            budget.allocate(_elements(args, kwargs))
        tensor = factory(*args, **kwargs)
        goes_to_the_default = device is None and not is_follower and not _defaults_to_the_gpu()
        if goes_to_the_default or str(device) == "cpu":
            setattr(tensor, _ON_THE_HOST, True)
        return tensor

    return make


def _defaults_to_the_gpu() -> bool:
    modes = torch.overrides._get_current_function_mode_stack()
    contexts = [mode for mode in modes if isinstance(mode, torch.utils._device.DeviceContext)]
    return bool(contexts) and getattr(contexts[-1], _FOR_THE_GPU, False)


def _elements(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    shapes = [value for value in (kwargs.get("size"), *args) if isinstance(value, tuple | list)]
    sizes = shapes[0] if shapes else args
    if str(kwargs.get("device")) == "meta" or not all(isinstance(size, int) for size in sizes):
        return 0
    return math.prod(sizes)


def _claiming(truth: Callable[[torch.Tensor], Any], on_the_gpu: object) -> Callable[[torch.Tensor], Any]:
    def answer(tensor: torch.Tensor) -> Any:
        if _is_the_platform(sys._getframe(1)) or _ON_THE_HOST in vars(tensor) or tensor.is_meta:
            return truth(tensor)
        return on_the_gpu

    return answer


def _moves() -> Iterator[tuple[Any, str, Any]]:
    """Replace the ways to move a tensor. Between the host and the GPU they copy, as the real ones do."""
    move, stay = torch.Tensor.to, torch.Tensor.cpu

    def moved(tensor: torch.Tensor, to_the_gpu: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        if to_the_gpu == (_ON_THE_HOST in vars(tensor)) and len(args) < 3:
            kwargs["copy"] = True
        result = move(tensor, _HOST, *args, **kwargs)
        if not to_the_gpu:
            setattr(result, _ON_THE_HOST, True)
        return result

    def to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        device = kwargs.get("device", args[0] if args else None)
        to_the_host = isinstance(device, str | torch.device) and str(device) == "cpu"
        if not _is_the_gpu(device) and (not to_the_host or _is_the_platform(sys._getframe(1))):
            return move(tensor, *args, **kwargs)
        others = args if kwargs.pop("device", None) is not None else args[1:]
        return moved(tensor, not to_the_host, others, kwargs)

    def cuda(tensor: torch.Tensor, device: object = None, non_blocking: bool = False, **kwargs: Any) -> torch.Tensor:
        return moved(tensor, True, (), kwargs)

    def cpu(tensor: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        if _is_the_platform(sys._getframe(1)):
            return stay(tensor, **kwargs)
        return moved(tensor, False, (), kwargs)

    yield torch.Tensor, "to", to
    yield torch.Tensor, "cuda", cuda
    yield torch.Tensor, "cpu", cpu
    yield torch.Tensor, "pin_memory", lambda tensor, *_: tensor


def _runtime() -> Iterator[tuple[Any, str, Any]]:
    """Replace what `torch.cuda` offers besides facts about the GPU."""
    answers = {"is_available": True, "device_count": 1, "reset_peak_memory_stats": None, "empty_cache": None}
    for name, answer in (answers | dict.fromkeys(_MEMORY_QUESTIONS, 0)).items():
        yield torch.cuda, name, absent_gpu.answering(getattr(torch.cuda, name), answer, _is_the_project)
    for name, answer in (("is_available", True), ("device_count", 1), ("synchronize", None)):
        yield torch.accelerator, name, absent_gpu.answering(getattr(torch.accelerator, name), answer, _is_the_project)
    yield torch.cuda, "Stream", absent_gpu.Stream
    yield torch.cuda, "stream", lambda stream: nullcontext()
    yield torch.cuda, "get_rng_state", lambda device="cuda": torch.get_rng_state()
    yield torch.cuda, "set_rng_state", lambda state, device="cuda": torch.set_rng_state(state)
    yield torch, "Generator", _Generator

    set_default = torch.utils._device.DeviceContext.__init__

    def default_to_the_host(context: Any, device: Any) -> None:
        set_default(context, _host_for(device))
        setattr(context, _FOR_THE_GPU, _is_the_gpu(device))

    yield torch.utils._device.DeviceContext, "__init__", default_to_the_host


class _GeneratorType(type):
    def __call__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator(_host_for(device))

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(metaclass=_GeneratorType):
    pass


def _is_the_gpu(device: object) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


def _host_for(device: Any) -> Any:
    return "cpu" if _is_the_gpu(device) else device


def _is_the_platform(asker: FrameType) -> bool:
    return asker.f_globals.get("__name__", "").partition(".")[0] in _PLATFORM


def _is_the_project(asker: FrameType) -> bool:
    return not _is_the_platform(asker)
