"""Defines `Backend`, the interface through which a worker uses its device, and opens the right backend."""

import pkgutil
import platform
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch

from ..errors import InfrastructureError
from ..records.case import Device, Requirements
from ..records.measurement import Conditions, GpuKernel
from ..records.requests import WorkerSpec
from ..records.result import Gap
from ..records.run import Environment
from . import device_kinds, host_kind, no_backend_error

DeviceCall = Callable[[], object]
# Does the untimed part of a call, and returns the timed part.
Prepare = Callable[[], DeviceCall]


@dataclass(frozen=True)
class DeviceSample:
    """The device's time, kernel launches and host synchronisations for one call."""

    microseconds: float
    launches: int | None = None
    syncs: int | None = None
    # The name and microseconds of each launch.
    parts: tuple[tuple[str, float], ...] = ()
    # The names of the launched kernels that are not torch's own. None if that is not known.
    non_torch_kernels: frozenset[str] | None = None
    # The names of the launched kernels that still ran once the caller's stream had passed the end of the call.
    unjoined_kernels: tuple[str, ...] = ()


class DeviceTimer(Protocol):
    """Measures calls by the device's own clock."""

    def sample(self, prepare: Prepare, count: int, seconds_a_call: float) -> list[DeviceSample]:
        """Time `count` calls on the device and return a sample for each. Raise `Unmeasurable` rather than be wrong.

        `prepare` does a call's untimed setup and returns the function to time. `seconds_a_call` is an estimate of one
        call's time on the device, which sets the rests between calls.
        """

    def describe_launches(self, prepare: Prepare) -> dict[str, GpuKernel]:
        """Run the function that `prepare` returns, and return the grid and resources of each kernel that it launches.

        The result is keyed by the same kernel names as in this timer's timing samples.
        """


class Streams(Protocol):
    """Switches between a device's streams, and stalls them."""

    def on_side(self) -> AbstractContextManager[object]:
        """Return a context in which work is queued on a stream other than the default one."""

    def on_default(self) -> AbstractContextManager[object]:
        """Return a context in which work is queued on the default stream."""

    def delay(self, seconds: float) -> None:
        """Stall the current stream for `seconds`, without blocking the caller."""


class Graphs(Protocol):
    """Captures calls into graphs that can be replayed, such as CUDA graphs."""

    # A capture has failed in a way that the process does not recover from.
    has_broken: bool

    def capture(self, call: DeviceCall) -> tuple[DeviceCall, object]:
        """Capture a call into a graph. Return a function that replays the graph, and the call's return value."""


class Backend(ABC):
    """One worker process's device. The defaults suit a device that works synchronously in the host's memory."""

    name: ClassVar[Device]
    device: torch.device
    # None: calls are timed by the host's clock alone.
    timer: DeviceTimer | None = None
    streams: Streams | None = None
    graphs: Graphs | None = None
    # False in a command that times nothing, which then need not open the timer.
    may_time = True

    # A tensor with more elements is checked on some of its slices.
    max_elements_checked_in_full = 1 << 24
    # How long the repeatability check goes on.
    repeat_seconds = 0.1
    # The size of the fixed kernel that tells a slow machine from a slow change.
    control_elements = 1 << 16
    # How many times a call's peak memory is measured.
    memory_samples = 1
    # Kernels may take the start of a tensor to be a multiple of this many bytes.
    alignment = 1

    def __init__(self, sanitized: bool = False) -> None:
        self.sanitized = sanitized

    @staticmethod
    @abstractmethod
    def is_present() -> bool:
        """Return whether torch finds a device of this kind."""

    @staticmethod
    def survives_fork() -> bool:
        """Return whether a fork of this process could still open the device."""
        return True

    @abstractmethod
    def describe(self) -> Environment:
        """Return the hardware, and the versions of the software, that the current case runs with."""

    @abstractmethod
    def peak_bytes(self, call: DeviceCall) -> int | None:
        """Run a call, and return the most bytes that it had allocated at once, or None if that is not known."""

    @abstractmethod
    def describe_shortfall(self, needs: Requirements) -> str:
        """Describe what this device has if it falls short of a case's requirements. Return "" if it meets them."""

    def gaps(self, conditions: Conditions | None) -> list[Gap]:
        """List the measurements that this device could not take while timing, for the report to show as not judged.

        `conditions` is a reading of the device's clock rate, throttling and processes, or None if that failed.
        """
        return []

    def begin_case(self) -> None:  # noqa: B027
        """Fix the process-wide settings, such as the compiler's path, that a test case must not change.

        This hook is called before each case, and after each import. By default it does nothing.
        """

    def end_case(self) -> None:  # noqa: B027
        """Restore the device's state, which the case that just ended may have changed."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the device's queued work. Raise RuntimeError if a fault has made the device unusable."""

    def sleep_while_waiting(self) -> None:  # noqa: B027
        """Make later waits for the device sleep instead of spin. That frees a core, but waking takes longer."""

    def generators(self) -> list[torch.Generator]:
        """Return the default random number generators of the host and the device."""
        return [torch.default_generator]

    def conditions(self) -> Conditions | None:
        """Return the device's present clock rate, throttling and processes, or None if they cannot be read."""
        return None

    def count_failed_allocations(self) -> int:
        """Return how often an allocation has failed in this process, also where a library went on without it."""
        return 0

    def allocated_bytes(self) -> int:
        """Return the bytes that tensors now take on the device, or 0 if that is not known."""
        return 0

    def has_room_to_share(self) -> bool:
        """Return whether this process holds so little memory that another can run the same case beside it."""
        return True

    def release_memory(self) -> None:  # noqa: B027
        """Free the allocator's cached memory, so that other processes on the device can use it."""


def software_versions() -> dict[str, str]:
    """Return the versions of Python and torch, and of Triton if it has been imported."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if triton := sys.modules.get("triton"):
        versions["triton"] = triton.__version__
    return versions


def backend_class(device: Device) -> type[Backend]:
    """Import and return the `Backend` subclass for a kind of device."""
    return pkgutil.resolve_name(device_kinds()[device].backend)


def open_backend(spec: WorkerSpec) -> Backend:
    """Create and return the `Backend` for the device that a worker process's settings, `spec`, ask for.

    Raise InfrastructureError if torch finds no such device.
    """
    backend_type = backend_class(spec.device)
    if not backend_type.is_present():
        _raise_if_gpu_is_unsupported()
        kind = spec.device.upper()
        raise InfrastructureError(f"torch {torch.__version__} finds no {kind} device; use --device cpu to go without")
    backend = backend_type(spec.sanitize)
    backend.may_time = spec.may_time
    if spec.is_crowded:
        backend.sleep_while_waiting()
    return backend


def available_device() -> Device:
    """Return the name of the first kind of GPU that torch finds, or else "cpu"."""
    for name, kind in device_kinds().items():
        if kind.needs_gpu and backend_class(name).is_present():
            return name
    _raise_if_gpu_is_unsupported()
    return host_kind().name


def device_holding(tensors: list[torch.Tensor]) -> Device:
    """Return the device type of the first tensor that is not on the CPU, or "cpu" if all are."""
    for tensor in tensors:
        if tensor.device.type != host_kind().name:
            return tensor.device.type
    return host_kind().name


def _raise_if_gpu_is_unsupported() -> None:
    """Raise InfrastructureError if torch finds a ROCm or XPU device, for which there is no backend."""
    if torch.version.hip and torch.cuda.is_available():  # ROCm answers to CUDA's names
        raise no_backend_error("ROCm")
    if torch.xpu.is_available():
        raise no_backend_error("XPU")
