"""All that knows a kind of device, or the inside of Triton.

Each kind of device is one folder here. Its `__init__.py` defines `KIND` and imports no torch, since the driver reads
it. Its `backend.py` defines the `Backend` that workers use.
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

# GPUs that have no folder yet, by how Ray's names for their models begin.
_UNSUPPORTED = {"AMD": "ROCm", "INTEL": "XPU"}


class Sanitizer(Protocol):
    """A tool that wraps a worker process and reports its stray memory accesses."""

    VARIABLES: Mapping[str, str]

    def command(self) -> list[str]:
        """What goes before the worker's own command. Empty if the tool is not installed."""

    def with_its_finding(self, result: Result, output: str) -> Result:
        """Add what the tool printed during a case to that case's result."""


@dataclass(frozen=True)
class DeviceKind:
    """What the driver knows of a kind of device."""

    name: str
    # The import path of its `Backend`.
    backend: str
    # Whether Ray must lease a GPU for it. Otherwise Triton's interpreter runs the kernels.
    needs_gpu: bool
    # Whether it serves a GPU that Ray knows by this name.
    serves: Callable[[str], bool] = lambda model: False
    # Set for its worker processes.
    variables: Mapping[str, str] = field(default_factory=dict)
    # Prints a line "NAME, DRIVER VERSION" for each of a node's GPUs.
    inventory: Sequence[str] = ()
    # The names of the processes whose time counts as compiling.
    compilers: Sequence[str] = ()
    sanitizer: Sanitizer | None = None


@functools.cache
def kinds() -> dict[str, DeviceKind]:
    """Every kind of device by its name, GPUs first."""
    modules = (importlib.import_module(f"{__name__}.{it.name}") for it in pkgutil.iter_modules(__path__) if it.ispkg)
    found = [module.KIND for module in modules if hasattr(module, "KIND")]
    return {kind.name: kind for kind in sorted(found, key=lambda kind: not kind.needs_gpu)}


def host() -> DeviceKind:
    return kinds()["cpu"]


def likely() -> DeviceKind:
    """Guess this machine's kind of device, in no time."""
    return next((kind for kind in kinds().values() if kind.inventory and shutil.which(kind.inventory[0])), host())


def kind_serving(model: str) -> DeviceKind:
    """The kind of a GPU that Ray knows by this name."""
    platform = next((name for start, name in _UNSUPPORTED.items() if model.upper().startswith(start)), model)
    return next((kind for kind in kinds().values() if kind.serves(model)), None) or refuse(platform)


def is_unsupported(model: str) -> bool:
    return model.upper().startswith(tuple(_UNSUPPORTED))


def refuse(platform: str) -> DeviceKind:
    raise InfrastructureError(f"kernelgate has no backend for {platform} GPUs yet; use --device cpu to go without")
