"""Defines what a run asks of the machines: devices, workers and time limits."""

from collections.abc import Sequence
from dataclasses import dataclass

from .. import backends
from ..records.case import Device
from .process.supervisor import TimeLimits


@dataclass(frozen=True)
class PoolOptions:
    """The devices and the workers that a run asks for."""

    # None: a GPU if there is one.
    device: Device | None
    # The GPU models that `--gpu` names.
    models: Sequence[str]
    # None: as many as the cores and the memory allow. 0: this process.
    workers: int | None
    # Of a Ray cluster. None or "local": start an embedded Ray.
    address: str | None
    # The seconds to wait for a cluster's device to come free.
    wait: float
    limits: TimeLimits
    sanitize: bool
    store: str | None
    may_time: bool
    # `--pdb` and `-s`, which work only in this process.
    debugs: bool
    shows_output: bool
    # Without a GPU: whether the project's code always sees an emulated one.
    emulates_gpu: bool = False
    # The most GPUs of one node that a test needs.
    most_gpus: int = 1

    def should_oversubscribe(self, kind: backends.DeviceKind) -> bool:
        """Return whether to start more workers than there are cores.

        That pays on a GPU `kind` of device where nothing is timed, since many workers wait for the GPU, or for a kernel
        that another compiles.
        """
        return kind.needs_gpu and self.workers is None and not (self.may_time or self.sanitize)
