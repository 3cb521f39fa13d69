"""What a worker needs from a device, and how one is opened."""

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
from . import host, kinds, refuse

Call = Callable[[], object]
# Does the untimed part of a call, and returns the timed part.
Prepare = Callable[[], Call]


@dataclass(frozen=True)
class DeviceSample:
    """One call, as the device saw it."""

    microseconds: float
    launches: int | None = None
    syncs: int | None = None
    # The name and microseconds of each launch.
    parts: tuple[tuple[str, float], ...] = ()
    # The names of those that are not torch's own. None if that is not known.
    not_torchs: frozenset[str] | None = None


class DeviceTimer(Protocol):
    def sample(self, prepare: Prepare, count: int, seconds_a_call: float) -> list[DeviceSample]:
        """Time so many calls on the device. Raises `Unmeasurable` rather than give a wrong time."""

    def describe_launches(self, prepare: Prepare) -> dict[str, GpuKernel]:
        """The grid and resources of each kernel of one call, by the names that its samples use."""


class Streams(Protocol):
    def on_side(self) -> AbstractContextManager[object]: ...

    def on_default(self) -> AbstractContextManager[object]: ...

    def delay(self, seconds: float) -> None:
        """Hold the current stream up for so long."""


class Graphs(Protocol):
    # A capture has failed in a way that the process does not recover from.
    has_broken: bool

    def capture(self, call: Call) -> tuple[Call, object]:
        """Record a call's work without doing it. Give what replays it, and what the call returned."""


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
    most_elements_checked_whole = 1 << 24
    # How long the repeatability check goes on.
    repeat_seconds = 0.1
    # The size of the fixed kernel that tells a slow machine from a slow change.
    control_elements = 1 << 16
    memory_samples = 1
    # Kernels may take the start of a tensor to be a multiple of this many bytes.
    alignment = 1

    def __init__(self, sanitized: bool = False) -> None:
        self.sanitized = sanitized

    @staticmethod
    @abstractmethod
    def is_present() -> bool: ...

    @staticmethod
    def survives_fork() -> bool:
        """Whether a fork of this process could still open the device."""
        return True

    @abstractmethod
    def describe(self) -> Environment:
        """The hardware, and the software that the current case runs with."""

    @abstractmethod
    def peak_bytes(self, call: Call) -> int | None:
        """The most bytes that a call asks for at one time. None if the allocator will not say."""

    @abstractmethod
    def shortfall(self, needs: Requirements) -> str:
        """What this device has in place of what is needed, or nothing if it is enough."""

    def gaps(self, conditions: Conditions | None) -> list[Gap]:
        """Say what a measurement with these conditions left out."""
        return []

    def begin_case(self) -> None:  # noqa: B027
        """Fix the settings that a case must not change for itself. It is called again after each import."""

    def end_case(self) -> None:  # noqa: B027
        """Put back what a case may have changed on the device."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the device. Raises RuntimeError once a fault has made it unusable."""

    def sleep_while_waiting(self) -> None:  # noqa: B027
        """Give the core up in each wait for the device from now on, although waking takes longer."""

    def generators(self) -> list[torch.Generator]:
        return [torch.default_generator]

    def conditions(self) -> Conditions | None:
        """The device's clock, throttling and other users just now."""
        return None

    def allocated_bytes(self) -> int:
        return 0

    def leaves_room(self) -> bool:
        """Whether this process holds so little memory that another can run the same case beside it."""
        return True

    def release_memory(self) -> None:  # noqa: B027
        """Hand cached memory back, for the other processes on the device."""


def software_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    return versions | ({"triton": triton.__version__} if (triton := sys.modules.get("triton")) else {})


def backend_class(device: Device) -> type[Backend]:
    return pkgutil.resolve_name(kinds()[device].backend)


def open_backend(spec: WorkerSpec) -> Backend:
    backend = backend_class(spec.device)
    if not backend.is_present():
        _refuse_other_gpus()
        what = spec.device.upper()
        raise InfrastructureError(f"torch {torch.__version__} finds no {what} device; use --device cpu to go without")
    opened = backend(spec.sanitize)
    opened.may_time = spec.may_time
    if spec.is_crowded:
        opened.sleep_while_waiting()
    return opened


def available_device() -> Device:
    """A GPU if torch finds one, or else the host."""
    for name, kind in kinds().items():
        if kind.needs_gpu and backend_class(name).is_present():
            return name
    _refuse_other_gpus()
    return host().name


def device_holding(tensors: list[torch.Tensor]) -> Device:
    return next((each.device.type for each in tensors if each.device.type != host().name), host().name)


def _refuse_other_gpus() -> None:
    if torch.version.hip and torch.cuda.is_available():  # ROCm answers to CUDA's names
        refuse("ROCm")
    if torch.xpu.is_available():
        refuse("XPU")
