"""Holds the code that is specific to a kind of device, or that uses Triton's internals.

Each kind of device is one folder here. Its `__init__.py` defines `KIND` and imports no torch, since the driver imports
that file. Its `backend.py` defines the `Backend` that workers use.
"""

import functools
import importlib
import pkgutil
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ..errors import InfrastructureError
from ..records.result import Result

# The platforms that have no backend yet, by the prefix of Ray's names for their GPU models.
_UNSUPPORTED = {"AMD": "ROCm", "INTEL": "XPU"}


class Sanitizer(Protocol):
    """A tool that wraps a worker process and reports its stray memory accesses."""

    # The environment variables that the wrapped worker needs.
    VARIABLES: Mapping[str, str]

    def command(self) -> list[str]:
        """Return the arguments that prefix a command to run it under this memory checker, or [] if it is missing."""

    def add_finding(self, result: Result, output: str) -> Result:
        """Return a test case's result, extended by whether this memory checker's `output` reports a bad access."""


@dataclass(frozen=True)
class DeviceKind:
    """Describes a kind of device, such as CUDA, to the driver, which cannot import torch."""

    name: str
    # The import path of its `Backend`.
    backend: str
    # Whether Ray must lease a GPU for it. Otherwise Triton's interpreter runs the kernels.
    needs_gpu: bool
    # Tells whether a GPU model, as Ray names it, is of this kind.
    matches_gpu_model: Callable[[str], bool] = lambda model: False
    # The environment variables of its worker processes.
    variables: Mapping[str, str] = field(default_factory=dict)
    # A command that prints a line "NAME, DRIVER VERSION" for each of a node's GPUs.
    inventory_command: Sequence[str] = ()
    # Takes a GPU's index or UUID, and returns its free memory if that is known. It raises if the GPU cannot be shared.
    measure_free_bytes: Callable[[str], int | None] = lambda gpu_id: None
    # The names of the processes whose time counts as compiling.
    compilers: Sequence[str] = ()
    sanitizer: Sanitizer | None = None


@functools.cache
def device_kinds() -> dict[str, DeviceKind]:
    """Return a dict from the name of each supported kind of device ("cuda", "cpu") to its `DeviceKind`, GPUs first."""
    packages = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]
    modules = [importlib.import_module(f"{__name__}.{package}") for package in packages]
    found = [module.KIND for module in modules if hasattr(module, "KIND")]
    return {kind.name: kind for kind in sorted(found, key=lambda kind: not kind.needs_gpu)}


def host_kind() -> DeviceKind:
    """Return the `DeviceKind` object that describes the "cpu" backend."""
    return device_kinds()["cpu"]


def guess_local_kind() -> DeviceKind:
    """Guess this machine's kind of device from which vendor's tool is on the PATH, without importing torch."""
    for kind in device_kinds().values():
        if kind.inventory_command and shutil.which(kind.inventory_command[0]):
            return kind
    return host_kind()


def kind_for_gpu_model(model: str) -> DeviceKind:
    """Return the `DeviceKind`, such as CUDA's, whose backend supports a GPU model as Ray names it.

    Raise InfrastructureError if no backend does.
    """
    for kind in device_kinds().values():
        if kind.matches_gpu_model(model):
            return kind
    raise no_backend_error(unsupported_platform_of(model) or model)


def unsupported_platform_of(model: str) -> str | None:
    """Return a GPU model's platform, such as "ROCm", if kernelgate is known to have no backend for it."""
    for prefix, platform in _UNSUPPORTED.items():
        if model.upper().startswith(prefix):
            return platform
    return None


def no_backend_error(platform: str) -> InfrastructureError:
    """Return the error which says that kernelgate does not support a GPU platform."""
    return InfrastructureError(f"kernelgate has no backend for {platform} GPUs yet; use --device cpu to go without")
