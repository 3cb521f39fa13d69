"""Lets code that says "cuda" run in the interpreter, by emulating one GPU whose memory is the host's.

To the project and its libraries, every tensor lies on `cuda:0`, unless they have just made it on the host or moved it
there. torch, Triton and kernelgate itself always get the truth. `gpu_queries` says what kind of GPU this is.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch

from ...harness import torch_internals
from ...patching import patched
from . import autocast, gpu_queries
from .interpreter import budget

# An object, the name of one of its attributes, and the replacement for that attribute.
_Patch = tuple[Any, str, Any]

_GPU = torch.device("cuda", 0)
_HOST = torch.device("cpu")
# The packages that see where tensors really are.
_FRAMEWORKS = ("torch", "triton", "kernelgate")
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
_DEVICE_INHERITING_FACTORIES = (
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("as_tensor", "asarray", "normal", "sparse_coo_tensor"),
)
_DEVICE_INHERITING_METHODS = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "new_empty_strided")
_MEMORY_QUERIES = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")


@contextmanager
def emulating_gpu() -> Iterator[None]:
    """Inside the block, make the CPU look like one CUDA device to the project's code."""
    torch_internals.cache_device_constructors()  # it keeps the functions that it first sees
    with ExitStack() as patches:
        for owner, name, replacement in (*_tensor_patches(), *_runtime_patches()):
            patches.enter_context(patched(owner, **{name: replacement}))
        patches.enter_context(autocast.emulating_cuda_autocast())
        # torch.compile would make code for the GPU, and cannot trace an interpreted kernel.
        patches.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def is_emulation_wrapper(function: object) -> bool:
    """Return whether a function is one of the emulated GPU's wrappers, which only pass their arguments on to torch."""
    return getattr(getattr(function, "__code__", None), "co_filename", None) == __file__


def _tensor_patches() -> Iterator[_Patch]:
    """Yield (owner, attribute name, replacement) patches that make CPU tensors pass for CUDA tensors.

    They cover torch's tensor factories, and the methods that tell or change a tensor's device.
    """
    for name in (*_FACTORIES, *_DEVICE_INHERITING_FACTORIES):
        factory = _wrap_factory(getattr(torch, name), inherits_device=name in _DEVICE_INHERITING_FACTORIES)
        torch_internals.register_torchscript_builtin(factory, f"aten::{name}")
        yield torch, name, factory
    for name in _DEVICE_INHERITING_METHODS:
        yield torch.Tensor, name, _wrap_factory(getattr(torch.Tensor, name), inherits_device=True)
    for name, gpu_answer in (("device", _GPU), ("is_cuda", True), ("is_cpu", False)):
        yield torch.Tensor, name, property(_with_gpu_answer(getattr(torch.Tensor, name).__get__, gpu_answer))
    yield torch.Tensor, "get_device", _with_gpu_answer(torch.Tensor.get_device, 0)
    yield from _transfer_patches()


def _wrap_factory(factory: Callable[..., Any], inherits_device: bool) -> Callable[..., Any]:
    """Wrap a tensor factory, such as `torch.zeros`, so that it allocates on the host when it is asked for the GPU.

    `inherits_device` says that the factory takes its default device from a tensor argument, as `zeros_like` does.
    """

    @functools.wraps(factory)
    def make_tensor(*args: Any, **kwargs: Any) -> Any:
        """Call the torch factory with any CUDA device replaced by the CPU, and return the tensor.

        If the code under test asked for the CPU, the tensor is tagged so that it does not pretend to be on the GPU.
        """
        device = kwargs.get("device")
        if _is_gpu_device(device):
            kwargs["device"] = _HOST
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if _is_framework_code(sys._getframe(1)):
            return factory(*args, **kwargs)
        if factory.__name__ in _SIZED_FACTORIES:
            budget.check_allocation(_count_requested_elements(args, kwargs))
        tensor = factory(*args, **kwargs)
        defaults_to_the_host = device is None and not inherits_device and not _is_gpu_the_default_device()
        if defaults_to_the_host or str(device) == "cpu":
            setattr(tensor, _ON_THE_HOST, True)
        return tensor

    return make_tensor


def _is_gpu_the_default_device() -> bool:
    """Return whether `torch.set_default_device` or `with torch.device(...)` has made "cuda" the default."""
    contexts = torch_internals.active_device_contexts()
    return bool(contexts) and getattr(contexts[-1], _FOR_THE_GPU, False)


def _count_requested_elements(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Return the number of elements that a tensor factory's arguments ask for, or 0 if unknown or on "meta"."""
    shapes = [value for value in (kwargs.get("size"), *args) if isinstance(value, tuple | list)]
    sizes = shapes[0] if shapes else args
    if str(kwargs.get("device")) == "meta" or not all(isinstance(size, int) for size in sizes):
        return 0
    return math.prod(sizes)


def _with_gpu_answer(original: Callable[[torch.Tensor], Any], gpu_answer: object) -> Callable[[torch.Tensor], Any]:
    """Wrap a getter such as `Tensor.is_cuda` to return `gpu_answer` for CPU tensors that pretend to be on a GPU.

    Callers inside torch, Triton and kernelgate still get the true value.
    """

    def get_attribute(tensor: torch.Tensor) -> Any:
        """Return a device attribute of a tensor, such as `is_cuda`, faked as if the CPU tensor were on a GPU.

        The true value is returned to torch, Triton and kernelgate, and for meta tensors and those meant to be on the
        CPU.
        """
        if _is_framework_code(sys._getframe(1)) or _ON_THE_HOST in vars(tensor) or tensor.is_meta:
            return original(tensor)
        return gpu_answer

    return get_attribute


def _transfer_patches() -> Iterator[_Patch]:
    """Yield (owner, attribute name, replacement) patches that fake moves of tensors between the CPU and a GPU.

    They cover `Tensor.to`, `cuda`, `cpu` and `pin_memory`. A change of device makes a copy, as on a real GPU.
    """
    original_to, original_cpu = torch.Tensor.to, torch.Tensor.cpu

    def transfer(tensor: torch.Tensor, to_the_gpu: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        """Fake moving a tensor to the GPU, or back to the CPU, and return the result, which really stays in CPU memory.

        It is a copy if the pretended device changes. `args` and `kwargs` are passed on to `Tensor.to`.
        """
        changes_device = to_the_gpu == (_ON_THE_HOST in vars(tensor))
        if changes_device and len(args) < 3:  # a third positional argument would be `copy` itself
            kwargs["copy"] = True
        result = original_to(tensor, _HOST, *args, **kwargs)
        if not to_the_gpu:
            setattr(result, _ON_THE_HOST, True)
        return result

    def to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Replace `Tensor.to`: emulate a move to or from the GPU, and leave any other conversion to torch."""
        device = kwargs.get("device", args[0] if args else None)
        to_the_host = isinstance(device, str | torch.device) and str(device) == "cpu"
        is_emulated = _is_gpu_device(device) or (to_the_host and not _is_framework_code(sys._getframe(1)))
        if not is_emulated:
            return original_to(tensor, *args, **kwargs)
        others = args if kwargs.pop("device", None) is not None else args[1:]
        return transfer(tensor, not to_the_host, others, kwargs)

    def cuda(tensor: torch.Tensor, device: object = None, non_blocking: bool = False, **kwargs: Any) -> torch.Tensor:
        """Replace `Tensor.cuda`: return the tensor on the emulated GPU."""
        return transfer(tensor, True, (), kwargs)

    def cpu(tensor: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        """Replace `Tensor.cpu`: return the tensor marked as being on the host."""
        if _is_framework_code(sys._getframe(1)):
            return original_cpu(tensor, **kwargs)
        return transfer(tensor, False, (), kwargs)

    yield torch.Tensor, "to", to
    yield torch.Tensor, "cuda", cuda
    yield torch.Tensor, "cpu", cpu
    yield torch.Tensor, "pin_memory", lambda tensor, *_: tensor


def _runtime_patches() -> Iterator[_Patch]:
    """Yield (owner, attribute name, replacement) patches that make torch act as if one CUDA device were present.

    They cover CUDA's availability, memory statistics, streams, random generators and the default device.
    """
    answers = {"is_available": True, "device_count": 1, "reset_peak_memory_stats": None, "empty_cache": None}
    for name, answer in (answers | dict.fromkeys(_MEMORY_QUERIES, 0)).items():
        yield torch.cuda, name, gpu_queries.with_fixed_answer(getattr(torch.cuda, name), answer, _is_project_code)
    for name, answer in (("is_available", True), ("device_count", 1), ("synchronize", None)):
        original = getattr(torch.accelerator, name)
        yield torch.accelerator, name, gpu_queries.with_fixed_answer(original, answer, _is_project_code)
    yield torch.cuda, "Stream", gpu_queries.StreamShim
    yield torch.cuda, "stream", lambda stream: nullcontext()
    yield torch.cuda, "get_rng_state", lambda device="cuda": torch.get_rng_state()
    yield torch.cuda, "set_rng_state", lambda state, device="cuda": torch.set_rng_state(state)
    yield torch, "Generator", _HostGenerator

    original_init = torch_internals.DeviceContext.__init__

    def init_device_context(context: Any, device: Any) -> None:
        """Initialise torch's default-device context with the CPU in place of the GPU, and note which was asked for."""
        original_init(context, _cpu_in_place_of_gpu(device))
        setattr(context, _FOR_THE_GPU, _is_gpu_device(device))

    yield torch_internals.DeviceContext, "__init__", init_device_context


class _HostGeneratorType(type):
    """The metaclass that makes `_HostGenerator` construct, and match, torch's real generators."""

    def __call__(cls, device: Any = "cpu") -> Any:
        """Return a real `torch.Generator`, on the CPU if `device` is a GPU."""
        return torch_internals.RealGenerator(_cpu_in_place_of_gpu(device))

    def __instancecheck__(cls, instance: object) -> bool:
        """Return whether an object is a real `torch.Generator`."""
        return isinstance(instance, torch_internals.RealGenerator)


class _HostGenerator(metaclass=_HostGeneratorType):
    """Replaces `torch.Generator`, and gives a generator of the host for a CUDA device."""


def _is_gpu_device(device: object) -> bool:
    """Return whether a `device` argument names a CUDA device, by name or by index."""
    if type(device) is int:
        return True
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def _cpu_in_place_of_gpu(device: Any) -> Any:
    """Return "cpu" for a `device` argument that names a CUDA device, and any other unchanged."""
    return "cpu" if _is_gpu_device(device) else device


def _is_framework_code(caller: FrameType) -> bool:
    """Return whether a frame runs code of torch, Triton or kernelgate."""
    return caller.f_globals.get("__name__", "").partition(".")[0] in _FRAMEWORKS


def _is_project_code(caller: FrameType) -> bool:
    """Return whether a frame runs code outside torch, Triton and kernelgate."""
    return not _is_framework_code(caller)
